"""Functions with exact results, and stand-ins for instructions that the oldest x86-64 CPUs lack."""

from __future__ import annotations

import math

from tedsl.codegen.math.machine import Machine, exact_sum
from tedsl.ir import fold
from tedsl.ir.expr import Call, Expr

_UNIT = 2.0**52
"""The least float64 that has no fraction bits."""


def nearest(machine: Machine, x: Expr) -> Expr:
    if machine.has_rounding:
        return Call("round", (x,))
    size, unit = abs(x), 2.0**machine.fraction_bits
    return fold.select(size < unit, machine.with_sign(size + unit - unit, x), x)


def floor(machine: Machine, x: Expr) -> Expr:
    whole = nearest(machine, x)
    return fold.select(whole > x, whole - 1, whole)


def ceil(machine: Machine, x: Expr) -> Expr:
    return -floor(machine, -x)


def trunc(machine: Machine, x: Expr) -> Expr:
    return machine.with_sign(floor(machine, abs(x)), x)


def fma(machine: Machine, a: Expr, b: Expr, c: Expr) -> Expr:
    """Within one ULP. In float64 that holds only if ``a * b`` neither overflows nor underflows."""
    if not machine.is_double:
        return fold.cast(fold.cast(a, "float64") * b + c, "float32")
    product, product_low = machine.exact_product(a, b)
    total, total_low = exact_sum(product, c)
    lost = total_low + product_low
    return fold.select((abs(lost) > 0) & (abs(lost) < math.inf), total + lost, total)


def fmod(machine: Machine, x: Expr, y: Expr) -> Expr:
    """With ``x = a * 2**d`` and ``y = m`` as integers, find ``2**d`` modulo ``m`` by repeated squaring."""
    wide = machine.double
    (dividend, x_scaling), (modulus, y_scaling) = (_as_integer(wide, abs(value)) for value in (x, y))
    reciprocal = 1 / modulus

    def centred(value: Expr) -> Expr:
        return value - modulus * nearest(wide, value * reciprocal)

    def times(a: Expr, b: Expr) -> Expr:
        # With centred factors, every step gives an integer below 2**53, and so is exact.
        product, product_low = wide.exact_product(a, b)
        multiple, multiple_low = wide.exact_product(nearest(wide, product / modulus), modulus)
        return product - multiple - multiple_low + product_low

    distance = wide.bits(y_scaling - x_scaling + wide.shifter)
    squarings = 6 if machine.is_double else 3
    residue = wide.from_bits((((distance >> squarings) & 63) + wide.bias) << wide.fraction_bits)
    for bit in reversed(range(squarings)):
        square = times(residue, residue)
        residue = centred(fold.select(distance & (1 << bit) != 0, square + square, square))
    residue = times(residue, centred(dividend))
    residue = fold.select(residue < 0, residue + modulus, residue)
    result = machine.with_sign(fold.cast(wide.scale(residue / _UNIT, -y_scaling), machine.dtype), x)
    result = fold.select((abs(x) < math.inf) & (abs(y) > 0), result, math.nan)
    return fold.select(abs(x) < abs(y), x, result)


def _as_integer(wide: Machine, x: Expr) -> tuple[Expr, Expr]:
    """Return the integer ``x * 2**(k + 52)`` in ``[2**52, 2**53)``, and ``k``."""
    mantissa, scaling = wide.normalize(fold.cast(x, "float64"))
    low = mantissa < 1
    return fold.select(low, mantissa + mantissa, mantissa) * _UNIT, fold.select(low, scaling + 1, scaling)


def multiply_no_nan(machine: Machine, x: Expr, y: Expr) -> Expr:
    product = x * y
    return fold.select((product != product) & (x == x) & (y == y), 0, product)
