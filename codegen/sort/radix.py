"""Sort on a CPU: a least-significant-digit radix sort, after a selection if only the first few are wanted.

An item is one word, with 32 bits of a code above the element's position. Codes are counted from the least,
and those that still need 64 bits take two rounds. Threads take whole rows, or chunks of a long one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tedsl.codegen.sort.counting import NARROW_DIGIT, WIDE_DIGIT, CountingPass, in_chunks
from tedsl.codegen.sort.rows import Array, Code, Rows, branch, let, lets, loop, shifted
from tedsl.codegen.sort.selection import Selection
from tedsl.ir import fold
from tedsl.ir.dtypes import BITS
from tedsl.ir.expr import ONE, Expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Body, If, LoopKind
from tedsl.target import Target

_LONG_ROW = 2**17
_CHUNK, _MOST_CHUNKS = 2**16, 64
_LEAST_PARALLEL_WORK = 2**13
_RANKED_UP_TO = 24
"""Items, times the root of a vector's bytes. To compare all pairs of so few beats counting digits."""
_SELECTED_FROM = 33
_WIDE_DIGITS_FROM = 2**12


def radix_sort(rows: Rows, target: Target) -> Body:
    length, is_long = rows.length, rows.length >= _LONG_ROW

    def each_row(kind: LoopKind, room: Expr, chunks: Expr) -> Code:
        yield loop("row", rows.number, lambda row: _Row(rows, row, room, chunks, target).code(), kind)

    def long_rows() -> Code:
        chunks = fold.minimum(fold.ceil_divide(length, _CHUNK), _MOST_CHUNKS)
        return each_row(LoopKind.SERIAL, length, simplify(chunks))

    def short_rows() -> Code:
        is_small = (
            rows.capacity is ONE or simplify(rows.capacity * length < _LEAST_PARALLEL_WORK) is fold.TRUE
        )
        room = simplify(fold.minimum(length, _LONG_ROW))
        return each_row(LoopKind.SERIAL if is_small else LoopKind.PARALLEL, room, ONE)

    return branch(rows.count > 0, lambda: branch(is_long, long_rows, short_rows))


class _Row:
    def __init__(self, rows: Rows, row: Expr, room: Expr, chunks: Expr, target: Target) -> None:
        self.rows, self.row, self.room, self.chunks, self.target = rows, row, room, chunks, target
        self.items = Array("items", "uint64", 2, room)
        self.side = Array("side", "int64")
        """The half of ``items`` that holds them now."""
        self.few = _RANKED_UP_TO * math.isqrt(target.vector_bytes)
        pays = (2 * rows.count <= rows.length) & (rows.length >= _SELECTED_FROM)
        self.selects = simplify(pays) is not fold.FALSE and rows.count is not rows.length
        self.size = rows.length

    def code(self) -> Code:
        rows, items = self.rows, self.items
        yield items.allocation
        yield from self.side.starting_at(0)
        selection = Selection(rows, self.row, self.target)
        if self.selects:
            kept = Array("kept", "int64")
            yield from (kept.allocation, *selection.of_first(self.room, items, kept))
            definition, self.size = let("size", kept[()])
            yield definition
        elif rows.code_type == "uint32" and simplify(rows.length <= self.few) is fold.TRUE:
            yield from selection.unbounded()
        else:
            yield from selection.of_all()
        bounds, (least, span) = lets(least=selection.least[()], span=selection.high[()] - selection.least[()])
        yield from bounds

        def one_round(word: Expr) -> Code:
            named, left = let("left", shifted(fold.cast(span, "uint64"), ">>", 32 * word))
            by_digits = functools.partial(self._by_digits, left)
            work = (*self._fill(word, least), *branch(self.size <= self.few, self._by_ranks, by_digits))
            return named, If((word == 0) | (left > 0), work)

        yield loop("word", BITS[rows.code_type] // 32, one_round)
        definition, side = let("sorted", self.side[()])
        yield definition
        yield from self._in_vectors(rows.count, lambda i: rows.write(self.row, i, _position(items[side, i])))

    def _in_vectors(self, size: Expr, body: Callable[[Expr], Code]) -> Code:
        def part(_: Expr, begin: Expr, end: Expr) -> Code:
            yield loop("i", end - begin, lambda i: body(begin + i), LoopKind.VECTOR)

        return in_chunks(size, self.chunks, part)

    def _fill(self, word: Expr, least: Expr) -> Code:
        """Put one word of each element's code above its position."""
        definition, side = let("filled", self.side[()])

        def fill(position: Callable[[Expr], Expr]) -> Code:
            def item(i: Expr) -> Code:
                code = shifted(
                    fold.cast(self.rows.code(self.row, position(i)) - least, "uint64"), ">>", 32 * word
                )
                yield self.items.put(side, i, code << 32 | fold.cast(position(i), "uint64"))

            return self._in_vectors(self.size, item)

        is_fresh = (word == 0) & (not self.selects)
        return definition, *branch(
            is_fresh, lambda: fill(lambda i: i), lambda: fill(lambda i: _position(self.items[side, i]))
        )

    def _by_ranks(self) -> Code:
        items, size, lanes = self.items, self.size, self.target.vector_bytes // 4
        ranks = Array("ranks", "int32", lanes)
        definition, side = let("source", self.side[()])

        def block(number: Expr) -> Code:
            first = number * lanes

            def compare(other: Expr, lane: Expr) -> Code:
                i = first + lane
                own, theirs = (
                    fold.cast(each >> 32, "uint32")
                    for each in (items.where(i < size, side, i), items[side, other])
                )
                precedes = (theirs < own) | ((theirs == own) & (other < i))
                yield ranks.put(lane, ranks[lane] + fold.cast(precedes, "int32"))

            yield ranks.allocation
            yield loop("lane", lanes, lambda lane: [ranks.put(lane, 0)], LoopKind.VECTOR)
            yield loop(
                "other", size, lambda k: [loop("lane", lanes, lambda j: compare(k, j), LoopKind.VECTOR)]
            )
            yield loop(
                "i",
                fold.minimum(size - first, lanes),
                lambda i: [items.put(1 - side, ranks[i], items[side, first + i])],
            )

        return definition, loop("block", fold.ceil_divide(size, lanes), block), self.side.put(1 - side)

    def _by_digits(self, span: Expr) -> Code:
        width = simplify(fold.select(self.size >= _WIDE_DIGITS_FROM, WIDE_DIGIT, NARROW_DIGIT))

        def digit(k: Expr) -> Code:
            counting = CountingPass(self.items, self.side, self.size, self.chunks, 32 + k * width, width)
            yield If(shifted(span, ">>", k * width) > 0, tuple(counting.code()))

        yield loop("digit", fold.ceil_divide(fold.index(32), width), digit)


def _position(item: Expr) -> Expr:
    return fold.index(fold.cast(item, "uint32"))
