"""Schedule any graph for a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir.dtypes import byte_size, working_dtype
from tedsl.ir.expr import Read
from tedsl.lang.tensor import ComputeOp, ScanOp, ScatterOp
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.costs import TRANSCENDENTAL, is_constant, moving, volume
from tedsl.schedules.templates.cuda.columns import deal_columns
from tedsl.schedules.templates.cuda.contraction import find_contraction, schedule_contraction
from tedsl.schedules.templates.cuda.machine import runs_along
from tedsl.schedules.templates.cuda.maps import schedule_map
from tedsl.schedules.templates.cuda.recurrences import schedule_scan, schedule_scatter
from tedsl.schedules.templates.cuda.row_plan import longest_held_row
from tedsl.schedules.templates.cuda.rows import schedule_rows
from tedsl.schedules.templates.cuda.totals import Hosts, schedule_scalar
from tedsl.schedules.templates.cuda.transpose import schedule_transpose, tileable
from tedsl.schedules.templates.flow import Node, flow_graph, transposed_read
from tedsl.schedules.templates.groups import Group, Order, find_groups
from tedsl.schedules.templates.inline import inline_cheap_stages
from tedsl.schedules.templates.request import Request

_CHEAPER_THAN_A_REGISTER = 6 * TRANSCENDENTAL
"""Instructions for each element that a GPU repeats in the time it waits for memory anyway."""
_LONG_ROW = 2**15
_ROW_FOR_ONE_CLUSTER = 2**19


def schedule_for_cuda(request: Request) -> None:
    schedule = request.schedule
    if request.choices.flag("online", any(_outgrows_memory(stage, request) for stage in schedule.stages)):
        request.rewrite("online")
    recompute = request.choices.flag("recompute", True)
    inline_cheap_stages(schedule.stages, request.is_custom, _CHEAPER_THAN_A_REGISTER if recompute else 0)
    nodes = flow_graph(schedule)
    dealt = {node.stage for node in nodes if _is_ordinary(node, request) and deal_columns(node, request)}
    nodes = flow_graph(schedule) if dealt else nodes

    groups = find_groups(
        nodes, lambda node: _is_ordinary(node, request), lambda node: _has_enough_rows(node, request)
    )
    grouped = {node for group in groups for node in group.rows}
    # Found first, since scheduling a stage may redefine its neighbours.
    contractions = {node: find_contraction(node) for node in nodes if node not in grouped}
    _schedule_groups(groups, Order(nodes), request)
    for node, contraction in contractions.items():
        stage = node.stage
        if node.is_input or request.is_custom(stage) or stage._scan:
            continue
        if isinstance(stage.op, ScanOp):
            schedule_scan(node, nodes, request)
        elif isinstance(stage.op, ScatterOp):
            schedule_scatter(node)
        elif contraction is not None:
            schedule_contraction(node, contraction, request)
        elif (read := _tiled_read(node)) is not None:
            schedule_transpose(node, read, request)


def _schedule_groups(groups: Sequence[Group], order: Order, request: Request) -> None:
    hosts: Hosts = {}
    for group in groups:
        order.merge(list(group.rows))
        if group.rows[group.anchor]:
            hosts |= (schedule_rows if group.inner(group.anchor) else schedule_map)(group, request)
    for node in (group.anchor for group in groups if not group.rows[group.anchor]):
        hosts[node] = schedule_scalar(node, hosts, order)


def _outgrows_memory(stage: Stage, request: Request) -> bool:
    """Whether ``stage`` finds the maximum of rows that may be too long to hold."""
    reduction = stage.op.reduction if isinstance(stage.op, ComputeOp) else None
    if reduction is None or reduction.reducer.operator != "max":
        return False
    longest = longest_held_row(request.target, byte_size(working_dtype(reduction.dtype)))
    return not is_constant(reduction.axes) or volume(reduction.axes) > longest or not moving(stage.op.axis)


def _is_ordinary(node: Node, request: Request) -> bool:
    stage = node.stage
    if not isinstance(stage.op, ComputeOp) or stage._scan or request.is_custom(stage):
        return False
    return find_contraction(node) is None and _tiled_read(node) is None


def _tiled_read(node: Node) -> Read | None:
    read = transposed_read(node)
    return read if read is not None and tileable(node, read) else None


def _has_enough_rows(node: Node, request: Request) -> bool:
    """Whether to keep each row within a block or a cluster. If not, several blocks split it."""
    rows, reduced = moving(node.spatial), moving(node.reduced)
    along_memory = any(runs_along(read, reduced[-1]) for read in node.all_reads())
    if not along_memory or not is_constant(rows) or volume(reduced) <= _LONG_ROW:
        return True
    read_again = any(len(source.readers) > 1 for source in node.reads)
    few = volume(rows) < request.target.sm_count and (
        not read_again or volume(reduced) > _ROW_FOR_ONE_CLUSTER
    )
    return not request.choices.flag("split_rows", few)
