"""Products, windows and losses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import nn, ops
from tedsl.ir.dtypes import HALVES
from tedsl.lang.compute import compute
from tedsl.lang.tensor import Tensor, same_extent
from tedsl.ops._arguments import replaced
from tedsl.torch.backend.operators.reductions import mean, total
from tedsl.torch.backend.operators.table import Masking, Result, converted, lowers, require, widened, working

_REDUCTIONS = ("none", "mean", "sum")


@lowers("mm bmm mv dot")
def _product(out: Result, a: Tensor, b: Tensor) -> Tensor:
    require(out.dtype not in HALVES, "PyTorch may multiply half types on a matrix unit")
    return ops.matmul(a, b)


@lowers("addmm baddbmm addmv")
def _add_product(out: Result, x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """With a ``beta`` of 0, a NaN in ``x`` does not reach the result."""
    require(beta != 0, "it ignores its first argument")
    product = _product(out, a, b)
    return (x if beta == 1 else x * converted(beta, x.dtype)) + (
        product if alpha == 1 else product * converted(alpha, x.dtype)
    )


@lowers("_cdist_forward _euclidean_dist")
def _distances(out: Result, a: Tensor, b: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    require(1 <= p < math.inf, "a distance of this order has a gradient of PyTorch's own")
    return ops.norm(ops.expand_dims(widened(a), -2) - ops.expand_dims(widened(b), -3), p, -1)


@lowers("convolution")
def _convolution(
    out: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: Any,
) -> Tensor:
    require(
        not transposed and same_extent(weight.shape[1], 1),
        "PyTorch is faster unless it filters each channel alone",
    )
    convolve = getattr(nn, f"conv{x.ndim - 2}d")
    windows = map(_per_axis, (stride, padding, dilation))
    return convolve(widened(x), widened(weight), None if bias is None else widened(bias), *windows, groups)


def _per_axis(option: Any) -> Any:
    """In ATen, a list of one number stands for all the axes."""
    return (option[0] if len(option) == 1 else tuple(option)) if isinstance(option, list | tuple) else option


def _pooling(name: str, pool: Callable[..., Any], **options: Any) -> None:
    lowers(name)(lambda out, x, *args: pool(widened(x), *map(_per_axis, args), **options))


for _rank in "23":
    _pooling(f"avg_pool{_rank}d", getattr(nn, f"avg_pool{_rank}d"))
    _pooling(f"_adaptive_avg_pool{_rank}d", getattr(nn, f"adaptive_avg_pool{_rank}d"))
    _pooling(f"max_pool{_rank}d_with_indices", getattr(nn, f"max_pool{_rank}d"), return_indices=True)


@lowers("interpolate")
def _interpolate(out: Result, input: Tensor, *args: Any, **options: Any) -> Tensor:
    require(input.dtype != "uint8", "PyTorch resamples bytes in fixed point")
    return nn.interpolate(widened(input), *args, **options)


@lowers("native_layer_norm")
def _layer_norm(out: Result, x: Tensor, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> Any:
    weight, bias = (None if each is None else widened(each) for each in (weight, bias))
    return nn.layer_norm(widened(x), x.shape[x.ndim - len(shape) :], weight, bias, eps), None, None


@lowers("native_batch_norm")
def _batch_norm(out: Result, x: Tensor, weight: Any, bias: Any, *statistics: Any) -> Any:
    *running, training, _, eps = statistics
    require(training and running == [None, None], "it uses running statistics")
    return _affine(_standardised(widened(x), (0, *range(2, x.ndim)), eps), weight, bias), None, None


def _standardised(x: Tensor, along: tuple[int, ...], eps: float) -> Tensor:
    return (x - ops.mean(x, along, True)) * ops.rsqrt(ops.var(x, along, True) + eps)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Scale and shift each channel."""
    shape = x.shape[1], *[1] * (x.ndim - 2)
    x = x if weight is None else x * ops.reshape(widened(weight), shape)
    return x if bias is None else x + ops.reshape(widened(bias), shape)


@lowers("glu")
def _glu(out: Result, x: Tensor, dim: int = -1) -> Tensor:
    axis = dim % x.ndim
    gates = compute(out.shape, lambda *i: x(*replaced(i, axis, i[axis] + out.shape[axis])), "gates")
    return widened(compute(out.shape, x, "slice")) * ops.sigmoid(widened(gates))


@lowers("linalg_cross")
def _cross(out: Result, a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    a, b = widened(a), widened(b)
    return ops.roll(a, -1, dim) * ops.roll(b, 1, dim) - ops.roll(a, 1, dim) * ops.roll(b, -1, dim)


@lowers("nll_loss_forward nll_loss2d_forward", Masking.REDUCES)
def _nll_loss(out: Result, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: Any) -> Any:
    target = converted(target, "int64")
    if out.mask is not None:
        require(out.masked[:2] == [True, True] and target.ndim == 1, "only some of its arguments are masked")
        target = ops.where(out.mask, target, ignore_index)
    weight = None if weight is None else widened(weight)
    return nn.nll_loss(widened(x), target, weight, _REDUCTIONS[reduction], ignore_index), None


def _loss(
    out: Result, losses: Callable[..., Tensor], reduction: int, *tensors: Any, **options: Any
) -> Tensor:
    if out.mask is not None:
        ranks = {x.ndim for x, masked in zip(filter(_is_given, tensors), out.masked, strict=True) if masked}
        require(ranks == {max(x.ndim for x in filter(_is_given, tensors))}, "it broadcasts a masked tensor")
    given = [None if each is None else converted(each, working(out.dtype)) for each in tensors]
    each = losses(*given, reduction="none", **options)
    return each if reduction == 0 else (mean if reduction == 1 else total)(out, each)


def _is_given(tensor: Tensor | None) -> bool:
    return tensor is not None


@lowers("mse_loss", Masking.REDUCES)
def _mse_loss(out: Result, x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return _loss(out, nn.mse_loss, reduction, x, target)


@lowers("soft_margin_loss", Masking.REDUCES)
def _soft_margin_loss(out: Result, x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return _loss(out, nn.soft_margin_loss, reduction, x, target)


@lowers("smooth_l1_loss", Masking.REDUCES)
def _smooth_l1_loss(out: Result, x: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Tensor:
    return _loss(out, nn.smooth_l1_loss, reduction, x, target, beta=beta)


@lowers("huber_loss", Masking.REDUCES)
def _huber_loss(out: Result, x: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    return _loss(out, nn.huber_loss, reduction, x, target, delta=delta)


@lowers("binary_cross_entropy", Masking.REDUCES)
def _binary(out: Result, x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1) -> Tensor:
    out.checks += [(each >= 0) & (each <= 1) for each in (x, target)]
    return _loss(out, nn.binary_cross_entropy, reduction, x, target, weight)


@lowers("binary_cross_entropy_with_logits", Masking.REDUCES)
def _binary_with_logits(
    out: Result, x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    def losses(x: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: str) -> Tensor:
        return nn.binary_cross_entropy_with_logits(
            x, target, weight, reduction=reduction, pos_weight=pos_weight
        )

    return _loss(out, losses, reduction, x, target, weight, pos_weight)
