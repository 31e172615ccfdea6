"""Operators that arrange the same elements in another shape, and the sums that undo broadcasting."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, ZERO, Binary, Expr
from tedsl.ir.simplify import simplify
from tedsl.lang import reducers, tag
from tedsl.lang.broadcast import broadcast_read
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent, as_shape
from tedsl.lang.tensor import (
    Extent,
    Shape,
    SizeCondition,
    Tensor,
    as_view,
    format_shape,
    same_extent,
    same_shape,
)
from tedsl.ops._arguments import Axes, as_tensor, is_integer, one_axis, several_axes, shown
from tedsl.ops._creation import flat_index
from tedsl.ops._reductions import accumulated, reduce_over


def require(result: Tensor, condition: Any, message: str) -> Tensor:
    """Return a new ``result`` with a condition on sizes, checked now if they are known, else at the call."""
    condition = simplify(fold.as_expr(condition))
    if condition is TRUE:
        return result
    if not condition.free:
        raise ShapeError(located(message))
    conditions = (SizeCondition(condition, message), *result.op.conditions)
    return dataclasses.replace(result.op, conditions=conditions).output(result.value_index)


def _size(shape: Sequence[Extent]) -> Extent:
    return as_extent(fold.product(shape), "reshape")


def stretches_to(small: Shape, large: Shape) -> bool:
    pairs = zip(small[::-1], large[::-1], strict=False)
    return len(small) <= len(large) and all(same_extent(a, 1) or same_extent(a, b) for a, b in pairs)


def broadcast_to(x: Tensor, shape: Any) -> Tensor:
    """Return ``x`` repeated along new leading axes, and along those of length 1, to fill ``shape``."""
    x, shape = as_tensor(x, "the input of broadcast_to"), as_shape(shape, "broadcast_to")
    if not stretches_to(x.shape, shape):
        raise ShapeError(
            located(
                f"{shown(x)}, which does not broadcast to {format_shape(shape)}: counting from the last "
                "axis, each of its extents must be 1 or the one wanted"
            )
        )
    if same_shape(x.shape, shape):
        return x
    return as_view(compute(shape, lambda *i: broadcast_read(x, i), "broadcast", tag.BROADCAST))


def broadcast_to_like(x: Tensor, like: Tensor) -> Tensor:
    """Return ``x`` broadcast to the shape of ``like``."""
    x, like = (as_tensor(each, "an input of broadcast_to_like") for each in (x, like))
    check_stretch(x, like)
    return broadcast_to(x, like.shape)


def check_stretch(small: Tensor, large: Tensor) -> None:
    if not stretches_to(small.shape, large.shape):
        raise ShapeError(
            located(
                f"{shown(small)} and {shown(large)}, but the first must broadcast to the second: counting "
                "from the last axis, each of its extents must be 1 or equal"
            )
        )


def collapse_sum_to(x: Tensor, shape: Any) -> Tensor:
    """Return ``x`` summed over the axes along which ``shape`` would broadcast to it."""
    x, shape = as_tensor(x, "the input of collapse_sum_to"), as_shape(shape, "collapse_sum_to")
    if not stretches_to(shape, x.shape):
        message = (
            f"{shown(x)}, and cannot be summed to {format_shape(shape)}, which does not broadcast to that"
        )
        raise ShapeError(located(message))
    x = accumulated(x, None, "collapse_sum_to")
    padded = (*[1] * (x.ndim - len(shape)), *shape)
    axes = [axis for axis in range(x.ndim) if not same_extent(padded[axis], x.shape[axis])]
    return reshape(reduce_over(reducers.sum, x, x.shape, axes, False, "collapse_sum"), shape)


def collapse_sum_like(x: Tensor, like: Tensor) -> Tensor:
    """Return ``x`` summed to the shape of ``like``."""
    x, like = (as_tensor(each, "an input of collapse_sum_like") for each in (x, like))
    check_stretch(like, x)
    return collapse_sum_to(x, like.shape)


def reshape(x: Tensor, shape: Any) -> Tensor:
    """Return the elements of ``x``, in row-major order, in ``shape``. One extent may be -1."""
    x = as_tensor(x, "the input of reshape")
    wanted = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    problem = f"{shown(x)}, so its {_size(x.shape)} elements do not fill the shape {format_shape(wanted)}"
    is_open = [is_integer(extent) and extent == -1 for extent in wanted]
    shape = as_shape([1 if unknown else n for n, unknown in zip(wanted, is_open, strict=True)], "reshape")
    if any(is_open):
        if sum(is_open) > 1 or same_extent(_size(shape), 0):
            message = f"{shown(x)}, and -1 in {format_shape(wanted)} could be any length; give it as a number"
            raise ShapeError(located(message))
        rest = _quotient(x.shape, shape)
        shape = tuple(rest if unknown else n for n, unknown in zip(shape, is_open, strict=True))
    if same_shape(x.shape, shape):
        return x

    def element(*i: Expr) -> Expr:
        indices: list[Expr] = [ZERO] * x.ndim
        for old, new in _matching_runs(x.shape, shape):
            position = flat_index([i[axis] for axis in new], [shape[axis] for axis in new])
            for axis in old[:0:-1]:
                position, indices[axis] = position // x.shape[axis], position % x.shape[axis]
            if old:
                indices[old[0]] = position
        return x(*indices)

    fits = fold.index(_size(x.shape)) == _size(shape)
    return as_view(require(compute(shape, element, "reshape", tag.INJECTIVE), fits, problem))


def _quotient(dividend: Shape, divisor: Shape) -> Extent:
    """Divide two products, first cancelling equal factors, which may be 0 at the call."""
    above, below = _factors(dividend), []
    for factor in _factors(divisor):
        equal = [position for position, other in enumerate(above) if same_extent(factor, other)]
        if equal:
            del above[equal[0]]
        else:
            below.append(factor)
    return as_extent(fold.product(above) // _size(below), "reshape")


def _factors(shape: Shape) -> list[Extent]:
    """Take apart the extents that are products, as those of merged axes are."""
    found: list[Extent] = []
    for extent in shape:
        is_product = isinstance(extent, Binary) and extent.operator == "*"
        found += _factors(as_shape(extent.operands, "reshape")) if is_product else [extent]  # type: ignore[union-attr]
    return found


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pair up the shortest runs of axes with equal sizes, so that an unchanged axis keeps a plain index."""
    left, right = ([axis for axis, n in enumerate(shape) if not same_extent(n, 1)] for shape in (old, new))
    while left or right:
        sizes = [_size([new[axis] for axis in right[: b + 1]]) for b in range(len(right))]
        matches = (
            (a + 1, b + 1)
            for a in range(len(left))
            for b, size in enumerate(sizes)
            if same_extent(_size([old[axis] for axis in left[: a + 1]]), size)
        )
        a, b = next(matches, (len(left), len(right)))
        yield left[:a], right[:b]
        left, right = left[a:], right[b:]


