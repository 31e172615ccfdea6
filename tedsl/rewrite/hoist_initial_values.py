"""The rewrite "hoist_initial_values": take a term that exists at only the first point out of its reduction.

``init=`` is written as such a term, so that the reduction stays one stage for a schedule made by hand.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tedsl.autodiff.derivation import sources
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Binary, Expr, Reduce, Select
from tedsl.lang.graph import topological_order
from tedsl.lang.reducers import at_first_point
from tedsl.lang.steps import members
from tedsl.lang.tensor import ComputeOp, Operation, ScanOp, Tensor
from tedsl.rewrite.rederive import Rederiver


def hoist_initial_values(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    order = topological_order((tensor.op for tensor in outputs), sources)
    steps = {stage for op in order if isinstance(op, ScanOp) for stage in members(op.cell)}
    found = {
        op for op in order if isinstance(op, ComputeOp) and op.reduction is not None and _parts(op.reduction)
    }
    return _Hoister(order, found - steps).run(outputs) if found - steps else outputs


class _Hoister(Rederiver):
    """It derives the gradients again, so that "stabilise" still knows what they are the gradients of."""

    def __init__(self, order: Sequence[Operation], chosen: Container[Operation]) -> None:
        super().__init__(order)
        self._chosen = chosen

    def formulas(self, op: ComputeOp, body: Sequence[Expr]) -> Sequence[Expr]:
        reduction = body[0]
        if op not in self._chosen or not isinstance(reduction, Reduce) or not (parts := _parts(reduction)):
            return body
        operator, term, initial = parts
        return (fold.binary(operator, Reduce(reduction.reducer, (term,), reduction.axes, TRUE, 0), initial),)


def _parts(reduction: Reduce) -> tuple[str, Expr, Expr] | None:
    match reduction.values:
        case (Binary(operator, term, Select(condition, initial, otherwise)),) if (
            operator == reduction.reducer.operator
            and reduction.where is TRUE
            and condition is at_first_point(reduction.axes)
            and otherwise is reduction.reducer.identities[0]
            and initial.free.isdisjoint(reduction.axes)
        ):
            return operator, term, initial
    return None
