"""Operators that join, split, pad and repeat tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import promote
from tedsl.ir.expr import Expr
from tedsl.lang import tag
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent, as_shape, const
from tedsl.lang.tensor import Extent, Tensor, as_scalar, as_view, same_extent, same_shape
from tedsl.ops._arguments import (
    Axes,
    as_tensor,
    inserted,
    is_integer,
    one_axis,
    replaced,
    several_axes,
    shown,
)
from tedsl.ops._indexing import getitem
from tedsl.ops._shapes import ravel, require, reshape


def _parts(tensors: Any, operator: str) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise DTypeError(located(f"{operator} takes a list of tensors, not {type(tensors).__name__}"))
    if not tensors:
        raise ShapeError(located(f"{operator} needs at least one tensor"))
    parts = [as_tensor(each, f"an input of {operator}") for each in tensors]
    dtype = functools.reduce(promote, (part.dtype for part in parts))
    return [part.astype(dtype) for part in parts]


def _choose(position: Expr, starts: Sequence[Extent], values: Sequence[Expr]) -> Expr:
    """Return the last of ``values`` whose start is not after ``position``, by bisection."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    earlier = _choose(position, starts[:half], values[:half])
    return fold.select(position < starts[half], earlier, _choose(position, starts[half:], values[half:]))


def concatenate(tensors: Sequence[Tensor], axis: int | None = 0) -> Tensor:
    """Return ``tensors`` joined along an axis that they have, or for None all their elements in a row."""
    parts = _parts(tensors, "concatenate")
    if axis is None:
        return concatenate([ravel(part) for part in parts])
    first, axis = parts[0], one_axis(axis, parts[0])
    for part in parts:
        if part.ndim != first.ndim or not same_shape(replaced(part.shape, axis), replaced(first.shape, axis)):
            message = (
                f"{shown(first)} and {shown(part)}, but to concatenate they may differ only on axis {axis}"
            )
            raise ShapeError(located(message))
    parts = [part for part in parts if not same_extent(part.shape[axis], 0)] or [first]
    *starts, end = itertools.accumulate((part.shape[axis] for part in parts), initial=0)

    def element(*i: Expr) -> Expr:
        values = [
            part(*replaced(i, axis, i[axis] - start)) for part, start in zip(parts, starts, strict=True)
        ]
        return _choose(i[axis], starts, values)

    return compute(replaced(first.shape, axis, end), element, "concatenate", tag.INJECTIVE)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Return ``tensors``, of one shape, joined along a new axis."""
    parts = _parts(tensors, "stack")
    first, axis = parts[0], one_axis(axis, parts[0], added=1)
    for part in parts:
        if not same_shape(part.shape, first.shape):
            raise ShapeError(located(f"{shown(first)} and {shown(part)}, but to stack they need one shape"))

    def element(*i: Expr) -> Expr:
        return _choose(i[axis], range(len(parts)), [part(*replaced(i, axis)) for part in parts])

    return compute(inserted(first.shape, axis, len(parts)), element, "stack", tag.INJECTIVE)


def split(x: Tensor, indices_or_sections: int | Sequence[Extent], axis: int = 0) -> list[Tensor]:
    """Return ``x`` cut along ``axis``: into that many equal parts, or before each of a list of indices."""
    x = as_tensor(x, "the input of split")
    axis = one_axis(axis, x)
    if isinstance(indices_or_sections, Sequence):
        cuts = itertools.pairwise((None, *indices_or_sections, None))
        return [getitem(x, (*[slice(None)] * axis, slice(*cut))) for cut in cuts]
    sections = indices_or_sections
    if not is_integer(sections) or sections < 1:
        raise ShapeError(located(f"split needs a positive count or a list of indices, not {sections!r}"))
    length = x.shape[axis] // sections
    problem = f"{shown(x)}, so axis {axis} does not split into {sections} equal parts; list the indices"

    def part(start: Extent) -> Tensor:
        shape = replaced(x.shape, axis, length)
        piece = compute(shape, lambda *i: x(*replaced(i, axis, i[axis] + start)), "split", tag.INJECTIVE)
        return as_view(require(piece, x.shape[axis] % sections == 0, problem))

    return [part(length * section) for section in range(sections)]


def _reflect(index: Expr, extent: Extent) -> Expr:
    period = fold.maximum(2 * extent - 2, 1)
    return fold.select(index % period < extent, index % period, period - index % period)


def _mirror(index: Expr, extent: Extent) -> Expr:
    place = index % (2 * extent)
    return fold.select(place < extent, place, 2 * extent - 1 - place)


_EXTENSIONS: dict[str, Callable[[Expr, Extent], Expr]] = {
    "constant": lambda index, _: index,
    "edge": lambda index, extent: fold.minimum(fold.maximum(index, 0), extent - 1),
    "reflect": _reflect,
    "symmetric": _mirror,
    "wrap": lambda index, extent: index % extent,
}


def _pad_widths(x: Tensor, given: Any) -> list[tuple[Extent, ...]]:
    nested = isinstance(given, tuple | list) and all(isinstance(each, tuple | list) for each in given)
    pairs = [as_shape(each, "the widths of pad") for each in (given if nested else [given])]
    if len(pairs) not in (1, x.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        message = (
            f"{shown(x)}, so pad needs one width, one pair, or {x.ndim} pairs (before, after), not {given}"
        )
        raise ShapeError(located(message))
    return [(pair[0], pair[-1]) for pair in (pairs * x.ndim if len(pairs) == 1 else pairs)]


def pad(x: Tensor, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """Return ``x`` extended by ``(before, after)`` elements along each axis.

    ``mode`` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    x = as_tensor(x, "the input of pad")
    if mode not in _EXTENSIONS:
        raise ShapeError(located(f"the mode of pad must be one of {', '.join(_EXTENSIONS)}, not {mode!r}"))
    widths = _pad_widths(x, pad_width)
    padded = [axis for axis, pair in enumerate(widths) if not same_shape(pair, (0, 0))]

    def element(*i: Expr) -> Expr:
        indices = list(i)
        for axis in padded:
            indices[axis] = _EXTENSIONS[mode](i[axis] - widths[axis][0], x.shape[axis])
        if mode != "constant":
            return x(*indices)
        inside = fold.conjunction((indices[axis] >= 0) & (indices[axis] < x.shape[axis]) for axis in padded)
        return fold.select(inside, x(*indices), const(as_scalar(constant_values), x.dtype))

    shape = [before + extent + after for extent, (before, after) in zip(x.shape, widths, strict=True)]
    result = compute(shape, element, "pad", tag.INJECTIVE)
    for axis in padded if mode != "constant" else ():
        result = require(result, x.shape[axis] > 0, f"{shown(x)}, so axis {axis} has no elements to pad with")
    return result


