"""The inner loops of a group whose vectors run along each row."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import Axis, Has
from tedsl.schedules.fusion.costs import estimate
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.stage import Place
from tedsl.schedules.templates.cpu.machine import fitted
from tedsl.schedules.templates.cpu.plan import Plan, heaviest
from tedsl.schedules.templates.cpu.storage import can_lodge
from tedsl.schedules.templates.loops import order_first
from tedsl.target import LINE_BYTES

_PIECE = 2**14
"""Elements of a row that one task takes, when the threads share it."""


def vectorize_along_rows(plan: Plan, inside: Place) -> None:
    """Give the members of each sweep one vector loop, and fetch the next row during the longest.

    ``inside`` is the loop over the rows.
    """
    sweeps, most = plan.sweeps(), max(plan.most_streamed_lanes() // plan.native, 1)
    for number, sweep in enumerate(sweeps):
        registers = plan.pick(f"registers{number}", (1, 2, 4), min(plan.registers(sweep), most))
        position = _contiguous_position(plan, sweep[-1])
        lanes = fitted(plan.native * registers, estimate(plan.group.inner(sweep[-1])[position].extent))
        loops = [_vector_loops(plan, node, position, lanes) for node in sweep]
        if plan.in_turn:
            loops = [_in_pieces(plan, *each, lanes, inside) for each in zip(sweep, loops, strict=True)]
        *pieces, outer, lane = loops[-1]
        leader = plan.stages[sweep[-1]]
        leader.vectorize(lane)
        for piece in pieces:
            leader.parallel(piece)
        for node in reversed(sweep[:-1]):
            plan.stages[node].compute_with(leader, lane)
        large = plan.large_inputs() if sweep is heaviest(sweeps) and not plan.in_turn else []
        if large and plan.flag("prefetch", True):
            for source in large:
                # The next row lies one row's length further on.
                leader.prefetch(source.stage.output(), outer, outer.extent)
    for node in plan.exposed:
        if not plan.streams(node) and (lodger := _lodger(plan, node)) and plan.flag("store_in_output", True):
            lodger.stage.store_in(node.stage.output())


def _contiguous_position(plan: Plan, node: Node) -> int:
    """Return which inner axis runs along memory in most of the member's accesses."""
    inner = plan.group.inner(node)
    last = [access.indices[-1] for access in plan.accesses(node) if access.indices]
    direct = [index.free for index in last if not index.has & Has.READ]
    return max(range(len(inner)), key=lambda k: (sum(inner[k] in free for free in direct), k))


def _vector_loops(plan: Plan, node: Node, position: int, lanes: int) -> tuple[Axis, ...]:
    stage, inner = plan.stages[node], plan.group.inner(node)
    axis = inner.pop(position)
    if node not in plan.exposed:
        # Axes of one iteration go last, so that the members of a sweep begin with the same loops.
        order_first(stage, (*plan.group.rows[node], *inner, axis))
        return stage.split(axis, lanes)
    if inner:
        stage.reorder(*inner, axis)
    if plan.streams(node) and axis is node.spatial[-1]:
        axis = stage.align(axis, min(lanes, LINE_BYTES // byte_size(stage.output().dtype)))
    return stage.split(axis, lanes)


def _in_pieces(plan: Plan, node: Node, loops: Sequence[Axis], lanes: int, inside: Place) -> tuple[Axis, ...]:
    """Cut a sweep into pieces for the threads. A reduction keeps one partial result a piece."""
    stage, (outer, lane) = plan.stages[node], loops
    piece, outer = stage.split(outer, _PIECE // lanes)
    if node.reduced:
        partial = plan.schedule.rfactor(stage.output(), piece, -1)
        stage = plan.stages[node] = plan.schedule[partial[0] if isinstance(partial, tuple) else partial]
        stage.compute_at(*inside)
        piece = stage.op.axis[-1]
        order_first(stage, (*(stage.op.axis[k] for k in _row_positions(plan, node)), piece, outer, lane))
    return piece, outer, lane


def _row_positions(plan: Plan, node: Node) -> list[int]:
    places = {axis: position for position, axis in enumerate(node.spatial)}
    return [places[axis] for axis in plan.group.rows[node]]


def _lodger(plan: Plan, node: Node) -> Node | None:
    """Return a row that can wait in ``node``'s memory, which is then fetched during the row's arithmetic."""
    internal = [each for each in node.reads if each in plan.group.rows and each not in plan.exposed]
    fitting = [each for each in internal if can_lodge(each, node, plan.request)]
    return max(fitting, key=lambda each: each.cost, default=None)
