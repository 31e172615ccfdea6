"""Logits that are computed only if something other than a cross-entropy needs them.

They are kept as a formula, in nested tuples, of the hidden states and the weights. So the loss can run in
chunks of rows, whatever a model does between its output layer and its loss.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from tedsl import nn, ops
from tedsl.errors import located
from tedsl.ir.dtypes import working_dtype
from tedsl.lang.tensor import Tensor
from tedsl.torch._dispatch import is_autocast, is_eager
from tedsl.torch._errors import TorchShapeError
from tedsl.torch._operators import op

Formula = tuple[Any, ...]
"""``("linear", hidden, weight, bias)``, ``("tanh", x)``, ``("*", x, number)`` or ``("+", x, y)``."""

_METADATA = ("size", "dim", "numel", "is_floating_point", "is_complex", "is_contiguous", "stride", "__len__")
_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "layout", "is_cuda", "is_cpu", "is_meta")
_CONVERSIONS = ("float", "to", "type_as", "contiguous")
_RESHAPES = ("view", "reshape", "flatten")
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class _Recipe:
    """A call of PyTorch's that has not been made yet."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, formula: Formula) -> None:
        self.call: Any = function, args, kwargs
        self.formula: Formula | None = formula
        self.value: torch.Tensor | None = None
        self.grad_enabled = torch.is_grad_enabled()
        self.tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.versions = [
            (x, x._version) for x in self.tensors if type(x) is not Logits and not x.is_inference()
        ]
        self.dependents: weakref.WeakSet[_Recipe] = weakref.WeakSet()
        for each in self.tensors:
            if isinstance(each, Logits):
                each.recipe.dependents.add(self)
                self.versions += each.recipe.versions

    def is_current(self) -> bool:
        return all(tensor._version == version for tensor, version in self.versions)

    def computed(self) -> torch.Tensor:
        if self.value is None:
            if not self.is_current():
                message = "these logits were skipped, and the weights have changed since"
                raise TorchShapeError(located(f"{message}; read them before the optimiser's step"))
            function, args, kwargs = self.call
            args, kwargs = pytree.tree_map_only(Logits, lambda each: each.recipe.computed(), (args, kwargs))
        if self.value is None:  # Its operand may have just had it computed.
            with torch.set_grad_enabled(self.grad_enabled), _without_autocast(self.tensors[0]):
                self.value = function(*args, **kwargs)
            self.call, self.formula, self.tensors, self.versions = None, None, [], []
            for each in list(self.dependents):  # The value may now be written to.
                each.computed()
        return self.value


def _without_autocast(tensor: torch.Tensor) -> Any:
    return (
        torch.autocast(tensor.device.type, enabled=False) if is_autocast(tensor) else contextlib.nullcontext()
    )


