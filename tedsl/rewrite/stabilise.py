"""The rewrite "stabilise": take logarithms and quotients of exponentials without forming those.

Only forward formulas need rules. A gradient of anything that changes is derived again from the stable
graph, so it is as stable as the value, whatever gathers, masks or scans lie between.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tedsl.autodiff.derivation import origin, sources
from tedsl.ir import fold
from tedsl.ir.dtypes import working_dtype
from tedsl.ir.expr import Binary, Call, Const, Expr, Has, Read
from tedsl.ir.walk import post_order, rewrite_all
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import ComputeOp, Operation, ScanOp, Tensor
from tedsl.rewrite import scaled
from tedsl.rewrite.maxima import peak_of, unfolded
from tedsl.rewrite.parallel_scans import scan_terms
from tedsl.rewrite.rederive import Rederiver
from tedsl.rewrite.scaled import Scaled
from tedsl.rewrite.scaled_forms import Forms, is_exponential, total
from tedsl.rewrite.scaled_scans import RunningForms

_LOGARITHMS = {"log": 1.0, "log2": 1 / math.log(2), "log10": 1 / math.log(10)}
_SATURATING = ("tanh", "sigmoid", "erf", "atan", "exp", "expm1")


def stabilise(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Stabilise ``log(sum(exp(x)))``, ``exp(x) / sum(exp(x))``, ``log(sigmoid(x))`` and their kin."""
    order = topological_order((tensor.op for tensor in outputs), sources)
    return _Stabiliser(order, Forms()).run(outputs) if _has_exponentials(order) else outputs


def stabilise_scans(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Do the same through running sums and products, if the graph has one such as ``log(cumsum(exp(x)))``."""
    order = topological_order((tensor.op for tensor in outputs), sources)
    scans = [op for op in order if isinstance(op, ScanOp) and len(op.state) == 1 and origin(op) is None]
    terms = [found[1].op for op in scans if (found := scan_terms(op, ("+", "*")))]
    if not _has_exponentials(topological_order(terms)):
        return outputs
    forms = RunningForms()
    results = _Stabiliser(order, forms).run(outputs)
    used = (each for op in topological_order(tensor.op for tensor in results) for each in op.outputs)
    return outputs if forms.stages.isdisjoint(used) else results


def _has_exponentials(order: Sequence[Operation]) -> bool:
    calls = post_order((each for op in order for each in op.expressions), lambda node: node.has & Has.CALL)
    return any(map(is_exponential, calls))


class _Stabiliser(Rederiver):
    def __init__(self, order: Sequence[Operation], forms: Forms) -> None:
        super().__init__(order)
        self._forms = forms
        self._reciprocals: set[Expr | Tensor] = set()
        """Multiples of the reciprocal of an exponential, by which multiplying is dividing."""
        self._body: Sequence[Expr] = ()

    def copy(self, op: Operation) -> Operation:
        copy = super().copy(op)
        if isinstance(op, ComputeOp) and isinstance(copy, ComputeOp) and not self.is_derived_again(op):
            self._forms.bodies[copy] = op, self._body
            pairs = zip(copy.outputs, self._body, strict=True)
            self._reciprocals.update(tensor for tensor, value in pairs if value in self._reciprocals)
        self._forms.opaque.update(
            copy.output(each.value_index) for each in op.outputs if each in self.variables
        )
        return copy

    def formulas(self, op: ComputeOp, body: Sequence[Expr]) -> Sequence[Expr]:
        self._body = rewrite_all(body, self._stable, lambda node: node.has & (Has.READ | Has.CALL))
        return self._body

    def _stable(self, node: Expr) -> Expr | None:
        match node:
            case Call(function, (x,)) if function in _LOGARITHMS:
                if (form := self._forms.of(x)) and form.exponents:
                    return form.logarithm() * _LOGARITHMS[function]
            case Call("log1p", (x,)) if (form := self._forms.of(x)) and form.exponents:
                return _logarithm_of_one_plus(form)
            case Call(function, (x,)) if function in _SATURATING and (form := self._forms.of(x)):
                if self._overflows_by_rows(x):
                    return None
                if (value := _saturated(function, x, form)) is not None:
                    self._forms.written[value] = node  # A logarithm of it needs the true argument.
                return value
            case Binary("/", a, b):
                return self._quotient(node, a, b)
            case Read(tensor) if tensor in self._reciprocals:
                self._reciprocals.add(node)
            case Binary("*", a, b) if a in self._reciprocals or b in self._reciprocals:
                first, second = self._forms.of(a), self._forms.of(b)
                if first and second and first.exponents and second.exponents:
                    return self._standing_for(node, scaled.multiply(first, second))
                self._reciprocals.add(node)
        return None

    def _overflows_by_rows(self, x: Expr) -> bool:
        """Whether it is ``y - max(y)`` with one exponential for all the row, whose overflow is NaN anyway."""
        match unfolded(x):
            case Binary("-", y, peak) if peak_of(peak) is not None and (form := self._forms.of(y)):
                return not form.is_weighted and form.exponent().free.isdisjoint(y.free - peak.free)
        return False

    def _quotient(self, node: Expr, a: Expr, b: Expr) -> Expr | None:
        divisor = self._forms.of(b)
        if divisor is None or not divisor.exponents:
            return None
        numerator = self._forms.of(a, divisor.shifts) or Scaled(a)
        if divisor.is_bounded and not numerator.exponents:
            return None  # If this overflows, so does the true quotient.
        result = self._standing_for(node, self._forms.quotient(numerator, divisor))
        if not numerator.exponents:
            self._reciprocals.add(result)
        return result

    def _standing_for(self, node: Expr, form: Scaled) -> Expr:
        value = form.value()
        if value is not node:
            self._forms.written[value] = node
        return value


def _saturated(function: str, x: Expr, form: Scaled) -> Expr | None:
    """Keep the argument of ``tanh(exp(x))`` finite, so that its gradient is 0 and not 0 times infinity."""
    scale = form.coefficient
    grows = function.startswith("exp")
    if form.is_bounded or not form.exponents or (grows and form.is_positive):
        return None
    if not isinstance(scale, Const):
        if not form.is_weighted and not form.totals and form.exponent().free < scale.free:
            # A factor that many elements share is kept finite, which needs no test of each element.
            exponent = fold.minimum(form.exponent(), math.log(np.finfo(working_dtype(x.dtype)).max) - 0.01)
            return fold.call(function, scale * fold.call("exp", exponent))
        # The side that a choice does not take adds nothing to a gradient.
        has_overflowed = x == -math.inf if grows else abs(x) == math.inf
        infinity = fold.select(x > 0, form.constant(math.inf), -math.inf)
        return fold.call(function, fold.select(has_overflowed, infinity, x))
    size = replace(form, coefficient=abs(scale)).logarithm()
    argument = fold.call("exp", fold.minimum(size, scaled.largest_exponent(size.dtype) / 2))
    return fold.call(function, argument if scale.value >= 0 else -argument)


def _logarithm_of_one_plus(form: Scaled) -> Expr | None:
    whole = total(Scaled(form.constant(1)), form)
    if whole is None:
        return None
    if not whole.is_weighted:
        return whole.logarithm()
    # A sum with weights loses a tiny term, so it serves only near overflow.
    is_small = form.magnitude() < scaled.largest_exponent(form.coefficient.dtype) / 2
    return fold.select(is_small, fold.call("log1p", form.value()), whole.logarithm())
