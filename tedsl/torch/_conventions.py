"""``tedsl.nn``'s losses under the conventions of the installed PyTorch: its conversions, types and ties.

All of this runs while a loss is traced, so a call pays nothing for it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from tedsl import nn, ops
from tedsl.ir.dtypes import FLOATS, promote
from tedsl.lang.tensor import Tensor
from tedsl.nn._reduction import chosen, reduced

_CLAMP_IS_FLAT_AT_LIMIT = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)
"""Before 2.14 the gradient of ``clamp`` at a limit is 1, as that of ``ops.clip`` is."""

_OPTIONS = ("margin", "p", "eps", "beta", "delta", "label_smoothing")
"""PyTorch takes a tensor of one element for these, as a number that has no say in the result's dtype."""

TAKES_INTEGERS = {
    "cosine_embedding_loss": ("input1", "input2"),
    "gaussian_nll_loss": ("input",),
    "l1_loss": ("input",),
    "margin_ranking_loss": ("input1", "input2"),
    "mse_loss": ("input",),
    "poisson_nll_loss": ("input",),
    "smooth_l1_loss": ("input",),
    "triplet_margin_loss": ("anchor", "positive", "negative"),
}
"""The arguments that PyTorch promotes, and that ``tedsl.nn`` wants floating."""

_DTYPE_FOLLOWS = {
    "binary_cross_entropy": ("input",),
    "binary_cross_entropy_with_logits": ("target",),
    "huber_loss": ("input", "weight"),
    "soft_margin_loss": ("input",),
    "softmax_cross_entropy": ("logits", "targets", "weights"),
}
"""The arguments that alone give the result its dtype."""

_HINGED = ("cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss", "triplet_margin_loss")


def as_in_pytorch(function: Callable[..., Any]) -> Callable[..., Any]:
    name, signature = function.__name__, inspect.signature(function)

    @functools.wraps(function)
    def loss(*args: Any, **keywords: Any) -> Any:
        given = signature.bind(*args, **keywords).arguments
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        options = [key for key in tensors if key in _OPTIONS]
        common = _floating_dtype([value for key, value in tensors.items() if key not in options])
        for key, value in tensors.items():
            if key in options and value.ndim and all(isinstance(n, int) and n == 1 for n in value.shape):
                given[key] = ops.reshape(value, ())
            if common and key in TAKES_INTEGERS.get(name, ()) and value.dtype not in FLOATS:
                given[key] = value.astype(common)
        if isinstance(given.get("reduction"), str) and given["reduction"] == "elementwise_mean":
            given["reduction"] = "mean"

        if _CLAMP_IS_FLAT_AT_LIMIT and name in _HINGED:
            result = _flat_at_the_hinge(function, given)
        else:
            result = function(**given)
        deciding = [tensors[key] for key in _DTYPE_FOLLOWS.get(name, ()) if key in tensors]
        dtype = _floating_dtype(deciding) or (common if options else None)
        return result if dtype in (None, result.dtype) else result.astype(dtype)

    return loss


def _floating_dtype(tensors: list[Tensor]) -> str | None:
    dtypes = [each.dtype for each in tensors if each.dtype in FLOATS]
    return functools.reduce(promote, dtypes) if dtypes else None


def _flat_at_the_hinge(function: Callable[..., Tensor], given: dict[str, Any]) -> Tensor:
    """Return a hinge loss that has no gradient where the hinge is exactly 0. ``relu`` changes only that."""
    reduction = chosen(
        given.pop("reduction", "mean"), given.pop("size_average", None), given.pop("reduce", None)
    )
    losses = function(**given, reduction="none")
    if function is nn.hinge_embedding_loss:
        x, target = given.pop("input"), given.pop("target")
        dissimilar = ops.relu(function(x, ops.full((), -1), **given, reduction="none"))
        losses = ops.where(target == 1, losses, dissimilar + ops.where(target == -1, 0, x))
    elif function is nn.cosine_embedding_loss:
        losses = ops.where(given["target"] == -1, ops.relu(losses), losses)
    else:
        losses = ops.relu(losses)
    return reduced(losses, reduction)
