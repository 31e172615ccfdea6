"""Passes over a row on a CPU, in vectors: the range of its codes, and a selection of the first few."""

from __future__ import annotations

from collections.abc import Callable

from tedsl.codegen.sort.rows import Array, Code, Rows, branch, let, loop
from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, integer_range
from tedsl.ir.expr import Expr, Lanes, Var
from tedsl.ir.stmt import Combine, If, LoopKind
from tedsl.ir.walk import combine
from tedsl.lang import reducers
from tedsl.target import Target


class Selection:
    """``least`` and ``high`` come to hold bounds on the codes that are to be sorted."""

    def __init__(self, rows: Rows, row: Expr, target: Target) -> None:
        self.rows, self.row, self.dtype = rows, row, rows.code_type
        self.lanes = 2 * target.vector_bytes * 8 // BITS[self.dtype]
        self.blocks = fold.ceil_divide(rows.length, self.lanes)
        self.least, self.high = Array("least", self.dtype), Array("high", self.dtype)

    def of_all(self) -> Code:
        return self._extremes(lambda i: self.rows.code(self.row, i), self.rows.length)

    def unbounded(self) -> Code:
        return *self.least.starting_at(0), *self.high.starting_at(integer_range(self.dtype)[1])

    def of_first(self, room: Expr, items: Array, kept: Array) -> Code:
        """Write to ``items`` the positions of the codes up to a threshold, which are a few more than wanted.

        The threshold comes from bisection, each step of which counts codes.
        """
        rows, length, dtype, high = self.rows, self.rows.length, self.dtype, self.high
        codes, low, below = Array("codes", dtype, room), Array("low", dtype), Array("below", dtype)

        def bisect(_: Expr) -> Code:
            named, middle = let("middle", low[()] + (high[()] - low[()] >> 1))
            enough = (high.put(middle), kept.put(below[()]))
            narrow = (
                named,
                *self._reduce(below, reducers.sum, lambda i: fold.cast(codes[i] <= middle, dtype)),
                If(fold.index(below[()]) >= rows.count, enough, (low.put(middle + 1),)),
            )
            yield If((kept[()] > rows.count + rows.count // 8 + 16) & (low[()] < high[()]), narrow)

        def compact(block: Expr) -> Code:
            first = block * self.lanes
            each = first + Lanes(self.lanes)

            def append(lane: Expr) -> Code:
                # With no branch to mispredict: an element that is not kept is overwritten by the next.
                yield items.put(0, kept[()], first + lane)
                yield kept.put(kept[()] + fold.index(codes[first + lane] <= threshold))

            is_kept = (each < length) & (codes.where(each < length, each) <= threshold)
            yield from self._across_lanes(below, reducers.max, fold.cast(is_kept, dtype))
            yield If(below[()] > 0, (loop("lane", fold.minimum(length - first, self.lanes), append),))

        yield from (codes.allocation, below.allocation, kept.put(length))
        yield loop("i", length, lambda i: [codes.put(i, rows.code(self.row, i))], LoopKind.VECTOR)
        yield from (*self._extremes(codes.__getitem__, rows.count), *low.starting_at(self.least[()]))
        yield loop("step", BITS[dtype], bisect)
        named, threshold = let("threshold", high[()])
        yield from (named, kept.put(0), loop("block", self.blocks, compact))

    def _extremes(self, code: Callable[[Expr], Expr], count: Expr) -> Code:
        """Bound the first ``count`` codes. If each lane has one to give, the lanes' minima do."""
        minima = Array("minima", self.dtype, self.lanes)
        yield from (self.least.allocation, self.high.allocation)
        yield from self._reduce(self.least, reducers.min, code, minima)
        yield from branch(
            (count <= self.lanes) & (self.lanes <= self.rows.length),
            lambda: self._across_lanes(self.high, reducers.max, minima[Lanes(self.lanes)]),
            lambda: self._reduce(self.high, reducers.max, code),
        )

    def _reduce(
        self,
        into: Array,
        reducer: reducers.CommReducer,
        term: Callable[[Expr], Expr],
        lanes: Array | None = None,
    ) -> Code:
        partial, typed = lanes or Array("partial", self.dtype, self.lanes), reducer.typed((self.dtype,))

        def each_lane(body: Callable[[Expr], Code]) -> Code:
            yield loop("lane", self.lanes, body, LoopKind.VECTOR)

        def step(i: Expr, lane: Expr) -> Code:
            yield If(
                i < self.rows.length, (partial.put(lane, *combine(typed, (partial[lane],), (term(i),))),)
            )

        yield partial.allocation
        yield from each_lane(lambda lane: [partial.put(lane, typed.identities[0])])
        yield loop("block", self.blocks, lambda k: each_lane(lambda lane: step(k * self.lanes + lane, lane)))
        yield from self._across_lanes(into, reducer, partial[Lanes(self.lanes)])

    def _across_lanes(self, into: Array, reducer: reducers.CommReducer, vector: Expr) -> Code:
        result = Var("all", self.dtype)
        return Combine(reducer.typed((self.dtype,)), (result,), (vector,)), into.put(result)
