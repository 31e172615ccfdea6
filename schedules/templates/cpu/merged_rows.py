"""Let an output whose rows span two axes join the stages that hold them as one.

The gradient of ``loss(logits.reshape(-1, classes))`` is the usual case.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from tedsl.ir.expr import Axis, Const, Read
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import substitute_all
from tedsl.schedules.fusion.flow import Node, flow_graph
from tedsl.schedules.legality import is_inlinable, is_movable
from tedsl.schedules.relations import Fuse
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage


def flow_with_merged_rows(schedule: Schedule, is_free: Callable[[Stage], bool]) -> list[Node]:
    """Return the flow graph, having merged the rows of the stages that ``is_free`` allows."""
    nodes = flow_graph(schedule)
    # A value for each row that stands in between is inlined: the back end lifts it out of the row's loop.
    between = [node for node in nodes if node.readers and is_free(node.stage) and _stands_between(node)]
    for node in between:
        node.stage.compute_inline()
    nodes = flow_graph(schedule) if between else nodes
    for node in nodes:
        if is_free(node.stage):
            _merge_rows(node)
    return nodes


def _stands_between(node: Node) -> bool:
    if node.is_input or not is_inlinable(node.stage) or _merged_pair(node) is None:
        return False
    return all(
        not reader.readers
        and not reader.reduced
        and all(reader.spatial[-1] not in read.free for read in reader.reads[node])
        for reader in node.readers
        if reader.spatial
    )


def _merge_rows(node: Node) -> None:
    """Fuse the axes that ``node`` reads as ``i * extent(j) + j``, and describe it by the fused axis."""
    stage = node.stage
    if node.is_input or node.readers or node.reduced or not is_movable(stage):
        return
    if (
        not all(isinstance(relation, Fuse) for relation in stage._relations)
        or stage._kinds
        or stage._attached
    ):
        return
    for outer, inner, fused in stage._relations:  # type: ignore[misc]
        _describe_by(node, outer, inner, fused)
    while pair := _merged_pair(node):
        _describe_by(node, *pair, stage.fuse(*pair))


def _merged_pair(node: Node) -> tuple[Axis, Axis] | None:
    computed = (reads for producer, reads in node.reads.items() if not producer.is_input)
    indices = {index for reads in computed for read in reads for index in read.indices}
    if all(isinstance(index, Axis | Const) for index in indices):
        return None
    for start, count in itertools.product(range(len(node.spatial)), range(2, len(node.spatial) + 1)):
        if len(run := node.spatial[start : start + count]) == count and _flat_index(run) in indices:
            return run[0], run[1]
    return None


def _flat_index(axes: Sequence[Axis]) -> object:
    index = axes[0] + 0
    for axis in axes[1:]:
        index = index * axis.extent + axis
    return simplify(index)


def _describe_by(node: Node, outer: Axis, inner: Axis, fused: Axis) -> None:
    node.spatial = tuple(fused if axis is outer else axis for axis in node.spatial if axis is not inner)
    point, facts = {outer: fused // inner.extent, inner: fused % inner.extent}, Facts().over(node.spatial)
    for reads in node.reads.values():
        reads[:] = [
            Read(each.tensor, simplify_all(substitute_all(each.indices, point), facts)) for each in reads
        ]
