"""Comparisons and divisions of a vector of indices. In 32 bits they take half the registers of 64."""

from __future__ import annotations

from collections.abc import Container

from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import COMPARISONS, ONE, Address, Binary, Cast, Const, Expr, Has, Lanes
from tedsl.ir.polynomial import linear_in
from tedsl.ir.stmt import For
from tedsl.ir.walk import post_order

_LARGEST = 2**31 - 1


def counts_in_32_bits(loop: For) -> bool:
    """Whether the loop's variable is never negative, and always below the largest int32."""
    begin, end = loop.begin, loop.end
    return isinstance(begin, Const) and isinstance(end, Const) and begin.value >= 0 and end.value <= _LARGEST


def is_plain(mask: Expr) -> bool:
    """Whether a mask is constant, or one bound on the lane's number.

    LLVM makes each register of such a mask all ones or all zeros in every lane. Other masks it may pack
    into bytes and widen again, which keeps only the sign bits right.
    """
    if mask.has & Has.READ:
        return False
    if not mask.free and not any(isinstance(node, Address) for node in post_order((mask,))):
        return True
    if type(mask) is not Binary or mask.operator not in COMPARISONS or mask.left.dtype != INDEX:
        return False
    return mask.lanes > 1 and all(linear_in(side, Lanes(mask.lanes)) is not None for side in mask.operands)


def _narrowed_division(node: Binary) -> Expr | None:
    """Divide the first lane as a scalar, and carry in 32 bits: x86 has no 64-bit multiply-high of vectors."""
    divisor, lanes = node.right, Lanes(node.lanes)
    if not isinstance(divisor, Const) or not 0 < divisor.value < _LARGEST or divisor.value.bit_count() == 1:
        return None
    if node.has & Has.READ or (linear := linear_in(node.left, lanes)) is None or linear[0] is not ONE:
        return None
    offsets = Cast("uint32", linear[1] % divisor) + Cast("uint32", lanes)
    result = Cast(INDEX, Binary(node.operator, offsets, fold.const(divisor.value, "uint32")))
    return result if node.operator == "%" else linear[1] // divisor + result


def narrowed(node: Expr, counters: Container[Expr]) -> Expr | None:
    """Return the same value, computed in 32 bits, if that is cheaper. ``counters`` count in 32 bits."""
    if type(node) is Binary and node.operator in ("//", "%") and node.dtype == INDEX:
        return _narrowed_division(node)
    if type(node) is not Binary or node.operator not in COMPARISONS or node.left.dtype != INDEX:
        return None
    lanes, flipped = Lanes(node.lanes), node.left.lanes == 1
    vector, scalar = (node.right, node.left) if flipped else (node.left, node.right)
    if scalar.lanes > 1:
        return None
    # One side is clamped to just beyond the range of the other, so that no value wraps.
    if vector.has & Has.READ:
        if scalar not in counters or scalar in vector.free:
            return None
        # Each row's label against every class: the labels are narrowed once, outside the loop.
        vector = fold.minimum(fold.maximum(vector, -1), _LARGEST)
    elif (linear := linear_in(vector, lanes)) is not None and linear[0] is ONE:
        base = linear[1]
        vector, scalar = lanes, fold.minimum(fold.maximum(scalar, base - 1), base + node.lanes) - base
    else:
        return None
    left, right = fold.cast(vector, "int32"), fold.cast(scalar, "int32")
    return Binary(node.operator, right, left) if flipped else Binary(node.operator, left, right)
