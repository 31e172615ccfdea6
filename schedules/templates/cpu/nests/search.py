"""List a stage's candidates, and rank them.

Every register tile is estimated with a first guess at its blocks. For the best few, the blocks, the
order and the packed operands are then changed one at a time, for as long as the estimate falls.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from tedsl.ir.expr import Has
from tedsl.schedules.templates.cpu.machine import MOST_LANES, fitted
from tedsl.schedules.templates.cpu.nests.accesses import Group, bits, members
from tedsl.schedules.templates.cpu.nests.body import Body
from tedsl.schedules.templates.cpu.nests.candidate import Candidate, Tile
from tedsl.schedules.templates.cpu.nests.estimate import (
    LONGEST_PLAIN_SUM,
    MOST_FLUSHED_ROWS,
    TURNED_SIDE,
    Estimate,
    estimate,
    fits_whole,
    is_turned,
    slides,
    spare_registers,
)

_MOST_VECTOR_AXES = 4
_MOST_ROW_AXES = 3
_MOST_ROWS = 12
_MOST_UNROLLED_STEPS = 11
_MOST_COPIES = 96
_GUESSED_ALIKE, _REFINED, _RIVALS = 2, 6, 5
"""Tiles that are estimated along the same axes, whose blocks are searched, and that try the winner's."""
_LEAST_STEP = 0.995
_HOPELESS = 1.5
"""A tile that is estimated at this many times the best one's time goes to the end of the tuner's list."""
_PARTS = (1, 4, 16)

Ranking = list[tuple[Estimate, Candidate]]


@dataclass
class _Findings:
    tiles: list[Tile] = field(default_factory=list)
    starts: dict[Tile, Candidate] = field(default_factory=dict)
    """The best that is known with each tile."""
    rankings: dict[Tile, Ranking] = field(default_factory=dict)


@functools.lru_cache(maxsize=256)
def _findings(signature: Hashable, nested: bool) -> _Findings:
    """Return the place of a search's results, which the planner and the tuner ask for many times."""
    return _Findings()


