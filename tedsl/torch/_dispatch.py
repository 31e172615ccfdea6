"""``torch.ops.tedsl.evaluate``: the operator through which tracers, modes and transforms see a formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tedsl.torch._errors import TRANSLATIONS, translated
from tedsl.torch._formulas import Formula, formula_from
from tedsl.torch._sizes import output_shapes
from tedsl.torch._templates import PLAIN

_is_batched = torch._C._functorch.is_legacy_batchedtensor


def is_eager(inputs: Sequence[Any]) -> bool:
    """Whether these are real tensors and nothing is watching, so that the dispatcher can be skipped."""
    for each in inputs:
        if type(each) is not float and (type(each) not in PLAIN or each.is_meta or _is_batched(each)):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_autocast(tensor: torch.Tensor) -> bool:
    return (
        torch._C._is_any_autocast_enabled()
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def launch(formula: Formula, inputs: Sequence[Any], overwrites: bool = False) -> tuple[torch.Tensor, ...]:
    try:
        return formula.run(inputs, overwrites)
    except tuple(TRANSLATIONS) as error:
        raise translated(error) from None


def run(formula: Formula, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """Return a formula's outputs, with no autograd of their own."""
    if is_eager(inputs):
        return launch(formula, inputs)
    tensors = [each for each in inputs if type(each) is not float]
    return tuple(evaluate(formula.text, tensors, [each for each in inputs if type(each) is float]))


def merged(formula: Formula, tensors: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
    sources = iter(scalars), iter(tensors)
    return [next(sources[is_tensor]) for is_tensor in formula.is_tensor]


@torch.library.custom_op(
    "tedsl::evaluate", mutates_args=(), schema="(str formula, Tensor[] tensors, float[] scalars) -> Tensor[]"
)
def evaluate(formula: str, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
    found = formula_from(formula)
    return list(launch(found, merged(found, tensors, scalars)))


def _without_data(formula: str, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[Any]:
    found = formula_from(formula)
    inputs = merged(found, tensors, scalars)
    # Host tensors may stand beside another device's, and then the results are on that device.
    like = next((each for each in tensors if each.device.type != "cpu"), tensors[0])
    pairs = zip(output_shapes(found.graph, inputs), found.graph.outputs, strict=True)
    return [like.new_empty(shape, dtype=getattr(torch, output.dtype)) for shape, output in pairs]


evaluate.register_fake(_without_data)


@evaluate.register_vmap
def _batched(info: Any, axes: Any, formula: str, tensors: Sequence[Any], scalars: Sequence[float]) -> Any:
    found = formula_from(formula)
    is_batched = merged(found, [axis is not None for axis in axes[1]], [False] * len(scalars))
    batched = found.derived(("batched", tuple(k for k, each in enumerate(is_batched) if each)))
    moved = [
        each if axis is None else each.movedim(axis, 0) for each, axis in zip(tensors, axes[1], strict=True)
    ]
    outputs = evaluate(batched.text, moved, scalars)
    return outputs, [0] * len(outputs)
