"""The rewrite "hoist_initial_values": take a term that exists at only the first point out of its reduction.

``init=`` is written as such a term, so that the reduction stays one stage for a schedule made by hand.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Binary, Expr, Read, Reduce, Select
from tedsl.ir.walk import substitute
from tedsl.lang import tag
from tedsl.lang.compute import spatial_axes
from tedsl.lang.reducers import at_first_point
from tedsl.lang.tensor import Tensor
from tedsl.rewrite.edit import Edit


def hoist_initial_values(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit = Edit(outputs)
    for old, op in edit.stages():
        if (reduction := op.reduction) is not None and (parts := _parts(reduction)):
            operator, term, initial = parts
            axes = spatial_axes(op.shape, [axis.name for axis in op.axis])
            term = substitute(term, dict(zip(op.axis, axes, strict=True)))
            body = (Reduce(reduction.reducer, (term,), reduction.axes, TRUE, 0),)
            plain = op.revised(axis=axes, body=body, tag=tag.COMM_REDUCE, gradient_rule=None)
            edit.rewrite(old, (fold.binary(operator, Read(plain.output(0), op.axis), initial),))
    return edit.finish()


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
