"""Scalar functions. Each takes expressions and numbers, and also maps over whole tensors."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS
from tedsl.ir.expr import Expr
from tedsl.ir.functions import FUNCTIONS
from tedsl.lang.broadcast import elementwise


def _mapped(name: str, function: Callable[..., Expr], arity: int, meaning: str) -> Callable[..., Any]:
    def unary(x: Any) -> Any:
        return elementwise(function, x, name=name)

    def binary(x: Any, y: Any) -> Any:
        return elementwise(function, x, y, name=name)

    mapped: Callable[..., Any] = unary if arity == 1 else binary
    mapped.__name__ = mapped.__qualname__ = name
    mapped.__doc__ = f"Return {meaning}."
    return mapped


def _function(name: str) -> Callable[..., Any]:
    return _mapped(name, functools.partial(fold.call, name), FUNCTIONS[name].arity, FUNCTIONS[name].meaning)


def _operator(name: str, symbol: str, meaning: str) -> Callable[..., Any]:
    return _mapped(name, functools.partial(fold.binary, symbol), 2, meaning)


exp = _function("exp")
exp2 = _function("exp2")
expm1 = _function("expm1")
log = _function("log")
log1p = _function("log1p")
log2 = _function("log2")
log10 = _function("log10")
sqrt = _function("sqrt")
rsqrt = _function("rsqrt")
erf = _function("erf")
erfc = _function("erfc")
erfcx = _function("erfcx")
erfinv = _function("erfinv")
ndtr = _function("ndtr")
log_ndtr = _function("log_ndtr")
lgamma = _function("lgamma")
digamma = _function("digamma")
i0e = _function("i0e")
i1e = _function("i1e")
logit = _function("logit")
sigmoid = _function("sigmoid")
sin = _function("sin")
cos = _function("cos")
tan = _function("tan")
asin = _function("asin")
acos = _function("acos")
atan = _function("atan")
atan2 = _function("atan2")
sinh = _function("sinh")
cosh = _function("cosh")
tanh = _function("tanh")
asinh = _function("asinh")
acosh = _function("acosh")
atanh = _function("atanh")
floor = _function("floor")
ceil = _function("ceil")
trunc = _function("trunc")
round = _function("round")
abs = _function("abs")
copysign = _function("copysign")
fmod = _function("fmod")
popcount = _function("popcount")
power = _operator("power", "**", "``x ** y``")
floordiv = _operator("floordiv", "//", "``x // y``, which for integers is 0 where ``y`` is 0")
floormod = _operator("floormod", "%", "``x % y``, which for integers is 0 where ``y`` is 0")
maximum = _operator("maximum", "max", "the greater value, or NaN if either is")
minimum = _operator("minimum", "min", "the lesser value, or NaN if either is")


def _truncated_remainder(x: Any, y: Any) -> Expr:
    x, y = fold.unify(x, y)
    if x.dtype in FLOATS:
        return fold.call("fmod", x, y)
    rest = x % y
    return fold.select((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


truncmod = _mapped("truncmod", _truncated_remainder, 2, "C's ``x % y``, which has the sign of ``x``")
truncdiv = _mapped(
    "truncdiv", lambda x, y: (x - _truncated_remainder(x, y)) // y, 2, "``x / y``, rounded towards zero"
)
indexdiv, indexmod, nearbyint = floordiv, floormod, round


def _is_nan(x: Any) -> Expr:
    x = fold.as_expr(x)
    return x != x


def _is_infinite(x: Any) -> Expr:
    x = fold.as_expr(x)
    return builtins.abs(x) == math.inf if x.dtype in FLOATS else _is_nan(x)


isnan = _mapped("isnan", _is_nan, 1, "whether ``x`` is NaN")
isinf = _mapped("isinf", _is_infinite, 1, "whether ``x`` is infinite")
isfinite = _mapped("isfinite", lambda x: ~(_is_nan(x) | _is_infinite(x)), 1, "whether ``x`` is finite")


def if_then_else(condition: Any, then: Any, otherwise: Any) -> Any:
    """Choose a value. The side not taken reads nothing out of bounds, and has no part in a gradient."""
    return elementwise(fold.select, condition, then, otherwise, name="where")


def _truths(values: tuple[Any, ...]) -> list[Expr]:
    return [fold.cast(fold.as_expr(value), BOOL) for value in values]


def all(*conditions: Any) -> Any:
    """Return whether every condition holds. All of them are evaluated."""
    return elementwise(lambda *values: fold.conjunction(_truths(values)), *conditions, name="all")


def any(*conditions: Any) -> Any:
    """Return whether some condition holds. All of them are evaluated."""
    return elementwise(lambda *values: fold.disjunction(_truths(values)), *conditions, name="any")
