"""Exponents that are never positive."""

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.rewrite.negative_exponents import negative_exponents
from tests.programs import loops, run

X, Y = te.placeholder((6, 6), name="x"), te.placeholder((6, 6), name="y")
PEAK = ops.max(X, axis=1, keepdims=True)


def partial_peak(stop=6, where=lambda k: True):
    k = te.reduce_axis((0, stop))
    return te.compute((6, 1), lambda i, _: te.max(X[i, k], axis=k, where=where(k)))


@pytest.mark.parametrize(
    "result",
    [
        pytest.param(ops.exp(X - PEAK), id="plain"),
        pytest.param(ops.exp(2 * (X - PEAK) / 3), id="scaled"),
        pytest.param(ops.exp(X * Y - ops.max(X * Y, axis=0)), id="a formula, along the other axis"),
        pytest.param(ops.softmax(X, 1), id="softmax"),
    ],
)
def test_an_element_less_its_maximum_is_marked_and_keeps_its_value(result):
    (marked,) = negative_exponents([result])
    assert "exp(-abs(" in loops(te.create_schedule(marked))
    x, y = np.random.default_rng(0).normal(0, 40, (2, 6, 6))
    x[0, 1], x[1, 2], x[2, 3], x[3] = np.nan, np.inf, -np.inf, -np.inf
    np.testing.assert_array_equal(run(marked, {X: x, Y: y}), run(result, {X: x, Y: y}))


@pytest.mark.parametrize(
    "exponent",
    [
        pytest.param(Y - PEAK, id="another tensor"),
        pytest.param(X - ops.max(X, axis=1), id="another row"),
        pytest.param(X - ops.min(X, axis=1, keepdims=True), id="a minimum"),
        pytest.param(X - partial_peak(stop=5), id="part of the row"),
        pytest.param(X - partial_peak(where=lambda k: k % 2 == 0), id="some of the row"),
        pytest.param(PEAK - X, id="the other way round"),
        pytest.param((X - PEAK) * -2, id="a negative scale"),
        pytest.param((X - PEAK) * Y, id="an unknown scale"),
        pytest.param(X - ops.where(ops.isfinite(PEAK), PEAK, 0), id="a maximum that may be dropped"),
    ],
)
def test_what_may_be_positive_is_left(exponent):
    outputs = [ops.exp(exponent)]
    assert negative_exponents(outputs) is outputs


@pytest.mark.parametrize(("cpu", "applied"), [("x86-64-v3", True), ("x86-64-v4", False)])
def test_templates_apply_it_without_avx512(cpu, applied):
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}"
    assert ("exp(-abs(" in loops(te.auto_schedule(ops.softmax(X, 1), target), target)) == applied
