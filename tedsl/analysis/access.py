"""Access maps: how the indices of a read follow the axes of its reader."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir.expr import ONE, ZERO, Axis, Const, Expr, Has, Read
from tedsl.ir.facts import Facts
from tedsl.ir.polynomial import linear_in
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import reads, substitute
from tedsl.lang.tensor import ComputeOp

DATA = Has.READ | Has.CHECKED
"""What makes an index opaque."""
NOMINAL_SIZE = 2048
_SPARSE_SHARE = 32


class Strided(NamedTuple):
    """The index ``offset + stride * axis``. Only sizes appear in the offset."""

    axis: Axis
    stride: int
    offset: Expr


def axes_in(value: Expr) -> list[Axis]:
    return sorted((each for each in value.free if isinstance(each, Axis)), key=lambda axis: axis.serial)


def strided(index: Expr) -> Strided | None:
    if isinstance(index, Axis):
        return Strided(index, 1, ZERO)
    axes = [] if index.has & DATA else axes_in(index)
    line = linear_in(index, axes[0]) if len(axes) == 1 else None
    return Strided(axes[0], line[0].value, line[1]) if line and isinstance(line[0], Const) else None


def whole_axis(read: Read, dimension: int) -> Axis | None:
    """Return the reader's axis that runs over all of a dimension, in order, if one does."""
    # The results of one scan may differ in rank.
    index = read.indices[dimension] if dimension < len(read.indices) else None
    if not isinstance(index, Axis) or index.dom.min is not ZERO:
        return None
    return index if index.extent is fold.index(read.tensor.shape[dimension]) else None


def axes_along(accesses: Sequence[Read], dimensions: Sequence[int]) -> tuple[Axis, ...] | None:
    """Follow some dimensions of a tensor to its reader: return the axis that all ``accesses`` put on each."""
    found = [whole_axis(accesses[0], dimension) for dimension in dimensions] if accesses else [None]
    axes = tuple(axis for axis in found if axis is not None)
    agree = len(set(axes)) == len(found) and all(
        whole_axis(read, dimension) is axis
        for read in accesses[1:]
        for dimension, axis in zip(dimensions, axes, strict=True)
    )
    return axes if agree else None


def dimensions_along(accesses: Sequence[Read], axes: Sequence[Axis]) -> tuple[int, ...] | None:
    """The inverse of ``axes_along``: follow some axes of a reader to the tensor's dimensions."""
    places = {index: dimension for dimension, index in enumerate(accesses[0].indices)} if accesses else {}
    if not accesses or not all(axis in places for axis in axes):
        return None
    dimensions = tuple(places[axis] for axis in axes)
    return None if axes_along(accesses, dimensions) is None else dimensions


def stays_inside(values: Sequence[Expr], axes: Iterable[Axis]) -> bool:
    """Whether ``values`` can provably be evaluated at every point of ``axes``, under no condition."""
    facts = Facts().over(axes)
    return not any(value.has & Has.CHECKED for value in values) and all(
        whole_axis(read, dimension) is not None
        or facts.proves(((place := simplify(index, facts)) >= 0) & (place < read.tensor.shape[dimension]))
        for read in reads(values)
        for dimension, index in enumerate(read.indices)
    )


def reuses_operands(op: ComputeOp) -> bool:
    """Whether ``op`` is a reduction like a product, which needs each element that it reads many times."""
    every = set(nonunit((*op.axis, *op.reduce_axis)))
    return op.reduction is not None and bool(op.reads) and not any(every <= read.free for read in op.reads)


def is_sparse(points: Iterable[Axis], shape: Iterable[int | Expr]) -> bool:
    """Whether the points of some axes are so few that they reach little of a tensor."""
    return _SPARSE_SHARE * nominal_size(axis.extent for axis in points) <= nominal_size(shape)


def nonunit(axes: Iterable[Axis]) -> list[Axis]:
    """Leave out the axes of one iteration."""
    return [axis for axis in axes if axis.extent is not ONE]


def nominal_size(extents: Iterable[int | Expr]) -> int:
    """Count elements, with one fixed value for every symbolic size, so that a rewrite replays alike."""
    known = (
        substitute(extent, dict.fromkeys(extent.free, fold.index(NOMINAL_SIZE)))
        for extent in map(fold.index, extents)
    )
    return math.prod(max(each.value, 0) if isinstance(each, Const) else NOMINAL_SIZE for each in known)
