"""Test a vector's bounds once, and not in each lane."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tedsl.codegen.cuda.masks import extreme_lanes, in_all_lanes, is_uniform
from tedsl.ir import fold
from tedsl.ir.expr import FALSE, TRUE, Expr, Has, Load, Select
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import (
    Allocate,
    Body,
    For,
    Function,
    If,
    Let,
    Stmt,
    Store,
    expressions,
    guarded,
    map_expressions,
    statements,
)
from tedsl.ir.walk import rewrite_all
from tedsl.target import Target


def version_vectors(function: Function, target: Target) -> Function:
    """Give each run of masked vector stores a version without masks, for the vectors that are complete.

    The masked version stays for a vector that straddles an edge, if one can. Runs before ``expand_lanes``.
    """
    return function.with_body(_visit(function.body, Facts()))


def _visit(body: Body, facts: Facts) -> Body:
    result: list[Stmt] = []
    position = 0
    for straight, group in itertools.groupby(body, lambda each: isinstance(each, Store | Let | Allocate)):
        run = list(group)
        position += len(run)
        if straight:
            for part in _parts(run):
                later = [*run[run.index(part[-1]) + 1 :], *body[position:]]
                result += _versioned(part, later, facts)
            continue
        for statement in run:
            match statement:
                case For(variable, begin, end, inner):
                    statement = replace(statement, body=_visit(inner, facts.within(variable, begin, end)))
                case If(condition, inner, otherwise):
                    statement = If(condition, _visit(inner, facts), _visit(otherwise, facts))
            result.append(statement)
    return tuple(result)


def _parts(run: Sequence[Stmt]) -> list[list[Stmt]]:
    """Cut a run wherever the guards of its stores change."""
    parts: list[list[Stmt]] = [[]]
    waiting: list[Stmt] = []
    current: list[Expr] | None = None
    for statement in run:
        waiting.append(statement)
        if isinstance(statement, Store):
            guards = _guards(statement)
            if current is not None and set(guards) != set(current):
                parts.append([])
            parts[-1] += waiting
            current, waiting = guards, []
    return [part for part in (*parts, waiting) if part]


def _guards(store: Store) -> list[Expr]:
    """Return the bounds on the lanes outside which a store changes nothing."""
    mask = store.mask
    if isinstance(store.value, Select) and store.value.otherwise is Load(store.buffer, store.indices, TRUE):
        mask &= store.value.condition
    parts = (each for each in fold.conjuncts(mask) if each.lanes > 1 and not each.has & Has.READ)
    return [each for each in parts if extreme_lanes(each)]


def _versioned(part: Sequence[Stmt], later: Sequence[Stmt], facts: Facts) -> Sequence[Stmt]:
    guards = _guards(part[-1]) if isinstance(part[-1], Store) else []
    named = {each.variable for each in part if isinstance(each, Let)}
    if not guards or any(not named.isdisjoint(each.free) for each in guards):
        return part
    if named and any(not named.isdisjoint(x.free) for each in statements(later) for x in expressions(each)):
        return part
    masked = tuple(each for each in part if not isinstance(each, Allocate))
    known: dict[Expr, Expr] = dict.fromkeys(guards, TRUE)
    plain = map_expressions(masked, lambda roots: rewrite_all(roots, None, lambda n: n.lanes > 1, known))
    whole = in_all_lanes(fold.conjunction(guards), facts)
    if whole is FALSE:
        return part
    touched = fold.conjunction(extremes[1] for each in guards if (extremes := extreme_lanes(each)))
    edge = () if all(is_uniform(each, facts) for each in guards) else guarded(touched, masked)
    return (*(each for each in part if isinstance(each, Allocate)), If(whole, plain, edge))
