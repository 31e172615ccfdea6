"""Turn a condition on each lane of a vector into one on the whole vector."""

from __future__ import annotations

from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.expr import FALSE, ZERO, Const, Expr, Lanes
from tedsl.ir.facts import Facts, slack
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import rewrite_all


def extreme_lanes(condition: Expr) -> tuple[Expr, Expr] | None:
    """For an inequality that is linear in the lanes, return it where it is tightest, and where loosest."""
    lanes, margin = Lanes(condition.lanes), slack(condition)
    line = None if margin is None else poly.linear_in(poly.to_expr(margin), lanes)
    if line is None or not isinstance(slope := line[0], Const):
        return None
    first, last = (
        rewrite_all((condition,), None, lambda node: node.lanes > 1, {lanes: lane})[0]
        for lane in (ZERO, fold.index(lanes.count - 1))
    )
    return (first, last) if slope.value > 0 else (last, first)


def in_all_lanes(mask: Expr, facts: Facts) -> Expr:
    """Return when ``mask`` holds in every lane, or FALSE if that is not known."""
    tests = []
    for part in fold.conjuncts(mask):
        extremes = extreme_lanes(part) if part.lanes > 1 else (part, part)
        if extremes is None:
            return FALSE
        tests.append(extremes[0])
    return facts.decide(fold.conjunction(simplify_all(tests, facts)))


def is_uniform(condition: Expr, facts: Facts) -> bool:
    """Whether an inequality holds in all lanes or in none, as when a row is made of whole vectors."""
    margins = [slack(each) for each in extreme_lanes(condition) or ()]
    vectors = {simplify(poly.to_expr(each) // condition.lanes, facts) for each in margins if each is not None}
    return len(vectors) == 1 and None not in margins
