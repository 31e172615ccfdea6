"""Find the scaled form of a value that is made of exponentials.

A form is a few expressions of the stage's axes. Reading the stage substitutes its indices in them, so views,
slices, gathers and concatenations need no rules.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tedsl.autodiff.controls import CustomOp, Redirect
from tedsl.autodiff.stages import is_total
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import ONE, TRUE, ZERO, Binary, Call, Cast, Const, Expr, Has, Read, Reduce, Select
from tedsl.ir.walk import post_order, reads, substitute, substitute_all
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite import scaled, scaled_sums
from tedsl.rewrite.maxima import peak_of, shifted, unfolded
from tedsl.rewrite.scaled import Scaled

_EXPONENTIALS = ("exp", "exp2", "expm1", "sigmoid", "cosh", "sinh")

_DEEPEST = 100
"""How many operators a form is followed through."""
_LARGEST_INLINE, _LARGEST = 48, 600
"""A part of a form with more nodes than the first gets a stage. Past the second, the form is dropped."""


class Forms:
    """Forms are made on demand, and may define stages, which cost nothing if the form is not used."""

    def __init__(self) -> None:
        self.opaque: set[Tensor] = set()
        """Tensors that must still be read, because their gradient is wanted."""
        self.written: dict[Expr, Expr] = {}
        """What each stabilised quotient stands for."""
        self.bodies: dict[ComputeOp, tuple[ComputeOp, Sequence[Expr]]] = {}
        """For each rewritten stage, the original and the new body in its axes, which ``written`` knows."""
        self._sums = scaled_sums.Sums()
        self._known: dict[tuple[Expr | Tensor, tuple[Tensor, ...]], Scaled | None] = {}
        self._sources: dict[Tensor, frozenset[Tensor]] = {}
        self._depth = 0

    def of(self, value: Expr, preferred: tuple[Tensor, ...] = ()) -> Scaled | None:
        """Return the form of ``value``, if it has one. See ``Sums`` for ``preferred``."""
        value = self.written.get(value, value)
        if value.dtype not in FLOATS or not value.has & (Has.READ | Has.CALL) or self._depth > _DEEPEST:
            return None
        if (value, preferred) not in self._known:
            self._depth += 1
            self._known[value, preferred] = self._derive(value, preferred)
            self._depth -= 1
        return self._known[value, preferred]

    def quotient(self, a: Scaled, b: Scaled) -> Scaled:
        is_sum = b.addends or b.shifts or b.is_weighted
        is_normalised = bool(is_sum) and self._read_by(a) <= self._read_by(b)
        return scaled.divide(a, b, is_normalised or (a.is_bounded and not b.exponents))

    def _read_by(self, form: Scaled) -> frozenset[Tensor]:
        """Return the tensors in the exponents. A shift stands for those that it is the maximum of."""
        found = {read.tensor for read in reads(each.value for each in form.exponents) if read.dtype in FLOATS}
        return frozenset().union(*(self._sources.get(tensor, (tensor,)) for tensor in found))

    def _derive(self, value: Expr, preferred: tuple[Tensor, ...]) -> Scaled | None:
        match value:
            case Read():
                return self._read(value, preferred)
            case Call(function, (x,)) if function in _EXPONENTIALS:
                return _exponential(function, x)
            case Call("pow", (Const(base), x)) if is_exponential(value):
                return _exponential("exp", x * math.log(base))
            case Cast(dtype, source) if form := self.of(source, preferred):
                return form.mapped(lambda part: fold.cast(part, dtype))
            case Call("negate", (x,)) if form := self.of(x, preferred):
                return replace(form, coefficient=-form.coefficient)
            case Call("sqrt" | "rsqrt" | "pow" as function, (x, *rest)):
                if (form := self.of(x)) and form.exponents and form.is_positive:
                    half = form.constant(0.5 if function == "sqrt" else -0.5)
                    return scaled.power(form, rest[0] if rest else half)
            case Select(_, a, b) | Binary(_, a, b):
                left = self.of(a, preferred)
                right = self.of(b, () if getattr(value, "operator", "") == "/" else preferred)
                if left or right:
                    return self._combine(value, left or Scaled(a), right or Scaled(b))
        return None

    def _combine(self, value: Expr, a: Scaled, b: Scaled) -> Scaled | None:
        match value:
            case Binary("*"):
                return scaled.multiply(a, b)
            case Binary("/"):
                return self.quotient(a, b)
            case _ if not a.exponents and not b.exponents:
                return None
            case Select(condition):
                return scaled.choose(condition, a, b)
            case Binary("+"):
                return total(a, b)
            case Binary("-"):
                return total(a, replace(b, coefficient=-b.coefficient))
            case Binary("max" | "min" as operator) if a.is_positive and b.is_positive:
                exponent = fold.binary(operator, a.logarithm(), b.logarithm())
                return scaled.exponential(exponent, a.is_bounded and b.is_bounded)
        return None

    def _read(self, read: Read, preferred: tuple[Tensor, ...]) -> Scaled | None:
        tensor = read.tensor
        if not isinstance(tensor.op, ComputeOp) or tensor in self.opaque:
            return None
        op, body = self.bodies.get(tensor.op, (tensor.op, tensor.op.body))
        rule = tensor.op.gradient_rule
        if isinstance(rule, Redirect) and rule.target is not None:
            is_custom = isinstance(rule.target.op, CustomOp)
            return None if is_custom or rule.is_saved else self.of(Read(rule.target, read.indices), preferred)
        if (tensor, preferred) not in self._known:
            form = self._of_stage(tensor, op, body[tensor.value_index], preferred)
            if form and isinstance(rule, Redirect):
                form = form.mapped(lambda part: scaled_sums.without_gradient(op, part))
            self._known[tensor, preferred] = form
        if (form := self._known[tensor, preferred]) is None:
            return None
        indices = (
            ZERO if getattr(index, "extent", None) is ONE and not index.has & Has.CHECKED else index
            for index in read.indices
        )
        point = dict(zip(op.axis, indices, strict=True))
        moved = dict(zip(form.parts, substitute_all(form.parts, point), strict=True))
        result = form.mapped(moved.__getitem__)
        # An index that the form ignores is still checked.
        used = form.exponent().free | form.coefficient.free
        for axis, index in point.items():
            if index.has & Has.CHECKED and axis not in used:
                result = replace(result, coefficient=fold.select(index == index, result.coefficient, 0))
        return result

    def _of_stage(
        self, tensor: Tensor, op: ComputeOp, value: Expr, preferred: tuple[Tensor, ...]
    ) -> Scaled | None:
        if isinstance(value, Reduce):
            form = self._of_reduction(Read(tensor, op.axis), op, value, preferred)
        else:
            form = self.of(value, preferred)
        if form is None or not (form.exponents or form.totals or form.is_weighted):
            return None
        parts = {}
        for part in dict.fromkeys(form.parts):
            size = len(post_order((part,)))
            if size > _LARGEST_INLINE and is_total(part):
                parts[part] = scaled_sums.stage(op, part, "_part")
            elif size > _LARGEST:
                return None
        units = {axis: ZERO for axis in op.axis if axis.extent is ONE}
        return form.mapped(lambda part: substitute(parts.get(part, part), units))

    def _of_reduction(
        self, own: Read, op: ComputeOp, reduction: Reduce, preferred: tuple[Tensor, ...]
    ) -> Scaled | None:
        operator, value = reduction.reducer.operator, reduction.values[0]
        if operator not in ("+", "*", "max", "min"):
            return None
        term = self.of(value)
        # A sum of weighted sums is a layer of a network, not a normaliser.
        if term is None or not term.exponents or term.is_weighted:
            return None
        if operator != "+":
            is_whole = reduction.where is TRUE or operator == "*"
            return scaled_sums.of_logarithms(op, reduction, term) if term.is_positive and is_whole else None
        match unfolded(value):
            case Call("exp", (exponent,)) if (
                row := shifted(exponent, reduction.axes)
            ) and row.where is reduction.where:
                return Scaled(term.constant(1), totals=(scaled_sums.as_total(op, own),))
            case Binary("*", a, b) if scaled_sums.is_contraction(op, reduction, a, b) and self._keeps(value):
                factors = [self.of(each) or Scaled(each) for each in (a, b)]
                return self._sums.of_products(op, reduction, factors, preferred)
        form = self._sums.of_terms(op, reduction, term, preferred)
        self._sources.setdefault(form.shifts[0], self._read_by(term))
        return form

    def _keeps(self, value: Expr) -> bool:
        """Whether looking through the reads of ``value`` skips no tensor that matters to a gradient."""
        while isinstance(value, Read):
            if value.tensor in self.opaque or value.tensor.op.gradient_rule is not None:
                return False
            value = value.tensor.op.body[value.tensor.value_index]
        return True


def is_exponential(node: Expr) -> bool:
    match node:
        case Call("pow", (Const(base), _)):
            return bool(0 < base < math.inf and base != 1)
    return isinstance(node, Call) and node.function in _EXPONENTIALS


def total(a: Scaled, b: Scaled) -> Scaled | None:
    """Return the form of ``a + b``, unless it is better computed as written."""
    for plain, other in (a, b), (b, a):
        if not plain.exponents:
            if found := scaled.complement(plain, other):
                return found
            # What cannot overflow underflows harmlessly beside an ordinary number.
            is_data = plain.coefficient.has & Has.AXIS
            if (other.is_bounded and not _may_vanish(plain)) or (other.is_weighted and is_data):
                return None
    return scaled.add(a, b)


def _may_vanish(form: Scaled) -> bool:
    """Whether it is the 0 from which Python's ``sum`` starts."""
    return isinstance(form.coefficient, Const) and form.coefficient.value == 0


