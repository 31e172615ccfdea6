"""``interpolate``, with the arguments of ``torch.nn.functional``. It resamples one axis after another."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr
from tedsl.lang import reducers
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent, reduce_axis
from tedsl.lang.functions import floor
from tedsl.lang.tensor import Extent, Tensor, same_extent
from tedsl.nn import _pooling
from tedsl.nn._arguments import floats
from tedsl.ops._arguments import as_tensor, replaced, shown
from tedsl.ops._shapes import require

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
"""The spatial axes that each interpolating mode takes. The other modes take one to three."""
_MODES = ("nearest", "nearest-exact", "area", *_RANKS)
_AREAS = (_pooling.adaptive_avg_pool1d, _pooling.adaptive_avg_pool2d, _pooling.adaptive_avg_pool3d)


@dataclass(frozen=True, eq=False)
class _Resize:
    """One axis, from ``length`` to ``count`` elements. ``factor`` is None if it is just their ratio."""

    axis: int
    length: Extent
    count: Extent
    factor: float | None

    def step(self, dtype: str, align_corners: bool = False, may_copy: bool = True) -> Expr:
        """Return the distance between two results, in input elements.

        Most of PyTorch's modes copy an axis whose length stays, whatever the factor.
        """
        if self.factor is not None and not align_corners:
            copies = may_copy and self.factor < 2 and fold.index(self.length) == self.count
            return fold.select(copies, 1, fold.const(1 / self.factor, dtype))
        length, count = (
            fold.cast(fold.index(each - align_corners), dtype) for each in (self.length, self.count)
        )
        return fold.select(count > 0, length / count, 0)

    def clamped(self, index: Expr) -> Expr:
        return fold.maximum(fold.minimum(index, self.length - 1), 0)


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resample the axes of ``(N, C, ...)`` from the third on, to ``size`` or by ``scale_factor``."""
    result = input = as_tensor(input, "the input of interpolate")
    _check_options(input, mode, align_corners, antialias)
    resizes = _resizes(input, size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return _AREAS[len(resizes) - 1](input, [each.count for each in resizes])
    for resize in reversed(resizes):
        if mode in _RANKS:
            result = _weighted(
                floats(result, "the input of interpolate"), resize, mode, bool(align_corners), antialias
            )
        else:
            result = _nearest(result, resize, centred=mode == "nearest-exact")
    filled = fold.conjunction(fold.index(n) > 0 for each in resizes for n in (each.length, each.count))
    return require(result, filled, f"{shown(input)}, but interpolate takes and gives no empty spatial axis")


def _check_options(input: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    problem = None
    if mode not in _MODES:
        problem = f"the mode of interpolate must be one of {', '.join(_MODES)}, not {mode!r}"
    elif input.ndim - 2 not in ((_RANKS[mode],) if mode in _RANKS else (1, 2, 3)):
        problem = (
            f"{shown(input)}, but {mode} takes (N, C) and then {_RANKS.get(mode, '1 to 3')} spatial axes"
        )
    elif align_corners is not None and mode not in _RANKS:
        problem = f"align_corners is only for the modes {', '.join(_RANKS)}; leave it out for {mode}"
    elif antialias and mode not in ("bilinear", "bicubic"):
        problem = f"antialias is only for the modes bilinear and bicubic; leave it out for {mode}"
    if problem:
        raise ShapeError(located(problem))


def _resizes(input: Tensor, size: Any, scale_factor: Any, recompute: bool) -> list[_Resize]:
    if (size is None) == (scale_factor is None):
        raise ShapeError(located("interpolate takes either size or scale_factor"))
    given, lengths = scale_factor if size is None else size, input.shape[2:]
    values = tuple(given) if isinstance(given, tuple | list) else (given,) * len(lengths)
    if len(values) != len(lengths):
        raise ShapeError(
            located(f"{shown(input)}, so interpolate needs {len(lengths)} sizes or factors, not {given}")
        )
    resizes = []
    for axis, (length, value) in enumerate(zip(lengths, values, strict=True), 2):
        count = as_extent(value, "interpolate") if scale_factor is None else _scaled(length, value)
        resizes.append(
            _Resize(axis, length, count, None if recompute or scale_factor is None else float(value))
        )
    return resizes


def _scaled(length: Extent, factor: Any) -> Extent:
    if not isinstance(factor, numbers.Real) or not 0 < float(factor) < 2**31:
        raise ShapeError(
            located(
                f"scale_factor of interpolate sets a shape, so it must be a positive Python number, "
                f"not {factor!r}"
            )
        )
    if isinstance(length, int):
        return math.floor(length * float(factor))
    ratio = Fraction(float(factor)).limit_denominator(2**20)
    return as_extent(length * ratio.numerator // ratio.denominator, "interpolate")


def _nearest(x: Tensor, resize: _Resize, centred: bool) -> Tensor:
    axis, length, count, factor = resize.axis, resize.length, resize.count, resize.factor
    if factor is None and isinstance(length, int) and isinstance(count, int) and length:
        factor = count / length

    def source(p: Expr) -> Expr:
        # PyTorch rounds to float32, and so at times picks the element before the exact one.
        if factor and factor.is_integer() and (centred or float(np.float32(1 / factor)) >= 1 / factor):
            return p // int(factor)
        step = resize.step("float32")
        place = fold.cast(p, "float32") * step
        if centred:
            place = fold.cast((fold.cast(p, "float64") + 0.5) * step - 0.5, "float32") + 0.5
        return resize.clamped(fold.cast(place, INDEX))

    return compute(
        replaced(x.shape, axis, count), lambda *i: x(*replaced(i, axis, source(i[axis]))), "nearest"
    )


def _triangle(distance: Expr) -> Expr:
    return fold.maximum(1 - distance, 0)


def _cubic(slope: float) -> Callable[[Expr], Expr]:
    """Keys's kernel, which has that slope at a distance of 1."""

    def kernel(d: Expr) -> Expr:
        near, far = ((slope + 2) * d - (slope + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * slope
        return fold.select(d < 1, near, fold.select(d < 2, far, 0))

    return kernel


def _weighted(x: Tensor, resize: _Resize, mode: str, align_corners: bool, antialias: bool) -> Tensor:
    """Sum each result's neighbours, weighted by a kernel of their distance."""
    axis, length, count = resize.axis, resize.length, resize.count
    if same_extent(length, count) and resize.factor in (None, 1):
        return x
    radius, kernel = (2, _cubic(-0.5 if antialias else -0.75)) if mode == "bicubic" else (1, _triangle)
    step = resize.step("float64", align_corners, may_copy=antialias or mode != "bicubic")
    # Against aliasing, the kernel is stretched to the step, cut off at the edges and normalised.
    stretch = fold.maximum(step, 1) if antialias else fold.const(1, "float64")
    taps = as_extent(2 * radius * _most_stretch(resize, align_corners) + 1, mode) if antialias else 2 * radius

    def centre(p: Expr) -> Expr:
        place = fold.cast(p, "float64")
        return place * step if align_corners and not antialias else (place + 0.5) * step - 0.5

    def first(p: Expr) -> Expr:
        return fold.cast(floor(centre(p) - radius * stretch), INDEX) + 1

    def weight(p: Expr, k: Expr) -> Expr:
        index = first(p) + k
        value = kernel(abs(fold.cast(index, "float64") - centre(p)) / stretch)
        return fold.select((index >= 0) & (index < length), value, 0) if antialias else value

    tap = reduce_axis((0, taps), "k")

    def normalised(p: Expr, k: Expr) -> Expr:
        total = reducers.sum(weight(p, tap), axis=tap) if antialias else 1
        return fold.cast(weight(p, k) / total, x.dtype)

    weights, starts = (
        compute((count, taps), normalised, f"{mode}_weights"),
        compute((count,), first, f"{mode}_starts"),
    )

    def element(*i: Expr) -> Expr:
        share = weights(i[axis], tap)
        term = share * x(*replaced(i, axis, resize.clamped(starts(i[axis]) + tap)))
        return reducers.sum(term, axis=tap, where=share != 0 if antialias else None)

    return compute(replaced(x.shape, axis, count), element, mode)


def _most_stretch(resize: _Resize, align_corners: bool) -> Any:
    if resize.factor is not None and not align_corners:
        return math.ceil(1 / resize.factor)
    divisor = fold.maximum(resize.count - align_corners, 1)
    return fold.maximum(fold.ceil_divide(fold.index(resize.length), divisor), 1)
