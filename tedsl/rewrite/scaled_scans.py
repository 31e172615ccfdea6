"""Running sums and products of values in scaled form. A sum is shifted by its running maximum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tedsl.autodiff.controls import Redirect
from tedsl.ir import fold
from tedsl.ir.expr import Expr, Read
from tedsl.ir.walk import reads, substitute
from tedsl.lang.broadcast import elementwise
from tedsl.lang.compute import compute
from tedsl.lang.tensor import ComputeOp, ScanOp, Tensor
from tedsl.ops._arguments import replaced
from tedsl.ops._associative import scan_by
from tedsl.ops._cumulative import cummax, cumsum
from tedsl.rewrite import scaled
from tedsl.rewrite.parallel_scans import scan_terms
from tedsl.rewrite.scaled import Exponent, Scaled
from tedsl.rewrite.scaled_forms import Forms
from tedsl.rewrite.scaled_sums import as_total

_WIDE = "float64"


class RunningForms(Forms):
    """Forms that also look through a scan which only adds to its state, or only multiplies it."""

    def __init__(self) -> None:
        super().__init__()
        self.stages: set[Tensor] = set()
        """A graph reads one of these if it uses the form of a scan."""
        self._scans: dict[ScanOp, tuple[ComputeOp, Scaled] | None] = {}

    def _read(self, read: Read, preferred: tuple[Tensor, ...]) -> Scaled | None:
        op = read.tensor.op
        if not isinstance(op, ScanOp) or len(op.state) > 1 or read.tensor in self.opaque:
            return super()._read(read, preferred)
        if op not in self._scans:
            self._scans[op] = self._of_scan(op)
        if (found := self._scans[op]) is None:
            return None
        terms, form = found
        point = dict(zip(terms.axis, read.indices, strict=True))
        return form.mapped(lambda part: substitute(part, point))

    def _of_scan(self, op: ScanOp) -> tuple[ComputeOp, Scaled] | None:
        if (found := scan_terms(op, ("+", "*"))) is None:
            return None
        operator, terms = found[0], found[1].op
        assert isinstance(terms, ComputeOp)
        term = self.of(terms.body[0])
        if term is None or not term.exponents or term.is_weighted:
            return None
        if operator == "+":
            form = _running_sum(op, terms, term)
        elif term.is_positive:
            logarithms = cumsum(_stage(terms, term.logarithm(), f"{op.name}_log"), op.dimension)
            form = scaled.exponential(Read(logarithms, terms.axis), term.is_bounded)
        else:
            return None
        self.stages.update(read.tensor for read in reads(each.value for each in form.exponents))
        return terms, form


def _stage(like: ComputeOp, value: Expr, name: str) -> Tensor:
    return compute(like.shape, lambda *i: substitute(value, dict(zip(like.axis, i, strict=True))), name)


def _running_sum(op: ScanOp, terms: ComputeOp, term: Scaled) -> Scaled:
    """Each step rescales the total so far to its own shift. That is a linear recurrence, so associative."""
    along, axes, dtype = op.dimension, terms.axis, op.dtypes[0]
    peak: Expr = Read(cummax(_stage(terms, term.magnitude(), f"{op.name}_exponents"), along), axes)
    if not term.is_positive:
        # While every weight has been 0, the shift still matters to the weights' gradient.
        unmasked = cummax(_stage(terms, term.exponent(), f"{op.name}_exponents"), along)
        peak = fold.select(peak == -math.inf, Read(unmasked, axes), peak)
    peaks = _stage(terms, peak, f"{op.name}_peak").op.revised(gradient_rule=Redirect(None)).output(0)
    shift = _stage(terms, scaled.finite_or_zero(Read(peaks, axes)), f"{op.name}_shift")
    own = fold.cast(Read(shift, axes), _WIDE)
    before = fold.cast(Read(peaks, replaced(axes, along, fold.maximum(axes[along] - 1, 0))), _WIDE)
    # The shift falls only where the total is 0 or infinite, which any finite decay preserves.
    fall = fold.select(before == math.inf, fold.const(0, _WIDE), before - own)
    decay = fold.call("exp", fold.minimum(fall, scaled.largest_exponent(_WIDE)))
    weight, exponent = (fold.cast(each, _WIDE) for each in (term.coefficient, term.exponent()))
    steps = [
        _stage(terms, decay, f"{op.name}_decay"),
        _stage(terms, scaled.weighted_exponential(weight, exponent - own), f"{op.name}_terms"),
    ]
    total = Read(scan_by(_compose, steps, along, op.name)[1], axes)
    exponents = (Exponent(Read(shift, axes), is_shift=True),)
    form = Scaled(fold.cast(total, dtype), exponents, is_bounded=term.is_bounded, is_weighted=True)
    if not term.is_positive:
        return form
    positive = replace(
        form, coefficient=form.constant(1), totals=(as_total(terms, total),), is_weighted=False
    )
    return positive.mapped(lambda part: fold.cast(part, dtype))


def _compose(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
    """Compose two maps ``total * decay + term``."""
    return [
        elementwise(lambda a, b: a * b, earlier[0], later[0], name="decay"),
        elementwise(lambda total, decay, term: total * decay + term, earlier[1], *later, name="total"),
    ]
