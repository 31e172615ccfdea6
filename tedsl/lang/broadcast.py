"""Apply a scalar function across tensors, with NumPy's broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import ZERO, Expr, Has, Read, Role
from tedsl.lang import tag
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.tensor import (
    Extent,
    Shape,
    Tensor,
    as_scalar,
    captured,
    format_shape,
    refuse_outdated,
    same_extent,
    same_shape,
)


def broadcast_shape(tensors: Sequence[Tensor]) -> Shape:
    """Return the shape that ``tensors`` broadcast to. Only a constant extent of 1 stretches."""
    rank = max(tensor.ndim for tensor in tensors)
    shape: list[Extent] = [1] * rank
    owners = [tensors[0]] * rank
    for tensor in tensors:
        for position, extent in enumerate(tensor.shape, rank - tensor.ndim):
            if same_extent(shape[position], 1):
                shape[position], owners[position] = extent, tensor
            elif not same_extent(extent, 1) and not same_extent(extent, shape[position]):
                other = owners[position]
                raise ShapeError(
                    located(
                        f"{other.name!r} has shape {format_shape(other.shape)} and {tensor.name!r} has shape "
                        f"{format_shape(tensor.shape)}, which do not broadcast: on axis {position - rank}, "
                        f"{shape[position]} is not {extent}. Make them equal, or one of them 1 "
                        "(with keepdims=True or ops.expand_dims)"
                    )
                )
    return tuple(shape)


def broadcast_read(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
    """Return the element of ``tensor`` that broadcasting puts at ``indices``."""
    refuse_outdated(tensor)
    trailing = indices[len(indices) - tensor.ndim :]
    pairs = zip(trailing, tensor.shape, strict=True)
    return Read(tensor, tuple(ZERO if same_extent(extent, 1) else index for index, extent in pairs))


def elementwise(function: Callable[..., Any], *operands: Any, name: str) -> Any:
    """Return ``function`` of the operands' elements: a tensor if any operand is one, else a scalar.

    Inside a compute, where an operand depends on an axis, a tensor with no axes is its one element.
    """
    operands = tuple(_operand(operand, name) for operand in operands)
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors or any(map(_uses_axis, operands)):
        return function(*map(as_scalar, operands))
    shape = broadcast_shape(tensors)
    axes = spatial_axes(shape)
    value = function(*(broadcast_read(each, axes) if isinstance(each, Tensor) else each for each in operands))
    aligned = all(not tensor.ndim or same_shape(tensor.shape, shape) for tensor in tensors)
    plain = not any(isinstance(each, Expr) and each.has & (Has.READ | Has.REDUCE) for each in operands)
    kind = tag.ELEMWISE if aligned else tag.BROADCAST
    return define(axes, (value,), name, kind if plain else "").output(0)


def _uses_axis(operand: Any) -> bool:
    return isinstance(operand, Expr) and any(variable.role is Role.LOCAL for variable in operand.free)


def _operand(operand: Any, name: str) -> Any:
    if isinstance(operand, (Tensor, *fold.SCALAR_TYPES)):
        return operand
    if isinstance(operand, np.ndarray) and not operand.ndim:
        return operand[()]
    if (tensor := captured(operand)) is not None:
        return tensor
    operand = as_scalar(operand)
    raise DTypeError(
        located(
            f"{name} takes tensors and numbers, not {type(operand).__name__}; pass an array as an argument "
            "of a function under te.jit, or stand in for it with te.placeholder"
        )
    )
