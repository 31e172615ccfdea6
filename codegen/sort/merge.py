"""Sort on a GPU: a bitonic network sorts tiles in shared memory, and each later launch merges pairs of runs.

A block takes several short rows at once. If only the first ``count`` are wanted, no run keeps more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tedsl.codegen.sort.rows import Array, Code, Rows, branch, let, lets, loop, shifted
from tedsl.ir import fold
from tedsl.ir.dtypes import integer_range
from tedsl.ir.expr import ONE, ZERO, Expr, Var
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Barrier, Body, For, If, LoopKind

_TILE_BITS = 10
_TILE = 2**_TILE_BITS
_THREADS = 256
_OUTPUTS = 8
"""For each thread of a merge. It searches for where they start, and then takes them in turn."""
_MOST_MERGES = 31 - _TILE_BITS


def merge_sort(rows: Rows) -> Body:
    def by_tiles() -> Code:
        return _sort_tiles(rows, lambda row, rank, _, position: rows.write(row, rank, position))

    def by_merges() -> Code:
        room = simplify(fold.select(rows.length > _TILE, rows.length, 0))
        codes = Array("codes", rows.code_type, 2, rows.capacity, room, scope="global")
        positions = Array("positions", "uint32", 2, rows.capacity, room, scope="global")
        merges = _count(rows.length > _TILE << level for level in range(_MOST_MERGES))

        def keep(row: Expr, rank: Expr, code: Expr, position: Expr) -> Code:
            return codes.put(0, row, rank, code), positions.put(0, row, rank, position)

        yield from (codes.allocation, positions.allocation, *_sort_tiles(rows, keep))
        yield loop("level", merges, lambda level: _merge(rows, codes, positions, level))
        yield from _for_each(
            rows, rows.count, lambda row, i: rows.write(row, i, positions[merges % 2, row, i])
        )

    return branch(rows.count > 0, lambda: branch(rows.length <= _TILE, by_tiles, by_merges))


def _count(conditions: Iterable[Expr]) -> Expr:
    return simplify(sum((fold.select(each, ONE, ZERO) for each in conditions), ZERO))


def _launch(rows: Rows, blocks: Expr, body: Callable[[Expr], Code]) -> Code:
    grid = loop("block", simplify(blocks), body, LoopKind.THREAD, "blockIdx.x")
    yield For(Var("kernel"), ZERO, ONE, (grid,), LoopKind.KERNEL, None, rows.origin)


def _threads(body: Callable[[Expr], Code]) -> For:
    return loop("thread", _THREADS, body, LoopKind.THREAD, "threadIdx.x")


def _for_each(rows: Rows, per_row: Expr, body: Callable[[Expr, Expr], Code]) -> Code:
    """Launch ``per_row`` threads for each row."""
    total = rows.number * per_row

    def one(number: Expr) -> Code:
        yield If(number < total, tuple(body(number // per_row, number % per_row)))

    return _launch(
        rows,
        fold.ceil_divide(rows.capacity * per_row, _THREADS),
        lambda block: [_threads(lambda t: one(block * _THREADS + t))],
    )


def _sort_tiles(rows: Rows, keep: Callable[[Expr, Expr, Expr, Expr], Code]) -> Code:
    """Sort each run of a power of two, and hand on ``keep(row, rank, code, position)``."""
    length = rows.length
    levels = _count(length > 2**level for level in range(_TILE_BITS))
    run = simplify(sum((fold.select(length > 2**level, 2**level, ZERO) for level in range(_TILE_BITS)), ONE))
    padded = simplify(fold.ceil_divide(length, run) * run)
    codes = Array("tile_codes", rows.code_type, _TILE, scope="shared")
    positions = Array("tile_positions", "uint32", _TILE, scope="shared")

    def each(count: int, body: Callable[[Expr], Code]) -> For:
        return _threads(
            lambda t: [loop("turn", count // _THREADS, lambda k: body(k * _THREADS + t), LoopKind.UNROLLED)]
        )

    def exchange(pair: Expr, level: Expr, step: Expr) -> Code:
        """The first step of a level mirrors, and the rest halve, so every comparison is ascending."""
        gap = shifted(ONE, "<<", level - step)
        low_named, low = let("low", pair + (pair & -gap))
        high_named, high = let("high", low ^ fold.select(step == 0, 2 * gap - 1, gap))
        loads, (a, b, i, j) = lets(a=codes[low], b=codes[high], i=positions[low], j=positions[high])
        swap = codes.put(low, b), codes.put(high, a), positions.put(low, j), positions.put(high, i)
        return low_named, high_named, *loads, If((b < a) | ((a == b) & (j < i)), swap)

    def tile(block: Expr) -> Code:
        def element(slot: Expr) -> tuple[Expr, Expr, Expr]:
            row, position = (block * _TILE + slot) // padded, (block * _TILE + slot) % padded
            return row, position, (row < rows.number) & (position < length)

        def fill(slot: Expr) -> Code:
            row, position, inside = element(slot)
            last = fold.const(integer_range(rows.code_type)[1], rows.code_type)
            yield codes.put(slot, fold.select(inside, rows.code(row, position, inside), last))
            yield positions.put(slot, position)

        def drain(slot: Expr) -> Code:
            row, rank, inside = element(slot)
            yield If(
                inside & (rank % _TILE < rows.count), tuple(keep(row, rank, codes[slot], positions[slot]))
            )

        def steps(level: Expr) -> Code:
            yield loop(
                "step",
                level + 1,
                lambda step: (each(_TILE // 2, lambda p: exchange(p, level, step)), Barrier()),
            )

        yield from (codes.allocation, positions.allocation, each(_TILE, fill), Barrier())
        yield from (loop("level", levels, steps), each(_TILE, drain))

    return _launch(rows, fold.ceil_divide(rows.capacity * padded, _TILE), tile)


def _merge(rows: Rows, codes: Array, positions: Array, level: Expr) -> Code:
    source, bits = level % 2, level + _TILE_BITS
    low, high = Array("low", "int64"), Array("high", "int64")

    def thread(row: Expr, number: Expr) -> Code:
        run = shifted(ONE, "<<", bits)
        named, (left, done) = lets(left=number * _OUTPUTS & -2 * run, done=number * _OUTPUTS & 2 * run - 1)
        right, most = left + run, fold.minimum(run, rows.count)
        sizes, (in_left, in_right) = lets(
            in_left=fold.minimum(rows.length - left, most),
            in_right=fold.maximum(fold.minimum(rows.length - right, most), 0),
        )
        total = fold.minimum(in_left + in_right, rows.count)

        def bisect(_: Expr) -> Code:
            """Narrow down how many of the first ``done`` outputs come from the left run, which wins ties."""
            middle_named, middle = let("middle", low[()] + high[()] >> 1)
            is_taken = codes[source, row, left + middle] <= codes[source, row, right + done - 1 - middle]
            yield If(
                low[()] < high[()], (middle_named, If(is_taken, (low.put(middle + 1),), (high.put(middle),)))
            )

        def take(turn: Expr) -> Code:
            i_named, i = let("taken", low[()])
            j = done + turn - i
            a, b = (
                codes.where(i < in_left, source, row, left + i),
                codes.where(j < in_right, source, row, right + j),
            )
            test_named, from_left = let("from_left", (j >= in_right) | ((i < in_left) & (a <= b)))
            origin, place = fold.select(from_left, left + i, right + j), left + done + turn
            moves = [
                each.put(1 - source, row, place, each[source, row, origin]) for each in (codes, positions)
            ]
            yield If(done + turn < total, (i_named, test_named, *moves, low.put(i + fold.index(from_left))))

        work = (
            *low.starting_at(fold.maximum(done - in_right, 0)),
            *high.starting_at(fold.minimum(done, in_left)),
            loop("step", bits + 1, bisect),
            loop("turn", _OUTPUTS, take),
        )
        return *named, *sizes, If(done < total, work)

    return _for_each(rows, simplify(fold.ceil_divide(rows.length, _OUTPUTS)), thread)
