"""A plain product of bfloat16 or 8-bit factors, on a CPU's matrix unit.

Both factors are packed in squares that the instructions read as they lie, padded with zeros. A task keeps a
block of the right factor in the second-level cache, and runs panels of the left one past it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.ir.dtypes import HALVES, byte_size
from tedsl.ir.expr import ONE, TRUE, ZERO, Axis, Const, Has, Read, Reduce
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import reads
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules.fusion.chunks import WHOLE, Part
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.fusion.pricing import DEFAULT_BUDGET, Prices
from tedsl.schedules.inlining import expanded
from tedsl.schedules.intrinsics import DOT_PRODUCTS, DotProduct
from tedsl.schedules.precision import stored_dtype
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cpu.nests import schedule_nest
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request
from tedsl.target import LINE_BYTES, Target

_SIDE = 32
"""The rows, or the columns, of a packed square. Its depth is a cache line."""
_LEAST_SIDE = 16
_LEAST_THREADED = 2**18
"""Cycles."""
_LEAST_TASKS = 32
_LEAST_SUMMED_ROWS = 512
"""With fewer in a chunk, AMX waits for the sums that every chunk adds to."""
_BLOCKS = (32, 64, 128, 256, 512, 1024)
_DEPTHS = (8, 16, 32, 64, 128)
"""Squares of the sum that are added up in registers."""


class Product(NamedTuple):
    """``left`` has the rows, and ``right`` the columns. Any other axis of the stage repeats the product."""

    unit: DotProduct
    left: Read
    right: Read
    row: Axis
    column: Axis
    depth: Axis

    @property
    def square_depth(self) -> int:
        return LINE_BYTES // byte_size(self.left.dtype)


def _speed(unit: DotProduct, target: Target) -> int:
    """Return how many times quicker a large product is than with the ordinary vector instructions."""
    if unit.accumulator == "int32":
        return 32 if unit.has_tiles else 8
    # Intel's vector instruction for bfloat16 is no quicker than the two multiply-adds that it stands for.
    return 8 if unit.has_tiles else 2 if target.cpu.startswith("znver") else 1


def _units(request: Request, accumulator: str) -> list[DotProduct]:
    return [each for each in DOT_PRODUCTS if each.accumulator == accumulator and each.runs_on(request.target)]


def _chosen(request: Request, accumulator: str) -> DotProduct | None:
    """Return the unit for the products of one kind. A program uses the same for all."""
    units = {each.name: each for each in _units(request, accumulator)}
    if not units:
        return None
    default = next((name for name, unit in units.items() if _speed(unit, request.target) > 1), "none")
    kind = "bfloat16" if accumulator == "float32" else "int8"
    return units.get(request.choices.pick(f"{kind}_unit", [*units, "none"], default))


def _sums_products_of(request: Request, dtypes: Sequence[str]) -> bool:
    stages = request.schedule.stages
    sums = any(
        isinstance(stage.op, ComputeOp) and len(stage.op.reduce_axis) and len(stage.op.reads) > 1
        for stage in stages
    )
    return sums and any(dtype in dtypes for stage in stages for dtype in stage.op.dtypes)


def with_unit_prices(prices: Prices, request: Request) -> Prices:
    """Have the planner cut chunks that hold whole squares, and count on the unit's speed."""
    if _sums_products_of(request, ("int8", "uint8")) and _chosen(request, "int32"):
        prices = prices._replace(step=LINE_BYTES, least=LINE_BYTES)
    if _sums_products_of(request, ("bfloat16",)) and (unit := _chosen(request, "float32")):
        step = math.lcm(_SIDE, prices.least)
        prices = prices._replace(step=step, least=step, half_products=_speed(unit, request.target))
        prices = prices._replace(least_summed_rows=_LEAST_SUMMED_ROWS * unit.has_tiles)
    return prices


