"""Converters for convolutions, pooling and normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tedsl import nn, ops
from tedsl.errors import ShapeError
from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang.declare import as_extent
from tedsl.lang.tensor import Extent, Tensor
from tedsl.nn._pooling import _average, _maximum
from tedsl.nn._windows import Window, sliding
from tedsl.onnx._folding import UnsupportedError
from tedsl.onnx._node import Converter, Node, dtype_of
from tedsl.ops._arguments import one_axis, shown


def _geometry(node: Node, widths: Sequence[Extent]) -> tuple[list[int], list[tuple[Any, Any]], list[int]]:
    """Return the stride, the padding before and after, and the dilation of each spatial axis."""
    rank, mode = len(widths), node.attribute("auto_pad", "NOTSET")
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attribute("pads", [0] * 2 * rank)
    if node[0].ndim != rank + 2 or not len(strides) == len(dilations) == len(pads) / 2 == rank:
        raise ShapeError(f"{shown(node[0])}, which does not fit its window, strides, dilations and pads")
    if min(*strides, *dilations) < 1 or min(pads) < 0:
        raise ShapeError("its strides and dilations must be positive, and its pads must not be negative")
    if not mode.startswith("SAME"):
        return strides, list(zip(pads[:rank], pads[rank:], strict=True)), dilations
    margins = []
    for length, width, stride, dilation in zip(node[0].shape[2:], widths, strides, dilations, strict=True):
        reach = (fold.ceil_divide(fold.index(length), stride) - 1) * stride + dilation * (width - 1) + 1
        total = fold.maximum(reach - length, 0)
        less, more = (as_extent(each, "auto_pad") for each in (total // 2, total - total // 2))
        margins.append((less, more) if mode == "SAME_UPPER" else (more, less))
    return strides, margins, dilations


def _convolution(node: Node) -> Tensor:
    x, weight = node[0], node[1]
    if not 3 <= weight.ndim <= 5:
        raise UnsupportedError(f"{shown(weight)}, but a convolution may have 1, 2 or 3 spatial axes")
    strides, margins, dilations = _geometry(node, weight.shape[2:])
    convolve = (nn.conv1d, nn.conv2d, nn.conv3d)[weight.ndim - 3]
    padded = ops.pad(x, [(0, 0), (0, 0), *margins])
    return convolve(padded, weight, node.optional(2), strides, 0, dilations, node.attribute("group", 1))


def _windows(node: Node) -> tuple[list[Window], list[tuple[Any, Any]]]:
    widths = node.attribute("kernel_shape", [])
    strides, margins, dilations = _geometry(node, widths)
    ceil_mode = bool(node.attribute("ceil_mode")) and node.attribute("auto_pad", "NOTSET") == "NOTSET"
    axes = zip(node[0].shape[2:], widths, strides, margins, dilations, strict=True)
    return [sliding(*each, ceil_mode) for each in axes], margins


def _max_pool(node: Node) -> Tensor:
    if any(node.proto.output[1:]):
        raise UnsupportedError("its second output, the indices, is not supported")
    return _maximum(node[0], _windows(node)[0], False, "MaxPool")


def _average_pool(node: Node) -> Tensor:
    x, (windows, margins) = node[0], _windows(node)
    counted = margins if node.attribute("count_include_pad") else [(0, 0)] * len(windows)
    dilations = node.attribute("dilations", [1] * len(windows))
    if node.attribute("count_include_pad") and node.attribute("ceil_mode") and max(dilations) > 1:
        raise UnsupportedError("with dilations and ceil_mode, ONNX leaves open which padding counts")

    def divisor(*position: Expr) -> Expr:
        counts = []
        for p, window, length, (before, after), dilation in zip(
            position, windows, x.shape[2:], counted, dilations, strict=True
        ):
            start = window.index(p, fold.index(0))
            first = fold.maximum(fold.ceil_divide(-before - start, dilation), 0)
            counts.append(
                fold.minimum(fold.ceil_divide(length + after - start, dilation), window.width) - first
            )
        return fold.product(counts)

    return _average(x, windows, divisor, "AveragePool")


def _standardised(x: Tensor, axes: range, node: Node) -> tuple[Tensor, Tensor, Tensor]:
    """Also return the mean and the scale. The variance in ONNX's own expansions can cancel to below 0."""
    mean = ops.mean(x, axes, keepdims=True)
    centred = x - mean
    scale = ops.rsqrt(ops.mean(centred**2, axes, keepdims=True) + node.attribute("epsilon", 1e-5))
    return centred * scale, mean, scale


def _layer_normalization(node: Node) -> tuple[Tensor, Tensor, Tensor]:
    stashed = dtype_of(node.attribute("stash_type", 1))
    x = node[0] if node[0].dtype == "float64" else node[0].astype(stashed)
    y, mean, scale = _standardised(x, range(one_axis(node.attribute("axis", -1), x), x.ndim), node)
    y = y.astype(node[0].dtype) * node[1]
    return y if node.optional(2) is None else y + node[2], mean.astype(stashed), scale.astype(stashed)


def _by_channel(node: Node, position: int) -> Tensor:
    return ops.expand_dims(node[position], tuple(range(1, node[0].ndim - 1)))


def _instance_normalization(node: Node) -> Tensor:
    y, _, _ = _standardised(node[0], range(2, node[0].ndim), node)
    return y * _by_channel(node, 1) + _by_channel(node, 2)


def _batch_normalization(node: Node) -> Tensor:
    if node.attribute("training_mode") or any(node.proto.output[1:]):
        raise UnsupportedError("it updates running statistics; export the model for inference")
    weight, bias, mean, variance = (_by_channel(node, position) for position in range(1, 5))
    scale = weight * ops.rsqrt(variance + node.attribute("epsilon", 1e-5))
    return ((node[0] - mean) * scale + bias).astype(node[0].dtype)


def _mean_variance_normalization(node: Node) -> Tensor:
    x, axes = node[0], node.attribute("axes", [0, 2, 3])
    spread = ops.std(x, axes, keepdims=True) + node.attribute("epsilon", 1e-9)
    return (x - ops.mean(x, axes, keepdims=True)) / spread


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_normalization,
    "Conv": _convolution,
    "GlobalAveragePool": lambda node: ops.mean(node[0], range(2, node[0].ndim), keepdims=True),
    "GlobalMaxPool": lambda node: ops.max(node[0], range(2, node[0].ndim), keepdims=True),
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    "MaxPool": _max_pool,
    "MeanVarianceNormalization": _mean_variance_normalization,
}
