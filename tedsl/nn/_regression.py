"""Losses between predicted and observed values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tedsl import ops
from tedsl.autodiff import stop_gradient
from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang.broadcast import elementwise
from tedsl.lang.tensor import Tensor, same_shape
from tedsl.nn._arguments import factor, not_negative, option, paired
from tedsl.nn._reduction import chosen, reduced
from tedsl.ops._arguments import Scalar, as_tensor
from tedsl.ops._elementwise import multiply_no_nan
from tedsl.ops._shapes import check_stretch


def _of_error(
    formula: Callable[..., Expr], input: Tensor, target: Tensor, name: str, *options: Any
) -> Tensor:
    operands = (*paired(input, target, name, warn=True), *options)
    return elementwise(lambda x, y, *rest: formula(x - y, *rest), *operands, name="losses")


def _weight(weight: Any, input: Tensor, name: str) -> Any:
    return None if weight is None else factor(weight, as_tensor(input, name), f"the weight of {name}")


def _weighted_mean(losses: Tensor, weight: Any, reduction: str) -> Tensor:
    if weight is None:
        return reduced(losses, reduction)
    return reduced(losses * weight, reduction, lambda: ops.sum(ops.broadcast_to_like(weight, losses)))


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Return ``weight * (input - target) ** 2``, from **values**. The mean divides by ``sum(weight)``."""
    losses = _of_error(lambda error: error * error, input, target, "mse_loss")
    return _weighted_mean(losses, _weight(weight, input, "mse_loss"), chosen(reduction, size_average, reduce))


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Return ``weight * |input - target|``, from **values**. The mean divides by ``sum(weight)``."""
    losses = _of_error(abs, input, target, "l1_loss")
    return _weighted_mean(losses, _weight(weight, input, "l1_loss"), chosen(reduction, size_average, reduce))


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: Scalar = 1.0,
) -> Tensor:
    """Return ``d ** 2 / (2 * beta)`` where ``|d| < beta``, else ``|d| - beta / 2``, from **values**.

    ``d`` is ``input - target``.
    """

    def loss(error: Expr, beta: Any) -> Expr:
        return fold.select(abs(error) >= beta, abs(error) - 0.5 * beta, error * error / (2 * beta))

    losses = _of_error(loss, input, target, "smooth_l1_loss", option(beta, "beta", 0))
    return reduced(losses, chosen(reduction, size_average, reduce))


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: Scalar = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Return ``d ** 2 / 2`` where ``|d| <= delta``, else ``delta * (|d| - delta / 2)``, from **values**.

    ``d`` is ``input - target``. Each loss is times ``weight``, and the mean divides by their number.
    """

    def loss(error: Expr, delta: Any) -> Expr:
        limited = ops.clip(error, -delta, delta)
        return limited * (error - 0.5 * limited)

    losses = _of_error(loss, input, target, "huber_loss", option(delta, "delta", 0, above=True))
    return reduced(losses if weight is None else losses * _weight(weight, input, "huber_loss"), reduction)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: Scalar = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return ``exp(input) - target * input``, from **log-rates**.

    Without ``log_input`` it takes rates, and is ``input - target * log(input + eps)``. ``full`` adds
    Stirling's approximation of ``log(target!)`` where ``target > 1``.
    """

    def loss(x: Expr, count: Expr, eps: Any) -> Expr:
        x, count = fold.unify(x, count)
        # Where 0 log 0 is 0, the logarithm is taken of 1, so that its slope is finite.
        rate = ops.exp(x) if log_input else x
        log_rate = x if log_input else ops.log(x + eps + ((count == 0) & (x + eps == 0)))
        value = rate - multiply_no_nan(count * (x != math.inf), log_rate)
        stirling = (count + 0.5) * ops.log(count) - count + 0.5 * math.log(2 * math.pi)
        return value + fold.select(count > 1, stirling, 0) if full else value

    losses = elementwise(loss, *paired(input, target, "poisson_nll_loss"), option(eps, "eps"), name="losses")
    return reduced(losses, chosen(reduction, size_average, reduce))


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | Scalar,
    full: bool = False,
    eps: Scalar = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Return ``(log(v) + (input - target) ** 2 / v) / 2``, from **means** and variances.

    ``v`` is ``max(var, eps)``, and its gradient goes to ``var`` even below ``eps``. ``var`` is a number,
    broadcasts to the input, or lacks its last axis; a negative one is an error. ``full`` adds
    ``log(2 * pi) / 2``.
    """
    input, target = paired(input, target, "gaussian_nll_loss")
    if not isinstance(var, Tensor | list | tuple) and not getattr(var, "ndim", 0):
        var = ops.full((), option(var, "var", 0), input.dtype)
    var = as_tensor(var, "the variances of gaussian_nll_loss")
    if input.ndim and same_shape(var.shape, input.shape[:-1]):
        var = ops.expand_dims(var, -1)
    check_stretch(var, input)

    def floored(var: Expr, fixed: Expr, eps: Any) -> Expr:
        return not_negative(var, "each variance", fold.select(var < eps, eps + (var - fixed), var))

    def loss(x: Expr, y: Expr, v: Expr, log_v: Expr) -> Expr:
        value = 0.5 * (log_v + (x - y) ** 2 / v)
        return value + 0.5 * math.log(2 * math.pi) if full else value

    variance = elementwise(floored, var, stop_gradient(var), option(eps, "eps"), name="variance")
    return reduced(elementwise(loss, input, target, variance, ops.log(variance), name="losses"), reduction)
