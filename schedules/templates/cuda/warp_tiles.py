"""Choose the tiles and the pipeline of a product on tensor cores."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from tedsl.ir.expr import Axis
from tedsl.schedules.fusion.chunks import Part
from tedsl.schedules.fusion.costs import is_constant
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.templates.cuda.contraction import Contraction
from tedsl.schedules.templates.request import Request
from tedsl.target import Target

VECTOR = 8
"""The half-precision elements in 16 bytes: the widest copy, and a row of the matrices that a warp loads."""

_SIDES, _WARP_SIDES, _DEPTHS = (16, 32, 64, 128, 256), (16, 32, 64), (16, 32, 64, 128)
_LEAST_WARPS, _MOST_WARPS = 4, 16
_SHARED_TILE = 128 * 128
"""The largest tile of which a multiprocessor has registers for two."""
_LONG_SUM = 1024
_FETCH_COST = 48
"""Copying one row or column of a slab takes about as long as multiplying for this many results."""
_PIPELINES = ((64, 3), (32, 4), (32, 3), (32, 2), (16, 3))
"""Depths with their stages, the best first."""
_MOST_GROUPED = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    depth: int
    stages: int
    padded: bool
    """Whether the slabs avoid bank conflicts by longer rows. If not, the compiler swizzles them."""
    group: tuple[int, int]
    """How many tiles along the rows, or else the columns, go to consecutive blocks."""

    @property
    def warps(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns)


def choose_tiling(node: Node, found: Contraction, request: Request, part: Part, size: int) -> Tiling:
    """Return a tiling that the target can launch, whatever values the knobs have.

    An element of a factor takes ``size`` bytes.
    """
    name, pick, target = node.key, request.choices.pick, request.target

    def extent(axis: Axis) -> int:
        return part.size(axis)

    def fitted(side: int, axis: Axis) -> int:
        return math.gcd(side, part.multiple([axis]))

    def known_tiles(axis: Axis, side: int) -> int:
        return -(-extent(axis) // side) if is_constant([axis]) or axis in part.sizes else 0

    batch = math.prod(extent(axis) for axis in node.spatial if axis not in {found.row, found.column})
    terms = math.prod(map(extent, node.reduced))
    rows, columns = _block_tile(batch, extent(found.row), extent(found.column), terms, target)
    rows, columns = pick(f"{name}.tile_rows", _SIDES, rows), pick(f"{name}.tile_columns", _SIDES, columns)
    rows, columns = fitted(rows, found.row), fitted(columns, found.column)
    warp_rows, warp_columns = _warp_tile(rows, columns)
    warp_rows = min(pick(f"{name}.warp_rows", _WARP_SIDES, warp_rows), rows)
    warp_columns = min(pick(f"{name}.warp_columns", _WARP_SIDES, warp_columns), columns)
    while rows // warp_rows * (columns // warp_columns) > _MOST_WARPS:
        taller = rows // warp_rows > columns // warp_columns
        warp_rows, warp_columns = (2 * warp_rows, warp_columns) if taller else (warp_rows, 2 * warp_columns)

    padded = request.choices.flag(f"{name}.padded", False)

    def shared_bytes(depth: int, stages: int) -> int:
        padding = VECTOR * (max(rows, depth) + max(columns, depth)) if padded or size > 2 else 0
        return size * stages * ((rows + columns) * depth + padding)

    room = target.max_shared_bytes // (2 if rows * columns <= _SHARED_TILE else 1)
    deepest = max(extent(found.depth) // 2, _DEPTHS[0])
    depth, stages = next(
        (each for each in _PIPELINES if each[0] <= deepest and shared_bytes(*each) <= room), _PIPELINES[-1]
    )
    depth, stages = pick(f"{name}.tile_depth", _DEPTHS, depth), pick(f"{name}.stages", range(1, 6), stages)
    depth = fitted(depth, found.depth)
    while shared_bytes(depth, stages) > target.max_shared_bytes:
        depth, stages = (depth, stages - 1) if stages > 2 else (depth // 2, stages)

    most = pick(f"{name}.group", (1, 4, 8, _MOST_GROUPED), _MOST_GROUPED)
    group = _group(known_tiles(found.row, rows), known_tiles(found.column, columns), most)
    return Tiling(rows, columns, warp_rows, warp_columns, depth, stages, padded, group)


def _block_tile(batch: int, height: int, width: int, terms: int, target: Target) -> tuple[int, int]:
    """Return the tile with which the busiest multiprocessor has the least to do."""

    def cost(tile: tuple[int, int]) -> int:
        rows, columns = tile
        blocks = batch * -(-height // rows) * -(-width // columns)
        return -(-blocks // target.sm_count) * (rows * columns + _FETCH_COST * (rows + columns))

    # A block that has its multiprocessor to itself leaves it idle at its start and its end.
    largest = 2 * _SHARED_TILE if terms >= _LONG_SUM else _SHARED_TILE
    down, across = ([side for side in _SIDES if side >= min(extent, 32)] for extent in (height, width))
    return min((tile for tile in itertools.product(down, across) if math.prod(tile) <= largest), key=cost)


def _warp_tile(rows: int, columns: int) -> tuple[int, int]:
    """Return the largest that leaves a warp for each of a multiprocessor's tensor cores."""
    height, width = min(rows, _WARP_SIDES[-1]), min(columns, _WARP_SIDES[-1])
    while rows // height * (columns // width) < _LEAST_WARPS and max(height, width) > _WARP_SIDES[0]:
        height, width = (height // 2, width) if height >= width else (height, width // 2)
    return height, width


def _group(down: int, across: int, most: int) -> tuple[int, int]:
    """Let blocks that run together cover a square of the result, so that they share slabs in the L2 cache.

    A count of tiles is 0 if it is symbolic. A group divides its count, or some blocks would have no work.
    """
    if 0 < across <= most or down == 1:
        return 1, 1
    rows, columns = (
        max((size for size in range(1, min(count, most) + 1) if count % size == 0), default=1)
        for count in (down, across)
    )
    return (rows, 1) if rows == down or rows >= columns else (1, columns)
