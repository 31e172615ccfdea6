"""A contraction, such as a matrix product: a tile of the result in registers, fed from packed panels."""

from __future__ import annotations

from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import Axis, Read
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.costs import estimate, is_constant, moving, volume
from tedsl.schedules.templates.cpu.machine import LEAST_PARALLEL_WORK, fitted, register_lanes
from tedsl.schedules.templates.flow import Node, contraction_operands
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_ENOUGH_TASKS = 16
_LEAST_PACKED_ROWS = 12


def schedule_contraction(node: Node, request: Request) -> None:
    schedule, stage, target = request.schedule, node.stage, request.target
    name = f"stage{node.number}"
    if stage.output().dtype in HALVES:
        # The partial sums need float32 memory of their own.
        copy, stage = stage, schedule[schedule.cache_write(stage.output(), "global")]
        copy.vectorize(fused(copy, copy.op.axis))
    operands = contraction_operands(stage)
    assert operands is not None
    left, right = operands
    spatial = moving(stage.op.axis)
    column = [axis for axis in spatial if axis in right.free - left.free][-1]
    row = max(
        (axis for axis in spatial if axis in left.free - right.free), key=lambda axis: estimate(axis.extent)
    )
    batch = [axis for axis in stage.op.axis if axis is not row and axis is not column]
    *sums, depth = sorted(stage.op.reduce_axis, key=lambda axis: estimate(axis.extent))

    native = register_lanes([node], target)
    across = request.choices.pick(
        f"{name}.tile_vectors", (1, 2, 4), 4 if target.vector_registers >= 32 else 2
    )
    width = fitted(native * across, estimate(column.extent))
    height = request.choices.pick(
        f"{name}.tile_rows", (2, 4, 6, 8, 12), 6 if width > 2 * native or target.vector_registers < 32 else 12
    )
    height = max(min(height, estimate(row.extent)), 1)
    longest = request.choices.pick(f"{name}.depth", (128, 256, 512, 1024, 2048), 1024)
    pieces = -(-estimate(depth.extent) // longest)
    panels = volume(batch) * -(-estimate(column.extent) // width)
    tiles = -(-estimate(row.extent) // height)
    blocks = max(min(-(-_ENOUGH_TASKS // max(panels, 1)), tiles // 8), 1)

    row_tile, column_tile, row_inner, lane = stage.tile(row, column, height, width)
    row_block, row_tile = stage.split(row_tile, max(-(-tiles // blocks), 1))
    if pieces > 1 or not is_constant([depth]):
        piece, depth = stage.split(
            depth, -(-estimate(depth.extent) // max(pieces, 1)) if is_constant([depth]) else longest
        )
        sums.append(piece)
    order_first(stage, (*batch, row_block, column_tile, *sums, row_tile, depth, row_inner, lane))
    task = fused(stage, (*batch, row_block, column_tile))
    if volume(node.axes) >= LEAST_PARALLEL_WORK:
        stage.parallel(task)
    stage.unroll(row_inner)
    stage.vectorize(lane)
    if left.tensor is not right.tensor and (
        estimate(row.extent) >= _LEAST_PACKED_ROWS or right.indices[-1] is not column
    ):
        _pack(stage, right, column, (task, *sums)[-1])


def _pack(stage: Stage, operand: Read, fastest: Axis, at: Axis) -> None:
    """Copy the panel that one iteration of ``at`` needs, so that it lies along ``fastest`` with no gaps."""
    schedule = stage._schedule
    panel = schedule[schedule.cache_read(operand.tensor, "local", [stage])]
    panel.compute_at(stage, at)
    pairs = sorted(zip(panel.op.axis, operand.indices, strict=True), key=lambda pair: fastest in pair[1].free)
    order = [axis for axis, _ in pairs]
    panel.reorder_storage(*order)
    order_first(panel, order)
    panel.vectorize(order[-1])
