"""A sum that is another sum plus one term."""

import numpy as np
import pytest

import tedsl as te
from tedsl.lang.graph import topological_order
from tedsl.rewrite.leave_one_out import leave_one_out
from tests.programs import loops, run, whole_numbers

X, Y, T = te.placeholder((6, 9), name="x"), te.placeholder((6, 9), name="y"), te.placeholder((6,), "int64")


def sums(left_out=lambda i, k: k == T[i], whole=X, begin=0):
    k, m = te.reduce_axis((2, 9)), te.reduce_axis((2 + begin, 9))
    others = te.compute((6,), lambda i: te.sum(te.if_then_else(left_out(i, k), 0, X[i, k] * 2), axis=k))
    return [others, te.compute((6,), lambda i: te.sum(whole[i, m] * 2, axis=m))]


def reductions(outputs):
    return sum(getattr(op, "reduction", None) is not None for op in topological_order(t.op for t in outputs))


def test_one_sum_serves_both_wherever_the_position_lies():
    outputs = leave_one_out(sums())
    assert reductions(outputs) == 1
    x, t = whole_numbers((6, 9)), np.array([2, 8, 1, 9, -100, 2**62])
    others, total = run(outputs, {X: x, T: t})
    np.testing.assert_array_equal(total, 2 * x[:, 2:].sum(1))
    np.testing.assert_array_equal(others, 2 * np.where(np.arange(9) == t[:, None], 0, x)[:, 2:].sum(1))


@pytest.mark.parametrize(
    "outputs",
    [
        pytest.param(sums(whole=Y), id="other terms"),
        pytest.param(sums(begin=1), id="another range"),
        pytest.param(sums(lambda i, k: k % 2 == T[i]), id="several positions"),
        pytest.param(sums(lambda i, k: X[i, k] == Y[i, 0]), id="a value"),
    ],
)
def test_sums_that_differ_by_more_stay_apart(outputs):
    assert leave_one_out(outputs) is outputs


@pytest.mark.parametrize(("classes", "adds_twice"), [(100, True), (1000, False)])
def test_cross_entropy_adds_a_long_row_once(classes, adds_twice):
    x = te.placeholder((6, classes))
    loss = te.nn.softmax_cross_entropy(x, T)
    assert ("total_acc" in loops(te.auto_schedule([loss, *te.gradient(loss, [x])]))) == adds_twice
