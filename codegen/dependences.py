"""What must run before what, and the proof that stages which share loops keep to it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tedsl.codegen.bounds import facts_of_reads, iteration_of
from tedsl.codegen.placement import Conflict, Loop, Nest, common_depth
from tedsl.errors import ScheduleError
from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import Axis, Expr, Has, Read
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Buffer
from tedsl.ir.walk import substitute, substitute_all
from tedsl.lang.tensor import ComputeOp, ScanOp, ScatterOp, Tensor
from tedsl.schedules.relations import Align, Fuse, Split, counterparts, descendants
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
        if not _order_overwrite(writer, donor, before):
            raise overwrite_error(output, donor)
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
    if _scheduled_alike(reader, read, writer, len(shared)) or _is_current(reader, read, writer, len(shared)):
        return True
    written = iteration_of(writer, substitute_all(read.indices, reader.point))
    return all(
        loop in written
        and not written[loop].has & (Has.READ | Has.CHECKED)
        and any(
            known.proves(simplify(written[loop] == loop.variable, known))
            for known in facts_of_reads(reader, writer)
        )
        for loop in shared
    )


def _scheduled_alike(reader: Nest, read: Read, writer: Nest, count: int) -> bool:
    """Whether the two made the writer's first ``count`` loops from equal axes, by the same steps."""
    equal = {
        axis: index
        for axis, index in zip(writer.stage.op.axis, read.indices, strict=True)
        if isinstance(index, Axis)
        and reader.starts[index] is writer.starts[axis]
        and reader.extents[index] is writer.extents[axis]
    }
    paired = counterparts(writer.stage._relations, reader.stage._relations, equal)
    loops: dict[Expr | None, Loop] = dict(zip(reader.stage._leaves, reader.loops, strict=True))
    own = zip(writer.stage._leaves[:count], writer.loops, strict=False)
    return all(loops.get(paired.get(leaf)) is loop for leaf, loop in own)


def _is_current(reader: Nest, read: Read, writer: Nest, count: int) -> bool:
    """Whether the read names, term for term, the row that the writer's first ``count`` loops stand at.

    Unless an inner loop is split again, the loops reach each row once, so that iteration writes it.
    """
    stage, shared = writer.stage, {loop.variable for loop in writer.loops[:count]}
    rows = {
        axis: index
        for axis, index in zip(stage.op.axis, read.indices, strict=True)
        if shared & writer.point[axis].free
    }
    derived = descendants(stage._relations, rows)
    cuts = [each for each in stage._relations if not isinstance(each, Fuse) and each.parent in derived]
    inner = descendants(stage._relations, (each.inner for each in cuts if isinstance(each, Split)))
    leading = [leaf in derived for leaf in stage._leaves] == [k < count for k in range(len(stage._leaves))]
    if not leading or any(each.parent in inner for each in cuts):
        return False
    facts = reader.facts
    return not any(isinstance(each, Align) for each in cuts) and all(
        simplify(substitute(index, reader.point), facts) is simplify(writer.point[axis], facts)
        for axis, index in rows.items()
    )


def _order_overwrite(writer: Nest, old: Tensor, before: Predecessors) -> bool:
    """Put every reader of ``old`` before the stage that writes over it, and say if that is enough."""
    op = writer.stage.op
    uses = [(reader, read) for reader in before for read in reader.reads if read.tensor is old]
    if not isinstance(op, ComputeOp) or op.reduction is not None or writer.outer:
        return False
    if not all(_same_iteration(reader, read, writer) for reader, read in uses):
        return False
    before[writer] = before[writer] | {reader: None for reader, _ in uses if reader is not writer}
    return True


def lodge(
    nests: Mapping[Stage, Nest],
    arguments: Sequence[tuple[Tensor, Buffer]],
    outputs: Collection[Buffer],
    before: Predecessors,
) -> tuple[list[tuple[Tensor, Buffer]], Predecessors]:
    """Return the tensors that can live where ``store_in`` asked, and the order that this needs."""
    stricter, lodgers = dict(before), []
    listed = {tensor for tensor, _ in arguments}
    vacant = {
        tensor: buffer for tensor, buffer in arguments if buffer in outputs and buffer.dtype not in HALVES
    }
    for stage, nest in nests.items():
        host, tensor = stage._lodging, stage.output()
        plain = isinstance(stage.op, ComputeOp) and stage.op.reduction is None and not stage._scan
        if host in vacant and plain and tensor not in listed and nest.scope == "global":
            writer = nests[stage._schedule[host]]
            if _same_iteration(nest, Read(host, stage.op.axis), writer) and _order_overwrite(
                writer, tensor, stricter
            ):
                stricter[writer] = stricter[writer] | {nest: None}
                lodgers.append((tensor, vacant.pop(host)))
    return lodgers, stricter


def overwrite_error(output: Tensor, donor: Tensor) -> ScheduleError:
    return ScheduleError(
        f"{output.name!r} cannot be written over {donor.name!r}, which this schedule still needs then"
    )
