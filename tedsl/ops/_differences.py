"""Differences between neighbours, and distances between all pairs."""

from __future__ import annotations

from typing import Any

from tedsl.errors import ShapeError, located
from tedsl.ir.dtypes import BOOL
from tedsl.lang.tensor import Tensor, same_extent
from tedsl.ops._arguments import as_floating, as_tensor, is_integer, one_axis, replaced, shown
from tedsl.ops._creation import full
from tedsl.ops._joining import concatenate
from tedsl.ops._reductions import norm
from tedsl.ops._shapes import broadcast_to, expand_dims


def diff(x: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """Return ``x[1:] - x[:-1]`` along ``axis``, ``n`` times over, after joining on the two ends."""
    x = as_tensor(x, "the input of diff")
    axis = one_axis(axis, x)
    if not is_integer(n) or n < 0:
        raise ShapeError(located(f"the order of diff must be a Python integer of at least 0, not {n!r}"))

    def end(value: Any) -> Tensor:
        one_step, part = replaced(x.shape, axis, 1), as_tensor(value, "an end of diff")
        if isinstance(value, float) and x.dtype == "float64":
            return full(one_step, value, x.dtype)
        return part if part.ndim else broadcast_to(part, one_step)

    parts = [each if each is x else end(each) for each in (prepend, x, append) if each is not None]
    result, before = concatenate(parts, axis) if n and len(parts) > 1 else x, [slice(None)] * axis
    for _ in range(n):
        later, earlier = result[(*before, slice(1, None))], result[(*before, slice(-1))]
        result = later != earlier if result.dtype == BOOL else later - earlier
    return result


def cdist(x1: Tensor, x2: Tensor, p: Any = 2.0) -> Tensor:
    """Return the ``p``-norm of ``x1[..., i, :] - x2[..., j, :]`` at ``[..., i, j]``."""
    x1, x2 = (as_floating(each, "an input of cdist") for each in (x1, x2))
    if min(x1.ndim, x2.ndim) < 2 or not same_extent(x1.shape[-1], x2.shape[-1]):
        message = f"{shown(x1)} and {shown(x2)}, but cdist needs (..., points, features), with equal features"
        raise ShapeError(located(message))
    if isinstance(p, int | float) and not p >= 0:
        raise ShapeError(located(f"p of cdist must be at least 0, not {p}"))
    return norm(expand_dims(x1, -2) - expand_dims(x2, -3), p, -1)
