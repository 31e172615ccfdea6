"""Finish sums that several blocks began, and give scalars a ride in a launch that is there anyway."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tedsl.analysis.access import nonunit
from tedsl.ir.expr import Axis
from tedsl.schedules.fusion.costs import is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.fusion.groups import Order
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Place, Stage
from tedsl.schedules.templates.cuda.machine import BLOCK_X, THREAD_X, WARP, bind, power_of_two, widest_block
from tedsl.schedules.templates.loops import fused, order_first

ONE_BLOCK = 2**15
"""Elements that one block sums sooner than a second launch could start."""
_RUN = 2**13

Hosts = dict[Node, Place]
"""For each scalar that a launch of one block computes, that launch's loop over blocks."""


def partial_stage(schedule: Schedule, stage: Stage, axis: Axis) -> Stage:
    """Return a new stage with one result for each iteration of ``axis``, which becomes its last axis."""
    partial = schedule.rfactor(stage.output(), axis, -1)
    return schedule[partial[0] if isinstance(partial, tuple) else partial]


def finish_sums(nodes: Sequence[Node], schedule: Schedule, may_be_long: bool) -> Hosts:
    """Add up the partial results of one group's sums, which all have as many, with a block for each total."""
    stages = [node.stage for node in nodes]
    parts = stages[0].op.reduce_axis if stages else ()
    if may_be_long and (not is_constant(parts) or volume(parts) > ONE_BLOCK):
        runs = [stage.split(stage.op.reduce_axis[0], _RUN)[0] for stage in stages]
        _block_per_result([partial_stage(schedule, *pair) for pair in zip(stages, runs, strict=True)])
    place = _block_per_result(stages) if stages else None
    return {node: place for node in nodes if place and not nonunit(node.spatial)}


def _block_per_result(stages: Sequence[Stage]) -> Place:
    blocks = []
    for stage in stages:
        (parts,) = stage.op.reduce_axis
        bind(
            stage,
            stage.split(parts, power_of_two(volume([parts]), WARP, widest_block(volume([parts]))))[1],
            THREAD_X,
        )
        order_first(stage, stage.op.axis)
        blocks.append(fused(stage, stage.op.axis))
    bind(stages[-1], blocks[-1], BLOCK_X)
    for stage in stages[:-1]:
        stage.compute_with(stages[-1], blocks[-1])
    return Place(stages[-1], blocks[-1])


def schedule_scalar(node: Node, hosts: Mapping[Node, Place], order: Order) -> Place:
    """Compute a single value in a producer's launch, if that has one block and can run last, or alone."""
    stage = node.stage
    once = fused(stage, stage.op.axis)
    for place in dict.fromkeys(hosts[each] for each in node.reads if each in hosts):
        company = [each for each, theirs in hosts.items() if theirs is place]
        if set(order.between([*company, node])) <= {node, *order.between(company)}:
            order.merge([*company, node])
            stage.compute_with(*place)
            return place
    bind(stage, once, BLOCK_X)
    return Place(stage, once)
