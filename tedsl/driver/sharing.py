"""Find, for a trace that was made with true numbers, a graph whose kernel computes the same."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tedsl.driver.calls import Kind
from tedsl.driver.numbers import Skeleton, scalar
from tedsl.driver.outlines import Outline
from tedsl.driver.patterns import (
    Extents,
    Pattern,
    Place,
    extent_pattern,
    family_and_extents,
    narrowest,
    values_for,
    with_pattern,
)
from tedsl.driver.tracing import Graph, Trace
from tedsl.ir.expr import Role, Var

_MOST_FAMILIES = _MOST_SKELETONS = 256
_MOST_SEEN = 64
_FEW = 3
_MOST_MISSES = 8
_FARTHEST_FROM_HINTS = 32

_Value = TypeVar("_Value")
_Candidate = tuple[Graph, Skeleton, dict[Var, int]]
"""A graph that serves a call, with the values of its sizes."""


def remember(cache: dict[Any, _Value], key: Hashable, value: _Value, most: int) -> _Value:
    """Make ``value`` the newest entry, and forget the oldest if there are too many."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > most:
        cache.pop(next(iter(cache)), None)
    return value


@dataclass(eq=False)
class Variant:
    """A graph to compile. Its last inputs are the scalars in ``numbers``."""

    graph: Graph
    numbers: Pattern
    compiled: dict[Hashable, Any] = field(default_factory=dict)
    """Its kernels, and whatever else its callers derive from it."""
    family: _Family | None = None
    """Set if it has size variables."""

    def give_up(self) -> bool:
        """If this has size variables, which may be why it does not compile, have later calls do without."""
        if self.family is None or self.family.misses == math.inf:
            return False
        self.family.misses = math.inf
        return True


@dataclass(eq=False)
class _Family:
    """The calls that differ only in their extents and numbers."""

    seen: list[Extents] = field(default_factory=list)
    exact: dict[Extents, None] = field(default_factory=dict)
    """The extents of the arrays for which a graph without size variables was kept."""
    general: tuple[Pattern, Trace, Skeleton] | None = None
    """The latest trace with size variables."""
    kernels: int = 0
    misses: float = 0
    """How many traces with size variables in a row each needed a new kernel."""


