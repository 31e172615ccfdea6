"""The derivative of every scalar function, as one table. At kinks and ties it is PyTorch's.

A rule takes the result's adjoint ``g``, the result ``y`` and the arguments, and returns each
argument's adjoint, or None. It uses ``y`` where it can, which costs nothing to compute, and writes
``g`` first and then one factor after another, so that those constant along a row can be set apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from tedsl.ir.expr import Expr
from tedsl.ir.fold import call, const, select

Rule: TypeAlias = Callable[..., tuple[Expr | None, ...]]


def _sign(x: Expr) -> Expr:
    return select(x > 0, const(1, x.dtype), select(x < 0, const(-1, x.dtype), const(0, x.dtype)))


def _unless(condition: Expr, value: Expr) -> Expr:
    return select(condition, const(0, value.dtype), value)


def _share(a: Expr, b: Expr) -> Expr:
    return select(a == b, const(0.5, a.dtype), const(1, a.dtype))


def _power(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return g * b * _unless(b == 0, a ** (b - 1)), g * _unless((a == 0) & (b >= 0), y * call("log", a))


def _angle(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    square = a * a + b * b
    scale = _unless(square == 0, 1 / square)
    return g * b * scale, -g * a * scale


RULES: dict[str, Rule] = {
    "+": lambda g, y, a, b: (g, g),
    "-": lambda g, y, a, b: (g, -g),
    "*": lambda g, y, a, b: (g * 2 * a, None) if a is b else (g * b, g * a),
    "/": lambda g, y, a, b: (g / b, -g * y / b),
    "max": lambda g, y, a, b: (g * _share(a, b),) * 2,
    "min": lambda g, y, a, b: (g * _share(a, b),) * 2,
    "negate": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * _sign(x),),
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * math.log(2) * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "log2": lambda g, y, x: (g * (1 / math.log(2)) / x,),
    "log10": lambda g, y, x: (g * (1 / math.log(10)) / x,),
    "sqrt": lambda g, y, x: (g * 0.5 / y,),
    "rsqrt": lambda g, y, x: (g * -0.5 * (y * y * y),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * call("exp", -(x * x)),),
    "sigmoid": lambda g, y, x: (g * (y * (1 - y)),),
    "sin": lambda g, y, x: (g * call("cos", x),),
    "cos": lambda g, y, x: (-g * call("sin", x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g * call("rsqrt", (1 - x) * (1 + x)),),
    "acos": lambda g, y, x: (-g * call("rsqrt", (1 - x) * (1 + x)),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "sinh": lambda g, y, x: (g * call("cosh", x),),
    "cosh": lambda g, y, x: (g * call("sinh", x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "asinh": lambda g, y, x: (g * call("rsqrt", x * x + 1),),
    "acosh": lambda g, y, x: (g * call("rsqrt", (x - 1) * (x + 1)),),
    "atanh": lambda g, y, x: (g / ((1 - x) * (1 + x)),),
    "pow": _power,
    "atan2": _angle,
    "copysign": lambda g, y, a, b: (g * (_sign(a) * _sign(y)), None),
    "fmod": lambda g, y, a, b: (g, -g * call("round", (a - y) / b)),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "round_to_storage": lambda g, y, x: (g,),
    "floor": lambda g, y, x: (None,),
    "ceil": lambda g, y, x: (None,),
    "trunc": lambda g, y, x: (None,),
    "round": lambda g, y, x: (None,),
}

TAKEN: dict[str, Callable[[Expr, Expr], tuple[Expr, Expr]]] = {
    "max": lambda a, b: (~(a < b), ~(b < a)),
    "min": lambda a, b: (~(b < a), ~(a < b)),
}
"""For operators that choose, where each side is chosen. A tie, or a NaN, chooses both."""
