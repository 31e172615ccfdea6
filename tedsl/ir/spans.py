"""Interval arithmetic on whole numbers, which never wrap here. An end may be infinite."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

Span: TypeAlias = tuple[Any, Any]
"""The least and the greatest value."""

EVERYTHING: Span = (-math.inf, math.inf)


def hull(a: Span, b: Span) -> Span:
    return min(a[0], b[0]), max(a[1], b[1])


def product(a: Span, b: Span) -> Span:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient(dividend: Any, divisor: Any) -> Any:
    if math.isinf(dividend):
        return dividend
    return -(dividend < 0) if math.isinf(divisor) else dividend // divisor


def binary_span(operator: str, a: Span, b: Span) -> Span:
    """Bound an operator of ``Binary`` on integers."""
    match operator:
        case "+":
            return a[0] + b[0], a[1] + b[1]
        case "-":
            return a[0] - b[1], a[1] - b[0]
        case "*":
            return product(a, b)
        case "min" | "max":
            pick = min if operator == "min" else max
            return pick(a[0], b[0]), pick(a[1], b[1])
        case "//" if b[0] > 0 or b[1] < 0:
            a, b = (a, b) if b[0] > 0 else ((-a[1], -a[0]), (-b[1], -b[0]))
            corners = [_quotient(x, y) for x in a for y in b]
            return min(corners), max(corners)
        case "//" if b[0] >= 0:
            return hull(a, (0, 0))
        case "%" if b[0] >= 0:
            return 0, min(max(b[1] - 1, 0), a[1] if a[0] >= 0 else math.inf)
        case "&" if a[0] >= 0 or b[0] >= 0:
            return 0, min(each[1] for each in (a, b) if each[0] >= 0)
        case "^" if min(a[0], b[0]) >= 0 and math.isfinite(largest := max(a[1], b[1])):
            return 0, 2 ** largest.bit_length() - 1
        case ">>" if math.isfinite(a[1]):
            return min(a[0], 0), max(a[1], 0) >> min(max(b[0], 0), 64)
        case "<<" if min(a[0], b[0]) >= 0 and b[1] < 64:
            return product(a, (2 ** b[0], 2 ** b[1]))
    return EVERYTHING
