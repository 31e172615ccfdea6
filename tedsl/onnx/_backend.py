"""ONNX's standard interface for running a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tedsl import ops
from tedsl.driver.jit import jit
from tedsl.errors import DTypeError, TargetError
from tedsl.lang.tensor import Tensor
from tedsl.onnx._folding import DependsOnInputs, UnsupportedError
from tedsl.onnx._graph import Graph
from tedsl.ops._creation import MOST_CONSTANTS
from tedsl.target import parse_target

_TARGETS = {"CPU": "llvm", "CUDA": "cuda"}


class _Prepared(base.BackendRep):
    """Compiles when it meets new shapes, or new values of an input that gives axes or a shape."""

    def __init__(self, graph: Graph, target: str) -> None:
        self._graph, self._target = graph, target
        self._fixed: list[str] = []
        self._kernels: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._outputs = base.namedtupledict("Outputs", graph.outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return the outputs, by position and by name, for a list or a dict of arrays."""
        arrays = self._graph.arrays | self._named(inputs)
        while True:
            fixed = {name: np.array(arrays[name]) for name in self._fixed}
            key = tuple((name, x.dtype, x.shape, x.tobytes()) for name, x in fixed.items())
            if key not in self._kernels:
                self._kernels[key] = self._compile(fixed)
            varying = {name: x for name, x in arrays.items() if name not in fixed}
            try:
                return self._outputs(*self._kernels[key](varying))
            except DependsOnInputs as error:
                if any(math.prod(arrays[name].shape) > MOST_CONSTANTS for name in error.names):
                    raise
                self._fixed += error.names

    def _named(self, inputs: Any) -> dict[str, Any]:
        names, optional = list(self._graph.inputs), list(self._graph.defaults)
        wanted = f"the model takes the inputs {names}" + (f", and perhaps {optional}" if optional else "")
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            order = names if len(inputs) == len(names) else self._graph.order[: len(inputs)]
            if len(inputs) != len(order) or not set(names) <= set(order):
                raise DTypeError(f"{wanted}, but was given {len(inputs)}")
            inputs = dict(zip(order, inputs, strict=True))
        if not set(names) <= set(inputs) <= {*names, *optional}:
            raise DTypeError(f"{wanted}, but was given {list(inputs)}")
        is_array = {name: hasattr(x, "shape") and not isinstance(x, np.generic) for name, x in inputs.items()}
        return {name: x if is_array[name] else np.asarray(x) for name, x in inputs.items()}

    def _compile(self, fixed: Mapping[str, Any]) -> Callable[..., Any]:
        def model(inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
            try:
                return tuple(
                    self._graph.translate(inputs | {name: ops.array(x) for name, x in fixed.items()})
                )
            except DependsOnInputs as error:
                names = {tensor: name for name, tensor in inputs.items()}
                error.names = [names[tensor] for tensor in error.inputs]
                raise

        return jit(model, target=self._target)


class Backend(base.Backend):
    """Runs ONNX models. ``device`` is "CPU" or "CUDA"; a tedsl ``target`` overrides it."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        if device in ("CUDA", "CUDA:0"):
            from tedsl.runtime.cuda.kernel import device_arch

            return device_arch() is not None
        return device in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model's operators and the types of its inputs can be imported."""
        try:
            Graph(model)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(
        cls, model: Any, device: str = "CPU", target: str | None = None, **kwargs: Any
    ) -> base.BackendRep:
        target = target or _TARGETS.get(device.removesuffix(":0"))
        if target is None:
            raise TargetError(f"unknown device {device!r}; use 'CPU' or 'CUDA', or pass target=")
        parse_target(target)
        return _Prepared(Graph(model), target)

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node, of the newest opset unless ``opset_version`` is given."""
        helper, names = onnx.helper, [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.run_model(model, arrays, device, **kwargs)
