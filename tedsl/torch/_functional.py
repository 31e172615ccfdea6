"""The losses of ``torch.nn.functional``, with its signatures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tedsl import nn
from tedsl.errors import located
from tedsl.lang.tensor import Tensor
from tedsl.nn._linear import output_layer
from tedsl.nn._reduction import chosen
from tedsl.torch._calls import stands_in
from tedsl.torch._conventions import as_in_pytorch
from tedsl.torch._dispatch import is_autocast
from tedsl.torch._distributed import vocab_parallel_cross_entropy
from tedsl.torch._errors import TorchBoundsError, TorchDTypeError, TorchShapeError
from tedsl.torch._formulas import FUNCTIONS
from tedsl.torch._operators import call
from tedsl.torch._sharded import Layout, mesh_of

FUNCTIONS.update({f"tedsl.nn.{name}": as_in_pytorch(getattr(nn, name)) for name in nn.__all__})
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@stands_in
def cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace: bool = False,
) -> torch.Tensor:
    """Like ``torch.nn.functional.cross_entropy``. The gradient is computed in the same pass as the loss.

    ``z_loss`` and ``softcap`` are those of ``tedsl.nn.softmax_cross_entropy``. With ``inplace``, the
    gradient may be written over ``input``, which must then not be used again.
    """
    target, reduction = _checked(input, target, weight), chosen(reduction, size_average, reduce)
    if (layout := _layout(input, target, weight)) is not None:
        row_axes = [0, *range(2, input.ndim)]
        settings: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        settings |= {"z_loss": z_loss, "softcap": softcap}
        losses = functools.partial(_own_losses, layout, layout.local(input, row_axes, 1), 1, settings)
        return layout.loss(losses, target, weight, reduction, ignore_index)
    options = reduction, ignore_index, label_smoothing, z_loss, softcap
    return call("tedsl.nn.softmax_cross_entropy", (input, target, weight, *options), {}, inplace)


@stands_in
def nll_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> torch.Tensor:
    """Like ``torch.nn.functional.nll_loss``, which takes **log-probabilities**."""
    target, reduction = _checked(input, target, weight), chosen(reduction, size_average, reduce)
    return call("tedsl.nn.nll_loss", (input, target, weight, reduction, ignore_index), {})


@stands_in
def linear_cross_entropy(
    input: torch.Tensor,
    linear_weight: torch.Tensor,
    target: torch.Tensor,
    *,
    linear_bias: torch.Tensor | None = None,
    weight: torch.Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> torch.Tensor:
    """Return ``cross_entropy(linear(input, linear_weight, linear_bias), target)``, a chunk of rows at a time.

    ``input`` may be (batch, time, hidden). PyTorch's chunking ``options`` are accepted and not used: the
    schedule chooses.
    """
    target = _checked(input, target, weight, linear_weight=linear_weight, linear_bias=linear_bias)
    if target.is_floating_point() and ignore_index is not None:
        raise TorchShapeError(
            located("the target holds probabilities, so ignore_index has no label to match")
        )
    ignored = -100 if ignore_index is None else ignore_index
    named: dict[str, Any] = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "softcap": softcap,
    }

    def again(input: Any, matrix: Any, bias: Any, target: Any, weight: Any, reduction: str) -> torch.Tensor:
        return linear_cross_entropy(
            input, matrix, target, linear_bias=bias, weight=weight, reduction=reduction, **named
        )

    if (layout := _layout(input, target, weight, linear_weight, linear_bias)) is not None:
        hidden = layout.local(input, range(input.ndim - 1))
        layer = [layout.local(each, class_axis=0) for each in (linear_weight, linear_bias)]
        if layout.classes is None:
            return layout.loss(functools.partial(again, hidden, *layer), target, weight, reduction, ignored)
        logits = torch.nn.functional.linear(hidden, *layer)
        losses = functools.partial(_own_losses, layout, logits, -1, {**named, "ignore_index": ignored})
        return layout.loss(losses, target, weight, reduction, ignored)
    if input.ndim > 2 and linear_weight.ndim == 2:
        rows = input.shape[:-1]
        if target.shape[: len(rows)] != rows:
            message = f"hidden states of shape {tuple(input.shape)} need a target for each of {tuple(rows)}"
            raise TorchShapeError(located(f"{message}, but its shape is {tuple(target.shape)}"))
        flat = target.flatten(0, len(rows) - 1)
        loss = again(input.flatten(0, -2), linear_weight, linear_bias, flat, weight, reduction)
        return loss.reshape(rows) if reduction == "none" else loss
    rest = target, linear_bias, weight, reduction, ignored, label_smoothing, z_loss, softcap
    if not _multiplies_in_bfloat16(input, linear_weight):
        return call("tedsl.nn.linear_cross_entropy", (input, linear_weight, *rest), {})
    with torch.autocast("cuda", enabled=False):
        return call(
            "tedsl.torch.linear_cross_entropy", (input.bfloat16(), linear_weight.bfloat16(), *rest), {}
        )


def _layout(input: Any, target: Any, weight: Any, *layer: Any) -> Layout | None:
    """Return how a loss of DTensors is split. Without one label for each row, they are gathered instead."""
    mesh = None if torch.compiler.is_compiling() else mesh_of((input, target, weight, *layer))
    if mesh is None or target.is_floating_point() or input.ndim < 2 or (layer and layer[0].ndim != 2):
        return None
    row_axes = list(range(input.ndim - 1)) if layer else [0, *range(2, input.ndim)]
    if [input.shape[axis] for axis in row_axes] != list(target.shape):
        return None
    return Layout(mesh, input, row_axes, *((layer[0], 0) if layer else (input, 1)))


def _own_losses(
    layout: Layout, logits: Any, axis: int, settings: dict[str, Any], labels: Any, weight: Any, reduction: str
) -> torch.Tensor:
    """Return the losses of this process's rows, whose classes lie along ``axis``."""
    if layout.classes is None:
        return cross_entropy(logits, labels, weight, reduction=reduction, **settings)
    group = layout.mesh.get_group(layout.classes)
    return vocab_parallel_cross_entropy(
        logits.movedim(axis, -1), labels, group, weight=weight, reduction=reduction, **settings
    )


