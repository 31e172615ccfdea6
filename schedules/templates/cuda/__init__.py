"""Schedule any graph for a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.access import nonunit
from tedsl.ir.dtypes import byte_size, working_dtype
from tedsl.ir.expr import Read
from tedsl.lang.tensor import ComputeOp, ScanOp, ScatterOp
from tedsl.schedules.fusion.chunks import Chunks
from tedsl.schedules.fusion.costs import TRANSCENDENTAL, is_constant, volume
from tedsl.schedules.fusion.flow import Node, flow_graph, transposed_read
from tedsl.schedules.fusion.groups import Group, Order
from tedsl.schedules.fusion.inline import inline_cheap_stages
from tedsl.schedules.fusion.planner import Backend, Grouping, plan_fusion
from tedsl.schedules.fusion.pricing import Prices
from tedsl.schedules.intrinsics import CUBLAS, MMA, MMA_TF32
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cuda.chunk_edges import deal_depth, schedule_chunk_edge
from tedsl.schedules.templates.cuda.columns import deal_columns
from tedsl.schedules.templates.cuda.held_values import values_to_hold
from tedsl.schedules.templates.cuda.library import find_library_products, schedule_library_product
from tedsl.schedules.templates.cuda.machine import is_foreseen, runs_along
from tedsl.schedules.templates.cuda.maps import schedule_map
from tedsl.schedules.templates.cuda.padding import align_rows
from tedsl.schedules.templates.cuda.recurrences import schedule_scatter
from tedsl.schedules.templates.cuda.row_plan import longest_held_row
from tedsl.schedules.templates.cuda.rows import schedule_rows
from tedsl.schedules.templates.cuda.tensor_cores import (
    find_products,
    products_in_registers,
    schedule_products,
)
from tedsl.schedules.templates.cuda.tiles import find_tiles, schedule_tiles
from tedsl.schedules.templates.cuda.totals import Hosts, schedule_scalar
from tedsl.schedules.templates.cuda.transpose import schedule_transpose, tileable
from tedsl.schedules.templates.request import Request

_CHEAPER_THAN_MEMORY = 6 * TRANSCENDENTAL
"""Instructions for each element that a GPU repeats in the time it waits for memory anyway."""
_PRICES = Prices(
    (), memory=10, launch=2**27, sort_copies=4, step=128, least=32, half_products=16, least_summed_rows=1024
)
_LONG_ROW = 2**15
_ROW_FOR_ONE_CLUSTER = 2**19


def schedule_for_cuda(request: Request) -> Schedule:
    request, chunks, _ = plan_fusion(request, Backend(_prepare, _PRICES, _is_alone, products_in_registers))
    schedule = request.schedule
    nodes = flow_graph(schedule)
    unchunked = [node for node in nodes if node.stage not in chunks.parts]
    dealt = [node for node in unchunked if _is_ordinary(node, request) and deal_columns(node, request)]
    library = find_library_products(nodes, chunks, request)
    dealt += [node for node in nodes if node.stage not in library and deal_depth(node, chunks, request)]
    nodes = flow_graph(schedule) if dealt else nodes

    products = find_products([node for node in nodes if node.stage not in library], chunks, request)
    results = {node: each.epilogue.node if each.epilogue else node for node, each in products.items()}
    align_rows(results | {node: node for node in nodes if node.stage in library}, request)
    epilogues = {product.epilogue.node for product in products.values() if product.epilogue}
    groups = chunks.groups(
        nodes,
        lambda node: node not in epilogues and _is_ordinary(node, request),
        lambda node: _has_enough_rows(node, request),
    )
    grouped = {node for group in groups for node in group.rows}
    # Found first, since scheduling a stage may redefine its neighbours.
    tiled = {node: find_tiles(node) for node in nodes if node not in grouped}
    _schedule_groups(groups, chunks, nodes, request)
    schedule_products(products, chunks, request)
    for node, tiles in tiled.items():
        stage = node.stage
        if node.is_input or request.is_custom(stage) or stage._scan or node in epilogues or node in products:
            continue
        if isinstance(stage.op, ScanOp):
            continue
        if isinstance(stage.op, ScatterOp):
            schedule_scatter(node)
        elif stage in library:
            schedule_library_product(node, library[stage], chunks.part(stage))
        elif tiles is not None:
            schedule_tiles(node, tiles, request, chunks.part(stage))
        elif chunks.shares_loop(stage):
            schedule_chunk_edge(node, chunks.parts[stage])
        elif (read := _tiled_read(node)) is not None:
            schedule_transpose(node, read, request)
    chunks.close()
    return schedule


def _prepare(request: Request) -> Grouping:
    schedule = request.schedule
    if request.choices.flag("online", any(_outgrows_memory(stage, request) for stage in schedule.stages)):
        request.rewrite("online")
    request.rewrite("reproducible_scatters")
    request.rewrite("inline_gathers")
    if CUBLAS.runs_on(request.target) or MMA_TF32.runs_on(request.target):
        request.rewrite("plain_products")
    if MMA.runs_on(request.target):
        request.rewrite("round_factors")
    held = values_to_hold(request, _is_ordinary, _has_enough_rows)
    inline_cheap_stages(
        schedule.stages,
        lambda stage: request.is_custom(stage) or stage.origin_op in held,
        _CHEAPER_THAN_MEMORY,
    )
    nodes = flow_graph(schedule)
    groups = Chunks().groups(
        nodes, lambda node: _is_ordinary(node, request), lambda node: _has_enough_rows(node, request)
    )
    return Grouping(nodes, groups)


def _is_alone(node: Node, request: Request) -> bool:
    return find_tiles(node) is not None


def _schedule_groups(
    groups: Sequence[Group], chunks: Chunks, nodes: Sequence[Node], request: Request
) -> None:
    hosts: Hosts = {}
    order = Order(nodes)
    for members in chunks.members(nodes):
        order.merge(members)
    for group in groups:
        order.merge(list(group.rows))
        part = chunks.part(group.anchor.stage)
        if group.rows[group.anchor] and group.inner(group.anchor):
            hosts |= schedule_rows(group, request, part.multiple(group.rows[group.anchor]))
        elif part:
            # The last block of a map runs past the chunk, and would compute a fused producer there.
            for node, rows in group.rows.items():
                schedule_map(Group(node, {node: rows}, group.kept), request)
        elif group.rows[group.anchor]:
            hosts |= schedule_map(group, request)
    for node in (group.anchor for group in groups if not group.rows[group.anchor]):
        hosts[node] = schedule_scalar(node, hosts, order)


def _outgrows_memory(stage: Stage, request: Request) -> bool:
    """Whether ``stage`` finds the maximum of rows that may be too long to hold."""
    reduction = stage.op.reduction if isinstance(stage.op, ComputeOp) else None
    if reduction is None or reduction.reducer.operator != "max":
        return False
    longest = longest_held_row(request.target, byte_size(working_dtype(reduction.dtype)))
    return not is_constant(reduction.axes) or volume(reduction.axes) > longest or not nonunit(stage.op.axis)


def _is_ordinary(node: Node, request: Request) -> bool:
    stage = node.stage
    if not isinstance(stage.op, ComputeOp) or stage._scan or request.is_custom(stage):
        return False
    return find_tiles(node) is None and _tiled_read(node) is None


def _tiled_read(node: Node) -> Read | None:
    read = transposed_read(node)
    return read if read is not None and tileable(node, read) else None


def _has_enough_rows(node: Node, request: Request) -> bool:
    """Whether to keep each row within a block or a cluster. If not, several blocks split it."""
    rows, reduced = nonunit(node.spatial), nonunit(node.reduced)
    along_memory = any(runs_along(read, reduced[-1]) for read in node.all_reads())
    if not along_memory or not is_foreseen(rows) or volume(reduced) <= _LONG_ROW:
        return True
    read_again = any(len(source.readers) > 1 for source in node.reads)
    few = volume(rows) < request.target.sm_count and (
        not read_again or volume(reduced) > _ROW_FOR_ONE_CLUSTER
    )
    return not request.choices.flag("split_rows", few)
