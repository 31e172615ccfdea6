"""The function under test: its graph, its kernel, and its value in float64."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import tedsl as te
from tedsl.driver.pytree import flatten
from tedsl.errors import DTypeError, ShapeError
from tedsl.ir.dtypes import FLOATS
from tedsl.lang.evaluate import evaluate
from tedsl.ops._creation import arrays_as_constants
from tedsl.target import Target
from tedsl.testing._inputs import Inputs
from tedsl.testing._references import parameters_of


class Traced:
    def __init__(self, function: Callable[..., Any], inputs: Inputs, constants: Mapping[str, Any]) -> None:
        self._function, self._constants = function, constants
        self.arrays = inputs.arrays
        self._placeholders = {
            name: te.placeholder(each.shape, each.dtype, name) for name, each in self.arrays.items()
        }
        try:
            self.outputs = self._apply(self._placeholders)
        except (ShapeError, DTypeError) as error:
            if not inputs.guesses:
                raise
            raise type(error)(
                f"{error}\n\nFor want of a setting, {' and '.join(inputs.guesses)}; pass shape= or dtype="
            ) from error
        self.floating = [number for number, output in enumerate(self.outputs) if output.dtype in FLOATS]
        """The outputs that have gradients."""

    @arrays_as_constants()
    def _apply(self, tensors: Mapping[str, te.Tensor]) -> list[te.Tensor]:
        keywords = {**tensors, **self._constants}
        args = []
        for name, parameter in parameters_of(self._function).items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += [keywords.pop(each) for each in tensors if each.startswith(f"{name}.")]
            elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                if name not in keywords:
                    break
                args.append(keywords.pop(name))
        results: list[Any] = []
        flatten(self._function(*args, **keywords), results)
        return [_as_tensor(result) for result in results]

    def run(
        self, target: Target, names: Sequence[str], heads: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """Return the outputs and the gradients of the inputs ``names``, all from one kernel."""
        head_names = {number: f"head_grads.{number}" for number in self.floating} if names else {}

        def checked(**tensors: te.Tensor) -> tuple[list[te.Tensor], dict[str, te.Tensor]]:
            outputs = self._apply({name: tensors[name] for name in self.arrays})
            gradients: dict[str, te.Tensor] = {}
            for number, head in head_names.items():
                parts = te.gradient(outputs[number], [tensors[name] for name in names], tensors[head])
                for name, part in zip(names, parts, strict=True):
                    gradients[name] = gradients[name] + part if name in gradients else part
            return outputs, gradients

        return te.jit(checked, target)(
            **self.arrays, **{name: heads[number] for number, name in head_names.items()}
        )

    def in_float64(self, name: str, value: np.ndarray) -> list[np.ndarray]:
        """Evaluate the floating outputs without the compiler, with ``value`` for the input ``name``."""
        arrays = {self._placeholders[each]: array for each, array in {**self.arrays, name: value}.items()}
        return evaluate([self.outputs[number] for number in self.floating], arrays, float64=True)


def _as_tensor(result: Any) -> te.Tensor:
    if isinstance(result, te.Expr):
        return te.compute((), lambda: result, name="result")
    if not isinstance(result, te.Tensor):
        raise DTypeError(f"the checked function must return tensors, not {type(result).__name__}")
    return result
