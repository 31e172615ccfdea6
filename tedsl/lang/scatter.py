"""Scatters: values are added to, or compared with, the elements that indices name."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tedsl.errors import Location, user_location
from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, HALVES
from tedsl.ir.expr import TRUE, Axis, Const, Expr, Range, Read, Reduce
from tedsl.ir.walk import substitute_all
from tedsl.lang import reducers, tag
from tedsl.lang.accesses import guard_accesses
from tedsl.lang.compute import check_scope, define, spatial_axes
from tedsl.lang.tensor import ScatterOp, Shape, SortOp, Tensor

REDUCERS = {"+": reducers.sum, "max": reducers.max, "min": reducers.min}


def _identity(operator: str, dtype: str) -> Expr:
    return REDUCERS[operator].typed((dtype,)).identities[0]


def _collision_free(indices: Sequence[Expr]) -> set[Expr]:
    """Return the axes that the indices determine: those that stand bare, or pick from one row of a sort."""
    bare = {index for index in indices if isinstance(index, Axis)}
    found: set[Expr] = set(bare)
    for index in indices:
        if isinstance(index, Read) and isinstance(index.tensor.op, SortOp):
            *row, position = index.indices
            if all(each in bare or isinstance(each, Const) for each in row):
                found.add(position)
    return found


def scatter(
    operator: str,
    shape: Shape,
    axes: Sequence[Axis],
    indices: Sequence[Expr],
    value: Expr,
    where: Expr = TRUE,
    name: str = "scatter",
    location: Location | None = None,
) -> Tensor:
    """Combine ``value`` into the element at ``indices``, for each point of ``axes`` in ``where``.

    ``operator`` is "+", "max" or "min", and each element starts as its identity. The axes may be of any
    kind and belong to another operation. The expressions hold no reduction.
    """
    location = location or user_location()
    check_scope((where, value, *indices), axes, name, location)
    if BITS[value.dtype] < 32:
        # The sums build up in place, and so need 32 bits: for precision, and for a GPU's atomics.
        wide = "float32" if value.dtype in HALVES else "int32"
        total = scatter(operator, shape, axes, indices, fold.cast(value, wide), where, name, location)
        point = spatial_axes(shape)
        result: Expr = Read(total, point)
        if operator != "+" and wide == "int32":
            result = fold.binary(operator, result, fold.cast(_identity(operator, value.dtype), wide))
        return define(point, (fold.cast(result, value.dtype),), name, tag.ELEMWISE, location).output(0)
    apart = _collision_free(indices)
    fresh = {
        axis: Axis(axis.name, Range(*axis.dom), "spatial" if axis in apart else "reduce") for axis in axes
    }
    where, value, *moved = substitute_all((where, value, *indices), fresh)
    start = _identity(operator, value.dtype)
    base = define(
        spatial_axes(shape),
        (start,),
        f"{name}_{'zeros' if operator == '+' else 'start'}",
        tag.ELEMWISE,
        location,
    )
    # Guard the write as one would a read of the same element, under the same condition.
    written = base.revised(name=name).output(0)
    probe = Reduce(reducers.sum.typed((value.dtype,)), (value, Read(written, tuple(moved))), (), where, 0)
    (guarded,), conditions = guard_accesses((probe,), tuple(fresh.values()), name, location)
    where, value, target = guarded.operands
    return ScatterOp(
        name=name,
        shape=base.shape,
        dtypes=(value.dtype,),
        tag=tag.OPAQUE,
        location=location,
        conditions=conditions,
        operator=operator,
        base=base.output(0),
        axis=tuple(axis for axis in fresh.values() if axis.kind == "spatial"),
        reduce_axis=tuple(axis for axis in fresh.values() if axis.kind == "reduce"),
        indices=target.operands,
        value=value,
        where=where,
    ).output(0)


scatter_add = functools.partial(scatter, "+")
"""The adjoint of a gather."""
