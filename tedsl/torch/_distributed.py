"""Cross-entropy over classes that are sharded across processes."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as distributed

from tedsl import ops
from tedsl.autodiff import stop_gradient
from tedsl.errors import located
from tedsl.ir.dtypes import working_dtype
from tedsl.lang import reducers
from tedsl.lang.compute import compute
from tedsl.lang.functions import if_then_else
from tedsl.lang.tensor import Tensor
from tedsl.nn._arguments import floats, is_zero, option
from tedsl.nn._classes import Labels
from tedsl.nn._cross_entropy import capped
from tedsl.nn._reduction import reduced
from tedsl.ops._elementwise import times
from tedsl.ops._reductions import reduce_over
from tedsl.torch._dispatch import is_autocast
from tedsl.torch._errors import TorchBoundsError, TorchDTypeError, TorchShapeError
from tedsl.torch._operators import op


def vocab_parallel_cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    group: Any = None,
    *,
    weight: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> torch.Tensor:
    """Return the cross-entropy of logits whose last axis, the classes, is split over ``group`` in rank order.

    ``input`` is this process's shard, ``(..., its classes)``; shards may differ in size. ``target`` and
    ``weight`` are whole, and the same everywhere. So is the result, and its backward pass gives each
    process the gradient of its own shard, with no communication. The forward pass exchanges the shards'
    sizes, and three numbers a row, or four with ``label_smoothing``.
    """
    # Every process learns of a bad call, so that none waits for another that has raised.
    fits = input.ndim > 0 and input.shape[:-1] == target.shape
    valid = fits and input.is_floating_point() and target.dtype == torch.int64
    own = torch.tensor([input.shape[-1] if valid else -1, target.numel()], device=input.device)
    sizes, rows = _all_gather(own, group).T.tolist()
    if not fits:
        message = f"logits of shape {tuple(input.shape)} need labels of that shape without its last axis"
        raise TorchShapeError(located(f"{message}, not {tuple(target.shape)}"))
    if not valid:
        message = f"expected floating logits and torch.int64 labels, not {input.dtype} and {target.dtype}"
        raise TorchDTypeError(located(message))
    if -1 in sizes or len(set(rows)) > 1:
        problem = (
            f"rank {sizes.index(-1)} has bad arguments" if -1 in sizes else f"the ranks have {rows} rows"
        )
        raise TorchShapeError(
            located(f"{problem}; each needs the same labels, and its shard of their logits")
        )
    labels, classes, first = target.reshape(-1), sum(sizes), sum(sizes[: distributed.get_rank(group)])
    _check_classes(labels, weight, classes, ignore_index)

    shard = input.reshape(len(labels), input.shape[-1])
    own_weights = None if weight is None else weight[first : first + shard.shape[1]]
    summary = torch.stack(_summarise(shard, labels - first, own_weights, label_smoothing != 0, softcap))
    options = classes, ignore_index, reduction, label_smoothing or 0, z_loss or 0
    loss = _combine(_Gather.apply(summary, group), labels, weight, *options)
    loss = loss if is_autocast(input) else loss.to(input.dtype)
    return loss.reshape(target.shape) if reduction == "none" else loss


def _check_classes(labels: torch.Tensor, weight: Any, classes: int, ignore_index: int) -> None:
    if weight is not None and weight.shape != (classes,):
        message = f"weight needs one value for each of the {classes} classes of all the shards"
        raise TorchShapeError(located(f"{message}, but has shape {tuple(weight.shape)}"))
    outside = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    for position in outside.nonzero()[:1, 0].tolist():
        message = f"the label at {position} is {labels[position]}, but the shards hold {classes} classes"
        raise TorchBoundsError(located(message))


def _all_gather(own: torch.Tensor, group: Any) -> torch.Tensor:
    parts = [torch.empty_like(own) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(parts, own, group)
    return torch.stack(parts)


class _Gather(torch.autograd.Function):
    """Every process goes on to compute the same loss, so each already has the gradient of its own part."""

    @staticmethod
    def forward(context: Any, own: torch.Tensor, group: Any) -> torch.Tensor:
        context.rank = distributed.get_rank(group)
        return _all_gather(own, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return upstream[context.rank], None


@op
def _summarise(logits: Tensor, labels: Tensor, weights: Tensor | None, smooths: bool, softcap: Any) -> Any:
    """Return each row's maximum, its other exponentials' sum, its label's logit or 0, and its logits' sum."""
    x = capped(floats(logits, "the logits").astype(working_dtype(logits.dtype)), softcap)
    peak = stop_gradient(reduce_over(reducers.max, x, x.shape, [1], False, "peak"))
    shift = ops.where(peak == -math.inf, 0, peak)

    def other(i: Any, j: Any) -> Any:
        return if_then_else(j == labels[i], 0, ops.exp(x[i, j] - shift[i]))

    def pick(i: Any) -> Any:
        return if_then_else((labels[i] >= 0) & (labels[i] < x.shape[1]), x[i, labels[i]], 0)

    def weighted(i: Any, j: Any) -> Any:
        return x[i, j] if weights is None else times(weights[j].astype(x.dtype), x[i, j])

    summary = (
        peak,
        reduce_over(reducers.sum, other, x.shape, [1], False, "others"),
        compute(labels.shape, pick),
    )
    return (*summary, reduce_over(reducers.sum, weighted, x.shape, [1], False, "sum")) if smooths else summary


@op
def _combine(
    summaries: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    classes: int,
    ignore_index: int,
    reduction: str,
    label_smoothing: Any,
    z_loss: Any,
) -> Tensor:
    smoothing = option(label_smoothing, "label_smoothing", 0, 1)
    weights = None if weights is None else weights.astype(summaries.dtype)
    peaks = stop_gradient(summaries[:, 0])
    peak, picked = ops.max(peaks, 0), ops.sum(summaries[:, 2], 0)
    others = ops.sum(summaries[:, 1] * ops.exp(peaks - peak), 0)
    # With the label's term kept apart, a tiny loss is not lost against 1.
    log_total = ops.log1p(others + ops.expm1(picked - peak))
    labels = Labels(targets, 1, weights, ignore_index)
    label_weights = labels.rows(labels.weight, "row_weight")
    losses = label_weights * ((peak - picked) + log_total)
    if not is_zero(smoothing):
        all_weights = classes if weights is None else ops.sum(weights)
        uniform = (all_weights * (peak + log_total) - ops.sum(summaries[:, 3], 0)) / classes
        losses = (1 - smoothing) * losses + smoothing * uniform
    if not is_zero(z_loss):
        losses = losses + label_weights * z_loss * (peak + log_total) ** 2
    return reduced(labels.rows(losses), reduction, labels.divisor)
