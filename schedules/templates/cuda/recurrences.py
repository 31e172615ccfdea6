"""Scans and scatters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tedsl.analysis.access import nonunit
from tedsl.ir.dtypes import byte_size, working_dtype
from tedsl.ir.expr import Axis
from tedsl.lang.steps import axis_at, cell_dimensions
from tedsl.lang.tensor import ComputeOp, ScanOp, ScatterOp
from tedsl.schedules.fusion.costs import is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.legality import enclosing_scans, shares_storage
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
    threads_to_fill,
)
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request
from tedsl.schedules.templates.steps import Template, schedule_step, step_stages, step_work

_SMALL_STEP = 16
"""Elements in one step of one recurrence, up to which a thread runs it alone."""
_STEP_FOR_ONE_THREAD = 512
"""The same, where there are recurrences enough for every thread of the GPU."""
_LAUNCH_CYCLES = 5000
_WORK_A_CYCLE = 64
"""Of one block that reads its operands from the second-level cache. A grid's tiles do four times that."""
_MOST_SHARED_BYTES = 2**15
_FEW_RESULTS = 8
_MOST_RUNS = 1024


def schedule_scan(scan: Stage, request: Request, template: Template) -> None:
    """Run each recurrence in a thread or a block. Only steps that need the whole GPU are launched in turn."""
    time, *batch = scan.op.axis
    stages = step_stages(scan)
    free = [stage for stage in stages if not request.is_custom(stage)]
    if len(free) < len(stages) or request.choices.flag(
        f"scan{scan._number}.launch_steps", _needs_grid(scan, request)
    ):
        if not schedule_step(scan, {}, request, template):
            for stage in free:
                if not isinstance(stage.op, ScanOp):
                    _thread_for_each(stage, stage.op.axis, BLOCK)
        return
    order_first(scan, (*batch, time))
    own = {stage: _own_axes(scan, stage) for stage in stages if not isinstance(stage.op, ScanOp)}
    elements = sum(volume((*axes, *stage.op.reduce_axis)) for stage, axes in own.items())
    most = (
        _STEP_FOR_ONE_THREAD if volume(batch) >= threads_to_fill(request.target) else _SMALL_STEP * len(own)
    )
    if elements <= most and all(isinstance(stage.op, ComputeOp) for stage in stages):
        _thread_for_each(scan, batch, 2 * WARP)
    else:
        bind(scan, fused(scan, batch), BLOCK_X)
        _within_block(own)


def _needs_grid(scan: Stage, request: Request) -> bool:
    work, count, processors = step_work(scan), volume(scan.op.axis[1:]), request.target.sm_count
    in_blocks = work * -(-count // processors) // _WORK_A_CYCLE
    in_grids = len(step_stages(scan)) * _LAUNCH_CYCLES + work * count // (4 * _WORK_A_CYCLE * processors)
    return work > _LAUNCH_CYCLES and in_grids < in_blocks


def _own_axes(scan: Stage, stage: Stage) -> list[Axis]:
    """Return the spatial axes of ``stage`` that run within one step of one recurrence."""
    fixed = set()
    for each in enclosing_scans(stage):
        for dimension in (each.op.dimension, *(each.op.batch if each is scan else ())):
            fixed.add(axis_at(stage.op, cell_dimensions(each.op, dimension)[stage.origin_op]))
    return [axis for axis in stage.op.axis if axis not in fixed]


def _within_block(own: Mapping[Stage, Sequence[Axis]]) -> None:
    """The block's threads share each stage's elements or, where those are few, the terms of each."""

    def shared_axes(stage: Stage) -> Sequence[Axis]:
        reduced = stage.op.reduce_axis
        return reduced if volume(own[stage]) <= _FEW_RESULTS and volume(reduced) >= WARP else own[stage]

    threads = power_of_two(max(volume(shared_axes(stage)) for stage in own), WARP, 2 * BLOCK)
    room = _MOST_SHARED_BYTES
    for stage, axes in own.items():
        order_first(stage, (*(axis for axis in stage.op.axis if axis not in set(axes)), *axes))
        bind(stage, stage.split(fused(stage, shared_axes(stage)), threads)[1], THREAD_X)
        if isinstance(stage.op, ComputeOp) and not shares_storage(stage):
            size = volume(axes) * sum(byte_size(working_dtype(dtype)) for dtype in stage.op.dtypes)
            fits = is_constant(axes) and size <= room
            room -= size if fits else 0
            stage.set_scope("shared" if fits else "global")


def _thread_for_each(stage: Stage, axes: Sequence[Axis], most: int) -> None:
    block, thread = stage.split(fused(stage, axes), power_of_two(volume(axes), 1, most))
    bind(stage, block, BLOCK_X)
    bind(stage, thread, THREAD_X)


def schedule_scatter(node: Node) -> None:
    """Let a warp run along the result's last axis if that is one of the loops, and else along the terms."""
    stage, op = node.stage, node.stage.op
    assert isinstance(op, ScatterOp)
    spatial, reduced = nonunit(op.axis), nonunit(op.reduce_axis)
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
