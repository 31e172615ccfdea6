"""Losses that treat each element as its own yes-or-no question."""

from __future__ import annotations

from typing import Any

from tedsl import ops
from tedsl.autodiff import stop_gradient
from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import promote
from tedsl.ir.expr import Expr
from tedsl.lang.broadcast import elementwise
from tedsl.lang.tensor import Tensor
from tedsl.nn._arguments import factor, matching, option, paired, probability
from tedsl.nn._cross_entropy import focused
from tedsl.nn._reduction import chosen, reduced
from tedsl.ops._arguments import Scalar, shown
from tedsl.ops._elementwise import decay, multiply_no_nan

_LEAST_LOG = -100.0
_LEAST_VARIANCE = 9.999999960041972e-13
"""PyTorch's floor under ``p * (1 - p)`` in the gradient: 1e-12, rounded to float32."""


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return ``-weight * (target * log(input) + (1 - target) * log(1 - input))``, from **probabilities**.

    As in PyTorch, each logarithm is at least -100, and the gradient ``(input - target) / (input * (1 -
    input))`` divides by at least 1e-12. An input or a target outside ``[0, 1]`` is an error.
    """
    input, target = matching(input, target, "binary_cross_entropy")

    def loss(input: Expr, fixed: Expr, target: Expr, weight: Any) -> Expr:
        p, fixed, y = fold.unify(input, fixed, target)
        saturated = fixed * (1 - fixed) < _LEAST_VARIANCE
        moving = fold.select(saturated, fixed, p)
        value = -(
            y * ops.clip(ops.log(moving), _LEAST_LOG) + (1 - y) * ops.clip(ops.log1p(-moving), _LEAST_LOG)
        )
        # This term is 0. It gives a saturated input the bounded slope.
        value += fold.select(saturated, (p - fixed) * (fixed - y) * (1 / _LEAST_VARIANCE), 0)
        value = probability(target, "the target of binary_cross_entropy", weight * value)
        return probability(input, "the input of binary_cross_entropy", value)

    weight = factor(weight, input, "the weight of binary_cross_entropy")
    losses = elementwise(loss, input, stop_gradient(input), target, weight, name="losses")
    return reduced(losses, chosen(reduction, size_average, reduce))


def _logistic_losses(logits: Tensor, target: Tensor, weight: Any = 1, pos_weight: Any = None) -> Tensor:
    """Return ``y * softplus(-x) + (1 - y) * softplus(x)``. One exponential serves both, and the gradient."""

    def loss(x: Expr, small: Expr, y: Expr, weight: Any, pos_weight: Any = None) -> Expr:
        y = fold.cast(y, x.dtype)
        yes, no = y if pos_weight is None else pos_weight * y, 1 - y
        both = 1 if pos_weight is None else yes + no
        return weight * (multiply_no_nan(fold.select(x > 0, no, -yes), x) + both * ops.log1p(small))

    logits = logits.astype(promote(logits.dtype, target.dtype))
    extra = () if pos_weight is None else (pos_weight,)
    return elementwise(loss, logits, decay(logits), target, weight, *extra, name="losses")


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Return ``-weight * (pos_weight * target * log(p) + (1 - target) * log(1 - p))``, from **logits**.

    ``p`` is ``sigmoid(input)``. Nothing overflows, and tiny losses keep their precision.
    """
    name = "binary_cross_entropy_with_logits"
    input, target = matching(input, target, name)
    positive = None if pos_weight is None else factor(pos_weight, input, f"the pos_weight of {name}")
    losses = _logistic_losses(input, target, factor(weight, input, f"the weight of {name}"), positive)
    return reduced(losses, chosen(reduction, size_average, reduce))


def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return ``log(1 + exp(-target * input))``, from **logits** and targets of 1 or -1."""
    input, target = paired(input, target, "soft_margin_loss")
    return reduced(ops.softplus(-(input * target)), chosen(reduction, size_average, reduce))


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return ``binary_cross_entropy_with_logits`` averaged over the last axis, from **logits**."""
    input, target = paired(input, target, "multilabel_soft_margin_loss")
    weight = factor(weight, input, "the weight of multilabel_soft_margin_loss")
    losses = ops.mean(_logistic_losses(input, target, weight), axis=-1)
    return reduced(losses, chosen(reduction, size_average, reduce))


def sigmoid_focal_loss(
    input: Tensor, target: Tensor, alpha: Scalar | None = 0.25, gamma: Scalar = 2.0, reduction: str = "mean"
) -> Tensor:
    """Return ``-a * (1 - p) ** gamma * log(p)`` for each element, from **logits**.

    For a target of 1, ``p`` is ``sigmoid(input)`` and ``a`` is ``alpha``; for 0, each is one minus that.
    ``alpha=None`` weighs both alike.
    """
    input, target = matching(input, target, "sigmoid_focal_loss")
    input = input.astype(promote(input.dtype, target.dtype))
    small = decay(input)

    def loss(x: Expr, small: Expr, y: Expr, gamma: Any, alpha: Any = None) -> Expr:
        y = fold.cast(y, x.dtype)
        wrong = fold.select(x > 0, 1 - y, y)
        surprise = multiply_no_nan(wrong, fold.select(x > 0, x, -x)) + ops.log1p(small)
        error = (wrong + (1 - wrong) * small) / (1 + small)
        return (1 if alpha is None else alpha * y + (1 - alpha) * (1 - y)) * focused(surprise, error, gamma)

    options = (option(gamma, "gamma", 0), *(() if alpha is None else (option(alpha, "alpha", 0, 1),)))
    return reduced(elementwise(loss, input, small, target, *options, name="losses"), reduction)


def dice_loss(
    input: Tensor, target: Tensor, smooth: Scalar = 1e-5, squared: bool = False, reduction: str = "mean"
) -> Tensor:
    """Return ``1 - (2 * sum(input * target) + smooth) / (sum(input) + sum(target) + smooth)``.

    It takes **probabilities**. The sums run over each sample: all axes but the first, or a whole vector.
    With ``squared`` the divisor sums squares, as in V-Net.
    """
    input, target = matching(input, target, "dice_loss")
    if not input.ndim:
        raise ShapeError(located(f"{shown(input)}, but dice_loss needs at least one axis to sum over"))
    smooth, target = option(smooth, "smooth", 0), target.astype(promote(input.dtype, target.dtype))
    axes = range(min(input.ndim - 1, 1), input.ndim)
    overlap = ops.sum(input * target, axes)
    both = ops.sum(input**2 + target**2 if squared else input + target, axes)
    return reduced(1 - (2 * overlap + smooth) / (both + smooth), reduction)
