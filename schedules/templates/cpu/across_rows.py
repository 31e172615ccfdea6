"""The inner loops of a group that has one row a lane: short rows, or rows that lie across memory."""

from __future__ import annotations

from tedsl.ir.expr import Axis, Const, Read
from tedsl.schedules.fusion.costs import is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.stage import Place
from tedsl.schedules.templates.cpu.plan import SHORT_ROW, Plan, heaviest
from tedsl.schedules.templates.loops import order_first

_MOST_MERGED = 512
"""Elements that one set of shuffles may turn. LLVM takes seconds over twice as many."""
_BYTES_COPIED = 8
"""For each element of a row: its copy, and about as much for what is computed from it."""


def schedule_across_rows(plan: Plan, lanes: int, inside: Place) -> None:
    """Share the loops of each sweep. ``inside`` is the loop over the lanes."""
    group, sweeps = plan.group, plan.sweeps()
    for sweep in sweeps:
        last, leader = sweep[-1], plan.stages[sweep[-1]]
        inner = group.inner(last)
        for node in sweep if len(sweep) > 1 else ():
            order_first(node.stage, (*group.rows[node], *group.inner(node)))
        for node in reversed(sweep[:-1]):
            node.stage.compute_with(leader, inner[-1])
        short = (
            len(inner) == 1 and is_constant(inner) and volume(inner) <= min(SHORT_ROW, _MOST_MERGED // lanes)
        )
        if short and last in plan.exposed and not last.reduced and inner[0] is last.spatial[-1]:
            # The back end then merges the columns into whole vectors.
            leader.unroll(inner[0])
        if sweep is heaviest(sweeps) and lies_across_memory(plan) and (large := plan.large_inputs()):
            vectors = plan.pick("prefetch", (0, 1, 2, 4, 8), 2)
            for source in large if vectors else ():
                leader.prefetch(source.stage.output(), inner[-1], vectors * lanes, along=-1)
    _copy_rows(plan, [node for sweep in sweeps for node in sweep], lanes, inside)


def lies_across_memory(plan: Plan) -> bool:
    """Whether neighbouring rows, and not a row's elements, are neighbours in memory."""
    rows = plan.group.rows[plan.group.anchor]
    reads = (read for read in plan.group.anchor.all_reads() if len(read.indices) > len(rows))
    return any(rows[-1] in read.indices[-1].free for read in reads)


def _copy_rows(plan: Plan, wide: list[Node], lanes: int, inside: Place) -> None:
    """Gather the rows that several sweeps read into vectors of their own, once."""
    group = plan.group

    def spans_row(node: Node, read: Read) -> bool:
        plain = all(isinstance(index, Axis | Const) for index in read.indices)
        return plain and read.free >= {*group.rows[node], *group.inner(node)}

    if volume(group.inner(group.anchor)) * lanes * _BYTES_COPIED > plan.request.target.l2_bytes:
        return
    outside = (reads for node in wide for source, reads in node.reads.items() if source not in group.rows)
    for tensor in {read.tensor: None for reads in outside for read in reads}:
        users = [
            node
            for node in wide
            if any(read.tensor is tensor and spans_row(node, read) for read in node.all_reads())
        ]
        if len(users) > 1 and plan.flag("copy_rows", True):
            readers = [plan.stages[node] for node in users]
            plan.schedule[plan.schedule.cache_read(tensor, "local", readers)].compute_at(*inside)
