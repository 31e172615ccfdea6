"""The circular functions and their inverses."""

from __future__ import annotations

import math

from tedsl.codegen.math.coefficients import HALF_PI_PARTS, TWO_OVER_PI_DIGITS, TWO_OVER_PI_WINDOWS
from tedsl.codegen.math.machine import Machine, exact_sum
from tedsl.codegen.math.rounding import nearest
from tedsl.ir import fold
from tedsl.ir.expr import Expr

_DIGIT_BITS = 52
_DIGITS_USED = 5


def sin(machine: Machine, x: Expr) -> Expr:
    r, quadrant = _reduce(machine, abs(x))
    return _flipped_by(machine, _sine(machine, r, quadrant), x)


def cos(machine: Machine, x: Expr) -> Expr:
    r, quadrant = _reduce(machine, abs(x))
    return _sine(machine, r, quadrant + 1)


def tan(machine: Machine, x: Expr) -> Expr:
    r, quadrant = _reduce(machine, abs(x))
    near = machine.odd_series("tan", r)
    return _flipped_by(machine, fold.select(quadrant & 1 != 0, -1 / near, near), x)


def _sine(machine: Machine, r: Expr, quadrant: Expr) -> Expr:
    """Return ``sin(r + quadrant * pi / 2)``."""
    square = r * r
    cosine = machine.multiply_add(square, machine.polynomial("cos", square), 1.0)
    value = fold.select(quadrant & 1 != 0, cosine, machine.odd_series("sin", r))
    return fold.select(quadrant & 2 != 0, -value, value)


def _flipped_by(machine: Machine, value: Expr, x: Expr) -> Expr:
    return machine.from_bits(machine.bits(value) ^ machine.bits(machine.with_sign(0.0, x)))


def _reduce(machine: Machine, x: Expr) -> tuple[Expr, Expr]:
    """Return ``x - n pi / 2`` for the nearest integer ``n``, and an integer with the last bits of ``n``.

    This is Payne and Hanek's method: the leading digits of ``2 / pi`` only add whole turns to a
    large ``x``, so each lane selects the digits that matter to it.
    """
    if not machine.is_double:
        return _reduce_float32(machine.double, x)
    r, quadrant = _reduce_float64(machine, fold.maximum(x, 0.5))
    return fold.select(x < 0.75, x, r), quadrant


def _reduce_float32(wide: Machine, narrow: Expr) -> tuple[Expr, Expr]:
    x = fold.cast(narrow, "float64")
    (_, first), *others = TWO_OVER_PI_WINDOWS
    window = [wide.number(part) for part in first]
    for start, parts in others:
        window = [fold.select(x >= start, new, old) for new, old in zip(parts, window, strict=True)]
    high, middle, low = (x * part for part in window)
    shifted = high + middle + wide.shifter
    r = (high - (shifted - wide.shifter) + middle + low) * (math.pi / 2)
    return fold.cast(r, "float32"), fold.cast(wide.bits(shifted), "uint32")


def _reduce_float64(machine: Machine, x: Expr) -> tuple[Expr, Expr]:
    digits = [machine.number(digit) for digit in TWO_OVER_PI_DIGITS]
    for step in 16, 8, 4, 2, 1:
        skip = x >= 2.0 ** (54 + _DIGIT_BITS * step)
        x = fold.select(skip, x * 2.0 ** (-_DIGIT_BITS * step), x)
        digits = [
            fold.select(skip, digits[k + step], digit) if k + step < len(digits) else digit
            for k, digit in enumerate(digits[: step - 1 + _DIGITS_USED])
        ]
    # From large to small. Only the first three can pass 4, and only the first five can reach 1.
    terms = [
        part
        for k, digit in enumerate(digits)
        for part in machine.exact_product(x * 2.0 ** (-_DIGIT_BITS * k), digit)
    ]
    terms[:3] = [term - 4 * nearest(machine, 0.25 * term) for term in terms[:3]]
    total, errors = _sum_with_errors(terms[:5])
    shifted = total + machine.shifter
    # Up to 61 leading bits of the fraction can cancel, so the errors are summed exactly in turn.
    fraction, errors = _sum_with_errors([total - (shifted - machine.shifter), *errors, *terms[5:7]])
    low = sum([*errors, terms[7]], terms[8])
    return machine.rounded_product((fraction, low), HALF_PI_PARTS["float64"]), machine.bits(shifted)


def _sum_with_errors(terms: list[Expr]) -> tuple[Expr, list[Expr]]:
    total, errors = terms[0], []
    for term in terms[1:]:
        total, error = exact_sum(total, term)
        errors.append(error)
    return total, errors


def asin(machine: Machine, x: Expr) -> Expr:
    central, angle = _half_angle(machine, abs(x))
    return machine.with_sign(fold.select(central, angle, _taken_from(machine, 1, angle + angle)), x)


def acos(machine: Machine, x: Expr) -> Expr:
    central, angle = _half_angle(machine, abs(x))
    outer = fold.select(x < 0, _taken_from(machine, 2, angle + angle), angle + angle)
    return fold.select(central, _taken_from(machine, 1, machine.with_sign(angle, x)), outer)


def _half_angle(machine: Machine, size: Expr) -> tuple[Expr, Expr]:
    """Return whether ``size`` is at most 0.5; and ``asin(size)`` if it is, else ``acos(size) / 2``."""
    central = size <= 0.5
    square = fold.select(central, size * size, 0.5 * (1 - size))
    sine = fold.select(central, size, fold.call("sqrt", square))
    return central, machine.multiply_add(sine * square, machine.polynomial("asin", square), sine)


def atan(machine: Machine, x: Expr) -> Expr:
    size = abs(x)
    steep = size > 1
    return machine.with_sign(_first_quadrant(machine, fold.select(steep, 1 / size, size), steep), x)


def atan2(machine: Machine, y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = fold.select(steep, run, rise) / fold.select(steep, rise, run)
    # Two zeros count as flat, and two infinities as diagonal.
    slope = fold.select(rise == run, fold.cast(run != 0, machine.dtype), slope)
    angle = _first_quadrant(machine, slope, steep)
    return machine.with_sign(
        fold.select(machine.with_sign(1.0, x) < 0, _taken_from(machine, 2, angle), angle), y
    )


def _first_quadrant(machine: Machine, slope: Expr, steep: Expr) -> Expr:
    angle = machine.odd_series("atan", slope)
    return fold.select(steep, _taken_from(machine, 1, angle), angle)


def _taken_from(machine: Machine, right_angles: int, angle: Expr) -> Expr:
    high, low = HALF_PI_PARTS[machine.dtype]
    return right_angles * high - angle + right_angles * low
