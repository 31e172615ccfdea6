"""One pass of the radix sort: count the items that have each digit, and then move each to its run."""

from __future__ import annotations

from collections.abc import Callable

from tedsl.codegen.sort.rows import Array, Code, let, lets, loop, shifted
from tedsl.ir import fold
from tedsl.ir.expr import ONE, ZERO, Expr, Var
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import For, If, LoopKind
from tedsl.target import LINE_BYTES

NARROW_DIGIT, WIDE_DIGIT = 8, 11
_COUNTERS = 2**WIDE_DIGIT + 16
"""For each chunk. The padding keeps the counters of one digit out of one cache set."""
_LINE = LINE_BYTES // 8
_ROUND_LENGTH, _MANY_ROUND_RUNS = 64, 128
"""By chance, a quarter as many runs would have a length that is a multiple of this."""


def in_chunks(size: Expr, chunks: Expr, body: Callable[[Expr, Expr, Expr], Code]) -> Code:
    """Run ``body(chunk, begin, end)`` for the parts of ``range(size)``, on all threads."""
    if chunks is ONE:
        return body(ZERO, ZERO, size)
    definition, part = let("part", fold.ceil_divide(size, chunks))

    def one(chunk: Expr) -> Code:
        return body(chunk, chunk * part, fold.minimum(chunk * part + part, size))

    return definition, loop("chunk", chunks, one, LoopKind.PARALLEL)


class CountingPass:
    """Order the first ``size`` items by their ``width`` bits from ``shift`` on, into the other side."""

    def __init__(self, items: Array, side: Array, size: Expr, chunks: Expr, shift: Expr, width: Expr) -> None:
        self.items, self.side, self.size, self.chunks, self.shift = items, side, size, chunks, shift
        self.values = simplify(fold.select(width == WIDE_DIGIT, 2**WIDE_DIGIT, 2**NARROW_DIGIT))
        self.counters = Array("counters", "uint32", chunks, _COUNTERS)
        self.definition, self.source = let("source", side[()])

    def code(self) -> Code:
        counters, size, chunks, alike = self.counters, self.size, self.chunks, Array("alike", "int64")
        yield from (self.definition, counters.allocation, *in_chunks(size, chunks, self._count))
        # A digit that all items share moves nothing.
        first = self._digit(self.items[self.source, 0])
        yield from alike.starting_at(0)
        yield loop("chunk", chunks, lambda chunk: [alike.put(alike[()] + counters[chunk, first])])
        yield If(alike[()] < size, (*self._distribute(), self.side.put(1 - self.source)))

    def _digit(self, item: Expr) -> Expr:
        return fold.index(shifted(item, ">>", self.shift) & fold.cast(self.values - 1, "uint64"))

    def _each_item(self, chunk: Expr, begin: Expr, end: Expr, put: Callable[[Expr, Expr], Code]) -> For:
        """Count each item, and hand on ``put(item, how many came before it)``."""
        i = Var("i")
        loaded, item = let("item", self.items[self.source, i])
        counted, place = let("place", fold.index(self.counters[chunk, self._digit(item)]))
        increment = self.counters.put(chunk, self._digit(item), place + 1)
        return For(i, begin, end, (loaded, counted, increment, *put(item, place)))

    def _count(self, chunk: Expr, begin: Expr, end: Expr) -> Code:
        yield loop("value", self.values, lambda value: [self.counters.put(chunk, value, 0)], LoopKind.VECTOR)
        yield self._each_item(chunk, begin, end, lambda item, place: ())

    def _distribute(self) -> Code:
        counters, size, chunks = self.counters, self.size, self.chunks
        total, round_runs = Array("total", "uint32"), Array("round_runs", "int64")

        def start_run(value: Expr) -> Code:
            def start_part(chunk: Expr) -> Code:
                named, own = let("own", counters[chunk, value])
                return named, counters.put(chunk, value, total[()]), total.put(total[()] + own)

            yield loop("chunk", chunks, start_part)
            if chunks is not ONE:
                length = total[()] - counters[0, value]
                yield round_runs.put(
                    round_runs[()] + fold.index((length > 0) & (length % _ROUND_LENGTH == 0))
                )

        yield from (*total.starting_at(0), *round_runs.starting_at(0), loop("value", self.values, start_run))
        direct = tuple(in_chunks(size, chunks, self._move))
        if chunks is ONE:
            yield from direct
        else:
            yield If(
                round_runs[()] < _MANY_ROUND_RUNS, direct, tuple(in_chunks(size, chunks, self._move_lines))
            )

    def _move(self, chunk: Expr, begin: Expr, end: Expr) -> Code:
        yield self._each_item(
            chunk, begin, end, lambda item, place: [self.items.put(1 - self.source, place, item)]
        )

    def _move_lines(self, chunk: Expr, begin: Expr, end: Expr) -> Code:
        """Fill a cache line for each digit first, since runs that start in one cache set evict each other."""
        lines, starts = Array("lines", "uint64", _COUNTERS, _LINE), Array("starts", "uint32", _COUNTERS)

        def flush(value: Expr, last: Expr) -> Code:
            named, (first, own) = lets(first=last // _LINE * _LINE, own=fold.index(starts[value]))

            def one(lane: Expr) -> Code:
                is_held = (first + lane >= own) & (first + lane <= last)
                yield If(is_held, (self.items.put(1 - self.source, first + lane, lines[value, lane]),))

            return *named, loop("lane", _LINE, one, LoopKind.VECTOR)

        def put(item: Expr, place: Expr) -> Code:
            yield lines.put(self._digit(item), place % _LINE, item)
            yield If(place % _LINE == _LINE - 1, tuple(flush(self._digit(item), place)))

        def finish(value: Expr) -> Code:
            named, last = let("last", fold.index(self.counters[chunk, value]) - 1)
            return named, *flush(value, last)

        yield from (lines.allocation, starts.allocation)
        yield loop("value", self.values, lambda v: [starts.put(v, self.counters[chunk, v])], LoopKind.VECTOR)
        yield from (self._each_item(chunk, begin, end, put), loop("value", self.values, finish))
