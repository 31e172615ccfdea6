"""Skip the tiles that lie wholly outside a mask such as ``j <= i``."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tedsl.analysis.diagonals import diagonal_margin
from tedsl.codegen.passes.hoist_guards import solve_for
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL
from tedsl.ir.expr import FALSE, TRUE, Binary, Const, Expr, Var
from tedsl.ir.facts import Facts
from tedsl.ir.interval import interval
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Body,
    For,
    Function,
    If,
    LoopKind,
    Stmt,
    expressions,
    map_expressions,
    map_statements,
)
from tedsl.ir.walk import post_order, rewrite_all
from tedsl.target import Target

_SPREAD = (LoopKind.VECTOR, LoopKind.UNROLLED)
_MOST_TESTS = 2
"""A band has two edges."""


def skip_masked_tiles(function: Function, target: Target) -> Function:
    """Cut off the iterations of a loop in which a diagonal test fails in every lane and every unrolled copy.

    They get a body without what the test guards or chooses, which is often empty. It acts on the innermost
    real loop that the test depends on. Needs the extents that strip mining leaves.
    """
    return function.with_body(_visit(function.body, Facts()))


def _visit(body: Body, facts: Facts) -> Body:
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case For(variable, begin, end, inner, kind) if kind not in _SPREAD:
                inside = facts.within(variable, begin, end)
                tests = dict(_tests(inner, variable, inside, (), frozenset()))
                loop = replace(statement, body=_visit(inner, inside))
                result += _cut(loop, list(tests.items())[:_MOST_TESTS], facts)
            case If(condition, inner, otherwise):
                result.append(If(condition, _visit(inner, facts), _visit(otherwise, facts)))
            case _:
                result.append(statement)
    return tuple(result)


def _tests(
    body: Body, variable: Var, facts: Facts, spread: tuple[Var, ...], barred: frozenset[Var]
) -> Iterator[tuple[Expr, Expr]]:
    """Yield each test that this loop decides, and the condition under which it holds in some lane or copy."""
    for statement in body:
        if isinstance(statement, For):
            own, inner = statement.variable, statement.body
            if statement.kind in _SPREAD and isinstance(statement.end, Const):
                within = facts.within(own, statement.begin, statement.end)
                yield from _tests(inner, variable, within, (*spread, own), barred)
            else:
                yield from _tests(inner, variable, facts, spread, barred | {own})
            continue
        for node in post_order(expressions(statement), lambda node: variable in node.free) if spread else ():
            if isinstance(node, Binary) and node.dtype == BOOL and barred.isdisjoint(node.free):
                margin = diagonal_margin(node, facts)
                if margin is not None and (reached := interval(margin, spread, facts)):
                    yield node, reached.last >= 0
        if isinstance(statement, If):
            yield from _tests(statement.body + statement.otherwise, variable, facts, spread, barred)


def _cut(loop: For, tests: list[tuple[Expr, Expr]], facts: Facts) -> Body:
    if not tests:
        return (loop,)
    (test, reached), *others = tests
    known: dict[Expr, Expr] = {test: FALSE, ~test: TRUE}
    idle = map_expressions(loop.body, lambda roots: rewrite_all(roots, None, None, known))
    idle = map_statements(idle, _pruned)
    limit = solve_for(reached, loop.variable) if loop.kind is LoopKind.SERIAL else None
    if limit is None:
        return _cut(replace(loop, body=(If(reached, loop.body, idle),)), others, facts)
    is_begin, edge = limit
    edge = simplify(fold.minimum(fold.maximum(edge, loop.begin), loop.end), facts)
    before, after = replace(loop, end=edge), replace(loop, begin=edge)
    skipped = (replace(before if is_begin else after, body=idle),) if idle else ()
    rest = _cut(after if is_begin else before, others, facts)
    return (*skipped, *rest) if is_begin else (*rest, *skipped)


def _pruned(statement: Stmt) -> Body | None:
    match statement:
        case If(Const(holds), body, otherwise):
            return body if holds else otherwise
        case If(body=(), otherwise=()) | For(body=()):
            return ()
    return None
