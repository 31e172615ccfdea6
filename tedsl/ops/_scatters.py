"""Put elements where indices say. Where several land on one place, they combine, or the last wins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, INDEX
from tedsl.ir.expr import TRUE, Axis, Expr
from tedsl.lang import tag
from tedsl.lang.broadcast import broadcast_read
from tedsl.lang.compute import compute, spatial_axes
from tedsl.lang.declare import as_extent
from tedsl.lang.scatter import scatter
from tedsl.lang.tensor import Extent, Shape, Tensor, format_shape, same_extent, same_shape
from tedsl.ops._arguments import as_indices, as_tensor, inserted, one_axis, replaced, shown
from tedsl.ops._creation import flat_index, full
from tedsl.ops._indexing import Selection, getitem, selection, wrapped
from tedsl.ops._reductions import accumulated
from tedsl.ops._shapes import require, stretches_to


def _segments(operator: str, x: Tensor, segment_ids: Any, num_segments: Extent, name: str) -> Tensor:
    ids = as_indices(segment_ids, f"the segment ids of {name}")
    if not same_shape(ids.shape, x.shape[: ids.ndim]):
        raise ShapeError(
            located(f"{shown(x)} and {shown(ids)}, but {name} needs an id for each of the first rows")
        )
    axes = spatial_axes(x.shape)
    segment = ids(*axes[: ids.ndim])
    shape = (as_extent(num_segments, name), *x.shape[ids.ndim :])
    indices = (fold.index(segment), *axes[ids.ndim :])
    return _accumulate(operator, shape, axes, indices, x(*axes), segment >= 0, name)


def _accumulate(
    operator: str,
    shape: Shape,
    axes: Sequence[Axis],
    indices: Sequence[Expr],
    value: Expr,
    where: Expr,
    name: str,
) -> Tensor:
    """Add floats in float64, as a reduction does, so that a segment's error does not grow with its length."""
    if operator != "+" or value.dtype not in FLOATS or value.dtype == "float64":
        return scatter(operator, shape, axes, indices, value, where, name)
    total = scatter(operator, shape, axes, indices, fold.cast(value, "float64"), where, name)
    return compute(shape, lambda *i: fold.cast(total(*i), value.dtype), name, tag.ELEMWISE)


def segment_sum(x: Tensor, segment_ids: Tensor, num_segments: Extent) -> Tensor:
    """Return the sum of the rows of ``x`` that have each segment's id. A negative id skips its row."""
    return _segments("+", accumulated(x, None, "segment_sum"), segment_ids, num_segments, "segment_sum")


def segment_max(x: Tensor, segment_ids: Tensor, num_segments: Extent) -> Tensor:
    """Like ``segment_sum``, for the maximum, which is the least value if the segment is empty."""
    return _segments(
        "max", as_tensor(x, "the input of segment_max"), segment_ids, num_segments, "segment_max"
    )


def segment_min(x: Tensor, segment_ids: Tensor, num_segments: Extent) -> Tensor:
    """Like ``segment_max``, for the minimum."""
    return _segments(
        "min", as_tensor(x, "the input of segment_min"), segment_ids, num_segments, "segment_min"
    )


def bincount(
    x: Tensor, weights: Tensor | None = None, minlength: Extent | None = None, *, length: Extent | None = None
) -> Tensor:
    """Return how often each of ``range(length)`` occurs in ``x``, or the sum of its weights.

    A shape cannot depend on data, so ``minlength`` means ``length`` too, and any other value is an error.
    """
    x = as_indices(x, "the input of bincount")
    if length is None and minlength is None:
        raise ShapeError(
            located(f"a shape cannot depend on the values of {x.name!r}; give bincount a length=")
        )
    axes = spatial_axes(x.shape)
    value: Expr = fold.index(1)
    if weights is not None:
        weights = accumulated(weights, None, "bincount")
        if not same_shape(weights.shape, x.shape):
            raise ShapeError(located(f"{shown(x)} and {shown(weights)}, but bincount needs them equal"))
        value = weights(*axes)
    shape = (as_extent(minlength if length is None else length, "bincount"),)
    return _accumulate("+", shape, axes, (fold.index(x(*axes)),), value, TRUE, "bincount")


def _updates(values: Any, x: Tensor, shape: Sequence[Extent], operator: str) -> Tensor:
    """Return the values that go into ``x``, which must broadcast to the shape of their places."""
    number = isinstance(values, int | float)
    if x.dtype not in FLOATS and (isinstance(values, float) or getattr(values, "dtype", None) in FLOATS):
        raise DTypeError(
            located(f"{x.name!r} is {x.dtype}, so {operator} takes no floats; convert one with astype")
        )
    given = full((), values, x.dtype) if number else as_tensor(values, f"the values of {operator}")
    if not stretches_to(given.shape, tuple(shape)):
        message = (
            f"{shown(given)}, which does not broadcast to the {format_shape(shape)} places in {x.name!r}"
        )
        raise ShapeError(located(message))
    return given.astype(x.dtype)