def prepare_products(request: Request) -> None:
    """Apply the rewrites that give a unit the factors that it takes."""
    if _sums_products_of(request, ("bfloat16",)) and _chosen(request, "float32"):
        request.rewrite("round_factors")
    unit = _chosen(request, "int32") if _sums_products_of(request, ("int8", "uint8")) else None
    if unit and ("int8", "int8") not in unit.instructions:
        request.rewrite("mixed_signs")


def find_product(node: Node, request: Request, part: Part = WHOLE) -> Product | None:
    """Return the stage as a product, if a unit can take it and would be quicker."""
    stage = node.stage
    if not isinstance(stage.op, ComputeOp) or not node.reduced or stage._scan:
        return None
    reduction = expanded(stage)[0]
    assert isinstance(reduction, Reduce)
    if reduction.reducer.operator != "+" or any(byte_size(read.dtype) > 4 for read in node.all_reads()):
        return None
    if any(
        axis.dom.min is not ZERO or axis.extent is ZERO or axis.extent.has & Has.AXIS for axis in node.axes
    ):
        return None
    if len(stage._relations) > len(part.shared):
        return None
    for unit in (each for each in DOT_PRODUCTS if each.runs_on(request.target)):
        match unit.factors(reduction.values[0]):
            case (Read() as a, Read() as b) if (a.dtype, b.dtype) in unit.instructions:
                product = _oriented(node, unit, a, b, part)
                if (
                    product
                    and _is_plain(product, reduction, node)
                    and _chosen(request, unit.accumulator) is unit
                ):
                    return product if _pays(product, part, request.target) else None
    return None


def _oriented(node: Node, unit: DotProduct, a: Read, b: Read, part: Part) -> Product | None:
    """The columns are the result's contiguous axis."""
    spatial = [axis for axis in node.spatial if axis.extent is not ONE]
    if not spatial:
        return None
    column = spatial[-1]
    left, right = (b, a) if column in a.free else (a, b)
    rows = [axis for axis in spatial if axis in left.free and axis not in right.free]
    depths = [axis for axis in node.reduced if axis in left.free and axis in right.free]
    if not rows or not depths or column in left.free or column not in right.free:
        return None
    return Product(
        unit, left, right, max(rows[::-1], key=part.size), column, max(depths[::-1], key=part.size)
    )


def _is_plain(product: Product, reduction: Reduce, node: Node) -> bool:
    """Whether the sum has no condition, and no factor is gathered, shifted or has more bits than its type."""
    axes, schedule = frozenset(node.axes), node.stage._schedule
    return simplify(reduction.where, Facts().over(node.axes)) is TRUE and all(
        all(
            len(index.free & axes) <= 1 and not index.has & (Has.READ | Has.CHECKED) for index in read.indices
        )
        and stored_dtype(schedule, read.tensor) == read.dtype
        for read in (product.left, product.right)
    )


