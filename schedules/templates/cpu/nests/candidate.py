"""One way to run a stage's loops.

From the outside in, they are: the *blocks* of the result, which are the threads' tasks; the *pieces* of
the reduction; the *tiles* of a block; the steps of a piece; and one tile, which is unrolled into registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.schedules.templates.cpu.nests.accesses import PAGE_BYTES, Group, bits, members
from tedsl.schedules.templates.cpu.nests.body import Body


class Tile(NamedTuple):
    vector: Group
    lanes: int
    vectors: int
    rows: tuple[tuple[Group, int], ...] = ()
    """The spatial axes that are unrolled, and how far."""
    unrolled: int = 0
    """The reduction axes that are unrolled whole."""
    turned: bool = False
    """Whether reads that lie along the last of the rows are transposed in registers."""

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def height(self) -> int:
        return math.prod(count for _, count in self.rows)

    def counts(self) -> dict[Group, int]:
        """Return the tile's extent on each of its loops, the vector last."""
        return dict(self.rows) | {self.vector: self.width}


class Candidate(NamedTuple):
    tile: Tile
    blocks: tuple[int, ...]
    """For each axis, its extent in a block or in a piece."""
    packed: tuple[int, ...] = ()
    """The operands that are stored in the order in which the tiles read them."""
    once: tuple[int, ...] = ()
    """Those of them that are stored whole, before the first block."""
    across: bool = False
    """Whether consecutive tiles are neighbours along the vector axis. If not, they share its operands.

    In a map, which shares nothing, it tells whether tiles follow the result, or else what is read.
    """
    parts: int = 1
    """How many partial results the reduction is split into, for the threads."""


class Loop(NamedTuple):
    group: Group
    axes: int
    count: int  # type: ignore[assignment]


class Loops(NamedTuple):
    """A candidate's serial loops within a piece of a block, outermost first."""

    tiles: list[Loop]
    steps: list[Loop]

    def placement(self, body: Body, operand: int, tile: Tile) -> int:
        """Return within how many loops over tiles an operand is packed: up to the first that reuses it.

        A tile's few rows are too short a run to copy, so it stops at those too.
        """
        short = () if operand & bits(tile.vector) else (self.layout(body, operand, tile)[-1],)
        within = 0
        for depth, (group, axes, count) in enumerate(self.tiles):
            if count > 1 and (not axes & operand or len(group) > 1 or group == short):
                break
            within = depth + 1 if count > 1 else within
        return within

    def layout(self, body: Body, operand: int, tile: Tile) -> Group:
        """Return the order in which a packed operand's axes are stored.

        Vectors are stored as the loops read them. Scalars can be read in any order, and keep their own.
        """
        order = [axis for loop in (*self.tiles, *self.steps) for axis in loop.group]
        order = [axis for axis in (*order, *members(tile.unrolled)) if operand >> axis & 1]
        if operand & bits(tile.vector):
            return (*(axis for axis in order if axis not in tile.vector), *tile.vector)
        source = max(body.operands[operand].term.loads.values(), key=lambda each: body.volume(each.axes))
        return tuple(
            sorted(order, key=lambda axis: (-abs(source.strides[axis] or math.inf), body.sizes[axis]))
        )


def loops_of(body: Body, candidate: Candidate) -> Loops:
    tile, blocks = candidate.tile, candidate.blocks
    tiled = [(group, count) for group, count in tile.rows] + [(tile.vector, tile.width)]
    taken = tile.unrolled | bits([axis for group, _ in tiled for axis in group])
    *rows, vector = (
        Loop(group, bits(group), -(-math.prod(blocks[axis] for axis in group) // count))
        for group, count in tiled
    )
    tiles = [Loop((axis,), 1 << axis, blocks[axis]) for axis in members(body.spatial & ~taken)]
    steps = [Loop((axis,), 1 << axis, blocks[axis]) for axis in members(body.reduced & ~taken)]
    steps.sort(key=lambda loop: loop.count)
    tiles += rows
    if vector.axes & body.reduced:
        return Loops(tiles, [*steps, vector])
    if candidate.across:
        return Loops([*tiles, vector], steps)
    if not body.reduced and not tile.turned and body.reads:
        source = max(body.term().loads.values(), key=lambda each: body.volume(each.axes))
        tiles.sort(key=lambda loop: -abs(source.strides[loop.group[-1]] or math.inf))
        return Loops([*tiles, vector], steps)
    shared = next((axes for axes in body.operands if axes & vector.axes), 0)
    outer, inner = ([loop for loop in tiles if bool(loop.axes & shared) is kind] for kind in (True, False))
    return Loops([*outer, vector, *inner], steps)


def panel_width(body: Body, tile: Tile, layout: Group, extents: Sequence[int]) -> int:
    """Return the width of a tile on a packed operand's last axis, or 0 if it cannot be stored tile by tile.

    The steps then read each such *panel* as one run. Panels of scalars are slow to fill, so only long rows
    are cut into those.
    """
    axis = layout[-1]
    if axis != tile.vector[-1] and extents[axis] * body.element < PAGE_BYTES // 2:
        return 0
    width = tile.counts().get((axis,), 0) * (body.spatial >> axis & 1)
    return 0 if width < 2 or (body.exact >> axis & 1 and body.sizes[axis] % width) else width


def tile_name(body: Body, tile: Tile) -> str:
    """Describe a tile, with axes by their positions, as an option of a knob."""

    def named(group: Group) -> str:
        return "*".join(f"a{axis}" for axis in group)

    words = [f"{named(tile.vector)}={tile.vectors}x{tile.lanes}"]
    words += [f"{named(group)}={count}" for group, count in tile.rows]
    words += [f"a{axis}={body.sizes[axis]}" for axis in members(tile.unrolled)]
    return " ".join(words + ["turned"] * tile.turned)


def blocking_name(candidate: Candidate) -> str:
    words = ["x".join(map(str, candidate.blocks)), "across" if candidate.across else "down"]
    for operand in candidate.packed:
        axes = ",".join(f"a{axis}" for axis in members(operand))
        words.append(f"{'whole' if operand in candidate.once else 'pack'}({axes})")
    return " ".join(words + [f"parts={candidate.parts}"] * (candidate.parts > 1))
