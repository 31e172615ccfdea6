"""The order that sorts a tensor. It is a primitive, since no formula for one element gives it in time."""

from __future__ import annotations

from tedsl.errors import ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import TRUE, Expr, Read
from tedsl.ir.simplify import simplify
from tedsl.lang import tag
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.tensor import Extent, SizeCondition, SortOp, Tensor, format_shape, refuse_outdated

LONGEST_ROW_BITS = 31
"""A position in a row takes at most so many bits, which lets it share a word with its key."""


def check_length(x: Tensor, axis: int, operator: str) -> tuple[Expr, str]:
    """Return the condition that an axis is short enough, and what to say if it is not."""
    message = f"{x.name!r} has shape {format_shape(x.shape)}, but {operator} takes rows of fewer than 2**31"
    return fold.index(x.shape[axis]) < 2**LONGEST_ROW_BITS, message


def sorting_order(x: Tensor, axis: int, count: Extent, descending: bool, name: str) -> Tensor:
    """Return, on the last axis, the positions along ``axis`` of the first ``count`` in sorted order."""
    fits = (
        fold.index(count) <= x.shape[axis],
        f"{x.name!r} has shape {format_shape(x.shape)}, so axis {axis} has no {count} elements to pick",
    )
    conditions = [
        SizeCondition(simplify(test), text) for test, text in (fits, check_length(x, axis, "a sort"))
    ]
    for each in conditions:
        if not each.condition.free and each.condition is not TRUE:
            raise ShapeError(located(each.message))
    refuse_outdated(x)
    others = (*x.shape[:axis], *x.shape[axis + 1 :])
    *row, position = axes = spatial_axes((*others, x.shape[axis]))
    keys = define(axes, (Read(x, (*row[:axis], position, *row[axis:])),), f"{name}_keys", tag.INJECTIVE)
    return SortOp(
        name=name,
        shape=(*others, count),
        dtypes=(INDEX,),
        tag=tag.OPAQUE,
        location=user_location(),
        conditions=tuple(each for each in conditions if each.condition is not TRUE),
        keys=keys.output(0),
        descending=descending,
    ).output(0)