def copy(x: Tensor) -> Tensor:
    """Return a new tensor with the elements of ``x``, which ``+=`` may then update. It costs nothing."""
    x = as_tensor(x, "the input of copy")
    return compute(x.shape, x.__call__, f"{x.name}_copy", tag.ELEMWISE)


def ravel(x: Tensor) -> Tensor:
    """Return the elements of ``x`` along one axis, in row-major order."""
    return reshape(x, -1)


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Return ``x`` with its axes in the order ``axes``: by default, reversed."""
    x = as_tensor(x, "the input of transpose")
    order = tuple(range(x.ndim))[::-1] if axes is None else several_axes(axes, x)
    if len(order) != x.ndim:
        raise ShapeError(located(f"{shown(x)}, so transpose needs all its {x.ndim} axes, not {axes}"))
    if order == tuple(range(x.ndim)):
        return x
    shape = [x.shape[axis] for axis in order]
    moved = compute(
        shape, lambda *i: x(*(i[order.index(k)] for k in range(x.ndim))), "transpose", tag.INJECTIVE
    )
    return as_view(moved)


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """Return ``x`` with two axes exchanged."""
    x = as_tensor(x, "the input of swapaxes")
    a, b = one_axis(axis1, x), one_axis(axis2, x)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    """Return ``x`` with one axis moved, and the rest in their order."""
    x = as_tensor(x, "the input of moveaxis")
    order = list(range(x.ndim))
    order.insert(one_axis(destination, x), order.pop(one_axis(source, x)))
    return transpose(x, order)


def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """Return ``x`` with new axes of length 1, which stand at ``axis`` in the result."""
    x = as_tensor(x, "the input of expand_dims")
    given = list(axis) if isinstance(axis, Sequence) else [axis]
    added, extents = several_axes(given, x, len(given)), iter(x.shape)
    return reshape(x, [1 if each in added else next(extents) for each in range(x.ndim + len(added))])


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Return ``x`` without the axes ``axis``, of length 1: by default, without all such axes."""
    x = as_tensor(x, "the input of squeeze")
    units = [each for each, extent in enumerate(x.shape) if same_extent(extent, 1)]
    dropped = units if axis is None else several_axes(axis, x)
    for each in dropped:
        if each not in units and not isinstance(x.shape[each], Expr):
            raise ShapeError(located(f"{shown(x)}, so axis {each} cannot be squeezed: its length is not 1"))
    return reshape(x, [extent for each, extent in enumerate(x.shape) if each not in dropped])
