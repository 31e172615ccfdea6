"""Declare the leaves of a program: sizes, constants, inputs and reduction axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, INDEX, INTEGERS, byte_size, integer_range, parse_dtype
from tedsl.ir.expr import Axis, Const, Expr, Has, Range, Role, Var
from tedsl.ir.signature import MAX_RANK
from tedsl.ir.simplify import simplify
from tedsl.lang.tensor import Extent, PlaceholderOp, Shape, Tensor

_MOST_BYTES = 2**62


def check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise DTypeError(located(f"a name or a tag must be a string, not {type(name).__name__}"))
    return name


def var(name: str = "n", dtype: Any = INDEX) -> Var:
    """Return a symbolic number.

    An integer one can be an extent, which a call takes from its arrays. Any other must be listed
    among the kernel's arguments, and a call passes its value.
    """
    dtype = parse_dtype(dtype)
    if dtype in INTEGERS:
        return Var(check_name(name), INDEX, Role.SIZE)
    if dtype not in ("float32", "float64"):
        raise DTypeError(
            located(f"the variable {name!r} must be an integer, float32 or float64, not {dtype}")
        )
    return Var(check_name(name), dtype, Role.SCALAR)


def size_var(name: str = "n", dtype: Any = INDEX) -> Var:
    """Return a symbolic extent."""
    if parse_dtype(dtype) not in INTEGERS:
        raise DTypeError(located(f"the size {name!r} must have an integer dtype, not {dtype}"))
    return var(name)


def const(value: Any, dtype: Any = None) -> Expr:
    """Return a constant: by default bool, int64 or float32."""
    if isinstance(value, Expr):
        return value if dtype is None else fold.cast(value, parse_dtype(dtype))
    if dtype is None:
        return fold.as_expr(value)
    dtype = parse_dtype(dtype)
    if dtype in INTEGERS and isinstance(value, int | float | np.number):
        low, high = integer_range(dtype)
        if not low <= value <= high:
            raise DTypeError(located(f"{value} does not fit {dtype}; choose a wider dtype"))
        return Const(int(value), dtype)
    return fold.cast(fold.unify(value, Const(0.0, "float64"))[0], dtype)


def min_value(dtype: Any) -> Expr:
    """Return the least value of ``dtype``, which for floats is ``-inf``: the identity of ``max``."""
    dtype = parse_dtype(dtype)
    return fold.const(-math.inf if dtype in FLOATS else integer_range(dtype)[0], dtype)


def max_value(dtype: Any) -> Expr:
    """Return the greatest value of ``dtype``, which for floats is ``inf``: the identity of ``min``."""
    dtype = parse_dtype(dtype)
    return fold.const(math.inf if dtype in FLOATS else integer_range(dtype)[1], dtype)


def as_extent(extent: Any, owner: str) -> Extent:
    """Return an extent in its normal form: an int, or a simplified expression of sizes."""
    if isinstance(extent, Expr) and extent.dtype in INTEGERS:
        if extent.has & (Has.READ | Has.AXIS):
            raise ShapeError(
                located(
                    f"the extent `{extent}` of {owner!r} depends on data or on an axis; use ints and te.var"
                )
            )
        extent = simplify(fold.index(extent))
        if not isinstance(extent, Const):
            return extent
        extent = extent.value
    if isinstance(extent, bool) or not isinstance(extent, int | np.integer):
        raise ShapeError(located(f"an extent of {owner!r} must be an integer or a te.var, not {extent!r}"))
    if not 0 <= extent < _MOST_BYTES:
        raise ShapeError(located(f"an extent of {owner!r} must be at least 0 and below 2**62, not {extent}"))
    return int(extent)


def as_shape(shape: Any, owner: str) -> Shape:
    extents = tuple(shape) if isinstance(shape, tuple | list | np.ndarray) else (shape,)
    if len(extents) > MAX_RANK:
        raise ShapeError(
            located(f"{owner!r} has {len(extents)} axes, and the limit is {MAX_RANK}; merge some")
        )
    result = tuple(as_extent(extent, owner) for extent in extents)
    if math.prod(extent for extent in result if isinstance(extent, int)) * byte_size(INDEX) >= _MOST_BYTES:
        raise ShapeError(located(f"{owner!r} has shape {result}, which no memory can hold"))
    return result


def placeholder(shape: Any, dtype: Any = "float32", name: str = "placeholder") -> Tensor:
    """Return an input tensor."""
    dtypes = (parse_dtype("float32" if dtype is None else dtype),)
    shape = as_shape(shape, check_name(name))
    return PlaceholderOp(name=name, shape=shape, dtypes=dtypes, location=user_location()).output(0)


def reduce_axis(dom: Any, name: str = "k") -> Axis:
    """Return an axis to reduce over, which runs through ``range(*dom)``."""
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise ShapeError(located(f"the range of the axis {name!r} must be a pair (begin, end), not {dom!r}"))
    bounds = [fold.as_expr(bound) for bound in dom]
    if any(bound.dtype not in INTEGERS for bound in bounds):
        raise DTypeError(located(f"the range of the axis {name!r} must hold integers, not {dom!r}"))
    begin, end = map(fold.index, bounds)
    return Axis(check_name(name), Range(simplify(begin), simplify(fold.maximum(end - begin, 0))), "reduce")