def _exponential(function: str, x: Expr) -> Scaled | None:
    if function == "sigmoid":
        return scaled.sigmoid(x)
    growth = scaled.exponential(x * math.log(2) if function == "exp2" else x, _is_at_most_zero(x))
    if function in ("exp", "exp2"):
        return growth
    if function == "cosh":
        both = scaled.add(scaled.exponential(x, False), scaled.exponential(-x, False))
        return replace(both, coefficient=both.constant(0.5))
    # These two keep their precision near 0.
    if function == "sinh":
        return replace(
            scaled.exponential(fold.select(x > 0, x, -x), False),
            coefficient=fold.select(x > 0, -fold.call("expm1", -2 * x), fold.call("expm1", 2 * x)) * 0.5,
        )
    coefficient = fold.select(x > 0, -fold.call("expm1", -x), fold.call("expm1", x))
    larger = scaled.exponential(fold.select(x > 0, x, 0), False)
    return None if growth.is_bounded else replace(larger, coefficient=coefficient)


def _is_at_most_zero(value: Expr, depth: int = 6) -> bool:
    """Whether an exponent is written so as never to be positive. A wrong yes only leaves it as it is."""
    match unfolded(value) if depth else None:
        case Call("negate", (Call("abs"),)):
            return True
        case Call("negate", (inner,)):
            return _is_at_least_zero(inner)
        case Select(Binary("<" | "<=", Const(0), x), Call("negate", (y,)), z):
            return x is y is z
        case Binary("*" | "/", inner, Const(scale)) | Binary("*", Const(scale), inner):
            return _is_at_most_zero(inner, depth - 1) if scale > 0 else _is_at_least_zero(inner)
        case Binary("*", scaled_factor, factor):
            match unfolded(scaled_factor):
                case Binary("*", Const(scale), other) | Binary("*", other, Const(scale)):
                    return scale < 0 and unfolded(other) is unfolded(factor)
                case Call("negate", (other,)):
                    return unfolded(other) is unfolded(factor)
        case Binary("-", Select(c, low, high), Select(d, larger, smaller)) if c is d:
            return low is smaller and high is larger
        case Binary("-", left, right):
            is_logarithm = getattr(unfolded(right), "function", "") in ("log", "log1p")
            is_reduced = is_logarithm and _is_at_most_zero(left, depth - 1)
            return is_reduced or peak_of(right) is not None
    return False


def _is_at_least_zero(value: Expr) -> bool:
    match unfolded(value):
        case Binary("*", a, b):
            return a is b
        case Call("abs"):
            return True
    return False
