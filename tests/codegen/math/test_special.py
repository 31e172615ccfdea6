"""The special functions, compiled, against mpmath and PyTorch."""

import functools

import numpy as np
import pytest
import torch

import tedsl as te
from benchmarks import accuracy
from tedsl import ops
from tedsl.ir.dtypes import INTEGERS
from tests.ops.harness import execute, run

NAMES = ("logit", "erfc", "erfcx", "erfinv", "ndtr", "log_ndtr", "lgamma", "digamma", "i0e", "i1e")
OURS = [getattr(ops, name) for name in NAMES] + [functools.partial(ops.polygamma, n) for n in (1, 2, 5)]
THEIRS = [getattr(torch.special, name.replace("lgamma", "gammaln")) for name in NAMES]
THEIRS += [functools.partial(torch.special.polygamma, n) for n in (1, 2, 5)]


def all_of(x, target):
    placeholder = te.placeholder(x.shape, x.dtype)
    return execute([function(placeholder) for function in OURS], {placeholder: x}, target)


@pytest.mark.parametrize("dtype", accuracy.DTYPES)
def test_special_functions_match_pytorch_on_both_sides_of_zero(dtype, target):
    x = np.concatenate([np.arange(-9.13, 12, 0.37), np.linspace(-0.99, 0.99, 12), [-25.3, 30, 1e4]]).astype(
        dtype
    )
    tolerance = 2e-6 if dtype == "float32" else 1e-12
    for number, (result, theirs) in enumerate(zip(all_of(x, target), THEIRS, strict=True)):
        # PyTorch's trigamma has nine digits, and its ndtr only an absolute precision.
        loose = 1e-8 if number == len(NAMES) else 0
        expected = theirs(torch.tensor(x).double()).to(getattr(torch, dtype))
        np.testing.assert_allclose(result, expected, tolerance + loose, tolerance, err_msg=str(theirs))


@pytest.mark.parametrize("dtype", accuracy.DTYPES)
def test_kernels_and_the_evaluator_agree_at_poles_limits_and_nan(dtype, target):
    limits = np.finfo(dtype)
    sizes = [0.0, limits.smallest_subnormal, limits.tiny, 1.0, 2.0, 2.0**limits.nmant, limits.max, np.inf]
    x = np.array([*sizes, *(-size for size in sizes), 0.5, np.nan], dtype)
    for function, result, expected in zip(OURS, all_of(x, target), all_of(x, None), strict=True):
        np.testing.assert_allclose(result, expected, 8 * limits.eps, limits.tiny, err_msg=str(function))


def test_poles_and_limits_are_pytorchs():
    x = np.array([0.0, -0.0, 1, -1, 2, -3, np.inf, np.nan])
    for name, result, theirs in zip(NAMES, all_of(x, None), THEIRS, strict=False):
        np.testing.assert_allclose(result, theirs(torch.tensor(x)), 1e-12, err_msg=name)


def test_the_slope_of_log_ndtr_keeps_its_precision_far_in_the_lower_tail():
    x = np.float32([-1e2, -1e4, -1e10])
    _, slope = run(ops.log_ndtr, x, target="llvm", grad=True)
    wide = x.astype("float64")
    np.testing.assert_allclose(slope, -wide - 1 / wide + 2 / wide**3, 1e-6)


def test_popcount_counts_the_bits_of_each_width(target):
    arrays = [np.array([0, 1, 5, 127, -1, -128]).astype(dtype) for dtype in INTEGERS]
    feed = {te.placeholder(each.shape, each.dtype): each for each in arrays}
    for where in target, None:
        for array, result in zip(arrays, execute([*map(ops.popcount, feed)], feed, where), strict=True):
            bits = 8 * array.itemsize
            assert result.dtype == array.dtype and result.tolist() == [0, 1, 2, 7, bits, bits - 7]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", accuracy.DTYPES)
@pytest.mark.parametrize("name", accuracy.SPECIAL_FUNCTIONS)
def test_errors_stay_within_their_bounds(name, dtype):
    errors = accuracy.measure(name, dtype, accuracy.runnable_targets().values(), 2000)
    assert np.max(errors) <= accuracy.SPECIAL_FUNCTIONS[name].bound
