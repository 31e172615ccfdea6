"""Footprints: the part of a tensor that some reads touch while some loops run."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir.expr import ONE, ZERO, Axis, Binary, Expr, Has, Var
from tedsl.ir.facts import Facts
from tedsl.ir.interval import Interval, constant_upper_bound, interval, union
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order, substitute


class Region(NamedTuple):
    start: Expr
    extent: Expr


class Reach(NamedTuple):
    """Where a reader's axes go, as ``point``, while the variables in ``running`` do."""

    point: dict[Axis, Expr]
    running: list[Var]
    facts: Facts
    guards: Collection[Expr]

    def covers(self, index: Expr) -> Interval | None:
        facts = self.facts
        if index.has & Has.CHECKED:
            # Where the reader runs at all, the check may be sure to pass.
            facts = facts.assuming(
                fold.conjunction(g for g in self.guards if g.free.isdisjoint(self.running))
            )
        return interval(simplify(substitute(index, self.point), self.facts), self.running, facts)

    def covers_flat(self, indices: Sequence[Expr], extents: Sequence[Expr]) -> Interval | None:
        """Bound the position among some consecutive axes. Nothing is read if one of them is empty."""
        facts = self.facts.assuming(fold.conjunction(extent > 0 for extent in extents))
        return self._replace(facts=facts).covers(flattened(indices, extents))

    def wraps(self, index: Expr) -> bool:
        """Whether ``index`` is a remainder that changes as the variables run."""
        moved = simplify(substitute(index, self.point), self.facts)
        nodes = post_order((moved,), lambda node: not node.free.isdisjoint(self.running))
        return any(isinstance(node, Binary) and node.operator == "%" for node in nodes)


def enclosing_region(
    parts: Iterable[Interval | None], whole: Expr | None, outer: Sequence[Var], facts: Facts
) -> Region | None:
    """Return a region that holds all ``parts``, and has one extent for all values of ``outer``.

    None means all of the axis: a part is unknown, or the region would be no shorter than ``whole``.
    """
    given = list(parts)
    known = [each for each in given if each is not None]
    if len(known) < len(given):
        return None
    covered = functools.reduce(lambda a, b: union(a, b, facts), known)
    start = simplify(covered.first, facts)
    length = simplify(covered.last - covered.first + 1, facts)
    if length.has & Has.AXIS:
        bound = constant_upper_bound(length, facts)
        if bound is not None:
            length = fold.index(bound)
        elif widest := interval(length, outer, facts):
            length = widest.last
        else:
            return None
    length = simplify(fold.maximum(length, 0))
    # A single step stays one even when it is all there is: a scan must not run ahead.
    if whole is not None and (length is not ONE or start is ZERO) and Facts().proves(length >= whole):
        return None
    return Region(start, length)


def flattened(indices: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """Return the position of an element among those of some consecutive axes, in C order."""
    total: Expr = ZERO
    for index, extent in zip(indices, extents, strict=True):
        total = total * extent + index
    return total


def unflattened(position: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The inverse of ``flattened``. The first index does not wrap, so a position past the end stays so."""
    quotients = [position // fold.product(extents[k + 1 :]) for k in range(len(extents))]
    return [each % extents[k] if k else each for k, each in enumerate(quotients)]
