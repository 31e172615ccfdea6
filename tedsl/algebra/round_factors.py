"""The rewrite "round_factors": give a half-precision product the operands that a matrix unit takes.

Those are two tensors that are stored in the half type, and a sum with no condition on its terms.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tedsl.algebra.edit import Edit
from tedsl.ir import fold
from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import ZERO, Axis, Binary, Call, Cast, Const, Expr, Has, Read, Reduce, Select
from tedsl.ir.walk import substitute
from tedsl.lang import tag
from tedsl.lang.compute import spatial_axes
from tedsl.lang.precision import is_exact
from tedsl.lang.tensor import ComputeOp, PlaceholderOp, Tensor

_LEAST_SIDE = 16
"""Of the rows, the columns and the depth. A smaller product gains nothing for the bits that it would lose."""


def round_factors(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Round each computed bfloat16 factor of a product, and make both factors 0 where a mask drops a term.

    A computed float16 factor stays as it is, since rounding it could overflow, or flush a gradient to 0.
    """
    edit = Edit(outputs)
    inputs = (op.output(0) for op in edit.order if isinstance(op, PlaceholderOp))
    factors = _Factors({each for each in inputs if each.dtype in HALVES})
    for old, op in edit.stages():
        pairs = zip(op.outputs, op.body, strict=True)
        factors.exact.update(t for t, value in pairs if t.dtype in HALVES and is_exact(value, factors.exact))
        if op.reduction is not None and (plain := _plain(op, op.reduction, factors)) is not None:
            edit.rewrite(old, (plain,))
    return edit.finish()


def _plain(op: ComputeOp, reduction: Reduce, factors: _Factors) -> Reduce | None:
    match reduction.values:
        case (Binary("*", Read() as a, Read() as b),) if reduction.reducer.operator == "+":
            pass
        case _:
            return None
    shared = a.free & b.free
    sides = [[axis for axis in op.axis if axis in each.free - shared] for each in (a, b)]
    if a.dtype not in HALVES or min(map(_volume, (*sides, shared & set(reduction.axes)))) < _LEAST_SIDE:
        return None
    if a.dtype == "float16" and not {a.tensor, b.tensor} <= factors.exact:
        return None
    conditions = fold.conjuncts(reduction.where)
    masks = [each for each in conditions if each.has & Has.READ]
    if masks and not all(_can_mask(each, read) for each in masks for read in (a, b)):
        return None
    where = fold.conjunction(each for each in conditions if not each.has & Has.READ)
    product = factors.of(a, masks) * factors.of(b, masks)
    return Reduce(reduction.reducer, (product,), reduction.axes, where, 0)


def _volume(axes: Iterable[Expr]) -> float:
    extents = [axis.extent for axis in axes if isinstance(axis, Axis)]
    return math.prod(each.value if isinstance(each, Const) else _LEAST_SIDE for each in extents)


def _can_mask(mask: Expr, read: Read) -> bool:
    """Whether each axis of the mask is the whole of one of the tensor's, and the read needs no guard."""
    whole = {
        index
        for index, extent in zip(read.indices, read.tensor.shape, strict=True)
        if isinstance(index, Axis) and index.dom.min is ZERO and index.extent is fold.index(extent)
    }
    axes = {each for each in mask.free if isinstance(each, Axis)}
    return not mask.has & Has.CHECKED and len(whole) == len(read.indices) and axes <= whole


class _Factors:
    """Products that share a factor share its rounded copy."""

    def __init__(self, exact: set[Tensor]) -> None:
        self.exact = exact
        self._axes: dict[Tensor, tuple[Axis, ...]] = {}
        self._made: dict[Expr, Tensor] = {}

    def of(self, read: Read, masks: Sequence[Expr]) -> Read:
        tensor = read.tensor
        axes = self._axes.setdefault(tensor, tuple(spatial_axes(tensor.shape)))
        value: Expr = Read(tensor, axes)
        own = [substitute(each, dict(zip(read.indices, axes, strict=True))) for each in masks]
        needed = fold.conjunction(each for each in own if not _is_zero_without(value, each))
        if tensor not in self.exact:
            value = Call("round_to_storage", (value,))
        value = fold.select(needed, value, fold.const(0, tensor.dtype))
        if isinstance(value, Read):
            return read
        if value not in self._made:
            self._made[value] = ComputeOp(
                name=f"{tensor.name}.factor",
                shape=tensor.shape,
                dtypes=(tensor.dtype,),
                tag=tag.INJECTIVE,
                location=tensor.op.location,
                axis=axes,
                body=(value,),
            ).output(0)
        return Read(self._made[value], read.indices)


def _is_zero_without(value: Expr, condition: Expr) -> bool:
    while True:
        match value:
            case Cast(_, inner):
                value = inner
            case Select(test, _, Const(0)):
                return condition in set(fold.conjuncts(test))
            case Read(tensor, indices) if isinstance(op := tensor.op, ComputeOp) and op.reduction is None:
                value = substitute(op.body[tensor.value_index], dict(zip(op.axis, indices, strict=True)))
            case _:
                return False
