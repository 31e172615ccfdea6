"""Extents that a graph needs equal, but whose formulas differ: take them as equal, and check at the call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tedsl.ir import fold
from tedsl.ir.expr import Expr, Var
from tedsl.ir.walk import post_order, substitute
from tedsl.lang import tag
from tedsl.lang.compute import compute
from tedsl.lang.tensor import Extent, Tensor, same_shape
from tedsl.ops._shapes import require

_SAMPLES = ((2, 3, 5, 7), (7, 4, 3, 6))
"""Small values for the sizes, below limits such as the 512 of ``min(time, 512)``."""


def reconciled(inputs: Sequence[Tensor | None], user: str) -> list[Tensor | None]:
    """Give each computed extent of ``inputs`` the simplest formula at hand that agrees with it on samples."""
    extents = dict.fromkeys(n for x in inputs if x is not None for n in x.shape if isinstance(n, Expr))
    sizes = sorted({size for extent in extents for size in extent.free}, key=lambda size: size.serial)
    points = [dict(zip(sizes, map(fold.index, itertools.cycle(each)), strict=False)) for each in _SAMPLES]

    def sampled(extent: Expr) -> tuple[int, ...]:
        return tuple(int(substitute(extent, point)) for point in points)

    candidates = sorted((*sizes, *extents), key=lambda extent: len(post_order((extent,))))

    def simplest(extent: Extent) -> Extent:
        if isinstance(extent, int | Var):
            return extent
        return next(each for each in candidates if sampled(each) == sampled(extent))

    def resized(x: Tensor) -> Tensor:
        shape = tuple(map(simplest, x.shape))
        if same_shape(shape, x.shape):
            return x
        result = compute(shape, x, x.name, tag.INJECTIVE)
        for old, new in zip(x.shape, shape, strict=True):
            result = require(result, fold.index(old) == new, f"{user} needs {old} to equal {new}")
        return result

    return [None if x is None else resized(x) for x in inputs]
