"""``log`` and its relatives: ``log(x)`` is ``log(1 + f) - k log 2``, with ``f`` in [-0.25, 0.5)."""

from __future__ import annotations

import math

from tedsl.codegen.math.machine import Machine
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
