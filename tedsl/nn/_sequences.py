"""Losses that sum over all the alignments, or all the labellings, of a sequence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tedsl import ops
from tedsl.autodiff.controls import Redirect, copy, custom_gradient
from tedsl.autodiff.transforms import gradient
from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import promote, working_dtype
from tedsl.ir.expr import Expr
from tedsl.lang.broadcast import elementwise
from tedsl.lang.compute import compute
from tedsl.lang.recurrence import recurrence
from tedsl.lang.tensor import Extent, Tensor, as_scalar, format_shape, same_extent, same_shape
from tedsl.nn._arguments import floats, option
from tedsl.nn._reduction import reduced
from tedsl.ops._arguments import Scalar, as_indices, is_integer, shown

_NEVER = -math.inf
"""The log-probability of what cannot happen."""


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Return the connectionist temporal classification loss, from **log-probabilities** ``(T, N, C)``.

    ``targets`` is ``(N, S)``, or all the samples' labels in one row. Without ``N`` there is one sample. The
    mean divides each loss by its target's length first. With too few frames for the labels the loss is
    infinite and its gradient NaN, or with ``zero_infinity`` both are 0.
    """
    return ctc(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity, False)


def ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    as_if_normalised: bool,
) -> Tensor:
    """``as_if_normalised`` adds ``exp(log_probs)`` to the gradient, as PyTorch does."""
    log_probs = floats(log_probs, "the log_probs of ctc_loss")
    if log_probs.ndim not in (2, 3):
        raise ShapeError(
            located(f"{shown(log_probs)}, but ctc_loss needs (T, N, C), or (T, C) for one sample")
        )
    x = _widened(log_probs if log_probs.ndim == 3 else ops.expand_dims(log_probs, 1))
    frames, batch, classes = x.shape
    blank = _class(blank, classes, "blank", from_end=False)
    input_lengths = _lengths(input_lengths, batch, "input_lengths")
    target_lengths = _lengths(target_lengths, batch, "target_lengths")
    labels, kept = _ctc_labels(as_indices(targets, "the targets of ctc_loss"), target_lengths, frames, blank)
    emitted = compute((frames, batch, labels.shape[1]), lambda t, n, u: x[t, n, labels[n, u]], "emitted")
    waits = compute((frames, batch), lambda t, n: x[t, n, blank], "waits")
    may_skip = compute(
        labels.shape, lambda n, u: labels[n, u] != labels[n, fold.maximum(u - 1, 0)], "may_skip"
    )

    def paths(alpha: Sequence[Tensor], t: Expr, n: Expr, u: Expr) -> tuple[Expr, Expr]:
        """After ``t`` frames: the paths that end in the blank before label ``u``, and those in it."""
        in_blank, in_label = alpha
        ready = ops.logaddexp(in_blank[t - 1, n, u], in_label[t - 1, n, u - 1])
        entering = fold.select(may_skip[n, u], ready, in_blank[t - 1, n, u])
        staying = ops.logaddexp(in_label[t - 1, n, u], entering)
        return (
            fold.select(t > 0, ready + waits[t - 1, n], fold.select(u == 0, 0.0, _NEVER)),
            fold.select(t > 0, staying + emitted[t - 1, n, u], _NEVER),
        )

    in_blank, in_label = recurrence((frames + 1, *labels.shape), paths, (x.dtype,) * 2, "alpha", _NEVER)

    def loss(n: Expr) -> Expr:
        t, u = input_lengths[n], fold.index(kept[n])
        return -ops.logaddexp(in_blank[t, n, u], fold.select(u > 0, in_label[t, n, u - 1], _NEVER))

    losses = compute((batch,), loss, "sample_loss")

    def extra(t: Expr, n: Expr, c: Expr) -> Expr:
        """Terms whose gradient is added to that of the losses, and whose value is not."""
        is_impossible = losses[n] == math.inf
        terms = ops.exp(x[t, n, c]) if as_if_normalised else 0
        if not zero_infinity:
            terms = fold.select(is_impossible, x[t, n, c] * math.nan, terms)
        return fold.select(t < input_lengths[n], terms, 0)

    if as_if_normalised or not zero_infinity:
        losses = copy(losses, Redirect(losses + ops.sum(compute(x.shape, extra, "extra"), (0, 2))))
    if zero_infinity:
        losses = ops.where(losses == math.inf, 0, losses)
    if isinstance(reduction, str) and reduction == "mean":
        losses = losses / ops.maximum(target_lengths, 1)
    losses = losses if log_probs.ndim == 3 else ops.reshape(losses, ())
    return reduced(losses, reduction).astype(log_probs.dtype)


