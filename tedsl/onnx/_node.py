"""One node of a graph, as a converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from tedsl.errors import ShapeError
from tedsl.ir.dtypes import BITS
from tedsl.lang.tensor import Tensor
from tedsl.onnx._folding import UnsupportedError, known_elements

Converter = Callable[["Node"], Any]
"""Returns a node's output, or a sequence of them."""


def dtype_of(element_type: int) -> str:
    """Return tedsl's name for a ``TensorProto.DataType``."""
    name = onnx.TensorProto.DataType.Name(element_type).lower()
    name = {"float": "float32", "double": "float64"}.get(name, name)
    if name not in BITS:
        raise UnsupportedError(f"the type {name} is not supported; use one of {', '.join(BITS)}")
    return name


class Node:
    def __init__(self, proto: Any, inputs: Sequence[Tensor | None], opset: int) -> None:
        self.proto, self.opset = proto, opset
        self.given = list(inputs)
        self.inputs = [each for each in inputs if each is not None]
        self._attributes = {each.name: each for each in proto.attribute}

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise ShapeError(f"its input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.given[position] if position < len(self.given) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        if name not in self._attributes:
            return default
        value = onnx.helper.get_attribute_value(self._attributes[name])
        return value.decode() if isinstance(value, bytes) else value

    def numbers(self, name: str, position: int) -> Any:
        """Return a list that older opsets give as an attribute and newer ones as an input, or None."""
        tensor = self.optional(position)
        return self.attribute(name) if tensor is None else known_elements(tensor, f"its {name!r}")

    def number(self, name: str, position: int, default: Any = None) -> Any:
        found = self.numbers(name, position)
        if isinstance(found, list) and len(found) != 1:
            raise ShapeError(f"its {name!r} must be one number, not {len(found)}")
        return default if found is None else found[0] if isinstance(found, list) else found
