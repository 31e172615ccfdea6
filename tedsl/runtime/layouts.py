"""A strided array, seen as a slice of a contiguous one that lies in the same allocation.

``logits[:, :-1]`` is a slice of ``logits``; a transposed array has its axes in another order; an expanded
one lacks some. A kernel may read anywhere in an array that it is given, so all of that one must exist.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl.runtime.arrays import allocation_of, contiguous_at, is_torch_tensor

_LONGEST_OUTER_STEP = 8


class StorageAxis(NamedTuple):
    """Along it, index ``i`` of the strided array's ``axis`` is at ``offset + step * i``.

    A negative ``step`` counts from the axis's end instead. With no ``axis``, only ``offset`` is read.
    """

    axis: int | None
    step: int
    extent: int
    offset: int = 0


class Layout(NamedTuple):
    start: int
    """How many elements of the allocation precede the contiguous array."""
    axes: tuple[StorageAxis, ...]


def find_layout(shape: Sequence[int], strides: Sequence[int], first: int, total: int) -> Layout | None:
    """Describe the array that starts at element ``first`` of ``total``, unless it is a slice of none."""
    moving = sorted((k for k, n in enumerate(shape) if n > 1 and strides[k]), key=lambda k: -abs(strides[k]))
    lowest = first + sum(min(strides[k], 0) * (shape[k] - 1) for k in moving)
    if not moving:
        return Layout(lowest, ()) if lowest < total else None
    outer = abs(strides[moving[0]])
    # The last of every second row may have no row after it.
    for step in (*range(1, _LONGEST_OUTER_STEP + 1), outer):
        axes = None if outer % step else _axes(shape, strides, moving, step)
        if axes is None:
            continue
        # The allocation's own rows come first, since they are aligned as it is.
        for shift in lowest % (outer // step), 0:
            offsets = np.unravel_index(shift, [1, *(each.extent for each in axes[1:])])
            placed = tuple(each._replace(offset=int(k)) for each, k in zip(axes, offsets, strict=True))
            fits = all(each.offset + reach(each, shape) <= each.extent for each in placed)
            if fits and lowest - shift + math.prod(each.extent for each in axes) <= total:
                return Layout(lowest - shift, placed)
    return None


def reach(own: StorageAxis, shape: Sequence[Any]) -> Any:
    """Return how many positions lie from the first that is read to the last."""
    if own.axis is None:
        return 1
    return shape[own.axis] if abs(own.step) == 1 else (shape[own.axis] - 1) * abs(own.step) + 1


def _axes(
    shape: Sequence[int], strides: Sequence[int], moving: Sequence[int], step: int
) -> list[StorageAxis] | None:
    outer, *inner = moving
    pitch = abs(strides[outer]) // step
    axes = [StorageAxis(outer, strides[outer] // pitch, (shape[outer] - 1) * step + 1)]
    for axis in inner:
        common = math.gcd(pitch, strides[axis])
        axes.append(StorageAxis(axis, strides[axis] // common, pitch // common))
        if reach(axes[-1], shape) > axes[-1].extent:
            return None
        pitch = common
    return [*axes, StorageAxis(None, 0, pitch)] if pitch > 1 else axes


def is_strided(value: Any) -> bool:
    """Tell whether ``value`` is an array of NumPy or PyTorch that is not contiguous."""
    if type(value) is np.ndarray:
        return not value.flags.c_contiguous
    return (
        type(value) is not float
        and is_torch_tensor(value)
        and not value.is_sparse
        and not value.is_contiguous()
    )


def storage_of(array: Any) -> tuple[Any, tuple[StorageAxis, ...]] | None:
    """Return the contiguous array of which a strided one is a slice, in its library, and how it is sliced."""
    item = array.itemsize
    if type(array) is np.ndarray:
        if not (array.flags.aligned and array.dtype.isnative) or any(each % item for each in array.strides):
            return None
        low, high = allocation_of(array)
        first, misplaced = divmod(array.ctypes.data - low, item)
        layout = find_layout(
            array.shape, [n // item for n in array.strides], first, (high - low - misplaced) // item
        )
        if layout is None:
            return None
        address = low + misplaced + layout.start * item
        return contiguous_at(address, [each.extent for each in layout.axes], array), layout.axes
    if array.is_neg():
        return None
    layout = find_layout(
        array.shape, array.stride(), array.storage_offset(), array.untyped_storage().nbytes() // item
    )
    if layout is None:
        return None
    shape = [each.extent for each in layout.axes]
    strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
    return array.detach().as_strided(shape, strides, layout.start), layout.axes
