"""Float32 overflows on these inputs and float64 does not, so the formula as written is right in float64."""

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.rewrite import REWRITES
from tests.devices import CUDA
from tests.rewrite.rewriting import assert_close, results

X = np.float32([[200, 199, 60, 201], [-200, -203, -201, -99], [-90, -90, 89, -30]])
W = np.float32([[0.5, 0, 2, 1], [1, 0.25, 0, 3], [2, 1, 1, 0]])


def running(x):
    return ops.cumsum(x, 1)


FORMULAS = {
    "logarithm": lambda x, w: ops.log(running(ops.exp(x))),
    "one row": lambda x, w: ops.log(running(ops.exp(x[:1]))),
    "weights": lambda x, w: ops.log(running(w * ops.exp(x))),
    "from the end": lambda x, w: ops.exp(x) / running(ops.exp(x)[:, ::-1])[:, ::-1],
    "running average": lambda x, w: running(ops.exp(x) * (w - 1)) / running(ops.exp(x)),
    "product": lambda x, w: ops.log(ops.cumprod(ops.sigmoid(x / 2), 1)),
    "in a loop": lambda x, w: ops.fori_loop(0, 2, lambda _, c: ops.log(running(ops.exp(c))), x),
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_a_running_total_of_exponentials_and_its_gradient_do_not_overflow(formula):
    expected = results(formula, [X, W], names=(), float64=True)
    assert_close(results(formula, [X, W]), expected, rtol=1e-4, atol=1e-5)


def test_a_weight_of_zero_has_its_gradient():
    def formula(w, x):
        return ops.log(running(w * ops.exp(x)))

    arrays = [W, np.float32([[200, 199, 198, 201]] * 3)]
    assert_close(results(formula, arrays), results(formula, arrays, names=(), float64=True), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", CUDA])
def test_a_long_one_runs_in_blocks_and_takes_infinities(target):
    x = np.random.default_rng(0).standard_normal(3000) * 900
    x[:200], x[-5] = -np.inf, np.inf
    actual = te.jit(lambda x: ops.log(ops.cumsum(ops.exp(x))), target=target)(x)
    np.testing.assert_allclose(actual, np.logaddexp.accumulate(x), rtol=1e-14)


def test_a_running_sum_under_no_logarithm_is_left_alone():
    x = te.placeholder((5,))
    outputs = [ops.cumsum(ops.exp(x)), ops.log(ops.sum(ops.exp(x)))]
    assert REWRITES["stabilise_scans"](outputs) is outputs
