"""Elementwise operators, beyond the scalar functions that the language maps over tensors itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS
from tedsl.ir.expr import Expr
from tedsl.lang import functions
from tedsl.lang.broadcast import elementwise
from tedsl.lang.declare import const
from tedsl.lang.functions import exp, log1p
from tedsl.lang.tensor import as_copy
from tedsl.ops._arguments import as_floating, as_tensor, is_integer

_HIGHEST_POLYGAMMA = 12
_LARGEST = {
    dtype: (2 - 2.0**-fraction) * 2.0**exponent
    for dtype, fraction, exponent in zip(FLOATS, (10, 7, 23, 52), (15, 127, 127, 1023), strict=True)
}


def _operator(name: str, formula: Callable[..., Any], meaning: str) -> Callable[[Any, Any], Any]:
    def apply(x: Any, y: Any) -> Any:
        return elementwise(formula, x, y, name=name)

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"Return {meaning}."
    return apply


def _binary(name: str, symbol: str) -> Callable[[Any, Any], Any]:
    return _operator(name, functools.partial(fold.binary, symbol), f"``x {symbol} y``")


def _truth(x: Any) -> Expr:
    return fold.cast(fold.as_expr(x), BOOL)


add = _binary("add", "+")
subtract = _binary("subtract", "-")
multiply = _binary("multiply", "*")
divide = _binary("divide", "/")
floor_divide = _binary("floor_divide", "//")
remainder = _binary("remainder", "%")
equal = _binary("equal", "==")
not_equal = _binary("not_equal", "!=")
less = _binary("less", "<")
less_equal = _binary("less_equal", "<=")
greater = _operator("greater", lambda x, y: fold.binary("<", y, x), "``x > y``")
greater_equal = _operator("greater_equal", lambda x, y: fold.binary("<=", y, x), "``x >= y``")
bitwise_and = _binary("bitwise_and", "&")
bitwise_or = _binary("bitwise_or", "|")
bitwise_xor = _binary("bitwise_xor", "^")
left_shift = _binary("left_shift", "<<")
right_shift = _binary("right_shift", ">>")
logical_and = _operator("logical_and", lambda x, y: _truth(x) & _truth(y), "whether both are not zero")
logical_or = _operator("logical_or", lambda x, y: _truth(x) | _truth(y), "whether either is not zero")
logical_xor = _operator("logical_xor", lambda x, y: _truth(x) ^ _truth(y), "whether just one is not zero")


def logical_not(x: Any) -> Any:
    """Return whether ``x`` is zero."""
    return elementwise(lambda x: ~_truth(x), x, name="logical_not")


def invert(x: Any) -> Any:
    """Return ``~x``."""
    return elementwise(lambda x: fold.call("not", x), x, name="invert")


def negative(x: Any) -> Any:
    """Return ``-x``."""
    return elementwise(lambda x: fold.call("negate", x), x, name="negative")


def square(x: Any) -> Any:
    """Return ``x * x``."""
    return elementwise(lambda x: x * fold.as_expr(x), x, name="square")


def reciprocal(x: Any) -> Any:
    """Return ``1 / x``."""
    return divide(1, x)


def astype(x: Any, dtype: Any) -> Any:
    """Convert to ``dtype``. A float truncates and saturates when it becomes an integer."""
    return (
        x.astype(dtype) if isinstance(x, Expr) else as_copy(as_tensor(x, "the input of astype").astype(dtype))
    )


def where(condition: Any, x: Any, y: Any) -> Any:
    """Return ``x`` where ``condition`` holds and ``y`` elsewhere. Only the side taken gets a gradient."""
    return functions.if_then_else(condition, x, y)


def clip(x: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    """Return ``x`` limited to ``[min, max]``. At a limit the gradient goes to ``x``.

    ``a_min`` and ``a_max`` are NumPy's older names for the limits.
    """
    if a_min is not None or a_max is not None:
        if min is not None or max is not None:
            raise DTypeError(located("clip takes min and max, or a_min and a_max, but not both kinds"))
        min, max = a_min, a_max

    def at_least(x: Any, low: Any) -> Expr:
        x, low = fold.unify(x, low)
        return fold.select((x < low) | _is_nan(low), low, x)

    def at_most(x: Any, high: Any) -> Expr:
        x, high = fold.unify(x, high)
        return fold.select((x > high) | _is_nan(high), high, x)

    if min is not None:
        x = elementwise(at_least, x, min, name="clip")
    return x if max is None else elementwise(at_most, x, max, name="clip")


def _is_nan(x: Expr) -> Any:
    return x.dtype in FLOATS and x != x


def sign(x: Any) -> Any:
    """Return -1, 0 or 1, and NaN for NaN."""

    def formula(x: Any) -> Expr:
        x = fold.as_expr(x)
        one, minus_one, zero, nan = (fold.const(number, x.dtype) for number in (1, -1, 0, math.nan))
        return fold.select(x > 0, one, fold.select(x < 0, minus_one, fold.select(_is_nan(x), nan, zero)))

    return elementwise(formula, x, name="sign")


def relu(x: Any) -> Any:
    """Return ``max(x, 0)``, whose gradient at 0 is 0."""
    return elementwise(lambda x: fold.select(x <= 0, 0, x), x, name="relu")


def decay(x: Any) -> Any:
    """Return ``exp(-|x|)``, taking ``|x|`` at 0 as ``-x``: beside ``relu(x)``, the two kinks cancel."""
    return elementwise(lambda x: exp(fold.select(x > 0, -x, x)), x, name="decay")


def softplus(x: Any, beta: Any = 1.0) -> Any:
    """Return ``log(1 + exp(beta * x)) / beta``, without overflow."""
    if not (isinstance(beta, int | float) and beta == 1):
        return softplus(multiply(x, beta)) / beta
    if not isinstance(x, Expr):
        x = as_floating(x, "the input of softplus")
    return elementwise(lambda x, small: relu(x) + log1p(small), x, decay(x), name="softplus")


def log_sigmoid(x: Any) -> Any:
    """Return ``log(sigmoid(x))``, without underflow."""
    return -softplus(-(x if isinstance(x, Expr) else as_floating(x, "the input of log_sigmoid")))


def logaddexp(x: Any, y: Any) -> Any:
    """Return ``log(exp(x) + exp(y))``, without overflow."""

    def formula(x: Any, y: Any) -> Expr:
        x, y = fold.unify(x, y, floating=True)
        high, low = fold.select(x > y, x, y), fold.select(x > y, y, x)
        return fold.select(functions.isinf(x) & (x == y), x, high + log1p(exp(low - high)))

    return elementwise(formula, x, y, name="logaddexp")


def times(weight: Any, value: Any) -> Expr:
    """Return ``weight * value`` for elements, but 0 for 0 times an infinity, as in ``0 log 0``."""
    return fold.select((weight == 0) & functions.isinf(value), 0, weight * value)


def multiply_no_nan(x: Any, y: Any) -> Expr:
    """Return ``x * y`` for elements, but 0 for 0 times an infinity. The gradient is a plain product's."""
    return fold.call("multiply_no_nan", x, y)


