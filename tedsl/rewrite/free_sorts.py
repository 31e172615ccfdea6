"""The rewrite "free_sorts": remove what keeps a sort out of a loop over chunks.

An output that a sort gives becomes a copy of it. Two axes that count the rows of its keys become one, if
they are one in the tensor that is sorted.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir.expr import Axis, Read
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import substitute_all
from tedsl.lang import tag
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.declare import as_extent
from tedsl.lang.tensor import ComputeOp, Operation, SortOp, Tensor
from tedsl.rewrite.edit import Edit


def free_sorts(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    copies = {each: _copy(each) for each in outputs if isinstance(each.op, SortOp) and each.ndim > 1}
    edit = Edit([copies.get(each, each) for each in outputs])
    merged: set[Operation] = set()
    for old, op in edit.operations():
        if isinstance(old, SortOp) and isinstance(op, SortOp) and (new := _merged(op)):
            outer, inner, *others = old.result_axes
            edit.redirect(old, Read(new.output(0), (outer * inner.extent + inner, *others)))
            merged.add(new)
        elif isinstance(old, SortOp) and old.output(0) in copies:
            # A schedule takes the old output to mean its copy, so the sort must become another operation.
            edit.redirect(old, Read(op.revised().output(0), old.result_axes))
        elif isinstance(old, ComputeOp) and any(read.tensor.op in merged for read in op.reads):
            assert isinstance(op, ComputeOp)
            edit.rewrite(old, simplify_all(op.expressions, Facts().over((*op.axis, *op.reduce_axis))))
    return edit.finish()


def _copy(order: Tensor) -> Tensor:
    axes = spatial_axes(order.shape)
    return define(axes, (Read(order, axes),), order.name, tag.ELEMWISE, order.op.location).output(0)


def _merged(sort: SortOp) -> SortOp | None:
    keys = sort.keys.op
    if not isinstance(keys, ComputeOp) or len(keys.axis) < 3:
        return None
    outer, inner, *others = keys.axis
    extent = simplify(outer.extent * inner.extent)
    (row,) = spatial_axes([extent])
    facts = Facts().over((row, *others))
    point = {outer: row // inner.extent, inner: row % inner.extent}
    (value,) = simplify_all(substitute_all(keys.body, point), facts)
    if not isinstance(value, Read) or not all(isinstance(index, Axis) for index in value.indices):
        return None
    rows = as_extent(extent, sort.name)
    flat = keys.revised(axis=(row, *others), shape=(rows, *keys.shape[2:]), body=(value,))
    return sort.revised(keys=flat.output(0), shape=(rows, *sort.shape[2:]))
