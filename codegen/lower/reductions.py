"""Lower a reduction, on up to three levels.

The innermost loops add into a *tile* of accumulators, small enough for registers, with one for each
lane or thread of a reduction loop that has those. A long float32 sum empties its tile into a *wide*
one of float64 every few steps, so that its error does not grow with its length. If reduction loops
remain outside the tile, it is added to the result *in place*.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.bit_extremes import EXTREMES, bits_of, is_decided_by_bits, result_from
from tedsl.codegen.lower.formulas import point_of, reduction_parts
from tedsl.codegen.lower.placement import Loop, Nest
from tedsl.codegen.lower.stage_code import StageCode, looped, named, store_results
from tedsl.codegen.passes.vector_width import lane_count
from tedsl.ir import fold
from tedsl.ir.dtypes import working_dtype
from tedsl.ir.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Lanes, Load, Reduce, Var
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import THREAD_INDICES, Allocate, Body, Buffer, Combine, If, LoopKind, Stmt, Store, guarded
from tedsl.ir.walk import combine
from tedsl.lang import reducers
from tedsl.schedules.intrinsics import MatrixInstruction
from tedsl.target import Target

_LARGEST_TILE = 512
_LONGEST_PLAIN_SUM = 64
_BLOCK = 32
"""Steps between two flushes. A float32 sum of 32 terms is off by less than 1e-6 of their magnitudes."""
_MOST_WIDE_VECTORS = 4
_LEAST_BY_BITS = 512


class ReductionCode(StageCode):
    def __init__(self, nest: Nest, bindings: Bindings, target: Target) -> None:
        super().__init__()
        reduction = nest.expressions[0]
        assert isinstance(reduction, Reduce)
        self.nest, self.bindings, self.reducer = nest, bindings, reduction.reducer
        self.name = nest.stage.origin_op.name
        loops = nest.loops
        self.reducing = [
            loop for leaf, loop in zip(nest.stage.leaves, loops, strict=True) if leaf.kind == "reduce"
        ]
        self.lanes = next((loop for loop in self.reducing if loop.kind is LoopKind.VECTOR), None)
        self.width = lane_count(self.lanes.extent, target) if self.lanes else 1
        self.on_cpu = target.kind == "llvm"
        self.threads = tuple(loop.thread for loop in self.reducing if loop.thread)

        where, values = reduction_parts(nest, bindings)
        first = loops.index(self.reducing[0]) if self.reducing else len(loops)
        start = self._tile_start(first)
        if not self.reducing:
            self.core = guarded(
                fold.conjunction(nest.guards), guarded(where, store_results(nest, bindings, values))
            )
            if where is not TRUE:
                self.before[first] += self._finish(
                    first, store_results(nest, bindings, self.reducer.identities)
                )
            return
        if start > first:
            self.before[first] += self._finish(
                first, store_results(nest, bindings, self.reducer.identities, False)
            )
        update = (
            self._add_in_place(values)
            if start == len(loops)
            else self._use_tile(start, start > first, values)
        )
        # A matrix instruction runs whole: its tiles are 0 past the sum's end, and `_finish` drops the rest.
        whole = isinstance(nest.intrinsic, MatrixInstruction)
        self.core = update if whole else guarded(fold.conjunction(nest.guards), guarded(where, update))

    def _spatial(self, depth: int) -> list[Loop]:
        return [loop for loop in self.nest.loops[depth:] if loop not in self.reducing]

    def _tile_start(self, first: int) -> int:
        """Return the depth of the outermost reduction loop whose inner loops make a small tile."""
        loops, outputs = self.nest.loops, self.nest.stage.origin_op.outputs
        start = len(loops)
        for loop in (each for each in self.reducing if not each.on_host):
            inner = [each for each in self._spatial(loops.index(loop)) if not each.thread]
            extents = [each.extent.value if isinstance(each.extent, Const) else math.inf for each in inner]
            if math.prod(extents) <= _LARGEST_TILE and all(
                each.kind is not LoopKind.PARALLEL for each in inner
            ):
                start = loops.index(loop)
                break
        bindings = [self.bindings.of[tensor] for tensor in outputs]
        exact = all(
            len(each) == 1 and each[0].buffer.dtype == working_dtype(each[0].buffer.dtype)
            for each in bindings
        )
        spread = any(loop.thread or loop is self.lanes for loop in loops[:start] if loop in self.reducing)
        return start if exact and not spread else first

    def _finish(self, depth: int, body: Sequence[Stmt]) -> Body:
        """Run ``body`` once for each element that the loops from ``depth`` on compute."""
        guards = [guard for guard, kind in self.nest.guards.items() if kind != "reduce"]
        return looped(self._spatial(depth), guarded(fold.conjunction(guards), body))

    def _add_in_place(self, values: Sequence[Expr]) -> Body:
        bindings = [self.bindings.of[tensor][0] for tensor in self.nest.stage.origin_op.outputs]
        point = point_of(self.nest)
        current = [
            fold.cast(Load(binding.buffer, binding.indices(point), TRUE), value.dtype)
            for binding, value in zip(bindings, values, strict=True)
        ]
        return store_results(self.nest, self.bindings, combine(self.reducer, current, values), final=False)

    def _use_tile(self, start: int, in_place: bool, values: Sequence[Expr]) -> Body:
        nest, reducer, inner = self.nest, self.reducer, self.reducer
        wanted = [value.dtype for value in values]
        length = math.prod(_count(loop.extent) for loop in self.reducing)
        if self.on_cpu and self.lanes and length >= _LEAST_BY_BITS and is_decided_by_bits(reducer, values[0]):
            inner, values = EXTREMES, bits_of(values[0])
        dtypes = [value.dtype for value in values]
        spatial = self._spatial(start)
        held = sorted(
            (loop for loop in spatial if not loop.thread), key=lambda loop: loop.kind is LoopKind.VECTOR
        )
        stored = [loop for loop in held if loop.extent is not ONE or loop.kind is LoopKind.VECTOR]
        shape = (*(loop.extent for loop in stored), *([fold.index(self.width)] if self.width > 1 else []))
        here = tuple(loop.variable for loop in stored)
        each_lane = (*here, *([Lanes(self.width)] if self.width > 1 else []))
        this_lane = (*here, *([self.lanes.variable % self.width] if self.lanes and self.width > 1 else []))
        tiles = [Buffer(f"{self.name}.acc", working_dtype(dtype), shape, "local") for dtype in dtypes]

        def load(buffers: Sequence[Buffer], indices: tuple[Expr, ...]) -> list[Expr]:
            return [
                fold.cast(Load(buffer, indices, TRUE), dtype)
                for buffer, dtype in zip(buffers, dtypes, strict=True)
            ]

        def store(buffers: Sequence[Buffer], indices: tuple[Expr, ...], new: Sequence[Expr]) -> list[Stmt]:
            body, results = named(new, "next")
            pairs = zip(buffers, results, strict=True)
            return body + [
                Store(b, indices, fold.cast(value, b.dtype), origin=nest.origin) for b, value in pairs
            ]

        clear = store(tiles, each_lane, inner.identities)
        self.before[start] += [*(Allocate(tile, nest.origin) for tile in tiles), *looped(held, clear)]
        totals = load(tiles, each_lane)
        if inner is EXTREMES:
            totals = [result_from(totals, reducer)]
        if (flush := self._flush_point(start, held)) is not None:
            wide = Buffer(f"{self.name}.wide", "float64", shape, "local")
            totals = [Load(wide, each_lane, TRUE) + fold.cast(totals[0], "float64")]
            zero = store([wide], each_lane, [fold.const(0, "float64")])
            self.before[start] += [Allocate(wide, nest.origin), *looped(held, zero)]
            depth, due = flush
            emptied = looped(held, store([wide], each_lane, totals) + clear)
            self.after[depth + 1] += emptied if due is TRUE else [If(due, emptied)]
            reducer = reducers.sum.typed(("float64",))

        across: list[Stmt] = []
        if self.width > 1 or self.threads:
            results = tuple(Var(f"{self.name}.total", total.dtype) for total in totals)
            across = [Combine(reducer, results, tuple(totals), self.threads, nest.origin)]
            totals = list(results)
        totals = [fold.cast(total, dtype) for total, dtype in zip(totals, wanted, strict=True)]
        written = self._add_in_place(totals) if in_place else store_results(nest, self.bindings, totals)
        # Every thread takes part in the combining, so the guards come after it.
        self.after[start] += looped(
            spatial, (*across, *self._finish(len(nest.loops), guarded(self._writer(), written)))
        )
        return tuple(store(tiles, this_lane, combine(inner, load(tiles, this_lane), values)))

    def _flush_point(self, start: int, held: Sequence[Loop]) -> tuple[int, Expr] | None:
        """For a long float32 sum, return the depth of the loop that flushes, and in which iterations."""
        loops = self.nest.loops
        vectors = math.prod(_count(loop.extent) for loop in held if loop.kind is not LoopKind.VECTOR)
        is_sum = self.reducer.operator == "+" and working_dtype(self.reducer.results[0].dtype) == "float32"
        steps = {
            loop: _count(loop.extent) / (self.width if loop is self.lanes else 1)
            for loop in loops[start:]
            if loop in self.reducing and not loop.thread
        }
        if self.nest.intrinsic:
            return None
        if not is_sum or vectors > _MOST_WIDE_VECTORS or not math.prod(steps.values()) > _LONGEST_PLAIN_SUM:
            return None
        inner = 1.0
        for loop in reversed(steps):
            if inner * steps[loop] > _BLOCK:
                break
            inner *= max(steps[loop], 1)
        depth = loops.index(loop)
        spread = [k for k in range(start, depth + 1) if loops[k].kind is LoopKind.VECTOR or loops[k] in held]
        if spread:
            # Inside a loop over lanes or over the tile, go out to the nearest loop that is around it.
            return (spread[0] - 1, TRUE) if spread[0] > start else None
        period = 2 ** int(math.log2(_BLOCK / inner))
        return depth, TRUE if period == 1 else loop.variable % period == 0

    def _writer(self) -> Expr:
        """Return which of the threads that hold a combined result write it."""
        scope = self.bindings.of[self.nest.stage.output()][0].buffer.scope
        if scope == "local":
            return TRUE
        chosen = self.nest.stage.predicate if self._has_chosen_thread() else TRUE
        sharers = [
            THREAD_INDICES[tag] for tag in self.threads if scope == "global" or tag.startswith("threadIdx")
        ]
        parts = [part for part in fold.conjuncts(chosen) if not part.free.isdisjoint(sharers)]
        return fold.conjunction([*parts, *(index == ZERO for index in sharers if index not in chosen.free)])

    def _has_chosen_thread(self) -> bool:
        """Whether the thread that a store predicate names exists: a loop can be shorter than its axis."""
        facts = Facts()
        for loop in self.reducing:
            if loop.extent is ZERO:
                return False
            if loop.thread:
                count = loop.extent if isinstance(loop.extent, Const) else ONE
                facts = facts.within(THREAD_INDICES[loop.thread], ZERO, count)
        return not any(facts.decide(test) is FALSE for test in fold.conjuncts(self.nest.stage.predicate))


def _count(extent: Expr) -> float:
    return extent.value if isinstance(extent, Const) else math.inf
