"""Reduce values in scaled form: the greatest exponent is taken out of the sum, as a shift."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tedsl.autodiff.controls import LogOfTotal, Redirect
from tedsl.autodiff.stages import is_total
from tedsl.autodiff.terms import all_in_turn
from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, Axis, Expr, Read, Reduce
from tedsl.ir.walk import substitute
from tedsl.lang import reducers
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite import scaled
from tedsl.rewrite.keys import Keys
from tedsl.rewrite.scaled import Exponent, Scaled, Total

_CONSTANT = Redirect(None)


def stage(like: ComputeOp, value: Expr, suffix: str, rule: Any = None) -> Read:
    """Return a read of a new stage that holds ``value``, over the axes of ``like`` that it uses."""
    used = _used_axes(like, value)
    fresh = spatial_axes([axis.extent for axis in used], [axis.name for axis in used])
    moved = substitute(value, {old: new + old.dom.min for old, new in zip(used, fresh, strict=True)})
    op = define(fresh, (moved,), like.name + suffix, location=like.location, gradient_rule=rule)
    return Read(op.output(0), tuple(axis - axis.dom.min for axis in used))


def without_gradient(like: ComputeOp, value: Expr) -> Expr:
    return stage(like, value, "", _CONSTANT) if value.free else value


def _used_axes(op: ComputeOp, value: Expr) -> tuple[Axis, ...]:
    return tuple(axis for axis in (*op.axis, *op.reduce_axis) if axis in value.free)


def as_total(op: ComputeOp, total: Expr) -> Total:
    return Total(total, stage(op, fold.call("log", total), "_log", LogOfTotal))


@dataclass(frozen=True, eq=False)
class _Shift:
    key: object
    """Equal for the maxima of equal exponents."""
    is_masked: bool
    """Whether it leaves out the terms of weight 0, whose exponents may then be greater."""


class Sums:
    """Makes the stages of shifted sums.

    The sum in a numerator may be given ``preferred`` shifts, those of its divisor. With one of them, both
    use the same exponentials, and a term that underflows is negligible in the quotient.
    """

    def __init__(self) -> None:
        self._keys = Keys()
        self._shifts: dict[Tensor, _Shift] = {}

    def of_terms(self, op: ComputeOp, reduction: Reduce, term: Scaled, preferred: Sequence[Tensor]) -> Scaled:
        """Return the sum of ``term`` over the points of ``reduction``, which is the body of ``op``."""
        one, scale = term.constant(1), term.coefficient
        if scale.free.isdisjoint(reduction.axes) and is_total(scale):
            term = replace(term, coefficient=one)
        else:
            scale = one
        shift, value = self._shifted(op, reduction, term, preferred, headroom=False)
        total = _reduced(op, reduction, value)
        result = Scaled(scale, (Exponent(shift, is_shift=True),), (), term.is_bounded, shifts=(shift.tensor,))
        if term.coefficient is one:
            return replace(result, totals=(as_total(op, total),))
        return replace(result, coefficient=scale * total, is_weighted=True)

    def of_products(
        self, op: ComputeOp, reduction: Reduce, factors: Sequence[Scaled], preferred: Sequence[Tensor]
    ) -> Scaled:
        """Return a contraction. Each factor has a shift of its own, so that it stays a matrix product."""
        shifts, product = [], factors[0].constant(1)
        for factor in factors:
            value = factor.value()
            if factor.exponents:
                shift, value = self._shifted(op, reduction, factor, preferred, headroom=True)
                shifts.append(shift)
            product = product * (value if isinstance(value, Read) else stage(op, value, "_factor"))
        exponents = tuple(Exponent(shift, is_shift=True) for shift in shifts)
        is_bounded = all(factor.is_bounded for factor in factors)
        return Scaled(_reduced(op, reduction, product), exponents, (), is_bounded, is_weighted=True)

    def _shifted(
        self, op: ComputeOp, reduction: Reduce, term: Scaled, preferred: Sequence[Tensor], headroom: bool
    ) -> tuple[Read, Expr]:
        """Return a shift, and ``term`` over its exponential."""
        exponent, weight = term.exponent(), term.coefficient
        maximum = reducers.max.typed((exponent.dtype,))
        greatest = Reduce(maximum, (exponent,), reduction.axes, reduction.where, 0)
        used = _used_axes(op, greatest)
        key = self._keys.of((greatest,), used)
        tensor = next((each for each in preferred if self._shifts[each].key == key), None)
        if tensor is not None:
            shift = Read(tensor, used)
        else:
            counted = all_in_turn((reduction.where, weight != 0))
            peak: Expr = stage(op, Reduce(maximum, (exponent,), reduction.axes, counted, 0), "_peak")
            if headroom:
                # The other factor may be 0 at the peak, so shift no further than overflow demands.
                peak = peak - fold.minimum(fold.maximum(peak, 0), scaled.largest_exponent(peak.dtype) / 2)
            shift = stage(op, scaled.finite_or_zero(peak), "_shift", _CONSTANT)
            is_reusable = len(shift.indices) == len(used)
            self._shifts[shift.tensor] = _Shift(key if is_reusable else None, counted is not reduction.where)
        if self._shifts[shift.tensor].is_masked:
            return shift, scaled.weighted_exponential(weight, exponent - shift)
        return shift, weight * fold.call("exp", exponent - shift)


def _reduced(op: ComputeOp, reduction: Reduce, value: Expr) -> Read:
    return stage(op, Reduce(reduction.reducer, (value,), reduction.axes, reduction.where, 0), "")


def of_logarithms(op: ComputeOp, reduction: Reduce, term: Scaled) -> Scaled:
    """Return the maximum, the minimum or the product of positive terms."""
    reducer = reduction.reducer
    if reducer.operator == "*":
        reducer = reducers.sum.typed((reduction.dtype,))
    exponent = Reduce(reducer, (term.logarithm(),), reduction.axes, reduction.where, 0)
    return scaled.exponential(stage(op, exponent, "_log"), term.is_bounded)


def is_contraction(op: ComputeOp, reduction: Reduce, a: Expr, b: Expr) -> bool:
    """Whether each element of both factors is used for many results."""
    axes = frozenset(axis for axis in op.axis if axis.extent is not ONE)
    reused = (axes & a.free) - b.free and (axes & b.free) - a.free
    return bool(reused) and reduction.where is TRUE and is_total(a, b)
