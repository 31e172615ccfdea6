"""Run a group of stages row by row, so that each row is read from memory once.

The shared loops are: tasks, for the threads; the rows of a task; and, unless the vectors run along
each row, one row a lane. Members that only the group needs are computed inside them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import Axis, Const, Expr, Has, Read
from tedsl.schedules.legality import is_movable
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.chunks import Part
from tedsl.schedules.templates.costs import TRANSCENDENTAL, estimate, is_constant, tensor_bytes, volume
from tedsl.schedules.templates.cpu.machine import LEAST_PARALLEL_WORK, TASK_WORK, fitted, register_lanes
from tedsl.schedules.templates.cpu.storage import can_lodge, is_donated
from tedsl.schedules.templates.flow import Node, private_readers
from tedsl.schedules.templates.groups import Group
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_SHORT_ROW = 16
_LINE_BYTES = 64


class _Shared(NamedTuple):
    """A stage with the loops that the group shares, and its own after them."""

    stage: Stage
    loops: tuple[Axis, ...]


def schedule_group(group: Group, request: Request, part: Part | None = None) -> None:
    """Schedule a group, or the ``part`` of it that one chunk covers."""
    if group.rows[group.anchor]:
        _Rows(group, request, part).apply()


class _Rows:
    def __init__(self, group: Group, request: Request, part: Part | None) -> None:
        self.group, self.request, self.schedule, self.part = group, request, request.schedule, part
        self.name = f"stage{group.anchor.number}"
        self.members = list(group.rows)
        self.rows = group.rows[group.anchor]
        self.native = register_lanes(self.members, request.target)
        self.row_work = max(sum(volume(group.inner(node)) * node.cost for node in self.members), 1)
        self.flat = not part and all(self._is_flat(node) for node in self.members)
        self.lanes = self._lanes_across_rows()
        if part and self.lanes and self.rows[-1] is part.axis:
            self.lanes = math.gcd(self.lanes, part.size)
        self.stages = {node: node.stage for node in self.members}

    def pick(self, knob: str, options: Sequence[int], default: int) -> int:
        return self.request.choices.pick(f"{self.name}.{knob}", options, default)

    def flag(self, knob: str, default: bool) -> bool:
        return self.request.choices.flag(f"{self.name}.{knob}", default)

    def apply(self) -> None:
        group = self.group
        exposed = [node for node in self.members if not group.is_internal(node) or not is_movable(node.stage)]
        grain = self._grain()
        shared = {node: self._share_loops(node, grain) for node in exposed}
        self.stages |= {node: each.stage for node, each in shared.items()}
        leader = shared[exposed[-1]]
        if volume(self.rows) * self.row_work >= LEAST_PARALLEL_WORK or not is_constant(group.anchor.axes):
            leader.stage.parallel(leader.loops[0])
        if self.lanes:
            leader.stage.vectorize(leader.loops[-1])
        for node in exposed[:-1]:
            shared[node].stage.compute_with(leader.stage, leader.loops[-1])
        for node in reversed(self.members):
            if node not in shared:
                node.stage.compute_at(leader.stage, leader.loops[-1])
        for node in exposed:
            if self._streams(node):
                node.stage.stream()
            elif not self.lanes and (lodger := self._lodger(node)) and self.flag("store_in_output", True):
                lodger.stage.store_in(node.stage.output())
        if self.lanes:
            self._along_lanes(leader)
        else:
            self._along_rows(exposed)

    def _accesses(self, node: Node) -> list[Read]:
        """Return a member's reads, and for one that is not a reduction its write, as a read."""
        own = [] if node.reduced else [Read(node.stage.output(), node.spatial)]
        return own + node.all_reads()

    def _is_flat(self, node: Node) -> bool:
        """Whether the rows, taken as one axis, are consecutive in everything that the member touches."""
        rows = self.group.rows[node][self.group.kept :]
        for access in self._accesses(node):
            if not access.free.isdisjoint(rows):
                start = next(
                    (k for k, index in enumerate(access.indices) if index is rows[0]), len(access.indices)
                )
                run = zip(access.indices[start:], access.tensor.shape[start:], rows, strict=False)
                if sum(
                    index is axis and fold.index(extent) is axis.extent for index, extent, axis in run
                ) < len(rows):
                    return False
        return True

    def _lanes_across_rows(self) -> int:
        """Return how many rows share a vector, or 0 if vectors run along each row."""
        group, anchor = self.group, self.group.anchor
        inner = [group.inner(node) for node in self.members]
        cost = sum(node.cost for node in self.members)
        registers = 1 if cost > 4 * TRANSCENDENTAL else 2 if cost > TRANSCENDENTAL else 4
        if any(inner):
            last = self.rows[-1]
            across = any(
                read.indices and last in read.indices[-1].free
                for read in anchor.all_reads()
                if len(read.indices) > len(self.rows)
            )
            short = all(is_constant(each) and volume(each) <= min(_SHORT_ROW, self.native) for each in inner)
            if not across and not (short and self.flag("across_rows", volume(self.rows) >= self.native)):
                return 0
            registers = 4 if across else 1
        extent = volume(self.rows[group.kept :] if self.flat else self.rows[-1:])
        return fitted(self.native * self.pick("registers", (1, 2, 4), registers), extent)

    def _grain(self) -> int | Expr:
        """Return how many rows, or vectors of rows, make one task."""
        work = TASK_WORK * self.pick("grain", (1, 2, 4, 8, 16, 32, 64), 8) // 8
        steps = -(-volume(self.rows[self.group.kept :]) // max(self.lanes, 1))
        grain = max(work // (self.row_work * max(self.lanes, 1)), 1)
        inner = self.group.inner(self.group.anchor)
        if self.part:
            # A task that ran past the chunk would have rows of the next one computed for it.
            vectors = self.part.size // (self.lanes if self.lanes and self.rows[-1] is self.part.axis else 1)
            return math.gcd(1 << (grain.bit_length() - 1), vectors)
        if not is_constant(inner):
            return grain * volume(inner) // fold.maximum(fold.product(axis.extent for axis in inner), 1)
        grain = 1 << (grain.bit_length() - 1)
        return max(min(grain, steps), 1) if is_constant(self.rows) else grain

    def _share_loops(self, node: Node, grain: int | Expr) -> _Shared:
        """Give a stored member the group's loops. One that reduces across rows does so task by task."""
        stage, rows = node.stage, self.group.rows[node]
        kept, rest = rows[: self.group.kept], rows[self.group.kept :]
        order_first(stage, rows)
        lanes: tuple[Axis, ...] = ()
        if self.lanes:
            last = fused(stage, rest) if self.flat else rest[-1]
            if len(self.members) == 1 and self._streams(node) and not self.group.inner(node):
                last = stage.align(last, self.lanes)
            outer, lane = stage.split(last, self.lanes)
            rest, lanes = (*(() if self.flat else rest[:-1]), outer), (lane,)
        task, row = stage.split(fused(stage, rest), grain)
        if self.group.reduces_across_rows(node):
            places = {axis: position for position, axis in enumerate(stage.op.axis)}
            partial = self.schedule.rfactor(stage.output(), task, -1)
            self._finish_reduction(stage)
            stage = self.schedule[partial[0] if isinstance(partial, tuple) else partial]
            kept, task = tuple(stage.op.axis[places[axis]] for axis in kept), stage.op.axis[-1]
            order_first(stage, (*kept, task, row, *lanes))
        return _Shared(stage, (fused(stage, (*kept, task)), row, *lanes))

    def _finish_reduction(self, stage: Stage) -> None:
        (tasks,) = stage.op.reduce_axis
        if estimate(tasks.extent) > 4 * self.native:
            stage.vectorize(stage.split(tasks, self.native)[1])

    def _streams(self, node: Node) -> bool:
        """Whether a result is too large for the caches, and is not written over lines that were just read."""
        tensor = node.stage.output()
        if self.part or node.reduced or is_donated(node, self.request) or node.stage._lodging is not None:
            return False
        if any(reader in self.group.rows for reader in node.readers) or any(
            e.stage._lodging is tensor for e in node.reads
        ):
            return False
        size, cache = tensor_bytes(tensor), self.request.target.l3_bytes
        return size > self.request.target.l2_bytes and self.flag(
            "stream", size >= cache // 2 and is_constant(node.spatial) or size >= cache
        )

    def _lodger(self, node: Node) -> Node | None:
        """Return a row that can wait in ``node``'s memory: fetching that then overlaps the row's arithmetic."""
        internal = [each for each in node.reads if each in self.group.rows and self.group.is_internal(each)]
        fitting = [each for each in internal if can_lodge(each, node, self.request)]
        return max(fitting, key=lambda each: each.cost, default=None)

    def _large_inputs(self) -> dict[Node, None]:
        """Return what the group reads from outside that does not stay in the nearest caches."""
        large = self.request.target.l2_bytes // 2
        return {
            each: None
            for node in self.members
            for each, reads in node.reads.items()
            if each not in self.group.rows
            and tensor_bytes(reads[0].tensor) > large
            and any(
                set(self.group.rows[node]) <= read.free
                and not read.free.isdisjoint(self.group.inner(node) or node.axes)
                for read in reads
            )
        }

    def _along_lanes(self, leader: _Shared) -> None:
        """With one row a lane, a row is strided in memory, so it is read once into vectors of its own.

        A short row's writes are unrolled, so that they merge into whole vectors.
        """
        wide = [node for node in self.members if self.group.inner(node)]
        for node in wide:
            (axis, *others) = self.group.inner(node)
            short = not others and is_constant([axis]) and volume([axis]) <= _SHORT_ROW
            if short and not node.reduced and not self.group.is_internal(node) and axis is node.spatial[-1]:
                node.stage.unroll(axis)
        large = self._large_inputs()
        if wide and large and (distance := self.pick("prefetch", (0, 1, 2, 4, 8), 2)):
            for source in large:
                leader.stage.prefetch(source.stage.output(), leader.loops[-2], distance)
        for source in {each: None for node in wide for each in node.reads if each not in self.group.rows}:
            users = [
                node
                for node in wide
                if any(self._spans_row(node, read) for read in node.reads.get(source, ()))
            ]
            tensor = source.stage.output()
            fits = (
                volume(self.group.inner(self.group.anchor)) * self.lanes * _LINE_BYTES // 8
                <= self.request.target.l2_bytes
            )
            if len(users) > 1 and fits and self.flag("copy_rows", True):
                if readers := private_readers(tensor, [self.stages[node] for node in users]):
                    copy = self.schedule[self.schedule.cache_read(tensor, "local", readers)]
                    copy.compute_at(leader.stage, leader.loops[-1])

    def _spans_row(self, node: Node, read: Read) -> bool:
        return all(isinstance(index, Axis | Const) for index in read.indices) and read.free >= {
            *self.group.rows[node],
            *self.group.inner(node),
        }

    def _along_rows(self, exposed: Sequence[Node]) -> None:
        """Vectorise each sweep along the row, and give the members of one sweep one loop."""
        group, passes = self.group, self.group.passes()
        sweeps: dict[tuple[object, ...], list[Node]] = {}
        for node in self.members:
            if inner := group.inner(node):
                whole = node.reduced or any(
                    group.same_element(reader, node) for reader in node.readers if reader in group.rows
                )
                joins = whole and node not in exposed
                key = (passes[node], *(axis.extent.serial for axis in inner)) if joins else (node,)
                sweeps.setdefault(key, []).append(node)
        heaviest = max(sweeps.values(), key=lambda sweep: sum(node.work for node in sweep))
        for number, sweep in enumerate(sweeps.values()):
            cost = sum(node.cost for node in sweep)
            registers = self.pick(
                f"registers{number}",
                (1, 2, 4),
                1 if cost > 4 * TRANSCENDENTAL else 2 if cost > TRANSCENDENTAL else 4,
            )
            position = self._contiguous_position(sweep[-1])
            lanes = fitted(self.native * registers, estimate(group.inner(sweep[-1])[position].extent))
            loops = [self._vector_loops(node, position, lanes) for node in sweep]
            leader, (outer, lane) = self.stages[sweep[-1]], loops[-1]
            leader.vectorize(lane)
            for node in reversed(sweep[:-1]):
                self.stages[node].compute_with(leader, lane)
            if sweep is heaviest:
                self._prefetch_next_row(leader, outer)

    def _contiguous_position(self, node: Node) -> int:
        """Return which inner axis runs along memory in most of the member's accesses."""
        inner = self.group.inner(node)
        last = [
            access.indices[-1].free
            for access in self._accesses(node)
            if access.indices and not access.indices[-1].has & Has.READ
        ]
        return max(range(len(inner)), key=lambda k: (sum(inner[k] in free for free in last), k))

    def _vector_loops(self, node: Node, position: int, lanes: int) -> tuple[Axis, Axis]:
        stage, inner = self.stages[node], self.group.inner(node)
        axis = inner.pop(position)
        if self.group.is_internal(node) and is_movable(stage):
            # The axes of one iteration go first, so that members of one sweep have the same loops.
            units = [
                leaf for leaf in stage.leaf_iter_vars if leaf not in {*self.group.rows[node], *inner, axis}
            ]
            order_first(stage, (*self.group.rows[node], *inner, axis, *units))
            return stage.split(axis, lanes)
        stage.reorder(*inner, axis)
        if self._streams(node) and axis is node.spatial[-1]:
            axis = stage.align(axis, min(lanes, _LINE_BYTES // byte_size(stage.output().dtype)))
        return stage.split(axis, lanes)

    def _prefetch_next_row(self, leader: Stage, outer: Axis) -> None:
        """While the arithmetic of this row runs, fetch the next, which lies one row's length further on."""
        if (large := self._large_inputs()) and self.flag("prefetch", True):
            for source in large:
                leader.prefetch(source.stage.output(), outer, outer.extent)