def _ctc_labels(targets: Tensor, lengths: Tensor, frames: Extent, blank: Any) -> tuple[Tensor, Tensor]:
    """Return each sample's labels, with one blank or more after them, and how many there are."""
    batch = lengths.shape[0]
    if targets.ndim == 2 and same_extent(targets.shape[0], batch):
        longest, kept = fold.index(targets.shape[1]), lengths

        def label(n: Expr, u: Expr) -> Expr:
            return targets(n, u)

    elif targets.ndim == 1:
        # Any more labels than frames are as impossible to emit as one more.
        longest = fold.minimum(fold.index(targets.shape[0]), frames + 1)
        starts, kept = ops.cumsum(lengths) - lengths, ops.minimum(lengths, frames + 1)

        def label(n: Expr, u: Expr) -> Expr:
            return targets(starts[n] + u)

    else:
        message = (
            f"{shown(targets)}, but for {batch} samples ctc_loss needs ({batch}, S), or one row of labels"
        )
        raise ShapeError(located(message))
    return compute(
        (batch, longest + 1),
        lambda n, u: fold.select((u < longest) & (u < lengths[n]), fold.index(label(n, u)), blank),
        targets.name,
    ), kept


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Any,
    target_lengths: Any,
    blank: int = -1,
    clamp: Scalar = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Tensor:
    """Return the RNN transducer's loss, from **logits** ``(N, T, U + 1, C)`` and ``targets`` ``(N, U)``.

    A ``clamp`` above 0 limits each element of each sample's gradient to that size. Without
    ``fused_log_softmax``, ``logits`` are log-probabilities.
    """
    logits, targets = (
        floats(logits, "the logits of rnnt_loss"),
        as_indices(targets, "the targets of rnnt_loss"),
    )
    if logits.ndim != 4 or targets.ndim != 2 or not same_extent(targets.shape[0], logits.shape[0]):
        message = f"{shown(logits)} and {shown(targets)}, but rnnt_loss needs (N, T, U + 1, C) and (N, U)"
        raise ShapeError(located(message))
    batch, frames, positions, classes = logits.shape
    if isinstance(positions, int) and isinstance(targets.shape[1], int) and positions != targets.shape[1] + 1:
        message = f"{shown(logits)} and {shown(targets)}, but rnnt_loss needs one more position than labels"
        raise ShapeError(located(f"{message}: {targets.shape[1] + 1} on axis 2"))
    blank, clamp = _class(blank, classes, "blank", from_end=True), option(clamp, "clamp")
    logit_lengths = _lengths(logit_lengths, batch, "logit_lengths")
    target_lengths = _lengths(target_lengths, batch, "target_lengths")

    def sample_losses(x: Tensor) -> Tensor:
        total = ops.logsumexp(x, -1) if fused_log_softmax else ops.zeros(x.shape[:3], x.dtype)

        def emit(n: Expr, t: Expr, u: Expr) -> Expr:
            exists = (t < logit_lengths[n]) & (u < target_lengths[n])
            return fold.select(exists, x[n, t, u, targets[n, u]] - total[n, t, u], _NEVER)

        waits = compute(total.shape, lambda n, t, u: x[n, t, u, blank] - total[n, t, u], "waits")
        emits = compute(total.shape, emit, "emits")

        def paths(alpha: Tensor, n: Expr, t: Expr, u: Expr) -> Expr:
            """The paths that have consumed ``t`` frames, and emitted ``u`` labels."""
            by_blank = fold.select(t > 0, alpha[n, t - 1, u] + waits[n, t - 1, u], _NEVER)
            by_label = fold.select((u > 0) & (t < frames), alpha[n, t, u - 1] + emits[n, t, u - 1], _NEVER)
            return fold.select((t == 0) & (u == 0), 0, ops.logaddexp(by_blank, by_label))

        alpha = recurrence((batch, frames + 1, positions), paths, x.dtype, "alpha")
        return compute((batch,), lambda n: -alpha[n, logit_lengths[n], target_lengths[n]], "sample_loss")

    def clamped(x: Tensor) -> Any:
        losses = sample_losses(x)

        def backward(upstream: Tensor) -> Tensor:
            (slopes,) = gradient(ops.sum(losses), [x])
            slopes = ops.where(clamp > 0, ops.clip(slopes, -clamp, clamp), slopes)
            return slopes * ops.reshape(upstream, (batch, 1, 1, 1))

        return losses, backward

    is_free = isinstance(clamp, float) and clamp <= 0
    losses = (sample_losses if is_free else custom_gradient(clamped))(_widened(logits))
    return reduced(losses, reduction).astype(logits.dtype)


