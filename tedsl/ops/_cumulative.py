"""Running sums, products and maxima."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang.broadcast import elementwise
from tedsl.lang.compute import compute
from tedsl.lang.declare import placeholder
from tedsl.lang.scan import scan
from tedsl.lang.tensor import Tensor
from tedsl.ops._arguments import as_floating, as_tensor, one_axis, replaced
from tedsl.ops._associative import scan_by
from tedsl.ops._elementwise import logaddexp
from tedsl.ops._reductions import accumulated
from tedsl.ops._shapes import ravel


def _running(operator: str, x: Tensor, axis: int | None, dtype: Any, name: str) -> Tensor:
    x = accumulated(x, dtype, name)
    x, along = (ravel(x), 0) if axis is None else (x, one_axis(axis, x))
    state = placeholder(x.shape, x.dtype, f"{name}_state")

    def step(*i: Expr) -> Expr:
        return fold.binary(operator, state(*replaced(i, along, i[along] - 1)), x(*i))

    first = compute(replaced(x.shape, along, fold.minimum(x.shape[along], 1)), x, f"{name}_first")
    return scan(first, compute(x.shape, step, f"{name}_step"), state, name=name, axis=along)


def cumsum(x: Tensor, axis: int | None = None, *, dtype: Any = None) -> Tensor:
    """Return ``x[0], x[0] + x[1], ...`` along ``axis``, or over all elements in row-major order."""
    return _running("+", x, axis, dtype, "cumsum")


def cumprod(x: Tensor, axis: int | None = None, *, dtype: Any = None) -> Tensor:
    """Return ``x[0], x[0] * x[1], ...`` along ``axis``, or over all elements in row-major order."""
    return _running("*", x, axis, dtype, "cumprod")


def cummax(x: Tensor, axis: int | None = None) -> Tensor:
    """Return the greatest element so far along ``axis``, or NaN from the first NaN on.

    Of equal elements, the latest takes the gradient.
    """

    def later_if_greater(a: Expr, b: Expr) -> Expr:
        return fold.select((b >= a) | (b != b), b, a)

    return _running_by(later_if_greater, as_tensor(x, "the input of cummax"), axis, "cummax")


def logcumsumexp(x: Tensor, axis: int | None = None) -> Tensor:
    """Return ``log(cumsum(exp(x)))`` along ``axis``, without overflow."""
    x = as_floating(x, "the input of logcumsumexp")
    # In float32 a total would stop growing once each term is below its last digit.
    return _running_by(logaddexp, x.astype("float64"), axis, "logcumsumexp").astype(x.dtype)


def _running_by(function: Callable[[Expr, Expr], Expr], x: Tensor, axis: int | None, name: str) -> Tensor:
    x, along = (ravel(x), 0) if axis is None else (x, one_axis(axis, x))
    return scan_by(lambda a, b: [elementwise(function, *a, *b, name=f"{name}_step")], [x], along, name)[0]
