"""Run a group of stages row by row, so that each row is read from memory once.

The shared loops are: tasks, for the threads; the rows of a task; and, unless the vectors run along
each row, one row a lane. Members that only the group needs are computed inside them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir.expr import Axis, Expr, Has, Select
from tedsl.ir.walk import post_order
from tedsl.schedules.fusion.chunks import Part
from tedsl.schedules.fusion.costs import estimate, is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.fusion.groups import Group
from tedsl.schedules.inlining import expanded
from tedsl.schedules.stage import Place, Stage
from tedsl.schedules.templates.cpu.across_rows import lies_across_memory, schedule_across_rows
from tedsl.schedules.templates.cpu.along_rows import vectorize_along_rows
from tedsl.schedules.templates.cpu.machine import LEAST_PARALLEL_WORK, MOST_LANES, TASK_WORK, fitted
from tedsl.schedules.templates.cpu.plan import SHORT_ROW, Plan
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request
from tedsl.target import LINE_BYTES

_ENOUGH_LINES = 64
_ENOUGH_TASKS = 64
_OVERLAPPED_ROWS = 16


class _Shared(NamedTuple):
    """A stage with the loops that the group shares, and its own after them."""

    stage: Stage
    loops: tuple[Axis, ...]


def schedule_group(group: Group, request: Request, part: Part) -> None:
    """Schedule a group, or the ``part`` of it that one chunk covers."""
    if group.rows[group.anchor]:
        _Rows(group, request, part).apply()


def _tests_an_index(node: Node, rows: Sequence[Axis]) -> bool:
    choices = post_order(expanded(node.stage), lambda each: each.has & Has.SELECT)
    tests = (each.condition for each in choices if isinstance(each, Select))
    return any(not test.has & Has.READ and not test.free.isdisjoint(rows) for test in tests)


class _Rows(Plan):
    def __init__(self, group: Group, request: Request, part: Part) -> None:
        super().__init__(group, request, part)
        self.rows = group.rows[group.anchor]
        self.row_work = max(sum(volume(group.inner(node)) * node.cost for node in self.members), 1)
        self.flat = not part and all(self._is_flat(node) for node in self.members)
        self.lanes = self._lanes_across_rows()
        if self.lanes:
            self.lanes = math.gcd(self.lanes, part.multiple(self.rows[-1:]))
        self.whole_lines = self._takes_whole_lines()

    def apply(self) -> None:
        grain = self._grain()
        shared = {node: self._share_loops(node, grain) for node in self.exposed}
        self.stages |= {node: each.stage for node, each in shared.items()}
        leader, loops = shared[self.exposed[-1]]
        large = volume(self.rows) * self.row_work >= LEAST_PARALLEL_WORK
        if (large or not is_constant(self.group.anchor.axes)) and not self.in_turn:
            leader.parallel(loops[0])
        if self.lanes:
            leader.vectorize(loops[-1])
        for node in self.exposed[:-1]:
            shared[node].stage.compute_with(leader, loops[-1])
        for node in reversed(self.members):
            if node not in shared:
                node.stage.compute_at(leader, loops[-1])
            elif self.streams(node):
                node.stage.stream()
        if self.lanes:
            schedule_across_rows(self, self.lanes, Place(leader, loops[-1]))
        else:
            vectorize_along_rows(self, Place(leader, loops[-1]))

    def _is_flat(self, node: Node) -> bool:
        """Whether the rows, taken as one axis, are consecutive in everything that the member touches."""
        rows = self.group.rows[node][self.group.kept :]
        if len(rows) > 1 and estimate(rows[-1].extent) > MOST_LANES and _tests_an_index(node, rows):
            return False  # Each lane would divide to find its indices.
        for access in self.accesses(node):
            if not access.free.isdisjoint(rows):
                start = next((k for k, index in enumerate(access.indices) if index is rows[0]), 0)
                run = zip(access.indices[start:], access.tensor.shape[start:], rows, strict=False)
                whole = [index is axis and fold.index(extent) is axis.extent for index, extent, axis in run]
                if sum(whole) < len(rows):
                    return False
        return True

    def _lanes_across_rows(self) -> int:
        """Return how many rows share a vector, or 0 if vectors run along each row."""
        inner = [self.group.inner(node) for node in self.members]
        registers, narrow = self.registers(self.members), self.request.target.vector_bytes < LINE_BYTES
        if any(inner) and lies_across_memory(self):
            # Each class is a stream of its own, and memory wants several lines of each at a time.
            registers = 8 if narrow and self.large_inputs() else 4
        elif any(inner):
            short = all(is_constant(each) and volume(each) <= SHORT_ROW for each in inner)
            pays = volume(self.rows) >= self.native and max(map(volume, inner)) < 2 * self.native
            if not short or not self.flag("across_rows", pays):
                return 0
            registers = 2 if narrow else 1
        extent = volume(self.rows[self.group.kept :] if self.flat else self.rows[-1:])
        return fitted(self.native * self.pick("registers", (1, 2, 4), registers), extent)

    def _takes_whole_lines(self) -> bool:
        """Whether a task runs the last row axis from end to end, so that the hot loop has no division."""
        *leading, last = self.rows[self.group.kept :]
        many = volume(leading) >= _ENOUGH_LINES and estimate(last.extent) > self.lanes
        return bool(self.lanes) and not self.flat and not self.part and many

    def _grain(self) -> int | Expr:
        """Return how many rows, vectors of rows, or whole lines make one task."""
        if self.in_turn:
            return 1
        eighths = self.pick("grain", (1, 2, 4, 8, 16, 32, 64), 8)
        work = TASK_WORK * eighths // 8
        rows_a_step = max(estimate(self.rows[-1].extent) if self.whole_lines else self.lanes, 1)
        steps = -(-volume(self.rows[self.group.kept :]) // rows_a_step)
        grain = max(work // (self.row_work * rows_a_step), 1)
        inner = self.group.inner(self.group.anchor)
        single = is_constant(self.rows) and steps <= 1
        if not self.part and not is_constant(inner) and not single:
            return grain * volume(inner) // fold.maximum(fold.product(axis.extent for axis in inner), 1)
        grain = 1 << (grain.bit_length() - 1)
        if self.part:
            # A task that ran past the chunk would have rows of the next one computed for it.
            across = self.lanes and self.rows[-1] in self.part.sizes
            return math.gcd(grain, self.part.multiple(self.rows) // (self.lanes if across else 1))
        if not self.lanes and any(self.streams(node) and self.group.inner(node) for node in self.exposed):
            # Only within a task is one row written out during the arithmetic of the next.
            count = fold.product(axis.extent for axis in self.rows[self.group.kept :])
            overlapped = fold.minimum(count // _ENOUGH_TASKS, _OVERLAPPED_ROWS) * eighths // 8
            if is_constant(self.rows):
                grain = max(grain, int(overlapped))
            elif grain < _OVERLAPPED_ROWS:
                return fold.maximum(overlapped, grain)
        return max(min(grain, steps), 1) if is_constant(self.rows) else grain

    def _share_loops(self, node: Node, grain: int | Expr) -> _Shared:
        """Give a stored member the group's loops. One that reduces across rows does so task by task."""
        stage, rows = node.stage, self.group.rows[node]
        kept, rest = rows[: self.group.kept], rows[self.group.kept :]
        order_first(stage, rows)
        lanes: tuple[Axis, ...] = ()
        if self.lanes:
            last = fused(stage, rest) if self.flat else rest[-1]
            if len(self.members) == 1 and self.streams(node) and not self.group.inner(node):
                last = stage.align(last, self.lanes)
            outer, lane = stage.split(last, self.lanes)
            leading = () if self.flat else rest[:-1]
            rest, lanes = (leading, (outer, lane)) if self.whole_lines else ((*leading, outer), (lane,))
        task, row = stage.split(fused(stage, rest), grain)
        if self.group.reduces_across_rows(node):
            places = {axis: position for position, axis in enumerate(stage.op.axis)}
            partial = self.schedule.rfactor(stage.output(), task, -1)
            (tasks,) = stage.op.reduce_axis
            if estimate(tasks.extent) > 4 * self.native:
                stage.vectorize(stage.split(tasks, self.native)[1])
            stage = self.schedule[partial[0] if isinstance(partial, tuple) else partial]
            kept, task = tuple(stage.op.axis[places[axis]] for axis in kept), stage.op.axis[-1]
            order_first(stage, (*kept, task, row, *lanes))
        return _Shared(stage, (fused(stage, (*kept, task)), row, *lanes))
