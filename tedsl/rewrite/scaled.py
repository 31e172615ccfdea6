"""Arithmetic on values whose exponentials are kept as exponents, and so neither overflow nor underflow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir.expr import Const, Expr
from tedsl.lang.tensor import Tensor

_MOST_EXPONENTS = 8


class Exponent(NamedTuple):
    """The factor ``exp(power * value)``. A shift is finite, unless its sum is NaN as well."""

    value: Expr
    power: int = 1
    is_shift: bool = False


class Total(NamedTuple):
    """The factor ``value ** power``: a shifted sum, which is 0 or lies between 1 and its length."""

    value: Expr
    logarithm: Expr
    power: int = 1


@dataclass(frozen=True, eq=False)
class Scaled:
    """``coefficient``, which may have any sign, times ``totals``, times the exponential of ``exponents``."""

    coefficient: Expr
    exponents: tuple[Exponent, ...] = ()
    totals: tuple[Total, ...] = ()
    is_bounded: bool = True
    """Whether, as written, it is a probability or the like, which cannot overflow."""
    is_weighted: bool = False
    """Whether the coefficient holds a sum of exponentials with weights."""
    addends: tuple[Expr, ...] = ()
    """If, but for its coefficient, it is a sum of two positive values: their logarithms."""
    logit: Expr | None = None
    """If, but for its coefficient, it is a sigmoid: the argument."""
    shifts: tuple[Tensor, ...] = ()
    """If it is a reduction: the shifts that it uses."""

    @property
    def is_positive(self) -> bool:
        """Whether it is known not to be negative, and so has a ``magnitude`` that says all."""
        return isinstance(self.coefficient, Const) and 0 <= self.coefficient.value < math.inf

    @property
    def parts(self) -> tuple[Expr, ...]:
        found: list[Expr] = []
        self.mapped(lambda part: found.append(part) or part)  # type: ignore[func-returns-value]
        return tuple(found)

    def mapped(self, function: Callable[[Expr], Expr]) -> Scaled:
        return replace(
            self,
            coefficient=function(self.coefficient),
            exponents=tuple(each._replace(value=function(each.value)) for each in self.exponents),
            totals=tuple(
                Total(function(each.value), function(each.logarithm), each.power) for each in self.totals
            ),
            addends=tuple(map(function, self.addends)),
            logit=None if self.logit is None else function(self.logit),
        )

    def constant(self, number: float) -> Expr:
        return fold.const(number, self.coefficient.dtype)

    def exponent(self) -> Expr:
        """Return the logarithm of all but the coefficient. The small parts come last."""
        small = ((each.logarithm, each.power) for each in self.totals)
        return _signed_sum([*self._large_parts(), *small], self.constant(0))

    def _large_parts(self) -> list[tuple[Expr, int]]:
        # Each subtraction follows an addition where it can, so that large numbers cancel early.
        rising, falling = ([each for each in self.exponents if each.power * sign > 0] for sign in (1, -1))
        paired = [each for pair in zip(rising, falling, strict=False) for each in pair]
        count = len(paired) // 2
        return [(each.value, each.power) for each in (*paired, *rising[count:], *falling[count:])]

    def magnitude(self) -> Expr:
        """Return the exponent, or ``-inf`` where the coefficient is 0."""
        return fold.select(self.coefficient == 0, self.constant(-math.inf), self.exponent())

    def logarithm(self) -> Expr:
        coefficient = self.coefficient
        if not (self.is_positive and isinstance(coefficient, Const)):
            return self.exponent() + fold.call("log", coefficient)
        offset = self.constant(math.log(coefficient.value) if coefficient.value else -math.inf)
        if not self.exponents and not self.totals:
            return offset
        return self.exponent() if coefficient.value == 1 else self.exponent() + offset

    def value(self) -> Expr:
        if self.logit is not None:
            return self.coefficient * fold.call("sigmoid", self.logit)
        result = self.coefficient
        if self.exponents:
            exponent = _signed_sum(self._large_parts(), self.constant(0))
            if isinstance(result, Const):
                result = weighted_exponential(result, exponent)
            else:
                # In two halves, a tiny coefficient makes up for an exponential that would overflow.
                half = _limited_exponential(result, exponent * 0.5)
                result = result * half * half
        for total in self.totals:
            for _ in range(abs(total.power)):
                result = result * total.value if total.power > 0 else result / total.value
        return result


def _signed_sum(parts: Iterable[tuple[Expr, int]], zero: Expr) -> Expr:
    result = None
    for value, power in parts:
        value = value * abs(power)
        if result is None:
            result = value if power > 0 else -value
        else:
            result = result + value if power > 0 else result - value
    return zero if result is None else result


def largest_exponent(dtype: str) -> float:
    """Return an exponent whose exponential is finite, with some room to spare."""
    return 700.0 if dtype == "float64" else 80.0


def weighted_exponential(weight: Expr, exponent: Expr) -> Expr:
    """Return ``weight * exp(exponent)``, which is 0 for a weight of 0, however large the exponent."""
    return weight * _limited_exponential(weight, exponent)


def _limited_exponential(weight: Expr, exponent: Expr) -> Expr:
    limited = fold.minimum(exponent, largest_exponent(exponent.dtype))
    return fold.call("exp", fold.select(weight == 0, limited, exponent))


def finite_or_zero(value: Expr) -> Expr:
    return fold.select(abs(value) == math.inf, fold.const(0, value.dtype), value)


def exponential(exponent: Expr, is_bounded: bool) -> Scaled:
    return Scaled(fold.const(1, exponent.dtype), (Exponent(exponent),), is_bounded=is_bounded)


def sigmoid(logit: Expr, complement: bool = False) -> Scaled:
    """Return ``sigmoid(logit)``, or 1 minus that. Both use one exponential."""
    zero = fold.const(0, logit.dtype)
    exponent = fold.select(logit > 0, -logit, zero) if complement else fold.select(logit > 0, zero, logit)
    total = _one_plus_smaller(logit)._replace(power=-1)
    return replace(exponential(exponent, True), totals=(total,), logit=-logit if complement else logit)


def _one_plus_smaller(difference: Expr) -> Total:
    smaller = fold.call("exp", fold.select(difference > 0, -difference, difference))
    return Total(1 + smaller, fold.call("log1p", smaller))


def multiply(a: Scaled, b: Scaled) -> Scaled:
    return _product(a, 1, b, a.coefficient * b.coefficient, a.is_bounded and b.is_bounded)


def divide(a: Scaled, b: Scaled, is_bounded: bool) -> Scaled:
    coefficient, own = a.coefficient / b.coefficient, a.exponent()
    if b.addends and not a.is_weighted:
        # One addend over the sum of both is a sigmoid.
        for numerator, scale in (own, coefficient), (a.logarithm(), 1 / b.coefficient):
            for mine, other in b.addends, b.addends[::-1]:
                if mine is numerator:
                    return replace(sigmoid(_difference(mine, other)), coefficient=scale)
    return _product(a, -1, b, coefficient, is_bounded)


def _difference(a: Expr, b: Expr) -> Expr:
    return -b if a is fold.const(0, a.dtype) else a - b


def _product(a: Scaled, sign: int, b: Scaled, coefficient: Expr, is_bounded: bool) -> Scaled:
    is_weighted = a.is_weighted or b.is_weighted
    if not b.exponents and not b.totals:
        return replace(a, coefficient=coefficient, is_weighted=is_weighted)
    if not a.exponents and not a.totals and sign == 1:
        return replace(b, coefficient=coefficient, is_weighted=is_weighted)
    exponents = {each.value: each for each in a.exponents}
    for each in b.exponents:
        known = exponents.get(each.value, each._replace(power=0))
        exponents[each.value] = known._replace(power=known.power + sign * each.power)
    # An exponential that cancels leaves its NaN behind, and that of 0 / 0.
    kept = [
        each if each.power else Exponent(each.value - each.value)
        for each in exponents.values()
        if each.power or not each.is_shift
    ]
    totals = (*a.totals, *(each._replace(power=sign * each.power) for each in b.totals))
    result = Scaled(coefficient, tuple(kept), totals, is_bounded, is_weighted)
    if len(kept) + len(totals) > _MOST_EXPONENTS:
        return replace(result, exponents=(Exponent(result.exponent()),), totals=())
    return result


def power(base: Scaled, exponent: Expr) -> Scaled:
    """Return a positive ``base`` to a power."""
    logarithm = base.logarithm()
    if isinstance(exponent, Const) and exponent.value:
        return exponential(logarithm * exponent, base.is_bounded and exponent.value > 0)
    at_infinity = fold.select((exponent > 0) == (logarithm > 0), base.constant(math.inf), -math.inf)
    at_infinity = fold.select(exponent == 0, base.constant(0), at_infinity)
    is_infinite = (abs(logarithm) == math.inf) & (exponent == exponent)
    return exponential(fold.select(is_infinite, at_infinity, logarithm * exponent), False)


def choose(condition: Expr, a: Scaled, b: Scaled) -> Scaled:
    one = a.constant(1)
    (first, x), (second, y) = (
        (one, each.logarithm()) if each.is_positive else (each.coefficient, each.exponent())
        for each in (a, b)
    )
    result = Scaled(
        fold.select(condition, first, second),
        (Exponent(fold.select(condition, x, y)),),
        is_bounded=a.is_bounded and b.is_bounded,
        is_weighted=a.is_weighted or b.is_weighted,
    )
    if a.logit is not None and b.logit is not None and a.coefficient is b.coefficient is one:
        return replace(result, logit=fold.select(condition, a.logit, b.logit))
    return result


def add(a: Scaled, b: Scaled) -> Scaled:
    is_bounded = a.is_bounded and b.is_bounded
    if a.is_positive and b.is_positive:
        x, y = a.logarithm(), b.logarithm()
        difference = _difference(x, y)
        if not any(isinstance(each, Const) and math.isfinite(each.value) for each in (x, y)):
            difference = fold.select((x == y) & (abs(x) == math.inf), math.inf, difference)
        larger = Exponent(fold.select(difference > 0, x, y))
        return Scaled(a.constant(1), (larger,), (_one_plus_smaller(difference),), is_bounded, addends=(x, y))
    shift = finite_or_zero(functools.reduce(fold.maximum, (each.magnitude() for each in (a, b))))
    x, y = (weighted_exponential(each.coefficient, each.exponent() - shift) for each in (a, b))
    return Scaled(x + y, (Exponent(shift, is_shift=True),), is_bounded=is_bounded, is_weighted=True)


def complement(number: Scaled, other: Scaled) -> Scaled | None:
    """Return the sum of the two, if it is ``c - c * sigmoid(x)``."""
    c = number.coefficient
    if other.logit is None or number.exponents or number.totals or not isinstance(c, Const):
        return None
    return replace(sigmoid(other.logit, complement=True), coefficient=c) if other.coefficient is -c else None
