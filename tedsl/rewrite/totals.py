"""Sums of exponentials, each with a shifted twin that cannot overflow, and products written with those."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tedsl.autodiff.factors import Factor, multiply
from tedsl.autodiff.stages import Frame, is_total
from tedsl.autodiff.terms import add_terms, all_in_turn
from tedsl.ir import fold
from tedsl.ir.expr import ONE, Axis, Call, Const, Expr, Read
from tedsl.ir.walk import reads, substitute
from tedsl.lang import reducers
from tedsl.lang.tensor import Tensor
from tedsl.rewrite.keys import Keys, corresponding
from tedsl.rewrite.maxima import shifted
from tedsl.rewrite.products import Powers, Product, Sum, only_product


@dataclass(frozen=True, eq=False)
class _Total:
    """As a base, a read of a shifted sum stands for itself times ``exp(peak)``, if there is a peak.

    The peak of a ``weighted`` sum may belong to a term of weight 0, and be far too large. So such a
    sum is only ever shifted in a quotient by an unweighted one with the same peak.
    """

    peak: Expr | None
    weighted: bool
    sources: frozenset[Tensor]


class Totals:
    def __init__(self) -> None:
        self._totals: dict[Tensor, _Total] = {}
        self._peaks: dict[object, Tensor] = {}
        self._keys = Keys()

    def add(
        self, frame: Frame, weight: Expr | None, base: Expr, axes: Sequence[Axis], where: Expr
    ) -> Expr | None:
        """Return a base that stands for the sum of ``weight * base``, where ``base`` is a call of exp."""
        (exponent,), dtype = base.operands, base.dtype
        row = shifted(exponent, axes)
        if row and weight is not None:
            return None
        peak = None if row and row.where is where else self._peak(frame, exponent, axes, where)
        term = base if peak is None else fold.call("exp", exponent - peak)
        total = frame.reduce(
            reducers.sum.typed((dtype,)), term if weight is None else weight * term, axes, where, ""
        )
        assert isinstance(total, Read)
        own = dict(zip(total.indices, total.tensor.op.axis, strict=True))
        peak = None if peak is None else substitute(peak, own)
        self._totals[total.tensor] = _Total(peak, weight is not None, _sources(exponent))
        return total

    def _peak(self, frame: Frame, exponent: Expr, axes: Sequence[Axis], where: Expr) -> Expr:
        """Return the maximum exponent, or 0 if that is infinite: such a row then gives what it did."""
        used = tuple(axis for axis in frame.axes if axis in exponent.free or axis in where.free)
        greatest = reducers.max(exponent, axis=list(axes), where=where)
        key = self._keys.of((greatest,), used)
        if key not in self._peaks:
            peak = frame.reduce(greatest.reducer, exponent, axes, where, "_peak")
            finite = frame.stage(
                fold.select(abs(peak) == math.inf, fold.const(0, peak.dtype), peak), "_shift"
            )
            self._peaks[key] = reads((finite,))[0].tensor
        tensor = self._peaks[key]
        indices = corresponding(used, tensor.op.axis)  # type: ignore[attr-defined]
        return Read(tensor, indices)

    def _peak_of(self, base: Expr) -> Expr | None:
        if not isinstance(base, Read) or (peak := self._totals[base.tensor].peak) is None:
            return None
        return substitute(peak, dict(zip(base.tensor.op.axis, base.indices, strict=True)))

    def balance(self, powers: Powers) -> tuple[list[tuple[Expr, int]], list[tuple[Expr, int]]]:
        """Return exponents and peaks with their powers, after taking each peak from an exponent if it can."""
        exponents = {base.operands[0]: power for base, power in powers.items() if isinstance(base, Call)}
        peaks: dict[Expr, int] = {}
        homes: dict[Expr, frozenset[Tensor]] = {}
        for base, power in powers.items():
            if isinstance(base, Read) and (peak := self._peak_of(base)) is not None:
                peaks[peak], homes[peak] = peaks.get(peak, 0) + power, self._totals[base.tensor].sources
        gaps = []
        for related in True, False:
            for peak in peaks:
                for exponent in exponents:
                    count = min(exponents[exponent], -peaks[peak])
                    if count > 0 and (not related or _sources(exponent) == homes[peak]):
                        gaps.append((exponent - peak, count))
                        exponents[exponent] -= count
                        peaks[peak] += count
        remaining = [(exponent, power) for exponent, power in exponents.items() if power]
        return gaps + remaining, [(peak, power) for peak, power in peaks.items() if power]

    def _weights_are_safe(self, powers: Powers) -> bool:
        totals = [
            (base, power, self._totals[base.tensor])
            for base, power in powers.items()
            if isinstance(base, Read)
        ]
        divisors = {self._peak_of(base) for base, power, total in totals if power < 0 and not total.weighted}
        return all(
            power > 0 and self._peak_of(base) in divisors for base, power, total in totals if total.weighted
        )

    def is_safe(self, value: Sum) -> bool:
        """Whether ``value`` can be computed with no unshifted sum, and no division by an exponential."""
        for product in value:
            if not product.vanishes:
                exponents, peaks = self.balance(product.powers)
                if (
                    peaks
                    or any(power < 0 for _, power in exponents)
                    or not self._weights_are_safe(product.powers)
                ):
                    return False
        return True

    def _mantissa(self, product: Product) -> Expr:
        totals = [(base, power) for base, power in product.powers.items() if isinstance(base, Read)]
        factors = [Factor(base, power < 0) for base, power in totals for _ in range(abs(power))]
        return multiply([Factor(product.coefficient.value), *factors], product.coefficient.value.dtype)

    def value(self, value: Sum, frame: Frame) -> Expr:
        """Write out a safe sum."""
        terms = []
        for product in value:
            result = self._mantissa(product)
            if product.vanishes and isinstance(result, Const) and result.value == 0:
                continue
            axes = {variable for variable in result.free if isinstance(variable, Axis)}
            if axes < {axis for axis in frame.axes if axis.extent is not ONE} and is_total(result):
                result = frame.held(result, (), "_scale")
            for exponent, power in () if product.vanishes else self.balance(product.powers)[0]:
                result = fold.call("exp", exponent) ** power * result
            terms.append(product.coefficient.with_value(result))
        return add_terms(terms).dense() if terms else fold.const(0, value[0].coefficient.value.dtype)

    def logarithm(self, value: Sum, frame: Frame) -> Expr | None:
        """Return the logarithm of a single product, if that takes an exponential out of it."""
        product = only_product(value)
        if product is None or not self._weights_are_safe(product.powers):
            return None
        exponents, peaks = self.balance(product.powers)
        if not exponents and not peaks:
            return None
        parts = exponents + peaks
        if product.coefficient.value is fold.const(1, product.coefficient.value.dtype):
            totals = ((base, power) for base, power in product.powers.items() if isinstance(base, Read))
            parts += [(fold.call("log", base), power) for base, power in totals]
        else:
            parts.append((fold.call("log", self._mantissa(product)), 1))
        (first, power), *rest = parts
        result = first * power
        for part, power in rest:
            result = result + part * power if power > 0 else result - part * -power
        if not product.coefficient.guards:
            return result
        zeros = [each for each in value if each.vanishes]
        absent = self.value(zeros, frame) if zeros else fold.const(0, result.dtype)
        otherwise = fold.const(-math.inf, result.dtype) if isinstance(absent, Const) else absent - math.inf
        return fold.select(all_in_turn(product.coefficient.guards), result, otherwise)


def _sources(exponent: Expr) -> frozenset[Tensor]:
    return frozenset(read.tensor for read in reads((exponent,)) if read.dtype == exponent.dtype)
