"""Tensors made from numbers and shapes alone."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, parse_dtype
from tedsl.ir.expr import ZERO, Expr
from tedsl.lang import tag
from tedsl.lang.compute import compute
from tedsl.lang.declare import const
from tedsl.lang.tensor import CAPTURE, Extent, Tensor, as_copy, as_scalar, captured

MOST_CONSTANTS = 1024
"""The elements of ``array`` become a tree of choices in the kernel's code, so they must be few."""


def flat_index(indices: Sequence[Expr], shape: Sequence[Extent]) -> Expr:
    """Return the position of an element in row-major order."""
    position: Expr = ZERO
    for index, extent in zip(indices, shape, strict=True):
        position = position * extent + index
    return position


def array(values: Any, dtype: Any = None) -> Tensor:
    """Return a small constant tensor, from a number, nested lists or a NumPy array."""
    is_small = isinstance(values, np.ndarray) and values.size <= MOST_CONSTANTS
    tensor = values if isinstance(values, Tensor) else None if is_small else captured(values)
    if tensor is not None:
        return as_copy(tensor if dtype is None else tensor.astype(dtype))
    if isinstance(values, Expr):
        return full((), values, dtype)
    try:
        numbers = np.asarray(values)
    except (TypeError, ValueError) as error:
        message = "a constant tensor needs numbers, in lists of equal lengths; to join tensors, use ops.stack"
        raise DTypeError(located(message)) from error
    if numbers.size > MOST_CONSTANTS:
        raise ShapeError(
            located(
                f"a constant tensor holds at most {MOST_CONSTANTS} elements, not {numbers.size}; "
                "pass the array to the kernel as an argument"
            )
        )
    elements = numbers.ravel().tolist()
    varying = [each for each in elements if isinstance(each, Expr)]
    if numbers.dtype == object and varying:
        # The floats in a list that is passed to a jitted function are run-time scalars.
        common = functools.reduce(lambda a, b: fold.unify(a, b)[0], varying)
        own = "float32" if fold.is_weak(common) else common.dtype
    else:
        own = parse_dtype(numbers.dtype)
        elements = numbers.astype("float64").ravel().tolist() if own in FLOATS else elements
    if dtype is None:
        dtype = "float32" if numbers.dtype == "float64" and not isinstance(values, np.ndarray) else own
    constants = [const(number, dtype) for number in elements] or [const(0, dtype)]

    def choose(position: Expr, first: int, end: int) -> Expr:
        if end - first == 1:
            return constants[first]
        middle = (first + end) // 2
        return fold.select(position < middle, choose(position, first, middle), choose(position, middle, end))

    shape = numbers.shape
    return compute(shape, lambda *i: choose(flat_index(i, shape), 0, len(constants)), "array", tag.INJECTIVE)


@contextlib.contextmanager
def arrays_as_constants() -> Iterator[None]:
    """Let a function that is being traced use NumPy arrays from its defaults, closure and globals."""

    def constant(value: Any) -> Tensor | None:
        return array(value) if type(value) is np.ndarray and value.size <= MOST_CONSTANTS else None

    token = CAPTURE.set(constant)
    try:
        yield
    finally:
        CAPTURE.reset(token)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """Return a tensor with ``fill_value`` everywhere: by default bool, int64 or float32."""
    value = as_scalar(fill_value)
    if dtype is None and isinstance(value, Expr) and fold.is_weak(value):
        dtype = "float32"
    return compute(shape, lambda *_: const(value, dtype), "full")


def zeros(shape: Any, dtype: Any = "float32") -> Tensor:
    """Return a tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = "float32") -> Tensor:
    """Return a tensor of ones."""
    return full(shape, 1, dtype)


def full_like(x: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    """Return ``fill_value`` in the shape of ``x``, and by default in its dtype."""
    like = x if hasattr(x, "shape") else array(x)
    return full(tuple(like.shape), fill_value, like.dtype if dtype is None else dtype)


def zeros_like(x: Tensor, dtype: Any = None) -> Tensor:
    """Return zeros in the shape of ``x``."""
    return full_like(x, 0, dtype)


def ones_like(x: Tensor, dtype: Any = None) -> Tensor:
    """Return ones in the shape of ``x``."""
    return full_like(x, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    """Return ``start, start + step, ...`` up to but not including ``stop``, which may be a size."""
    if stop is None:
        start, stop = 0, start
    floating = any(fold.as_expr(each).dtype in FLOATS for each in (start, stop, step))
    if isinstance(step, Expr) or step == 0:
        raise ShapeError(located(f"the step of arange must be a Python number other than 0, not {step}"))
    if floating:
        steps = (float(stop) - float(start)) / step
        if not math.isfinite(steps):
            raise ShapeError(located(f"arange cannot count from {start} to {stop} in steps of {step}"))
        length: Extent = max(math.ceil(steps), 0)
        start, step = const(start, "float64"), const(step, "float64")
    else:
        distance = fold.index(stop - start if step > 0 else start - stop)
        length = fold.maximum(fold.ceil_divide(distance, abs(step)), 0)
    wanted = parse_dtype(("float32" if floating else "int64") if dtype is None else dtype)
    return compute((length,), lambda i: fold.cast(start + i * step, wanted), "arange", tag.INJECTIVE)


def eye(rows: Extent, columns: Extent | None = None, k: int = 0, dtype: Any = "float32") -> Tensor:
    """Return a matrix with ones on the ``k``-th diagonal and zeros elsewhere."""
    shape = (rows, rows if columns is None else columns)
    return compute(shape, lambda i, j: (j == i + k).astype(dtype), "eye", tag.INJECTIVE)
