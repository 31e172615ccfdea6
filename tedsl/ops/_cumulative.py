"""Running sums and products."""

from __future__ import annotations

from typing import Any

from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang.compute import compute
from tedsl.lang.declare import placeholder
from tedsl.lang.scan import scan
from tedsl.lang.tensor import Tensor
from tedsl.ops._arguments import one_axis, replaced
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
