"""Reductions across memory, such as column sums, that have too few results to fill the GPU."""

from __future__ import annotations

from tedsl.analysis.access import nonunit
from tedsl.ir.expr import Has
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules.fusion.costs import volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.templates.cuda.machine import power_of_two, runs_along, threads_to_fill
from tedsl.schedules.templates.loops import fused
from tedsl.schedules.templates.request import Request

_LEAST_STEPS = 64
"""Terms in each partial result, so that storing those adds a few per cent to the traffic."""
_THREADS_PER_RESULT = 16
_LONG_COLUMN = 1024


def deal_columns(node: Node, request: Request) -> bool:
    """Deal the terms of long columns in turn to several partial results, and say whether that was done.

    Neighbouring partial results then read neighbouring memory, however few the columns are.
    """
    stage, spatial, reduced = node.stage, nonunit(node.spatial), nonunit(node.reduced)
    if not isinstance(stage.op, ComputeOp) or not spatial or volume(reduced) < _LONG_COLUMN:
        return False
    streams = [read for read in node.all_reads() if read.free.issuperset((spatial[-1], *reduced))]
    if not streams or not all(runs_along(read, spatial[-1]) for read in streams):
        return False
    if any(
        index.has & Has.READ or index.free.issuperset((spatial[-1], reduced[-1]))
        for index in streams[0].indices
    ):
        return False
    wanted = threads_to_fill(request.target) / _THREADS_PER_RESULT / max(volume(spatial), 1)
    parts = power_of_two(wanted, 1, power_of_two(volume(reduced) / _LEAST_STEPS / 2, 1, 2**16))
    parts = request.choices.pick(f"{node.key}.parts", (1, max(parts // 2, 1), parts * 2), parts)
    if parts == 1:
        return False
    first = next(k for k, index in enumerate(streams[0].indices) if not index.free.isdisjoint(reduced))
    outer = {axis for index in streams[0].indices[:first] for axis in index.free}
    part = stage.split(fused(stage, node.reduced), parts)[1]
    request.schedule.rfactor(stage.output(), part, sum(axis in outer for axis in node.spatial))
    return True
