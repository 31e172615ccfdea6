"""``from_onnx``: a model as tensors that can be scheduled and differentiated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tedsl import ops
from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir.dtypes import numpy_dtype
from tedsl.lang.declare import placeholder, var
from tedsl.lang.tensor import Extent, Tensor
from tedsl.onnx._folding import DependsOnInputs
from tedsl.onnx._graph import Graph
from tedsl.ops._arguments import as_tensor
from tedsl.ops._creation import MOST_CONSTANTS


class Model:
    """An imported graph. Each attribute is a dict by ONNX name, in the model's order."""

    inputs: dict[str, Tensor]
    """A placeholder for each input."""
    parameters: dict[str, Tensor]
    """A placeholder for each weight, and each other constant that was not folded into the graph."""
    arrays: dict[str, Any]
    """The value of each parameter."""
    outputs: dict[str, Tensor]
    sizes: dict[str, Extent]
    """The variable of each named dimension."""

    def __init__(
        self, graph: Graph, shapes: Mapping[str, Sequence[Extent]], values: Mapping[str, Any]
    ) -> None:
        declared = graph.inputs | graph.defaults
        for name in (*shapes, *values):
            if name not in declared and (name in shapes or name not in graph.arrays):
                raise ShapeError(located(f"the model has no input {name!r}; its inputs are {list(declared)}"))
        dtypes = {name: x.dtype for name, x in graph.arrays.items()}
        dtypes |= {name: numpy_dtype(dtype) for name, (dtype, _) in declared.items()}
        self._graph, self.sizes = graph, {}
        self._fixed = {name: ops.array(np.asarray(value, dtypes[name])) for name, value in values.items()}
        self.arrays = {
            name: x for name, x in graph.arrays.items() if name not in shapes and name not in values
        }
        self.inputs = {
            name: placeholder(shapes[name] if name in shapes else self._shape(name, extents), dtype, name)
            for name, (dtype, extents) in declared.items()
            if name not in values and (name in graph.inputs or name in shapes)
        }
        self.parameters = {name: placeholder(x.shape, x.dtype, name) for name, x in self.arrays.items()}
        self.outputs = dict(zip(graph.outputs, self._translate(), strict=True))

    def _translate(self) -> list[Tensor]:
        """Return the outputs. A number that turns out to give a shape or a mode is no parameter."""
        while True:
            try:
                return self._graph.translate(self.inputs | self.parameters | self._fixed)
            except DependsOnInputs as error:
                numbers = [name for name in error.names if name in self.arrays and not self.arrays[name].ndim]
                if not numbers:
                    raise
                for name in numbers:
                    self._fixed[name] = ops.array(self.arrays.pop(name))
                    del self.parameters[name]

    def _shape(self, name: str, extents: Sequence[int | str] | None) -> list[Extent]:
        if extents is None:
            raise ShapeError(
                located(f"the model gives no rank for {name!r}; pass shapes={{{name!r}: (...)}}")
            )
        return [
            n if isinstance(n, int) else self.sizes.setdefault(n, var(n)) if n else var(f"{name}_{axis}")
            for axis, n in enumerate(extents)
        ]

    def __repr__(self) -> str:
        return f"<ONNX model from {list(self.inputs)} to {list(self.outputs)}>"

    def __call__(self, *inputs: Tensor, parameters: Mapping[str, Tensor] | None = None) -> Any:
        """Apply the graph to other tensors, as under ``te.jit`` and ``te.grad``. Several outputs are a tuple.

        A parameter that is left out is a constant, and must be small.
        """
        if len(inputs) != len(self.inputs):
            raise DTypeError(
                located(f"the model takes the inputs {list(self.inputs)}, but was given {len(inputs)}")
            )
        given = dict(parameters or {})
        for name in given.keys() - self.arrays.keys() - (self._graph.defaults.keys() - self._fixed.keys()):
            raise ShapeError(located(f"the model has no parameter {name!r}; it has {list(self.arrays)}"))
        for name, array in self.arrays.items():
            if name not in given and array.size > MOST_CONSTANTS:
                message = f"the parameter {name!r} is too large to be a constant of the kernel"
                raise ShapeError(located(f"{message}; pass parameters=model.arrays through te.jit"))
            given[name] = given[name] if name in given else ops.array(array)
        given |= dict(zip(self.inputs, inputs, strict=True))
        tensors = {name: as_tensor(value, f"the model's {name!r}") for name, value in given.items()}
        outputs = self._graph.translate(tensors | self._fixed)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def from_onnx(
    model: Any,
    shapes: Mapping[str, Sequence[Extent]] | None = None,
    values: Mapping[str, Any] | None = None,
) -> Model:
    """Import an ``onnx.ModelProto``, or the file at a path.

    ``shapes`` replaces the declared shapes of inputs, and makes an input of one that has an initializer.
    ``values`` turns inputs and parameters into constants, as axes and shapes must be.
    """
    return Model(Graph(model), shapes or {}, values or {})
