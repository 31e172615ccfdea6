"""Show cheaply that each element of a buffer belongs to one iteration of a loop, and spare the search.

Schedules lay loop variables out as the digits of an index. If the same digit of the same index is the
loop's variable in every access, then two iterations never meet.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, TypeAlias

from tedsl.codegen.verify.intervals import Span
from tedsl.codegen.verify.search import Box, Search
from tedsl.codegen.verify.survey import Access
from tedsl.ir.expr import Binary, Expr, Has

Form: TypeAlias = dict[Any, int]
"""A sum of multiples of atoms, with the constant under None. An atom is a node or ``(form, divisor)``."""

_DEEPEST = 48


def has_one_owner(
    accesses: Sequence[Access], variable: Expr, fixed: Collection[Expr], search: Search
) -> bool:
    """Whether accesses that agree on the element and on ``fixed`` must agree on ``variable``."""
    for column in zip(*(access.indices for access in accesses), strict=True):
        if all(search.key(index) is variable for index in column):
            return True
    shared: set[Hashable] | None = None
    for indices, place in dict.fromkeys((access.indices, access.spot.place) for access in accesses):
        reader = _Reader(search, search.region(place).box, frozenset(fixed))
        forms = [reader.form(index) for index in indices]
        flat: Form = {}
        for form, extent in zip(forms, accesses[0].buffer.shape, strict=True):
            flat = _sum(form, flat, search.span(extent, {})[1])
        digits = (reader.digit(form, variable) for form in (*forms, flat))
        found: set[Hashable] = {(k, digit) for k, digit in enumerate(digits) if digit}
        shared = found if shared is None else shared & found
        if not shared:
            return False
    return True


def _sum(left: Form, right: Form, scale: int) -> Form:
    total = dict(left)
    for atom, coefficient in right.items():
        total[atom] = total.get(atom, 0) + scale * coefficient
    return {atom: coefficient for atom, coefficient in total.items() if coefficient}


class _Reader:
    def __init__(self, search: Search, box: Box, fixed: frozenset[Expr]) -> None:
        self.search, self.box, self.fixed = search, box, fixed
        self.forms: dict[Expr, Form] = {}

    def form(self, node: Expr, depth: int = 0) -> Form:
        if node not in self.forms:
            self.forms[node] = self._expand(node, depth + 1)
        return self.forms[node]

    def _expand(self, node: Expr, depth: int) -> Form:
        if not node.has & (Has.AXIS | Has.READ):
            low, high = self.search.span(node, {})
            return _sum({}, {None: low}, 1) if low == high else {node: 1}
        if not isinstance(node, Binary) or depth > _DEEPEST:
            return {self.search.key(node): 1}
        left, right = self.form(node.left, depth), self.form(node.right, depth)
        if node.operator in ("+", "-"):
            return _sum(left, right, 1 if node.operator == "+" else -1)
        if node.operator == "*" and left.keys() <= {None}:
            left, right = right, left
        number = right.get(None, 0) if right.keys() <= {None} else None
        if node.operator == "*" and number is not None:
            return _sum({}, left, number)
        if node.operator in ("//", "%") and number and number > 0:
            # Writing a % b as a - b * (a // b) lets the two halves of a fused loop cancel in an offset.
            quotient = _quotient(left, number)
            return quotient if node.operator == "//" else _sum(left, quotient, -number)
        return {node: 1}

    def digit(self, form: Form, variable: Expr) -> Hashable | None:
        """Describe how to read ``variable`` off the value of ``form``, if it can be."""
        stride = abs(form.get(variable, 0))
        if not stride:
            return None
        still, period = {}, 0
        low = high = form.get(None, 0)
        for atom, coefficient in form.items():
            if atom is None or atom is variable:
                continue
            if self._is_fixed(atom):
                still[atom] = coefficient
            elif abs(coefficient) > stride:
                period = math.gcd(period, coefficient)
            else:
                ends = [coefficient * end for end in self._span(atom)]
                low, high = low + min(ends), high + max(ends)
        first, last = self.box.get(variable, (0, 0))
        if high - low >= stride or (period and (last - first + 1) * stride > period):
            return None
        start = low // stride * stride if low // stride == high // stride else low
        return form[variable], start, period, first, frozenset(still.items())

    def _is_fixed(self, atom: Any) -> bool:
        if isinstance(atom, tuple):
            return all(part is None or self._is_fixed(part) for part, _ in atom[0])
        if atom.has & Has.READ or atom.lanes > 1:
            return False
        return all(not v.has & Has.AXIS or self.search.key(v) in self.fixed for v in atom.free)

    def _span(self, atom: Any) -> Span:
        if not isinstance(atom, tuple):
            return (1, 1) if atom is None else self.search.span(atom, self.box)
        ends = [[coefficient * end for end in self._span(part)] for part, coefficient in atom[0]]
        return sum(map(min, ends)) // atom[1], sum(map(max, ends)) // atom[1]


def _quotient(form: Form, divisor: int) -> Form:
    if divisor == 1:
        return form
    if len(form) == 1:
        ((atom, coefficient),) = form.items()
        if isinstance(atom, tuple) and coefficient == 1:
            return {(atom[0], atom[1] * divisor): 1}
    return {(frozenset(form.items()), divisor): 1}
