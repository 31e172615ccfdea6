"""The order of an intermediate tensor's axes is the compiler's to choose."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from tedsl.analysis.access import nominal_size, nonunit, reuses_operands, whole_axis
from tedsl.ir.expr import ONE, ZERO, Axis, Has, Read
from tedsl.ir.walk import substitute_all
from tedsl.lang.tensor import ComputeOp, Operation, Tensor, same_shape
from tedsl.rewrite.canonical.classes import AxisClass, AxisClasses
from tedsl.rewrite.canonical.reindex import Change, axis_like, reindex
from tedsl.rewrite.edit import Edit

_SHORTEST_ROW = 16
"""A shorter one would leave most of a vector empty, in the product too."""


def order_axes(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Lay a product out, with all that has its axes, so that the reductions of it run along rows."""
    classes = AxisClasses(outputs)
    tensors: dict[frozenset[AxisClass | None], list[ComputeOp]] = {}
    wishes: dict[frozenset[AxisClass | None], list[ComputeOp]] = {}
    for op in classes.stages:
        for table, axes in (tensors, op.axis), (wishes, (*op.axis, *op.reduce_axis)):
            space = frozenset(classes.of(op, axis) for axis in nonunit(axes))
            if len(space) == len(nonunit(axes)) > 1 and None not in space:
                table.setdefault(space, []).append(op)
    changes: dict[Operation, list[Change]] = {}
    for space, stages in tensors.items():
        readers = [op for op in wishes.get(space, ()) if not reuses_operands(op)]
        reductions = [op for op in readers if nonunit(op.reduce_axis) and nonunit(op.axis)]
        is_tied = any(op in classes.outputs for op in stages) or any(map(_reads_all_of_an_input, readers))
        if is_tied or not reductions or not any(map(reuses_operands, stages)):
            continue
        leader = min(reductions, key=lambda op: len(nonunit(op.reduce_axis)))
        if nominal_size([nonunit(leader.reduce_axis)[-1].extent]) < _SHORTEST_ROW:
            continue
        order = [classes.of(leader, axis) for axis in nonunit((*leader.axis, *leader.reduce_axis))]
        for op in stages:
            own = nonunit(op.axis)
            wanted = sorted(own, key=lambda axis: order.index(classes.of(op, axis)))
            if any(a is not b for a, b in zip(own, wanted, strict=True)):
                fresh = {axis: axis_like(axis, axis.extent) for axis in wanted}
                changes[op] = [Change(fresh, {new: old for old, new in fresh.items()})]
    return reindex(outputs, changes) if changes else outputs


def _reads_all_of_an_input(op: ComputeOp) -> bool:
    every = set(nonunit((*op.axis, *op.reduce_axis)))
    return any(every <= read.free and not isinstance(read.tensor.op, ComputeOp) for read in op.reads)


def match_layouts(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Give a reduction the shape of the output that is made from it, so that it can be summed there."""
    edit = Edit(outputs)
    results = dict.fromkeys(tensor.op for tensor in outputs)
    uses = collections.Counter([*results, *(read.tensor.op for op in edit.order for read in op.reads)])
    wanted: dict[Operation, tuple[ComputeOp, Read]] = {}
    for result in (op for op in results if isinstance(op, ComputeOp) and op.reduction is None):
        for read in result.reads:
            if uses[read.tensor.op] == 1 and _is_rearranged(read, result):
                wanted[read.tensor.op] = result, read
    for old, op in edit.stages() if wanted else ():
        if old in wanted:
            result, read = wanted[old]
            fresh = {axis: Axis(axis.name, axis.dom) for axis in result.axis}
            point = dict(zip(op.axis, substitute_all(read.indices, fresh), strict=True))
            new = op.revised(
                axis=tuple(fresh.values()), shape=result.shape, body=substitute_all(op.body, point)
            )
            own = {index: axis for axis, index in zip(op.axis, read.indices, strict=True)}
            indices = tuple(ZERO if axis.extent is ONE else own[axis] for axis in result.axis)
            edit.inline(old, [Read(tensor, indices) for tensor in new.outputs])
    return edit.finish()


def _is_rearranged(read: Read, result: ComputeOp) -> bool:
    """Whether ``read`` takes each element of a reduction once, in another order or with other unit axes."""
    op = read.tensor.op
    if not isinstance(op, ComputeOp) or op.reduction is None or read.has & Has.CHECKED:
        return False
    found = [whole_axis(read, k) for k, axis in enumerate(op.axis) if axis.extent is not ONE]
    own = nonunit(result.axis)
    if len(found) != len(own) or len(own) < 2 or set(found) != set(own):
        return False
    return not same_shape(op.shape, result.shape) or any(a is not b for a, b in zip(found, own, strict=True))
