"""What must run before what, and the proof that stages which share loops keep to it."""

from __future__ import annotations

from collections.abc import Mapping

from tedsl.codegen.bounds import facts_of_reads, iteration_of
from tedsl.codegen.placement import Conflict, Nest, common_depth
from tedsl.errors import ScheduleError
from tedsl.ir.expr import Has, Read
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import substitute_all
from tedsl.lang.tensor import ComputeOp, ScanOp, ScatterOp, Tensor
from tedsl.schedules.stage import Stage

Predecessors = dict[Nest, dict[Nest, None]]


def find_predecessors(nests: Mapping[Stage, Nest], overwrites: Mapping[Tensor, Tensor]) -> Predecessors:
    """Return, for each nest, those that must come first in every loop that holds both."""
    before: Predecessors = {nest: {} for nest in nests.values()}
    for stage, nest in nests.items():
        stages = stage._schedule._stages
        for read in nest.reads:
            if producer := nests.get(stages[read.tensor.op]):
                before[nest][producer] = None
                if not _same_iteration(nest, read, producer):
                    reason = f"{stage.name!r} reads {read} before the shared loops have finished it"
                    raise Conflict(_follower(nest, producer), reason)
        op = stage.op
        for start in op.init if isinstance(op, ScanOp) else (op.base,) if isinstance(op, ScatterOp) else ():
            producer = nests[stages[start.op]]
            before[nest][producer] = None
            if producer.outer or common_depth(nest, producer):
                raise Conflict(
                    _follower(producer, nest),
                    f"{producer.stage.name!r} must be complete before {stage.name!r}",
                )
    for output, donor in overwrites.items():
        writer = next(nest for stage, nest in nests.items() if stage.origin_op is output.op)
        _order_overwrite(writer, donor, before)
    return before


def _follower(a: Nest, b: Nest) -> Stage:
    """Pick the stage to move out of loops that two nests should not share."""
    return a.stage if a.stage._with or not (b.stage._with or b.stage._at) else b.stage


def _same_iteration(reader: Nest, read: Read, writer: Nest) -> bool:
    """Whether the element that is read is written in the same iteration of the loops that both share."""
    shared = writer.path[len(writer.outer) : common_depth(reader, writer)]
    if not shared:
        return True
    private = {loop.variable for loop in writer.loops[len(shared) :]}
    if not isinstance(writer.stage.op, ComputeOp) or not private.isdisjoint(writer.shift.free):
        return False
    facts = facts_of_reads(reader)
    written = iteration_of(writer, substitute_all(read.indices, reader.point))
    return all(
        loop in written
        and not written[loop].has & (Has.READ | Has.CHECKED)
        and facts.proves(simplify(written[loop] == loop.variable, facts))
        for loop in shared
    )


def _order_overwrite(writer: Nest, donor: Tensor, before: Predecessors) -> None:
    """Make every reader of ``donor`` go before the stage that writes over it."""
    op = writer.stage.op
    safe = isinstance(op, ComputeOp) and op.reduction is None and not writer.outer
    for reader in before:
        for read in reader.reads:
            if read.tensor is donor:
                safe = safe and _same_iteration(reader, read, writer)
                before[writer] |= {} if reader is writer else {reader: None}
    if not safe:
        raise overwrite_error(writer.stage.output(), donor)


def overwrite_error(output: Tensor, donor: Tensor) -> ScheduleError:
    return ScheduleError(
        f"{output.name!r} cannot be written over {donor.name!r}, which this schedule still needs at that point"
    )
