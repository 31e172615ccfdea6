"""The error of a long accumulation does not grow with its length."""

import numpy as np

import tedsl as te
from tedsl import ops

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
