"""The derivative of every operator and scalar function, in the form that ``ir/functions.py`` describes."""

from __future__ import annotations

from collections.abc import Callable

from tedsl.ir.expr import Expr
from tedsl.ir.fold import const, select
from tedsl.ir.functions import FUNCTIONS, Derivative


def _share(a: Expr, b: Expr) -> Expr:
    return select(a == b, const(0.5, a.dtype), const(1, a.dtype))


RULES: dict[str, Derivative] = {
    "+": lambda g, y, a, b: (g, g),
    "-": lambda g, y, a, b: (g, -g),
    "*": lambda g, y, a, b: (g * 2 * a, None) if a is b else (g * b, g * a),
    "/": lambda g, y, a, b: (g / b, -g * y / b),
    "max": lambda g, y, a, b: (g * _share(a, b),) * 2,
    "min": lambda g, y, a, b: (g * _share(a, b),) * 2,
    **{name: function.derivative for name, function in FUNCTIONS.items() if function.derivative},
}

TAKEN: dict[str, Callable[[Expr, Expr], tuple[Expr, Expr]]] = {
    "max": lambda a, b: (~(a < b), ~(b < a)),
    "min": lambda a, b: (~(b < a), ~(a < b)),
}
"""For operators that choose, where each side is chosen. A tie, or a NaN, chooses both."""
