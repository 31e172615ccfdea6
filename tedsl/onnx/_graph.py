"""Translate an ONNX graph into tensor expressions, node by node."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from tedsl import ops
from tedsl.errors import DTypeError, ShapeError, TedslError
from tedsl.ir.dtypes import FLOATS
from tedsl.lang.tensor import Tensor, format_shape
from tedsl.onnx import _arithmetic, _layers, _layout, _scatters
from tedsl.onnx._folding import UnsupportedError
from tedsl.onnx._node import Node, dtype_of
from tedsl.onnx._sizes import reconciled

CONVERTERS = _arithmetic.CONVERTERS | _layers.CONVERTERS | _layout.CONVERTERS | _scatters.CONVERTERS

_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7
"""Before this, operators broadcast by other rules."""
_MOST_INLINED = 32
"""Integer constants up to this size may be axes or shapes, and so are folded into the kernel."""


class Graph:
    """A model with only supported operators. ``arrays`` has the constants that kernels must be given."""

    def __init__(self, model: Any) -> None:
        model = _load(model)
        self.opset = max((each.version for each in model.opset_import if each.domain in _DOMAINS), default=0)
        self.nodes = list(model.graph.node)
        self._check_operators()
        constants = {each.name: _array(each) for each in model.graph.initializer}
        self.defaults = {
            each.name: _tensor_type(each) for each in model.graph.input if each.name in constants
        }
        """The inputs that have an initializer, and so may be left out."""
        self.order = [each.name for each in model.graph.input]
        for node in self.nodes:
            if node.op_type == "Constant" and (value := _constant(node)).size > 1:
                constants[node.output[0]] = value
        unlearnt = _unlearnt_numbers(model.graph)
        self._inlined = {
            name: value for name, value in constants.items() if _is_fixed(value) or name in unlearnt
        }
        self.arrays = {name: value for name, value in constants.items() if name not in self._inlined}
        self.nodes = [
            node for node in self.nodes if node.op_type != "Constant" or node.output[0] not in constants
        ]
        self.inputs = {
            each.name: _tensor_type(each) for each in model.graph.input if each.name not in constants
        }
        """The dtype and the extents of each input: numbers, names, or "" where the model gives neither."""
        self.outputs = [each.name for each in model.graph.output]

    def _check_operators(self) -> None:
        unknown = {node.op_type: node for node in reversed(self.nodes) if not _is_supported(node, self.opset)}
        if unknown:
            listed = "; ".join(_describe(node) for node in reversed(unknown.values()))
            raise UnsupportedError(
                f"tedsl cannot import {listed}. Cut the graph there with onnx.utils.extract_model"
            )
        if self.nodes and self.opset < _OLDEST_OPSET:
            message = f"the model has opset {self.opset}, and tedsl reads {_OLDEST_OPSET} and later"
            raise UnsupportedError(f"{message}; use onnx.version_converter")

    def translate(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the outputs, given ``inputs``, ``arrays`` and any of ``defaults`` as tensors."""
        for name, (dtype, extents) in (self.inputs | self.defaults).items():
            if name in given:
                _check_input(name, given[name], dtype, extents)
        values = {name: ops.array(value) for name, value in self._inlined.items()} | dict(given)
        _run(self.nodes, values, self.opset)
        return [values[name] for name in self.outputs]


def _is_fixed(value: Any) -> bool:
    """Whether a constant is one that nobody learns, and small enough to be part of the kernel."""
    if value.dtype.name not in FLOATS:
        return value.size <= _MOST_INLINED
    return not value.size or (not value.ndim and not np.isfinite(value))


def _unlearnt_numbers(graph: Any) -> set[str]:
    """Return the initializers with no axes, such as exponents, that PyTorch made of no parameter."""

    def note(entry: Any, key: str) -> str:
        return next((each.value for each in entry.metadata_props if each.key == key), "")

    signature = note(graph, "pkg.torch.export.ExportedProgram.graph_signature")
    learnt = set(re.findall(r"PARAMETER target='([^']*)'", signature))
    sources = {each.name: note(each, "pkg.onnxscript.optimizer.folded_from") for each in graph.value_info}
    return {
        each.name
        for each in graph.initializer
        if signature
        and not each.dims
        and learnt.isdisjoint([each.name, *sources.get(each.name, "").split("'")])
    }


def _load(model: Any) -> Any:
    if isinstance(model, str | os.PathLike):
        try:
            model = onnx.load(model)
        except DecodeError as error:
            raise DTypeError(f"{os.fspath(model)!r} is damaged, or is not an ONNX model ({error})") from None
    if not isinstance(model, onnx.ModelProto):
        raise DTypeError(f"expected an onnx.ModelProto or the path of one, not {type(model).__name__}")
    if model.graph.sparse_initializer:
        raise UnsupportedError("sparse initializers are not supported; make them dense")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _array(tensor: Any) -> Any:
    try:
        dtype_of(tensor.data_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"the constant {tensor.name!r}: {error}") from None
    return onnx.numpy_helper.to_array(tensor)