def xlogy(x: Any, y: Any) -> Any:
    """Return ``x * log(y)``, with ``0 * log(0) = 0``."""

    def formula(x: Any, y: Any) -> Expr:
        x, y = fold.unify(x, y, floating=True)
        return fold.select((x == 0) & ((y <= 0) | (y == math.inf)), 0, x * functions.log(y))

    return elementwise(formula, x, y, name="xlogy")


def silu(x: Any) -> Any:
    """Return ``x * sigmoid(x)``."""
    return _gated(x, functions.sigmoid, "silu")


def gelu(x: Any, approximate: str = "none") -> Any:
    """Return ``x * ndtr(x)``, or with ``approximate="tanh"`` the usual approximation of it."""
    if approximate not in ("none", "tanh"):
        raise ShapeError(located(f'approximate of gelu must be "none" or "tanh", not {approximate!r}'))

    def by_tanh(x: Expr) -> Expr:
        # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel in the lower tail.
        return functions.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * (x * x)))

    return _gated(x, by_tanh if approximate == "tanh" else functions.ndtr, "gelu")


def _gated(x: Any, gate: Callable[[Expr], Expr], name: str) -> Any:
    def formula(x: Any) -> Expr:
        (x,) = fold.unify(x, floating=True)
        return x * gate(x)

    return elementwise(formula, x, name=name)


def logit(x: Any, eps: Any = None) -> Any:
    """Return ``log(x / (1 - x))``. With ``eps``, ``x`` is first limited to ``[eps, 1 - eps]``."""
    return functions.logit(x if eps is None else clip(x, eps, 1 - eps))


def polygamma(n: int, x: Any) -> Any:
    """Return the ``n``-th derivative of ``digamma``."""
    if not is_integer(n) or not 0 <= n <= _HIGHEST_POLYGAMMA:
        message = f"the order of polygamma must be a Python integer from 0 to {_HIGHEST_POLYGAMMA}, not {n!r}"
        raise ShapeError(located(message))
    return elementwise(lambda x: fold.call("polygamma", int(n), x), x, name="polygamma")


def nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """Replace NaN and the infinities, which by default become the type's greatest and least numbers."""
    dtype = (x if isinstance(x, Expr) else as_tensor(x, "the input of nan_to_num")).dtype
    if dtype not in FLOATS:
        return x
    largest = _LARGEST[dtype]

    def formula(x: Any, *numbers: Any) -> Expr:
        for_nan, high, low = (const(number, dtype) for number in numbers)
        return fold.select(
            x != x, for_nan, fold.select(x == math.inf, high, fold.select(x == -math.inf, low, x))
        )

    given = zip((nan, posinf, neginf), (0.0, largest, -largest), strict=True)
    return elementwise(
        formula, x, *(usual if own is None else own for own, usual in given), name="nan_to_num"
    )
