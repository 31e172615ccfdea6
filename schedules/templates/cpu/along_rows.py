"""The inner loops of a group whose vectors run along each row."""

from __future__ import annotations

from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import Axis, Has
from tedsl.schedules.templates.costs import estimate
from tedsl.schedules.templates.cpu.machine import fitted
from tedsl.schedules.templates.cpu.plan import Plan, heaviest
from tedsl.schedules.templates.cpu.storage import can_lodge
from tedsl.schedules.templates.flow import Node
from tedsl.schedules.templates.loops import order_first
from tedsl.target import LINE_BYTES


def vectorize_along_rows(plan: Plan) -> None:
    """Give the members of each sweep one vector loop, and fetch the next row during the longest."""
    sweeps = plan.sweeps()
    for number, sweep in enumerate(sweeps):
        registers = plan.pick(f"registers{number}", (1, 2, 4), plan.registers(sweep))
        position = _contiguous_position(plan, sweep[-1])
        lanes = fitted(plan.native * registers, estimate(plan.group.inner(sweep[-1])[position].extent))
        outer, lane = [_vector_loops(plan, node, position, lanes) for node in sweep][-1]
        leader = plan.stages[sweep[-1]]
        leader.vectorize(lane)
        for node in reversed(sweep[:-1]):
            plan.stages[node].compute_with(leader, lane)
        if sweep is heaviest(sweeps) and (large := plan.large_inputs()) and plan.flag("prefetch", True):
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


def _vector_loops(plan: Plan, node: Node, position: int, lanes: int) -> tuple[Axis, Axis]:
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


def _lodger(plan: Plan, node: Node) -> Node | None:
    """Return a row that can wait in ``node``'s memory, which is then fetched during the row's arithmetic."""
    internal = [each for each in node.reads if each in plan.group.rows and each not in plan.exposed]
    fitting = [each for each in internal if can_lodge(each, node, plan.request)]
    return max(fitting, key=lambda each: each.cost, default=None)
