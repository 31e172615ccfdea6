"""Cross-entropy from logits, and its relatives for log-probabilities and probabilities."""

from __future__ import annotations

import operator
from typing import Any

from tedsl import ops
from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, promote, working_dtype
from tedsl.ir.expr import ZERO, Expr
from tedsl.lang import reducers
from tedsl.lang.broadcast import broadcast_read, elementwise
from tedsl.lang.compute import compute
from tedsl.lang.tensor import Tensor, as_scalar, same_shape
from tedsl.nn._arguments import floats, is_zero, matching, not_negative, option
from tedsl.nn._classes import Labels, class_axis, class_weights
from tedsl.nn._reduction import reduced
from tedsl.ops._arguments import Scalar, as_tensor, inserted, is_integer, replaced, shown
from tedsl.ops._elementwise import multiply_no_nan, times
from tedsl.ops._reductions import reduce_over
from tedsl.ops._softmax import Normaliser, log_probabilities, normaliser

_LARGEST_CAP = 3e38
"""A larger one is infinite in float32, and makes every logit NaN."""


def softmax_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: Scalar = 0.0,
    z_loss: Scalar = 0.0,
    softcap: Scalar | None = None,
    return_log_prob: bool = False,
) -> Any:
    """Return ``-sum(weights * q * log_softmax(logits))`` over the classes, from **logits**.

    ``logits`` is ``(C,)``, ``(N, C)`` or ``(N, C, d1, ...)``. Integer ``targets`` are labels, with no
    class axis; floating ones are class probabilities. ``q`` is their distribution, mixed with
    ``label_smoothing`` parts of the uniform one, and ``0 log 0`` is 0.

    With labels, a row labelled ``ignore_index`` has no loss, and the mean divides by the sum of the
    other labels' weights. With probabilities it divides by the number of rows.

    ``softcap`` first replaces the logits by ``softcap * tanh(logits / softcap)``. ``z_loss`` adds
    ``z_loss * logsumexp(logits) ** 2`` to each row, times its label's weight. With ``return_log_prob``
    the result is ``(loss, log_softmax(logits))``.
    """
    name = "softmax_cross_entropy"
    logits, targets = floats(logits, f"the logits of {name}"), as_tensor(targets, f"the targets of {name}")
    smoothing, z_loss = option(label_smoothing, "label_smoothing", 0, 1), option(z_loss, "z_loss")
    axis, dtype = class_axis(logits, name), promote(logits.dtype, targets.dtype)
    labels = None
    if targets.dtype in FLOATS:
        _check_probabilities(logits, targets, ignore_index)
        weights = class_weights(weights, _widened(logits, dtype), axis)
    else:
        labels = Labels.of(_widened(logits, dtype), targets, weights, ignore_index, name)

    x = capped(_widened(logits, dtype), softcap)
    by = normaliser(x, [axis], None if labels is None or return_log_prob else labels.is_label)
    if labels is None:
        loss = reduced(_probability_losses(x, by, targets, weights, axis, smoothing, z_loss), reduction)
    else:
        loss = reduced(label_losses(x, by, labels, smoothing, z_loss), reduction, labels.divisor)
    return (
        (loss.astype(dtype), log_probabilities(x, by).astype(dtype))
        if return_log_prob
        else loss.astype(dtype)
    )


def _widened(logits: Tensor, dtype: str) -> Tensor:
    """Return the logits in the working type, under their own name, which errors show."""
    wide = working_dtype(dtype)
    return logits if logits.dtype == wide else elementwise(lambda x: x.astype(wide), logits, name=logits.name)


def capped(logits: Tensor, softcap: Scalar | None) -> Tensor:
    if softcap is None:
        return logits
    cap = option(softcap, "softcap", 0, _LARGEST_CAP, above=True)
    squashed = elementwise(lambda x, cap: ops.tanh(x / cap), logits, cap, name="squashed")
    return elementwise(lambda y, cap: cap * y, squashed, cap, name=logits.name)


def _check_probabilities(logits: Tensor, targets: Tensor, ignore_index: Any) -> None:
    if not same_shape(logits.shape, targets.shape):
        raise ShapeError(
            located(
                f"{shown(logits)} and {shown(targets)}, but {targets.dtype} targets are class probabilities, "
                'and need the shape of the logits. If they are labels, use .astype("int64")'
            )
        )
    if is_integer(ignore_index) and ignore_index >= 0:
        message = (
            f"{targets.name!r} holds probabilities, so ignore_index={ignore_index} has no label to match"
        )
        raise ShapeError(located(f"{message}; give the rows to ignore probabilities of 0"))


def label_losses(x: Tensor, by: Normaliser, labels: Labels, smoothing: Any, z_loss: Any) -> Tensor:
    """Return each row's weighted loss, and 0 for an ignored row. A mean divides by ``labels.divisor()``."""
    axis, weights, classes = labels.axis, labels.weights, x.shape[labels.axis]
    smooths = not is_zero(smoothing)
    smoothing, z_loss = as_scalar(smoothing), as_scalar(z_loss)
    if smooths:
        gaps = _weighted_gaps(x, by, axis, lambda *i: 1 if weights is None else weights(i[axis]))
        all_weights = classes if weights is None else ops.sum(weights)()

    def loss(*i: Expr) -> Expr:
        peak, log_total = (each(*inserted(i, axis, ZERO)) for each in by)
        value = labels.weighted(log_total - (labels.picked(x, *i) - peak), *i)
        if smooths:
            uniform = (all_weights * log_total - gaps(*i)) / classes
            value = times(1 - smoothing, value) + times(smoothing, uniform)
        if not is_zero(z_loss):
            value = value + labels.weight(*i) * z_loss * (peak + log_total) ** 2
        return value

    return labels.rows(loss)


