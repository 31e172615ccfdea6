"""Softmax and its logarithms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tedsl.autodiff.controls import LogOfTotal, Redirect, copy, stop_gradient
from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang import reducers
from tedsl.lang.broadcast import broadcast_read, elementwise
from tedsl.lang.functions import exp, isinf, log, log1p
from tedsl.lang.tensor import Tensor
from tedsl.ops._arguments import Axes, as_floating, several_axes
from tedsl.ops._reductions import reduce_over, sum
from tedsl.ops._shapes import squeeze


class Normaliser(NamedTuple):
    """``logsumexp(x)`` as ``peak + log_total``, kept apart so that ``x - peak`` cancels exactly.

    Both keep the reduced axes, with length 1. ``peak`` has no gradient.
    """

    peak: Tensor
    log_total: Tensor


def _peak(x: Tensor, axes: Sequence[int]) -> Tensor:
    return stop_gradient(reduce_over(reducers.max, x, x.shape, axes, True, "peak"))


def _exponentials(x: Tensor, shift: Tensor) -> Tensor:
    return elementwise(lambda x, shift: exp(x - shift), x, shift, name="exponentials")


def normaliser(x: Tensor, axes: Sequence[int], is_leader: Callable[..., Expr] | None = None) -> Normaliser:
    """Return the normaliser of a softmax, with ``log_total`` accurate even when it is tiny.

    When one element dominates, the total is 1 plus terms that rounding would lose. So the others are
    also summed without it. ``is_leader(i, j, ...)`` names the one element of each row for which that
    matters; by default it is the maximum.
    """
    peak = _peak(x, axes)
    exponentials = _exponentials(x, peak)
    total = reduce_over(reducers.sum, exponentials, x.shape, axes, True, "total")

    def other(*i: Expr) -> Expr:
        leads = x(*i) == broadcast_read(peak, i) if is_leader is None else is_leader(*i)
        return fold.select(leads, 0, exponentials(*i))

    def excess(others: Expr, total: Expr) -> Expr:
        return fold.select((others < 0.5) & (total < 1.5), others, total - 1)

    others = reduce_over(reducers.sum, other, x.shape, axes, True, "others")
    # The excess is the total less 1, so it takes the gradient of the plain sum.
    over_one = copy(elementwise(excess, others, total, name="excess"), Redirect(total))
    return Normaliser(peak, elementwise(log1p, over_one, name="log_total"))


def log_probabilities(x: Tensor, by: Normaliser) -> Tensor:
    return elementwise(lambda x, peak, log_total: (x - peak) - log_total, x, *by, name="log_softmax")


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """Return ``exp(x) / sum(exp(x))`` along ``axis``, without overflow."""
    x = as_floating(x, "the input of softmax")
    weights = _exponentials(x, _peak(x, several_axes(axis, x)))
    return elementwise(
        lambda weight, total: weight / total, weights, sum(weights, axis, True), name="softmax"
    )


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """Return ``x - logsumexp(x)`` along ``axis``, accurate for probabilities near 1 too."""
    x = as_floating(x, "the input of log_softmax")
    return log_probabilities(x, normaliser(x, several_axes(axis, x)))


def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return ``log(sum(exp(x)))`` over ``axis``, without overflow.

    That of no elements, or of only ``-inf``, is ``-inf``, and has the gradient 0.
    """
    x = as_floating(x, "the input of logsumexp")
    axes = several_axes(axis, x)
    shift = elementwise(lambda peak: fold.select(isinf(peak), 0, peak), _peak(x, axes), name="shift")
    total = sum(_exponentials(x, shift), axes, keepdims=True)
    result = elementwise(lambda shift, total: shift + log(total), shift, total, name="logsumexp")
    result = result.op.revised(gradient_rule=LogOfTotal).output(0)
    return result if keepdims else squeeze(result, axes)
