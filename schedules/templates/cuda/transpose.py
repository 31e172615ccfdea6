"""A map that reads across memory: go through a tile of shared memory, so that both sides coalesce."""

from __future__ import annotations

from tedsl.analysis.access import nonunit
from tedsl.ir.expr import Axis, Read
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cuda.machine import (
    BLOCK,
    BLOCK_X,
    THREAD_X,
    THREAD_Y,
    WARP,
    bind,
    is_only_read,
)
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request


def tileable(node: Node, read: Read) -> bool:
    """Whether one box of the tensor serves a tile of the result, with nothing to spare."""
    axes = [index for index in read.indices if index.free]
    return (
        is_only_read(node, read)
        and all(isinstance(axis, Axis) for axis in axes)
        and len(set(axes)) == len(axes)
    )


def schedule_transpose(node: Node, read: Read, request: Request) -> None:
    schedule, stage = request.schedule, node.stage
    height = request.choices.pick(f"{node.key}.tile", (32, 64), 32)
    row, column = read.indices[-1], nonunit(node.spatial)[-1]
    assert isinstance(row, Axis)
    tile = schedule[schedule.cache_read(read.tensor, "shared", [stage])]
    others = [axis for axis in node.spatial if axis is not row and axis is not column]
    row_tile, column_tile, inner_row, inner_column = stage.tile(row, column, WARP, height)
    order_first(stage, (*others, row_tile, column_tile))
    block = fused(stage, (*others, row_tile, column_tile))
    bind(stage, block, BLOCK_X)
    _cover(stage, inner_row, inner_column)

    tile.compute_at(stage, block)
    across = next(axis for axis, index in zip(tile.op.axis, read.indices, strict=True) if index is column)
    order_first(tile, [axis for axis in tile.op.axis[:-1] if axis is not across])
    _cover(tile, across, tile.op.axis[-1])


def _cover(stage: Stage, rows: Axis, columns: Axis) -> None:
    """Give each warp whole rows of a tile."""
    step, warp = stage.split(rows, BLOCK // WARP)
    run, lane = stage.split(columns, WARP)
    bind(stage, warp, THREAD_Y)
    bind(stage, lane, THREAD_X)
    stage.unroll(step)
    stage.unroll(run)