def crf_loss(
    emissions: Tensor,
    tags: Tensor,
    transitions: Tensor,
    lengths: Any = None,
    start_transitions: Tensor | None = None,
    end_transitions: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the negative log-likelihood of ``tags`` ``(N, T)`` under a linear-chain CRF.

    A labelling's score is the sum of its ``emissions`` ``(N, T, K)``, of ``transitions[i, j]`` for each step
    from tag ``i`` to tag ``j``, and of the scores for its first and its last tag. ``-inf`` forbids a choice.
    """
    emissions, tags = floats(emissions, "the emissions of crf_loss"), as_indices(tags, "the tags of crf_loss")
    if emissions.ndim != 3 or not same_shape(tags.shape, emissions.shape[:2]):
        raise ShapeError(
            located(f"{shown(emissions)} and {shown(tags)}, but crf_loss needs (N, T, K) and (N, T)")
        )
    batch, steps, kinds = emissions.shape
    dtype = promote(emissions.dtype, floats(transitions, "the transitions of crf_loss").dtype)

    def scores(given: Any, shape: Sequence[Extent], name: str) -> Tensor:
        tensor = ops.zeros(shape, dtype) if given is None else floats(given, f"the {name} of crf_loss")
        if not same_shape(tensor.shape, shape):
            message = f"{shown(tensor)} and {shown(emissions)}, but {name} must be {format_shape(shape)}"
            raise ShapeError(located(message))
        return _widened(tensor, dtype)

    x, moves = _widened(emissions, dtype), scores(transitions, (kinds, kinds), "transitions")
    first, last = (
        scores(start_transitions, (kinds,), "start_transitions"),
        scores(end_transitions, (kinds,), "end_transitions"),
    )
    lengths = _lengths(lengths, batch, "lengths", steps)

    def step(alpha: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        t, emitted = inputs
        alpha = emitted + ops.where(t == 0, first, ops.logsumexp(alpha[:, :, None] + moves, 1))
        return alpha, alpha

    _, alpha = ops.scan(step, ops.zeros((batch, kinds), x.dtype), (ops.arange(steps), ops.swapaxes(x, 0, 1)))

    def final(n: Expr, k: Expr) -> Expr:
        return fold.select(lengths[n] == 0, 0, alpha[lengths[n] - 1, n, k] + last[k])

    def gold(n: Expr, t: Expr) -> Expr:
        tag = tags[n, t]
        score = x[n, t, tag] + fold.select(t > 0, moves[tags[n, t - 1], tag], first[tag])
        return fold.select(t < lengths[n], score + fold.select(t == lengths[n] - 1, last[tag], 0), 0)

    total = ops.logsumexp(compute((batch, kinds), final, "final"), 1)
    losses = ops.where(lengths == 0, 0, total - ops.sum(compute(tags.shape, gold, "gold"), 1))
    return reduced(losses, reduction).astype(dtype)


def soft_dtw(
    x: Tensor,
    y: Tensor,
    gamma: Scalar = 1.0,
    x_lengths: Any = None,
    y_lengths: Any = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the soft dynamic time warping cost between ``x`` ``(N, T, D)`` and ``y`` ``(N, S, D)``.

    It is ``-gamma * log(sum(exp(-cost / gamma)))`` over the alignments, each of which costs the sum of the
    squared distances between the points that it pairs.
    """
    x, y = floats(x, "the x of soft_dtw"), floats(y, "the y of soft_dtw")
    if x.ndim != 3 or y.ndim != 3 or not same_shape(x.shape[::2], y.shape[::2]):
        raise ShapeError(located(f"{shown(x)} and {shown(y)}, but soft_dtw needs (N, T, D) and (N, S, D)"))
    dtype, gamma = promote(x.dtype, y.dtype), as_scalar(option(gamma, "gamma", 0, above=True))
    (batch, rows, _), columns = x.shape, y.shape[1]
    x_lengths, y_lengths = (
        _lengths(x_lengths, batch, "x_lengths", rows),
        _lengths(y_lengths, batch, "y_lengths", columns),
    )
    costs = ops.sum((_widened(x, dtype)[:, :, None] - _widened(y, dtype)[:, None]) ** 2, -1)
    scores = elementwise(lambda cost: fold.cast(-cost / gamma, cost.dtype), costs, name="scores")

    def paths(alpha: Tensor, n: Expr, i: Expr, j: Expr) -> Expr:
        """The alignments of the first ``i`` points with the first ``j``."""
        before = ops.logaddexp(ops.logaddexp(alpha[n, i - 1, j], alpha[n, i, j - 1]), alpha[n, i - 1, j - 1])
        return fold.select(
            (i > 0) & (j > 0), before + scores[n, i - 1, j - 1], fold.select(i + j == 0, 0.0, _NEVER)
        )

    alpha = recurrence((batch, rows + 1, columns + 1), paths, scores.dtype, "alpha")
    losses = compute((batch,), lambda n: 0 - gamma * alpha[n, x_lengths[n], y_lengths[n]], "sample_loss")
    return reduced(losses, reduction).astype(dtype)


def _widened(x: Tensor, dtype: str | None = None) -> Tensor:
    """Return ``x`` in the working type, under its own name, which errors show."""
    wide = working_dtype(dtype or x.dtype)
    return x if x.dtype == wide else elementwise(lambda value: value.astype(wide), x, name=x.name)


def _lengths(given: Any, batch: Extent, name: str, default: Extent | None = None) -> Tensor:
    if given is None and default is not None:
        return ops.full((batch,), default, "int64")
    lengths = as_indices(given, name)
    lengths = lengths if lengths.ndim else ops.reshape(lengths, (1,))
    if not same_shape(lengths.shape, (batch,)):
        raise ShapeError(
            located(f"{shown(lengths)}, but {name} needs one length for each of {batch} samples")
        )
    return lengths


def _class(index: Any, classes: Extent, name: str, from_end: bool) -> Any:
    if not is_integer(index):
        raise DTypeError(located(f"{name} must be a Python integer, not {index!r}"))
    chosen = classes + int(index) if from_end and index < 0 else int(index)
    if isinstance(chosen, int) and (chosen < 0 or (isinstance(classes, int) and chosen >= classes)):
        raise ShapeError(located(f"{name} is {index}, but there are {classes} classes"))
    return chosen
