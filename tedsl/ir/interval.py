"""The range that an index covers as some variables run, in terms of the variables that stay fixed."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.expr import ZERO, Binary, Checked, Const, Expr, Has, Lanes, Select
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order, rewrite


class Interval(NamedTuple):
    first: Expr
    last: Expr


def interval(index: Expr, running: Collection[Expr], facts: Facts) -> Interval | None:
    """Bound ``index`` over ``running``, whose ranges ``facts`` holds, and over all lanes.

    None means that nothing is known. The bounds never read memory.
    """
    variables = frozenset(running)
    found: dict[Expr, Interval | None] = {}

    def varies(node: Expr) -> bool:
        return (
            bool(node.has & (Has.READ | Has.CHECKED)) or node.lanes > 1 or not variables.isdisjoint(node.free)
        )

    def of(node: Expr) -> Interval | None:
        return found.get(node) if varies(node) else Interval(node, node)

    def of_node(node: Expr) -> Interval | None:
        match node:
            case Lanes(count):
                return Interval(ZERO, fold.index(count - 1))
            case Checked(unchecked, extent):
                own = of(unchecked)
                passes = own and facts.proves((own.first >= 0) & (own.last < extent))
                return own if passes else Interval(ZERO, extent - 1)
            case Select(_, then, otherwise):
                a, b = of(then), of(otherwise)
                return union(a, b, facts) if a and b else None
            case Binary(operator, left, right):
                return _of_binary(operator, of(left), of(right), facts)
        if node in variables:
            low, high = (interval(edge, variables, facts) for edge in facts.ranges[node])
            return Interval(low.first, high.last) if low and high else None
        return None

    for node in post_order((index,), lambda node: node.dtype == index.dtype and varies(node)):
        found[node] = of_node(node)
    result = of(index)
    # Simplified without the facts, which hold only inside the loops that have just been left.
    return result and Interval(simplify(result.first), simplify(result.last))


def _of_binary(operator: str, a: Interval | None, b: Interval | None, facts: Facts) -> Interval | None:
    fixed = b is not None and b.first is b.last
    if operator == "%" and b and fixed and facts.proves(b.first >= 0):
        if a and facts.proves(simplify(a.first // b.first, facts) == simplify(a.last // b.first, facts)):
            return Interval(a.first % b.first, a.last % b.first)
        return Interval(ZERO, fold.maximum(b.first - 1, 0) if not facts.proves(b.first > 0) else b.first - 1)
    if a is None or b is None:
        return None
    match operator:
        case "+":
            return Interval(a.first + b.first, a.last + b.last)
        case "-":
            return Interval(a.first - b.last, a.last - b.first)
        case "min" | "max":
            return Interval(fold.binary(operator, a.first, b.first), fold.binary(operator, a.last, b.last))
        case "*" if not fixed and a.first is a.last:
            return _of_binary("*", b, a, facts)
        case "*" | "//" if fixed:
            ends = fold.binary(operator, a.first, b.first), fold.binary(operator, a.last, b.first)
            count = _multiple(simplify(a.last + 1), b.first) if operator == "//" and b.first.free else 0
            if count and facts.proves(b.first > 0):
                # The outer part of a fused loop, whose inner part has a symbolic extent.
                return Interval(simplify(ends[0], facts), fold.index(count - 1))
            if facts.proves(b.first >= 0):
                return Interval(*ends)
            return Interval(ends[1], ends[0]) if facts.proves(b.first <= 0) else None
        case "*" if facts.proves((a.first >= 0) & (b.first >= 0)):
            return Interval(a.first * b.first, a.last * b.last)
    return None


def _multiple(value: Expr, unit: Expr) -> int:
    """Return the number ``n`` for which ``value`` is ``n * unit``, or 0."""
    whole, part = poly.to_polynomial(value), poly.to_polynomial(unit)
    count = next((whole.get(term, 0) // scale for term, scale in part.items()), 0)
    return count if poly.as_constant(poly.add(whole, part, -count)) == 0 else 0


def union(a: Interval, b: Interval, facts: Facts) -> Interval:
    if all(
        x is y or _with_single_divisions(x) is _with_single_divisions(y) for x, y in zip(a, b, strict=True)
    ):
        return Interval(simplify(a.first, facts), simplify(a.last, facts))
    return Interval(
        simplify(fold.minimum(a.first, b.first), facts), simplify(fold.maximum(a.last, b.last), facts)
    )


def _with_single_divisions(index: Expr) -> Expr:
    """Write ``(a + b // 2) // 65`` as ``(2 * a + b) // 130``. An axis of a fused loop comes in both forms."""

    def rule(node: Expr) -> Expr | None:
        match node:
            case Binary("//", dividend, Const(outer)) if outer > 0:
                terms = poly.to_polynomial(dividend)
                for monomial, scale in terms.items():
                    match monomial:
                        case (Binary("//", inner, Const(first)) as quotient,) if scale == 1 and first > 0:
                            whole = poly.to_expr(poly.to_polynomial((dividend - quotient) * first + inner))
                            return Binary("//", whole, fold.index(first * outer))
        return None

    return rewrite(index, rule)


def constant_upper_bound(value: Expr, facts: Facts, limit: int = 2**20) -> int | None:
    """Return the least number in ``range(limit + 1)`` that ``value`` provably never exceeds."""
    known = poly.as_constant(poly.to_polynomial(value))
    if known is not None:
        return max(known, 0)
    quick = facts.span(value)[1]
    low, high = 0, int(min(max(quick, 0), limit)) if math.isfinite(quick) else limit
    if not facts.proves(value <= high):
        return None
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if facts.proves(value <= middle) else (middle + 1, high)
    return high
