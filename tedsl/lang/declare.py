"""Declare the leaves of a program: sizes, constants, inputs and reduction axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, INDEX, INTEGERS, byte_size, integer_range, parse_dtype
from tedsl.ir.expr import TRUE, Axis, Binary, Cast, Const, Expr, Has, Range, Role, Var
from tedsl.ir.signature import MAX_RANK
from tedsl.ir.simplify import simplify
from tedsl.lang.tensor import Extent, PlaceholderOp, Shape, SizeCondition, Tensor

_MOST_BYTES = 2**62


def check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise DTypeError(located(f"a name or a tag must be a string, not {type(name).__name__}"))
    return name


def var(name: str = "n", dtype: Any = INDEX, *, hint: int | None = None) -> Var:
    """Return a symbolic number.

    An integer one can be an extent, which a call takes from its arrays. Any other must be listed
    among the kernel's arguments, and a call passes its value. ``hint`` is a typical value of a size, which
    guides automatic schedules and limits nothing.
    """
    dtype = parse_dtype(dtype)
    if hint is not None and (dtype not in INTEGERS or type(hint) is not int or not 0 < hint < _MOST_BYTES):
        raise DTypeError(located(f"hint= of {name!r} takes a positive integer, for a size, not {hint!r}"))
    if dtype in INTEGERS:
        size = Var(check_name(name), INDEX, Role.SIZE)
        vars(size).update({"hint": hint} if hint else {})
        return size
    if dtype not in ("float32", "float64"):
        raise DTypeError(
            located(f"the variable {name!r} must be an integer, float32 or float64, not {dtype}")
        )
    return Var(check_name(name), dtype, Role.SCALAR)


def size_var(name: str = "n", dtype: Any = INDEX, *, hint: int | None = None) -> Var:
    """Return a symbolic extent."""
    if parse_dtype(dtype) not in INTEGERS:
        raise DTypeError(located(f"the size {name!r} must have an integer dtype, not {dtype}"))
    return var(name, hint=hint)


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


def _whole(value: Any) -> Any:
    """Return a float that is a whole number, such as ``1024 / 32``, as an integer."""
    number = value.value if isinstance(value, Const) else value
    return int(number) if isinstance(number, float | np.floating) and float(number).is_integer() else value


def _quotient(extent: Any) -> tuple[Expr, Expr] | None:
    """For an extent such as ``n / 32``, return the two integers."""
    if not isinstance(extent, Binary) or extent.operator != "/":
        return None
    a, b = (_whole(each.value if isinstance(each, Cast) else each) for each in extent.operands)
    if all(isinstance(each, int) or each.dtype in INTEGERS for each in (a, b)):
        return fold.index(a), fold.index(b)
    return None


def _extents(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, tuple | list | np.ndarray) else (shape,)


def exact_quotients(shape: Any, owner: str) -> tuple[Any, tuple[SizeCondition, ...]]:
    """Return a shape with ``//`` in place of ``/``, and the conditions on which the two agree."""
    extents, conditions = [], []
    for extent in _extents(shape):
        if pair := _quotient(extent):
            message = f"the extent {pair[0]} / {pair[1]} of {owner!r} must be whole; to round down, use //"
            conditions.append(SizeCondition(simplify(pair[0] % pair[1] == 0), message))
        extents.append(pair[0] // pair[1] if pair else extent)
    return extents, tuple(each for each in conditions if each.condition is not TRUE)


def as_extent(extent: Any, owner: str) -> Extent:
    """Return an extent in its normal form: an int, or a simplified expression of sizes."""
    extent = _whole(extent)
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
    extents = _extents(shape)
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
    shape, exact = exact_quotients(shape, check_name(name))
    op = PlaceholderOp(
        name=name, shape=as_shape(shape, name), dtypes=dtypes, location=user_location(), conditions=exact
    )
    return op.output(0)


def reduce_axis(dom: Any, name: str = "k") -> Axis:
    """Return an axis to reduce over, which runs through ``range(*dom)``."""
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise ShapeError(located(f"the range of the axis {name!r} must be a pair (begin, end), not {dom!r}"))
    bounds = [fold.as_expr(_whole(bound)) for bound in dom]
    if any(bound.dtype not in INTEGERS for bound in bounds):
        raise DTypeError(located(f"the range of the axis {name!r} must hold integers, not {dom!r}; use //"))
    begin, end = map(fold.index, bounds)
    return Axis(check_name(name), Range(simplify(begin), simplify(fold.maximum(end - begin, 0))), "reduce")
