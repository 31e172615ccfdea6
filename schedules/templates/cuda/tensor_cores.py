"""A sum of products of two half-precision factors, or with ``-tf32`` of two float32 ones, on tensor cores.

A block computes one tile of the result, and each of its warps a part of that tile, in registers. The
block's threads copy a slab of both factors to shared memory, some steps ahead of the one that they multiply.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size, working_dtype
from tedsl.ir.expr import Axis, Binary, Const, Expr, Has, Read
from tedsl.ir.facts import Facts, slack
from tedsl.ir.polynomial import linear_in, to_expr
from tedsl.ir.simplify import simplify
from tedsl.schedules.fusion.chunks import Chunks, Part
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.inlining import expanded
from tedsl.schedules.intrinsics import MATRIX_INSTRUCTIONS, MMA, MatrixInstruction
from tedsl.schedules.precision import stored_dtype
from tedsl.schedules.restructure import reads_of
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cuda.aligned_copies import align_factors
from tedsl.schedules.templates.cuda.contraction import Contraction, find_contraction, is_one_box
from tedsl.schedules.templates.cuda.epilogues import Epilogue, find_epilogue
from tedsl.schedules.templates.cuda.machine import (
    BLOCK_X,
    THREAD_X,
    THREAD_Y,
    WARP,
    bind,
    split_into,
)
from tedsl.schedules.templates.cuda.warp_tiles import VECTOR, Tiling, choose_tiling
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_WARPS = "threadIdx.z"
_MOST_COPIES = 64
"""That a thread makes of one slab in unrolled code."""
_ROWS, _COLUMNS, _ = MMA.shape
_IN_GROUP, _GROUPS = MMA.lanes[THREAD_X], MMA.lanes[THREAD_Y]


class Product(NamedTuple):
    """A contraction for tensor cores. Its factors are the reads that get a copy in shared memory."""

    found: Contraction
    epilogue: Epilogue | None
    dtype: str
    instruction: MatrixInstruction


def find_products(nodes: Sequence[Node], chunks: Chunks, request: Request) -> dict[Node, Product]:
    """Return the sums of nothing but two factors that are stored in a type which an instruction takes."""
    products: dict[Node, Product] = {}
    taken: set[Node] = set()
    usable = [each for each in MATRIX_INSTRUCTIONS if each.runs_on(request.target)]
    instructions = {dtype: each for each in usable for dtype in each.functions}
    for node in nodes if instructions else ():
        found = None if node.stage._scan or request.is_custom(node.stage) else find_contraction(node)
        factors = found and _factors(node, found, instructions)
        if found and factors and request.choices.flag("tensor_cores", True):
            epilogue = find_epilogue(node, chunks, request)
            if epilogue and epilogue.node in taken:
                epilogue = None
            taken.update([epilogue.node] if epilogue else [])
            dtype = stored_dtype(request.schedule, factors[0].tensor)
            products[node] = Product(found._replace(factors=factors), epilogue, dtype, instructions[dtype])
    return products


def products_in_registers(nodes: Sequence[Node], request: Request) -> list[Node]:
    """Return, before there are chunks, the products that an epilogue will take from their registers."""
    return [node for node, product in find_products(nodes, Chunks(), request).items() if product.epilogue]


def _factors(node: Node, found: Contraction, dtypes: Collection[str]) -> tuple[Read, Read] | None:
    """Look through inlined views to the stored tensors. Failing that, each copy evaluates its view."""
    stage, tiled = node.stage, (found.row, found.column, found.depth)
    for reduction in expanded(stage)[0], stage.op.reduction:
        where, value = reduction.operands
        where = simplify(where, Facts().over(node.axes))
        match fold.uncast(value):
            case Binary("*", left, right) if working_dtype(value.dtype) == "float32":
                a, b = fold.uncast(left), fold.uncast(right)
            case _:
                continue
        if not isinstance(a, Read) or not isinstance(b, Read):
            continue
        a, b = (a, b) if found.row in a.free else (b, a)
        dtype, other = (stored_dtype(stage._schedule, read.tensor) for read in (a, b))
        if (
            dtype == other
            and dtype in dtypes
            and all(_ends_the_sum(each, found) for each in fold.conjuncts(where))
            and all(
                read.free.intersection(tiled) == {own, found.depth}
                and is_one_box(read, tiled)
                and read in set(reads_of(stage, read.tensor))
                for read, own in ((a, found.row), (b, found.column))
            )
        ):
            return a, b
    return None


def _ends_the_sum(condition: Expr, found: Contraction) -> bool:
    """Whether a condition on the terms only cuts the summed axis short, alike for a whole tile."""
    if condition.has & (Has.READ | Has.CHECKED) or not condition.free.isdisjoint((found.row, found.column)):
        return False
    if found.depth not in condition.free:
        return True
    margin = slack(condition)
    line = None if margin is None else linear_in(to_expr(margin), found.depth)
    return line is not None and line[0] is fold.index(-1)


def schedule_products(products: Mapping[Node, Product], chunks: Chunks, request: Request) -> None:
    """Schedule all of each product, or the part of it that one chunk covers, and its epilogue."""
    aligned = align_factors({node: each.found for node, each in products.items()}, chunks, request)
    for node, found in aligned.items():
        _schedule(node, products[node]._replace(found=found), chunks, request)


def _schedule(node: Node, product: Product, chunks: Chunks, request: Request) -> None:
    found, epilogue, dtype, instruction = product
    size, depth = byte_size(dtype), instruction.shape[2]
    schedule, stage = request.schedule, node.stage
    part = chunks.part(stage)
    tiling = choose_tiling(node, found, request, part, size)
    copies = []
    for read in found.factors:
        which = next(k for k, each in enumerate(reads_of(stage, read.tensor)) if each is read)
        only = {"read": which} if len(reads_of(stage, read.tensor)) > 1 else {}
        copies.append(schedule[schedule.cache_read(read.tensor, "shared", [stage], **only)])

    if epilogue:
        reader, axes = epilogue.node.stage, epilogue.axes
        row, column, warp = _share_out(
            reader, axes[found.row], axes[found.column], tiling, chunks.part(reader)
        )
        _lay_out_fragments(reader, row, column)
        stage.set_scope("local")
        stage.compute_at(reader, warp)
        row, column = found.row, found.column
        order_first(stage, [axis for axis in node.spatial if axis is not row and axis is not column])
    else:
        row, column, _ = _share_out(stage, found.row, found.column, tiling, part)
    repeats = _lay_out_fragments(stage, row, column)

    sums = {axis: part.loop(axis) for axis in node.reduced}
    step, slice_, term = split_into(stage, sums.pop(found.depth), (tiling.depth // depth, depth))
    stage.reorder(*sums.values(), step, slice_, *repeats, term)
    step = fused(stage, (*sums.values(), step))
    stage.unroll(slice_)
    stage.tensorize(repeats[0], instruction.name)
    for copy, read in zip(copies, found.factors, strict=True):
        copy.compute_at(stage, step)
        _fetch_together(copy, read, found, tiling, size)


def _share_out(stage: Stage, row: Axis, column: Axis, tiling: Tiling, part: Part) -> tuple[Axis, Axis, Axis]:
    """Bind the blocks and the warps. Return the loops over a warp's rows, its columns, and the warps."""
    loops = {axis: part.loop(axis) for axis in stage.op.axis}
    row, column, others = loops.pop(row), loops.pop(column), loops.values()
    row_block, row = stage.split(row, tiling.rows)
    column_block, column = stage.split(column, tiling.columns)
    blocks = [row_block, column_block]
    if tiling.group[0] > 1:
        outer, inner = stage.split(row_block, tiling.group[0])
        blocks = [outer, column_block, inner]
    elif tiling.group[1] > 1:
        outer, inner = stage.split(column_block, tiling.group[1])
        blocks = [outer, row_block, inner]
    row_warp, row = stage.split(row, tiling.warp_rows)
    column_warp, column = stage.split(column, tiling.warp_columns)
    order_first(stage, (*part.shared, *others, *blocks, row_warp, column_warp, row, column))
    bind(stage, fused(stage, (*others, *blocks)), BLOCK_X)
    warp = stage.fuse(row_warp, column_warp)
    bind(stage, warp, _WARPS)
    return row, column, warp