class Search:
    """``nested`` marks a packed copy: a single block, which packs nothing in turn."""

    def __init__(self, body: Body, nested: bool = False) -> None:
        self.body, self.nested = body, nested
        self._found = _findings(body.signature(), nested)
        self._estimates: dict[Candidate, Estimate] = {}

    def best(self) -> tuple[Estimate, Candidate]:
        return self.blockings(self.tiles()[0])[0]

    def tiles(self) -> list[Tile]:
        """Return the tiles that are worth trying, best first."""
        if not self._found.tiles:
            self._found.tiles = self._ranked_tiles()
        return self._found.tiles

    def blockings(self, tile: Tile) -> Ranking:
        """Return the candidates with this tile that were estimated on the way to the best, best first."""
        rankings, starts = self._found.rankings, self._found.starts
        if tile not in rankings:
            start = starts.get(tile) or self._start(tile)
            if self.nested:
                return [(Estimate(0, 1), start)]
            others = [*self._across(start)] if bits(tile.vector) & self.body.spatial else []
            others += [self._start(tile), start._replace(packed=(), once=())]
            self._descend(min(start, *others, key=self._score))
            own = sorted((each for each in self._estimates if each.tile == tile), key=self._score)
            possible = [each for each in own if self._score(each) < math.inf]
            rankings[tile] = [(self._estimates[each], each) for each in possible or own[:1]]
        return rankings[tile]

    def _score(self, candidate: Candidate) -> float:
        if candidate not in self._estimates:
            self._estimates[candidate] = estimate(self.body, candidate)
        return self._estimates[candidate].score

    def _ranked_tiles(self) -> list[Tile]:
        every = sorted(dict.fromkeys(self._tiles()), key=self._intensity, reverse=True)
        guesses = {tile: self._guess(tile) for tile in _first_of_each(every, _kind, _GUESSED_ALIKE)}
        ranked = sorted(guesses, key=guesses.__getitem__)
        if self.nested:
            return ranked
        scores: dict[Tile, float] = {}
        for tile in _first_of_each(ranked, lambda tile: (tile.vector, tile.turned), 1)[:_REFINED]:
            # A guess leaves out memory, so it is nearly a lower bound.
            if not scores or guesses[tile] < 0.95 * min(scores.values()):
                scores[tile] = self.blockings(tile)[0][0].score
        for leader in sorted(scores, key=lambda tile: scores[tile] + guesses[tile])[:2]:
            if guesses[leader] < min(scores.values()) or scores[leader] == min(scores.values()):
                rivals = [each for each in ranked if each.vector == leader.vector and each not in scores]
                scores |= self._challenge(leader, rivals[:_RIVALS])
        limit = _HOPELESS * min(scores.values())
        best = [tile for tile in sorted(scores, key=scores.__getitem__) if scores[tile] <= limit]
        alike = [tile for tile in every if _kind(tile) == _kind(best[0])][:_RIVALS]
        others = [tile for tile in ranked if guesses[tile] < limit]
        return list(dict.fromkeys((*best, *alike, *others, *every)))

    def _challenge(self, leader: Tile, rivals: list[Tile]) -> dict[Tile, float]:
        """Score other tiles with the leader's blocks, and search those of the best if it comes near."""
        (best, model), scores = self.blockings(leader)[0], {}
        for tile in rivals:
            starts = self._adapted(model, tile), self._start(tile)
            start = min(*starts, *(each._replace(packed=(), once=()) for each in starts), key=self._score)
            self._found.starts[tile], scores[tile] = start, self._score(start)
        if rivals and scores[rival := min(rivals, key=scores.__getitem__)] < 1.2 * best.score:
            scores[rival] = self.blockings(rival)[0][0].score
        return scores

    def _intensity(self, tile: Tile) -> float:
        """Return a tile's useful results for each load, which decides among tiles along the same axes."""
        sizes = [
            (self.body.volume(bits(group)), count) for group, count in (*tile.rows, (tile.vector, tile.width))
        ]
        filled = math.prod(size / (-(-size // count) * count) for size, count in sizes)
        vectors = tile.width / self.body.lanes
        return filled**4 * min(tile.height * vectors / (tile.height + vectors), 2.4)

    def _guess(self, tile: Tile) -> float:
        start = self._start(tile)
        starts = {start, start._replace(packed=(), once=())} if self.body.conditions else {start}
        cycles = min(estimate(self.body, each, with_memory=False).cycles for each in starts)
        return (
            cycles
            if cycles < math.inf
            else estimate(self.body, start._replace(packed=(), once=()), False).cycles
        )

    def _adapted(self, model: Candidate, tile: Tile) -> Candidate:
        """Return ``model`` with another tile, and the nearest blocks that suit it."""
        blocks = [
            min(self._ladder(tile, axis), key=lambda each: abs(math.log(each / block)))
            for axis, block in enumerate(model.blocks)
        ]
        return model._replace(tile=tile, blocks=tuple(blocks))

    def plain(self, axis: int) -> float:
        """Return the score with vectors along ``axis``, and no tile or packing, as in a row group."""
        body = self.body
        tile = Tile((axis,), fitted(4 * body.lanes, body.sizes[axis]), 1)
        blocks = [size if body.reduced >> own & 1 else 1 for own, size in enumerate(body.sizes)]
        last = members(body.spatial)[-1]
        blocks[last] = min(body.sizes[last], 4 * tile.width)
        return estimate(body, Candidate(tile, tuple(blocks), across=True)).score

    def _vector_groups(self) -> list[Group]:
        body = self.body
        accesses = (body.store, *body.term().loads.values())
        chains = [chain for access in accesses if (chain := access.chain(body.sizes))]
        free = members((body.spatial | body.reduced) & ~body.phases)
        spatial = [axis for axis in free if body.spatial >> axis & 1]
        # Any axis that an operand lacks can be made contiguous, by packing the others.
        reused = [axis for axis in spatial if any(not axes >> axis & 1 for axes in body.operands)]
        long = [axis for axis in reversed(reused) if 2 * body.sizes[axis] > body.lanes]
        axes = [*spatial[-1:], *(chain[-1] for chain in chains if chain[-1] in free), *long]
        if all(body.sizes[axis] < body.lanes for axis in axes):
            axes.insert(0, max(free, key=body.sizes.__getitem__))
        groups: list[Group] = [(axis,) for axis in list(dict.fromkeys(axes))[:_MOST_VECTOR_AXES]]
        for chain in (*chains, tuple(spatial)):
            for start in reversed(range(len(chain) - 1)):
                group, fused = chain[start:], bits(chain[start:])
                length = body.volume(bits(group[1:]))
                if (length % body.lanes == 0 and length >= 4 * body.lanes) or length >= 16 * body.lanes:
                    break
                uniform = not fused & body.reduced or not fused & body.spatial
                if uniform and not fused & (body.symbolic | body.phases) and not bits(group[1:]) & body.exact:
                    groups.append(group)
        return list(dict.fromkeys(groups))

    def _tiles(self) -> Iterator[Tile]:
        body = self.body
        for vector in self._vector_groups():
            length = body.volume(bits(vector))
            lanes = fitted(body.lanes, length)
            needed = -(-length // lanes)
            counts = {min(count, needed) for count in (1, 2, 3, 4)}
            counts |= {count for count in (5, 6, 7) if needed % count == 0 and needed <= 2 * count}
            along_sum = bool(bits(vector) & body.reduced)
            for count in sorted(counts):
                if not along_sum or (count.bit_count() == 1 and count * lanes <= MOST_LANES):
                    for tile in self._with_rows(Tile(vector, lanes, count)):
                        yield from filter(self._is_short, map(self._widened, self._with_steps(tile)))
            if bits(vector) & body.exact and length % lanes and not along_sum:
                yield from self._with_rows(Tile(vector, math.gcd(lanes, length), 1))
            yield from self._turned(Tile(vector, lanes, 1))

    def _is_short(self, tile: Tile) -> bool:
        """Whether the unrolled code compiles quickly. Edges and unknown sizes each make versions of it."""
        body = self.body
        has_edges = bool(body.symbolic or body.conditions or any(x.has & Has.SELECT for x in body.formula))
        copies = tile.height * tile.vectors * body.volume(tile.unrolled)
        most = _MOST_COPIES // (1 + 3 * has_edges + 4 * bool(body.symbolic))
        return not tile.unrolled or copies <= most

    def _widened(self, tile: Tile) -> Tile:
        """Make the vectors one wide vector, unless that would have a tile of products flushed to float64."""
        body = self.body
        fits = tile.vectors.bit_count() == 1 and tile.width <= MOST_LANES
        is_small = 1 < tile.height <= MOST_FLUSHED_ROWS < tile.height * tile.vectors
        # Each register takes a row's one mask as it is, where a wide vector would have it cut up.
        has_masks = tile.rows and any(
            x.reads_memory and not x.axes & bits(tile.vector)
            for x in body.conditions
            if x.axes & body.spatial
        )
        if fits and (bits(tile.vector) & body.reduced or not (has_masks or (is_small and body.is_sum))):
            return tile._replace(lanes=tile.width, vectors=1)
        return tile

    def _with_rows(self, tile: Tile) -> Iterator[Tile]:
        body = self.body
        yield tile
        if not body.reduced:
            return
        loads = [each for each in body.term().loads.values() if each.axes & body.reduced]

        def saving(axis: int) -> tuple[float, int]:
            shared = [
                each for each in loads if not each.axes >> axis & 1 or slides(each, 1 << axis, body.reduced)
            ]
            vectors = sum(2 if each.axes & bits(tile.vector) else 1 for each in shared)
            return vectors * min(body.sizes[axis], 4), axis

        free = members(body.spatial & ~bits(tile.vector) & ~body.phases)
        axes = sorted(free, key=saving, reverse=True)[:_MOST_ROW_AXES]
        axes = [axis for axis in axes if saving(axis)[0]] or axes[
            : tile.width >= body.volume(bits(tile.vector))
        ]
        for axis in axes:
            yield from self._heights(tile, axis)
        for first, second in itertools.permutations(axes, 2):
            size, is_whole = body.sizes[first], not body.symbolic >> first & 1
            if size <= 4 and is_whole:
                yield from self._heights(tile._replace(rows=(((first,), size),)), second)
            elif bits(tile.vector) & body.reduced and first < second:
                yield from self._heights(tile._replace(rows=(((first,), min(size, 4)),)), second)

    def _heights(self, tile: Tile, axis: int) -> Iterator[Tile]:
        """Add rows along ``axis``: the most that fit, and fewer that leave no partial tile or a large one."""
        body, size = self.body, self.body.sizes[axis]

        def taller(count: int) -> Tile:
            return tile._replace(rows=(*tile.rows, ((axis,), count)))

        limit = min(size, _MOST_ROWS if not tile.rows else 7)
        most = next((n for n in range(limit, 1, -1) if spare_registers(body, taller(n)) >= 0), 1)
        dividing = next(n for n in range(most, 0, -1) if size % n == 0)
        counts = {-(-size // -(-size // most)), dividing if 2 * dividing > most else most, min(most, 4)}
        yield from (taller(count) for count in sorted(counts) if count > 1)

    def _with_steps(self, tile: Tile) -> Iterator[Tile]:
        """Unroll a short reduction, or an axis along which the rows of a window slide."""
        body = self.body
        steps = body.reduced & ~bits(tile.vector) & ~body.symbolic & ~body.exact
        if steps and steps == body.reduced and body.volume(steps) <= _MOST_UNROLLED_STEPS:
            if not tile.rows or spare_registers(body, tile._replace(unrolled=steps)) >= 0:
                yield tile._replace(unrolled=steps)
            if tile.rows and self._is_short(self._widened(tile._replace(unrolled=steps))):
                return
        yield tile
        rows = bits([axis for group, _ in tile.rows for axis in group])
        for axis in members(steps) if rows else ():
            sliding = any(slides(each, rows, 1 << axis) for each in body.term().loads.values())
            fits = sliding and spare_registers(body, tile._replace(unrolled=1 << axis)) >= 0
            if fits and body.sizes[axis] <= _MOST_UNROLLED_STEPS:
                yield tile._replace(unrolled=1 << axis)

    def _turned(self, tile: Tile) -> Iterator[Tile]:
        """Transpose, in registers, the reads that lie along another axis than the vectors."""
        body = self.body
        for access in body.term().loads.values():
            chain = access.chain(body.sizes)
            if access.axes != body.spatial | body.reduced and body.reduced:
                continue
            while (chain and not (self.nested or len(chain) == 1)) or set(chain) & set(tile.vector):
                chain = chain[1:]
            while len(chain) > 1 and body.volume(bits(chain[1:])) % TURNED_SIDE == 0:
                chain = chain[1:]
            if not chain or bits(chain) & ~body.spatial or bits(chain) & body.phases:
                continue
            turned = tile._replace(rows=((chain, TURNED_SIDE),), turned=True)
            if bits(tile.vector) & body.exact:
                turned = turned._replace(lanes=math.gcd(tile.lanes, body.volume(bits(tile.vector))))
            length = body.volume(bits(chain))
            overhangs = bits(chain) & body.exact and (length % TURNED_SIDE or len(chain) > 1)
            fits = len(tile.vector) == 1 and length >= TURNED_SIDE and not overhangs
            if fits and is_turned(access, turned, body.sizes):
                yield turned

    def _start(self, tile: Tile) -> Candidate:
        """Return a first guess: a block that is one tile wide, with the operands packed that must be."""
        body = self.body
        if self.nested:
            return Candidate(tile, tuple(body.sizes), across=False)
        vector = bits(tile.vector)
        shared = next((axes for axes in body.operands if axes & vector and body.reduced), 0)
        blocks, reuse, depth = [1] * len(body.sizes), 1, LONGEST_PLAIN_SUM // 2
        for axis in reversed(range(len(blocks))):
            ladder = self._ladder(tile, axis)
            if body.reduced >> axis & 1:
                scale = tile.width if vector >> axis & 1 else 1
                blocks[axis] = _at_most(ladder, depth * scale)
                depth //= -(-blocks[axis] // scale)
            elif vector >> axis & 1:
                wide = 8 * tile.width // body.volume(bits(tile.vector[1:])) if len(tile.vector) > 1 else 1
                blocks[axis] = _at_most(ladder, wide)
            else:
                blocks[axis] = _at_most(ladder, 1 if shared >> axis & 1 else 512 // reuse)
                reuse *= blocks[axis]
        needed = tuple(axes for axes in body.operands if self._gains_by_packing(axes, tile))
        repeated = [axes for axes in needed if body.volume(body.spatial & ~axes) > reuse or not axes & vector]
        return Candidate(
            tile, tuple(blocks), needed, tuple(sorted(a for a in repeated if fits_whole(body, a)))
        )

    def _gains_by_packing(self, axes: int, tile: Tile) -> bool:
        body, (_, term, element, _) = self.body, self.body.operands[axes]
        if not body.reduced or not axes & body.reduced or not self._can_pack(axes, tile):
            return False
        awkward = any(
            a.stride(tile.vector, body.sizes) not in (0, 1) or a.element != element
            for a in term.loads.values()
        )
        return awkward or bool(term.work)

    def _can_pack(self, axes: int, tile: Tile) -> bool:
        """A copy would also hold the phases that the steps skip."""
        is_sparse = bool(axes & self.body.phases) and self.body.live < 1
        return axes & bits(tile.vector) in (0, bits(tile.vector)) and not is_sparse

    def _across(self, start: Candidate) -> Iterator[Candidate]:
        """Yield guesses with long runs of tiles. Pieces may be so short that an operand is a few streams."""
        body, tile = self.body, start.tile
        blocks = list(start.blocks)
        lead = tile.vector[0]
        blocks[lead] = _at_most(self._ladder(tile, lead), 512 // body.volume(bits(tile.vector[1:])))
        yield start._replace(blocks=tuple(blocks), across=True)
        packed = tuple(axes for axes in body.operands if axes & body.reduced and self._can_pack(axes, tile))
        scalars = [axes for axes in body.operands if axes & body.reduced and not axes & bits(tile.vector)]
        if tile.rows and scalars and len(tile.rows[-1][0]) == 1:
            # Scalars that lie across the steps are copied a block at a time, while the vectors stay packed.
            (row,), short = tile.rows[-1][0], list(blocks)
            short[row] = _at_most(self._ladder(tile, row), 200)
            vectors = tuple(axes for axes in packed if axes not in scalars)
            whole = tuple(sorted(axes for axes in packed if fits_whole(body, axes)))
            yield Candidate(tile, tuple(short), packed, tuple(x for x in whole if x in vectors), across=True)
            # Or the vectors' block fills half the second-level cache, and many rows run past it.
            tall = list(start.blocks)
            depth = math.prod(tall[axis] for axis in members(body.reduced))
            columns = body.target.l2_bytes // (2 * depth * body.element * body.volume(bits(tile.vector[1:])))
            tall[lead] = _at_most(self._ladder(tile, lead), columns)
            tall[row] = _at_most(self._ladder(tile, row), 1024 + tile.height)
            yield Candidate(tile, tuple(tall), vectors, across=True)
            yield Candidate(tile, tuple(tall), packed, tuple(x for x in whole if x in scalars), across=True)
        if steps := members(body.reduced):
            for axis in steps:
                blocks[axis] = _at_most(self._ladder(tile, axis), 16 if axis == steps[-1] else 1)
            yield Candidate(tile, tuple(blocks), across=True)

    def _ladder(self, tile: Tile, axis: int) -> list[int]:
        """Return the extents that a block may have on ``axis``: whole tiles, in equal shares of the axis."""
        size = self.body.sizes[axis]
        if axis in tile.vector[1:] or tile.unrolled >> axis & 1:
            return [size]
        if axis == tile.vector[0] and len(tile.vector) > 1:
            return _divisors(size, 1)
        unit = tile.width if axis == tile.vector[0] else dict(tile.rows).get((axis,), 1)
        if self.body.exact >> axis & 1 and len(dividing := _divisors(size, unit)) > 2:
            return dividing
        return _shares(size, unit, bool(self.body.symbolic >> axis & 1))

    def _descend(self, best: Candidate) -> None:
        body, tile = self.body, best.tile
        ladders = [self._ladder(tile, axis) for axis in range(len(body.sizes))]

        def improves(candidate: Candidate) -> bool:
            nonlocal best
            if is_better := self._score(candidate) < _LEAST_STEP * self._score(best):
                best = candidate
            return is_better

        def stepped(axis: int, ratio: float) -> Candidate:
            ladder, now = ladders[axis], best.blocks[axis]
            block = _at_most(ladder, now * ratio) if ratio < 1 else _at_least(ladder, now * ratio)
            return best._replace(blocks=(*best.blocks[:axis], block, *best.blocks[axis + 1 :]))

        for _ in range(2):
            before = self._score(best)
            for axes in (each for each in body.operands if self._can_pack(each, tile)):
                others, whole = (tuple(x for x in each if x != axes) for each in (best.packed, best.once))
                packed = tuple(each for each in body.operands if each == axes or each in others)
                improves(best._replace(packed=others, once=whole))
                improves(best._replace(packed=packed, once=whole))
                if fits_whole(body, axes):
                    improves(best._replace(packed=packed, once=tuple(sorted((*whole, axes)))))
            for axis in range(len(ladders)):
                ratio = next((each for each in (1.6, 0.6, 6, 0.15) if improves(stepped(axis, each))), 0)
                while ratio and improves(stepped(axis, 1.6 if ratio > 1 else 0.6)):
                    pass
            for parts in _PARTS if self._may_split_sum() else ():
                improves(best._replace(parts=parts))
            if self._score(best) > 0.9 * before:
                break

    def _may_split_sum(self) -> bool:
        body = self.body
        depth = max((body.sizes[axis] for axis in members(body.reduced)), default=0)
        is_deep = depth >= _PARTS[-1] and body.volume(body.reduced) >= LONGEST_PLAIN_SUM
        return is_deep and body.may_split


def _kind(tile: Tile) -> Hashable:
    return tile.vector, tile.unrolled, tile.turned, *(group for group, _ in tile.rows)


def _first_of_each(tiles: Iterable[Tile], kind: Callable[[Tile], Hashable], count: int) -> list[Tile]:
    seen = collections.Counter[Hashable]()
    kept = []
    for tile in tiles:
        seen[kind(tile)] += 1
        kept += [tile] * (seen[kind(tile)] <= count)
    return kept


@functools.lru_cache(maxsize=1024)
def _divisors(size: int, unit: int) -> list[int]:
    return [each for each in range(unit, min(size, 1024 * unit), unit) if size % each == 0] + [size]


@functools.lru_cache(maxsize=1024)
def _shares(size: int, unit: int, may_grow: bool) -> list[int]:
    tiles = -(-size // unit)
    shares = {-(-tiles // -(-tiles // 2**power)) * unit for power in range(tiles.bit_length() + 1)}
    return sorted(shares if may_grow else {min(share, size) for share in shares})


def _at_most(ladder: list[int], limit: float) -> int:
    return ladder[max(bisect.bisect_right(ladder, limit) - 1, 0)]


def _at_least(ladder: list[int], limit: float) -> int:
    return ladder[min(bisect.bisect_left(ladder, limit), len(ladder) - 1)]
