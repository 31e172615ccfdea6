"""One form for a product: a reduction over its operands themselves, each a plain read.

Broadcasting spells it with a tensor that has every axis, and ``te.sum`` may compute a factor in place.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.access import DATA, axes_in, nonunit, stays_inside
from tedsl.ir.expr import ZERO, Axis, Binary, Cast, Expr, Has, Read, Reduce
from tedsl.ir.walk import post_order, reads, rewrite_all, substitute
from tedsl.lang import tag
from tedsl.lang.compute import spatial_axes
from tedsl.lang.declare import as_extent
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.keys import Keys

_DEEPEST = 4
_LARGEST_FORMULA = 32
_MOST_FACTORS = 6


def inline_outer_products(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Write into a reduction the cheap stages that have all its axes, though nothing that they read has."""
    edit = Edit(outputs)

    def unfolded(read: Read, every: frozenset[Axis], depth: int) -> Expr | None:
        op = read.tensor.op
        if not depth or not isinstance(op, ComputeOp) or op in edit.fixed or op.conditions:
            return None
        value = op.body[read.tensor.value_index]
        if value.has & (Has.REDUCE | Has.CALL | Has.CHECKED) or read.has & Has.CHECKED:
            return None
        value = substitute(value, dict(zip(op.axis, read.indices, strict=True)))
        inner: dict[Expr, Expr] = {}
        for each in reads((value,)):
            if every <= each.free:
                if (formula := unfolded(each, every, depth - 1)) is None:
                    return None
                inner[each] = formula
        (value,) = rewrite_all((value,), done=inner)
        return value if len(post_order((value,))) <= _LARGEST_FORMULA else None

    for old, op in edit.stages():
        if op.reduction is not None and len(nonunit(op.axis)) > 1:
            every = frozenset(nonunit((*op.axis, *op.reduce_axis)))
            found = {read: unfolded(read, every, _DEEPEST) for read in op.reads if every <= read.free}
            if formulas := {read: value for read, value in found.items() if value is not None}:
                edit.rewrite(old, rewrite_all(op.body, done=dict(formulas.items())))
    return edit.finish()


def name_factors(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Give a stage of its own to each computed factor of a sum that is reused along an axis it lacks."""
    edit, keys = Edit(outputs), Keys()
    stages: dict[object, Tensor] = {}
    for old, op in edit.stages():
        reduction = op.reduction
        if reduction is None or reduction.reducer.operator != "+" or len(nonunit(op.axis)) < 2:
            continue
        named: dict[Expr, Expr] = {}
        for factor in _factors(reduction.values[0]):
            if axes := _own_axes(factor, op, reduction):
                key = keys.of((factor,), axes)
                if key not in stages:
                    stages[key] = _stage(factor, axes, op)
                named[factor] = Read(stages[key], axes)
        if named:
            edit.rewrite(old, rewrite_all(op.body, done=named))
    return edit.finish()


def _factors(term: Expr) -> list[Expr]:
    found: list[Expr] = []
    pending = [term]
    while pending:
        match pending.pop():
            case Cast(_, value):
                pending.append(value)
            case Binary("*", left, right) if len(found) + len(pending) < _MOST_FACTORS:
                pending += right, left
            case factor:
                found.append(factor)
    return found


def _own_axes(factor: Expr, op: ComputeOp, reduction: Reduce) -> tuple[Axis, ...]:
    """Return the axes of a factor that deserves a stage, in the order in which it reads memory."""
    spatial = set(nonunit(op.axis))
    is_reused = bool(spatial - factor.free) and bool(spatial & factor.free)
    if not is_reused or factor.free.isdisjoint(reduction.axes):
        return ()
    indices = [index for read in reads((factor,)) for index in read.indices]
    divides = any(isinstance(n, Binary) and n.operator in ("//", "%") for n in post_order(indices))
    # A stage for a window, such as `x[i + k]`, would repeat each element many times.
    slides = any(index.has & DATA or len(axes_in(index)) > 1 for index in indices)
    if not indices or slides or (isinstance(factor, Read) and not divides):
        return ()
    axes = tuple(dict.fromkeys(axis for each in (*indices, factor) for axis in axes_in(each)))
    return axes if all(axis.dom.min is ZERO for axis in axes) and stays_inside((factor,), axes) else ()


def _stage(factor: Expr, axes: Sequence[Axis], reader: ComputeOp) -> Tensor:
    fresh = spatial_axes([axis.extent for axis in axes], [axis.name for axis in axes])
    name = f"{factor.tensor.name}_rows" if isinstance(factor, Read) else f"{reader.name}_factor"
    return ComputeOp(
        name=name,
        shape=tuple(as_extent(axis.extent, name) for axis in axes),
        dtypes=(factor.dtype,),
        tag=tag.INJECTIVE,
        location=reader.location,
        axis=fresh,
        body=(substitute(factor, dict(zip(axes, fresh, strict=True))),),
    ).output(0)
