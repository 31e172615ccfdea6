"""Invert the index map of an access: find the points of a loop that touch a given element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tedsl.analysis.footprint import flattened
from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.expr import ONE, TRUE, ZERO, Axis, Binary, Const, Expr, Has, Range
from tedsl.ir.facts import Facts
from tedsl.ir.interval import interval
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import rewrite, substitute, substitute_all

_Equation = tuple[Expr, Expr]
"""A side that is known, and one in terms of the loop's axes."""


@dataclass(eq=False)
class Inverse:
    """The points are ``solution``, for each value of ``summed``, where all the conditions hold.

    ``bounds`` keep the solution inside the loop. ``matches`` may read data, and so must come after
    the guards of the access.
    """

    solution: dict[Expr, Expr] = field(default_factory=dict)
    summed: list[Axis] = field(default_factory=list)
    bounds: list[Expr] = field(default_factory=list)
    matches: list[Expr] = field(default_factory=list)


def invert(indices: Sequence[Expr], element: Sequence[Axis], loop: Sequence[Axis]) -> Inverse:
    """Solve ``indices == element`` for the axes of ``loop``.

    A match that still depends on a summed axis, as in a gather, is one that could not be solved.
    """
    unknown = dict.fromkeys(loop)
    solution: dict[Expr, Expr] = {axis: axis.dom.min for axis in loop if axis.extent is ONE}
    equations = []
    for axis, index in zip(element, indices, strict=True):
        covers = isinstance(index, Axis) and index.dom.min is ZERO and index.extent is axis.extent
        if covers and index in unknown and index not in solution:
            solution[index] = axis
        elif not (axis.extent is ONE and index is ZERO):
            equations.append((axis, index))
    inverse = Inverse(solution, [axis for axis in loop if axis not in solution])
    if equations:
        _Solver(inverse, element).solve([(axis, substitute(index, solution)) for axis, index in equations])
    return inverse


