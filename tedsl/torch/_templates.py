"""A call's arguments, apart into the values that a kernel takes and a template of everything else.

A template is nested tuples. If the constants are numbers, strings and ``None``, its ``repr`` is a
Python literal, which a traced graph can hold.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tedsl.driver.calls import can_be_constant, constant_key
from tedsl.driver.captures import memory_order
from tedsl.errors import DTypeError
from tedsl.ir.expr import Expr
from tedsl.lang.tensor import Tensor

Template = tuple[Any, ...]

PLAIN = (torch.Tensor, torch.nn.Parameter)
LATE_FLOAT = "tedsl: a float in a tensor"
"""The key of a dict that stands for a float whose value ``torch.compile`` must not specialise on."""
_TENSOR, _SCALAR = ("tensor",), ("scalar",)
_LITERALS = {kind: kind.__name__ for kind in (type(None), bool, int, str)}
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Parts:
    """Takes arguments apart. ``is_constant`` says which floats are constants, besides those in ``static``."""

    def __init__(
        self,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        is_constant: Callable[[float], bool],
        static: frozenset[str | int] = frozenset(),
        permutes: bool = True,
        late: bool = False,
    ) -> None:
        self.inputs: list[Any] = []
        """The tensors and the run-time floats. If numbers may be ``late``, the symbolic integers too."""
        self.objects: list[Any] = []
        self.is_traced = False
        """Whether there are tedsl's own tensors among them, as inside another traced function."""
        self.captures_tensors = False
        """Whether the function, once resolved, turned out to use tensors besides these."""
        self._permutes, self._late = permutes, late
        templates = [
            self._template(value, _always if key in static else is_constant)
            for key, value in (*enumerate(args), *keywords.items())
        ]
        positional = "sequence", "tuple", *templates[: len(args)]
        named = "dict", tuple(keywords), *templates[len(args) :]
        self.template: Template = "sequence", "tuple", positional, named

    def _template(self, value: Any, is_constant: Callable[[float], bool]) -> Template:
        kind = type(value)
        if kind in _LITERALS:
            return "constant", _LITERALS[kind], value
        if kind is float:
            if is_constant(value):
                return "float", value.hex()  # As keys, 0.0 equals -0.0, and NaN differs from itself.
            self.inputs.append(value)
            return _SCALAR
        if isinstance(value, torch.Tensor):
            order = memory_order(value) if self._permutes else None
            self.inputs.append(value.permute(order) if order else value)
            return ("tensor", *map(order.index, range(len(order)))) if order else _TENSOR
        if kind is torch.SymInt and self._late:
            self.inputs.append(value)
            return ("integer",)
        if kind in _SYMBOLIC:
            return self._template(_SYMBOLIC[kind](value), is_constant)
        # The item of a long double is still NumPy's.
        if isinstance(value, np.number | np.bool_) and not isinstance(value.item(), np.generic):
            return self._template(value.item(), is_constant)
        if isinstance(value, dict):
            if LATE_FLOAT not in value:
                return "dict", tuple(value), *(self._template(each, is_constant) for each in value.values())
            if not self._late:
                return self._template(value[LATE_FLOAT].item(), is_constant)
            self.inputs.append(value[LATE_FLOAT])
            return ("late float",)
        if isinstance(value, list) or kind is tuple or (isinstance(value, tuple) and _holds_tensors(value)):
            label = "list" if isinstance(value, list) else "tuple" if kind is tuple else kind
            return "sequence", label, *(self._template(each, is_constant) for each in value)
        if kind is torch.Size:
            return self._template(tuple(value), is_constant)
        self.is_traced |= isinstance(value, Tensor | Expr)
        if isinstance(value, np.ndarray) or not can_be_constant(value):
            self.objects.append(value)
            return "refused", kind.__name__
        self.objects.append(value)
        return "object", constant_key(value, [])


def filled(template: Template, leaf: Callable[[Template], Any]) -> Any:
    """Return the value that ``template`` describes. ``leaf`` gives its inputs, floats and objects in turn."""
    match template:
        case "constant", _, value:
            return value
        case "dict", keys, *items:
            return {key: filled(item, leaf) for key, item in zip(keys, items, strict=True)}
        case "sequence", label, *items:
            values = [filled(item, leaf) for item in items]
            return values if label == "list" else tuple(values) if label == "tuple" else label(*values)
        case "refused", name:
            raise DTypeError(
                f"expected tensors, numbers and options, not {name}; convert an array with torch.as_tensor"
            )
    return leaf(template)


def leaves_of(template: Template) -> Iterator[Template]:
    if template[0] in ("dict", "sequence"):
        for item in template[2:]:
            yield from leaves_of(item)
    else:
        yield template


def _always(value: float) -> bool:
    return True


def _holds_tensors(values: tuple[Any, ...]) -> bool:
    return any(isinstance(each, torch.Tensor) for each in values)
