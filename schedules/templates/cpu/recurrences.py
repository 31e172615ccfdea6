"""Scans and scatters: their steps stay in order, and their independent axes go to threads and lanes."""

from __future__ import annotations

import math

from tedsl.analysis.access import nonunit
from tedsl.ir.expr import Axis, Const
from tedsl.ir.walk import reads
from tedsl.lang.steps import axis_at, cell_dimensions, typical_size
from tedsl.lang.tensor import ComputeOp, ScatterOp
from tedsl.schedules.fusion.costs import TRANSCENDENTAL, estimate, is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.inlining import expanded
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cpu.machine import LEAST_PARALLEL_WORK, MOST_LANES, fitted, register_lanes
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request
from tedsl.schedules.templates.steps import Template, element_cost, schedule_step, step_stages, step_work

_ENOUGH_TASKS = 16
_LONGEST_RUN = 1024
_SHARING_ROWS = 192
"""Recurrences that go together when they multiply by one matrix: whole register tiles of any height."""
_INTERLEAVED = 16
_LEAST_SHARED_OPERAND = 2048


def schedule_scan(scan: Stage, request: Request, template: Template) -> None:
    """Give each task a tile of the batch for all the steps. With too few tiles, threads share each step."""
    op = scan.op
    time, *batch = op.axis
    stages, work = step_stages(scan), step_work(scan)
    tiles = _tiles(scan, stages, work)
    tasks = math.prod(
        -(-estimate(axis.extent) // tiles[k]) for k, axis in zip(op.batch, batch, strict=True) if k in tiles
    )
    outer = [
        axis if tiles[k] == 1 else scan.split(axis, tiles[k])[0]
        for k, axis in zip(op.batch, batch, strict=True)
        if k in tiles
    ]
    order_first(scan, (*outer, time))
    step_of_task = work * volume(batch) // max(tasks, 1)
    shares_steps = tasks < _ENOUGH_TASKS // 2 and step_of_task >= _ENOUGH_TASKS * LEAST_PARALLEL_WORK
    if outer and work * volume(op.axis) >= LEAST_PARALLEL_WORK and not shares_steps:
        scan.parallel(fused(scan, outer))
    if not schedule_step(scan, tiles, request, template):
        for stage in stages:
            if isinstance(stage.op, ComputeOp) and not request.is_custom(stage):
                stage.vectorize(stage.op.axis[-1])


def _tiles(scan: Stage, stages: list[Stage], work: int) -> dict[int, int]:
    """Return the tile of each batch dimension that is cut. The others lie whole within a step."""
    op = scan.op
    lengths = dict(zip(op.batch, (axis.extent for axis in op.axis[1:]), strict=True))
    tiles = {k: _SHARING_ROWS if _shares_operand(scan, stages, k) else 1 for k in op.batch}
    last = max(state.ndim for state in op.state) - 1
    if last in tiles:
        others = typical_size([extent for k, extent in lengths.items() if k != last])
        run = estimate(lengths[last]) * others // _ENOUGH_TASKS
        tiles[last] = min(1 << (max(run, MOST_LANES).bit_length() - 1), _LONGEST_RUN)
    elif tiles and _own_elements(scan) == 1 and work > TRANSCENDENTAL:
        # Nothing else could fill a vector, and this much arithmetic is worth gathering the lanes.
        tiles[op.batch[-1]] = _INTERLEAVED
    return {
        k: tile
        for k, tile in tiles.items()
        if tile == 1 or not isinstance(lengths[k], Const) or estimate(lengths[k]) > tile
    }


def _own_elements(scan: Stage) -> int:
    """Return the size of the largest stage in one step of one recurrence."""
    op = scan.op
    places = [cell_dimensions(op, k) for k in (op.dimension, *op.batch)]

    def size(stage: ComputeOp) -> int:
        own = (axis for k, axis in enumerate(stage.axis) if all(each[stage] != k for each in places))
        return volume((*own, *stage.reduce_axis))

    return max(size(stage) for stage in op.cell if isinstance(stage, ComputeOp))


def _shares_operand(scan: Stage, stages: list[Stage], dimension: int) -> bool:
    """Whether a cheap reduction, such as a matrix product, reuses a large operand along ``dimension``."""
    places = cell_dimensions(scan.op, dimension)
    for stage in stages:
        op, place = stage.op, places.get(stage.origin_op)
        if place is not None and isinstance(op, ComputeOp) and element_cost(stage) < TRANSCENDENTAL:
            own, reduced = axis_at(op, place), set(op.reduce_axis)
            for read in reads(expanded(stage)):
                axes = [axis for axis in read.free if isinstance(axis, Axis) and axis.kind != "scan"]
                is_shared = own not in read.free and not reduced.isdisjoint(axes)
                if is_shared and volume(axes) >= _LEAST_SHARED_OPERAND:
                    return True
    return False


def schedule_scatter(node: Node, request: Request) -> None:
    stage, op = node.stage, node.stage.op
    assert isinstance(op, ScatterOp)
    outer, inner = nonunit(op.axis), []
    if outer and op.indices[-1] is outer[-1]:
        lanes = fitted(4 * register_lanes([node], request.target), estimate(outer[-1].extent))
        outer[-1], lane = stage.split(outer[-1], lanes)
        inner = [lane]
        stage.vectorize(lane)
    order_first(stage, (*outer, *op.reduce_axis, *inner))
    if outer and (not is_constant(outer) or volume(node.axes) * node.cost >= LEAST_PARALLEL_WORK):
        stage.parallel(fused(stage, outer))
