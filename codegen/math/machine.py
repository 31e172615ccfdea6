"""The building blocks of the math functions, for one floating type on one kind of CPU.

With AVX-512 they use four ``Call`` primitives that no user can write:

- ``scale(x, n)`` is ``x * 2**floor(n)``. An infinite ``n`` gives 0 or infinity even if ``x`` is NaN.
- ``exponent(x)`` is ``floor(log2(abs(x)))``.
- ``mantissa(x)`` is ``x`` scaled into [0.75, 1.5): 1 for zero and infinity, and NaN below zero.
- ``exp2_sixteenths(x)`` is ``2**(j / 16)``, where ``j`` is the last four bits of ``x``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.codegen.math.coefficients import POLYNOMIALS
from tedsl.ir import fold
from tedsl.ir.expr import Bitcast, Call, Expr

Value = Expr | float
_LONG_POLYNOMIAL = 7


class Machine(NamedTuple):
    """All that an expansion depends on."""

    dtype: str
    has_fma: bool
    has_rounding: bool
    has_avx512: bool

    @property
    def is_double(self) -> bool:
        return self.dtype == "float64"

    @property
    def double(self) -> Machine:
        return self._replace(dtype="float64")

    @property
    def fraction_bits(self) -> int:
        return 52 if self.is_double else 23

    @property
    def bias(self) -> int:
        return 1023 if self.is_double else 127

    @property
    def shifter(self) -> float:
        """Adding this to a small number rounds it to an integer, which the sum's last bits then hold."""
        return 1.5 * 2.0**self.fraction_bits

    def number(self, value: Value) -> Expr:
        return value if isinstance(value, Expr) else fold.const(value, self.dtype)

    def bits(self, value: Expr) -> Expr:
        return Bitcast("uint64" if self.is_double else "uint32", value)

    def from_bits(self, bits: Expr) -> Expr:
        return Bitcast(self.dtype, bits)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Expr:
        """Return ``a * b + c``, fused if the CPU can."""
        a, b, c = self.number(a), self.number(b), self.number(c)
        return Call("fma", (a, b, c)) if self.has_fma else a * b + c

    def horner(self, coefficients: Sequence[Value], x: Expr) -> Expr:
        result = self.number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.multiply_add(result, x, coefficient)
        return result

    def polynomial(self, name: str, x: Expr) -> Expr:
        first, *rest = coefficients = POLYNOMIALS[name, self.dtype]
        if len(coefficients) < _LONG_POLYNOMIAL:
            return self.horner(coefficients, x)
        # Pairs of terms halve the dependency chain. The largest term still comes last, for accuracy.
        pairs = [self.horner(rest[k : k + 2], x) for k in range(0, len(rest), 2)]
        return self.multiply_add(self.horner(pairs, x * x), x, first)

    def odd_series(self, name: str, x: Expr) -> Expr:
        """Return ``x + x**3 P(x**2)``. The sign of a zero may be lost."""
        square = x * x
        return self.multiply_add(x * square, self.polynomial(name, square), x)

    def with_sign(self, magnitude: Value, sign: Expr) -> Expr:
        return Call("copysign", (self.number(magnitude), sign))

    def scale(self, x: Expr, power: Expr) -> Expr:
        """Return ``x * 2**power``, for ``x`` near 1 and an integer of at most twice the bias in size."""
        if self.has_avx512:
            return Call("scale", (x, power))
        return self.scale_by_bits(x, self.bits(power + (self.shifter + 2 * self.bias)))

    def scale_by_bits(self, x: Expr, biased: Expr) -> Expr:
        """``scale``, given bits that end in the power plus twice the bias."""
        # Two factors reach subnormals and infinity with one rounding.
        first = (biased >> 1) << self.fraction_bits
        return x * self.from_bits(first) * self.from_bits((biased << self.fraction_bits) - first)

    def normalize(self, x: Expr) -> tuple[Expr, Expr]:
        """Return ``m`` in [0.75, 1.5) and the integer ``k`` for which ``m = x * 2**k``.

        For zero, infinity, NaN and negative numbers, ``log2(m) - k`` is still ``log2(x)``.
        """
        if self.has_avx512:
            scaled = Call("mantissa", (x,))
            return scaled, Call("exponent", (scaled,)) - Call("exponent", (x,))
        width = self.fraction_bits
        subnormal = x < 2.0 ** (1 - self.bias)
        bits = self.bits(fold.select(subnormal, x * 2.0**width, x)) + (1 << width - 1)
        mantissa = self.from_bits((bits & (1 << width) - 1) + (2 * self.bias - 1 << width - 1))
        # The exponent field becomes the last bits of 2**width: few CPUs convert vectors of int64.
        field = self.from_bits((bits >> width) | (self.bias + width << width))
        offset = 2.0**width + self.bias
        power = fold.select(subnormal, self.number(offset + width), offset) - field
        unusual = fold.select(x == 0, math.inf, fold.select(x < 0, math.nan, -x))
        return mantissa, fold.select((x > 0) & (x < math.inf), power, unusual)

    def exact_product(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        """Return the rounded product and what the rounding lost, barring overflow and underflow."""
        product = a * b
        if self.has_fma:
            return product, Call("fma", (a, b, -product))
        (a_high, a_low), (b_high, b_low) = self._halves(a), self._halves(b)
        return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low

    def rounded_product(self, value: tuple[Expr, Expr], factor: tuple[float, float]) -> Expr:
        """Multiply two numbers, each the sum of a large and a small part."""
        product, lost = self.exact_product(value[0], self.number(factor[0]))
        return product + self.multiply_add(value[1], factor[0], self.multiply_add(value[0], factor[1], lost))

    def _halves(self, x: Expr) -> tuple[Expr, Expr]:
        dropped = self.fraction_bits // 2 + 1
        high = self.from_bits((self.bits(x) + (1 << dropped - 1)) >> dropped << dropped)
        return high, x - high


def ordered_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """Return the rounded sum and what the rounding lost. ``larger`` may also be zero."""
    total = larger + smaller
    return total, smaller - (total - larger)


def exact_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """``ordered_sum`` for any two numbers."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)
