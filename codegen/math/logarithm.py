"""``log`` and its relatives: ``log(x)`` is ``log(1 + f) - k log 2``, with ``f`` in [-0.25, 0.5)."""

from __future__ import annotations

import math

from tedsl.codegen.math.machine import Machine, Value
from tedsl.ir import fold
from tedsl.ir.expr import Expr


def log(machine: Machine, x: Expr) -> Expr:
    mantissa, power = machine.normalize(x)
    return _natural(machine, mantissa - 1, power)


def log1p(machine: Machine, x: Expr) -> Expr:
    # Wherever the power is not zero, the result is large enough to bear the rounding of 1 + x.
    mantissa, power = machine.normalize(1 + x)
    return _natural(machine, fold.select(power == 0, x, mantissa - 1), power)


def _natural(machine: Machine, f: Expr, power: Expr) -> Expr:
    # A power of zero adds -0.0, which keeps the sign of log1p(-0.0).
    return machine.multiply_add(power, -math.log(2), _log1p_near_zero(machine, f))


def _log1p_near_zero(machine: Machine, f: Expr) -> Expr:
    if not machine.is_double:
        return machine.multiply_add(f * f, machine.polynomial("log1p", f), f)
    # log(1 + f) is 2 atanh(s), whose series is far shorter, and 2 s is f - s f.
    s = f / (2 + f)
    square = s * s
    half_square = 0.5 * f * f
    series = machine.multiply_add(square, machine.polynomial("atanh", square), half_square)
    return f - machine.multiply_add(-s, series, half_square)


def log2(machine: Machine, x: Expr) -> Expr:
    mantissa, power = machine.normalize(x)
    return machine.multiply_add(_log1p_near_zero(machine, mantissa - 1), 1 / math.log(2), -power)


def asinh(machine: Machine, x: Expr) -> Expr:
    size = abs(x)
    square = size * size
    excess = size + square / (1 + fold.call("sqrt", 1 + square))
    return machine.with_sign(_log_of_growth(machine, size, excess), x)


def acosh(machine: Machine, x: Expr) -> Expr:
    above = x - 1
    excess = above + fold.call("sqrt", machine.multiply_add(above, above, above + above))
    return fold.select(x < 1, math.nan, _log_of_growth(machine, x, excess))


def atanh(machine: Machine, x: Expr) -> Expr:
    size = abs(x)
    return machine.with_sign(0.5 * _careful_log1p(machine, (size + size) / (1 - size), 0.0), x)


def _log_of_growth(machine: Machine, x: Expr, excess: Expr) -> Expr:
    """Return ``log1p(excess)``, which for a huge ``x`` is ``log(2 x)`` and may have overflowed."""
    huge = x > 2.0**machine.fraction_bits
    return _careful_log1p(machine, fold.select(huge, x, excess), fold.cast(huge, machine.dtype))


def _careful_log1p(machine: Machine, x: Expr, doublings: Value) -> Expr:
    """Return ``log((1 + x) * 2**doublings)`` more exactly than ``log1p``, for an ``x`` with its own error."""
    total = 1 + x
    mantissa, power = machine.normalize(total)
    lost = fold.select(total < math.inf, (x - (total - 1)) / total, 0.0)
    near = _log1p_near_zero(machine, fold.select(power == 0, x, mantissa - 1))
    return machine.multiply_add(power - doublings, -math.log(2), near + fold.select(power == 0, 0.0, lost))


def logit(machine: Machine, x: Expr) -> Expr:
    """Take the logarithm of the odds below 1, and near 1 make up for their rounding."""
    less = fold.minimum(x, 1 - x)
    odds, excess = less / (1 - less), (less + less - 1) / (1 - less)
    lost = fold.select(odds < 0.5, 0.0, (excess - (odds - 1)) / odds)
    return machine.with_sign(fold.call("log", odds) + lost, x - 0.5)