def _multiplies_in_bfloat16(*factors: Any) -> bool:
    """Whether autocast would have a GPU's tensor cores compute this product."""
    eligible = all(isinstance(x, torch.Tensor) and x.is_cuda and x.dtype in _AUTOCAST_TYPES for x in factors)
    return eligible and is_autocast(factors[0]) and torch.get_autocast_dtype("cuda") is torch.bfloat16


def _with_float32_loss(
    hidden: Tensor, linear_weight: Tensor, targets: Tensor, linear_bias: Tensor | None, *options: Any
) -> Any:
    logits = output_layer(hidden, linear_weight, linear_bias).astype("float32")
    return nn.softmax_cross_entropy(logits, targets, *options)


FUNCTIONS["tedsl.torch.linear_cross_entropy"] = as_in_pytorch(_with_float32_loss)


def _checked(input: Any, target: Any, weight: Any, **parameters: Any) -> torch.Tensor:
    """Refuse what PyTorch refuses and ``tedsl.nn`` would convert, and return the target."""
    if not isinstance(input, torch.Tensor) or not isinstance(target, torch.Tensor):
        kinds = f"{type(input).__name__} and {type(target).__name__}"
        raise TorchDTypeError(located(f"the input and the target must be torch.Tensors, not {kinds}"))
    if not input.ndim:
        raise _NoClasses(located("the input has no axes, but needs (C,), (N, C) or (N, C, d1, ...)"))
    if not target.is_floating_point():
        if target.dtype not in (torch.int64, torch.uint8):
            raise TorchDTypeError(
                located(f"labels must be torch.int64, not {target.dtype}; use target.long()")
            )
        parameters["weight"] = weight
    for name, value in parameters.items():
        if isinstance(value, torch.Tensor) and value.dtype != input.dtype and not is_autocast(input):
            message = f"the input is {input.dtype}, but {name} is {value.dtype}; convert one, or use autocast"
            raise TorchDTypeError(located(message))
    return target.long() if target.dtype == torch.uint8 else target


class _NoClasses(TorchShapeError, TorchBoundsError):
    """To PyTorch's cross-entropy, the missing axis is an index out of range."""


def _drop_in(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return one of ``tedsl.nn``'s losses for PyTorch's tensors."""
    name = f"tedsl.nn.{function.__name__}"

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def loss(*args: Any, **keywords: Any) -> torch.Tensor:
        result: torch.Tensor = call(name, args, keywords)
        return result

    return stands_in(loss)


binary_cross_entropy = _drop_in(nn.binary_cross_entropy)
binary_cross_entropy_with_logits = _drop_in(nn.binary_cross_entropy_with_logits)
cosine_embedding_loss = _drop_in(nn.cosine_embedding_loss)
dice_loss = _drop_in(nn.dice_loss)
focal_loss = _drop_in(nn.focal_loss)
gaussian_nll_loss = _drop_in(nn.gaussian_nll_loss)
hinge_embedding_loss = _drop_in(nn.hinge_embedding_loss)
huber_loss = _drop_in(nn.huber_loss)
js_div = _drop_in(nn.js_div)
kl_div = _drop_in(nn.kl_div)
l1_loss = _drop_in(nn.l1_loss)
margin_ranking_loss = _drop_in(nn.margin_ranking_loss)
mse_loss = _drop_in(nn.mse_loss)
multi_margin_loss = _drop_in(nn.multi_margin_loss)
multilabel_margin_loss = _drop_in(nn.multilabel_margin_loss)
multilabel_soft_margin_loss = _drop_in(nn.multilabel_soft_margin_loss)
poisson_nll_loss = _drop_in(nn.poisson_nll_loss)
sigmoid_focal_loss = _drop_in(nn.sigmoid_focal_loss)
smooth_l1_loss = _drop_in(nn.smooth_l1_loss)
soft_margin_loss = _drop_in(nn.soft_margin_loss)
triplet_margin_loss = _drop_in(nn.triplet_margin_loss)


@stands_in
def triplet_margin_with_distance_loss(
    anchor: torch.Tensor,
    positive: torch.Tensor,
    negative: torch.Tensor,
    *,
    distance_function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> torch.Tensor:
    """Like PyTorch's function of this name. A ``distance_function`` is PyTorch code, and runs there."""
    if distance_function is None:
        return triplet_margin_loss(anchor, positive, negative, margin, swap=swap, reduction=reduction)
    if margin <= 0:
        raise TorchShapeError(located(f"margin must be above 0, not {margin}"))
    near, far = distance_function(anchor, positive), distance_function(anchor, negative)
    if swap:
        far = torch.minimum(far, distance_function(positive, negative))
    return margin_ranking_loss(far, near, torch.ones_like(near), margin, reduction=reduction)
