"""The sizes that the data decides, which a kernel counts before it takes its workspace."""

from __future__ import annotations

from tedsl.codegen.lower.formulas import bounds_mask
from tedsl.codegen.lower.freeze import ValidSchedule
from tedsl.errors import ScheduleError, located
from tedsl.ir import fold
from tedsl.ir.expr import Count, Expr, Load, Read
from tedsl.ir.facts import Facts
from tedsl.ir.walk import rewrite
from tedsl.target import Target


def lower_counts(valid: ValidSchedule, target: Target) -> tuple[tuple[Count, Expr], ...]:
    uses = (each for stage in valid.schedule.stored for each in (*stage.op.shape, *stage.expressions))
    found = {size for each in uses if isinstance(each, Expr) for size in each.free if isinstance(size, Count)}
    counts = sorted(found, key=lambda count: count.serial)
    if counts and target.kind != "llvm":
        raise ScheduleError(located('rewrite("compact_rows") is for CPUs; schedule the graph without it'))
    buffers = dict(valid.arguments.tensors)

    def loaded(count: Count) -> Expr:
        def rule(node: Expr) -> Expr | None:
            if not isinstance(node, Read):
                return None
            domain = Facts().over((count.axis,))
            mask = bounds_mask(node.indices, node.indices, node.tensor.shape, domain, doubtful=True)
            return fold.cast(Load(buffers[node.tensor], node.indices, mask), node.dtype)

        return rewrite(count.test, rule)

    return tuple((count, loaded(count)) for count in counts)