class Variants:
    """The graphs of one function."""

    def __init__(self, varies_sizes: bool) -> None:
        self._varies_sizes = varies_sizes
        self._families: dict[Hashable, _Family] = {}
        self._skeletons: dict[Hashable, list[tuple[Variant, tuple[str, ...]]]] = {}
        self._outlines: dict[Hashable, list[Extents]] = {}

    def find(
        self,
        exact: Trace,
        kinds: Sequence[Kind],
        retrace: Callable[[Sequence[Kind]], Trace] | None,
        is_tuned: Callable[[], bool],
    ) -> tuple[Variant, list[int | float]]:
        """Return the variant for ``exact``, and the numbers that it takes after that trace's inputs.

        ``kinds`` describes the leaves and the captured arrays, and ``retrace`` traces for others. It is
        ``None`` if the function must not run again.
        """
        key, places, extents = family_and_extents(kinds)
        family = remember(self._families, key, self._families.get(key) or _Family(), _MOST_FAMILIES)
        family.seen = [*(each for each in family.seen if each != extents), extents][-_MOST_SEEN:]
        shapes = tuple(
            extent for place, extent in zip(places, extents, strict=True) if place.axis is not None
        )
        skeleton = Skeleton(exact.graph) if shapes in family.exact else None
        is_new = skeleton is None or skeleton.key not in self._skeletons
        may_vary = is_new and self._varies_sizes and family.misses < _MOST_MISSES
        may_vary = may_vary and not (family.kernels and is_tuned())
        found = None
        if may_vary and retrace and len(family.seen) > 1:
            found = self._generalised(family, exact, kinds, places, retrace)
        if found is None:
            remember(family.exact, shapes, None, _MOST_SEEN)
            found = exact.graph, skeleton or Skeleton(exact.graph), {}
        if may_vary and found[1].key not in self._skeletons:
            found = self._by_outline(*found, varies_inputs=retrace is None)
        return self._variant(family, *found)

    def _by_outline(
        self, graph: Graph, skeleton: Skeleton, sizes: dict[Var, int], varies_inputs: bool
    ) -> _Candidate:
        """Once a few graphs have differed only in their integers, make sizes of those."""
        outline = Outline(graph, skeleton, varies_inputs)
        seen = [each for each in self._outlines.get(outline.key, ()) if each != outline.values]
        seen = remember(self._outlines, outline.key, [*seen, outline.values][-_MOST_SEEN:], _MOST_SKELETONS)
        if len(seen) <= _FEW:
            return graph, skeleton, sizes
        graph, sizes = outline.generalised(seen, sizes)
        return graph, Skeleton(graph), sizes

    def _generalised(
        self,
        family: _Family,
        exact: Trace,
        kinds: Sequence[Kind],
        places: Sequence[Place],
        retrace: Callable[[Sequence[Kind]], Trace],
    ) -> _Candidate | None:
        """Use a trace with size variables, if with this call's sizes put in it is ``exact``."""
        from tedsl.driver.equivalence import specialises_to

        extents = family.seen[-1]
        if family.general:
            pattern, general, skeleton = family.general
            sizes = values_for(pattern, extents)
            if sizes is not None and specialises_to(general, sizes, exact):
                return general.graph, skeleton, sizes
        # An integer argument is most often a mere number. Only if kernels pile up is it tried as a size.
        has_integers = any(place.axis is None for place in places)
        for with_integers in (True, False) if has_integers and family.kernels >= _FEW else (False,):
            pattern = extent_pattern(places, family.seen, with_integers)
            if sizes := values_for(pattern, extents):
                # Whatever goes wrong here, the trace with true numbers stands.
                with contextlib.suppress(Exception):
                    with _examples(sizes):
                        general = retrace(with_pattern(kinds, places, pattern))
                    if specialises_to(general, sizes, exact):
                        family.general = pattern, general, Skeleton(general.graph)
                        return general.graph, family.general[2], sizes
        return None

    def _variant(
        self, family: _Family, graph: Graph, skeleton: Skeleton, sizes: dict[Var, int]
    ) -> tuple[Variant, list[int | float]]:
        entries = remember(
            self._skeletons, skeleton.key, self._skeletons.get(skeleton.key, []), _MOST_SKELETONS
        )
        volume = math.prod(sizes.values())
        integers = [sizes[each] for each in graph.inputs if isinstance(each, Var) and each.role is Role.SIZE]
        for variant, _ in entries:
            if values_for(variant.numbers, skeleton.numbers) is not None and _suits(variant, volume):
                family.misses = 0 if sizes else family.misses
                break
        else:
            pattern = narrowest([*(numbers for _, numbers in entries), skeleton.numbers], scalar)
            scalars = dict.fromkeys(each for each in pattern if isinstance(each, Var))
            if scalars or sizes:
                graph = skeleton.with_scalars(pattern, sizes)
            variant = Variant(graph._replace(inputs=(*graph.inputs, *scalars)), pattern)
            variant.family = family if sizes else None
            entries[:] = [*entries, (variant, skeleton.numbers)][-_MOST_SEEN:]
            family.kernels += 1
            family.misses += bool(sizes)
        numbers = values_for(variant.numbers, skeleton.numbers) or {}
        return variant, [*integers, *map(float.fromhex, numbers.values())]


def _suits(variant: Variant, volume: int) -> bool:
    """Whether sizes with this product are near enough to those for which the variant was scheduled."""
    hinted = math.prod(each.hint or 1 for each in variant.graph.sizes)
    return hinted / _FARTHEST_FROM_HINTS <= volume <= hinted * _FARTHEST_FROM_HINTS


@contextlib.contextmanager
def _examples(sizes: dict[Var, int]) -> Iterator[None]:
    try:
        for variable, value in sizes.items():
            vars(variable)["example"] = value
        yield
    finally:
        for variable in sizes:
            vars(variable).pop("example", None)
