"""Sort the stages within each loop so that every dependence holds, or say what forbids that."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.codegen.lower.dependences import Predecessors, overwrite_error
from tedsl.codegen.lower.placement import Conflict, Loop, Nest, Nests


class Unit(NamedTuple):
    """A loop with the stages in it, or a stage that has no further loop, alone."""

    key: Loop | Nest
    members: tuple[Nest, ...]
    body: tuple[Unit, ...] = ()
    """What runs in the loop, in order."""


class _Cycle(NamedTuple):
    """Among ``units``, each of ``waiting`` waits for the next."""

    units: Sequence[Unit]
    waiting: Sequence[Unit]


def order_stages(nests: Nests, before: Predecessors) -> tuple[Unit, ...]:
    """Return the loops of the program as a tree, in the order in which they run.

    If there is none, raise ``Conflict`` when a placement is to blame, and ``ScheduleError`` when only
    writing over a donated tensor is.
    """
    found = _ordered(list(nests.values()), 0, before)
    if isinstance(found, _Cycle):
        raise _blame(found, nests, before)
    return tuple(found)


def try_order(nests: Nests, before: Predecessors) -> tuple[Unit, ...] | None:
    found = _ordered(list(nests.values()), 0, before)
    return None if isinstance(found, _Cycle) else tuple(found)


def _ordered(members: Sequence[Nest], depth: int, before: Predecessors) -> list[Unit] | _Cycle:
    groups: dict[Loop | Nest, list[Nest]] = {}
    for nest in members:
        groups.setdefault(nest.path[depth] if len(nest.path) > depth else nest, []).append(nest)
    units = [Unit(key, tuple(group)) for key, group in groups.items()]
    order, cycle = _sort(units, before) if len(units) > 1 else (units, [])
    if cycle:
        return _Cycle(units, cycle)
    for position, unit in enumerate(order):
        if isinstance(unit.key, Loop):
            body = _ordered(unit.members, depth + 1, before)
            if isinstance(body, _Cycle):
                return body
            order[position] = unit._replace(body=tuple(body))
    return order


def _sort(units: Sequence[Unit], before: Predecessors) -> tuple[list[Unit], list[Unit]]:
    """Return the units that have an order and, of the others, a cycle in which each waits for the next."""
    number = {nest: position for position, unit in enumerate(units) for nest in unit.members}
    waiting = [
        {number[other] for nest in unit.members for other in before[nest] if other in number} - {position}
        for position, unit in enumerate(units)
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


def _blame(cycle: _Cycle, nests: Nests, before: Predecessors) -> Exception:
    """A placement is to blame if the units would have no order even with nothing donated."""
    values_only: Predecessors = {
        nest: {other: None for other, overwrite in before[nest].items() if overwrite is None}
        for unit in cycle.units
        for nest in unit.members
    }
    if placed := _sort(cycle.units, values_only)[1]:
        # The graph has no cycle, so stages that it keeps apart must share a loop.
        stage, leader = next(
            (nest.stage, nests[place.host].stage)
            for unit in placed
            for nest in unit.members
            if (place := nest.stage.placement) and place.shares_loops
        )
        return Conflict(stage, f"a stage outside the loops of {leader.name!r} must run between the two")
    overwrites = (
        before[nest].get(other)
        for unit, awaited in zip(cycle.waiting, (*cycle.waiting[1:], cycle.waiting[0]), strict=True)
        for nest in unit.members
        for other in awaited.members
    )
    return overwrite_error(*next(filter(None, overwrites)))
