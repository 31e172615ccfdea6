"""Sizes that depend on data, as that of ``logits[mask]`` does under ``torch.compile``.

The tracer has no value for such a size, so it cannot say whether two are equal. Like PyTorch's own operators,
a formula then assumes the equalities that it needs, and has them checked when the graph runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_free_unbacked_symbols

_MOST_ATTEMPTS = 200


def assume_equalities(
    shapes: Sequence[Sequence[Any]], trace: Callable[[list[list[Any]], list[int]], Any]
) -> Any:
    """Assert the fewest equalities under which ``trace`` gives a layout, if there are any, and return that.

    A number that is equated with an unknown size is traced as a variable too. Otherwise any number would do
    for a function that only needs to know the size.
    """
    distinct: list[Any] = []

    def number(size: Any) -> int:
        found = next((k for k, other in enumerate(distinct) if guard_or_false(size == other)), len(distinct))
        distinct[found : found + 1] = [size]
        return found

    numbered = [[number(size) for size in shape] for shape in shapes]
    for merged in itertools.islice(_mergers(distinct), _MOST_ATTEMPTS):
        numbers = [distinct[k] for k in merged.values() if type(distinct[k]) is int]
        if layout := trace([[distinct[merged.get(k, k)] for k in shape] for shape in numbered], numbers):
            for unknown, other in merged.items():
                torch._check(distinct[unknown] == distinct[other])
            return layout
    return None


def _mergers(sizes: Sequence[Any]) -> Iterator[dict[int, int]]:
    """Yield the ways to equate some unknown sizes with others, by position: the fewest first."""
    unknown = [k for k, size in enumerate(sizes) if type(size) is not int and has_free_unbacked_symbols(size)]
    # Any size would fit as 1, by broadcasting.
    known = [k for k, size in enumerate(sizes) if k not in unknown and not guard_or_false(size < 2)]
    for count in range(1, len(unknown) + 1):
        for chosen in itertools.combinations(unknown, count):
            others = [k for k in unknown if k not in chosen] + known
            for targets in itertools.product(others, repeat=count):
                yield dict(zip(chosen, targets, strict=True))
