"""The functions that NumPy lacks, for the evaluator, from ``math`` and mpmath."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

_BITS = 80
_HUGE = 2.0**32
"""From here on, ``erfcx`` is the first term of its asymptotic series."""


def _mapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map ``function(mpmath, ..., x)`` over arrays. It sees no NaN."""

    def of_arrays(*arrays: Any) -> Any:
        import mpmath

        @functools.cache
        def of_numbers(*numbers: float) -> float:
            return math.nan if math.isnan(numbers[-1]) else float(function(mpmath, *map(mpmath.mpf, numbers)))

        with mpmath.workprec(_BITS):
            return np.vectorize(of_numbers, otypes=[np.float64])(*arrays)

    return of_arrays


erf = np.vectorize(math.erf, otypes=[np.float64])
erfc = np.vectorize(math.erfc, otypes=[np.float64])


def popcount(x: Any) -> Any:
    x = np.asarray(x)
    return np.bitwise_count(x.view(f"uint{8 * x.itemsize}"))


def logit(x: Any) -> Any:
    return np.where(np.abs(x - 0.5) < 0.25, 2 * np.arctanh(2 * x - 1), np.log(x / (1 - x)))


@_mapped
def erfcx(mp: Any, x: Any) -> Any:
    if abs(x) > _HUGE:
        return 1 / (x * mp.sqrt(mp.pi)) if x > 0 else math.inf
    return mp.erfc(x) * mp.exp(mp.fmul(x, x, exact=True))


@_mapped
def erfinv(mp: Any, x: Any) -> Any:
    return math.nan if abs(x) > 1 else mp.erfinv(x)


@_mapped
def ndtr(mp: Any, x: Any) -> Any:
    return x > 0 if abs(x) > _HUGE else mp.ncdf(x)


@_mapped
def log_ndtr(mp: Any, x: Any) -> Any:
    if abs(x) > _HUGE:
        return -0.0 if x > 0 else -x * x / 2
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x))


def _is_pole(mp: Any, x: Any) -> bool:
    return bool(x <= 0 and (mp.isinf(x) or mp.isint(x)))


@_mapped
def lgamma(mp: Any, x: Any) -> Any:
    return math.inf if _is_pole(mp, x) else mp.loggamma(x).real


@_mapped
def _polygamma(mp: Any, order: Any, x: Any) -> Any:
    if _is_pole(mp, x):
        return math.nan if order == 0 else math.inf if order % 2 else -math.inf
    if x > 0:
        return (0 if order else x) if mp.isinf(x) else mp.psi(int(order), x)
    # mpmath would climb to the positive numbers one step at a time.
    fraction = x - mp.nint(x)
    poles = mp.psi(int(order), fraction) - (-1) ** order * mp.psi(int(order), 1 - fraction)
    return poles + (-1) ** order * mp.psi(int(order), 1 - x)


def polygamma(order: Any, x: Any) -> Any:
    return np.where((order == 0) & (x == 0), np.copysign(np.inf, -x), _polygamma(order, x))


digamma = functools.partial(polygamma, 0)


@_mapped
def _scaled_bessel(mp: Any, order: Any, x: Any) -> Any:
    return 0 if mp.isinf(x) else mp.besseli(order, x) * mp.exp(-x)


def i0e(x: Any) -> Any:
    return _scaled_bessel(0, np.abs(x))


def i1e(x: Any) -> Any:
    return np.copysign(_scaled_bessel(1, np.abs(x)), x)
