"""A reduction whose operands are reused, tiled through shared memory and registers.

A block computes one tile of the result. In each step its threads compute a slab of each operand
together, and each combines those into its own small tile of registers. An operand is any part of the
formula that lacks the rows or the columns, so a product, a convolution and a distance are one case.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from tedsl.analysis.access import nonunit
from tedsl.ir.expr import Axis, Expr, Has, Var
from tedsl.ir.walk import post_order, reads
from tedsl.lang import tag
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules.fusion.chunks import Part
from tedsl.schedules.fusion.costs import estimate, is_constant, volume
from tedsl.schedules.fusion.flow import Node, contraction_operands
from tedsl.schedules.inlining import expanded
from tedsl.schedules.packing import operands_over
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cuda.machine import (
    BLOCK_X,
    THREAD_X,
    THREAD_Y,
    bind,
    power_of_two,
)
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_SIDE = 16
"""Threads along each side of a block."""
_LEAST_SIDE = 8
_LONGEST_SUM_FOR_FEW = 2**14
_LEAST_DEPTH = 8
"""Of a reduction that is no plain product. A shorter one is better fused with its readers."""
_MOST_SLABS = 4


class Tiles(NamedTuple):
    row: Axis
    column: Axis
    depth: Axis
    operands: list[tuple[frozenset[Var], list[Expr]]]
    """Those that get a slab, with the axes that they depend on."""


def find_tiles(node: Node) -> Tiles | None:
    """Return the axes to tile, if each of two operands lacks one, and the result is large enough."""
    op, axes = node.stage.op, frozenset(nonunit(node.axes))
    summed, spatial = axes.intersection(node.reduced), axes.intersection(node.spatial)
    if not isinstance(op, ComputeOp) or len(spatial) < 2 or not summed or len(op.body) > 2:
        return None
    if op.tag == tag.FALLBACK or any(read.free >= axes for read in node.all_reads()):
        return None
    if volume(node.reduced) < _LEAST_DEPTH and contraction_operands(node.stage) is None:
        return None
    formula = expanded(node.stage)
    kinds = {each.free & axes: None for each in post_order(formula[0].operands) if each.has & Has.READ}
    reused = [kind for kind in kinds if kind & summed and kind & spatial and not kind >= spatial]
    reused.sort(key=lambda kind: -volume(axis for axis in node.axes if axis in kind))
    last = nonunit(node.spatial)[-1]
    for pair in itertools.combinations(reused[:_MOST_SLABS], 2):
        if found := tiled_axes(node, *sorted(pair, key=lambda kind: last in kind)):
            row, column, depth = found
            slabs = (kind for kind in reused if depth in kind and (row in kind) != (column in kind))
            # An operand that lies within another is computed with it.
            largest = [kind for kind in slabs if not any(kind < other for other in pair)]
            operands = [(kind, values) for kind in largest if (values := operands_over(formula, axes, kind))]
            if sum(len(values) for _, values in operands) <= _MOST_SLABS:
                return Tiles(row, column, depth, operands)
    return None


def tiled_axes(node: Node, first: Collection[Var], second: Collection[Var]) -> tuple[Axis, Axis, Axis] | None:
    """Return an axis that only the ``first`` operand has, one that only the ``second`` has, and the depth."""
    sides = [
        [axis for axis in reversed(nonunit(node.spatial)) if axis in own and axis not in other]
        for own, other in ((first, second), (second, first))
    ]
    if not all(sides):
        return None
    row, column = (max(side, key=_usefulness) for side in sides)
    depth = max(reversed(nonunit(node.reduced)), key=_usefulness)
    few = volume(node.spatial) < 16 * _SIDE**2 and volume(node.reduced) > _LONGEST_SUM_FOR_FEW
    if few or min(estimate(row.extent), estimate(column.extent)) < _LEAST_SIDE:
        return None
    return row, column, depth


def _usefulness(axis: Axis) -> int:
    return min(estimate(axis.extent), 2 * _SIDE)


def schedule_tiles(node: Node, found: Tiles, request: Request, part: Part) -> None:
    """Schedule all of a reduction, or the ``part`` of it that one chunk covers."""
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
    slabs = [_slab(node, *operand, found) for operand in found.operands]
    # A sum across chunks has no stage for its registers: each launch adds its tile to the result.
    shared = part.shared
    total = stage if shared else schedule[schedule.cache_write([*stage.origin_op.outputs], "local")[0]]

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
    for copy in slabs:
        copy.compute_at(total, step)
        _fetch_together(copy)


def _is_narrow(node: Node) -> bool:
    return not node.stage.output().dtype.endswith("64")


def _slab(node: Node, kind: Collection[Var], values: list[Expr], found: Tiles) -> Stage:
    """Read along memory, and store with the summed axis outermost, as the steps will walk it."""
    schedule, own = node.stage._schedule, found.row if found.row in kind else found.column
    indices = max(reads(values), key=lambda read: len(read.free)).indices
    places = {axis: position for position, index in enumerate(indices) for axis in index.free}
    tiled = sorted((found.depth, own), key=lambda axis: places.get(axis, -1))
    others = [axis for axis in node.axes if axis in kind and axis is not own and axis is not found.depth]
    packed = schedule.pack(node.stage.output(), [*others, *tiled], "shared")
    copy = schedule[packed[0] if isinstance(packed, tuple) else packed]
    if tiled[-1] is found.depth:
        copy.reorder_storage(copy.op.axis[-1], *copy.op.axis[:-1])
    return copy


def _fetch_together(copy: Stage) -> None:
    rest, column = copy.split(fused(copy, copy.op.axis), _SIDE)
    step, row = copy.split(rest, _SIDE)
    bind(copy, row, THREAD_Y)
    bind(copy, column, THREAD_X)
    copy.unroll(step)
