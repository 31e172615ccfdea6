"""Tests such as ``j <= i``, which cut a large share of the iterations out of two long loops."""

from __future__ import annotations

from tedsl.ir.expr import Expr, Has
from tedsl.ir.facts import Facts, slack
from tedsl.ir.polynomial import to_expr

_LEAST_SPAN = 48
"""A shorter loop is a window, or lies within a tile or two."""


def diagonal_margin(test: Expr, facts: Facts) -> Expr | None:
    """For a test of two long ranges of indices, return what is at least 0 exactly where it holds."""
    margin = None if test.has & (Has.READ | Has.CHECKED) else slack(test)
    if margin is None:
        return None
    varying = {term: scale for term, scale in margin.items() if any(atom.has & Has.AXIS for atom in term)}
    for sign in 1, -1:
        side = {term: scale for term, scale in varying.items() if scale * sign > 0}
        ranges = (facts.span(each) for each in to_expr(side).free)
        low, high = facts.span(to_expr(side))
        if max(high - low, max((last - first for first, last in ranges), default=0)) < _LEAST_SPAN:
            return None
    return to_expr(margin)
