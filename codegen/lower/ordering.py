"""Sort the stages within one loop so that every dependence holds, or say what forbids that."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from tedsl.codegen.lower.dependences import Predecessors, overwrite_error
from tedsl.codegen.lower.placement import Conflict, Loop, Nest

Unit = tuple[Loop | Nest, list[Nest]]
"""A loop with the stages in it, or a stage that has no further loop, alone."""


def ordered_units(members: Sequence[Nest], depth: int, before: Predecessors) -> list[Unit]:
    """Group ``members`` by their loop at ``depth``, and sort the groups.

    If they have no order, raise ``Conflict`` when a placement is to blame, and ``ScheduleError`` when
    only writing over a tensor is.
    """
    groups: dict[Loop | Nest, list[Nest]] = {}
    for nest in members:
        groups.setdefault(nest.path[depth] if len(nest.path) > depth else nest, []).append(nest)
    units = list(groups.items())
    if len(units) == 1:
        return units
    order, cycle = _sort(units, before)
    if cycle:
        raise _blame(units, cycle, before)
    return order


def _sort(units: Sequence[Unit], before: Predecessors) -> tuple[list[Unit], list[Unit]]:
    """Return the units that have an order and, of the others, a cycle in which each waits for the next."""
    number = {nest: position for position, (_, unit) in enumerate(units) for nest in unit}
    waiting = [
        {number[other] for nest in unit for other in before[nest] if other in number} - {position}
        for position, (_, unit) in enumerate(units)
    ]
    followers: list[list[int]] = [[] for _ in units]
    for position, earlier in enumerate(waiting):
        for other in earlier:
            followers[other].append(position)
    ready = [position for position, earlier in enumerate(waiting) if not earlier]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for position in followers[order[-1]]:
            waiting[position].remove(order[-1])
            if not waiting[position]:
                heapq.heappush(ready, position)
    return [units[position] for position in order], [units[position] for position in _cycle(waiting)]


def _cycle(waiting: Sequence[set[int]]) -> list[int]:
    """Whatever still waits, waits for another that does, so following them leads round in a circle."""
    visited: dict[int, int] = {}
    position = next((position for position, earlier in enumerate(waiting) if earlier), None)
    if position is None:
        return []
    while position not in visited:
        visited[position] = len(visited)
        position = min(waiting[position])
    return list(visited)[visited[position] :]


def _blame(units: Sequence[Unit], cycle: Sequence[Unit], before: Predecessors) -> Exception:
    values_only: Predecessors = {
        nest: {other: None for other, overwrite in before[nest].items() if overwrite is None}
        for _, unit in units
        for nest in unit
    }
    if placed := _sort(units, values_only)[1]:
        # The graph has no cycle, so stages that it keeps apart must share a loop.
        stage, leader = next(
            (nest.stage, place.stage)
            for _, unit in placed
            for nest in unit
            if (place := nest.stage._with) and nest.loops[0].origin.stage != nest.stage._number
        )
        return Conflict(stage, f"a stage outside the loops of {leader.name!r} must run between the two")
    overwrites = (
        before[nest].get(other)
        for (_, unit), (_, awaited) in zip(cycle, (*cycle[1:], cycle[0]), strict=True)
        for nest in unit
        for other in awaited
    )
    return overwrite_error(*next(filter(None, overwrites)))
