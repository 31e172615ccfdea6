"""Reductions over some or all axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, INDEX
from tedsl.ir.expr import Expr
from tedsl.lang import reducers, tag
from tedsl.lang.broadcast import elementwise
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent, max_value, min_value, reduce_axis
from tedsl.lang.functions import sqrt
from tedsl.lang.tensor import Extent, Tensor, same_extent
from tedsl.ops._arguments import Axes, as_floating, as_tensor, check_keepdims, one_axis, several_axes, shown
from tedsl.ops._creation import flat_index


def reduce_over(
    reducer: reducers.CommReducer,
    element: Callable[..., Any],
    shape: Sequence[Extent],
    axes: Sequence[int],
    keepdims: bool,
    name: str,
) -> Any:
    """Reduce ``element(i, j, ...)``, which is defined on ``shape``, over ``axes``."""
    check_keepdims(keepdims, name)
    kept = [axis for axis in range(len(shape)) if keepdims or axis not in axes]
    reduced = {
        axis: reduce_axis((0, shape[axis]), f"k{axis}" if len(axes) > 1 else "k") for axis in sorted(axes)
    }

    def formula(*outer: Expr) -> Any:
        indices = dict(zip(kept, outer, strict=True)) | reduced
        value = element(*(indices[axis] for axis in range(len(shape))))
        return reducer(value, axis=list(reduced.values())) if reduced else value

    extents = [1 if axis in axes else shape[axis] for axis in kept]
    return compute(extents, formula, name, tag.COMM_REDUCE if reduced else tag.ELEMWISE)


def _reduce(reducer: reducers.CommReducer, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return reduce_over(reducer, x, x.shape, several_axes(axis, x), keepdims, reducer.name)


def accumulated(x: Any, dtype: Any, operator: str) -> Tensor:
    """Return ``x`` in the type that its sums and products take: narrow integers become int64."""
    x = as_tensor(x, f"the input of {operator}")
    if dtype is not None:
        return x.astype(dtype)
    return x if x.dtype in (*FLOATS, "uint64") else x.astype(INDEX)


def _not_empty(x: Any, axis: Axes, operator: str) -> Tensor:
    x = as_tensor(x, f"the input of {operator}")
    for each in several_axes(axis, x):
        if same_extent(x.shape[each], 0):
            raise ShapeError(
                located(f"{shown(x)}, so it has no {operator} along axis {each}, which is empty")
            )
    return x


def count(x: Tensor, axis: Axes = None) -> Extent:
    """Return how many elements a reduction over ``axis`` takes in."""
    return as_extent(fold.product(x.shape[each] for each in several_axes(axis, x)), x.name)


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None) -> Tensor:
    """Return the sum over ``axis``. Integers and booleans are added as int64."""
    x = accumulated(x, dtype, "sum")
    return _reduce(reducers.sum, x, axis, keepdims).astype(x.dtype)


def prod(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None) -> Tensor:
    """Return the product over ``axis``. Integers and booleans are multiplied as int64."""
    x = accumulated(x, dtype, "prod")
    return _reduce(reducers.prod, x, axis, keepdims).astype(x.dtype)


def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the greatest element, or NaN if there is one. Ties share the gradient evenly."""
    return _reduce(reducers.max, _not_empty(x, axis, "max"), axis, keepdims)


def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the least element, or NaN if there is one. Ties share the gradient evenly."""
    return _reduce(reducers.min, _not_empty(x, axis, "min"), axis, keepdims)


def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether some element is not zero."""
    return _reduce(reducers.max, as_tensor(x, "the input of any").astype(BOOL), axis, keepdims)


