"""Scans and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir.expr import Axis
from tedsl.lang.tensor import ScanOp, ScatterOp
from tedsl.schedules.fusion.costs import moving, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cuda.machine import (
    BLOCK,
    BLOCK_X,
    BLOCK_Y,
    THREAD_X,
    THREAD_Y,
    WARP,
    bind,
    power_of_two,
)
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_STEP_FOR_ONE_THREAD = 512
"""Elements in one step of one recurrence. With more, a launch for each step is faster."""
_MOST_RUNS = 1024


def schedule_scan(node: Node, nodes: Sequence[Node], request: Request) -> None:
    """Give each thread one whole recurrence, or if a step is large, launch its stages step by step."""
    stage, op = node.stage, node.stage.op
    assert isinstance(op, ScanOp)
    cell = [each for each in nodes if each.stage._scan is stage and not each.is_input]
    time, *batch = op.axis
    step = sum(volume(each.axes) for each in cell) / max(volume(op.axis), 1)
    customised = any(request.is_custom(each.stage) for each in cell)
    if customised or request.choices.flag(f"stage{node.number}.launch_steps", step > _STEP_FOR_ONE_THREAD):
        for each in cell:
            if not request.is_custom(each.stage):
                _thread_for_each(each.stage, each.spatial, BLOCK)
    else:
        order_first(stage, (*batch, time))
        _thread_for_each(stage, batch, 2 * WARP)


def _thread_for_each(stage: Stage, axes: Sequence[Axis], most: int) -> None:
    block, thread = stage.split(fused(stage, axes), power_of_two(volume(axes), 1, most))
    bind(stage, block, BLOCK_X)
    bind(stage, thread, THREAD_X)


def schedule_scatter(node: Node) -> None:
    """Let a warp run along the result's last axis if that is one of the loops, and else along the terms."""
    stage, op = node.stage, node.stage.op
    assert isinstance(op, ScatterOp)
    spatial, reduced = moving(op.axis), moving(op.reduce_axis)
    along_result = any(op.indices[-1] is axis for axis in spatial)
    outer, inner = (reduced, spatial) if along_result or not reduced else (spatial, reduced)
    order_first(stage, (*outer, *inner))
    threads = power_of_two(volume(inner), 1, BLOCK)
    run, thread = stage.split(fused(stage, inner), threads)
    bind(stage, thread, THREAD_X)
    if not outer:
        return bind(stage, run, BLOCK_X)
    block, row = stage.split(fused(stage, outer), BLOCK // threads)
    bind(stage, block, BLOCK_X)
    bind(stage, row, THREAD_Y)
    bind(stage, stage.split(run, nparts=power_of_two(volume([run]), 1, _MOST_RUNS))[0], BLOCK_Y)
