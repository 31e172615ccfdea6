"""Rough sizes and costs, from which templates make their decisions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX, byte_size
from tedsl.ir.expr import Axis, Binary, Call, Const, Expr, Reduce, Select
from tedsl.ir.walk import post_order, substitute
from tedsl.lang.tensor import Extent, Tensor

TYPICAL_SIZE = 2048
"""What a symbolic size is taken to be, unless ``jit`` has seen a value of it."""
TRANSCENDENTAL = 16


def estimate(extent: Extent) -> int:
    value = fold.index(extent)
    if not isinstance(value, Const):
        value = substitute(value, {each: fold.index(each.hint or TYPICAL_SIZE) for each in value.free})
    return max(value.value, 0) if isinstance(value, Const) else TYPICAL_SIZE


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(estimate(axis.extent) for axis in axes)


def is_constant(axes: Iterable[Axis]) -> bool:
    return all(isinstance(axis.extent, Const) for axis in axes)


def tensor_bytes(tensor: Tensor) -> int:
    return math.prod(map(estimate, tensor.shape)) * byte_size(tensor.dtype)


def arithmetic_cost(roots: Sequence[Expr]) -> int:
    """Count vector instructions for one element, apart from loads and index arithmetic."""
    return sum(map(_cost, post_order(roots)))


def _cost(node: Expr) -> int:
    match node:
        case Call(function):
            return fold.FUNCTIONS[function].cost if function in fold.FUNCTIONS else TRANSCENDENTAL
        case Binary("/"):
            return 6
        case Binary():
            return node.dtype != INDEX
        case Reduce(reducer, index=0):
            return arithmetic_cost(reducer.results)
    return isinstance(node, Select)