class _Solver:
    def __init__(self, inverse: Inverse, element: Sequence[Axis]) -> None:
        self.inverse = inverse
        self.unknown = dict.fromkeys(inverse.summed)
        self.outside = Facts().over(element)
        self.pending: list[_Equation] = []
        self.bounds: list[Expr] = []

    @property
    def facts(self) -> Facts:
        return self.outside.over(self.unknown)

    def solve(self, equations: Sequence[tuple[Axis, Expr]]) -> None:
        self.pending = self._flattened(equations)
        while self._step():
            pass
        inverse = self.inverse
        inverse.summed = list(self.unknown)
        inverse.solution = dict(
            zip(inverse.solution, simplify_all(list(inverse.solution.values()), self.outside), strict=True)
        )
        bounds = simplify_all(self.bounds, self.outside)
        facts = self.facts
        joined = fold.conjunction(bound for bound in bounds if not facts.proves(bound))
        inverse.bounds = [] if joined is TRUE else [joined]
        matches = (known == side for known, side in self.pending)
        inverse.matches = [
            match if match.has & (Has.READ | Has.CHECKED) else simplify(match, self.outside)
            for match in matches
        ]

    def _flattened(self, equations: Sequence[tuple[Axis, Expr]]) -> list[_Equation]:
        """Join the quotients and remainders of a reshape into one equation on the flat position."""
        digits = [(axis, index) for axis, index in equations if _divides(index) and not _on_data(index)]
        extents = [axis.extent for axis, _ in digits]
        known, side = (flattened([digit[k] for digit in digits], extents) for k in (0, 1))
        side = poly.to_expr(poly.to_polynomial(rewrite(side, self._without_remainders)))
        if len(digits) < 2 or _divides(side):
            return list(equations)
        joined = {axis for axis, _ in digits}
        return [(known, side), *((axis, index) for axis, index in equations if axis not in joined)]

    def _without_remainders(self, node: Expr) -> Expr | None:
        match node:
            case Binary("%", dividend, divisor):
                return dividend - self._quotient(dividend, divisor) * divisor
            case Binary("//", dividend, divisor):
                return self._quotient(dividend, divisor)
        return None

    def _quotient(self, dividend: Expr, divisor: Expr) -> Expr:
        facts = self.facts
        match simplify(dividend, facts):
            case Binary("//", inner, first) if facts.proves(first >= 0) and facts.proves(divisor >= 0):
                return simplify(inner // (first * divisor), facts)
        return simplify(dividend // divisor, facts)

    def _step(self) -> bool:
        """Make progress on one equation, trying first those with the fewest unknowns."""
        order = sorted(range(len(self.pending)), key=lambda k: len(self._unknowns(self.pending[k][1])))
        for position in order:
            known, side = self.pending[position]
            if self._unknowns(side) and not _on_data(side):
                others = self.pending
                self.pending = others[:position] + others[position + 1 :]
                if self._solve_linear(known, side) or self._undivide(known, side):
                    return True
                self.pending = others
        return False

    def _unknowns(self, side: Expr) -> list[Axis]:
        return [axis for axis in self.unknown if axis in side.free]

    def _solve_linear(self, known: Expr, side: Expr) -> bool:
        facts = self.facts
        lines = {axis: poly.linear_in(side, axis) for axis in self._unknowns(side)}
        slopes = {axis: line for axis, line in lines.items() if line and not line[0].has & Has.AXIS}
        if len(slopes) < len(lines):
            return False
        offset = simplify(substitute(side, dict.fromkeys(slopes, ZERO)))
        for axis, (slope, rest) in slopes.items():
            # In `i * width + j` with `j < width`, both are digits of the known side.
            low = simplify(rest - offset)
            if len(slopes) > 1 and facts.proves((low >= 0) & (low < slope)):
                self.pending.append(((known - offset) % slope, low))
                self._assign(axis, (known - offset) // slope)
                return True
        steady = [axis for axis, (slope, _) in slopes.items() if facts.proves(slope != 0)]
        if not steady:
            return False
        # What is left is summed over, so solve for the longest axis.
        axis = max(steady, key=lambda each: each.extent.value if isinstance(each.extent, Const) else math.inf)
        slope, rest = slopes[axis]
        distance = known - rest
        if isinstance(slope, Const) and slope.value < 0:
            slope, distance = -slope, rest - known
        self.bounds.append(distance % slope == 0)
        self._assign(axis, distance // slope)
        return True

    def _undivide(self, known: Expr, side: Expr) -> bool:
        """Solve a repeat or a wrap-around, by summing over the part that the division dropped."""
        facts = self.facts
        if not (isinstance(side, Binary) and side.operator in ("//", "%")):
            return False
        dividend, divisor = side.operands
        if divisor.has & Has.AXIS or _divides(dividend) or not facts.proves(divisor > 0):
            return False
        if side.operator == "//":
            part = Axis("r", Range(ZERO, divisor), "reduce")
            whole = known * divisor
        else:
            periods = interval(dividend // divisor, [*self.unknown], facts)
            if periods is None or (periods.first.has | periods.last.has) & Has.AXIS:
                return False
            part = Axis(
                "period", Range(ZERO, simplify(fold.maximum(periods.last - periods.first + 1, 0))), "reduce"
            )
            whole = known + periods.first * divisor
            self.bounds.append((known >= 0) & (known < divisor))
        self.unknown[part] = None
        self.pending.append((whole, dividend - (part if side.operator == "//" else part * divisor)))
        return True

    def _assign(self, axis: Axis, value: Expr) -> None:
        del self.unknown[axis]
        solution, moved = self.inverse.solution, {axis: value}
        solution.update(zip(solution, substitute_all(list(solution.values()), moved), strict=True))
        solution[axis] = value
        self.pending = [(known, substitute(side, moved)) for known, side in self.pending]
        self.bounds = [*substitute_all(self.bounds, moved), value >= axis.dom.min]
        self.bounds.append(value < axis.dom.min + axis.extent)


def _on_data(index: Expr) -> bool:
    return bool(index.has & (Has.READ | Has.CHECKED))


def _divides(index: Expr) -> bool:
    return any(
        isinstance(atom, Binary) and atom.operator in ("//", "%") and atom.has & Has.AXIS
        for atom in poly.atoms(poly.to_polynomial(index))
    )
