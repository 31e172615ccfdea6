"""Evaluate integer and boolean expressions on intervals. On single values the result is exact.

A boolean is an interval within ``(0, 1)``. What is unknown, a float comparison for one, is the
whole range of its type.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tedsl.ir.dtypes import BOOL, FLOATS, integer_range
from tedsl.ir.expr import Binary, Call, Cast, Const, Expr, Load, Select
from tedsl.ir.fold import conjuncts
from tedsl.ir.walk import post_order

Span: TypeAlias = tuple[int, int]
"""The least and the greatest value."""

NO, MAYBE, YES = (0, 0), (0, 1), (1, 1)


def _product(a: Span, b: Span) -> Span:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


def _quotient(a: Span, b: Span) -> Span:
    if b[0] <= 0 <= b[1]:
        largest = 0 if b == NO else max(-a[0], a[1])
        return -largest, largest
    corners = a[0] // b[0], a[0] // b[1], a[1] // b[0], a[1] // b[1]
    return min(corners), max(corners)


def _remainder(a: Span, b: Span) -> Span:
    if b[0] == b[1] != 0 and a[0] // b[0] == a[1] // b[0]:
        return a[0] % b[0], a[1] % b[0]
    return min(b[0] + 1, 0), max(b[1] - 1, 0)


def _equal(a: Span, b: Span) -> Span:
    return NO if a[1] < b[0] or b[1] < a[0] else YES if a[0] == a[1] == b[0] == b[1] else MAYBE


def negated(a: Span) -> Span:
    return 1 - a[1], 1 - a[0]


_OPERATORS: dict[str, Callable[[Span, Span], Span]] = {
    "+": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "-": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "*": _product,
    "//": _quotient,
    "%": _remainder,
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "<": lambda a, b: (int(a[1] < b[0]), int(a[0] < b[1])),
    "<=": lambda a, b: (int(a[1] <= b[0]), int(a[0] <= b[1])),
    "==": _equal,
    "!=": lambda a, b: negated(_equal(a, b)),
}
_BITWISE: dict[str, Callable[[int, int], int]] = {"&": int.__and__, "|": int.__or__, "^": int.__xor__}


def _bitwise(node: Binary, a: Span, b: Span) -> Span | None:
    exact = _BITWISE.get(node.operator)
    if exact and ((a[0] == a[1] and b[0] == b[1]) or (node.dtype == BOOL and node.operator != "^")):
        return exact(a[0], b[0]), exact(a[1], b[1])
    if node.operator == "&" and max(a[0], b[0]) >= 0:
        return 0, min(side[1] for side in (a, b) if side[0] >= 0)
    if node.operator in ("<<", ">>") and 0 <= b[0] <= b[1] < 64:
        return (_product if node.operator == "<<" else _quotient)(a, (2 ** b[0], 2 ** b[1]))
    return None


def _apply(node: Expr, spans: dict[Expr, Span], leaf: Callable[[Expr], Span | None]) -> Span | None:
    kind = type(node)
    if kind is Binary:
        assert isinstance(node, Binary)
        if node.left.dtype in FLOATS:
            return None
        a, b, rule = spans[node.left], spans[node.right], _OPERATORS.get(node.operator)
        return rule(a, b) if rule else _bitwise(node, a, b)
    if not node.operands:
        return (int(node.value), int(node.value)) if isinstance(node, Const) else leaf(node)
    match node:
        case Select(condition, then, otherwise):
            return _choice(spans[condition], narrowed(then, condition, spans), spans[otherwise])
        case Load(_, _, mask):
            held = leaf(node)
            return held and _choice(spans[mask], held, NO)
        case Cast(dtype, value) if value.dtype not in FLOATS:
            return negated(_equal(spans[value], NO)) if dtype == BOOL else spans[value]
        case Call("not", (value,)) if node.dtype == BOOL:
            return negated(spans[value])
        case Call("negate" | "abs" as function, (value,)):
            low, high = spans[value]
            return (-high, -low) if function == "negate" else (max(low, -high, 0), max(-low, high))
    return None


def narrowed(value: Expr, condition: Expr, spans: dict[Expr, Span]) -> Span:
    """Return the interval of ``value`` where ``condition`` holds, which may compare it with something."""
    low, high = spans[value]
    for part in conjuncts(condition):
        if isinstance(part, Binary) and part.operator in ("<", "<=", "=="):
            gap, equal = int(part.operator == "<"), part.operator == "=="
            if part.left is value or (equal and part.right is value):
                high = min(high, spans[part.right if part.left is value else part.left][1] - gap)
            if part.right is value or (equal and part.left is value):
                low = max(low, spans[part.left if part.right is value else part.right][0] + gap)
    return (low, high) if low <= high else spans[value]


def _choice(condition: Span, a: Span, b: Span) -> Span:
    return a if condition[0] else b if not condition[1] else (min(a[0], b[0]), max(a[1], b[1]))


class Evaluator:
    """``leaf`` gives the interval of a variable, an address or a load, if it knows one."""

    def __init__(self) -> None:
        self._orders: dict[Expr, list[Expr]] = {}

    def order(self, root: Expr) -> list[Expr]:
        if root not in self._orders:
            self._orders[root] = post_order((root,), lambda node: node.dtype not in FLOATS)
        return self._orders[root]

    def span(self, root: Expr, spans: dict[Expr, Span], leaf: Callable[[Expr], Span | None]) -> Span:
        """Return the interval of ``root``. ``spans`` holds those that are known, and gets the new ones."""
        if root not in spans:
            for node in self.order(root):
                if node not in spans:
                    found, whole = _apply(node, spans, leaf), integer_range(node.dtype)
                    # Arithmetic wraps, so a result that leaves its type could be anything.
                    spans[node] = found if found and whole[0] <= found[0] and found[1] <= whole[1] else whole
        return spans[root]
