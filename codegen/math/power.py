"""``pow`` and ``log10``, which need a logarithm with some ten bits to spare."""

from __future__ import annotations

import math

from tedsl.codegen.math.coefficients import LOG10_E_PARTS, LOG_2_PARTS
from tedsl.codegen.math.exponential import exp
from tedsl.codegen.math.machine import Machine, ordered_sum
from tedsl.codegen.math.rounding import nearest
from tedsl.ir import fold
from tedsl.ir.expr import Expr

_TWO_THIRDS_TAIL = 2.0**-53 / 3


def power(machine: Machine, x: Expr, y: Expr) -> Expr:
    size = abs(x)
    if machine.is_double:
        high, low = _log_in_two_parts(machine, size)
        head, lost = machine.exact_product(y, high)
        tail = fold.select(abs(head) < 1000, machine.multiply_add(y, low, lost), 0.0)
    else:
        wide = fold.cast(y, "float64") * _log_as_double(machine, size)
        wide = fold.minimum(fold.maximum(wide, -200.0), 200.0)
        head = fold.cast(wide, "float32")
        tail = fold.cast(wide - fold.cast(head, "float64"), "float32")
    result = exp(machine, head, tail)
    result = fold.select((size == 1) & (abs(y) == math.inf), 1.0, result)
    whole = nearest(machine, y) == y
    odd = whole & (nearest(machine, 0.5 * y) != 0.5 * y)
    result = fold.select(odd, machine.with_sign(result, x), result)
    result = fold.select(~whole & (x < 0) & (x > -math.inf), math.nan, result)
    return fold.select((x == 1) | (y == 0), 1.0, result)


def log10(machine: Machine, x: Expr) -> Expr:
    """Nearly always correctly rounded, so that powers of ten give integers."""
    if not machine.is_double:
        return fold.cast(_log_as_double(machine, x) * LOG10_E_PARTS[0], "float32")
    high, low = _log_in_two_parts(machine, x)
    return fold.select(abs(high) < math.inf, machine.rounded_product((high, low), LOG10_E_PARTS), high)


def _log_as_double(machine: Machine, x: Expr) -> Expr:
    mantissa, scaling = machine.normalize(x)
    f, wide = fold.cast(mantissa - 1, "float64"), machine.double
    near = wide.multiply_add(f * f, wide.polynomial("log1p_of_float32", f), f)
    return wide.multiply_add(fold.cast(scaling, "float64"), -math.log(2), near)


def _log_in_two_parts(machine: Machine, x: Expr) -> tuple[Expr, Expr]:
    """Sum ``log(m) = 2 s + s**3 (2/3 + ...)``, where ``s = (m - 1) / (m + 1)``, keeping each error.

    The second part means nothing unless the first is finite.
    """
    mantissa, scaling = machine.normalize(x)
    f = mantissa - 1
    divisor, divisor_low = ordered_sum(machine.number(2.0), f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    back, back_low = machine.exact_product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) * reciprocal

    square, square_low = machine.exact_product(s, s)
    cube, cube_low = machine.exact_product(square, s)
    rest = machine.multiply_add(square, machine.polynomial("atanh_tail", square), _TWO_THIRDS_TAIL)
    factor, factor_low = ordered_sum(machine.number(2 / 3), rest)
    term, low = machine.exact_product(cube, factor)
    low += cube * factor_low + machine.multiply_add(square_low, s, cube_low) * factor
    low += s_low * machine.horner((2.0, 2.0, 2.0), square)

    near, near_low = ordered_sum(s + s, term)
    log_2, log_2_low = LOG_2_PARTS["float64"]
    total, total_low = ordered_sum(scaling * -log_2, near)
    high, low = ordered_sum(total, machine.multiply_add(scaling, -log_2_low, low + near_low + total_low))
    return fold.select(abs(scaling) < math.inf, high, total), low