def _weighted_gaps(x: Tensor, by: Normaliser, axis: int, share: Any) -> Tensor:
    """Return ``sum(share * (x - peak))``, to which a masked class with no share adds nothing."""

    def gap(*i: Expr) -> Expr:
        return times(share(*i), x(*i) - broadcast_read(by.peak, i))

    return reduce_over(reducers.sum, gap, x.shape, [axis], False, "gaps")


def _probability_losses(
    x: Tensor, by: Normaliser, targets: Tensor, weights: Tensor | None, axis: int, smoothing: Any, z_loss: Any
) -> Tensor:
    def share(*i: Expr) -> Expr:
        q = fold.cast(targets(*i), x.dtype)
        if not is_zero(smoothing):
            classes = fold.cast(fold.index(x.shape[axis]), x.dtype)
            q = (1 - as_scalar(smoothing)) * q + as_scalar(smoothing) / classes
        return q if weights is None else weights(i[axis]) * q

    gaps = _weighted_gaps(x, by, axis, share)
    shares = reduce_over(reducers.sum, share, x.shape, [axis], False, "shares")

    def loss(*i: Expr) -> Expr:
        peak, log_total = (each(*inserted(i, axis, ZERO)) for each in by)
        value = shares(*i) * log_total - gaps(*i)
        return value if is_zero(z_loss) else value + as_scalar(z_loss) * (peak + log_total) ** 2

    return compute(replaced(x.shape, axis), loss, "row_loss")


def nll_loss(
    predictions: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
) -> Tensor:
    """Return ``-weights[t] * predictions[t]`` for each label ``t``, from **log-probabilities**.

    ``predictions`` is ``(C,)``, ``(N, C)`` or ``(N, C, d1, ...)``. A label equal to ``ignore_index`` has
    no loss, and the mean divides by the sum of the other labels' weights.
    """
    predictions = floats(predictions, "the predictions of nll_loss")
    x = _widened(predictions, predictions.dtype)
    labels = Labels.of(x, targets, weights, ignore_index, "nll_loss")
    loss = operator.mul if weights is None else multiply_no_nan
    losses = labels.rows(lambda *i: loss(-labels.picked(x, *i), labels.weight(*i)))
    return reduced(losses, reduction, labels.divisor).astype(predictions.dtype)


def _per_sample(terms: Tensor) -> Tensor:
    return -ops.sum(terms) / (terms.shape[0] if terms.ndim > 1 else 1)


def cross_entropy(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return ``-sum(log(predictions) * targets) / batch``, from **probabilities**. It applies no softmax.

    ``batch`` is the length of the first axis, or 1 for a single distribution. ``0 log 0`` is 0.
    """
    predictions, targets = matching(predictions, targets, "cross_entropy")

    def term(p: Expr, y: Expr) -> Expr:
        return ops.xlogy(y, not_negative(p, "each probability of cross_entropy", p))

    return _per_sample(elementwise(term, predictions, targets, name="xlogy"))


def cross_entropy_with_logits(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return ``-sum(predictions * targets) / batch``, from **log-probabilities**, despite the name.

    For logits, use ``softmax_cross_entropy``. ``batch`` and ``0 log 0`` are as in ``cross_entropy``.
    """
    predictions, targets = matching(predictions, targets, "cross_entropy_with_logits")
    return _per_sample(elementwise(times, targets, predictions, name="terms"))


def focal_loss(
    logits: Tensor,
    targets: Tensor,
    gamma: Scalar = 2.0,
    alpha: Tensor | Scalar | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
) -> Tensor:
    """Return ``-alpha * (1 - p) ** gamma * log(p)`` for the label's probability ``p``, from **logits**.

    Shapes are as in ``softmax_cross_entropy`` with labels. ``alpha`` is one number, or one for each class.
    The mean divides by the number of labels other than ``ignore_index``. For independent classes, use
    ``sigmoid_focal_loss``.
    """
    logits, gamma = floats(logits, "the logits of focal_loss"), option(gamma, "gamma", 0)
    by_class = isinstance(alpha, list | tuple) or getattr(alpha, "ndim", 0) > 0
    scale = 1 if alpha is None or by_class else option(alpha, "alpha")
    x = _widened(logits, logits.dtype)
    labels = Labels.of(x, targets, alpha if by_class else None, ignore_index, "focal_loss")
    plain = Labels(labels.targets, labels.axis, None, ignore_index)
    surprise = label_losses(x, normaliser(x, [labels.axis], labels.is_label), plain, 0, 0)

    def loss(*i: Expr) -> Expr:
        value = focused(surprise(*i), -ops.expm1(-surprise(*i)), as_scalar(gamma))
        return as_scalar(scale) * labels.weighted(value, *i)

    return reduced(labels.rows(loss), reduction, plain.divisor).astype(logits.dtype)


def focused(surprise: Expr, error: Expr, gamma: Any) -> Expr:
    """Return ``error ** gamma * surprise``, with a finite slope where either is at its extreme."""
    focus = fold.select(error <= 0, fold.cast(fold.as_expr(gamma == 0), error.dtype), error**gamma)
    is_infinite = ops.isinf(surprise)
    return focus * multiply_no_nan(~is_infinite, surprise) + multiply_no_nan(is_infinite, surprise)
