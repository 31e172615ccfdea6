"""A sum of products, tiled through shared memory and registers.

A block computes one tile of the result. In each step its threads fetch a slab of both factors
together, and each adds their products into its own small tile of registers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tedsl.ir.expr import Axis, Has, Read
from tedsl.ir.simplify import simplify
from tedsl.schedules.fusion.chunks import Part
from tedsl.schedules.fusion.costs import estimate, is_constant, moving, volume
from tedsl.schedules.fusion.flow import Node, contraction_operands
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cuda.machine import (
    BLOCK_X,
    THREAD_X,
    THREAD_Y,
    bind,
    is_only_read,
    power_of_two,
)
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_SIDE = 16
"""Threads along each side of a block."""
_LEAST_SIDE = 8
_LONGEST_SUM_FOR_FEW = 2**14


class Contraction(NamedTuple):
    """``row`` varies only in the first factor, ``column`` only in the second; ``depth`` is summed."""

    factors: tuple[Read, Read]
    row: Axis
    column: Axis
    depth: Axis


def find_contraction(node: Node) -> Contraction | None:
    """Return the axes to tile, if the result is large enough for a tile to pay."""
    factors = contraction_operands(node.stage)
    if factors is None:
        return None
    row, column = (
        max(reversed([axis for axis in node.spatial if axis in own.free - other.free]), key=_usefulness)
        for own, other in (factors, factors[::-1])
    )
    depth = max(reversed(moving(node.reduced)), key=_usefulness)
    few = volume(node.spatial) < 16 * _SIDE**2 and volume(node.reduced) > _LONGEST_SUM_FOR_FEW
    if few or min(estimate(row.extent), estimate(column.extent)) < _LEAST_SIDE:
        return None
    return Contraction(factors, row, column, depth)


def _usefulness(axis: Axis) -> int:
    return min(estimate(axis.extent), 2 * _SIDE)


def schedule_contraction(node: Node, found: Contraction, request: Request, part: Part) -> None:
    """Schedule all of a contraction, or the ``part`` of it that one chunk covers."""
    schedule, stage, pick = request.schedule, node.stage, request.choices.pick
    name = node.key
    blocks = part.volume(node.spatial) / (8 * _SIDE) ** 2
    most = 8 if blocks >= request.target.sm_count and is_constant(node.spatial) and _is_narrow(node) else 4
    height, width = (
        pick(f"{name}.{knob}", (1, 2, 4, 8), power_of_two(estimate(axis.extent) / _SIDE, 1, most))
        for knob, axis in (("rows", found.row), ("columns", found.column))
    )
    slab = pick(f"{name}.depth", (8, 16, 32), power_of_two(estimate(found.depth.extent), 1, 16))
    height, width = (
        math.gcd(count, part.multiple([axis]) // _SIDE)
        for count, axis in ((height, found.row), (width, found.column))
    )
    tiled = (found.row, found.column, found.depth)
    cached = [read for read in found.factors if is_only_read(node, read) and is_one_box(read, tiled)]
    slabs = [(schedule[schedule.cache_read(read.tensor, "shared", [stage])], read) for read in cached]
    # A sum across chunks has no stage for its registers: each launch adds its tile to the result.
    shared = part.shared
    total = stage if shared else schedule[schedule.cache_write(stage.output(), "local")]

    others = [part.loop(axis) for axis in node.spatial if axis is not found.row and axis is not found.column]
    row_block, column_block, rows, columns = stage.tile(
        part.loop(found.row), part.loop(found.column), _SIDE * height, _SIDE * width
    )
    thread_row, thread_column, rows, columns = stage.tile(rows, columns, height, width)
    order_first(stage, (*shared, *others, row_block, column_block, thread_row, thread_column, rows, columns))
    bind(stage, fused(stage, (*others, row_block, column_block)), BLOCK_X)
    bind(stage, thread_row, THREAD_Y)
    bind(stage, thread_column, THREAD_X)
    stage.unroll(rows)

    sums = {axis: part.loop(axis) for axis in node.reduced}
    step, term = total.split(sums.pop(found.depth), slab)
    if shared:
        stage.reorder(*sums.values(), step, term, rows, columns)
        stage.unroll(columns)
    else:
        stage.vectorize(columns)
        total.compute_at(stage, thread_column)
        order_first(total, (*sums.values(), step, term))
        for own, axis in zip(total.op.axis, node.spatial, strict=True):
            if axis is found.row or axis is found.column:
                total.unroll(own)
    for copy, read in slabs:
        copy.compute_at(total, step)
        _fetch_together(copy, read, found.depth)


def _is_narrow(node: Node) -> bool:
    return not node.stage.output().dtype.endswith("64")


def is_one_box(read: Read, tiled: tuple[Axis, ...]) -> bool:
    """Whether one small box of the factor serves a step."""
    spans = [index for index in read.indices if not index.free.isdisjoint(tiled)]
    moved = [axis for index in spans for axis in index.free.intersection(tiled)]
    boxed = len(set(moved)) == len(moved) == len(spans) and all(
        simplify(index - axis).free.isdisjoint(tiled) for index, axis in zip(spans, moved, strict=True)
    )
    return boxed and not any(index.has & (Has.READ | Has.CHECKED) for index in read.indices)


def _fetch_together(copy: Stage, read: Read, depth: Axis) -> None:
    """Read along memory, and store with the summed axis outermost, as the products will walk it."""
    axes = copy.op.axis
    summed = [axis for axis, index in zip(axes, read.indices, strict=True) if depth in index.free]
    if summed and summed[0] is axes[-1]:
        copy.reorder_storage(axes[-1], *axes[:-1])
    rest, column = copy.split(fused(copy, axes), _SIDE)
    step, row = copy.split(rest, _SIDE)
    bind(copy, row, THREAD_Y)
    bind(copy, column, THREAD_X)
    copy.unroll(step)
