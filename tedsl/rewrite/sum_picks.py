"""The rewrite "sum_picks": get one element of each row of a large result as a sum along that row.

A gather needs the whole row at once, and in the phase of its reader. A sum can be taken chunk by chunk,
as soon as the elements exist. Adding zeros is exact, but for the sign of a zero.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.access import axes_in, reuses_operands, stays_inside, whole_axis
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import ONE, TRUE, ZERO, Axis, Checked, Expr, Has, Range, Read, Reduce
from tedsl.ir.walk import rewrite_all, substitute, substitute_all
from tedsl.lang import reducers, tag
from tedsl.lang.compute import spatial_axes
from tedsl.lang.declare import as_extent
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.keys import Keys

_DEEPEST = 8
"""Stages that one gather looks through, so that a formula cannot grow without bound."""


def sum_picks(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit, keys = Edit(outputs), Keys()
    sums: dict[object, Tensor] = {}

    def rewritten(roots: Sequence[Expr], depth: int) -> tuple[Expr, ...]:
        def rule(node: Expr) -> Expr | None:
            if not isinstance(node, Read) or (pick := _pick(node)) is None:
                return None
            op, (dimension, rows) = node.tensor.op, pick
            if not isinstance(op, ComputeOp) or op in edit.fixed or not depth:
                return None
            if op.reduction is None:
                value = substitute(
                    op.body[node.tensor.value_index], dict(zip(op.axis, node.indices, strict=True))
                )
                (new,) = rewritten((value,), depth - 1)
                return None if new is value else _still_checked(new, node.indices[dimension])
            if op.dtypes[node.tensor.value_index] not in FLOATS or not reuses_operands(op):
                return None
            key = keys.of((node,), rows)
            if key not in sums:
                sums[key] = _sum(node, dimension, rows)
            return _still_checked(Read(sums[key], rows), node.indices[dimension])

        return rewrite_all(roots, rule, lambda node: node.has & Has.READ)

    for old, op in edit.stages():
        edit.rewrite(old, rewritten(op.body, _DEEPEST))
    return edit.finish(carry_conditions=True)


def _pick(read: Read) -> tuple[int, tuple[Axis, ...]] | None:
    """If one index is a function of the others, which are whole axes, return its dimension and those."""
    rows: dict[Axis, None] = {}
    others = []
    for dimension, extent in enumerate(read.tensor.shape):
        axis = whole_axis(read, dimension)
        if axis is not None and axis not in rows:
            rows[axis] = None
        elif fold.index(extent) is not ONE or read.indices[dimension].has & Has.CHECKED:
            others.append(dimension)
    if len(others) != 1 or not rows:
        return None
    place = _unchecked(read.indices[others[0]])
    is_safe = set(axes_in(place)) <= rows.keys() and stays_inside((place,), rows)
    return (others[0], tuple(rows)) if is_safe else None


def _unchecked(index: Expr) -> Expr:
    return index.index if isinstance(index, Checked) else index


def _still_checked(value: Expr, index: Expr) -> Expr:
    return (
        fold.select(index == index, value, fold.const(0, value.dtype)) if index.has & Has.CHECKED else value
    )


def _sum(read: Read, dimension: int, rows: Sequence[Axis]) -> Tensor:
    fresh = spatial_axes([axis.extent for axis in rows], [axis.name for axis in rows])
    along = Axis("k", Range(ZERO, fold.index(read.tensor.shape[dimension])), "reduce")
    indices = list(substitute_all(read.indices, dict(zip(rows, fresh, strict=True))))
    place, indices[dimension] = _unchecked(indices[dimension]), along
    term = fold.select(along == place, Read(read.tensor, tuple(indices)), fold.const(0, read.dtype))
    name = f"{read.tensor.name}_picked"
    return ComputeOp(
        name=name,
        shape=tuple(as_extent(axis.extent, name) for axis in rows),
        dtypes=(read.dtype,),
        tag=tag.COMM_REDUCE,
        location=read.tensor.op.location,
        axis=fresh,
        body=(Reduce(reducers.sum.typed((read.dtype,)), (term,), (along,), TRUE, 0),),
    ).output(0)
