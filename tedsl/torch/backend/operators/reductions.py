"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tedsl import ops
from tedsl.autodiff import stop_gradient
from tedsl.ir.dtypes import BOOL
from tedsl.lang.compute import compute
from tedsl.lang.tensor import Tensor
from tedsl.ops._arguments import replaced
from tedsl.ops._order import argsort
from tedsl.ops._reductions import count
from tedsl.torch.backend.operators.table import (
    Masking,
    Result,
    axes,
    converted,
    lowers,
    require,
    rows,
    widened,
    working,
)


def _accumulated(out: Result, x: Tensor, dtype: Any) -> Tensor:
    """An explicit ``dtype`` converts the elements first."""
    return converted(x if dtype is None else converted(x, out.dtype), working(out.dtype))


@lowers("sum.default,dim_IntList", Masking.REDUCES)
def total(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x, along = _accumulated(out, x, dtype), axes(x, dim)
    if out.mask is not None and 0 in along:
        x = ops.where(rows(out.mask, x), x, 0)
    return ops.sum(x, along, keepdim)


@lowers("nansum", Masking.REDUCES)
def _nansum(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return total(out, ops.where(x == x, x, ops.zeros((), x.dtype)), dim, keepdim, dtype)


lowers("count_nonzero.default,dim_IntList", Masking.REDUCES)(
    lambda out, x, dim=None: total(out, converted(x, BOOL), dim)
)
lowers("trace")(lambda out, x: total(out, ops.diagonal(x)))


@lowers("mean.default,dim", Masking.REDUCES)
def mean(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    along = axes(x, dim)
    if out.mask is None or 0 not in along:
        return ops.mean(_accumulated(out, x, dtype), along, keepdim)
    counted = ops.sum(out.mask) * count(x, tuple(each for each in along if each))
    return total(out, x, dim, keepdim, dtype) / converted(counted, working(out.dtype))


def _reduction(names: str, reduce: Callable[..., Any]) -> None:
    def lower(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return reduce(x, axes(x, dim), keepdim)

    lowers(names, Masking.ALONG)(lower)


_reduction("amax max", ops.max)
_reduction("amin min", ops.min)
_reduction("aminmax", lambda *arguments: (ops.min(*arguments), ops.max(*arguments)))
_reduction("any.default,dim", ops.any)
_reduction("all.default,dim", ops.all)


def _over_axes(name: str) -> None:
    @lowers(f"{name}.dims", Masking.ALONG)
    def lower(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        """Here alone, an empty list means no axis."""
        return getattr(ops, name)(x, axes(x, dim) if dim is None or dim else (), keepdim)


_over_axes("any")
_over_axes("all")
_reduction("logsumexp", lambda x, *rest: ops.logsumexp(widened(x), *rest))


@lowers("prod.default,dim_int", Masking.ALONG)
def _prod(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return ops.prod(_accumulated(out, x, dtype), axes(x, dim), keepdim)


def _extreme(name: str, position: Callable[..., Tensor]) -> None:
    @lowers(f"arg{name}", Masking.ALONG)
    def first(out: Result, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        return position(widened(x), dim, keepdim) if x.ndim else 0

    @lowers(f"{name}.dim", Masking.ALONG)
    def with_value(out: Result, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Any, Any]:
        """Among ties, the first gets all of the gradient."""
        if not x.ndim:
            return x, 0
        indices = position(widened(x), dim, True)
        pair = picked(x, dim % x.ndim, indices), indices
        return pair if keepdim else (ops.squeeze(pair[0], dim), ops.squeeze(indices, dim))


_extreme("max", ops.argmax)
_extreme("min", ops.argmin)


def picked(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Do as ``torch.gather``, to which a negative index is out of range."""
    return compute(indices.shape, lambda *i: x(*replaced(i, axis, indices(*i))), "gather")


def _spread(name: str, statistic: Callable[..., Tensor]) -> None:
    @lowers(f"{name}.correction", Masking.ALONG)
    def alone(out: Result, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
        return statistic(widened(x), axes(x, dim), keepdim, ddof=1 if correction is None else correction)

    @lowers(f"{name}_mean.correction", Masking.ALONG)
    def with_mean(
        out: Result, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
    ) -> Any:
        return alone(out, x, dim, correction, keepdim), ops.mean(widened(x), axes(x, dim), keepdim)


_spread("var", ops.var)
_spread("std", ops.std)


@lowers("linalg_vector_norm norm.ScalarOpt_dim", Masking.ALONG)
def _norm(
    out: Result, x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    ord = 2 if ord is None else ord
    require(ord >= 1 or ord == -math.inf, "a norm of an order below 1 has a gradient of PyTorch's own")
    return ops.norm(_accumulated(out, x, dtype), ord, axes(x, dim), keepdim)


@lowers("_softmax", Masking.ALONG)
def _softmax(out: Result, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.softmax(widened(x), axes(x, dim))


@lowers("_log_softmax", Masking.ALONG)
def _log_softmax(out: Result, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.log_softmax(widened(x), axes(x, dim))


def _running(name: str) -> None:
    @lowers(name, Masking.ALONG)
    def lower(out: Result, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
        x = _accumulated(out, x, dtype)
        return getattr(ops, name)(x, dim) if x.ndim else x


for _name in "cumsum", "cumprod", "logcumsumexp":
    _running(_name)


@lowers("sort.default,stable", Masking.ALONG)
def _sort(out: Result, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    """PyTorch's sort is stable on a CPU whether or not that is asked for."""
    require(x.ndim and x.dtype != BOOL, "it sorts booleans or a single element")
    order = argsort(stop_gradient(x), dim, descending)
    return picked(x, dim % x.ndim, order), order
