"""How a load or a store moves through memory as a stage's axes advance.

Axes are known by their positions, and sets of them are bit sets.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tedsl.ir.expr import Axis, Binary, Call, Const, Expr
from tedsl.target import LINE_BYTES

Group = tuple[int, ...]
"""Axes that are fused into one loop, outermost first."""

PAGE_BYTES = 4096


class Dimension(NamedTuple):
    size: int
    slopes: tuple[tuple[int, int], ...]
    """Each axis that moves along this dimension, and by how much."""


class Footprint(NamedTuple):
    """The memory that some loops touch, as separate runs of bytes."""

    runs: int
    length: int
    distance: int
    """Bytes from the start of one run to that of the next."""

    @property
    def occupied(self) -> int:
        """The bytes of a cache that it takes. Runs a power of two apart fall into few of its sets."""
        period = min(self.distance & -self.distance, PAGE_BYTES) if self.runs > 8 else 0
        return self.runs * max(self.length + LINE_BYTES * 3 // 4, period)


class Access(NamedTuple):
    axes: int
    element: int
    """Bytes."""
    dimensions: tuple[Dimension, ...]
    strides: tuple[int | None, ...]
    """In elements, for each axis. None where there is no constant one."""

    def stride(self, group: Group, sizes: Sequence[int]) -> int | None:
        """Return the stride of the loop that fuses ``group``, if it is constant."""
        step = expected = self.strides[group[-1]]
        for axis in reversed(group):
            if expected is None or self.strides[axis] != expected:
                return None
            expected *= sizes[axis]
        return step

    def chain(self, sizes: Sequence[int]) -> Group:
        """Return the longest group along which the elements are adjacent."""
        found: list[int] = []
        step = 1
        while fitting := [axis for axis, stride in enumerate(self.strides) if stride == step]:
            if (axis := max(fitting, key=sizes.__getitem__)) in found:
                break
            found.insert(0, axis)
            step *= sizes[axis]
        return tuple(found)

    def footprint(self, extents: Sequence[int]) -> Footprint:
        runs, length, step, distance = 1, self.element, self.element, 0
        for size, slopes in reversed(self.dimensions):
            span = count = 1
            for axis, slope in slopes:
                span += slope * (extents[axis] - 1)
                count *= extents[axis]
            if runs == 1 and length == step and (span <= count or step * span <= LINE_BYTES * count):
                length *= min(span, size)
            elif (count := min(count, span, size)) > 1:
                runs *= count
                distance = distance or step * max(span // count, 1)
            step *= size
        return Footprint(runs, length, distance)


def bits(group: Sequence[int]) -> int:
    return sum(1 << axis for axis in group)


@functools.cache
def members(axes: int) -> Group:
    return tuple(axis for axis in range(axes.bit_length()) if axes >> axis & 1)


def access_of(
    indices: Sequence[Expr], shape: Sequence[int], element: int, places: Mapping[Expr, int]
) -> Access:
    strides: list[int | None] = [0] * len(places)
    dimensions, axes = [], 0
    for position, (index, size) in enumerate(zip(indices, shape, strict=True)):
        step, slopes = math.prod(shape[position + 1 :]), []
        for axis, place in places.items():
            if axis in index.free:
                slope, before = _slope(index, axis), strides[place]
                strides[place] = None if slope is None or before is None else before + slope * step
                slopes.append((place, abs(slope or 1)))
                axes |= 1 << place
        dimensions.append(Dimension(max(size, 1), tuple(slopes)))
    return Access(axes, element, tuple(dimensions), tuple(strides))


def dense_access(layout: Group, extents: Sequence[int], element: int) -> Access:
    """Return the access of a buffer that has one dimension for each axis of ``layout``."""
    strides, step = [0] * len(extents), 1
    for axis in reversed(layout):
        strides[axis], step = step, step * extents[axis]
    dimensions = tuple(Dimension(extents[axis], ((axis, 1),)) for axis in layout)
    return Access(bits(layout), element, dimensions, tuple(strides))


def _slope(index: Expr, axis: Expr) -> int | None:
    """A clamped index moves as it does between its limits, since loop partitioning splits off the edges."""
    if axis not in index.free:
        return 0
    match index:
        case Axis():
            return 1
        case Binary("+" | "-" as operator, left, right):
            a, b = _slope(left, axis), _slope(right, axis)
            return None if a is None or b is None else a + b if operator == "+" else a - b
        case Binary("*", inner, Const(factor)) | Binary("*", Const(factor), inner):
            return None if (slope := _slope(inner, axis)) is None else slope * factor
        case Binary("min" | "max", left, right) if axis not in left.free & right.free:
            return _slope(left if axis in left.free else right, axis)
        case Call("negate", (inner,)):
            return None if (slope := _slope(inner, axis)) is None else -slope
    return None