def _added(
    x: Tensor, shape: Sequence[Extent], place: Callable[..., Sequence[Expr]], values: Tensor
) -> Tensor:
    axes = spatial_axes(shape)
    operator = "max" if x.dtype == BOOL else "+"
    return x + scatter(operator, x.shape, axes, place(*axes), broadcast_read(values, axes), TRUE, x.name)


def _along_axis(x: Any, indices: Any, values: Any, axis: int, name: str) -> tuple[Any, ...]:
    """Return the checked arguments, the shape of the places, and the function that gives each."""
    x, indices = as_tensor(x, f"the input of {name}"), as_indices(indices, f"the indices of {name}")
    along = one_axis(axis, x)
    shape = replaced(x.shape, along, indices.shape[along]) if indices.ndim == x.ndim else ()
    if not shape or not stretches_to(indices.shape, shape):
        message = f"{shown(x)} and {shown(indices)}, but {name} needs them to match on every axis but {along}"
        raise ShapeError(located(message))

    def place(*i: Expr) -> Sequence[Expr]:
        return replaced(i, along, wrapped(broadcast_read(indices, i), x.shape[along]))

    return x, shape, place, _updates(values, x, shape, name), along


def add_along_axis(x: Tensor, indices: Tensor, values: Any, axis: int = -1) -> Tensor:
    """Like ``put_along_axis``, but add each value to the element at its place."""
    return _added(*_along_axis(x, indices, values, axis, "add_along_axis")[:4])


def put_along_axis(x: Tensor, indices: Tensor, values: Any, axis: int = -1) -> Tensor:
    """Return ``x`` with ``values[i, j]`` at ``[i, indices[i, j]]`` for ``axis=1``, and so on for others."""
    x, shape, place, values, along = _along_axis(x, indices, values, axis, "put_along_axis")
    axes = spatial_axes(shape)
    last = scatter("max", x.shape, axes, place(*axes), axes[along], TRUE, x.name)

    def element(*i: Expr) -> Expr:
        return fold.select(last(*i) >= 0, broadcast_read(values, replaced(i, along, last(*i))), x(*i))

    return compute(x.shape, element, "put_along_axis", tag.INJECTIVE)


class At:
    """``x.at[key]``, whose ``set`` and ``add`` return a new tensor. The key is any that ``x[key]`` takes."""

    def __init__(self, x: Tensor, key: Any = Ellipsis) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> At:
        return At(self._x, key)

    def set(self, values: Any) -> Tensor:
        chosen = selection(self._x, self._key)
        return _replaced(self._x, chosen, _updates(values, self._x, chosen.shape, "set"))

    def add(self, values: Any) -> Tensor:
        chosen = selection(self._x, self._key)
        values = _updates(values, self._x, chosen.shape, "add")
        if not chosen.gathered:
            return _replaced(self._x, chosen, getitem(self._x, self._key) + values)
        return _added(self._x, chosen.shape, chosen.indices, values)


def _replaced(x: Tensor, chosen: Selection, values: Tensor) -> Tensor:
    """Let each element of ``x`` look for the last place that points to it."""
    gathered, inner = chosen.gathered, spatial_axes(chosen.gathered)
    picks = chosen.picked(inner)
    indexed = any(isinstance(pick, Tensor) for pick in chosen.picks.values())
    if indexed:
        shape = tuple(x.shape[axis] for axis in picks)
        last = scatter(
            "max", shape, inner, [*picks.values()], fold.index(flat_index(inner, gathered)), TRUE, x.name
        )
    rest = (*chosen.shape[: chosen.place], *chosen.shape[chosen.place + len(gathered) :])

    def element(*i: Expr) -> Expr:
        outer: list[Any] = [0] * len(rest)
        found = last(*(i[axis] for axis in picks)) if indexed else fold.index(0)
        tests = [found >= 0] if indexed else [i[axis] == pick for axis, pick in picks.items()]
        for axis, (first, step, source) in chosen.slices.items():
            distance = (i[axis] - first) * (1 if step > 0 else -1)
            outer[source] = distance // abs(step)
            if not (step == 1 and same_extent(rest[source], x.shape[axis])):
                tests += [distance >= 0, distance % abs(step) == 0, outer[source] < rest[source]]
        point = inserted(outer, chosen.place, *_unflattened(found, gathered))
        return fold.select(fold.conjunction(tests), broadcast_read(values, [*map(fold.index, point)]), x(*i))

    inside = (
        TRUE if indexed else fold.conjunction((k >= 0) & (k < x.shape[axis]) for axis, k in picks.items())
    )
    result = compute(x.shape, element, f"{x.name}_set", tag.INJECTIVE)
    return require(result, inside, f"{shown(x)}, so an index of `at` is outside its axis")


def _unflattened(position: Expr, shape: Shape) -> list[Expr]:
    indices: list[Expr] = []
    for extent in reversed(shape[1:]):
        indices.insert(0, position % extent)
        position = position // extent
    return [fold.cast(position, INDEX), *indices] if shape else []