class Logits(torch.Tensor):
    """A tensor with no memory. Using it in any way that a formula cannot express computes it."""

    recipe: _Recipe

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        given = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Logits)]
        if all(each.recipe.formula for each in given):
            if name in _METADATA or (
                name == "__get__" and getattr(function.__self__, "__name__", "") in _PROPERTIES
            ):
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if all(each.recipe.is_current() for each in given):
                if function is F.cross_entropy:
                    result = _fused_loss(_CROSS_ENTROPY.bind(*args, **kwargs).arguments)
                else:
                    result = _extended(function, name, args, kwargs)
                if result is not None:
                    return result
        args, kwargs = pytree.tree_map_only(Logits, lambda each: each.recipe.computed(), (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only C++ gets here, below autograd."""
        args, kwargs = pytree.tree_map_only(Logits, lambda each: _detached(each.recipe), (args, kwargs or {}))
        return function(*args, **kwargs)


def _detached(recipe: _Recipe) -> torch.Tensor:
    if recipe.value is None:
        raise TorchShapeError(located("these logits were skipped; pass logits.clone(), which computes them"))
    return recipe.value.detach()


class _Skipped(torch.autograd.Function):
    """Links skipped logits to their operands, since autograd shows them to a custom function as they are."""

    @staticmethod
    def forward(
        context: Any, recipe: _Recipe, like: torch.Tensor, device: torch.device, *operands: Any
    ) -> Any:
        context.call = recipe.call
        logits = torch.Tensor._make_wrapper_subclass(
            Logits, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        logits.recipe = recipe
        context.save_for_backward(*[each for each in operands if type(each) is not Logits])
        return logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: torch.Tensor) -> Any:
        _ = context.saved_tensors  # This raises if one has changed.
        function, *arguments = context.call
        needed = context.needs_input_grad[3:]
        operands: list[torch.Tensor] = []

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            operands.append(tensor.detach().requires_grad_(needed[len(operands)]))
            return operands[-1]

        with torch.enable_grad(), _without_autocast(upstream):
            args, kwargs = pytree.tree_map_only(torch.Tensor, operand, arguments)
            variables = [each for each in operands if each.requires_grad]
            gradients = iter(
                torch.autograd.grad(function(*args, **kwargs), variables, upstream, allow_unused=True)
            )
        return None, None, None, *(next(gradients) if each else None for each in needed)


def _on_meta(function: Callable[..., Any], args: Any, kwargs: Any) -> torch.Tensor:
    def stand_in(each: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")

    args, kwargs = pytree.tree_map_only(torch.Tensor, stand_in, (args, kwargs))
    return function(*args, **kwargs)


def _skipped(function: Callable[..., Any], args: Any, kwargs: Any, formula: Formula) -> Logits:
    recipe = _Recipe(function, args, kwargs, formula)
    return _Skipped.apply(recipe, _on_meta(function, args, kwargs), args[0].device, *recipe.tensors)


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Do as ``F.linear``, but skip the product if a kernel could take it."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if not is_eager(tensors) or input.device.type not in ("cpu", "cuda") or input.ndim < 2:
        return F.linear(input, weight, bias)
    if is_autocast(input):
        tensors = [
            x if x.dtype is torch.float64 else x.to(torch.get_autocast_dtype(x.device.type)) for x in tensors
        ]
    if any(each.dtype != tensors[0].dtype or each.device != input.device for each in tensors):
        return F.linear(input, weight, bias)
    return _skipped(F.linear, tensors, {}, ("linear", *tensors, None)[:4])


def _extended(
    function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Any
) -> torch.Tensor | None:
    """Return the result of a call as skipped logits, if a formula can express it."""
    if not args or not isinstance(x := args[0], Logits) or x.recipe.grad_enabled != torch.is_grad_enabled():
        return None
    formula, rest = x.recipe.formula, args[1:]
    is_number = len(rest) == 1 and type(rest[0]) in (int, float) and not kwargs
    if name in ("mul", "__mul__", "__rmul__") and is_number:
        formula = "*", formula, float(rest[0])
    elif name in ("div", "__truediv__") and is_number and rest[0]:
        formula = "*", formula, 1 / rest[0]
    elif name == "tanh" and not kwargs:
        formula = "tanh", formula
    elif name in ("add", "__add__") and len(rest) == 1 and not kwargs and _can_add(x, rest[0]):
        formula = "+", formula, rest[0].recipe.formula if isinstance(rest[0], Logits) else rest[0]
    elif name in _CONVERSIONS and all(isinstance(each, torch.dtype) for each in (*rest, *kwargs.values())):
        like = _on_meta(function, args, kwargs)
        if like.dtype == x.dtype and (name != "contiguous" or x.is_contiguous()):
            return x
        if like.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return None
    elif name in _RESHAPES:
        like = _on_meta(function, args, kwargs)
        if like.ndim < 2 or like.shape[-1] != x.shape[-1] or like.dtype != x.dtype:
            return None
        formula = _with_rows(formula, lambda hidden: hidden.reshape(*like.shape[:-1], hidden.shape[-1]))
    elif name == "__getitem__" and (key := _row_slices(x, rest[0])):
        formula = _with_rows(formula, lambda hidden: hidden[key])
    else:
        return None
    return _skipped(function, args, kwargs, formula)  # type: ignore[arg-type]


def _can_add(x: Logits, other: Any) -> bool:
    """An adapter's logits, or a bias."""
    if isinstance(other, Logits):
        return other.shape == x.shape and other.recipe.grad_enabled == x.recipe.grad_enabled
    is_bias = isinstance(other, torch.Tensor) and other.shape == x.shape[-1:] and other.dtype == x.dtype
    return is_bias and other.device == x.device and is_eager([other])


def _row_slices(x: Logits, key: Any) -> tuple[Any, ...] | None:
    """Return ``key`` if it holds only slices, and leaves the classes whole."""
    key = key if isinstance(key, tuple) else (key,)
    if not all(each is Ellipsis or isinstance(each, slice) for each in key):
        return None
    reaches_classes = len(key) >= x.ndim or Ellipsis in key
    return None if reaches_classes and key[-1] not in (Ellipsis, slice(None)) else key


def _with_rows(formula: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if not isinstance(formula, tuple):
        return formula
    if formula[0] == "linear":
        return "linear", change(formula[1]), *formula[2:]
    return tuple(_with_rows(each, change) for each in formula)


def _fused_loss(given: dict[str, Any]) -> torch.Tensor | None:
    logits, labels, reduction = given["input"], given["target"], given.get("reduction", "mean")
    options = (given.get(name) for name in ("weight", "size_average", "reduce"))
    if not isinstance(logits, Logits) or any(each is not None for each in options) or not is_eager([labels]):
        return None
    if logits.ndim != 2 or labels.shape != logits.shape[:1] or labels.dtype is not torch.int64:
        return None
    if logits.recipe.grad_enabled != torch.is_grad_enabled() or labels.device != logits.device:
        return None
    widens = is_autocast(labels) and logits.dtype is not torch.float64
    with _without_autocast(labels):
        settings = reduction, given.get("ignore_index", -100), given.get("label_smoothing") or 0
        return _loss(logits.recipe.formula, labels, *settings).to(torch.float32 if widens else logits.dtype)


@op
def _loss(formula: Formula, labels: Tensor, reduction: str, ignore_index: int, smoothing: Any) -> Any:
    return nn.softmax_cross_entropy(_traced(formula), labels, None, reduction, ignore_index, smoothing)


def _traced(formula: Any) -> Any:
    if not isinstance(formula, tuple):
        return formula
    kind, *operands = formula
    if kind == "linear":
        hidden, weight, bias = operands
        product = ops.einsum("nd,cd->nc", hidden, weight)
        return (product if bias is None else product + bias).astype(working_dtype(hidden.dtype))
    if kind == "tanh":
        return ops.tanh(_traced(operands[0]))
    left, right = _traced(operands[0]), _traced(operands[1])
    return left * right if kind == "*" else left + right
