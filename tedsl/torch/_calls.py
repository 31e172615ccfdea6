"""The calls that PyTorch's losses take and a formula does not: each is converted, or left to PyTorch."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
import torch

from tedsl.errors import located
from tedsl.torch._conventions import TAKES_INTEGERS
from tedsl.torch._errors import TorchDTypeError
from tedsl.torch._sharded import mesh_of

_Loss = TypeVar("_Loss", bound=Callable[..., Any])

_DEVICES = ("cpu", "cuda", "meta")
_PLAIN = (type(None), bool, int, float, str)
_FLAGS = ("full", "swap", "log_input", "log_target", "size_average", "reduce")
_SHARDED = ("cross_entropy", "linear_cross_entropy")
_REAL_ONLY = ("cross_entropy", "linear_cross_entropy", "nll_loss")


def stands_in(function: _Loss) -> _Loss:
    """Let a loss take all that PyTorch's of the same name does.

    A call that no kernel can serve goes to that one, unless it needs a keyword that only ours has.
    """
    name, names = function.__name__, tuple(inspect.signature(function).parameters)
    theirs = getattr(torch.nn.functional, name, None)
    their_names = tuple(inspect.signature(theirs).parameters) if theirs else ()

    @functools.wraps(function)
    def loss(*args: Any, **keywords: Any) -> Any:
        given = dict(zip(names[: len(args)], args[: len(names)], strict=True))
        given.update(keywords)
        if theirs and _is_for_pytorch(name, given) and not (name in _SHARDED and _has_mesh(given)):
            shared = {key: value for key, value in keywords.items() if key in their_names}
            if not any(value for key, value in keywords.items() if key not in shared and key != "inplace"):
                return theirs(*args, **shared)
        for key, value in given.items():
            if type(value) in _PLAIN:
                continue
            if isinstance(value, torch.fx.Proxy):
                return torch.overrides.handle_torch_function(loss, (value,), *args, **keywords)
            if (option := _as_option(key, value)) is value:
                continue
            if key in keywords:
                keywords[key] = option
            else:
                args = (*args[: names.index(key)], option, *args[names.index(key) + 1 :])
        return function(*args, **keywords)

    return cast(_Loss, loss)


def _has_mesh(given: Mapping[str, Any]) -> bool:
    return not torch.compiler.is_compiling() and mesh_of(given.values()) is not None


def _is_for_pytorch(name: str, given: Mapping[str, Any]) -> bool:
    tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
    has_floats = False
    for each in tensors:
        if each.is_floating_point():
            has_floats = True
        elif each.is_complex() and name not in _REAL_ONLY:
            return True
        # A tensor that flattens wraps others, as a DTensor does.
        if each.layout is not torch.strided or each.is_nested or hasattr(each, "__tensor_flatten__"):
            return True
        if not each.is_cpu and each.device.type not in _DEVICES:
            return True
    if name == "multilabel_soft_margin_loss" and tensors:
        # PyTorch takes the class axis and its length from the input, even if that is broadcast.
        scores = given.get("input", tensors[0])
        return isinstance(scores, torch.Tensor) and any(
            each.ndim > scores.ndim or (each.ndim and scores.shape[-1] == 1 and each.shape[-1] != 1)
            for each in tensors
        )
    return not has_floats and bool(tensors) and name in TAKES_INTEGERS


def _as_option(key: str, value: Any) -> Any:
    """Return Python's own value for an option that chooses the formula, or that NumPy holds."""
    if isinstance(value, np.ndarray) and not value.ndim:
        return value.item()
    if not isinstance(value, torch.Tensor) or not (key in _FLAGS or key == "ignore_index"):
        return value
    if value.numel() != 1 or (key == "ignore_index" and value.is_floating_point()):
        wanted = "True or False" if key in _FLAGS else "one integer"
        raise TorchDTypeError(
            located(f"{key} must be {wanted}, not {value.dtype} of shape {tuple(value.shape)}")
        )
    return bool(value) if key in _FLAGS else operator.index(value)
