"""The tails of the normal distribution. Each is ``exp(-x**2)`` times ``erfcx(x)``, which varies slowly."""

from __future__ import annotations

import math

from tedsl.codegen.math.machine import Machine
from tedsl.ir import fold
from tedsl.ir.expr import Expr

_ROOT_OF_HALF = math.sqrt(0.5)
_BEYOND_ANY_FLOAT = 40.0


def erfc(machine: Machine, x: Expr) -> Expr:
    size = abs(x)
    tail = _erfcx_of_positive(machine, size) * _exp_of_square(machine, size, -1.0)
    return fold.select(size < 0.5, 1 - _erf_near_zero(machine, x), fold.select(x < 0, 2 - tail, tail))


def erfcx(machine: Machine, x: Expr) -> Expr:
    positive = _erfcx_of_positive(machine, abs(x))
    return fold.select(
        x < 0, machine.multiply_add(_exp_of_square(machine, -x, 1.0), 2.0, -positive), positive
    )


def ndtr(machine: Machine, x: Expr) -> Expr:
    tail = _scaled_tail(machine, x) * _exp_of_square(machine, abs(x), -0.5)
    central = machine.multiply_add(_erf_near_zero(machine, x * _ROOT_OF_HALF), 0.5, 0.5)
    return fold.select(abs(x) < 0.7, central, fold.select(x < 0, tail, 1 - tail))


def log_ndtr(machine: Machine, x: Expr) -> Expr:
    scaled = _scaled_tail(machine, x)
    upper = fold.call("log1p", -scaled * _exp_of_square(machine, abs(x), -0.5))
    return fold.select(x < 0, machine.multiply_add(-0.5 * x, x, fold.call("log", scaled)), upper)


def erfinv(machine: Machine, x: Expr) -> Expr:
    w = -fold.call("log", (1 - x) * (1 + x))
    root = fold.call("sqrt", w)
    tail = root * machine.polynomial("erfinv_tail", (root - 3.5) / (root + 3.5))
    return x * fold.select(w < 6, machine.polynomial("erfinv", w - 3), fold.select(w == math.inf, w, tail))


def _erf_near_zero(machine: Machine, x: Expr) -> Expr:
    return machine.multiply_add(x, machine.polynomial("erf", x * x), x)


def _erfcx_of_positive(machine: Machine, x: Expr) -> Expr:
    return machine.polynomial("erfcx", 1 - 6 / (x + 3)) / (x + 0.5)


def _scaled_tail(machine: Machine, x: Expr) -> Expr:
    """Return ``ndtr(-abs(x)) * exp(x**2 / 2)``."""
    return 0.5 * _erfcx_of_positive(machine, abs(x) * _ROOT_OF_HALF)


def _exp_of_square(machine: Machine, size: Expr, factor: float) -> Expr:
    """Return ``exp(factor * size**2)`` for a power of two, making up for the rounding of the square."""
    size = fold.minimum(size, _BEYOND_ANY_FLOAT)
    square, lost = machine.exact_product(size, size)
    rough = fold.call("exp", square * factor)
    return fold.select(rough == math.inf, rough, machine.multiply_add(rough, lost * factor, rough))
