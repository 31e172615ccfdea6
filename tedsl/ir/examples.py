"""Concrete values for the variables at some place, which refute a false claim faster than a search fails."""

from __future__ import annotations

from collections.abc import Mapping

from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Binary, Const, Expr, Lanes, Role, Var
from tedsl.ir.polynomial import Polynomial, to_polynomial
from tedsl.ir.signature import SIZE_OPERATORS

_SIZES = (1001, 1, 4099, 64, 2, 37, 2**20 + 1, 5)
_DEEPEST = 40


class Unknown(Exception):
    """The value depends on memory or on a variable with no range, or some range is empty."""


class Example:
    """The ``number``-th point of ``ranges``: the first corner, the last, and then mixtures."""

    def __init__(self, ranges: Mapping[Expr, tuple[Expr, Expr]], number: int) -> None:
        self._ranges, self._number = ranges, number
        self._values: dict[Expr, int] = {}
        self._draws = 0

    def value(self, polynomial: Polynomial, depth: int = 0) -> int:
        total = 0
        for monomial, term in polynomial.items():
            for atom in monomial:
                if atom not in self._values:
                    self._values[atom] = self._atom(atom, depth + 1)
                term *= self._values[atom]
            total += term
        return total

    def _atom(self, atom: Expr, depth: int) -> int:
        if depth > _DEEPEST or atom.dtype != INDEX:
            raise Unknown
        match atom:
            case Var() if atom in self._ranges:
                first, last = self._ranges[atom]
                return self._between(self._of(first, depth), self._of(last, depth))
            case Var(role=Role.SIZE):
                return _SIZES[self._draw() % len(_SIZES)]
            case Lanes(count):
                return self._between(0, count - 1)
            case Binary("//" | "%" | "min" | "max" as operator, left, right):
                return SIZE_OPERATORS[operator](self._of(left, depth), self._of(right, depth))
        raise Unknown

    def _of(self, index: Expr, depth: int) -> int:
        return index.value if type(index) is Const else self.value(to_polynomial(index), depth)

    def _between(self, first: int, last: int) -> int:
        if last < first:
            raise Unknown
        middle = first + self._draw() % (last - first + 1)
        return (first, last, middle)[self._number if self._number < 2 else self._draw() % 3]

    def _draw(self) -> int:
        """A fixed pseudo-random sequence, so that a proof takes the same course in every process."""
        self._draws += 1
        return (self._draws * 2654435761 + self._number * 40503) ** 2 >> 17
