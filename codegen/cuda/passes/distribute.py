"""Let each GPU thread, or each block of a cluster, hold only its own part of a buffer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.ir import polynomial as poly
from tedsl.ir.expr import Const, Expr, Has, Load
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Allocate, Body, Buffer, For, Function, If, Store, expressions
from tedsl.ir.walk import loads
from tedsl.target import Target

Indices = tuple[Expr, ...]


class _Walk(NamedTuple):
    """An offset that is ``start`` plus a stride times each loop's variable, the largest stride first."""

    start: Expr
    steps: list[tuple[int, For]]

    def matches(self, other: _Walk) -> bool:
        return (
            self.start is other.start
            and len(self.steps) == len(other.steps)
            and all(
                stride == theirs and loop.end is twin.end and loop.thread == twin.thread
                for (stride, loop), (theirs, twin) in zip(self.steps, other.steps, strict=True)
            )
        )


def distribute(function: Function, target: Target) -> Function:
    """Index a local or shared buffer by the loops that walk it, if all its accesses walk it alike.

    The loops whose threads have separate memories then drop out, which is how a row comes to be spread
    over the registers of a block or the shared memory of a cluster. So does the shift of an aligned loop.
    """
    moves: dict[Buffer, Relocation] = {}

    def visit(body: Body, facts: Facts) -> None:
        for position, statement in enumerate(body):
            match statement:
                case For(variable, begin, end, inner):
                    visit(inner, facts.within(variable, begin, end))
                case Allocate(buffer, owners=()) if buffer.scope != "global" and buffer.shape:
                    if move := _by_loops(buffer, dict(_walks(buffer, body[position:], facts, {}))):
                        moves[buffer] = move

    visit(function.body, Facts())
    return function.with_body(relocate(function.body, moves))


def _by_loops(buffer: Buffer, walks: Mapping[Indices, _Walk | None]) -> Relocation | None:
    known = {indices: walk for indices, walk in walks.items() if walk}
    model = next(iter(known.values()), None)
    if model is None or len(known) < len(walks) or not all(map(model.matches, known.values())):
        return None
    if not any(loop.thread for _, loop in model.steps):
        return None

    def held(walk: _Walk) -> list[For]:
        shares = "threadIdx" if buffer.scope == "shared" else ()
        return [loop for _, loop in walk.steps if not loop.thread or loop.thread.startswith(shares)]

    smaller = replace(buffer, shape=tuple(loop.end for loop in held(model)))
    return Relocation(smaller, lambda indices: tuple(loop.variable for loop in held(known[indices])))


def _walks(
    buffer: Buffer, body: Body, facts: Facts, loops: Mapping[Expr, For]
) -> Iterator[tuple[Indices, _Walk | None]]:
    for statement in body:
        stores: list[Load | Store] = [statement] if isinstance(statement, Store) else []
        for access in stores + list(loads(expressions(statement))):
            if access.buffer is buffer:
                yield access.indices, _walk(simplify(buffer.offset(access.indices), facts), loops)
        match statement:
            case For(variable, begin, end, inner):
                inside = facts.within(variable, begin, end)
                yield from _walks(buffer, inner, inside, {**loops, variable: statement})
            case If(_, inner, otherwise):
                yield from _walks(buffer, inner + otherwise, facts, loops)


def _walk(offset: Expr, loops: Mapping[Expr, For]) -> _Walk | None:
    """Return None unless the loops visit each element at most once."""
    terms = poly.to_polynomial(offset)
    strides = {each[0]: scale for each, scale in terms.items() if len(each) == 1 and each[0] in loops}
    start = poly.to_expr(
        {each: scale for each, scale in terms.items() if len(each) != 1 or each[0] not in loops}
    )
    steps = sorted(((scale, loops[each]) for each, scale in strides.items()), key=lambda step: -step[0])
    distinct = all(
        isinstance(loop.end, Const) and outer >= inner * loop.end.value > 0
        for (outer, _), (inner, loop) in itertools.pairwise(steps)
    )
    fixed = start.free.isdisjoint(loops) and not start.has & Has.READ
    return _Walk(start, steps) if distinct and fixed else None
