"""Decide which extents and numbers have varied enough to become variables."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tedsl.driver.calls import Array, Constant, Integer, Kind
from tedsl.ir.expr import Var
from tedsl.lang.declare import size_var

Extents = tuple[int, ...]
Pattern = tuple[Any, ...]
"""What a kernel accepts: in each place, one value or a variable."""
_NEAR = 4
_MOST_DISTANT_VALUES = 6


class Place(NamedTuple):
    """Where an extent stands: on an axis of a leaf, or, with ``None``, as an integer argument."""

    leaf: int
    axis: int | None


def family_and_extents(kinds: Sequence[Kind]) -> tuple[Hashable, list[Place], Extents]:
    """Split what describes the leaves of a call into the extents that may vary, and the rest."""
    family: list[Any] = []
    found: dict[Place, int] = {}
    for leaf, kind in enumerate(kinds):
        # An extent of 1 broadcasts and can be squeezed, and one of 0 has no maximum; a variable would
        # give a different program.
        if isinstance(kind, Array):
            found |= {Place(leaf, axis): extent for axis, extent in enumerate(kind.shape) if extent > 1}
            family.append(kind._replace(shape=tuple(min(extent, 2) for extent in kind.shape)))
        elif isinstance(kind, Constant) and kind.key[0] is int and 1 < kind.key[1] < 2**62:
            found[Place(leaf, None)] = kind.key[1]
            family.append(int)
        else:
            family.append(kind if isinstance(kind, Constant) and kind.key[0] in (str, bool) else type(kind))
    return tuple(family), list(found), tuple(found.values())


def values_for(pattern: Pattern, given: Sequence[Any]) -> dict[Var, Any] | None:
    """Return the values with which ``pattern`` is ``given``, if there are any."""
    values: dict[Var, Any] = {}
    for wanted, value in zip(pattern, given, strict=True):
        if value != (values.setdefault(wanted, value) if isinstance(wanted, Var) else wanted):
            return None
    return values


def narrowest(seen: Sequence[Sequence[Any]], variable: Callable[[int], Var]) -> Pattern:
    """Return the narrowest pattern for all of ``seen``: values that change together share a variable."""
    variables: dict[tuple[Any, ...], Var] = {}
    histories = list(zip(*seen, strict=True))
    for history in histories:
        if len(set(history)) > 1 and history not in variables:
            variables[history] = variable(len(variables))
    return tuple(variables.get(history, history[0]) for history in histories)


def extent_pattern(places: Sequence[Place], seen: Sequence[Extents], with_integers: bool) -> Pattern:
    """Return a pattern for the last of ``seen``, and those like it.

    A leading extent varies once it has changed. Another is often a number of classes or features, whose
    value a schedule gains from, so it varies only once it has had several values close together.
    """
    current, histories = seen[-1], list(zip(*seen, strict=True))
    varying = set()
    for place, history in zip(places, histories, strict=True):
        near = {each for each in history if history[-1] / _NEAR <= each <= history[-1] * _NEAR}
        if place.axis == 0 or len(near) > 2 or len(set(history)) > _MOST_DISTANT_VALUES:
            varying.add(history)
    integers = {k for k, place in enumerate(places) if place.axis is None}
    fixed = [k for k, history in enumerate(histories) if history not in varying and k not in integers]
    alike = [
        [current[k] if k in integers and not with_integers else extent for k, extent in enumerate(extents)]
        for extents in seen
        if all(extents[k] == current[k] for k in fixed)
    ]
    return narrowest(alike, lambda number: size_var(f"size{number or ''}"))


def with_pattern(kinds: Sequence[Kind], places: Sequence[Place], pattern: Pattern) -> list[Kind]:
    result = list(kinds)
    for (leaf, axis), extent in zip(places, pattern, strict=True):
        kind = result[leaf]
        if isinstance(kind, Array) and axis is not None:
            result[leaf] = kind._replace(shape=(*kind.shape[:axis], extent, *kind.shape[axis + 1 :]))
        elif isinstance(extent, Var):
            result[leaf] = Integer(extent)
    return result
