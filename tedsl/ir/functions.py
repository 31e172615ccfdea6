"""Every function that a ``Call`` can name: what it means, its derivative, and where its code comes from.

A derivative takes the result's adjoint ``g``, the result ``y`` and the arguments, and returns each
argument's adjoint, or None. It uses ``y`` where it can, which costs nothing to compute, and writes
``g`` first and then one factor after another, so that those constant along a row can be set apart.
At kinks it is PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from tedsl.ir import fold, references

if TYPE_CHECKING:
    from tedsl.ir.expr import Expr

Derivative = Callable[..., "tuple[Expr | None, ...]"]


class ScalarFunction(NamedTuple):
    """A function whose arguments and result have one type."""

    meaning: str
    reference: Callable[..., Any]
    """Its value for NumPy arrays, of float64 or of integers."""
    derivative: Derivative | None
    expansion: str | None = None
    """The function in ``codegen/math`` that writes it out as arithmetic. None for an instruction."""
    cuda: str | None = ""
    """CUDA's name for it, if that differs. With None, a GPU uses the expansion too."""
    takes: Literal["floats", "integers", "numbers"] = "floats"
    """An integer that is passed where floats are taken becomes float32."""
    arity: int = 1
    cost: int = 16
    """Roughly, in vector instructions."""
    constants: int = 0
    """How many of the first arguments are whole numbers that the expansion is specialised for."""


def _call(name: str, *arguments: Any) -> Expr:
    return fold.call(name, *arguments)


def _sign(x: Expr) -> Expr:
    one, zero = fold.const(1, x.dtype), fold.const(0, x.dtype)
    return fold.select(x > 0, one, fold.select(x < 0, -one, zero))


def _unless(condition: Expr, value: Expr) -> Expr:
    return fold.select(condition, fold.const(0, value.dtype), value)


def _flat(g: Expr, y: Expr, x: Expr) -> tuple[None]:
    return (None,)


