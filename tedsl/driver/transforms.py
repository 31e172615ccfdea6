"""The graphs that a framework needs besides a function's own: its derivatives, and batches of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tedsl.autodiff import gradient
from tedsl.autodiff.batching import Batch, dependents
from tedsl.driver.tracing import Graph, own_stages
from tedsl.lang.declare import placeholder, size_var
from tedsl.ops import sum as total


def with_gradients(graph: Graph, wanted: Sequence[int], loss: int = 0) -> Graph:
    """Give the outputs, and then the gradients of the one at ``loss``, which has no axes."""
    gradients = gradient(graph.outputs[loss], [graph.inputs[k] for k in wanted])
    return Graph(graph.inputs, own_stages([*graph.outputs, *gradients]))


def pullback(graph: Graph, wanted: Sequence[int], heads: Sequence[int]) -> Graph:
    """Take, after the inputs, the upstream gradients of the outputs at ``heads``."""
    outputs, variables = [graph.outputs[k] for k in heads], [graph.inputs[k] for k in wanted]
    upstream = [placeholder(each.shape, each.dtype, "upstream") for each in outputs]
    if len(heads) == 1:
        gradients = gradient(outputs[0], variables, upstream[0])
    else:
        first, *others = (total(output * head) for output, head in zip(outputs, upstream, strict=True))
        gradients = gradient(sum(others, first), variables)
    return Graph((*graph.inputs, *upstream), own_stages(gradients))


def batched(graph: Graph, positions: Sequence[int], size: int | None = None) -> Graph:
    """Give the inputs at ``positions``, and all the outputs, a leading axis: by default of any size."""
    samples = size_var("samples") if size is None else size
    singles: list[Any] = [graph.inputs[k] for k in positions]
    many = {each: placeholder((samples, *each.shape), each.dtype, each.name) for each in singles}
    refusal = "{} has a custom gradient, which takes one sample; call grad inside vmap, and not around it"
    batch = Batch((samples,), ["sample"], many, refusal)
    batch.repeat(dependents(graph.outputs, singles))
    inputs = tuple(many[each] if k in positions else each for k, each in enumerate(graph.inputs))
    return Graph(inputs, own_stages([batch.whole(each) for each in graph.outputs]))
