"""Check the arguments that operators share: tensors, axes and extents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, INTEGERS
from tedsl.ir.expr import Expr
from tedsl.lang.tensor import Tensor, captured, format_shape
from tedsl.ops._creation import array

Axes: TypeAlias = int | Sequence[int] | None
Scalar: TypeAlias = float | Expr | Tensor
"""A number: known now, passed when the kernel is called, or held in a tensor with no axes."""


def as_tensor(value: Any, role: str) -> Tensor:
    """Return a tensor as it is, and a number, an element or a list of numbers as a tensor."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (*fold.SCALAR_TYPES, list, tuple, range)):
        return array(value)
    if (tensor := captured(value)) is not None:
        return tensor
    raise DTypeError(
        located(
            f"{role} must be a tensor, not {type(value).__name__}; pass an array as an argument of a "
            "function under te.jit, or stand in for it with te.placeholder"
        )
    )


def as_floating(value: Any, role: str) -> Tensor:
    """Return a tensor of floats, taking integers and booleans as float32."""
    tensor = as_tensor(value, role)
    return tensor if tensor.dtype in FLOATS else tensor.astype("float32")


def as_indices(value: Any, role: str) -> Tensor:
    if isinstance(value, list | tuple) and not value:
        return array(value, "int64")
    tensor = as_tensor(value, role)
    if tensor.dtype not in INTEGERS:
        raise DTypeError(
            located(f'{role} must be integers, but {tensor.name!r} is {tensor.dtype}; use .astype("int64")')
        )
    return tensor


def shown(tensor: Tensor) -> str:
    return f"{tensor.name!r} has shape {format_shape(tensor.shape)}"


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def one_axis(axis: Any, tensor: Tensor, added: int = 0) -> int:
    """Return ``axis`` counted from the front, among the axes of ``tensor`` and ``added`` new ones."""
    if not is_integer(axis):
        hint = "; to reduce over a te.reduce_axis, use te.sum and its kin" if isinstance(axis, Expr) else ""
        raise DTypeError(located(f"an axis of {tensor.name!r} must be a Python integer, not {axis!r}{hint}"))
    rank = tensor.ndim + added
    if not -rank <= axis < rank:
        allowed = f"use one from {-rank} to {rank - 1}" if rank else "it has none"
        raise ShapeError(located(f"{shown(tensor)}, so axis {axis} is out of range; {allowed}"))
    return int(axis) % rank


def several_axes(axis: Axes, tensor: Tensor, added: int = 0) -> tuple[int, ...]:
    """Return distinct axes counted from the front, in the order given. None means all."""
    if axis is None:
        return tuple(range(tensor.ndim))
    given = axis if isinstance(axis, tuple | list | range) else (axis,)
    axes = tuple(one_axis(each, tensor, added) for each in given)
    if len(set(axes)) != len(axes):
        raise ShapeError(located(f"{tuple(given)} names an axis of {tensor.name!r} twice; name each once"))
    return axes


def check_keepdims(keepdims: Any, operator: str) -> None:
    """Refuse a dtype, which in NumPy has this place among the arguments."""
    if not (keepdims is None or isinstance(keepdims, int | np.integer | np.bool_)):
        message = f"keepdims of {operator} must be True or False, not {keepdims!r}; pass a dtype as dtype="
        raise DTypeError(located(message))


def inserted(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position:])


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    """Return ``items`` with any number of ``new`` ones in place of that at ``position``."""
    return (*items[:position], *new, *items[position + 1 :])
