"""What must run before what, and whether stages which share loops keep to it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tedsl.codegen.lower.placement import Conflict, Nest, Nests, common_depth
from tedsl.errors import ScheduleError
from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import Read
from tedsl.ir.stmt import Buffer, LoopKind
from tedsl.lang.steps import first_values
from tedsl.lang.tensor import ComputeOp, ExternOp, Tensor
from tedsl.schedules.frozen import FrozenStage
from tedsl.schedules.iterations import reads_own_iteration

Overwrite = tuple[Tensor, Tensor]
"""An output, and the tensor whose memory it takes."""
Predecessors = dict[Nest, dict[Nest, Overwrite | None]]
"""Each predecessor has the overwrite that makes it one, or None if its values are needed."""


def find_predecessors(nests: Nests, overwrites: Mapping[Tensor, Tensor]) -> Predecessors:
    """Return, for each nest, those that must come first in every loop that holds both."""
    before: Predecessors = {nest: {} for nest in nests.values()}
    for nest in nests.values():
        stage = nest.stage
        for read in nest.reads:
            if producer := nests.get(read.tensor.op):
                before[nest][producer] = None
                if not _same_iteration(nest, read, producer):
                    reason = f"{stage.name!r} reads {read} before the shared loops have finished it"
                    raise Conflict(_follower(nest, producer), reason)
        for operand in _whole_operands(nest):
            before[nest] |= {nests[operand.op]: None} if operand.op in nests else {}
        for start in first_values(stage.op):
            producer = nests[start.op]
            before[nest][producer] = None
            if not len(producer.outer) == len(nest.outer) == common_depth(nest, producer):
                raise Conflict(
                    _follower(producer, nest),
                    f"{producer.stage.name!r} must be complete before {stage.name!r}",
                )
    for output, donor in overwrites.items():
        writer = nests[output.op]
        if not _order_overwrite(writer, output, donor, before):
            raise overwrite_error(output, donor)
    return before


def _whole_operands(nest: Nest) -> Sequence[Tensor]:
    return nest.stage.op.operands if isinstance(nest.stage.op, ExternOp) else ()


def _follower(a: Nest, b: Nest) -> FrozenStage:
    """Pick the stage to move out of loops that two nests should not share."""
    follows = a.stage.placement is not None and a.stage.placement.shares_loops
    return a.stage if follows or not b.stage.placement else b.stage


def _same_iteration(reader: Nest, read: Read, writer: Nest) -> bool:
    """Whether the element that is read is written in the same iteration of the loops that both share."""
    count = common_depth(reader, writer) - len(writer.outer)
    return count <= 0 or reads_own_iteration(reader, read, writer, count)


def _order_overwrite(writer: Nest, output: Tensor, old: Tensor, before: Predecessors) -> bool:
    """Put every reader of ``old`` before the stage that writes over it, and say if that is enough."""
    op = writer.stage.op
    uses = [(reader, read) for reader in before for read in reader.reads if read.tensor is old]
    if not isinstance(op, ComputeOp) or op.reduction is not None or writer.outer:
        return False
    if not all(_same_iteration(reader, read, writer) for reader, read in uses):
        return False
    readers = [reader for reader, _ in uses] + [x for x in before if old in set(_whole_operands(x))]
    before[writer] = {reader: (output, old) for reader in readers if reader is not writer} | before[writer]
    return True


def reuse_in_place(
    nests: Nests,
    arguments: Sequence[tuple[Tensor, Buffer]],
    outputs: Collection[Buffer],
    before: Predecessors,
) -> tuple[list[tuple[Tensor, Buffer]], Predecessors]:
    """Return the tensors that can live where ``store_in`` asked, and the order that this needs."""
    stricter, reused = dict(before), []
    listed = {tensor for tensor, _ in arguments}
    vacant = {
        tensor: buffer for tensor, buffer in arguments if buffer in outputs and buffer.dtype not in HALVES
    }
    for nest in nests.values():
        stage = nest.stage
        host, tensor = stage.stored_in, stage.output()
        plain = isinstance(stage.op, ComputeOp) and not stage.scan
        if host in vacant and plain and tensor not in listed and nest.scope == "global":
            writer = nests[host.op]
            if stage.op.reduce_axis and (nest.outer or common_depth(nest, writer)):
                continue  # Its elements hold partial results until all its loops end.
            # Iterations of the loops around it alone may compute the same element, so none may run at once.
            apart = nest.outer[common_depth(nest, writer) :]
            if (
                all(loop.kind in (LoopKind.SERIAL, LoopKind.UNROLLED) for loop in apart)
                and _same_iteration(nest, Read(host, stage.op.axis), writer)
                and _order_overwrite(writer, host, tensor, stricter)
            ):
                stricter[writer] = {nest: (host, tensor)} | stricter[writer]
                reused.append((tensor, vacant.pop(host)))
    return reused, stricter


def overwrite_error(output: Tensor, donor: Tensor) -> ScheduleError:
    return ScheduleError(
        f"{output.name!r} cannot be written over {donor.name!r}, which this schedule still needs then"
    )
