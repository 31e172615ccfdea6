"""Operators that pick or mask elements by their position."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr
from tedsl.lang import tag
from tedsl.lang.broadcast import broadcast_read
from tedsl.lang.compute import compute
from tedsl.lang.declare import const
from tedsl.lang.tensor import Extent, Tensor, as_scalar, same_extent, same_shape
from tedsl.ops._arguments import (
    as_indices,
    as_tensor,
    inserted,
    is_integer,
    one_axis,
    replaced,
    several_axes,
    shown,
)
from tedsl.ops._indexing import wrapped
from tedsl.ops._shapes import ravel

_MODES: dict[str, Callable[[Expr, Extent], Expr]] = {
    "raise": wrapped,
    "wrap": lambda index, extent: fold.index(index) % extent,
    "clip": lambda index, extent: fold.minimum(fold.maximum(fold.index(index), 0), extent - 1),
}


def take(x: Tensor, indices: Tensor, axis: int | None = None, mode: str = "raise") -> Tensor:
    """Return ``x[..., indices, ...]`` along ``axis``, or from all elements in row-major order.

    An index out of range raises ``BoundsError``, unless ``mode`` is "wrap" or "clip".
    """
    x, indices = as_tensor(x, "the input of take"), as_indices(indices, "the indices of take")
    x, along = (ravel(x), 0) if axis is None else (x, one_axis(axis, x))
    if mode not in _MODES:
        raise ShapeError(located(f"the mode of take must be one of {', '.join(_MODES)}, not {mode!r}"))
    after = along + indices.ndim

    def element(*i: Expr) -> Expr:
        return x(*i[:along], _MODES[mode](indices(*i[along:after]), x.shape[along]), *i[after:])

    return compute(replaced(x.shape, along, *indices.shape), element, "take", tag.INJECTIVE)


def take_along_axis(x: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    """Return ``x[i, indices[i, j]]`` for ``axis=1``, and likewise for others. The other axes broadcast."""
    x = as_tensor(x, "the input of take_along_axis")
    indices = as_indices(indices, "the indices of take_along_axis")
    x, along = (ravel(x), 0) if axis is None else (x, one_axis(axis, x))
    pairs = list(zip(x.shape, indices.shape, strict=False))
    fits = (same_extent(a, b) or same_extent(a, 1) or same_extent(b, 1) for a, b in replaced(pairs, along))
    if indices.ndim != x.ndim or not all(fits):
        raise ShapeError(
            located(
                f"{shown(x)} and {shown(indices)}, but take_along_axis needs equal ranks, and extents that "
                f"broadcast on every axis but {along}; add an axis with ops.expand_dims"
            )
        )

    def element(*i: Expr) -> Expr:
        plain = broadcast_read(x, i).operands
        return x(*replaced(plain, along, wrapped(broadcast_read(indices, i), x.shape[along])))

    shape = replaced([b if same_extent(a, 1) else a for a, b in pairs], along, indices.shape[along])
    return compute(shape, element, "take_along_axis", tag.INJECTIVE)


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0, index_axis: int = 0) -> Tensor:
    """Return ``x[indices[0], indices[1], ...]``: each point's coordinates lie along ``index_axis``.

    The first ``batch_dims`` axes of ``x`` are not indexed, but shared with the points. The default is
    TVM's layout; ``index_axis=-1`` is that of ONNX and TensorFlow.
    """
    x, indices = as_tensor(x, "the input of gather_nd"), as_indices(indices, "the indices of gather_nd")
    along = one_axis(index_axis, indices)
    depth, points = indices.shape[along], replaced(indices.shape, along)
    if not isinstance(depth, int) or not 0 <= batch_dims <= min(x.ndim - depth, len(points)):
        raise ShapeError(
            located(
                f"{shown(x)} and {shown(indices)}, so gather_nd would index {batch_dims} batch axes and then "
                f"{depth} more; the coordinates of each point must lie along axis {along} (see index_axis)"
            )
        )
    if not same_shape(x.shape[:batch_dims], points[:batch_dims]):
        message = f"{shown(x)} and {shown(indices)}, but gather_nd needs their {batch_dims} batch axes equal"
        raise ShapeError(located(message))

    def element(*i: Expr) -> Expr:
        point = i[: len(points)]
        picked = (wrapped(indices(*inserted(point, along, k)), x.shape[batch_dims + k]) for k in range(depth))
        return x(*i[:batch_dims], *picked, *i[len(points) :])

    return compute((*points, *x.shape[batch_dims + depth :]), element, "gather_nd", tag.INJECTIVE)


def one_hot(
    indices: Tensor,
    depth: Extent,
    axis: int = -1,
    dtype: Any = "float32",
    on_value: Any = 1,
    off_value: Any = 0,
) -> Tensor:
    """Return ``on_value`` where the position along a new axis equals the index, and else ``off_value``.

    An index outside ``range(depth)``, such as an ignored label, matches no position.
    """
    indices = as_indices(indices, "the indices of one_hot")
    axis = one_axis(axis, indices, added=1)
    on, off = (const(as_scalar(value), dtype) for value in (on_value, off_value))

    def element(*i: Expr) -> Expr:
        return fold.select(i[axis] == fold.index(indices(*replaced(i, axis))), on, off)

    return compute(inserted(indices.shape, axis, depth), element, "one_hot", tag.INJECTIVE)


def sequence_mask(x: Tensor, lengths: Tensor, mask_value: Any = 0, axis: int = 0) -> Tensor:
    """Return ``x`` with ``mask_value`` at each step from a sequence's length on.

    ``x`` is ``(steps, batch, ...)`` for ``axis=0``, and ``(batch, steps, ...)`` for ``axis=1``.
    """
    x = as_tensor(x, "the input of sequence_mask")
    lengths = as_indices(lengths, "the lengths of sequence_mask")
    axis = one_axis(axis, x)
    if x.ndim < 2 or axis > 1 or not same_shape(lengths.shape, [x.shape[1 - axis]]):
        raise ShapeError(
            located(
                f"{shown(x)} and {shown(lengths)}, but sequence_mask needs steps on axis 0 or 1, "
                "sequences on the other, and one length for each sequence"
            )
        )

    def element(*i: Expr) -> Expr:
        within = i[axis] < fold.index(lengths(i[1 - axis]))
        return fold.select(within, x(*i), const(as_scalar(mask_value), x.dtype))

    return compute(x.shape, element, "sequence_mask", tag.BROADCAST)


def _triangle(x: Tensor, keeps: Callable[[Expr], Expr], name: str) -> Tensor:
    x = as_tensor(x, f"the input of {name}")
    if x.ndim < 2:
        raise ShapeError(located(f"{shown(x)}, but {name} needs at least two axes"))
    zero = const(0, x.dtype)
    return compute(x.shape, lambda *i: fold.select(keeps(i[-1] - i[-2]), x(*i), zero), name, tag.ELEMWISE)


def tril(x: Tensor, k: int | Expr = 0) -> Tensor:
    """Return ``x`` with zeros above the ``k``-th diagonal of its last two axes."""
    return _triangle(x, lambda diagonal: diagonal <= k, "tril")


def triu(x: Tensor, k: int | Expr = 0) -> Tensor:
    """Return ``x`` with zeros below the ``k``-th diagonal of its last two axes."""
    return _triangle(x, lambda diagonal: diagonal >= k, "triu")


def diagonal(x: Tensor, offset: int | Expr = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return the elements at ``[i, i + offset]`` of two axes, along a new last axis."""
    x = as_tensor(x, "the input of diagonal")
    rows, columns = several_axes((axis1, axis2), x)
    if not (is_integer(offset) or (isinstance(offset, Expr) and offset.dtype == INDEX)):
        raise ShapeError(located(f"the offset of diagonal must be an integer, not {offset!r}"))
    first = {rows: fold.maximum(-offset, 0), columns: fold.maximum(offset, 0)}
    others = [axis for axis in range(x.ndim) if axis not in first]
    length = fold.maximum(fold.minimum(*(x.shape[axis] - start for axis, start in first.items())), 0)

    def element(*i: Expr) -> Expr:
        indices = dict(zip(others, i, strict=False)) | {axis: i[-1] + start for axis, start in first.items()}
        return x(*(indices[axis] for axis in range(x.ndim)))

    return compute([*(x.shape[axis] for axis in others), length], element, "diagonal", tag.INJECTIVE)
