"""Interval arithmetic holds every value that the operator can give."""

import itertools
import math

import pytest

from tedsl.ir import fold
from tedsl.ir.spans import binary_span

SPANS = [(low, high) for low in (-5, -1, 0, 2) for high in (-2, 0, 1, 6) if low <= high]


@pytest.mark.parametrize("operator", ["+", "-", "*", "//", "%", "min", "max", "&", "^", "<<", ">>"])
def test_a_span_holds_every_result_also_when_an_end_is_infinite(operator):
    for a, b in itertools.product(SPANS, SPANS):
        if operator in ("<<", ">>") and b[0] < 0:
            continue
        points = itertools.product(range(a[0], a[1] + 1), range(b[0], b[1] + 1))
        results = [int(fold.binary(operator, fold.index(x), fold.index(y))) for x, y in points]
        for wider in (a, b), ((a[0], math.inf), b), ((-math.inf, a[1]), (b[0], math.inf)):
            low, high = binary_span(operator, *wider)
            assert low <= min(results) and max(results) <= high, wider
