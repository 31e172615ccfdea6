"""Stages that go element by element, with any sums over those elements, in one launch.

A block takes one run of the elements, and each of its threads a vector at a time. A sum that takes
several blocks leaves one partial result for each, which a second launch adds up in a fixed order.
"""

from __future__ import annotations

import math

from tedsl.ir.expr import Axis
from tedsl.schedules.fusion.costs import is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.fusion.groups import Group
from tedsl.schedules.legality import is_movable
from tedsl.schedules.stage import Place, Stage
from tedsl.schedules.templates.cuda.machine import (
    BLOCK,
    BLOCK_X,
    THREAD_X,
    WARP,
    access_lanes,
    bind,
    is_foreseen,
    power_of_two,
    runs_along,
    split_into,
    threads_to_fill,
    widest_block,
)
from tedsl.schedules.templates.cuda.totals import ONE_BLOCK, Hosts, finish_sums, partial_stage
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_MOST_STEPS = 32
_IN_FLIGHT = 4


def schedule_map(group: Group, request: Request) -> Hosts:
    return _Map(group, request).apply()


class _Map:
    def __init__(self, group: Group, request: Request) -> None:
        self.group, self.schedule = group, request.schedule
        name, pick = group.anchor.key, request.choices.pick
        rows = group.rows[group.anchor]
        run, everything = volume(rows[group.kept :]), volume(rows)
        self.sums = any(map(group.reduces_across_rows, group.rows))
        streams = [
            access
            for node, own in group.rows.items()
            for access in node.accesses()
            if runs_along(access, own[-1]) and access.free.issuperset(own)
        ]
        lanes = min(access_lanes(streams), power_of_two(run / WARP, 1, 8))
        if group.kept and is_constant(rows[group.kept :]):
            lanes = math.gcd(lanes, run)  # Each row must start where a vector does.
        self.lanes = pick(f"{name}.lanes", (1, 2, 4, 8), lanes)
        self.whole = self.sums and is_constant(rows[group.kept :]) and run <= ONE_BLOCK
        most = widest_block(run // self.lanes) if self.whole and not group.kept else BLOCK
        self.threads = pick(
            f"{name}.threads", (128, 256, 512, 1024), power_of_two(run / self.lanes, WARP, most)
        )
        self.steps = 1
        if self.sums and not self.whole:
            steps = everything / self.lanes / threads_to_fill(request.target) if is_foreseen(rows) else 8
            self.steps = pick(
                f"{name}.steps", (1, 2, 4, 8, 16, 32), power_of_two(steps, _IN_FLIGHT, _MOST_STEPS)
            )

    def apply(self) -> Hosts:
        group = self.group
        exposed = [node for node in group.rows if not group.is_internal(node) or not is_movable(node.stage)]
        *followers, (leader, loops) = [self._loops(node) for node in exposed]
        for loop, tag in (loops[0], BLOCK_X), (loops[-2], THREAD_X):
            bind(leader, loop, tag)
        if 1 < self.steps <= _IN_FLIGHT:
            leader.unroll(loops[1])
        if self.lanes > 1:
            leader.vectorize(loops[-1])
        for stage, _ in followers:
            stage.compute_with(leader, loops[-1])
        for node in reversed(group.rows):
            if node not in exposed:
                node.stage.compute_at(leader, loops[-1])
        sums = [node for node in exposed if group.reduces_across_rows(node)]
        if self.whole:
            return {} if group.kept else dict.fromkeys(sums, Place(leader, loops[0]))
        return finish_sums(sums, self.schedule, may_be_long=False)

    def _loops(self, node: Node) -> tuple[Stage, tuple[Axis, ...]]:
        """Give a stored member the loops over blocks, steps if it has any, threads and lanes."""
        stage, rows = node.stage, self.group.rows[node]
        kept = rows[: self.group.kept]
        order_first(stage, rows)
        elements = fused(stage, rows[len(kept) :])
        if self.whole or not self.sums:
            block, thread, lane = split_into(stage, elements, (self.threads, self.lanes))
            outer = (fused(stage, kept), block) if self.whole else (fused(stage, (*kept, block)),)
            return stage, (*outer, thread, lane)
        block, step, thread, lane = split_into(stage, elements, (self.steps, self.threads, self.lanes))
        if self.group.reduces_across_rows(node):
            places = {axis: position for position, axis in enumerate(stage.op.axis)}
            stage = partial_stage(self.schedule, stage, block)
            kept, block = tuple(stage.op.axis[places[axis]] for axis in kept), stage.op.axis[-1]
            order_first(stage, (*kept, block, step, thread, lane))
        return stage, (fused(stage, (*kept, block)), step, thread, lane)
