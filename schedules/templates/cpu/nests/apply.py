"""Write a candidate into the schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.ir.dtypes import byte_size, working_dtype
from tedsl.ir.expr import Axis, Read
from tedsl.ir.walk import reads
from tedsl.lang.tensor import Tensor
from tedsl.schedules.fusion.chunks import Part
from tedsl.schedules.inlining import expanded
from tedsl.schedules.packing import operands_over
from tedsl.schedules.relations import descendants
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cpu.nests.accesses import Group, members
from tedsl.schedules.templates.cpu.nests.body import Body
from tedsl.schedules.templates.cpu.nests.candidate import Candidate, loops_of, panel_width
from tedsl.schedules.templates.cpu.nests.estimate import LEAST_PARALLEL_CYCLES, is_turned
from tedsl.schedules.templates.cpu.nests.search import Search
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.target import LINE_BYTES

_CONFLICTING_BYTES = 512
"""Rows that lie a multiple of this apart compete for a few sets of the first-level cache."""


def apply_candidate(body: Body, candidate: Candidate, cycles: float) -> None:
    """Schedule the stage. It gets threads if the ``cycles`` are worth them."""
    _Application(body, candidate).apply(cycles >= LEAST_PARALLEL_CYCLES)


class _Dimension(NamedTuple):
    """Of a packed copy."""

    axis: Axis
    extent: int
    is_exact: bool


class _Application:
    def __init__(self, body: Body, candidate: Candidate) -> None:
        self.body, self.candidate, self.stage = body, candidate, body.stage
        self.loops = loops_of(body, candidate)
        self.whole = self._whole_loops()
        """For each of the body's axes, the loop that runs all of it."""
        self.pack_axes = [
            loop if body.origins[axis] is not body.axes[axis] else body.axes[axis]
            for axis, loop in enumerate(self.whole)
        ]
        self.fused: dict[Group, Axis] = {}
        self.tiled: dict[Group, tuple[Axis, Axis]] = {}
        """The loops over all the tiles, and within one."""

    def _whole_loops(self) -> list[Axis]:
        body = self.body
        loops: list[Axis] = []
        for axis, origin in enumerate(body.origins):
            if body.phases >> axis & 1:
                loops[-1:] = self.stage.split(loops[-1], body.sizes[axis])
            else:
                loops.append(body.part.loop(origin))
        return loops

    def apply(self, threaded: bool) -> None:
        body, stage, tile = self.body, self.stage, self.candidate.tile
        outer: dict[int, Axis] = {}
        serial: dict[Group, Axis] = {}
        counts = tile.counts()
        for axis, (loop, block) in enumerate(zip(self.whole, self.candidate.blocks, strict=True)):
            if count := counts.get((axis,)):
                loop, _ = self.tiled[axis,] = stage.split(loop, count)
            if block < body.sizes[axis] or body.symbolic >> axis & 1:
                outer[axis], loop = stage.split(loop, block // (count or 1))
            serial[axis,] = loop
        for group in (each for each in counts if len(each) > 1):
            order_first(stage, (*body.part.shared, *(serial[axis,] for axis in group)))
            self.fused[group] = stage.fuse(*(serial.pop((axis,)) for axis in group))
            serial[group], _ = self.tiled[group] = stage.split(self.fused[group], counts[group])
        rows = [self.tiled[group][1] for group in counts]
        own = {*outer.values(), *serial.values(), *rows, *body.part.shared}
        units = [leaf for leaf in stage.leaf_iter_vars if leaf not in own]
        tasks = [leaf for leaf in units if leaf.kind == "spatial"]
        tasks += [outer[axis] for axis in members(body.spatial) if axis in outer]
        pieces = [outer[axis] for axis in members(body.reduced) if axis in outer]
        first = (*body.part.shared, *tasks, *pieces)
        if tile.vectors > 1:
            rows[-1:] = stage.split(rows[-1], tile.lanes)
        tiles, steps = ([serial[loop.group] for loop in each] for each in self.loops)
        unrolled = [*(serial[axis,] for axis in members(tile.unrolled)), *rows[:-1]]
        idle = [leaf for leaf in units if leaf.kind != "spatial"]
        order_first(stage, (*first, *tiles, *idle, *steps, *unrolled, rows[-1]))
        if tasks:
            tasks = [fused(stage, tasks)]
            if threaded or body.symbolic:
                stage.parallel(tasks[0])
        for loop in unrolled:
            stage.unroll(loop)
        stage.vectorize(rows[-1])

        if tile.turned:
            self._turn((*tiles, *steps)[-1])
        # The largest go first, or they would hold copies of the smaller ones.
        for operand in sorted(self.candidate.packed, key=int.bit_count, reverse=True):
            around = (*tasks, *pieces, *tiles[: self.loops.placement(body, operand, tile)])
            self._pack(operand, around[-1] if around and operand not in self.candidate.once else None)

    def _pack(self, operand: int, at: Axis | None) -> None:
        body, tile, schedule = self.body, self.candidate.tile, self.stage._schedule
        own = frozenset((*self.stage.op.axis, *self.stage.op.reduce_axis))
        if not operands_over(expanded(self.stage), own, {body.origins[axis] for axis in members(operand)}):
            return  # A larger operand that has been packed held all of it.
        extents = list(body.sizes)
        if at is not None:
            extents = list(self.candidate.blocks)
            units = tile.counts()
            for loop in self.loops.tiles[: self.loops.placement(body, operand, tile)]:
                if len(loop.group) == 1:
                    extents[loop.group[0]] = min(units.get(loop.group, 1), extents[loop.group[0]])
        layout = self.loops.layout(body, operand, tile)
        exact = body.exact * body.operands[operand].is_computed
        dimensions = [_Dimension(self.pack_axes[a], extents[a], bool(exact >> a & 1)) for a in layout]
        is_vector, last = layout[-1] == tile.vector[-1], dimensions[-1]
        if last.extent > (width := panel_width(body, tile, layout, extents)) > 0:
            panel, lane = self.tiled[layout[-1],]
            position = next((k for k, axis in enumerate(layout) if body.reduced >> axis & 1), len(layout) - 1)
            dimensions[-1] = last._replace(axis=lane, extent=width)
            dimensions.insert(position, last._replace(axis=panel, extent=-(-last.extent // width)))
        dimensions[:0] = [
            _Dimension(loop, 1, True) for loop in self._chunk_loops([x.axis for x in dimensions])
        ]
        axes = [each.axis for each in dimensions]
        packed = schedule.pack(self.stage.output(), axes, "global" if at is None else "local")
        copy = _stage_of(self.stage, packed)
        if at is not None:
            copy.compute_at(self.stage, at)
        _pad(copy, [each.extent for each in dimensions], len(tile.vector) if is_vector else 1)
        new = dict(zip(copy.op.axis, dimensions, strict=True))
        part = Part({axis: each.extent for axis, each in new.items()})
        inner = Body(copy, part, body.target, [axis for axis, each in new.items() if each.is_exact])
        if inner.axes:
            estimate, best = Search(inner, nested=at is not None).best()
            apply_candidate(inner, best, estimate.cycles)

    def _chunk_loops(self, axes: Sequence[Axis]) -> list[Axis]:
        """Return the loops over chunks that complete those of ``axes`` that were cut from one chunk."""
        part, relations = self.body.part, self.stage._relations
        pairs = zip(part.inner.values(), part.shared, strict=True)
        return [
            outer
            for inner, outer in pairs
            if inner not in set(self.body.origins) and not descendants(relations, (inner,)).isdisjoint(axes)
        ]

    def _turn(self, at: Axis) -> None:
        """Copy a few elements of each lane's row. The back end shuffles that square into vectors."""
        body, tile, stage = self.body, self.candidate.tile, self.stage
        along = tile.rows[-1][0]
        loads = body.term(self.candidate.packed).loads
        for read in (each for each, access in loads.items() if is_turned(access, tile, body.sizes)):
            if not body.can_copy(read) or not (position := _position(stage, read)):
                continue
            used = [axis for axis, origin in enumerate(body.origins) if origin in read.free]
            others = [self.pack_axes[axis] for axis in used if axis not in (*along, *tile.vector)]
            last = self.fused[along] if len(along) > 1 else self.pack_axes[along[0]]
            axes = [*others, self.pack_axes[tile.vector[0]], last]
            axes[:0] = self._chunk_loops(axes)
            square = _stage_of(stage, stage._schedule.pack(stage.output(), axes, "local", position[0]))
            square.compute_at(stage, at)
            square.unroll(square.op.axis[-2])
            square.vectorize(square.op.axis[-1])


def _pad(copy: Stage, extents: Sequence[int], trailing: int) -> None:
    """Start each row of a copy on a cache line, and an odd number of lines after the one before."""
    line = LINE_BYTES // byte_size(working_dtype(copy.output().dtype))
    length = math.prod(extents[-trailing:])
    before = [place for place, extent in enumerate(extents[:-trailing]) if extent > 1]
    is_awkward = length % line or length * LINE_BYTES // line % _CONFLICTING_BYTES == 0
    if before and is_awkward and length > 2 * line:
        factor = line if length % line else 2 * line
        copy.storage_align(copy.op.axis[before[-1]], factor, factor - line)


def _position(stage: Stage, read: Read) -> list[int]:
    return [position for position, each in enumerate(reads(expanded(stage))) if each is read]


def _stage_of(reader: Stage, packed: Tensor | tuple[Tensor, ...]) -> Stage:
    return reader._schedule[packed[0] if isinstance(packed, tuple) else packed]
