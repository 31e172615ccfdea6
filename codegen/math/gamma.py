"""The logarithm of the gamma function, and its derivatives.

Each has one formula for small arguments and Stirling's series for large ones. A negative argument is
reflected, so there the error is small beside the terms that are subtracted, and not beside the result.
"""

from __future__ import annotations

import itertools
import math

from tedsl.codegen.math.coefficients import DIGAMMA_ROOT_PARTS, EVEN_BERNOULLI
from tedsl.codegen.math.machine import Machine
from tedsl.codegen.math.rounding import nearest
from tedsl.ir import fold
from tedsl.ir.expr import Expr

_STIRLING_FROM = 4.0


def lgamma(machine: Machine, x: Expr) -> Expr:
    size = abs(x)
    is_small, is_large = size < 0.5, size >= _STIRLING_FROM
    # Below 0.5, lgamma(x) is lgamma(x + 1) - log(x). The two formulas share a division and a logarithm.
    raised = fold.select(is_small, size + 1, size)
    ratio = fold.select(is_large, 1.0, raised - 1.5) / fold.select(is_large, size, raised + 1.5)
    logarithm = fold.call("log", fold.select(is_large, size * (1 / math.e), size))
    near = (size - 1) * fold.select(is_small, size, size - 2) * machine.polynomial("lgamma", ratio)
    series = machine.polynomial("stirling", ratio * ratio)
    constant = machine.multiply_add(series, ratio, (math.log(2 * math.pi) - 1) / 2)
    regular = fold.select(is_large, machine.multiply_add(size - 0.5, logarithm, constant), near)
    sine = _sine_of_half_turns(machine, abs(size - nearest(machine, size)))
    reflected = -fold.call("log", fold.select(is_small, sine, sine * size)) - regular
    result = fold.select(x < 0, reflected, fold.select(is_small, regular - logarithm, regular))
    return fold.select((size == math.inf) | ((x < 0) & (sine == 0)), math.inf, result + 0.0)


def digamma(machine: Machine, x: Expr) -> Expr:
    size = abs(x)
    is_large = size >= _STIRLING_FROM
    reciprocal = 1 / size
    root, root_low = DIGAMMA_ROOT_PARTS[machine.dtype]
    near = (
        (size - root - root_low) * machine.polynomial("digamma", (size - 1.25) / (size + 3.25)) * reciprocal
    )
    series = machine.multiply_add(
        machine.polynomial("digamma_far", reciprocal * reciprocal), reciprocal, -0.5
    )
    positive = fold.select(is_large, machine.multiply_add(series, reciprocal, fold.call("log", size)), near)
    reflected = positive + reciprocal + _cotangent(machine, size)
    result = fold.select(x < 0, fold.select(size == nearest(machine, size), math.nan, reflected), positive)
    return fold.select(size < 2.0**-60, machine.with_sign(reciprocal, -x), result)


def polygamma(machine: Machine, order: int, x: Expr) -> Expr:
    """Add up ``order! / (x + k)**(order + 1)`` over ``k``: a few terms, and the rest by Euler-Maclaurin."""
    if order == 0:
        return digamma(machine, x)
    start = fold.select(x < 0, 1 - x, x)
    factors = [
        bernoulli * math.factorial(2 * j + order - 1) / math.factorial(2 * j) / math.factorial(order)
        for j, bernoulli in enumerate(EVEN_BERNOULLI[: 10 if machine.is_double else 5], 1)
    ]
    # The first factor that is left out bounds the error, beside the leading term 1 / order.
    dropped = abs(factors.pop()) * order * 2.0 ** (machine.fraction_bits + 2)
    count = math.ceil(dropped ** (1 / (2 * len(factors) + 2)))
    *steps, last = (1 / (start + k) for k in range(count + 1))
    tail = machine.horner((1 / order, 0.5, machine.horner(factors, last * last)), last)
    terms = (_power(step, order + 1) for step in reversed(steps))
    positive = sum(terms, tail * _power(last, order)) * float(math.factorial(order))
    poles = machine.horner(_cotangent_derivative(order), _cotangent(machine, x))
    result = fold.select(x < 0, -poles - positive, (-1) ** (order + 1) * positive)
    at_pole = math.inf if order % 2 else -math.inf
    return fold.select((x <= 0) & (x == nearest(machine, x)), at_pole, result)


def _power(base: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return base
    root = _power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def _cotangent_derivative(order: int) -> list[float]:
    """Differentiate ``c = pi cot(pi x)``, whose slope is ``-pi**2 - c**2``, into a polynomial in ``c``."""
    coefficients = [0.0, 1.0]
    for _ in range(order):
        slopes = [power * each for power, each in enumerate(coefficients)][1:]
        pairs = itertools.zip_longest(slopes, [0.0, 0.0, *slopes], fillvalue=0.0)
        coefficients = [-(math.pi**2) * own - raised for own, raised in pairs]
    return coefficients


def _sine_of_half_turns(machine: Machine, r: Expr) -> Expr:
    """Return ``sin(pi r) / pi``, for ``r`` of at most 0.5 in size."""
    return machine.odd_series("sin_pi", r)


def _cotangent(machine: Machine, x: Expr) -> Expr:
    """Return ``pi cot(pi x)``."""
    r = x - nearest(machine, x)
    return _sine_of_half_turns(machine, 0.5 - abs(r)) * math.pi / _sine_of_half_turns(machine, r)
