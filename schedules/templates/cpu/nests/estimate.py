"""Estimate the cycles that a candidate takes on one core.

The core is taken to run two vector instructions, one of which may be a shuffle, and two loads in each
cycle. Memory is judged by footprints: whatever one iteration of a loop touches, if it fits in a cache,
is still there for the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.schedules.templates.cpu.nests.accesses import (
    PAGE_BYTES,
    Access,
    Footprint,
    Group,
    bits,
    dense_access,
    members,
)
from tedsl.schedules.templates.cpu.nests.body import Body, Term
from tedsl.schedules.templates.cpu.nests.candidate import Candidate, Loop, Tile, loops_of, panel_width
from tedsl.target import LINE_BYTES

LEAST_PARALLEL_CYCLES = 2**14
TURNED_SIDE = 4
"""A transposition reads runs of this many elements, and shuffles them into as many vectors."""
LONGEST_PLAIN_SUM = 1024
"""Terms that one float32 accumulator takes in a row, as in a BLAS."""
MOST_FLUSHED_ROWS = 4
"""Lowering empties a long sum into float64 if its tile has no more vectors than this, of any width."""

_LATENCY, _DIVISION = 4, 6
_LINE = 2
"""Loads that take as long as a line from the second-level cache."""
_BLEND = 3
"""Instructions that mask an accumulator without mask registers. Twice as many if it then has to be stored."""
_SPILLED = 3
"""How much longer a step waits for an accumulator that is kept in memory."""
_LONGEST_SHUFFLED_STRIDE = 32
_GATHER, _SCATTER, _TURN = 1.0, 1.6, 5.0
"""Cycles for each lane, for each lane, and for each vector."""
_NEAR_BYTES, _FAR_BYTES = 32, 7
"""For each cycle, from the second-level cache, and from beyond it."""
_RUN_BYTES = 256
"""What the start of a run costs, before the hardware prefetches it."""
_STREAMS = 16
"""Runs that the hardware prefetches at once."""
_TASK, _TILE, _MISPREDICTION = 150, 10, 14
_STAGE, _COPY = 1.02, 0.0025
"""What another stage, and another unrolled copy of the formula, must gain to be worth compiling."""
_LARGEST_PACKED_WHOLE = 2**22
"""In bytes. It must also stay in the last-level cache."""


class Estimate(NamedTuple):
    cycles: float
    tasks: int

    @property
    def score(self) -> float:
        """The cycles, and more where too few tasks would leave some of an unknown number of threads idle."""
        if self.cycles < LEAST_PARALLEL_CYCLES:
            return self.cycles
        idle = min((0.6 if self.tasks % 2 else 0.4) / self.tasks + 3 / self.tasks**2, 1.5)
        return self.cycles + idle * (self.cycles - LEAST_PARALLEL_CYCLES)


IMPOSSIBLE = Estimate(math.inf, 1)


def is_turned(access: Access, tile: Tile, sizes: Sequence[int]) -> bool:
    if not tile.turned or access.stride(tile.rows[-1][0], sizes) != 1:
        return False
    return access.stride(tile.vector, sizes) not in (0, 1)


def flushes(body: Body, tile: Tile) -> bool:
    """Whether the sum is emptied into float64 as it goes."""
    return body.is_sum and body.element == 4 and tile.height * tile.vectors <= MOST_FLUSHED_ROWS


def spare_registers(body: Body, tile: Tile) -> int:
    """Return how many registers a tile leaves beside its accumulators and the operands that it reuses."""
    registers = tile.vectors * -(-tile.lanes // body.lanes)
    term, vector = body.term(), bits(tile.vector)
    rows = bits([axis for group, _ in tile.rows for axis in group])
    reused = [axes for axes in body.operands if axes & vector and rows & ~axes and axes & body.reduced]
    held = registers * sum(len(body.operands[axes].values) for axes in reused)
    if len(tile.rows) > 1 and any(axes & rows for axes in reused):
        held = registers * (tile.rows[-1][1] + 1)
    if tile.unrolled and any(slides(access, rows, tile.unrolled) for access in term.loads.values()):
        held += registers * tile.height
    work = term.work.get(body.spatial | body.reduced, 0)
    temporary = 1 + (work > 1) + 4 * (work > 12)
    return body.target.vector_registers - body.results * registers * tile.height - held - temporary


def fits_whole(body: Body, axes: int) -> bool:
    operand = body.operands[axes]
    size = body.volume(axes) * operand.element * len(operand.values)
    return not axes & body.symbolic and size <= min(_LARGEST_PACKED_WHOLE, body.target.l3_bytes // 4)


def slides(access: Access, rows: int, steps: int) -> bool:
    """Whether a later step reads what another row did, as in a window."""
    moved = (bits([axis for axis, slope in slopes if slope <= 2]) for _, slopes in access.dimensions)
    return any(axes & rows and axes & steps for axes in moved)


def estimate(body: Body, candidate: Candidate, with_memory: bool = True) -> Estimate:
    return _Estimator(body, candidate).total(with_memory)


class _Pack(NamedTuple):
    axes: int
    extents: list[int]
    times: float
    level: int
    """How many levels of loops, counted from the inside, run while it is kept."""
    access: Access
    layout: Group


class _Estimator:
    def __init__(self, body: Body, candidate: Candidate) -> None:
        self.body, self.candidate, self.tile = body, candidate, candidate.tile
        tile, sizes, blocks = candidate.tile, body.sizes, candidate.blocks
        self.loops = loops = loops_of(body, candidate)
        self.vector = bits(tile.vector)
        self.registers = tile.vectors * -(-tile.lanes // body.lanes)
        self.lanes = min(tile.lanes, body.lanes)
        self.unrolled = [(bits(group), count) for group, count in tile.rows]
        self.unrolled += [(1 << axis, sizes[axis]) for axis in members(tile.unrolled)]
        self.tasks = self.pieces = 1
        self.filled = 1.0
        """The share of the tiles that remains, since the last block on each axis stops at its end."""
        for axis, (size, block) in enumerate(zip(sizes, blocks, strict=True)):
            count = -(-size // block)
            if body.reduced >> axis & 1:
                self.pieces *= count
            else:
                self.tasks *= count
        units = tile.counts()
        for group, _, count in (*loops.tiles, *loops.steps):
            if len(group) == 1 and (size := sizes[group[0]]) % (block := blocks[group[0]]):
                self.filled *= -(-size // units.get(group, 1)) / (count * -(-size // block))
        self.outer = self.tasks * self.pieces * self.filled
        self.serial = [loop for loop in (*loops.tiles, *loops.steps) if loop.count > 1]
        self.depth = math.prod(loop.count for loop in loops.steps)
        self.tiles = self.outer * math.prod(loop.count for loop in loops.tiles)
        self.packs = [self._pack(axes) for axes in candidate.packed]

    def total(self, with_memory: bool) -> Estimate:
        body, candidate = self.body, self.candidate
        if not self._is_accurate() or not all(map(self._may_pack, self.packs)):
            return IMPOSSIBLE
        cycles = body.live * self._steps() + self._results() + self.tasks * _TASK
        if with_memory:
            near, far = self._traffic()
            cycles = _overlapped(_overlapped(cycles, body.live * near, 0.1), far, 0.5)
        for pack in self.packs:
            cycles = _STAGE * cycles + pack.times * self._packing(pack, with_memory)
        copies = self.tile.height * self.tile.vectors * body.volume(self.tile.unrolled) ** 0.5
        # With sizes that are not known, every loop has a tail, and so a version of its own.
        cycles *= 1 + _COPY * copies * (3 if body.symbolic else 1)
        if candidate.parts > 1:
            cycles = (
                _STAGE**4 * cycles
                + 3 * candidate.parts * body.volume(body.spatial) * body.element / _FAR_BYTES
            )
        return Estimate(cycles, self.tasks * candidate.parts)

    def _is_accurate(self) -> bool:
        """No float32 accumulator takes too many terms, nor does the result take too many short pieces."""
        if not self.body.is_sum or self.body.element > 4:
            return True
        terms = self.depth * self.body.volume(self.tile.unrolled)
        if self.pieces > 128 and 2 * terms < min(self.pieces, LONGEST_PLAIN_SUM):
            return False
        return terms <= LONGEST_PLAIN_SUM or flushes(self.body, self.tile)

    def _runs(self, axes: int) -> float:
        """Return how often a value is computed: LLVM lifts it out of the loops that it does not depend on."""
        runs = total = self.outer
        for _, own, count in self.serial:
            total *= count
            if own & axes:
                runs = total
        return runs

    def _copies(self, axes: int) -> int:
        copies = self.registers if axes & self.vector else 1
        for own, count in self.unrolled:
            if own & axes:
                copies *= count
        return copies

    def _steps(self) -> float:
        """Return the cycles of the innermost loops, if every load hits the first-level cache."""
        body, tile = self.body, self.tile
        term, steps = body.term(self.candidate.packed), self.tiles * self.depth
        arithmetic = sum(cost * self._copies(axes) * self._runs(axes) for axes, cost in term.work.items())
        # A test of one of the vector's fused axes has to divide each lane's index.
        divided = (axes for axes in term.work if 0 != axes & self.vector != self.vector)
        loads, serial = 0.0, float(sum(_DIVISION * self._copies(x) * self._runs(x) for x in divided))
        rows = bits([axis for group, _ in tile.rows for axis in group])
        accesses = [(each, 1, False) for each in term.loads.values()]
        accesses += [(pack.access, len(body.operands[pack.axes].values), True) for pack in self.packs]
        for access, values, is_aligned in accesses:
            count: float = values * self._copies(access.axes) * self._runs(access.axes)
            if tile.unrolled and slides(access, rows, tile.unrolled):
                depth = body.volume(tile.unrolled & access.axes)
                count *= min((tile.height + depth - 1) / (tile.height * depth) * 1.3, 1)
            stride = access.stride(tile.vector, body.sizes)
            if stride in (0, 1):
                loads += count * (1 if is_aligned or not stride else 1.5)
                arithmetic += count * (access.element < min(body.element, 4))
            else:
                serial += count * self._strided(stride, is_turned(access, tile, body.sizes))
        loads += sum(self._copies(pack.axes) * steps * _LINE for pack in self.packs if self._misses(pack))
        has_masks = "avx512f" in body.target.features
        per_row = {each for each in body.conditions if has_masks and each.reads_memory and each.axes & rows}
        masks = {each for each in body.conditions if each.axes & self.vector} | per_row
        if masks:
            blend = 0.1 if has_masks else _BLEND * (2 if spare_registers(body, tile) <= self.registers else 1)
            arithmetic += steps * self._copies(-1) * blend
            arithmetic += sum(self._copies(axes) * self._runs(axes) for axes, _ in per_row)
        branches = {each.axes: each.reads_memory for each in body.conditions if each not in masks}
        for axes, reads_memory in branches.items():
            serial += self._copies(axes) * self._runs(axes) * (4 * reads_memory + 1)
            if axes & rows:
                loads += steps * self._copies(-1) / 2
        if body.reduced and self.depth > 64 and flushes(body, tile):
            arithmetic += steps * self.registers * tile.height / 4
        waiting = steps * _LATENCY * body.volume(tile.unrolled) if self.depth > 8 else 0
        if not has_masks and self._spills(term, rows):
            waiting *= _SPILLED
        busiest = max(arithmetic / 2, loads / 2, (arithmetic + loads + 2 * steps) / 4.5, waiting)
        return busiest + 0.05 * loads + 0.2 * steps + serial

    def _misses(self, pack: _Pack) -> bool:
        """Whether each packed scalar of a step lies in a line of its own, beyond the nearest cache."""
        moving = [loop.group for loop in self.loops.steps[-1:]] + [group for group, _ in self.tile.rows]
        strides = (pack.access.strides[group[-1]] for group in moving if bits(group) & pack.axes)
        return (
            not pack.axes & self.vector
            and bool(self.loops.steps and self.loops.steps[-1].axes & pack.axes)
            and all(abs(stride or 0) * pack.access.element >= LINE_BYTES for stride in strides)
            and self._bytes(pack, pack.extents) > self.body.target.l1_bytes
        )

    def _spills(self, term: Term, rows: int) -> bool:
        """Whether the masks and constants of a vector that each step computes push out an accumulator."""
        body = self.body
        computed = (axes & self.vector and axes & body.reduced and rows & ~axes for axes in term.work)
        return any(computed) and spare_registers(body, self.tile) < self.registers

    def _strided(self, stride: int | None, turned: bool) -> float:
        """Return the cycles that it takes to load one vector whose lanes are not adjacent."""
        if turned:
            return _TURN * self.lanes / 16 + 1
        if stride is not None and abs(stride) <= min(_LONGEST_SHUFFLED_STRIDE, 2 * self.lanes):
            return 1.2 * abs(stride)
        return _GATHER * self._scattered(stride)

    def _scattered(self, stride: int | None) -> float:
        """Weigh the lanes of a gather or a scatter. Those a page apart evict each other from the cache."""
        if stride is None:
            return 1.5 * self.lanes
        return self.lanes * (3 if stride * self.body.element % (PAGE_BYTES // 2) == 0 else 1)

    def _results(self) -> float:
        """Return the cycles spent around the steps: on each tile's loop, and on storing it."""
        body, tile = self.body, self.tile
        in_place = self.pieces > 1 or body.continues
        stride = body.store.stride(tile.vector, body.sizes)
        if self.vector & body.reduced:
            each = (4 + self.registers) * max(body.combining, 1) + 2.0
        elif stride == 1:
            each = self.registers * (1.2 + 2.5 * in_place)
        else:
            each = self.registers * self._scattered(stride) * (_SCATTER + _GATHER * in_place)
        each *= body.results * tile.height
        innermost = self.loops.steps[-1].count if self.loops.steps else self.depth
        entries = self.tiles * self.depth / innermost
        cycles = self.tiles * each + entries * (_TILE * (self.depth > 1) + _MISPREDICTION * (innermost > 64))
        if in_place and not body.continues:
            cycles += self.tiles * each / self.pieces / 2
        # A partial tile runs with its guards, and is compiled a second time.
        for group, count in tile.counts().items():
            if (size := math.prod(body.sizes[axis] for axis in group)) % count:
                is_cheap = group == tile.vector and "avx512f" in body.target.features
                slowing = (0.2 if is_cheap else 0.6) + 2 * bool(tile.unrolled and tile.rows)
                cycles += (
                    self.tiles * self.depth * self._copies(-1) / 2 * (0.02 + slowing * min(count / size, 1))
                )
        if self.serial and not self.loops.steps:
            cycles += self.tiles / self.serial[-1].count * _TILE
        return cycles

    def _extents(self, loops: Sequence[Loop]) -> list[int]:
        """Return how far each axis moves in one tile, while ``loops`` run."""
        tile, sizes, blocks = self.tile, self.body.sizes, self.candidate.blocks
        extents = [size if tile.unrolled >> axis & 1 else 1 for axis, size in enumerate(sizes)]
        for group, count in (*tile.rows, (tile.vector, tile.width)):
            for axis in reversed(group):
                extents[axis], count = min(count, blocks[axis]), -(-count // sizes[axis])
        for loop in loops:
            for axis in loop.group:
                extents[axis] = blocks[axis]
        return extents

    def _pack(self, axes: int) -> _Pack:
        loops, element = self.loops, self.body.operands[axes].element
        if axes in self.candidate.once:
            extents, times, level = self.body.sizes, 1.0, len(loops.tiles) + len(self.body.sizes) + 1
        else:
            depth = loops.placement(self.body, axes, self.tile)
            extents = self._extents((*loops.tiles[depth:], *loops.steps))
            times = self.outer * math.prod(loop.count for loop in loops.tiles[:depth])
            level = len(loops.tiles) - depth + 1
        layout = loops.layout(self.body, axes, self.tile)
        return _Pack(axes, extents, times, level, dense_access(layout, extents, element), layout)

    def _may_pack(self, pack: _Pack) -> bool:
        body = self.body
        if pack.axes in self.candidate.once:
            return fits_whole(body, pack.axes)
        if self._bytes(pack, pack.extents) > body.target.l2_bytes:
            return False
        exact = pack.axes & body.exact * body.operands[pack.axes].is_computed
        units = {axis: self.candidate.blocks[axis] for axis in members(exact)}
        for group, axes, _ in self.loops.tiles[: self.loops.placement(body, pack.axes, self.tile)]:
            if axes & exact and len(group) == 1 and body.sizes[group[0]] % self.tile.counts().get(group, 1):
                return False
        return all(body.sizes[axis] % unit == 0 for axis, unit in units.items())

    def _packing(self, pack: _Pack, with_memory: bool) -> float:
        """Return the cycles of packing once, with vectors along the copy's last axes."""
        body, extents, term = self.body, pack.extents, self.body.operands[pack.axes].term
        layout = [axis for axis in pack.layout if extents[axis] > 1] or [pack.layout[-1]]
        volume, length = math.prod(extents[axis] for axis in layout), extents[layout[-1]]
        length = min(length, panel_width(body, self.tile, pack.layout, extents) or length)
        for start in reversed(range(len(layout) - 1)):
            if length < 4 * body.lanes and _is_contiguous(term, tuple(layout[start:]), extents):
                length *= extents[layout[start]]
        each = 1.5 + sum(term.work.values()) / 2
        for access in term.loads.values():
            if (stride := access.strides[layout[-1]]) not in (0, 1):
                run = math.prod(extents[axis] for axis in access.chain(body.sizes))
                each += min(self._strided(stride, turned) for turned in {False, run >= TURNED_SIDE})
        cycles = volume / length * (-(-length // body.lanes) * each + 1) + 2 * _TILE
        if not with_memory:
            return cycles
        size, far = volume * pack.access.element, 0.0
        for access in _distinct(term):
            runs, length, _ = access.footprint(extents)
            whole = access.footprint(body.sizes)
            misses = min(whole.runs * whole.length / (runs * length * pack.times), 1)
            is_cached = whole.runs * whole.length <= body.target.l2_bytes // 3
            share = misses + (1 - misses) * (_FAR_BYTES / _NEAR_BYTES if is_cached else 1)
            far += share * runs * (length + _RUN_BYTES // 2)
        far += 2 * size * (size > body.target.l2_bytes // 2)
        return _overlapped(cycles + size / LINE_BYTES * (size > body.target.l1_bytes), far / _FAR_BYTES, 0.5)

    def _traffic(self) -> tuple[float, float]:
        """Return the cycles of the loops' transfers from the second-level cache, and from beyond it."""
        body, loops, target = self.body, self.loops, self.body.target
        levels = [(self._extents(loops.steps), self.tiles)]
        delayed, first = levels[0][0], 0
        if self.depth > 1 and (inner := loops.steps[-1]).count < self.depth:
            delayed, first = self._extents([inner]), 1
            levels.insert(0, (delayed, self.tiles * self.depth / inner.count))
        for depth in reversed(range(len(loops.tiles))):
            extents, times = levels[-1]
            if (loop := loops.tiles[depth]).count > 1:
                extents = list(extents)
                for axis in loop.group:
                    extents[axis] = self.candidate.blocks[axis]
            levels.append((extents, times / loop.count))
        for axis in (*reversed(members(body.reduced)), *reversed(members(body.spatial))):
            extents, times = levels[-1]
            if extents[axis] < body.sizes[axis]:
                whole = [*extents[:axis], body.sizes[axis], *extents[axis + 1 :]]
                levels.append((whole, times * extents[axis] / body.sizes[axis]))
        direct = [*_distinct(body.term(self.candidate.packed)), body.store]
        delays = [self._delay(access.footprint(delayed)) for access in direct]
        near = far = -1.0
        streams: list[Footprint] = []
        """For each access, the runs that the hardware can follow."""
        for level, (extents, times) in enumerate(levels):
            is_last = level == len(levels) - 1
            if not is_last and extents is levels[level + 1][0]:
                continue
            prints = [access.footprint(extents) for access in direct]
            if sum(each.runs for each in streams) <= 2 * _STREAMS:
                streams = prints
            moved = [runs * (length + 0.75 * LINE_BYTES) for runs, length, _ in prints]
            copies = [(pack, self._bytes(pack, extents)) for pack in self.packs]
            held = sum(each.occupied for each in prints) + sum(size for _, size in copies)
            if near < 0 and (held > 0.7 * target.l1_bytes or is_last):
                near = sum(size * delay for size, delay in zip(moved, delays, strict=True)) + moved[-1]
                near = times * (near + sum(size * self._packed_delay(pack) for pack, size in copies))
            if held > 0.6 * target.l2_bytes or is_last:
                wasted = [1 + _RUN_BYTES / max(each.length, LINE_BYTES) for each in streams]
                far = sum(size * waste for size, waste in zip(moved, wasted, strict=True))
                far += moved[-1] * (wasted[-1] - 0.7)  # Lines are fetched to be written, and go back.
                far += sum(size for pack, size in copies if level - first < pack.level)
                far *= times * (1 if held > 0.6 * target.l2_bytes else _FAR_BYTES / _NEAR_BYTES)
                break
        return near / _NEAR_BYTES, far / _FAR_BYTES

    def _delay(self, steps: Footprint) -> float:
        """Return how much slower than one run the second-level cache delivers what a tile's steps read."""
        if steps.runs <= _STREAMS:
            return 1
        return 1 + (_RUN_BYTES if steps.distance >= PAGE_BYTES // 2 else LINE_BYTES) / max(
            steps.length, LINE_BYTES
        )

    def _packed_delay(self, pack: _Pack) -> float:
        if panel_width(self.body, self.tile, pack.layout, pack.extents):
            return 1
        return self._delay(pack.access.footprint(self._extents(self.loops.steps)))

    def _bytes(self, pack: _Pack, extents: Sequence[int]) -> int:
        elements = math.prod(min(extents[axis], pack.extents[axis]) for axis in pack.layout)
        return elements * pack.access.element * len(self.body.operands[pack.axes].values)


def _distinct(term: Term) -> list[Access]:
    """Reads of one tensor that differ by an offset touch nearly the same memory."""
    return list({(read.tensor, access): access for read, access in term.loads.items()}.values())


def _is_contiguous(term: Term, group: Group, extents: Sequence[int]) -> bool:
    tests = any(0 != axes & bits(group) != bits(group) for axes in term.work)
    return not tests and all(access.stride(group, extents) in (0, 1) for access in term.loads.values())


def _overlapped(first: float, second: float, exposed: float) -> float:
    """Two things that happen at once take as long as the slower, and a share of the other."""
    return max(first, second) + exposed * min(first, second)