def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether no element is zero."""
    return _reduce(reducers.min, as_tensor(x, "the input of all").astype(BOOL), axis, keepdims)


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None) -> Tensor:
    """Return ``sum(x) / n`` over ``axis``, which is NaN for no elements."""
    x = as_floating(x if dtype is None else accumulated(x, dtype, "mean"), "the input of mean")
    result = elementwise(lambda total: total / count(x, axis), sum(x, axis, keepdims), name="mean")
    return result if dtype is None else result.astype(dtype)


def var(x: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: Any = 0) -> Tensor:
    """Return ``sum((x - mean(x)) ** 2) / (n - ddof)`` over ``axis``."""
    x = as_floating(x, "the input of var")
    squares = sum((x - mean(x, axis, keepdims=True)) ** 2, axis, keepdims)

    def formula(total: Expr, ddof: Any) -> Expr:
        return total / fold.maximum(fold.cast(fold.index(count(x, axis)), total.dtype) - ddof, 0)

    return elementwise(formula, squares, ddof, name="var")


def std(x: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: Any = 0) -> Tensor:
    """Return ``sqrt(var(x))``. Where that is 0, so is the gradient."""
    return _root(var(x, axis, keepdims, ddof=ddof), sqrt, "std")


def _root(x: Tensor, root: Callable[..., Expr], name: str, *options: Any) -> Tensor:
    # The slope of a root is infinite at 0, where PyTorch takes the subgradient 0.
    return elementwise(lambda x, *rest: fold.select(x == 0, 0, root(x, *rest)), x, *options, name=name)


def norm(x: Tensor, ord: Any = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the vector norm ``sum(|x| ** ord) ** (1 / ord)``. Where that is 0, so is the gradient."""
    x = as_floating(x, "the input of norm")
    ord = 2 if ord is None else ord
    if not isinstance(ord, (Tensor, *fold.SCALAR_TYPES)):
        raise DTypeError(located(f"norm is a vector norm, so its order must be a number, not {ord!r}"))
    special: dict[Any, Callable[[], Tensor]] = {
        0: lambda: sum(x != 0, axis, keepdims, dtype=x.dtype),
        1: lambda: sum(abs(x), axis, keepdims),
        2: lambda: _root(sum(x * x, axis, keepdims), sqrt, "norm"),
        float("inf"): lambda: max(abs(x), axis, keepdims),
        float("-inf"): lambda: min(abs(x), axis, keepdims),
    }

    def general() -> Tensor:
        powers = elementwise(
            lambda x, p: fold.select((x == 0) & (p > 0), 0, abs(x) ** p), x, ord, name="powers"
        )

        def root(total: Expr, p: Any) -> Expr:
            return fold.select((total == math.inf) & (p < 0), 0, total ** (1 / p))

        return _root(sum(powers, axis, keepdims), root, "norm", ord)

    if not isinstance(ord, Expr | Tensor):
        return special.get(ord, general)()
    # A run-time order may turn out to be one for which the general formula does not hold.
    result = general()
    for order in (0, float("inf"), float("-inf")):
        result = elementwise(fold.select, ord == order, special[order](), result, name="norm")
    return result


def _first_extreme(name: str, beats: Callable[[Expr, Expr], Expr], worst: Callable[[str], Expr]) -> Any:
    def combine(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
        (i, x), (j, y) = a, b
        wins = beats(x, y) | ((x != x) & (y == y))
        ties = (x == y) | ((x != x) & (y != y))
        first = wins | (ties & (i < j))
        return fold.select(first, i, j), fold.select(first, x, y)

    return reducers.comm_reducer(combine, lambda index, value: (max_value(index), worst(value)), name)


_ARGMAX = _first_extreme("argmax", lambda x, y: x > y, min_value)
_ARGMIN = _first_extreme("argmin", lambda x, y: x < y, max_value)


def _position(reducer: reducers.CommReducer, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    x = _not_empty(x, axis, reducer.name)
    axes = range(x.ndim) if axis is None else [one_axis(axis, x)]

    def element(*i: Expr) -> tuple[Expr, Expr]:
        return flat_index([i[each] for each in axes], [x.shape[each] for each in axes]), x(*i)

    return reduce_over(reducer, element, x.shape, axes, keepdims, reducer.name)[0]


def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the position of the first maximum, or of the first NaN, as int64."""
    return _position(_ARGMAX, x, axis, keepdims)


def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the position of the first minimum, or of the first NaN, as int64."""
    return _position(_ARGMIN, x, axis, keepdims)
