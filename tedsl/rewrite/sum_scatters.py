"""The rewrite "sum_scatters": write a scatter of a few values into each row as a sum for each element.

That is more arithmetic, but any part of the result can then be computed alone. The gradient of picking a
row's top few classes is such a scatter, and would be as large as the logits.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.access import nonunit
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Axis, Const, Expr, Has, Read, Reduce
from tedsl.ir.walk import rewrite_all, substitute_all
from tedsl.lang import reducers, tag
from tedsl.lang.compute import spatial_axes
from tedsl.lang.tensor import ComputeOp, Operation, ScatterOp, Tensor
from tedsl.rewrite import canonical
from tedsl.rewrite.edit import Edit

_MOST_VALUES = 256


def sum_scatters(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit = Edit(outputs)
    kept = {tensor.op.base.op for tensor in outputs if isinstance(tensor.op, ScatterOp)}
    sums: dict[Operation, Operation] = {}

    def summed(node: Expr) -> Expr | None:
        if not isinstance(node, Read) or not isinstance(op := node.tensor.op, ScatterOp):
            return None
        if op not in sums:
            sums[op] = _as_sum(op) if op.base.op not in kept and _is_short(op) else op
        return Read(sums[op].output(0), node.indices)

    for old, op in edit.stages():
        edit.rewrite(old, rewrite_all(op.body, summed, lambda node: node.has & Has.READ))
    results = edit.finish()
    return outputs if results is outputs else canonical.axes(results)


def _is_short(op: ScatterOp) -> bool:
    base, count = op.base.op, fold.product(axis.extent for axis in op.reduce_axis)
    from_zero = isinstance(base, ComputeOp) and base.body[0] is fold.const(0, op.dtypes[0])
    rows = [index for index, extent in zip(op.indices, op.shape, strict=True) if _is_row(index, extent, op)]
    has_rows = bool(nonunit(op.axis)) and set(rows) == set(op.axis) and len(rows) == len(op.axis)
    is_few = not isinstance(count, Const) or count.value <= _MOST_VALUES
    return op.operator == "+" and from_zero and has_rows and is_few


def _is_row(index: Expr, extent: int | Expr, op: ScatterOp) -> bool:
    return any(index is axis and axis.extent is fold.index(extent) for axis in op.axis)


def _as_sum(op: ScatterOp) -> Operation:
    axes = spatial_axes(op.shape)
    pairs = list(zip(op.indices, op.shape, axes, strict=True))
    rows = {index: axis for index, extent, axis in pairs if _is_row(index, extent, op)}
    lands = fold.conjunction(axis == index for index, _, axis in pairs if index not in rows)
    zero = fold.const(0, op.value.dtype)
    points = {axis: Axis(axis.name, axis.dom, "reduce") for axis in op.reduce_axis}
    term = fold.select(op.where, fold.select(lands, op.value, zero), zero)
    (term,) = substitute_all((term,), {**rows, **points})
    return ComputeOp(
        name=op.name,
        shape=op.shape,
        dtypes=op.dtypes,
        tag=tag.COMM_REDUCE,
        location=op.location,
        conditions=op.conditions,
        axis=axes,
        body=(Reduce(reducers.sum.typed((term.dtype,)), (term,), tuple(points.values()), TRUE, 0),),
    )
