"""``pow`` and ``log10``, which need a logarithm with some ten bits to spare."""

from __future__ import annotations

import math

from tedsl.codegen.math.coefficients import LOG10_E_PARTS, LOG_2_PARTS, TWO_THIRDS_PARTS
from tedsl.codegen.math.exponential import exp
from tedsl.codegen.math.machine import Machine, ordered_sum
from tedsl.codegen.math.rounding import nearest
from tedsl.ir import fold
from tedsl.ir.expr import Expr


def power(machine: Machine, x: Expr, y: Expr) -> Expr:
    size = abs(x)
    high, low = _log_in_two_parts(machine, size)
    head, lost = machine.exact_product(y, high)
    tail = fold.select(abs(head) < 1000, machine.multiply_add(y, low, lost), 0.0)
    result = exp(machine, head, tail)
    result = fold.select(size == 1, 1.0, result)
    whole = nearest(machine, y) == y
    odd = whole & (nearest(machine, 0.5 * y) != 0.5 * y)
    result = fold.select(odd, machine.with_sign(result, x), result)
    result = fold.select(~whole & (x < 0) & (x > -math.inf), math.nan, result)
    return fold.select((x == 1) | (y == 0), 1.0, result)


def log10(machine: Machine, x: Expr) -> Expr:
    """Nearly always correctly rounded, so that powers of ten give integers."""
    high, low = _log_in_two_parts(machine, x)
    result = machine.rounded_product((high, low), LOG10_E_PARTS[machine.dtype])
    return fold.select(abs(high) < math.inf, result, high)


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
    two_thirds, two_thirds_low = TWO_THIRDS_PARTS[machine.dtype]
    rest = machine.multiply_add(square, machine.polynomial("atanh_tail", square), two_thirds_low)
    factor, factor_low = ordered_sum(machine.number(two_thirds), rest)
    term, low = machine.exact_product(cube, factor)
    low += cube * factor_low + machine.multiply_add(square_low, s, cube_low) * factor
    low += s_low * machine.horner((2.0, 2.0, 2.0), square)

    near, near_low = ordered_sum(s + s, term)
    log_2, log_2_low = LOG_2_PARTS[machine.dtype]
    total, total_low = ordered_sum(scaling * -log_2, near)
    high, low = ordered_sum(total, machine.multiply_add(scaling, -log_2_low, low + near_low + total_low))
    return fold.select(abs(scaling) < math.inf, high, total), low


def rsqrt(machine: Machine, x: Expr) -> Expr:
    return 1 / fold.call("sqrt", x)
