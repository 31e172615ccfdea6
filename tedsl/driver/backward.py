"""Trace the backward functions of custom gradients along with their forward pass.

A graph that is differentiated later then holds no Python of the user's, which might by then read other state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.autodiff.controls import CustomOp, Redirect
from tedsl.autodiff.graphs import Table
from tedsl.autodiff.trees import leaves, map_leaves
from tedsl.errors import DTypeError
from tedsl.lang.declare import placeholder
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import Operation, Tensor

_DEEPEST = 3
"""A backward function may use custom gradients in turn, without end."""


@dataclass(frozen=True, eq=False)
class TracedBackward:
    """What a backward function returned for the placeholders ``adjoints``, or why it could not."""

    adjoints: tuple[Tensor, ...]
    returned: Any
    error: str | None = None

    def __call__(self, adjoints: Any) -> Any:
        if self.error:
            raise DTypeError(self.error)
        table = Table((self.adjoints, self.returned))
        given = zip(map(table.number, self.adjoints), leaves(adjoints), strict=True)
        return table.rebuilt(dict(given), share=True)[1]  # type: ignore[arg-type]


def trace_backward_functions(outputs: Sequence[Tensor]) -> None:
    for depth in range(_DEEPEST + 1):
        order = topological_order((each.op for each in outputs), with_gradient_sources)
        waiting = [
            op for op in order if isinstance(op, CustomOp) and not isinstance(op.backward, TracedBackward)
        ]
        for op in waiting:
            too_deep = (
                f"custom gradients are followed {_DEEPEST} levels deep, and that of {op.name} lies deeper"
            )
            backward = _traced(op) if depth < _DEEPEST else TracedBackward((), None, too_deep)
            vars(op)["backward"] = backward  # The operation is new, so nothing else has seen the old one.
        if not waiting:
            return


def with_gradient_sources(op: Operation) -> list[Tensor]:
    """Return the tensors that ``op`` reads, and those that its gradient needs."""
    rule, backward = getattr(op, "gradient_rule", None), getattr(op, "backward", None)
    found = [*op.input_tensors, rule.target if isinstance(rule, Redirect) else None]
    if isinstance(backward, TracedBackward):
        found += [*backward.adjoints, *leaves(backward.returned)]
    return [each for each in found if isinstance(each, Tensor)]


def _traced(op: CustomOp) -> TracedBackward:
    adjoints = map_leaves(lambda each: placeholder(each.shape, each.dtype, "adjoint"), op.result)
    try:
        return TracedBackward(tuple(leaves(adjoints)), op.backward(adjoints))
    except Exception as error:  # It matters only if the gradient is wanted.
        return TracedBackward(
            (), None, f"the custom gradient of {op.name} raised {type(error).__name__}: {error}"
        )
