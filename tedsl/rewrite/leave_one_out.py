"""The rewrite "leave_one_out": get a sum from a sibling that leaves out one known element.

A tiny loss needs the sum of a row without its label's term, and the gradient needs the whole sum.
That is the first plus one term, which spares an addition for every element.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import ONE, TRUE, Axis, Binary, Const, Expr, Read, Reduce, Select
from tedsl.ir.walk import substitute
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.keys import Keys, corresponding
from tedsl.rewrite.maxima import reduction_by


def leave_one_out(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Turn ``sum(f(k))`` into ``partial + f(t)``, if an earlier stage is ``sum(0 if k == t else f(k))``."""
    edit, keys = Edit(outputs), Keys()
    partials: dict[object, tuple[ComputeOp, Expr]] = {}
    for old, op in edit.stages():
        reduction = reduction_by("+", op)
        if reduction is None or reduction.where is not TRUE:
            continue
        if found := _left_out(reduction):
            term, element = found
            whole = Reduce(reduction.reducer, (term,), reduction.axes, TRUE, 0)
            partials[keys.of((whole,), op.axis)] = op, element
        elif partials and (sibling := partials.get(keys.of(op.body, op.axis))):
            partial, element = sibling
            indices = corresponding(op.axis, partial.axis)
            element = substitute(element, dict(zip(partial.axis, indices, strict=True)))
            edit.rewrite(old, [Read(partial.output(0), indices) + element])
    return edit.finish()


def _left_out(reduction: Reduce) -> tuple[Expr, Expr] | None:
    """Return the sum's term, and the one that it leaves out, which is 0 if that lies outside the range."""
    moving = [axis for axis in reduction.axes if axis.extent is not ONE]
    match reduction.values[0]:
        case Select(Binary("==", a, b), Const(0) as zero, term) if len(moving) == 1 and a.dtype == INDEX:
            for axis, place in (a, b), (b, a):
                if axis is moving[0] and isinstance(axis, Axis) and place.free.isdisjoint(reduction.axes):
                    inside = (place >= axis.dom.min) & (place < axis.dom.min + axis.extent)
                    point = {each: each.dom.min for each in reduction.axes} | {axis: place}
                    return term, fold.select(inside, substitute(term, point), zero)
    return None
