"""The rewrite "online": find a maximum, and the sums that are shifted by it, in one pass.

Each partial result holds its own maximum, and sums shifted by that. To combine two, the sums of
the one with the lesser maximum are rescaled to the greater.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import ONE, TRUE, ZERO, Axis, Binary, Const, Expr, Read, Reduce, Reducer, Select, Var
from tedsl.ir.walk import post_order, reads, rewrite, substitute, substitute_all
from tedsl.lang import tag
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.tensor import ComputeOp, Operation, PlaceholderOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.keys import corresponding
from tedsl.rewrite.maxima import formula, peak_of, reduction_by, row_of
from tedsl.rewrite.rescaling import weight_and_rate

_DEEPEST = 8
_LARGEST_TERM = 200


@dataclass(frozen=True, eq=False)
class _Sum:
    """``sum(weight * exp(rate * (element - shift)))``, in the axes of the maximum that ``shift`` equals.

    With ``below``, the elements that equal the maximum are left out.
    """

    op: ComputeOp
    weight: Expr
    rate: float
    shift: Expr
    below: bool


def online(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Merge each maximum with the sums that depend on it through ``exp(x - maximum)``."""
    edit = Edit(outputs)
    if not edit.calls("exp", "exp2"):
        return outputs
    positions = {op: position for position, op in enumerate(edit.order)}
    plans: dict[Operation, list[_Sum]] = {}
    for op in edit.order:
        if isinstance(op, ComputeOp) and op not in edit.fixed and reduction_by("+", op) is not None:
            for peak in _nearby_peaks(op):
                if peak.tensor.op not in edit.fixed and (found := _match(op, peak, positions)):
                    plans.setdefault(peak.tensor.op, []).append(found)
                    break
    if not plans:
        return outputs
    sums: dict[Operation, tuple[ComputeOp, _Sum, Tensor]] = {}
    for old, op in edit.stages():
        if old in plans:
            merged, places = _merge(op, plans[old], edit)
            edit.inline(old, [Read(merged.output(0), op.axis)])
            sums.update(
                (each.op, (old, each, merged.output(place)))
                for each, place in zip(plans[old], places, strict=True)
            )
        elif old in sums:
            maximum, each, tensor = sums[old]
            top, shift = edit.current((Read(maximum.output(0), maximum.axis), each.shift))
            total = Read(tensor, maximum.axis)
            # This factor is 1 unless the maximum is infinite, and then gives what two passes would.
            edge = fold.call("exp", (top - shift) * each.rate)
            value = fold.select((total == 0) | (top - shift == 0), total, total * edge)
            point = dict(zip(maximum.axis, corresponding(op.axis, maximum.axis), strict=True))
            edit.rewrite(old, [substitute(value, point)])
    return edit.finish()


def _nearby_peaks(op: ComputeOp) -> list[Read]:
    """Return the maxima that a sum reads through stages with no reduction, and that have its own rows."""
    found: dict[Read, None] = {}
    frontier = [read for read in op.reads if read.dtype in FLOATS]
    for _ in range(_DEEPEST):
        found.update((read, None) for read in frontier if reduction_by("max", read.tensor.op) is not None)
        frontier = reads([inner for read in frontier[:_LARGEST_TERM] if (inner := formula(read)) is not None])
    moving = [axis for axis in op.axis if axis.extent is not ONE]

    def has_same_rows(peak: Read) -> bool:
        pairs = [
            pair for pair in zip(peak.indices, peak.tensor.op.axis, strict=True) if pair[1].extent is not ONE
        ]
        return len(pairs) == len(moving) and all(
            index is axis and own.extent is axis.extent
            for (index, own), axis in zip(pairs, moving, strict=True)
        )

    return [peak for peak in found if peak.dtype == op.dtypes[0] and has_same_rows(peak)]