def _lay_out_fragments(stage: Stage, row: Axis, column: Axis) -> tuple[Axis, ...]:
    """Deal a warp's results to its lanes as the instruction does, and return the loops left to each lane."""
    row_tile, half, group = split_into(stage, row, (_ROWS // _GROUPS, _GROUPS))
    column_tile, in_group, pair = split_into(stage, column, (_IN_GROUP, _COLUMNS // _IN_GROUP))
    own = (group, in_group, row_tile, half, column_tile, pair)
    stage.reorder(*own)
    bind(stage, group, THREAD_Y)
    bind(stage, in_group, THREAD_X)
    for loop in row_tile, half, column_tile:
        stage.unroll(loop)
    stage.vectorize(pair)
    return own[2:]


def _fetch_together(copy: Stage, read: Read, found: Contraction, tiling: Tiling, size: int) -> None:
    """Copy a slab as it lies in memory, in the widest vectors that its rows' alignment may allow."""
    axes, tiled = copy.op.axis, (found.row, found.column, found.depth)
    (outer, _), (inner, last) = (
        (axis, index)
        for axis, index in zip(axes, read.indices, strict=True)
        if not index.free.isdisjoint(tiled)
    )
    aligned = not isinstance(inner.extent, Const) or copy._schedule[read.tensor]._alignments
    vector = 2 * VECTOR // size
    lanes = vector if aligned else math.gcd(inner.extent.value, vector)
    run, lane = copy.split(inner, lanes)
    order_first(copy, [axis for axis in axes if axis is not outer and axis is not inner])
    step, warp, group, in_group = split_into(copy, copy.fuse(outer, run), (tiling.warps, _GROUPS, _IN_GROUP))
    for loop, tag in (warp, _WARPS), (group, THREAD_Y), (in_group, THREAD_X):
        bind(copy, loop, tag)
    side = tiling.rows if found.row in read.free else tiling.columns
    if side * tiling.depth <= _MOST_COPIES * lanes * tiling.warps * WARP:
        copy.unroll(step)
    copy.vectorize(lane)
    if size > 2 and found.depth not in last.free:
        # A warp reads eight elements from each of four rows, without `ldmatrix` and so without a swizzle.
        copy.storage_align(outer, 2 * _GROUPS, _GROUPS)
    elif tiling.padded:
        copy.storage_align(outer, 2 * vector, vector)
    if tiling.stages > 1:
        copy.double_buffer(tiling.stages)
