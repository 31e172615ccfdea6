"""A map that reads across memory: go through a small tile, so that both sides move whole lines."""

from __future__ import annotations

from tedsl.ir.expr import Axis, Read
from tedsl.schedules.fusion.costs import moving, volume
from tedsl.schedules.fusion.flow import Node, private_readers
from tedsl.schedules.templates.cpu.machine import LEAST_PARALLEL_WORK, register_lanes
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_BLOCK_TILES = 4


def schedule_transpose(node: Node, read: Read, request: Request) -> None:
    schedule, stage = request.schedule, node.stage
    lanes = register_lanes([node], request.target)
    tiles = request.choices.pick(f"stage{node.number}.tiles", (1, 2, 4, 8, 16), _BLOCK_TILES)
    row, column = read.indices[-1], moving(node.spatial)[-1]
    assert isinstance(row, Axis)
    others = [axis for axis in node.spatial if axis is not row and axis is not column]
    row_tile, column_tile, row_inner, lane = stage.tile(row, column, lanes, lanes)
    row_block, column_block, row_tile, column_tile = stage.tile(row_tile, column_tile, tiles, tiles)
    order_first(stage, (*others, row_block, column_block, row_tile, column_tile, row_inner, lane))
    stage.vectorize(lane)
    blocks = fused(stage, (*others, row_block, column_block))
    if volume(node.axes) * node.cost >= LEAST_PARALLEL_WORK // 4:
        stage.parallel(blocks)
    once = sum(each.tensor is read.tensor for each in node.all_reads()) == 1
    if once and (readers := private_readers(read.tensor, [stage])):
        tile = schedule[schedule.cache_read(read.tensor, "local", readers)]
        tile.compute_at(stage, column_tile)
        tile.vectorize(tile.op.axis[-1])