def _match(op: ComputeOp, peak: Read, positions: dict[Operation, int]) -> _Sum | None:
    maximum, reduction = peak.tensor.op, op.reduction
    assert reduction is not None
    row = row_of(peak, reduction.axes)
    if row is None or (row[0] is not TRUE and row[0] is not reduction.where):
        return None
    zero = fold.const(0, reduction.dtype)
    term = (
        reduction.values[0]
        if row[0] is reduction.where
        else fold.select(reduction.where, reduction.values[0], zero)
    )
    # The merged stage stands where the maximum did, so it can read only what comes before that.
    for _ in range(_DEEPEST):
        later = [
            read
            for read in reads((term,))
            if positions[read.tensor.op] > positions[maximum]
            and not isinstance(read.tensor.op, PlaceholderOp)
        ]
        formulas = {read: inner for read in later if (inner := formula(read)) is not None}
        if not later or len(formulas) < len(later) or len(post_order((term,))) > _LARGEST_TERM:
            break
        term = rewrite(term, done=dict(formulas))  # type: ignore[arg-type]
    if later:
        return None
    units = {axis: ZERO for axis in op.axis if axis.extent is ONE}
    term, element, top = substitute_all((term, row[1], peak), units)
    below = False
    match term:
        case Select(Binary("==", a, b), Const(0), rest) if {a, b} == {element, top}:
            term, below = rest, True
    guarded = [node for node in post_order((term,)) if isinstance(node, Select) and peak_of(node) is top]
    shift = guarded[0] if guarded else top
    marker = Var("peak", top.dtype)
    term = rewrite(term, done={shift: marker})
    if any(read.tensor is peak.tensor for read in reads((term,))):
        return None
    found = weight_and_rate(term, element, marker)
    if found is None:
        return None
    point = dict(zip(op.axis, corresponding(maximum.axis, op.axis), strict=True))
    point.update(zip(reduction.axes, maximum.reduce_axis, strict=True))
    weight, shift = substitute_all((found[0], shift), point)
    return _Sum(op, weight, found[1], shift, below)


def _merge(maximum: ComputeOp, sums: Sequence[_Sum], edit: Edit) -> tuple[ComputeOp, list[int]]:
    """Return the tuple reduction, and the place of each sum among its results."""
    reduction = maximum.reduction
    assert reduction is not None
    weights = edit.current([each.weight for each in sums])
    # A sum of the elements below the maximum needs the whole sum too, for when a greater one comes.
    slots: dict[tuple[int, float, bool], int] = {}
    values = [reduction.values[0]]
    for each, weight in zip(sums, weights, strict=True):
        for below in dict.fromkeys((False, each.below)):
            if slots.setdefault((id(weight), each.rate, below), len(values)) == len(values):
                values.append(fold.const(0, weight.dtype) if below else weight)
    wholes = [(rate, slots[weight, rate, False]) for weight, rate, _ in slots]
    reducer = _reducer(reduction.dtype, wholes)
    axes = spatial_axes(maximum.shape, [axis.name for axis in maximum.axis])
    reduce_axes = tuple(Axis(axis.name, axis.dom, "reduce") for axis in reduction.axes)
    point = dict(zip((*maximum.axis, *reduction.axes), (*axes, *reduce_axes), strict=True))
    where, *moved = substitute_all((reduction.where, *values), point)
    body = [Reduce(reducer, tuple(moved), reduce_axes, where, place) for place in range(len(moved))]
    merged = define(axes, body, f"{maximum.name}_online", tag.COMM_REDUCE, maximum.location)
    return merged, [
        slots[id(weight), each.rate, each.below] for each, weight in zip(sums, weights, strict=True)
    ]


def _reducer(dtype: str, sums: Sequence[tuple[float, int]]) -> Reducer:
    """Build the reducer. Each sum is given as its rate, and the place of the whole that it is part of."""
    left, right = (tuple(Var(f"{side}{k}", dtype) for k in range(len(sums) + 1)) for side in "ab")
    a, b = left[0], right[0]
    results = [fold.maximum(a, b)]
    for place, (rate, whole) in enumerate(sums, 1):
        # One exponential serves both sides. Equal maxima need none, and may be infinite.
        decay = fold.call("exp", abs(a - b) * -rate)
        kept, scaled = (
            fold.select(a < b, right[place], left[place]),
            fold.select(a < b, left[whole], right[whole]),
        )
        results.append(kept + fold.select(a == b, right[place], scaled * decay))
    identities = (fold.const(-math.inf, dtype), *(fold.const(0, dtype) for _ in sums))
    return Reducer("online", left, right, tuple(results), identities)
