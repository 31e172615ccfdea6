"""Where the tests of an index hold: the regions that a concatenation, a pad or a slice's gradient has."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Binary, Expr, Has, Var
from tedsl.ir.facts import Facts, slack
from tedsl.ir.interval import interval
from tedsl.ir.simplify import simplify


class Boundary(NamedTuple):
    """A test is ``before`` while ``position < first``, and ``after`` once ``position > last``.

    In between, its outcome is ``within``: None if it differs from lane to lane.
    """

    position: Expr
    first: int
    last: int
    before: bool
    within: bool | None
    after: bool

    def outcome(self, low: float, high: float) -> bool | None:
        """Return what the test gives wherever ``low <= position <= high``, if that is one thing."""
        if high < self.first:
            return self.before
        if low > self.last:
            return self.after
        return self.within if self.first <= low and high <= self.last else None

    def divides(self, low: float, high: float) -> bool:
        """Whether a region ends between ``low`` and ``high``."""
        return low < self.first <= high or low <= self.last < high


def is_index_test(node: Expr) -> bool:
    return (
        isinstance(node, Binary)
        and node.operator in ("<", "<=", "==", "!=")
        and node.left.dtype == INDEX
        and not node.has & (Has.READ | Has.CHECKED)
    )


def boundary(test: Expr, lanes: Collection[Expr], facts: Facts) -> Boundary | None:
    """Describe an index test by a position that is the same for all values of ``lanes``.

    Tests that differ only by constants and a scale get the same position.
    """
    assert isinstance(test, Binary)
    margin = slack(test)
    value = test.left - test.right if margin is None else poly.to_expr(margin)
    covered = interval(simplify(value, facts), lanes, facts)
    if covered is None:
        return None
    terms = poly.to_polynomial(covered.first)
    width = poly.as_constant(poly.add(poly.to_polynomial(covered.last), terms, -1))
    varying = {monomial: scale for monomial, scale in terms.items() if monomial}
    if width is None or not varying:
        return None
    leading = max(varying, key=lambda monomial: [atom.serial for atom in monomial])
    rising, step = varying[leading] > 0, math.gcd(*varying.values())
    position = poly.to_expr({each: scale // (step if rising else -step) for each, scale in varying.items()})
    # The value, or its negation if it falls, lies between step * position + least and that plus width.
    least = terms.get((), 0) if rising else -terms.get((), 0) - width
    if margin is None:
        equal = test.operator == "=="
        first, last = -((least + width) // step), -least // step
        return Boundary(position, first, last, not equal, None if width else equal, not equal)
    least -= not rising  # -value <= 0 is the opposite of -value - 1 >= 0.
    return Boundary(position, -((least + width) // step), -(least // step) - 1, not rising, None, rising)


def solve_for(condition: Expr, variable: Var) -> tuple[bool, Expr] | None:
    """Return ``(True, begin)`` if the condition is ``variable >= begin``, ``(False, end)`` if ``< end``."""
    margin = slack(condition)
    if margin is None:
        return None
    slope, rest = poly.factor_out(margin, variable)
    step = poly.as_constant(slope)
    if not step or any(variable in atom.free for atom in poly.atoms(rest)):
        return None
    offset = poly.to_expr(rest)
    return (True, fold.ceil_divide(-offset, step)) if step > 0 else (False, offset // -step + 1)
