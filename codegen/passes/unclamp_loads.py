"""Read a clamped, reflected or wrapped run of elements without a gather."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import TRUE, ZERO, Binary, Const, Expr, Has, Load, Select, Var
from tedsl.ir.facts import Facts
from tedsl.ir.polynomial import linear_in
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.stmt import Body, For, Function, If, LoopKind, Stmt, expressions, with_expressions
from tedsl.ir.walk import post_order, rewrite_all
from tedsl.target import Target

_MOST_CUTS = 3
"""How many nested clamps and wraps one index may have. Each can triple the loads."""


def unclamp_loads(function: Function, target: Target) -> Function:
    """Write ``x[max(j, 0)]``, where ``j`` runs along a vector, as a choice between ``x[j]`` and ``x[0]``.

    Each side is contiguous or one element, and is masked. Runs before partitioning, which finds the
    steady state in which only one side is left.
    """
    return function.with_body(_visit(function.body, Facts(), Facts(), None))


def _visit(body: Body, ranges: Facts, facts: Facts, lane: Var | None) -> Body:
    """``ranges`` holds in every lane, and ``facts`` only in those that the guards leave on."""
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case For(variable, begin, end, inner, kind):
                inside = ranges.within(variable, begin, end), facts.within(variable, begin, end)
                inner = _visit(inner, *inside, variable if kind is LoopKind.VECTOR else lane)
                statement = replace(statement, body=inner)
            case If(condition, inner, otherwise):
                guarded = facts if condition.has & Has.READ or lane is None else facts.assuming(condition)
                statement = If(
                    condition, _visit(inner, ranges, guarded, lane), _visit(otherwise, ranges, facts, lane)
                )
            case _ if lane is not None:
                statement = _unclamped(statement, ranges, facts, lane)
        result.append(statement)
    return tuple(result)


def _unclamped(statement: Stmt, ranges: Facts, facts: Facts, lane: Var) -> Stmt:
    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or not node.indices or any(i.has & Has.READ for i in node.indices):
            return None
        *rows, column = node.indices
        if any(lane in index.free for index in rows) or linear_in(column, lane):
            return None
        runs = _runs(column, TRUE, facts, lane, _MOST_CUTS)
        if not runs:
            return None
        values: list[Expr] = []
        for condition, index in runs:
            indices = (*rows, index)
            if lane in index.free:
                values.append(Load(node.buffer, indices, node.mask & condition))
            else:
                # One element serves all lanes, so its mask must not depend on them.
                tests = ((i >= 0) & (i < n) for i, n in zip(indices, node.buffer.shape, strict=True))
                one = Load(node.buffer, indices, simplify(fold.conjunction(tests), ranges))
                values.append(fold.select(node.mask, one, fold.const(0, node.dtype)))
        chosen = values[-1]
        for (condition, _), value in zip(runs[-2::-1], values[-2::-1], strict=True):
            chosen = fold.select(condition, value, chosen)
        return chosen

    def reads_along_lanes(node: Expr) -> bool:
        return bool(node.has & Has.READ) and lane in node.free

    return with_expressions(statement, rewrite_all(expressions(statement), rule, reads_along_lanes))


def _runs(index: Expr, where: Expr, facts: Facts, lane: Var, cuts: int) -> list[tuple[Expr, Expr]] | None:
    """Return conditions that divide ``where``, each with what ``index`` then is: a step of 1, 0 or -1."""
    index = simplify(index, facts)
    if line := linear_in(index, lane):
        return [(where, index)] if isinstance(line[0], Const) and abs(line[0].value) <= 1 else None
    varying = post_order((index,), lambda node: lane in node.free)
    kink = next((node for node in varying if node.dtype == INDEX and not linear_in(node, lane)), None)
    found: list[tuple[Expr, Expr]] = []
    for condition, value in _sides(kink, facts, lane) if cuts and kink is not None else ():
        condition, value = simplify_all((condition, value), facts)
        if isinstance(condition, Const) and not condition.value:
            continue
        (rest,) = rewrite_all((index,), done={kink: value})  # type: ignore[dict-item]
        inner = _runs(rest, where & condition, facts.assuming(condition), lane, cuts - 1)
        if inner is None:
            return None
        found += inner
    return found or None


def _sides(kink: Expr, facts: Facts, lane: Var) -> Iterator[tuple[Expr, Expr]]:
    match kink:
        case Binary("min" | "max" as operator, a, b):
            # The side that runs keeps the point where they meet, so that its run is as long as it can be.
            runs, other = (a, b) if lane in a.free else (b, a)
            holds = runs <= other if operator == "min" else other <= runs
            yield from ((holds, runs), (~holds, other))
        case Select(condition, then, otherwise):
            yield from ((condition, then), (~condition, otherwise))
        case Binary("%", a, period) if lane not in period.free and facts.proves(period > 0):
            if facts.proves(a + period >= 0) and facts.proves(a < 2 * period):
                yield from (((a >= 0) & (a < period), a), (a < ZERO, a + period), (period <= a, a - period))
