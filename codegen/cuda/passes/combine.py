"""Reduce across threads: by shuffles within a warp, then through shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tedsl.codegen.cuda.launches import CLUSTER_TAG, THREAD_TAGS, WARP, map_kernels, nested, thread_nest
from tedsl.codegen.cuda.shared_memory import Peers
from tedsl.codegen.cuda.thread_groups import thread_group
from tedsl.codegen.lower.stage_code import named
from tedsl.ir import fold
from tedsl.ir.dtypes import working_dtype
from tedsl.ir.expr import ONE, TRUE, ZERO, Binary, Call, Const, Expr, Load, Reducer, Var
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Barrier,
    Body,
    Buffer,
    Combine,
    For,
    Function,
    If,
    Instruction,
    Let,
    LoopKind,
    Stmt,
    Store,
    guarded,
    map_expressions,
    statements,
)
from tedsl.ir.walk import combine, substitute_all
from tedsl.target import Target

SHUFFLE = "shuffle_xor"
"""``Call(SHUFFLE, (value, bits, mask))`` is the value of the lane whose number differs in ``bits``."""


def expand_combines(function: Function, target: Target) -> Function:
    """Replace each ``Combine`` by code that leaves the same bits in every thread of its group.

    Any reducer, any number of threads and any of their indices will do. Needs ``gather_threads`` and
    ``expand_lanes``.
    """
    return map_kernels(function, _expand)


def _expand(kernel: For) -> Body:
    loops, body = thread_nest(kernel)

    def visit(body: Body, repeats: bool) -> Body:
        result: list[Stmt] = []
        for statement in body:
            match statement:
                case For(body=inner):
                    result.append(replace(statement, body=visit(inner, True)))
                case If(condition, inner, otherwise):
                    result.append(If(condition, visit(inner, repeats), visit(otherwise, repeats)))
                case Combine():
                    result += _Meeting(statement, loops).code(repeats)
                case _:
                    result.append(statement)
        return tuple(result)

    meetings = [k for k, each in enumerate(body) if any(map(_is_cluster_wide, statements((each,))))]
    if not meetings or CLUSTER_TAG not in loops or loops[CLUSTER_TAG].end is ONE:
        return nested(loops, visit(body, False))
    # A block must outlive its peers' reads of its shared memory, but need not wait for them until it ends.
    before, after = (visit(part, False) for part in (body[: meetings[-1] + 1], body[meetings[-1] + 1 :]))
    if isinstance(body[meetings[-1]], Barrier):
        return nested(loops, (*before, *after))
    # A relaxed arrival would overtake the reads that are still under way.
    arrive, wait = Instruction("__cluster_barrier_arrive"), Instruction("__cluster_barrier_wait")
    return nested(loops, (*before, arrive, *after, wait))


def _is_cluster_wide(statement: Stmt) -> bool:
    if isinstance(statement, Barrier):
        return statement.level == "cluster"
    return isinstance(statement, Combine) and CLUSTER_TAG in statement.threads


def _is_symmetric(reducer: Reducer) -> bool:
    """Whether each result is one operator of its own two operands."""
    return all(
        isinstance(result, Binary) and {result.left, result.right} == {left, right}
        for left, right, result in zip(reducer.left, reducer.right, reducer.results, strict=True)
    )


class _Meeting:
    def __init__(self, statement: Combine, loops: dict[str, For]) -> None:
        self.statement, self.loops = statement, loops
        self.extents = {tag: loop.end for tag, loop in loops.items()}
        self.group = thread_group(statement, self.extents)
        self.totals = [
            Buffer(f"{v.name}.partial", working_dtype(v.dtype), (), "local") for v in statement.results
        ]
        self.current = self._loaded(self.totals, ())
        self.member = self._number(self.group.tags)

    def code(self, repeats: bool) -> list[Stmt]:
        statement = self.statement
        values: Sequence[Expr] = statement.values
        body: list[Stmt] = []
        scratch = self.group.scratch(statement, self.extents)
        if scratch or self.group.width > 1:
            body += [*map(Allocate, self.totals), *self._assign(values), *self._butterfly(self.group.width)]
            body += self._through_memory(scratch, repeats) if scratch else []
            values = self.current
            if self.group.width > 1 and not _is_symmetric(statement.reducer):
                # Swapping a reducer's operands may change its rounding, or which of two ties wins.
                values = self._shuffled(self.member % self.group.width)
        return body + [Let(result, value) for result, value in zip(statement.results, values, strict=True)]

    def _through_memory(self, scratch: Sequence[Buffer], repeats: bool) -> list[Stmt]:
        """Each run posts its total. Then each run reads all the group's, a few in each lane."""
        group = self.group
        barrier = Barrier("block" if group.blocks is ONE else "cluster")
        place = tuple(self.loops[tag].variable for tag in group.others)
        posts = [
            Store(buffer, (*place, self.member // group.width), value)
            for buffer, value in zip(scratch, self.current, strict=True)
        ]
        count = group.parts * group.blocks
        known = count.value if isinstance(count, Const) else None
        readers = min(group.width, 1 << (known - 1).bit_length()) if known else group.width
        step = Var("part")
        part = step * readers + self.member % readers
        if group.blocks is ONE:
            theirs = self._loaded(scratch, (*place, part))
        else:
            peers = [Peers(b.name, b.dtype, (group.blocks, *b.shape), "shared", own=b) for b in scratch]
            theirs = self._loaded(peers, (part // group.parts, *place, part % group.parts))
        exists = TRUE if readers == 1 or (known and known % readers == 0) else part < count
        steps = simplify(fold.ceil_divide(count, readers))
        return [
            *map(Allocate, scratch),
            *([barrier] if repeats else []),
            *guarded(self.member % group.width == 0, posts),
            barrier if group.blocks is ONE else Instruction("cluster_share"),
            *self._assign(self.statement.reducer.identities),
            *self._gather(step, steps, guarded(exists, self._merge(theirs))),
            *self._butterfly(readers),
        ]

    def _gather(self, step: Var, steps: Expr, body: Body) -> Body:
        if steps is ONE:
            return map_expressions(body, lambda roots: substitute_all(roots, {step: ZERO}))
        return (For(step, ZERO, steps, body),)

    def _butterfly(self, width: int) -> list[Stmt]:
        level = Var("level")
        others = [Var("other", value.dtype) for value in self.current]
        lets = [Let(*pair) for pair in zip(others, self._shuffled(Binary("<<", ONE, level)), strict=True)]
        levels = fold.index(width.bit_length() - 1)
        return (
            [For(level, ZERO, levels, (*lets, *self._merge(others)), LoopKind.UNROLLED)] if width > 1 else []
        )

    def _shuffled(self, bits: Expr) -> list[Expr]:
        """Name the whole warp if there is one, and else only the run, whose lanes all exist."""
        tags = [tag for tag in reversed(THREAD_TAGS) if tag in self.loops]
        threads, width = fold.product(self.extents[tag] for tag in tags), self.group.width
        mask = fold.index(2**WARP - 1)
        if width < WARP and simplify(threads % WARP) is not ZERO:
            mask = Binary("<<", fold.index(2**width - 1), self._number(tags) % WARP // width * width)
        return [Call(SHUFFLE, (value, bits, mask)) for value in self.current]

    def _number(self, tags: Sequence[str]) -> Expr:
        grid = Buffer("", "int64", tuple(self.extents[tag] for tag in tags))
        return grid.offset([self.loops[tag].variable for tag in tags])

    def _loaded(self, buffers: Sequence[Buffer], indices: tuple[Expr, ...]) -> list[Expr]:
        pairs = zip(buffers, self.statement.results, strict=True)
        return [fold.cast(Load(buffer, indices, TRUE), result.dtype) for buffer, result in pairs]

    def _merge(self, others: Sequence[Expr]) -> list[Stmt]:
        lets, merged = named(combine(self.statement.reducer, self.current, others), "next")
        return lets + self._assign(merged)

    def _assign(self, values: Sequence[Expr]) -> list[Stmt]:
        return [Store(total, (), value) for total, value in zip(self.totals, values, strict=True)]
