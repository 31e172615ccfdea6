"""Scatter-add: the adjoint of a gather."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.errors import Location, user_location
from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, HALVES
from tedsl.ir.expr import TRUE, Axis, Expr, Range, Read, Reduce
from tedsl.ir.walk import substitute_all
from tedsl.lang import reducers, tag
from tedsl.lang.accesses import guard_accesses
from tedsl.lang.compute import check_scope, define, spatial_axes
from tedsl.lang.tensor import ScatterOp, Shape, Tensor


def scatter_add(
    shape: Shape,
    axes: Sequence[Axis],
    indices: Sequence[Expr],
    value: Expr,
    where: Expr = TRUE,
    name: str = "scatter",
    location: Location | None = None,
) -> Tensor:
    """Return zeros of ``shape``, plus ``value`` at ``indices`` for each point of ``axes`` in ``where``.

    The axes may be of any kind and belong to another operation. The expressions hold no reduction.
    """
    location = location or user_location()
    check_scope((where, value, *indices), axes, name, location)
    if BITS[value.dtype] < 32:
        # The sums build up in place, and so need 32 bits: for precision, and for a GPU's atomics.
        wide = "float32" if value.dtype in HALVES else "int32"
        total = scatter_add(shape, axes, indices, fold.cast(value, wide), where, name, location)
        point = spatial_axes(shape)
        return define(
            point, (fold.cast(Read(total, point), value.dtype),), name, tag.ELEMWISE, location
        ).output(0)
    bare = set(indices)
    fresh = {
        axis: Axis(axis.name, Range(*axis.dom), "spatial" if axis in bare else "reduce") for axis in axes
    }
    where, value, *moved = substitute_all((where, value, *indices), fresh)
    zero = fold.const(0, value.dtype)
    base = define(spatial_axes(shape), (zero,), f"{name}_zeros", tag.ELEMWISE, location).output(0)
    # Guard the write as one would a read of the same element, under the same condition.
    probe = Reduce(reducers.sum.typed((value.dtype,)), (value, Read(base, tuple(moved))), (), where, 0)
    (guarded,), conditions = guard_accesses((probe,), tuple(fresh.values()), name, location)
    where, value, target = guarded.operands
    return ScatterOp(
        name=name,
        shape=base.shape,
        dtypes=(value.dtype,),
        tag=tag.OPAQUE,
        location=location,
        conditions=conditions,
        base=base,
        axis=tuple(axis for axis in fresh.values() if axis.kind == "spatial"),
        reduce_axis=tuple(axis for axis in fresh.values() if axis.kind == "reduce"),
        indices=target.operands,
        value=value,
        where=where,
    ).output(0)
