"""Schedule any graph for a CPU."""

from __future__ import annotations

from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import ZERO
from tedsl.lang.tensor import ComputeOp, ScanOp, ScatterOp
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.masked_rows import find_masked_rows
from tedsl.schedules.fusion.chunks import WHOLE, Chunks, Part
from tedsl.schedules.fusion.costs import TRANSCENDENTAL, is_constant, volume
from tedsl.schedules.fusion.flow import Node, flow_graph
from tedsl.schedules.fusion.inline import inline_cheap_stages
from tedsl.schedules.fusion.planner import Backend, Grouping, plan_fusion
from tedsl.schedules.fusion.pricing import DEFAULT_BUDGET, Prices
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cpu.long_rows import can_take_rows_in_turn, splits_rows, wants_rows_in_turn
from tedsl.schedules.templates.cpu.matrix_units import (
    find_product,
    prepare_products,
    schedule_product,
    with_unit_prices,
)
from tedsl.schedules.templates.cpu.nests import prefers_nest, schedule_nest
from tedsl.schedules.templates.cpu.padding import pad_rows
from tedsl.schedules.templates.cpu.recurrences import schedule_scatter
from tedsl.schedules.templates.cpu.rows import schedule_group
from tedsl.schedules.templates.cpu.storage import CHEAPER_THAN_MEMORY, shrink_whole_tensors
from tedsl.schedules.templates.request import Request

_LONG_ROW_BYTES = 512
"""From here on, picking one element from a row costs less than adding them all again."""


def schedule_for_cpu(request: Request) -> Schedule:
    target = request.target
    # Other processes and threads take their share of the last cache.
    caches = (target.l2_bytes, 1), (min(target.l3_bytes // 2, 2**25), 3)
    prices = with_unit_prices(Prices(caches, memory=8, launch=2**21, step=24), request)
    request, chunks, grouping = plan_fusion(request, Backend(_prepare, prices, _is_alone))
    pad_rows(chunks)
    nodes, groups = _grouped(request, chunks) if chunks.loops else grouping
    for group in groups:
        schedule_group(group, request, chunks.part(group.anchor.stage))
    grouped = {node for group in groups for node in group.rows}
    for node in nodes:
        if (
            node in grouped
            or request.is_custom(node.stage)
            or node.stage._scan
            or isinstance(node.stage.op, ScanOp)
        ):
            continue
        if isinstance(node.stage.op, ScatterOp):
            schedule_scatter(node, request)
        elif product := find_product(node, request, chunks.part(node.stage)):
            schedule_product(node, product, request, chunks.part(node.stage))
        elif isinstance(node.stage.op, ComputeOp):
            schedule_nest(node, request, chunks.part(node.stage), node.key)
    chunks.close()
    return request.schedule


def _prepare(request: Request) -> Grouping:
    schedule = request.schedule
    longest = max(map(_reduced_bytes, schedule.stages))
    if longest > request.target.l2_bytes and request.choices.flag(
        "online", longest > request.target.l3_bytes
    ):
        request.rewrite("online")
    if longest >= _LONG_ROW_BYTES:
        request.rewrite("leave_one_out")
    if "avx512f" not in request.target.features:
        request.rewrite("negative_exponents")
    request.rewrite("privatise_scatters")
    _compact_rows(request)
    prepare_products(request)
    request.rewrite("masked_regions")
    recompute = request.choices.flag("recompute", False)
    inline_cheap_stages(
        schedule.stages, request.is_custom, CHEAPER_THAN_MEMORY if recompute else TRANSCENDENTAL - 1
    )
    grouping = _grouped(request, Chunks())
    return _grouped(request, Chunks()) if shrink_whole_tensors(grouping.groups, request) else grouping


def _compact_rows(request: Request) -> None:
    outputs = [tensor for op in request.schedule.outputs for tensor in op.outputs]
    if rows := find_masked_rows(Edit(outputs), 8 * min(request.target.l3_bytes, 2**25)):
        has_room = request.memory_budget is None or request.memory_budget >= DEFAULT_BUDGET
        if request.choices.flag("compact_rows", has_room and rows.pays()):
            request.rewrite("compact_rows")


def _is_alone(node: Node, request: Request, part: Part = WHOLE) -> bool:
    if node.is_input or node.stage._scan:
        return False
    return find_product(node, request, part) is not None or prefers_nest(node, request, part)


def _reduced_bytes(stage: Stage) -> int:
    """Return the size of a row that ``stage`` takes the maximum of, which the online form reads once."""
    reduction = stage.op.reduction if isinstance(stage.op, ComputeOp) else None
    if reduction is None or reduction.reducer.operator != "max" or not is_constant(reduction.axes):
        return 0
    return volume(reduction.axes) * byte_size(reduction.dtype)


def _grouped(request: Request, chunks: Chunks) -> Grouping:
    nodes = flow_graph(request.schedule)

    def eligible(node: Node) -> bool:
        stage = node.stage
        special = stage._scan or request.is_custom(stage) or _is_alone(node, request, chunks.part(stage))
        empty = any(axis.extent is ZERO for axis in node.axes)
        return isinstance(stage.op, ComputeOp) and not special and not empty

    def in_turn(node: Node) -> bool:
        return node.stage not in chunks.parts and wants_rows_in_turn(node, request)

    groups = chunks.groups(nodes, eligible, lambda node: in_turn(node) or not splits_rows(node, request))
    turning = [group for group in groups if group.inner(group.anchor) and in_turn(group.anchor)]
    if not all(map(can_take_rows_in_turn, turning)):
        groups = chunks.groups(nodes, eligible, lambda node: not splits_rows(node, request))
    return Grouping(nodes, groups)