def _pays(product: Product, part: Part, target: Target) -> bool:
    sides = {product.row: _SIDE, product.column: _SIDE, product.depth: product.square_depth}
    if any(part.size(axis) < _LEAST_SIDE or part.sizes.get(axis, 0) % side for axis, side in sides.items()):
        return False
    padded = math.prod(-(-part.size(axis) // side) * side for axis, side in sides.items())
    return padded < max(_speed(product.unit, target), 2) * part.volume(sides)


class _Blocking(NamedTuple):
    """The squares of a block along each axis, and which factors are packed before the tasks start."""

    rows: int
    columns: int
    depth: int
    shared: tuple[bool, bool]


def _blocking(product: Product, axes: Sequence[Axis], part: Part, request: Request, key: str) -> _Blocking:
    """Only the sum's length decides the order of its additions, and the shape alone decides the tasks."""
    row, column, depth = product.row, product.column, product.depth
    pick, square = request.choices.pick, _SIDE * LINE_BYTES
    sides = {row: _SIDE, column: _SIDE, depth: product.square_depth}
    counts = {axis: max(-(-part.size(axis) // side), 1) for axis, side in sides.items()}

    def evened(axis: Axis, most: int) -> int:
        count = counts[axis]
        if axis in part.sizes:
            return max(size for size in range(1, most + 1) if count % size == 0)
        return -(-count // -(-count // most)) if isinstance(axis.extent, Const) else most

    deep = next((each for each in _DEPTHS[:-1] if each >= counts[depth]), _DEPTHS[-2])
    steps = evened(depth, pick(f"{key}.squares_deep", _DEPTHS, deep))
    fitting = max(request.target.l2_bytes // 2 // (min(steps, counts[depth]) * square), 1)
    others = [axis for axis in axes if axis not in sides and axis.kind == "spatial"]
    rows, columns = min(_BLOCKS[-1] // _SIDE, counts[row]), min(fitting, _BLOCKS[-1] // _SIDE, counts[column])
    budget = (DEFAULT_BUDGET if request.memory_budget is None else request.memory_budget) // 4

    def fits(read: Read) -> bool:
        held = part.volume(axis for axis in axes if axis in read.free and axis.kind == "spatial")
        return held * steps * LINE_BYTES <= budget

    def tasks() -> int:
        return part.volume(others) * -(-counts[row] // rows) * -(-counts[column] // columns)

    while tasks() < _LEAST_TASKS and max(rows, columns) > 2:
        # A factor that does not fit is packed again by each task, so the tasks should divide it.
        weights = rows * (1 if fits(product.right) else 1 / 8), columns * (1 if fits(product.left) else 1 / 8)
        cuts_rows = columns <= 2 or (rows > 2 and weights[0] > weights[1] / 2)
        rows, columns = (-(-rows // 2), columns) if cuts_rows else (rows, -(-columns // 2))
    rows = evened(row, pick(f"{key}.block_rows", _BLOCKS, rows * _SIDE) // _SIDE)
    columns = evened(column, pick(f"{key}.block_columns", _BLOCKS, columns * _SIDE) // _SIDE)

    def is_shared(read: Read, name: str, lacked: Axis, block: int) -> bool:
        users = -(-counts[lacked] // block) * part.volume(axis for axis in others if axis not in read.free)
        return fits(read) and request.choices.flag(f"{key}.pack_{name}_once", users > 1)

    shared = is_shared(product.left, "left", column, columns), is_shared(product.right, "right", row, rows)
    return _Blocking(rows, columns, steps, shared)


def schedule_product(node: Node, product: Product, request: Request, part: Part = WHOLE) -> None:
    stage, unit = node.stage, product.unit
    blocking = _blocking(product, node.axes, part, request, node.key)
    is_one_pass = (
        isinstance(product.depth.extent, Const)
        and part.volume(node.reduced) == part.size(product.depth) <= blocking.depth * product.square_depth
    )
    if node.is_output and stage.output().dtype in HALVES and not is_one_pass:
        # The partial sums need float32 memory of their own.
        sums = request.schedule[request.schedule.cache_write(stage.output(), "global")]
        schedule_nest(Node(stage, node.number, stage.op.axis), request, WHOLE, f"{node.key}.rounding")
        own = Node(sums, node.number, sums.op.axis, sums.op.reduce_axis, original=node.original)
        again = find_product(own, request)
        assert again
        return schedule_product(own, again, request)

    row_square, row = stage.split(part.loop(product.row), _SIDE)
    column_square, column = stage.split(part.loop(product.column), _SIDE)
    depth_square, depth = stage.split(part.loop(product.depth), product.square_depth)
    step, term = stage.split(depth, unit.terms)
    row_block, row_panel = stage.split(row_square, blocking.rows)
    column_block, column_panel = stage.split(column_square, blocking.columns)
    depth_block, depth_panel = stage.split(depth_square, blocking.depth)
    own_axes = {product.row, product.column, product.depth}
    others = [part.loop(axis) for axis in node.axes if axis not in own_axes]
    batch = [loop for loop in others if loop.kind == "spatial"]
    passes = [*(loop for loop in others if loop.kind != "spatial"), depth_block]

    vectors, lane = stage.split(column, unit.columns)
    if unit.has_tiles:
        tiles, tile_row = stage.split(row, unit.rows)
        around, marked = [], [depth_panel, tiles, vectors, tile_row, lane, step, term]
    else:
        # Half the registers hold accumulators.
        strip, strip_row = stage.split(row, unit.registers // 2 // (_SIDE // unit.columns))
        around, marked = [strip], [depth_panel, step, strip_row, vectors, lane, term]
    tasks = [*batch, column_block, row_block]
    panels = [row_panel, column_panel, *around]
    outside, marked = ([], [*passes, *marked]) if is_one_pass else (passes, marked)
    order_first(stage, (*part.shared, *outside, *tasks, *panels, *marked))
    task = fused(stage, tasks)
    cycles = part.volume(node.axes) / 32 / _speed(unit, request.target)
    threaded = cycles >= _LEAST_THREADED or not all(isinstance(axis.extent, Const) for axis in node.axes)
    if threaded:
        stage.parallel(task)

    layouts = (
        (product.left, row_square, [row, depth], row_panel),
        (product.right, column_square, [step, column, term], task),
    )
    for (read, square, inner, at), is_shared in zip(layouts, blocking.shared, strict=True):
        chunks = [loop for axis, loop in zip(part.inner, part.shared, strict=True) if axis in read.free]
        outer = [part.loop(axis) for axis in node.axes if axis not in own_axes and axis in read.free]
        position = next(k for k, each in enumerate(reads(expanded(stage))) if each is read)
        axes = [*chunks, *outer, square, depth_square, *inner]
        packed = request.schedule.pack(stage.output(), axes, "global" if is_shared else "local", position)
        copy = request.schedule[packed]
        if not is_shared:
            copy.compute_at(stage, at)
        elif outside:
            copy.compute_at(stage, outside[-1])
        if is_shared and at is row_panel:
            stage.prefetch(packed, row_panel, 1)
        contiguous = next(index.free for index in reversed(read.indices) if index.has & Has.AXIS)
        _schedule_copy(copy, len(inner), product.depth in contiguous, threaded and is_shared)
    stage.tensorize(marked[0], unit.name)


def _schedule_copy(copy: Stage, count: int, runs_along_depth: bool, threaded: bool) -> None:
    """Pack a square at a time. Its ``count`` axes are the last. The source is read along its rows."""
    schedule, is_left = copy._schedule, count == 2
    source = None
    if not (is_left and runs_along_depth):
        # The square is first copied as it lies, and then rearranged in registers.
        source = schedule[schedule.cache_write(copy.output(), "local")]
    *outer, across, along = copy.op.axis[:-count]
    inner = copy.op.axis[-count:]
    squares = [*outer, across, along]
    if not runs_along_depth:
        # Neighbouring squares share cache lines and pages.
        squares[-2:] = along, across
    order_first(copy, squares)
    last = squares[-1]
    if threaded:
        copy.parallel(fused(copy, squares[:-1]))
    if source is None:
        copy.vectorize(inner[-1])
        return
    lanes = inner[0] if is_left else inner[1]
    rest = [loop for loop in inner if loop is not lanes]
    copy.reorder(*rest, lanes)
    for loop in rest:
        copy.unroll(loop)
    copy.vectorize(lanes)

    source.compute_at(copy, last)
    own = source.op.axis[-count:]
    side, depth = (own[0], own[1:]) if is_left else (own[1], (own[0], own[2]))
    order = (side, *depth) if runs_along_depth else (*depth, side)
    source.reorder_storage(*source.op.axis[:-count], *order)
    source.reorder(*order)
    source.vectorize(fused(source, depth) if runs_along_depth else side)
