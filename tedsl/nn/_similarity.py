"""The structural similarity of images."""

from __future__ import annotations

from typing import Any

from tedsl import ops
from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang import reducers
from tedsl.lang.compute import compute
from tedsl.lang.declare import reduce_axis
from tedsl.lang.tensor import Tensor
from tedsl.nn._arguments import floats, matching, option
from tedsl.nn._reduction import reduced
from tedsl.nn._windows import fitting, per_axis, sliding
from tedsl.ops._arguments import replaced, shown


def ssim(
    input: Tensor,
    target: Tensor,
    data_range: Any = 1.0,
    window_size: int = 11,
    sigma: Any = 1.5,
    k1: Any = 0.01,
    k2: Any = 0.03,
    reduction: str = "mean",
) -> Tensor:
    """Return the SSIM of ``(N, C, ...)`` images, which is 1 where they are equal. The loss is ``1 - ssim``.

    The means, variances and covariance are weighted by a Gaussian window, at each place where it fits.
    """
    x, y = matching(input, floats(target, "the target of ssim"), "ssim")
    if not 3 <= x.ndim <= 5:
        raise ShapeError(located(f"{shown(x)}, but ssim takes (N, C) and then 1 to 3 spatial axes"))
    (width,) = per_axis(window_size, 1, "window_size", "ssim")
    peak, sigma = option(data_range, "data_range", 0, above=True), option(sigma, "sigma", 0, above=True)
    c1, c2 = (option(k1, "k1", 0) * peak) ** 2, (option(k2, "k2", 0) * peak) ** 2
    offsets = compute((width,), lambda k: fold.cast(2 * k - (width - 1), x.dtype) / 2, "offsets")
    weights = ops.softmax(-(offsets**2) / (2 * sigma**2))

    def blurred(image: Tensor) -> Tensor:
        for axis in range(2, x.ndim):
            image = _filtered(image, weights, axis)
        return image

    mean_x, mean_y = blurred(x), blurred(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = blurred(x * y) - product, blurred(x**2 + y**2) - squares
    similarity = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    windows = [sliding(length, width, 1, (0, 0), 1) for length in x.shape[2:]]
    return reduced(fitting(similarity, windows, x, "ssim"), reduction)


def _filtered(image: Tensor, weights: Tensor, axis: int) -> Tensor:
    k = reduce_axis((0, weights.shape[0]))

    def element(*i: Expr) -> Expr:
        return reducers.sum(image(*replaced(i, axis, i[axis] + k)) * weights(k), axis=k)

    count = sliding(image.shape[axis], weights.shape[0], 1, (0, 0), 1).count
    return compute(replaced(image.shape, axis, count), element, "blurred")
