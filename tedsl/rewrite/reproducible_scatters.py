"""The rewrite "reproducible_scatters": make a scatter's sums of floats independent of their terms' order.

A first scatter finds each element's largest term. Every term is then cut into a few pieces, on grids that
follow from that maximum and are so coarse that float64 adds the pieces without rounding. This is the
pre-rounding of Demmel and Nguyen's reproducible summation.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from tedsl.autodiff.copying import Copier
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import TRUE, ZERO, Axis, Cast, Const, Expr, Range, Read
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import substitute_all
from tedsl.lang import tag
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.graph import topological_order
from tedsl.lang.steps import typical_size
from tedsl.lang.tensor import ComputeOp, Operation, ScatterOp, Shape, Tensor

_WIDE = "float64"
_EPSILON = 2.0**-52
_LARGEST_NARROW_TABLE = 2**20
"""A float32 table larger than this leaves the cache, where the wider copies would cost several times more."""
_ASSUMED_TERMS = 2**26
"""For each element, where the count is symbolic. More terms lose precision, but stay reproducible."""
_MOST_PIECES = 4


def reproducible_scatters(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    order = topological_order(tensor.op for tensor in outputs)
    chosen = {op for op in order if isinstance(op, ScatterOp) and _is_chosen(op)}
    if not chosen:
        return outputs
    copier = _PreRounder(chosen)
    copier.visit(outputs)
    return list(map(copier.current, outputs))


def _count(op: ScatterOp) -> Expr:
    """How many terms may land on one element."""
    return simplify(fold.product(axis.extent for axis in op.reduce_axis))


def _is_chosen(op: ScatterOp) -> bool:
    base, count = op.base.op, _count(op)
    if op.operator != "+" or op.dtypes[0] not in FLOATS or op.tag != tag.OPAQUE:
        return False
    from_zero = isinstance(base, ComputeOp) and base.body[0] is fold.const(0, op.dtypes[0])
    commutes = isinstance(count, Const) and count.value <= 2
    is_cheap = op.dtypes[0] == _WIDE or typical_size(op.shape) <= _LARGEST_NARROW_TABLE
    return from_zero and is_cheap and not commutes


class _PreRounder(Copier):
    def __init__(self, chosen: set[ScatterOp]) -> None:
        super().__init__({})
        self._chosen = chosen

    def needs(self, op: Operation) -> Sequence[Tensor]:
        return op.input_tensors

    def copy(self, op: Operation) -> Operation:
        copy = super().copy(op)
        return _pre_rounded(copy) if op in self._chosen and isinstance(copy, ScatterOp) else copy


def _pre_rounded(op: ScatterOp) -> Operation:
    is_widened = isinstance(op.value, Cast) and op.value.operands[0].dtype == "float32"
    term = op.value.operands[0] if is_widened else op.value
    largest = _like(op, "peak", "max", op.shape, abs(term), op.where)

    count = _count(op)
    pieces = _pieces_needed(count.value if isinstance(count, Const) else _ASSUMED_TERMS, term.dtype)
    headroom = fold.cast(count, _WIDE) * 4
    # Adding `bound` rounds a term to its grid. With an infinity or a NaN among them, the terms stay whole.
    bound = fold.cast(Read(largest, op.indices), _WIDE) * headroom
    is_finite = bound < 2.0**1023
    zero: Expr = fold.const(0, _WIDE)
    piece = Axis("piece", Range(ZERO, fold.index(pieces)))
    rest, value = fold.cast(term, _WIDE), zero
    for k in range(pieces):
        shift = fold.select(is_finite, bound, zero)
        rounded = (rest + shift) - shift
        value = rounded if k == 0 else fold.select(piece == k, rounded, value)
        rest, bound = fold.select(is_finite, rest - rounded, zero), bound * (headroom * _EPSILON)
    where = value != 0 if op.where is TRUE else fold.select(op.where, value != 0, False)
    # An element's pieces lie side by side, so that neighbouring threads add them in one transaction.
    sums = _like(op, "pieces", "+", (*op.shape, pieces), value, where, piece)

    point = spatial_axes(op.shape)
    total = functools.reduce(operator.add, (Read(sums, (*point, fold.index(k))) for k in range(pieces)))
    return define(point, (fold.cast(total, op.dtypes[0]),), op.name, location=op.location)


def _pieces_needed(count: int, dtype: str) -> int:
    """Return how many keep what is dropped, beside the largest term, below the error of a float64 sum.

    For float32 terms it need only be below the rounding of the result.
    """
    tolerance = _EPSILON / 2 if dtype == _WIDE else 2.0**-22 / count
    kept = min(4 * count * _EPSILON, 0.5)
    return min(math.ceil(math.log2(tolerance) / math.log2(kept)), _MOST_PIECES)


def _like(
    op: ScatterOp, suffix: str, combine: str, shape: Shape, value: Expr, where: Expr, *last: Axis
) -> Tensor:
    """Return a scatter from zeros over the points of ``op`` and ``last``, with axes of its own."""
    name = f"{op.name}_{suffix}"
    zero = fold.const(0, value.dtype)
    base = define(spatial_axes(shape), (zero,), f"{name}_zeros", tag.ELEMWISE, op.location)
    fresh = {axis: Axis(axis.name, axis.dom, axis.kind) for axis in (*op.axis, *op.reduce_axis)}
    where, value, *indices = substitute_all((where, value, *op.indices), fresh)
    return op.revised(
        name=name,
        shape=shape,
        dtypes=(value.dtype,),
        operator=combine,
        base=base.output(0),
        axis=(*(fresh[axis] for axis in op.axis), *last),
        reduce_axis=tuple(fresh[axis] for axis in op.reduce_axis),
        indices=(*indices, *last),
        value=value,
        where=where,
    ).output(0)
