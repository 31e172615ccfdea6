"""Sorting and searching. Equal elements keep their order, and NaN counts as the greatest value."""

from __future__ import annotations

import math
from typing import Any

from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Expr
from tedsl.lang import tag
from tedsl.lang.broadcast import broadcast_read
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent
from tedsl.lang.sort import LONGEST_ROW_BITS, check_length, sorting_order
from tedsl.lang.tensor import Extent, Tensor, same_shape
from tedsl.ops._arguments import (
    Axes,
    as_floating,
    as_tensor,
    check_keepdims,
    one_axis,
    replaced,
    several_axes,
    shown,
)
from tedsl.ops._reductions import count
from tedsl.ops._shapes import expand_dims, moveaxis, ravel, require, reshape, transpose


def _along(x: Any, axis: int | None, operator: str) -> tuple[Tensor, int]:
    x = as_tensor(x, f"the input of {operator}")
    return (ravel(x), 0) if axis is None else (x, one_axis(axis, x))


def _first(x: Tensor, axis: int, k: Extent, descending: Any, name: str) -> tuple[Tensor, Tensor]:
    """Return the first ``k`` elements in sorted order, and their positions."""
    if not isinstance(descending, bool | int):
        raise ShapeError(located(f"the direction of {name} must be True or False, not {descending!r}"))
    order = sorting_order(x, axis, k, bool(descending), f"{name}_order")
    order = order if axis == x.ndim - 1 else moveaxis(order, -1, axis)

    def element(*i: Expr) -> Expr:
        return x(*replaced(i, axis, order(*i)))

    return compute(order.shape, element, name, tag.INJECTIVE), order


def sort(x: Tensor, axis: int | None = -1, descending: bool = False) -> Tensor:
    """Return ``x`` sorted along ``axis``, or with None all its elements."""
    x, axis = _along(x, axis, "sort")
    return _first(x, axis, x.shape[axis], descending, "sort")[0]


def argsort(x: Tensor, axis: int | None = -1, descending: bool = False) -> Tensor:
    """Return the positions, as int64, that would sort ``x`` along ``axis``."""
    x, axis = _along(x, axis, "argsort")
    return _first(x, axis, x.shape[axis], descending, "argsort")[1]


def top_k(x: Tensor, k: Extent, axis: int | None = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the ``k`` greatest elements along ``axis``, the greatest first, and their positions."""
    x, axis = _along(x, axis, "top_k")
    return _first(x, axis, as_extent(k, "top_k"), largest, "top_k")


def median(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the middle element, or the mean of the middle two. It is NaN if one is, or there is none."""
    x = as_floating(x, "the input of median")
    check_keepdims(keepdims, "median")
    axes, length = several_axes(axis, x), count(x, axis)
    moved = transpose(x, [*(each for each in range(x.ndim) if each not in axes), *axes])
    ordered = sort(reshape(moved, (*moved.shape[: x.ndim - len(axes)], length)))

    def middle(*i: Expr) -> Expr:
        low, high, last = (ordered(*i, place) for place in ((length - 1) // 2, length // 2, length - 1))
        mean = fold.select(length % 2 == 1, low, low / 2 + high / 2)
        return fold.select(length > 0, fold.select(last == last, mean, last), fold.const(math.nan, x.dtype))

    result = compute(ordered.shape[:-1], middle, "median")
    return expand_dims(result, axes) if keepdims else result


def searchsorted(a: Tensor, v: Tensor, side: str = "left") -> Tensor:
    """Return how many elements of the sorted last axis of ``a`` precede each of ``v``.

    With ``side="right"``, equal ones do too. Unless ``a`` has one axis, each of its rows serves one of ``v``.
    """
    a = as_tensor(a, "the sorted input of searchsorted")
    number = isinstance(v, fold.SCALAR_TYPES)
    values = as_tensor(v, "the values of searchsorted")
    if side not in ("left", "right"):
        raise ShapeError(located(f'the side of searchsorted must be "left" or "right", not {side!r}'))
    if not a.ndim or (a.ndim > 1 and not same_shape(a.shape[:-1], values.shape[:-1])):
        raise ShapeError(
            located(
                f"{shown(a)} and {shown(values)}, but searchsorted needs the first to have one axis, or both "
                "to be equal on all axes but the last"
            )
        )
    length = fold.index(a.shape[-1])

    def precedes(element: Expr, value: Any) -> Expr:
        element, value = fold.unify(element, value, widen=True)
        is_nan = element.dtype in FLOATS and value != value
        return (
            (element <= value) | is_nan
            if side == "right"
            else (element < value) | (is_nan & (element == element))
        )

    def search(*i: Expr) -> Expr:
        value = v if number else broadcast_read(values, i)
        known: Expr = fold.const(0, "uint32")
        # One bit of the answer a step. The steps that are too long for the row fold away or are masked.
        for step in (2**bit for bit in reversed(range(LONGEST_ROW_BITS))):
            probe = a(*i[: a.ndim - 1], fold.minimum(fold.index(known + (step - 1)), length - 1))
            known = fold.select(
                step <= length, fold.select(precedes(probe, value), known + step, known), known
            )
        return fold.minimum(fold.index(known), length)

    return require(compute(values.shape, search, "searchsorted"), *check_length(a, -1, "searchsorted"))
