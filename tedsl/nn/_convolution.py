"""Convolutions, with the arguments of ``torch.nn.functional``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tedsl import ops
from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang import reducers
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent, reduce_axis
from tedsl.lang.tensor import Extent, Tensor, same_extent, same_shape
from tedsl.nn._windows import check_rank, fitting, per_axis, sliding
from tedsl.ops._arguments import as_tensor, is_integer, shown
from tedsl.ops._shapes import require


def _convolution(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Extent = 1,
    ) -> Tensor:
        """Return ``bias[o] + sum(input[n, c, p * stride + k * dilation - padding] * weight[o, c, k])``."""
        input, weight = as_tensor(input, f"the input of {name}"), as_tensor(weight, f"the weight of {name}")
        check_rank(input, rank, name)
        if weight.ndim != rank + 2:
            layout = f"(out channels, in channels / groups, {', '.join('DHW'[-rank:])})"
            raise ShapeError(located(f"{shown(weight)}, but the weight of {name} must be {layout}"))
        if not isinstance(groups, Expr) and not (is_integer(groups) and groups > 0):
            raise ShapeError(located(f"groups of {name} must be a positive integer, not {groups!r}"))
        strides, dilations = (
            per_axis(stride, rank, "stride", name),
            per_axis(dilation, rank, "dilation", name),
        )
        (filters, depth, *widths), batch = weight.shape, input.ndim - rank - 1
        margins = _margins(padding, widths, strides, dilations, name)
        windows = list(map(sliding, input.shape[-rank:], widths, strides, margins, dilations))
        padded = ops.pad(input, [(0, 0)] * (batch + 1) + margins)
        in_group = 1 if same_extent(filters, groups) else as_extent(filters // groups, name)
        channel = reduce_axis((0, depth), "c")
        offsets = [reduce_axis((0, width), f"k{axis}") for axis, width in enumerate(widths)]

        def element(*i: Expr) -> Expr:
            first = 0 if same_extent(groups, 1) else i[batch] // in_group * depth
            places = (
                p * s + k * d for p, s, k, d in zip(i[-rank:], strides, offsets, dilations, strict=True)
            )
            product = padded(*i[:batch], first + channel, *places) * weight(i[batch], channel, *offsets)
            return reducers.sum(product, axis=[channel, *offsets])

        result = compute((*input.shape[:batch], filters, *(each.count for each in windows)), element, name)
        result = require(
            fitting(result, windows, input, name),
            (fold.index(input.shape[batch]) == depth * groups) & (in_group * fold.index(groups) == filters),
            f"{shown(input)} and {shown(weight)}, but with groups={groups}, {name} needs "
            f"{depth * groups} input channels, and a multiple of {groups} filters",
        )
        if bias is None:
            return result
        bias = as_tensor(bias, f"the bias of {name}")
        if not same_shape(bias.shape, (filters,)):
            raise ShapeError(
                located(f"{shown(bias)}, but {name} needs one bias for each of {filters} filters")
            )
        return result + ops.expand_dims(bias, tuple(range(1, rank + 1)))

    convolve.__name__ = convolve.__qualname__ = name
    return convolve


def _margins(
    padding: Any, widths: list[Extent], strides: tuple[int, ...], dilations: tuple[int, ...], name: str
) -> list[tuple[Any, Any]]:
    """Return the padding before and after each spatial axis."""
    if not isinstance(padding, str):
        return [(each, each) for each in per_axis(padding, len(widths), "padding", name, least=0)]
    if padding == "valid":
        return [(0, 0)] * len(widths)
    if padding != "same" or set(strides) != {1}:
        message = f'padding of {name} takes integers, "valid", or with a stride of 1 "same", not {padding!r}'
        raise ShapeError(located(message))
    totals = [dilation * (width - 1) for width, dilation in zip(widths, dilations, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
