"""Prove inequalities between indices, from the ranges of variables and the conditions that hold."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

from tedsl.ir import polynomial as poly
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import FLOATS, INDEX, integer_range
from tedsl.ir.examples import Example, Unknown
from tedsl.ir.expr import (
    FALSE,
    TRUE,
    Address,
    Axis,
    Binary,
    Call,
    Cast,
    Checked,
    Const,
    Expr,
    Lanes,
    Role,
    Select,
    Var,
)
from tedsl.ir.fold import conjuncts
from tedsl.ir.polynomial import Polynomial, to_polynomial
from tedsl.ir.spans import EVERYTHING, Span, binary_span, hull, product

_STEPS = 120
"""How many eliminations one proof may try. Giving up is always safe."""
_DEEPEST = 40
_EXAMPLES = 6


class Facts:
    """What is known at one place in a program. Immutable: each method that adds to it returns a copy."""

    def __init__(self) -> None:
        self.ranges: dict[Expr, tuple[Expr, Expr]] = {}
        """Each variable's first and last value, outermost variable first."""
        self._nonnegative: tuple[Polynomial, ...] = ()
        self._conditions: frozenset[Expr] = frozenset()
        self._spans: dict[Expr, Span] = {}
        self._ranks: dict[Expr, tuple[int, int]] = {}
        self._proofs: dict[Expr, bool] = {}
        self._steps = 0
        self._depth = 0
        self.simplified: dict[Expr, Expr] = {}
        """The simplifier's memo, which is valid exactly as long as these facts."""

    def _copy(self) -> Facts:
        other = Facts()
        other.ranges, other._nonnegative, other._conditions = self.ranges, self._nonnegative, self._conditions
        return other

    def within(self, variable: Var, begin: Expr, end: Expr) -> Facts:
        """Add that ``begin <= variable < end``, and hence that the range is not empty."""
        other = self._copy()
        other.ranges = {**self.ranges, variable: (begin, end - 1)}
        length = poly.add(to_polynomial(end), to_polynomial(begin), -1)
        if poly.as_constant(length) is None:
            positive = [length]
            if len(length) == 1:
                ((factors, scale),) = length.items()
                if scale > 0 and all(self._span(factor)[0] >= 0 for factor in factors):
                    positive = [{(factor,): 1} for factor in factors]
            other._nonnegative += tuple(poly.add(each, {(): -1}) for each in positive)
        return other

    def over(self, axes: Iterable[Axis]) -> Facts:
        for axis in axes:
            self = self.within(axis, axis.dom.min, axis.dom.min + axis.extent)
        return self

    def assuming(self, condition: Expr) -> Facts:
        if condition is TRUE:
            return self
        other = self._copy()
        pending = conjuncts(condition)
        while pending:
            part = pending.pop()
            other._conditions |= {part}
            match part:
                case Call("not", (Binary("|", a, b),)):
                    pending += conjuncts(~a) + conjuncts(~b)
                case Select(first, second, Const(False)):
                    pending += conjuncts(first) + conjuncts(second)
                case Binary("!=", a, b) if a.dtype == INDEX:
                    pending += [x < y for x, y in ((a, b), (b, a)) if self.proves(x <= y)]
                case Binary("==", a, b) if a.dtype == INDEX:
                    pending += [a <= b, b <= a]
                case _ if (margin := slack(part)) is not None:
                    other._nonnegative += (margin,)
        return other

    def span(self, value: Expr) -> Span:
        """Return numbers that bound an index, perhaps infinite. Quick, and blind to conditions."""
        return self._polynomial_span(to_polynomial(value))

    def proves(self, condition: Expr) -> bool:
        """Whether ``condition`` certainly holds."""
        if isinstance(condition, Const):
            return bool(condition.value)
        if condition not in self._proofs:
            self._proofs[condition] = False
            self._depth += 1
            self._proofs[condition] = self._depth < _DEEPEST and self._prove(condition)
            self._depth -= 1
        return self._proofs[condition]

    def _prove(self, condition: Expr) -> bool:
        if condition in self._conditions:
            return True
        match condition:
            case Binary("&"):
                return all(self.proves(part) for part in conjuncts(condition))
            case Binary("|", a, b):
                return self.proves(a) or self.proves(b)
            case Call("not", (Binary("&", a, b),)):
                return self.proves(~a) or self.proves(~b)
            case Call("not", (Binary("|", a, b),)):
                return self.proves(~a) and self.proves(~b)
            case Binary("==", a, b) if a.dtype == INDEX:
                return self.proves(a <= b) and self.proves(b <= a)
            case Binary("!=", a, b) if a.dtype == INDEX:
                return self.proves(a < b) or self.proves(b < a)
        margin = slack(condition)
        return margin is not None and self.is_nonnegative(margin)

    def decide(self, condition: Expr) -> Expr:
        """Return TRUE or FALSE if either can be proved, and otherwise ``condition``."""
        return TRUE if self.proves(condition) else FALSE if self.proves(~condition) else condition

    def is_nonnegative(self, value: Polynomial) -> bool:
        outer, self._steps = self._steps, _STEPS
        result = self._eliminate(value)
        self._steps = outer
        return result

    def _eliminate(self, value: Polynomial) -> bool:
        """Fourier-Motzkin, one branch at a time: replace the innermost atom by each of its bounds."""
        low, high = self._polynomial_span(value)
        if low >= 0 or high < 0 or self._steps <= 0:
            return low >= 0
        if self._is_refuted(value):
            return False
        self._steps -= 1
        if any(poly.as_constant(rest := poly.add(value, fact, -1)) is not None and rest.get((), 0) >= 0
               for fact in self._nonnegative):  # fmt: skip
            return True
        atom = max(poly.atoms(value), key=self._rank)
        slope, rest = poly.factor_out(value, atom)
        if atom in poly.atoms(slope):
            return False
        rising = self._eliminate(slope)
        if not rising and not self._eliminate(poly.add({}, slope, -1)):
            return False

        def holds_at(bound: Polynomial, scale: Polynomial) -> bool:
            # scale * atom is beyond bound, and an integer above -1 is at least 0.
            scaled = poly.add(poly.multiply(scale, rest), poly.multiply(slope, bound))
            return self._eliminate(poly.add(poly.add(scaled, scale), {(): -1}))

        if any(holds_at(bound, scale) for bound, scale in self._bounds(atom, rising)):
            return True
        match atom:
            case Binary("min" | "max", a, b):
                return all(holds_at(to_polynomial(side), {(): 1}) for side in (a, b))
            case Select(condition, a, b) if self._depth < 4:
                for holds, side in (condition, a), (~condition, b):
                    branch = self.assuming(holds)
                    branch._depth = self._depth + 1
                    if not branch.is_nonnegative(poly.add(rest, poly.multiply(slope, to_polynomial(side)))):
                        return False
                return True
        return False

    @cached_property
    def _examples(self) -> list[Example]:
        """Points at which all the facts hold."""
        found = []
        for number in range(_EXAMPLES):
            example = Example(self.ranges, number)
            with contextlib.suppress(Unknown):
                if all(example.value(fact) >= 0 for fact in self._nonnegative):
                    found.append(example)
        return found

    def _is_refuted(self, value: Polynomial) -> bool:
        try:
            return any(example.value(value) < 0 for example in self._examples)
        except Unknown:
            return False

    def _bounds(self, atom: Expr, lower: bool) -> Iterator[tuple[Polynomial, Polynomial]]:
        """Yield ``(bound, scale)``, where ``scale > 0`` and ``bound`` bounds ``scale * atom``."""
        one = poly.constant(1)
        for fact in self._nonnegative:
            slope, rest = poly.factor_out(fact, atom)
            scale = poly.as_constant(slope)
            if scale and (scale > 0) == lower and max(poly.atoms(fact), key=self._rank) is atom:
                yield poly.add({}, rest, -1 if lower else 1), {(): abs(scale)}
        match atom:
            case Var() if atom in self.ranges:
                yield to_polynomial(self.ranges[atom][0 if lower else 1]), one
                return
            case Binary("//", a, b) if self.proves(b > 0):
                yield to_polynomial(a - b + 1 if lower else a), to_polynomial(b)
            case Binary("%", a, b) if self.proves(b > 0):
                yield ({} if lower else to_polynomial(b - 1)), one
                if not lower and self.proves(a >= 0):
                    yield to_polynomial(a), one
                yield to_polynomial(a - (a // b) * b), one
                return
            case Binary("min" | "max" as operator, a, b) if (operator == "max") == lower:
                yield to_polynomial(a), one
                yield to_polynomial(b), one
            case Checked(_, extent) if not lower:
                yield to_polynomial(extent - 1 if self.proves(extent > 0) else extent), one
        edge = self._span(atom)[0 if lower else 1]
        if math.isfinite(edge):
            yield poly.constant(int(edge)), one

    def _rank(self, atom: Expr) -> tuple[int, int]:
        """Inner variables rank above outer ones and sizes, and an atom above those that it contains."""
        if atom not in self._ranks:
            depth = max((k for k, variable in enumerate(self.ranges) if variable in atom.free), default=-1)
            if atom.lanes > 1:
                depth = len(self.ranges)
            self._ranks[atom] = (depth, -1 if type(atom) is Lanes else atom.serial)
        return self._ranks[atom]

    def _polynomial_span(self, value: Polynomial) -> Span:
        total_low: Any = 0
        total_high: Any = 0
        for monomial, coefficient in value.items():
            low: Any = coefficient
            high: Any = coefficient
            for atom in monomial:
                low, high = product((low, high), self._span(atom))
            total_low, total_high = total_low + low, total_high + high
        return total_low, total_high

    def _span(self, atom: Expr) -> Span:
        if atom not in self._spans:
            self._spans[atom] = EVERYTHING
            if self._depth < _DEEPEST:
                self._depth += 1
                self._spans[atom] = self._find_span(atom)
                self._depth -= 1
        return self._spans[atom]

    def _find_span(self, atom: Expr) -> Span:
        match atom:
            case Var() if atom in self.ranges:
                first, last = self.ranges[atom]
                return self.span(first)[0], self.span(last)[1]
            case Var(role=Role.SIZE) | Address():
                return 0, math.inf
            case Lanes(count):
                return 0, count - 1
            case Checked(_, extent):
                return 0, max(self.span(extent)[1] - 1, 0)
            case Cast(_, value) if value.dtype not in FLOATS and value.dtype != "uint64":
                return integer_range(value.dtype)
            case Select(_, a, b):
                return hull(self.span(a), self.span(b))
            case Binary("min" | "max" | "//" | "%" | "&" as operator, a, b):
                return binary_span(operator, self.span(a), self.span(b))
        return EVERYTHING


def slack(condition: Expr) -> Polynomial | None:
    """For ``<`` or ``<=`` on indices, return what is at least 0 exactly when it holds."""
    match condition:
        case Binary("<" | "<=" as operator, left, right) if left.dtype == INDEX:
            difference = poly.add(to_polynomial(right), to_polynomial(left), -1)
            return poly.add(difference, {(): -1}) if operator == "<" else difference
    return None
