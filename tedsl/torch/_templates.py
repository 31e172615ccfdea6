"""A call's arguments, apart into the values that a kernel takes and a template of everything else.

A template is nested tuples. If the constants are numbers, strings and ``None``, its ``repr`` is a
Python literal, which a traced graph can hold.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from tedsl.driver.state import state_of
from tedsl.errors import DTypeError
from tedsl.ops import transpose

Template = tuple[Any, ...]

PLAIN = (torch.Tensor, torch.nn.Parameter)
_TENSOR, _SCALAR = ("tensor",), ("scalar",)
_LITERALS = {kind: kind.__name__ for kind in (type(None), bool, int, str)}
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def template_of(value: Any, inputs: list[Any], is_constant: Callable[[float], bool]) -> Template:
    """Append the tensors and the run-time floats in ``value`` to ``inputs``, and describe the rest."""
    kind = type(value)
    if kind in _LITERALS:
        return "constant", _LITERALS[kind], value
    if kind is float:
        if is_constant(value):
            return "float", value.hex()  # As keys, 0.0 equals -0.0, and NaN differs from itself.
        inputs.append(value)
        return _SCALAR
    if isinstance(value, torch.Tensor):
        order = _memory_order(value)
        inputs.append(value.permute(order) if order else value)
        return ("tensor", *map(order.index, range(len(order)))) if order else _TENSOR
    if kind in _SYMBOLIC:
        return template_of(_SYMBOLIC[kind](value), inputs, is_constant)
    # The item of a long double is still NumPy's.
    if isinstance(value, np.number | np.bool_) and not isinstance(value.item(), np.generic):
        return template_of(value.item(), inputs, is_constant)
    if isinstance(value, dict):
        return "dict", tuple(value), *(template_of(each, inputs, is_constant) for each in value.values())
    if isinstance(value, list) or kind is tuple or (isinstance(value, tuple) and _holds_tensors(value)):
        label = "list" if isinstance(value, list) else "tuple" if kind is tuple else kind
        return "sequence", label, *(template_of(each, inputs, is_constant) for each in value)
    if kind.__hash__ is None:
        raise DTypeError(
            f"expected tensors, numbers and hashable options, not {kind.__name__}; convert an array with "
            "torch.as_tensor"
        )
    if (state := state_of(value, "option")).may_change:
        return "constant", state.key, value
    return "constant", kind.__name__, value


def _memory_order(tensor: torch.Tensor) -> list[int]:
    """For a transposed tensor, return its axes as they lie in memory: the kernel can undo that for free."""
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_contiguous():
        return []
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return order if tensor.detach().permute(order).is_contiguous() else []


def _holds_tensors(values: tuple[Any, ...]) -> bool:
    return any(isinstance(each, torch.Tensor) for each in values)


def filled(template: Template, inputs: Iterator[Any]) -> Any:
    """Return the value that ``template`` describes, with the next ``inputs`` in it."""
    match template:
        case "float", digits:
            return float.fromhex(digits)
        case "constant", _, value:
            return value
        case "dict", keys, *items:
            return {key: filled(item, inputs) for key, item in zip(keys, items, strict=True)}
        case "sequence", label, *items:
            values = [filled(item, inputs) for item in items]
            return values if label == "list" else tuple(values) if label == "tuple" else label(*values)
        case "tensor", *axes if axes:
            return transpose(next(inputs), axes)
    return next(inputs)


def input_kinds(template: Template) -> list[bool]:
    """Return, for each input in ``template``, whether it is a tensor and not a float."""
    if template[0] in ("dict", "sequence"):
        return [kind for item in template[2:] for kind in input_kinds(item)]
    return [template[0] == "tensor"] if template[0] in ("tensor", "scalar") else []
