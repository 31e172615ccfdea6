"""Gathers, scatters and boolean masks. A kernel that meets a bad index leaves the error to PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import ops
from tedsl.autodiff.controls import Redirect, copy, stop_gradient
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, INTEGERS
from tedsl.ir.expr import Expr
from tedsl.lang.broadcast import broadcast_read, broadcast_shape
from tedsl.lang.compute import compute, spatial_axes
from tedsl.lang.scatter import scatter
from tedsl.lang.tensor import Shape, Tensor, same_extent, same_shape
from tedsl.ops._arguments import replaced
from tedsl.ops._creation import flat_index
from tedsl.ops._indexing import wrapped
from tedsl.torch.backend.operators.reductions import picked
from tedsl.torch.backend.operators.table import Masking, Result, converted, lowers, require, widened

Target = Callable[[Sequence[Expr]], Sequence[Expr]]
"""Gives the element that a point of a scatter writes."""


@lowers("gather", Masking.ALONG)
def _gather(out: Result, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    require(not sparse_grad, "its gradient is sparse")
    return picked(x, dim % x.ndim, index)


@lowers("index_select")
def _index_select(out: Result, x: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, index = dim % x.ndim, ops.ravel(index)
    return compute(out.shape, lambda *i: x(*replaced(i, axis, index(i[axis]))), "index_select")


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (BOOL, "uint8")


def _selected(out: Result, x: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype == BOOL and same_shape(mask.shape, x.shape[: mask.ndim]), "its mask is broadcast")
    if x.dtype in INTEGERS:  # A label that is masked out may be no valid index.
        x = ops.where(_leading(mask, x), x, 0)
    out.mask = ops.ravel(mask)
    return ops.reshape(x, out.shape)


def _leading(mask: Tensor, like: Tensor) -> Tensor:
    return ops.reshape(mask, (*mask.shape, *[1] * (like.ndim - mask.ndim)))


@lowers("index.Tensor", Masking.SELECTS)
def _index(out: Result, x: Tensor, indices: Sequence[Any]) -> Tensor:
    if any(map(_is_mask, indices)):
        require(len(indices) == 1, "it mixes a mask with other indices")
        return _selected(out, x, *indices)
    return x[(*(slice(None) if each is None else each for each in indices), ...)]


@lowers("masked_select", Masking.SELECTS)
def _masked_select(out: Result, x: Tensor, mask: Tensor) -> Tensor:
    require(mask.ndim == x.ndim, "its mask is broadcast")
    return _selected(out, x, mask)


@lowers("one_hot")
def _one_hot(out: Result, tensor: Tensor, num_classes: Any = -1) -> Tensor:
    require(not isinstance(num_classes, int) or num_classes > 0, "its number of classes depends on data")
    out.checks.append((tensor >= 0) & (tensor < out.shape[-1]))
    return ops.one_hot(tensor, out.shape[-1], dtype=out.dtype)


def _written(out: Result, x: Tensor, domain: Shape, target: Target, source: Any, adds: bool) -> Tensor:
    """Write or add ``source``, which broadcasts to ``domain``, at the target of each of its points."""
    points = spatial_axes(domain)
    indices = [fold.index(each) for each in target(points)]
    source = converted(source, out.dtype)

    def value(point: Sequence[Expr]) -> Expr:
        return broadcast_read(source, point) if isinstance(source, Tensor) else source

    free = [axis for axis, n in enumerate(domain) if not same_extent(n, 1)]
    bare: dict[int, Any] = {
        k: next((a for a, index in enumerate(indices) if index is points[k]), None) for k in free
    }
    if None not in bare.values():
        # An element's position tells the one point that may write it, so no scatter is needed.
        def inside(*point: Expr) -> Expr:
            pairs = zip(map(fold.index, target(point)), x.shape, strict=True)
            return fold.conjunction((index >= 0) & (index < n) for index, n in pairs)

        def element(*i: Expr) -> Expr:
            point = [i[bare[k]] if k in bare else fold.index(0) for k in range(len(domain))]
            pairs = [(i[a], index) for a, index in enumerate(target(point)) if a not in bare.values()]
            hit = fold.conjunction(own == fold.index(index) for own, index in pairs)
            new = fold.select(hit, x(*i) + value(point) if adds else value(point), x(*i))
            shorter = [k for k in free if not same_extent(domain[k], x.shape[bare[k]])]
            return fold.select(fold.conjunction(point[k] < domain[k] for k in shorter), new, x(*i))

        out.checks.append(compute(domain, inside, "inside"))
        return compute(x.shape, element, "scatter")
    require(out.dtype != BOOL or not adds, "it adds booleans")
    if adds:
        return widened(x) + widened(scatter("+", x.shape, points, indices, value(points)))
    # Of several writes to one element the last stands, but PyTorch gives each of them its gradient.
    last = scatter("max", x.shape, points, indices, flat_index(points, domain))
    if isinstance(source, Tensor):
        flat = ops.ravel(ops.broadcast_to(stop_gradient(source), domain))
        new = compute(x.shape, lambda *i: flat(fold.maximum(last(*i), 0)), "scattered")
        if source.dtype in FLOATS:
            new = copy(new, Redirect(scatter("+", x.shape, points, indices, value(points))))
    return ops.where(last >= 0, new if isinstance(source, Tensor) else source, x)


def _scatter(out: Result, x: Tensor, dim: int, index: Tensor, source: Any, adds: bool = False) -> Tensor:
    if isinstance(source, Tensor) and not same_shape(source.shape, index.shape):
        source = compute(index.shape, source, "slice")
    return _written(out, x, index.shape, lambda i: replaced(i, dim % x.ndim, index(*i)), source, adds)


lowers("scatter.src,value")(_scatter)
lowers("scatter_add")(lambda out, x, dim, index, source: _scatter(out, x, dim, index, source, True))


@lowers("index_add")
def _index_add(out: Result, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    axis, index = dim % x.ndim, ops.ravel(index)
    source = source if isinstance(alpha, int) and alpha == 1 else source * converted(alpha, source.dtype)
    return _written(out, x, source.shape, lambda i: replaced(i, axis, index(i[axis])), source, True)


@lowers("index_fill.int_Scalar")
def _index_fill(out: Result, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    axis, index = dim % x.ndim, ops.ravel(index)

    def target(i: Sequence[Expr]) -> Sequence[Expr]:
        return replaced(i, axis, wrapped(index(i[axis]), x.shape[axis]))

    return _written(out, x, tuple(replaced(x.shape, axis, index.shape[0])), target, value, False)


@lowers("index_put", Masking.REDUCES)
def _index_put(
    out: Result, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    given = [axis for axis, each in enumerate(indices) if each is not None]
    if any(map(_is_mask, indices)):
        require(len(given) == 1, "it mixes a mask with other indices")
        return _put_masked(out, x, given[0], indices[given[0]], values, accumulate)
    require(out.mask is None, "it takes the elements that a mask selects")
    picked_shape = broadcast_shape([indices[axis] for axis in given])
    place = given[0] if given[-1] - given[0] < len(given) else 0
    others = [n for axis, n in enumerate(x.shape) if axis not in given]

    def target(i: Sequence[Expr]) -> list[Expr]:
        inner, outer = (
            i[place : place + len(picked_shape)],
            iter((*i[:place], *i[place + len(picked_shape) :])),
        )
        return [
            wrapped(broadcast_read(indices[axis], inner), n) if axis in given else next(outer)
            for axis, n in enumerate(x.shape)
        ]

    domain = (*others[:place], *picked_shape, *others[place:])
    require(values.ndim <= len(domain), "its values have more axes than their place")
    return _written(out, x, domain, target, values, accumulate)


def _put_masked(out: Result, x: Tensor, axis: int, mask: Any, values: Tensor, accumulate: bool) -> Tensor:
    rest = x.shape[axis + mask.ndim :]
    require(
        mask.dtype == BOOL and same_shape(mask.shape, x.shape[axis:][: mask.ndim]), "its mask is broadcast"
    )
    if out.mask is not None:
        fits = out.mask_matches and out.masked == [False, False, True] and values.ndim == 1 + len(rest)
        require(fits and not axis, "its values were selected by another mask")
        values = ops.reshape(values, (*mask.shape, *values.shape[1:]))
    elif values.ndim > len(rest):
        leading = values.shape[: values.ndim - len(rest)]
        require(same_extent(math.prod(leading), 1), "it has a value for each element that a mask selects")
        values = ops.reshape(values, values.shape[len(leading) :])
    values = converted(values, out.dtype)
    return ops.where(
        ops.reshape(mask, (*mask.shape, *[1] * len(rest))), x + values if accumulate else values, x
    )
