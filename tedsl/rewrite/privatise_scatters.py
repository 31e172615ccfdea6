"""The rewrite "privatise_scatters": give each part of a long scatter into a small table its own copy.

The parts can then run on different threads. Their number follows from the shapes alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.autodiff.copying import Copier
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, ZERO, Axis, Const, Expr, Range, Read
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import substitute_all
from tedsl.lang import tag
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.declare import as_shape, reduce_axis
from tedsl.lang.graph import topological_order
from tedsl.lang.scatter import REDUCERS
from tedsl.lang.steps import parts
from tedsl.lang.tensor import Operation, ScatterOp, Tensor

_MOST_PARTS = 64
_LEAST_TERMS = 2**16
_TERMS_FOR_EACH_ELEMENT = 16
"""In a part. With so many, clearing the copies and adding them up costs little."""
_ENOUGH_APART = 1024
"""Points that cannot collide. So many keep the threads busy as they are."""


def privatise_scatters(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    order = topological_order(tensor.op for tensor in outputs)
    inner = {part for op in order for part in parts(op)}
    chosen = {op: count for op in order if op not in inner and (count := _count_of_parts(op)) is not None}
    if not chosen:
        return outputs
    copier = _Privatiser(chosen)
    copier.visit(outputs)
    return list(map(copier.current, outputs))


def _count_of_parts(op: Operation) -> Expr | None:
    if not isinstance(op, ScatterOp) or not op.reduce_axis or op.tag != tag.OPAQUE:
        return None
    apart = simplify(fold.product(axis.extent for axis in op.axis))
    if not isinstance(apart, Const) or apart.value >= _ENOUGH_APART:
        return None
    terms = apart * fold.product(axis.extent for axis in op.reduce_axis)
    each = fold.maximum(fold.product(op.shape) * _TERMS_FOR_EACH_ELEMENT, _LEAST_TERMS)
    count = simplify(
        fold.maximum(fold.minimum(terms // each, fold.minimum(_cut_axis(op).extent, _MOST_PARTS)), 1)
    )
    # For sizes that are not known yet, only a table that is known to be small is worth the extra stage.
    return count if (count.value > 1 if isinstance(count, Const) else isinstance(each, Const)) else None


def _cut_axis(op: ScatterOp) -> Axis:
    return max(op.reduce_axis, key=lambda axis: min(getattr(axis.extent, "value", _MOST_PARTS), _MOST_PARTS))


class _Privatiser(Copier):
    def __init__(self, counts: dict[Operation, Expr]) -> None:
        super().__init__({})
        self._counts = counts

    def needs(self, op: Operation) -> Sequence[Tensor]:
        return op.input_tensors

    def copy(self, op: Operation) -> Operation:
        copy = super().copy(op)
        return (
            _in_parts(copy, self._counts[op]) if op in self._counts and isinstance(copy, ScatterOp) else copy
        )


def _in_parts(op: ScatterOp, count: Expr) -> Operation:
    cut, reducer = _cut_axis(op), REDUCERS[op.operator]
    length = simplify(fold.ceil_divide(cut.extent, count))
    part, inner = Axis("part", Range(ZERO, count)), Axis(cut.name, Range(ZERO, length), "reduce")
    where, value, *indices = substitute_all(op.expressions, {cut: cut.dom.min + part * length + inner})
    if simplify(count * length == cut.extent) is not TRUE:
        exists = part * length + inner < cut.extent
        where = exists if where is TRUE else fold.select(exists, where, False)
    shape = as_shape((count, *op.shape), op.name)
    base = define(
        spatial_axes(shape), reducer.typed(op.dtypes).identities, op.base.name, tag.ELEMWISE, op.location
    )
    copies = op.revised(
        name=f"{op.name}_parts",
        shape=shape,
        base=base.output(0),
        axis=(part, *op.axis),
        reduce_axis=tuple(inner if axis is cut else axis for axis in op.reduce_axis),
        indices=(part, *indices),
        value=value,
        where=where,
    )
    point, k = spatial_axes(op.shape), reduce_axis((0, count), "part")
    return define(
        point, (reducer(Read(copies.output(0), (k, *point)), axis=k),), op.name, location=op.location
    )
