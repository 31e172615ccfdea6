"""A sort runs in a loop over chunks of its rows, with its keys, and in one phase only."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir.expr import ZERO, Axis, Read
from tedsl.lang.tensor import SortOp
from tedsl.schedules.fusion.flow import Node, flow_graph
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage


def is_sort(stage: Stage) -> bool:
    return isinstance(stage.op, SortOp)


def sort_of(stage: Stage) -> Stage | None:
    """Return the sort that ``stage`` is, or holds the keys of."""
    return stage if is_sort(stage) else next(filter(is_sort, stage._schedule._readers(stage)), None)


def can_chunk(stage: Stage) -> bool:
    """Whether ``stage`` is a sort of several rows, or its keys, and free to go into a loop."""
    sort = sort_of(stage)
    return sort is not None and len(sort.op.shape) > 1 and not sort._scan


def result_axes(stage: Stage) -> tuple[Axis, ...]:
    return stage.op.result_axes if isinstance(stage.op, SortOp) else stage.op.axis


def graph_with_sorts(schedule: Schedule) -> list[Node]:
    """Return the flow graph, with each sort that can be cut written as a reader of its keys' rows."""
    nodes = flow_graph(schedule)
    for node in nodes:
        if isinstance(op := node.stage.op, SortOp) and can_chunk(node.stage):
            (keys,) = node.reads
            node.spatial = op.result_axes
            node.reads[keys] = [Read(op.keys, (*node.spatial[:-1], ZERO))]
    return nodes


def allows(node: Node, cut: Sequence[Axis]) -> bool:
    """Whether ``node`` may be cut along these axes."""
    return sort_of(node.stage) is None or set(cut) <= set(node.spatial[:-1])
