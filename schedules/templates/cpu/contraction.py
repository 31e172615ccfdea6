"""A contraction, such as a matrix product: a tile of the result in registers, fed from packed panels.

A task is a block of the result. For each piece of the depth it packs one panel of the right operand
after another, and runs down the block's rows with it, broadcasting the left operand's elements.
"""

from __future__ import annotations

import math

from tedsl.ir.dtypes import HALVES, byte_size, working_dtype
from tedsl.ir.expr import Axis, Read
from tedsl.ir.walk import reads
from tedsl.schedules.fusion.chunks import Part
from tedsl.schedules.fusion.costs import estimate, is_constant, moving
from tedsl.schedules.fusion.flow import Node, contraction_operands
from tedsl.schedules.inlining import expanded
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cpu.machine import LEAST_PARALLEL_WORK, fitted, register_lanes
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_ENOUGH_TASKS = 16
_LEAST_BLOCK_TILES = 16
"""Rows of tiles that share a packed panel, at least, so that packing stays a small part of the work."""
_LEAST_PACKED_ROWS = 12


def schedule_contraction(node: Node, request: Request, part: Part) -> None:
    """Schedule all of a contraction, or the ``part`` of it that one chunk covers."""
    stage = node.stage
    if node.is_output and stage.output().dtype in HALVES:
        # The partial sums need float32 memory of their own.
        copy, stage = stage, request.schedule[request.schedule.cache_write(stage.output(), "global")]
        copy.vectorize(fused(copy, copy.op.axis))
    _Contraction(stage, node, request, part).apply()


