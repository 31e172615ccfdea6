"""Find the long loops that Dynamo has unrolled. Cut between iterations, their pieces share one kernel."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tedsl.torch.backend import costs
from tedsl.torch.backend.sizes import expression
from tedsl.torch.backend.steps import Kind, Step, TracedGraph

_PIECE_STEPS = 32
_FEWEST_PIECES = 8
_MOST_INDEXED_BYTES = 1 << 20
"""PyTorch makes a whole gradient for each ``x[i]``, which a larger tensor could not afford."""


class Loop(NamedTuple):
    cuts: list[Step]
    """The first step of each piece."""
    indexing: list[Step]
    """Its views of earlier tensors. They differ between the pieces, so no shared kernel can make them."""


def long_loops(graph: TracedGraph) -> Iterator[Loop]:
    computing = [each for each in graph.steps if each.kind is Kind.COMPUTE]
    places: dict[Any, list[int]] = collections.defaultdict(list)
    for place, step in enumerate(computing):
        shapes = tuple(tuple(map(expression, each.example.shape)) for each in step.operands)
        places[step.node.meta.get("stack_trace"), step.name, shapes].append(place)
    end = -1
    for starts in places.values():
        periods = {after - before for before, after in itertools.pairwise(starts)}
        if starts[0] <= end or len(periods) != 1:
            continue
        cuts = [computing[each] for each in starts[:: max(_PIECE_STEPS // periods.pop(), 1)]]
        if len(cuts) < _FEWEST_PIECES:
            continue
        end, first = starts[-1], computing[starts[0] - 1].number + 1 if starts[0] else 0
        indexing = [x for x in graph.steps[first : computing[end].number] if _indexes(x, cuts[0].number)]
        if all(costs.size_in_bytes(each.operands) <= _MOST_INDEXED_BYTES for each in indexing):
            yield Loop(cuts, indexing)


def _indexes(step: Step, start: int) -> bool:
    """Whether the step takes a part of a tensor that was made before ``start``."""
    takes_part = any(each.name in ("select.int", "slice.Tensor") for each in step.operations)
    makers = [each.owner.step for each in step.operands]
    return step.kind is Kind.VIEW and takes_part and all(each and each.number < start for each in makers)
