"""Schedule any graph for a CPU."""

from __future__ import annotations

from tedsl.lang.tensor import ComputeOp, ScanOp, ScatterOp
from tedsl.schedules.legality import is_inlinable, is_movable
from tedsl.schedules.templates.costs import TRANSCENDENTAL, is_constant, moving, tensor_bytes, volume
from tedsl.schedules.templates.cpu.contraction import schedule_contraction
from tedsl.schedules.templates.cpu.recurrences import schedule_scan, schedule_scatter
from tedsl.schedules.templates.cpu.rows import schedule_group
from tedsl.schedules.templates.cpu.transpose import schedule_transpose, transposed_read
from tedsl.schedules.templates.flow import Node, contraction_operands, flow_graph
from tedsl.schedules.templates.groups import Group, find_groups
from tedsl.schedules.templates.inline import inline_cheap_stages
from tedsl.schedules.templates.request import Request

_FEW_ROWS = 16
_LONG_ROW = 2**16
_CHEAPER_THAN_MEMORY = 3 * TRANSCENDENTAL
_SMALL_CONTRACTION = 2**12


def schedule_for_cpu(request: Request) -> None:
    schedule = request.schedule
    recompute = request.choices.flag("recompute", False)
    inline_cheap_stages(
        schedule.stages, request.is_custom, _CHEAPER_THAN_MEMORY if recompute else TRANSCENDENTAL - 1
    )
    nodes, groups = _grouped(request)
    if wasteful := [
        node for group in groups for node in group.rows if _better_recomputed(node, group, request)
    ]:
        for node in wasteful:
            node.stage.compute_inline()
        nodes, groups = _grouped(request)
    for group in groups:
        schedule_group(group, request)
    grouped = {node for group in groups for node in group.rows}
    for node in nodes:
        if node in grouped or request.is_custom(node.stage):
            continue
        if isinstance(node.stage.op, ScanOp):
            schedule_scan(node, nodes, request)
        elif isinstance(node.stage.op, ScatterOp):
            schedule_scatter(node, request)
        elif _is_contraction(node):
            schedule_contraction(node, request)
        elif not node.stage._scan and (read := transposed_read(node)) is not None:
            schedule_transpose(node, read, request)


def _grouped(request: Request) -> tuple[list[Node], list[Group]]:
    nodes = flow_graph(request.schedule)

    def eligible(node: Node) -> bool:
        stage = node.stage
        special = (
            stage._scan
            or request.is_custom(stage)
            or _is_contraction(node)
            or transposed_read(node) is not None
        )
        return isinstance(stage.op, ComputeOp) and not special

    return nodes, find_groups(nodes, eligible, lambda node: _has_enough_rows(node, request))


def _is_contraction(node: Node) -> bool:
    return (
        not node.stage._scan
        and contraction_operands(node.stage) is not None
        and volume(node.axes) > _SMALL_CONTRACTION
    )


def _has_enough_rows(node: Node, request: Request) -> bool:
    """Whether whole rows keep every thread busy. If not, each row is split among them."""
    rows, length = moving(node.spatial), volume(node.reduced)
    reduced = set(node.reduced)
    along_memory = any(
        read.indices and not reduced.isdisjoint(read.indices[-1].free) for read in node.all_reads()
    )
    if not along_memory or not is_constant(rows) or length < _LONG_ROW:
        return True
    return not request.choices.flag("split_rows", volume(rows) < _FEW_ROWS)


def _better_recomputed(node: Node, group: Group, request: Request) -> bool:
    """Whether a large value that another group needs costs less to compute again than to store whole."""
    large = request.target.l2_bytes
    if group.is_internal(node) or not is_inlinable(node.stage) or node.cost > _CHEAPER_THAN_MEMORY:
        return False
    sources = [each for each in node.reads if tensor_bytes(each.stage.output()) > large]
    return (
        tensor_bytes(node.stage.output()) > large
        and len(sources) <= 2
        and all(each.is_input for each in sources)
        and all(is_movable(each.stage) and volume(each.axes) <= volume(node.axes) for each in node.readers)
    )