class _Contraction:
    def __init__(self, stage: Stage, node: Node, request: Request, part: Part) -> None:
        self.stage, self.name, self.request, self.part = stage, f"stage{node.number}", request, part
        self.native = register_lanes([node], request.target)
        self.reads_only_inputs = all(each.is_input for each in node.reads)
        operands = contraction_operands(stage)
        assert operands is not None
        self.left, self.right = left, right = operands
        spatial = moving(stage.op.axis)
        self.column = [axis for axis in spatial if axis in right.free - left.free][-1]
        self.row = max((axis for axis in spatial if axis in left.free - right.free), key=self.size)
        self.batch = [axis for axis in stage.op.axis if axis is not self.row and axis is not self.column]
        *self.sums, self.depth = sorted(stage.op.reduce_axis, key=self.size)

    def _chunk(self, axis: Axis) -> int:
        """Return a chunk's size on ``axis``, or 0. Blocks must divide it, or they would pack the next."""
        return self.part.sizes.get(axis, 0)

    def size(self, axis: Axis) -> int:
        return self._chunk(axis) or max(estimate(axis.extent), 1)

    def loop(self, axis: Axis) -> Axis:
        return self.part.loop(axis)

    def pick(self, knob: str, options: tuple[int, ...], default: int) -> int:
        return self.request.choices.pick(f"{self.name}.{knob}", options, default)

    def apply(self) -> None:
        stage = self.stage
        height, width = self._tile()
        length = self._piece_length(width)
        crosswise = self._lies_along(self.left, self.row)
        block_tiles, block_panels = self._block(height, width, length, crosswise)

        row_tile, column_tile, row, lane = stage.tile(
            self.loop(self.row), self.loop(self.column), height, width
        )
        row_block, column_block, row_tile, column_tile = stage.tile(
            row_tile, column_tile, block_tiles, block_panels
        )
        depth, sums = self.loop(self.depth), [*map(self.loop, self.sums)]
        if length < self.size(self.depth) or not is_constant([depth]):
            piece, depth = stage.split(depth, length)
            sums.append(piece)
        blocks = (*map(self.loop, self.batch), row_block, column_block)
        shared = self.part.shared
        order_first(stage, (*shared, *blocks, *sums, column_tile, row_tile, depth, row, lane))
        task = fused(stage, blocks)
        if self._volume([*stage.op.axis, *stage.op.reduce_axis]) >= LEAST_PARALLEL_WORK:
            stage.parallel(task)
        stage.unroll(row)
        stage.vectorize(lane)

        if self.left.tensor is self.right.tensor:
            return
        if self.size(self.row) >= _LEAST_PACKED_ROWS or not self._lies_along(self.right, self.column):
            self._pack(self.right, self.column, column_tile)
        if crosswise or (self.left.dtype in HALVES and block_panels > 1):
            self._pack(self.left, self.row if crosswise else self.depth, (task, *sums)[-1])

    def _volume(self, axes: list[Axis]) -> int:
        return math.prod(map(self.size, axes))

    def _tile(self) -> tuple[int, int]:
        """Return the rows and the columns of a tile, which leaves a few registers for the operands."""
        many = self.request.target.vector_registers >= 32
        across = self.pick("tile_vectors", (1, 2, 4), 4 if many else 2)
        width = fitted(self.native * across, self.size(self.column))
        height = self.pick("tile_rows", (2, 4, 6, 8, 12), 12 if many and width <= 2 * self.native else 6)
        # Of an input, more than a chunk may be packed at no risk.
        fitting = width if self.reads_only_inputs else math.gcd(width, self._chunk(self.column))
        return min(height, self.size(self.row)), fitting

    def _piece_length(self, width: int) -> int:
        """Return the depth of a panel, which must stay in the second-level cache."""
        fitting = self.request.target.l2_bytes // 4 // (width * self._element_bytes)
        longest = self.pick("depth", (128, 256, 512, 1024), max(min(fitting, 1024) // 128, 1) * 128)
        if not is_constant([self.loop(self.depth)]):
            return longest
        return _dividing(self._chunk(self.depth), _even_share(self.size(self.depth), longest, self.native))

    @property
    def _element_bytes(self) -> int:
        return byte_size(working_dtype(self.stage.output().dtype))

    def _block(self, height: int, width: int, length: int, crosswise: bool) -> tuple[int, int]:
        """Return a task's size in tiles, down and across."""
        tiles, panels = -(-self.size(self.row) // height), -(-self.size(self.column) // width)
        batch = self._volume(self.batch)
        # A block of the left operand stays in the cache while several panels pass it.
        cached = self.request.target.l2_bytes // 2 // (height * length * self._element_bytes)
        reuses_left = crosswise or self.left.dtype in HALVES or tiles > 4 * _LEAST_BLOCK_TILES * panels
        if reuses_left:
            down = _even_share(tiles, max(min(cached, 2 * _LEAST_BLOCK_TILES), _LEAST_BLOCK_TILES))
            across = _even_share(panels, -(-batch * panels * -(-tiles // down) // _ENOUGH_TASKS))
        else:
            blocks = max(min(-(-_ENOUGH_TASKS // (batch * panels)), tiles // _LEAST_BLOCK_TILES), 1)
            down, across = -(-tiles // blocks), 1
        return (
            _dividing(self._chunk(self.row) // height, self.pick("block_tiles", (8, 16, 32, 64, 128), down)),
            _dividing(self._chunk(self.column) // width, self.pick("block_panels", (1, 2, 4, 8, 16), across)),
        )

    def _lies_along(self, operand: Read, axis: Axis) -> bool:
        """Whether ``axis`` runs along memory, in what the operand reads once inlining is done."""
        own = operand.free & {self.row, self.column}
        stored = [
            read for read in reads(expanded(self.stage)) if own <= read.free and self.depth in read.free
        ]
        return all(axis in read.indices[-1].free for read in stored)

    def _pack(self, operand: Read, fastest: Axis, at: Axis) -> None:
        """Copy what one iteration of ``at`` needs, so that it lies along ``fastest`` with no gaps."""
        stage, schedule = self.stage, self.request.schedule
        transposes = not self._lies_along(operand, fastest) and self._lies_along(operand, self.depth)
        panel = schedule[schedule.cache_read(operand.tensor, "local", [stage])]
        panel.compute_at(stage, at)
        pairs = zip(panel.op.axis, operand.indices, strict=True)
        order = [
            axis for axis, _ in sorted(pairs, key=lambda p: (fastest in p[1].free, self.depth in p[1].free))
        ]
        panel.reorder_storage(*order)
        if not transposes or len(order) < 2:
            order_first(panel, order)
            panel.vectorize(order[-1])
            return
        # Gathers are slow. Read a small square along its rows, and turn it with shuffles.
        *outer, along, across = order
        side = self.pick("turn", (2, 4, 8, 16), min(self.native, 4))
        along_tile, across_tile, along, lane = panel.tile(along, across, side, self.native)
        order_first(panel, (*outer, across_tile, along_tile, along, lane))
        panel.unroll(along)
        panel.vectorize(lane)
        square = schedule[schedule.cache_read(operand.tensor, "local", [panel])]
        square.compute_at(panel, along_tile)
        mirrored = dict(zip(panel.op.axis, square.op.axis, strict=True))
        square.reorder_storage(*(own := [mirrored[axis] for axis in (*outer, order[-1], order[-2])]))
        order_first(square, own)
        square.unroll(own[-2])
        square.vectorize(own[-1])


def _dividing(count: int, most: int) -> int:
    """Return the largest divisor of ``count`` up to ``most``. Everything divides 0."""
    return next(each for each in range(most, 0, -1) if count % each == 0)


def _even_share(count: int, most: int, multiple: int = 1) -> int:
    """Return the size of the fewest equal parts of ``count``, of about ``most`` at most."""
    parts = -(-count // most)
    return count if parts == 1 else -(-count // (parts * multiple)) * multiple
