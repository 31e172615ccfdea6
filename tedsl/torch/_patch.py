"""``patch``: give a language model the fused output layer and loss."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from tedsl.errors import located
from tedsl.torch import _logits
from tedsl.torch._errors import TorchDTypeError

_Model = TypeVar("_Model", bound=torch.nn.Module)


def patch(model: _Model) -> _Model:
    """Make a transformers language model compute its loss without ever holding all its logits, and return it.

    The model's own code still runs. In a call with ``labels``, its output layer returns logits that are
    computed only if they are read.
    """
    if getattr(model, "get_output_embeddings", lambda: None)() is None:
        message = f"patch needs a model with an output layer, but this {type(model).__name__} has none"
        raise TorchDTypeError(located(f"{message}; pass a causal language model from transformers"))
    if not isinstance(vars(model).get("forward"), _Forward):
        model.forward = _Forward(model, vars(model).get("forward"))
    return model


class _Forward:
    """Takes the place of ``forward``, which wrappers such as PEFT's call without running hooks."""

    def __init__(self, model: Any, previous: Callable[..., Any] | None) -> None:
        self._model, self._previous = model, previous

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._previous or type(self._model).forward.__get__(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
        if given.get("labels") is None:
            return forward(*args, **kwargs)
        with _skipping(self._model.get_output_embeddings()):
            return forward(*args, **kwargs)


class _SkipProducts(TorchFunctionMode):
    """Skips each ``linear`` that has a result for every class: the output layer's, and its adapters'."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self._classes = classes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs and args[1].shape[:-1] == (self._classes,):
            return _logits.linear(*args)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _skipping(head: Any) -> Iterator[None]:
    # A layer that FSDP wraps on its own frees its weight as soon as it returns.
    is_resharded = hasattr(head, "unshard") or hasattr(head, "_fsdp_wrapped_module")
    if is_resharded or not hasattr(head, "out_features"):
        yield
        return
    thread, inside = threading.get_ident(), contextlib.ExitStack()

    def enter(*_: Any) -> None:
        if threading.get_ident() == thread:
            inside.enter_context(_SkipProducts(head.out_features))

    def leave(*_: Any) -> None:
        if threading.get_ident() == thread:
            inside.close()

    with head.register_forward_pre_hook(enter), head.register_forward_hook(leave, always_call=True):
        yield
