"""Take the guards of vectors and unrolled tiles out of the hot loop."""

from __future__ import annotations

from dataclasses import replace

from tedsl.codegen.passes.hoist_guards import solve_for
from tedsl.ir import fold
from tedsl.ir.expr import FALSE, TRUE, Const, Expr, Has, Var
from tedsl.ir.facts import Facts, slack
from tedsl.ir.interval import interval
from tedsl.ir.polynomial import to_expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Barrier,
    Body,
    Combine,
    For,
    Function,
    If,
    LoopKind,
    Stmt,
    expressions,
    map_expressions,
    map_statements,
    statements,
)
from tedsl.ir.walk import post_order, rewrite_all
from tedsl.target import Target

_SPREAD = (LoopKind.VECTOR, LoopKind.UNROLLED)
_LARGEST_BODY = 400
"""Statements. Nested partitions multiply the code, so a larger body keeps its guards."""


def partition_loops(function: Function, target: Target) -> Function:
    """Cut a loop into a head, a steady part in which its guards all hold, and a tail.

    It acts on the innermost real loop that a condition depends on, where that is linear in the
    loop's variable. A parallel loop stays whole, and chooses between two bodies. Runs before
    vectorisation, which turns the remaining guards into masks.
    """
    return function.with_body(_partition(function.body, Facts()))


def _partition(body: Body, facts: Facts) -> Body:
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case For(variable, begin, end, inner, kind):
                inside = facts.within(variable, begin, end)
                loop = (
                    statement
                    if kind is LoopKind.VECTOR
                    else replace(statement, body=_partition(inner, inside))
                )
                result += (
                    _cut(loop, facts, inside) if kind in (LoopKind.SERIAL, LoopKind.PARALLEL) else (loop,)
                )
            case If(condition, inner, otherwise):
                result.append(If(condition, _partition(inner, facts), _partition(otherwise, facts)))
            case _:
                result.append(statement)
    return tuple(result)


def _cut(loop: For, outside: Facts, inside: Facts) -> Body:
    found: dict[Expr, Expr] = {}
    _collect(loop.body, loop.variable, inside, [], frozenset(), found)
    limits = {
        condition: limit for condition, test in found.items() if (limit := solve_for(test, loop.variable))
    }
    if not limits:
        return (loop,)
    everything = list(statements(loop.body))
    meets = any(
        isinstance(each, Barrier) or (isinstance(each, Combine) and each.threads) for each in everything
    )
    if meets or len(everything) > _LARGEST_BODY:
        return (loop,)
    known: dict[Expr, Expr] = dict.fromkeys(limits, TRUE) | {~condition: FALSE for condition in limits}
    steady = map_expressions(
        loop.body, lambda roots: rewrite_all(roots, None, lambda node: loop.variable in node.free, known)
    )
    steady = map_statements(steady, _without_true_guard)
    if loop.kind is LoopKind.PARALLEL:
        test = fold.conjunction(found[condition] for condition in limits)
        return (replace(loop, body=(If(test, steady, loop.body),)),)
    begin, end = loop.begin, loop.end
    for is_begin, edge in limits.values():
        begin, end = (fold.maximum(begin, edge), end) if is_begin else (begin, fold.minimum(end, edge))
    if begin is not loop.begin:
        begin = simplify(fold.minimum(begin, loop.end), outside)
    end = simplify(fold.maximum(end, begin), outside)
    parts = ((loop.begin, begin, loop.body), (begin, end, steady), (end, loop.end, loop.body))
    return tuple(
        replace(loop, begin=first, end=last, body=body) for first, last, body in parts if first is not last
    )


def _without_true_guard(statement: Stmt) -> Body | None:
    return statement.body if isinstance(statement, If) and statement.condition is TRUE else None


def _collect(
    body: Body,
    variable: Var,
    facts: Facts,
    spread: list[Var],
    barred: frozenset[Var],
    found: dict[Expr, Expr],
) -> None:
    """Map each condition that this loop decides to a test under which it holds in every lane and copy."""
    for statement in body:
        if isinstance(statement, For):
            if statement.kind in _SPREAD and isinstance(statement.end, Const):
                inner = facts.within(statement.variable, statement.begin, statement.end)
                _collect(statement.body, variable, inner, [*spread, statement.variable], barred, found)
            else:
                _collect(statement.body, variable, facts, spread, barred | {statement.variable}, found)
            continue
        for condition in _candidates(statement, variable) if spread or isinstance(statement, If) else ():
            margin = slack(condition)
            if margin is not None and condition not in found and barred.isdisjoint(condition.free):
                covered = interval(to_expr(margin), spread, facts)
                if covered is not None:
                    found[condition] = covered.first >= 0
        if isinstance(statement, If):
            _collect(statement.body + statement.otherwise, variable, facts, spread, barred, found)


def _candidates(statement: Stmt, variable: Var) -> list[Expr]:
    """Return the parts of a guard, or of the masks of loads, that mention ``variable``."""
    masks = [statement.condition] if isinstance(statement, If) else []
    nodes = post_order(expressions(statement), lambda node: node.has & Has.READ and variable in node.free)
    masks += [mask for node in nodes if (mask := getattr(node, "mask", TRUE)) is not TRUE]
    parts = [part for mask in masks for part in fold.conjuncts(mask)]
    return [part for part in parts if variable in part.free and not part.has & Has.READ]