def _power(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    flat = (a == 0) & (b >= 0) | (a == math.inf) & (b < 0)
    return g * b * _unless(b == 0, a ** (b - 1)), g * _unless(flat, y * _call("log", a))


def _angle(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    square = a * a + b * b
    flat = (square == 0) | (square == math.inf)
    return g * _unless(flat, b / square), -g * _unless(flat, a / square)


def _density(x: Expr) -> Expr:
    return _call("exp", -0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))


def _hazard(g: Expr, y: Expr, x: Expr) -> tuple[Expr]:
    """The density over ``ndtr``. In the lower tail both underflow, and ``erfcx`` is their ratio."""
    lower = math.sqrt(2 / math.pi) / _call("erfcx", x * -math.sqrt(0.5))
    return (g * fold.select(x < 0, lower, _density(x) * _call("exp", -y)),)


def _bessel_slope(g: Expr, y: Expr, x: Expr) -> tuple[Expr]:
    return (g * fold.select(x == 0, 0.5, _call("i0e", x) - y * _sign(x) - y / x),)


_ERF_SLOPE = 2 / math.sqrt(math.pi)
_F = ScalarFunction

# fmt: off
FUNCTIONS: dict[str, ScalarFunction] = {
    "negate": _F("``-x``", np.negative, lambda g, y, x: (-g,), takes="numbers", cost=0),
    "not": _F("``~x``", np.invert, None, takes="integers", cost=0),
    "popcount": _F("the number of bits that are set", references.popcount, None, takes="integers", cost=1),
    "abs": _F("the absolute value", np.abs, lambda g, y, x: (g * _sign(x),),
        cuda="fabs", takes="numbers", cost=1),
    "floor": _F("the greatest whole number not above ``x``", np.floor, _flat,
        "rounding.floor", takes="numbers", cost=1),
    "ceil": _F("the least whole number not below ``x``", np.ceil, _flat,
        "rounding.ceil", takes="numbers", cost=1),
    "trunc": _F("``x`` without its fraction", np.trunc, _flat, "rounding.trunc", takes="numbers", cost=1),
    "round": _F("the nearest whole number, and on a tie the even one", np.rint, _flat,
        "rounding.nearest", "rint", takes="numbers", cost=1),
    "round_to_storage": _F("``x`` with the precision of its half type", np.positive,
        lambda g, y, x: (g,), cost=2),
    "copysign": _F("the magnitude of ``x`` with the sign of ``y``", np.copysign,
        lambda g, y, a, b: (g * (_sign(a) * _sign(y)), None), arity=2, cost=1),
    "fmod": _F("the remainder of ``x / y`` that has the sign of ``x``", np.fmod,
        lambda g, y, a, b: (g, -g * _call("round", (a - y) / b)), "rounding.fmod", arity=2),
    "fma": _F("``x * y + z``, rounded once", lambda a, b, c: a * b + c,
        lambda g, y, a, b, c: (g * b, g * a, g), "rounding.fma", arity=3, cost=1),
    "multiply_no_nan": _F("``x * y``, but 0 for 0 times an infinity",
        lambda a, b: np.where(np.isnan(a * b) & (a == a) & (b == b), 0, a * b),
        lambda g, y, a, b: (g * b, g * a), "rounding.multiply_no_nan", None, arity=2, cost=4),

    "sqrt": _F("the square root", np.sqrt, lambda g, y, x: (g * 0.5 / y,), cost=6),
    "rsqrt": _F("``1 / sqrt(x)``", lambda x: 1 / np.sqrt(x),
        lambda g, y, x: (g * -0.5 * (y * y * y),), "power.rsqrt"),
    "pow": _F("``x ** y``", np.power, _power, "power.power", arity=2),
    "exp": _F("``e ** x``", np.exp, lambda g, y, x: (g * y,), "exponential.exp"),
    "exp2": _F("``2 ** x``", np.exp2, lambda g, y, x: (g * math.log(2) * y,), "exponential.exp2"),
    "expm1": _F("``exp(x) - 1``, accurate near 0", np.expm1,
        lambda g, y, x: (g * (y + 1),), "exponential.expm1"),
    "log": _F("the natural logarithm", np.log, lambda g, y, x: (g / x,), "logarithm.log"),
    "log1p": _F("``log(1 + x)``, accurate near 0", np.log1p,
        lambda g, y, x: (g / (x + 1),), "logarithm.log1p"),
    "log2": _F("the logarithm to base 2", np.log2,
        lambda g, y, x: (g * (1 / math.log(2)) / x,), "logarithm.log2"),
    "log10": _F("the logarithm to base 10", np.log10,
        lambda g, y, x: (g * (1 / math.log(10)) / x,), "power.log10"),
    "sigmoid": _F("``1 / (1 + exp(-x))``", lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
        lambda g, y, x: (g * (y * (1 - y)),), "exponential.sigmoid"),
    "logit": _F("``log(x / (1 - x))``", references.logit,
        lambda g, y, x: (g / (x * (1 - x)),), "logarithm.logit", None, cost=32),

    "sin": _F("the sine", np.sin, lambda g, y, x: (g * _call("cos", x),), "trigonometric.sin"),
    "cos": _F("the cosine", np.cos, lambda g, y, x: (-g * _call("sin", x),), "trigonometric.cos"),
    "tan": _F("the tangent", np.tan, lambda g, y, x: (g * (1 + y * y),), "trigonometric.tan"),
    "asin": _F("the inverse sine", np.arcsin,
        lambda g, y, x: (g * _call("rsqrt", (1 - x) * (1 + x)),), "trigonometric.asin"),
    "acos": _F("the inverse cosine", np.arccos,
        lambda g, y, x: (-g * _call("rsqrt", (1 - x) * (1 + x)),), "trigonometric.acos"),
    "atan": _F("the inverse tangent", np.arctan, lambda g, y, x: (g / (1 + x * x),), "trigonometric.atan"),
    "atan2": _F("the angle whose tangent is ``x / y``, in the quadrant of ``(y, x)``", np.arctan2,
        _angle, "trigonometric.atan2", arity=2),
    "sinh": _F("the hyperbolic sine", np.sinh, lambda g, y, x: (g * _call("cosh", x),), "exponential.sinh"),
    "cosh": _F("the hyperbolic cosine", np.cosh,
        lambda g, y, x: (g * _call("sinh", x),), "exponential.cosh"),
    "tanh": _F("the hyperbolic tangent", np.tanh, lambda g, y, x: (g * (1 - y * y),), "exponential.tanh"),
    "asinh": _F("the inverse hyperbolic sine", np.arcsinh,
        lambda g, y, x: (g * _call("rsqrt", x * x + 1),), "logarithm.asinh"),
    "acosh": _F("the inverse hyperbolic cosine", np.arccosh,
        lambda g, y, x: (g * _call("rsqrt", (x - 1) * (x + 1)),), "logarithm.acosh"),
    "atanh": _F("the inverse hyperbolic tangent", np.arctanh,
        lambda g, y, x: (g / ((1 - x) * (1 + x)),), "logarithm.atanh"),

    "erf": _F("the error function", references.erf,
        lambda g, y, x: (g * _ERF_SLOPE * _call("exp", -(x * x)),), "exponential.erf"),
    "erfc": _F("``1 - erf(x)``, accurate where that is tiny", references.erfc,
        lambda g, y, x: (g * -_ERF_SLOPE * _call("exp", -(x * x)),), "gaussian.erfc", cost=48),
    "erfcx": _F("``exp(x ** 2) * erfc(x)``", references.erfcx,
        lambda g, y, x: (g * (2 * x * y - _ERF_SLOPE),), "gaussian.erfcx", None, cost=48),
    "erfinv": _F("the inverse of ``erf``", references.erfinv,
        lambda g, y, x: (g * (1 / _ERF_SLOPE) * _call("exp", y * y),), "gaussian.erfinv", None, cost=48),
    "ndtr": _F("the probability that a standard normal variable is below ``x``", references.ndtr,
        lambda g, y, x: (g * _density(x),), "gaussian.ndtr", None, cost=48),
    "log_ndtr": _F("``log(ndtr(x))``, accurate in both tails", references.log_ndtr,
        _hazard, "gaussian.log_ndtr", None, cost=80),
    "lgamma": _F("``log(abs(gamma(x)))``", references.lgamma,
        lambda g, y, x: (g * _call("digamma", x),), "gamma.lgamma", cost=80),
    "digamma": _F("the derivative of ``lgamma``", references.digamma,
        lambda g, y, x: (g * _call("polygamma", 1, x),), "gamma.digamma", None, cost=80),
    "polygamma": _F("the ``n``-th derivative of ``digamma``", references.polygamma,
        lambda g, y, n, x: (None, g * _call("polygamma", n + 1, x)), "gamma.polygamma", None,
        arity=2, cost=80, constants=1),
    "i0e": _F("``exp(-abs(x))`` times the modified Bessel function of order 0", references.i0e,
        lambda g, y, x: (g * (_call("i1e", x) - y * _sign(x)),), "bessel.i0e", None, cost=48),
    "i1e": _F("``exp(-abs(x))`` times the modified Bessel function of order 1", references.i1e,
        _bessel_slope, "bessel.i1e", None, cost=48),
}
# fmt: on

fold.FUNCTIONS.update(FUNCTIONS)
