"""The order of a GPU's threads is not ours to choose, so these tests shuffle the terms instead."""

import math

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.lang.evaluate import evaluate
from tedsl.rewrite import REWRITES
from tests.autodiff.reference import placeholders
from tests.devices import CUDA

SUMS = {
    "segment_sum": lambda x, ids: ops.segment_sum(x, ids, 5),
    "at": lambda x, ids: ops.zeros(5, x.dtype).at[ids].add(x),
    "gather's gradient": lambda x, ids: te.grad(lambda table: ops.sum(table[ids] * x))(ops.zeros(5, x.dtype)),
}


def terms(dtype, count=900):
    """Terms of many magnitudes, which are all tiny in one segment, and cancel in another."""
    random = np.random.default_rng(0)
    x = (random.standard_normal(count) * np.exp(random.standard_normal(count) * 5)).astype(dtype)
    ids = random.integers(0, 3, count)
    x[ids == 0] *= 1e-25
    x[:4], ids[:4] = [2.0**26, 1, -(2.0**26), 0.5], 3
    return x, ids


def evaluated(function):
    def run(*arrays):
        tensors = placeholders(arrays)
        outputs = REWRITES["reproducible_scatters"]([function(*tensors)])
        return evaluate(outputs, dict(zip(tensors, arrays, strict=True)))[0]

    return run


def assert_reproducible(run, x, ids):
    first = run(x, ids)
    exact = [math.fsum(x[ids == k].tolist()) for k in range(5)]
    np.testing.assert_allclose(first, exact, rtol=2 * np.finfo(x.dtype).eps)
    for order in np.argsort(x), np.argsort(-abs(x)):
        assert run(x[order], ids[order]).tobytes() == first.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", SUMS.values(), ids=SUMS)
def test_a_sum_is_accurate_and_the_same_in_any_order(function, dtype):
    assert_reproducible(evaluated(function), *terms(dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_a_gpu_does_so_by_default(dtype):
    assert_reproducible(te.jit(SUMS["at"], target=CUDA), *terms(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_infinities_nan_and_the_ends_of_the_range_are_kept(dtype):
    huge, tiny = np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal
    x = np.array([np.inf, 1, np.inf, -np.inf, np.nan, 2, huge, -huge / 2, tiny, 2 * tiny], dtype)
    actual = evaluated(SUMS["segment_sum"])(x, np.arange(10) // 2)
    np.testing.assert_array_equal(actual, np.array([np.inf, np.nan, np.nan, huge / 2, 3 * tiny], dtype))


def test_integers_and_large_float32_tables_keep_their_single_pass():
    x, ids = te.placeholder((100,)), te.placeholder((100,), "int64")
    outputs = [ops.bincount(ids, length=9), ops.zeros(2**22).at[ids].add(x)]
    assert REWRITES["reproducible_scatters"](outputs) is outputs