def tile(x: Tensor, reps: Any) -> Tensor:
    """Return ``x`` repeated whole, ``reps`` times along each of the last axes."""
    x, reps = as_tensor(x, "the input of tile"), as_shape(reps, "the counts of tile")
    x = reshape(x, (*[1] * (len(reps) - x.ndim), *x.shape))
    reps = (*[1] * (x.ndim - len(reps)), *reps)
    # Broadcasting and then merging axes leaves a gradient that is a plain sum.
    spread = [extent for pair in zip(reps, x.shape, strict=True) for extent in pair]
    copies = compute(spread, lambda *i: x(*i[1::2]), "tile", tag.BROADCAST)
    return reshape(copies, [count * extent for count, extent in zip(reps, x.shape, strict=True)])


def repeat(x: Tensor, repeats: Extent, axis: int | None = None) -> Tensor:
    """Return ``x`` with each element ``repeats`` times in a row, along ``axis`` or over all elements."""
    x, repeats = as_tensor(x, "the input of repeat"), as_extent(repeats, "the count of repeat")
    x, along = (ravel(x), 0) if axis is None else (x, one_axis(axis, x))
    spread = inserted(x.shape, along + 1, repeats)
    copies = compute(spread, lambda *i: x(*replaced(i, along + 1)), "repeat", tag.BROADCAST)
    return reshape(copies, replaced(x.shape, along, x.shape[along] * repeats))


def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """Return ``x`` reversed along ``axis``: by default, along every axis."""
    x = as_tensor(x, "the input of flip")
    axes = several_axes(axis, x)
    return getitem(x, tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim)))


def roll(x: Tensor, shift: Extent, axis: int | None = None) -> Tensor:
    """Return ``x`` moved ``shift`` places along ``axis``, with what falls off one end at the other."""
    x = as_tensor(x, "the input of roll")
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), x.shape)
    along = one_axis(axis, x)

    def element(*i: Expr) -> Expr:
        return x(*replaced(i, along, (i[along] - shift) % x.shape[along]))

    return compute(x.shape, element, "roll", tag.INJECTIVE)