def _constant(node: Any) -> Any:
    for attribute in node.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name == "value":
            return _array(value)
        if attribute.name.startswith(("value_float", "value_int")):
            return np.array(value, "float32" if "float" in attribute.name else "int64")
    raise UnsupportedError(f"{_describe(node)} holds no dense tensor of numbers")


def _tensor_type(value: Any) -> tuple[str, list[int | str] | None]:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(
            f"the input {value.name!r} is a {value.type.WhichOneof('value')}, not a tensor"
        )
    declared = value.type.tensor_type
    try:
        dtype = dtype_of(declared.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"the input {value.name!r}: {error}") from None
    extents = [
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param
        for each in declared.shape.dim
    ]
    return dtype, extents if declared.HasField("shape") else None


def _check_input(name: str, tensor: Tensor, dtype: str, extents: Sequence[int | str] | None) -> None:
    if tensor.dtype != dtype:
        raise DTypeError(f"the model's input {name!r} is {dtype}, but was given {tensor.dtype}; convert it")
    pairs = zip(extents or (), tensor.shape, strict=False)
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    if differs or (extents is not None and len(extents) != tensor.ndim):
        message = f"the model's input {name!r} has shape {tuple(extents or ())}"
        raise ShapeError(f"{message}, but was given {format_shape(tensor.shape)}")


def _describe(node: Any) -> str:
    operator = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
    return f"the {operator} node {node.name or next(iter(node.output), '')!r}"


def _schema(node: Any, opset: int) -> Any:
    return onnx.defs.get_schema(node.op_type, opset) if onnx.defs.has(node.op_type, opset) else None


def _is_supported(node: Any, opset: int) -> bool:
    if node.domain not in _DOMAINS:
        return False
    if node.op_type in CONVERTERS or node.op_type == "Constant":
        return True
    schema = _schema(node, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def _run(nodes: Iterable[Any], values: dict[str, Tensor], opset: int) -> None:
    for proto in nodes:
        try:
            for name in proto.input:
                if name and name not in values:
                    raise ShapeError(
                        f"no earlier node defines its input {name!r}; check the model with onnx.checker"
                    )
            results = _convert(Node(proto, [values[name] if name else None for name in proto.input], opset))
        except TedslError as error:
            error.args = (f"{_describe(proto)}, of {', '.join(map(repr, proto.input))}: {error}",)
            raise
        results = [results] if isinstance(results, Tensor) else results
        values.update((name, result) for name, result in zip(proto.output, results, strict=False) if name)


def _convert(node: Node) -> Any:
    if not _is_supported(node.proto, node.opset):
        raise UnsupportedError("the operator is not supported")
    if node.proto.op_type == "Constant":
        return ops.array(_constant(node.proto))
    convert = CONVERTERS.get(node.proto.op_type, _expand)
    try:
        return convert(node)
    except ShapeError:
        inputs = reconciled(node.given, _describe(node.proto))
        if all(new is old for new, old in zip(inputs, node.given, strict=True)):
            raise
    return convert(Node(node.proto, inputs, node.opset))


def _expand(node: Node) -> list[Tensor | None]:
    """Import an operator through the definition that ONNX gives it in terms of others."""
    schema = _schema(node.proto, node.opset)
    function = onnx.FunctionProto.FromString(_definition(node, schema))
    if not function.node:
        raise UnsupportedError("ONNX has no definition of it for these inputs and attributes")
    attributes = {
        name: each.default_value for name, each in schema.attributes.items() if each.default_value.type
    }
    attributes |= {each.name: each for each in node.proto.attribute}
    values = {name: each for name, each in zip(function.input, node.given, strict=False) if each is not None}
    absent = set(function.input) - set(values)
    for inner in function.node:
        inner.input[:] = ["" if name in absent else name for name in inner.input]
        for attribute in [each for each in inner.attribute if each.ref_attr_name]:
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in attributes:
                attribute.CopyFrom(attributes[reference])
                attribute.name = name
            else:
                inner.attribute.remove(attribute)
    _run(
        function.node, values, max(each.version for each in function.opset_import if each.domain in _DOMAINS)
    )
    return [values.get(name) for name in function.output]


def _definition(node: Node, schema: Any) -> bytes:
    def nearest(versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= node.opset), default=min(versions))

    def declared(tensor: Tensor | None) -> Any:
        if tensor is None:
            return onnx.TypeProto()
        name = {"float32": "float", "float64": "double"}.get(tensor.dtype, tensor.dtype)
        extents = [each if isinstance(each, int) else str(each) for each in tensor.shape]
        return onnx.helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(name.upper()), extents)

    if schema.has_function:
        return schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    return schema.get_context_dependent_function_with_opset_version(
        nearest(schema.context_dependent_function_opset_versions),
        node.proto.SerializeToString(),
        [declared(each).SerializeToString() for each in node.given],
    )
