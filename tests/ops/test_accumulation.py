"""The error of a long accumulation does not grow with its length."""

import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops

LENGTH = 3_000_000


def test_a_long_cumsum_and_its_gradient_keep_their_precision():
    x = np.full(LENGTH, 0.7, "float32")
    sums, gradient = te.jit(lambda x: (ops.cumsum(x), te.gradient(ops.cumsum(x), x, x)[0]))(x)
    exact = np.arange(1, LENGTH + 1) * float(x[0])
    assert sums.dtype == "float32" and sums[-1] == 2_100_000
    np.testing.assert_allclose(sums, exact, rtol=1e-7)
    np.testing.assert_allclose(gradient, exact[::-1], rtol=1e-7)


def test_a_long_cumprod_keeps_its_precision():
    x = np.full(LENGTH, 1 + 2**-20, "float32")
    np.testing.assert_allclose(te.jit(ops.cumprod)(x)[-1], (1 + 2**-20) ** LENGTH, rtol=1e-7)


def test_a_long_product_keeps_its_precision():
    x = np.full(LENGTH, 1 + 2**-20, "float32")
    np.testing.assert_allclose(te.jit(ops.prod)(x), (1 + 2**-20) ** LENGTH, rtol=1e-7)


def test_a_running_sum_written_as_a_scan_keeps_its_precision():
    def running(x):
        state = te.placeholder(x.shape)
        return te.scan(x[:1], te.compute(x.shape, lambda t: state[t - 1] + x[t]), state)[-1:]

    assert te.jit(running)(np.full(LENGTH, 0.7, "float32")) == 2_100_000


def test_an_element_that_is_gathered_very_often_gets_its_whole_gradient():
    gradient = te.jit(te.grad(lambda table, indices: ops.sum(table[indices] * 0.7)))
    assert gradient(np.zeros(2, "float32"), np.zeros(LENGTH, "int64")).tolist() == [2_100_000, 0]


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda -emulate", marks=pytest.mark.slow)])
def test_equal_elements_have_no_variance(target):
    def spreads(x):
        return nn.layer_norm(x, (768,)), ops.var(x, 1), ops.std(x), x - x.sum(1)[:, None] / 768

    for result in te.jit(spreads, target)(np.full((3, 768), 10000.1, "float32")):
        assert not result.any()


def test_the_gradient_of_a_large_table_is_right_where_one_element_is_read_very_often():
    gradient = te.jit(te.grad(lambda table, rows, weights: (table[rows] * weights).sum()))
    found = gradient(np.zeros(2**21, "float32"), np.zeros(2**20, "int64"), np.full(2**20, 0.1, "float32"))
    assert found[0] == pytest.approx(0.1 * 2**20, rel=1e-6) and not found[1:].any()
