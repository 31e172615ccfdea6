"""Running maxima and sums, and ``ops.associative_scan``: short ones in turn, and long ones in blocks."""

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tedsl.lang.tensor import ScanOp
from tests.autodiff.reference import assert_matches_differences
from tests.devices import CUDA
from tests.ops.harness import Case, compare, fractions, integers, run, uniform

TIES = integers(2, 1100, high=40).astype(float).cumsum(1) // 500
NAN = np.array([[1.0, 3.0, np.nan, 4.0, np.nan]])


def affine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def decayed(a, b):
    results = [b[-1]]
    for scale, term in zip(a.flip(0)[1:], b.flip(0)[1:], strict=True):
        results.append(results[-1] * scale + term)
    return torch.stack(results[::-1])


def chained(matrices):
    results = [matrices[0]]
    for each in matrices[1:]:
        results.append(results[-1] @ each)
    return torch.stack(results)


def running(name, x, axis):
    theirs = (lambda x: x.cummax(axis)[0]) if name == "cummax" else lambda x: getattr(x, name)(axis)
    return Case(f"{name} {x.shape}", lambda x: getattr(ops, name)(x, axis), theirs, (x,))


def recurrence(length):
    inputs = fractions(length, 2), uniform(length, 2)
    return Case(f"affine {length}", lambda *xs: ops.associative_scan(affine, xs, True)[1], decayed, inputs)


LONG = [
    running("cummax", TIES, 1),
    running("logcumsumexp", uniform(1100) * 400, 0),
    running("cumsum", uniform(1100, 2), 0),
    recurrence(1030),
]
SHORT = [
    running("cummax", NAN, 1),
    running("cummax", uniform(1, 3), 0),
    running("logcumsumexp", uniform(3, 4, 2), 1),
    running("logcumsumexp", uniform(0, 3), 0),
    recurrence(5),
    Case("matrices", lambda x: ops.associative_scan(ops.matmul, x), chained, (uniform(4, 2, 2),)),
]
by_name = {"ids": lambda case: case.name}


@pytest.mark.parametrize("case", SHORT, **by_name)
def test_a_scan_and_its_gradient_match_pytorch(case):
    compare([case], "float64")
    compare([case], "float64", symbolic=True)


@pytest.mark.parametrize("target", ["llvm", pytest.param(CUDA, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case",
    [LONG[2], *(pytest.param(each, marks=pytest.mark.slow) for each in LONG[:2] + LONG[3:])],
    **by_name,
)
def test_a_scan_in_blocks_matches_pytorch(case, target):
    compare([case], "float64", target)


@pytest.mark.slow
@pytest.mark.parametrize("case", LONG + SHORT, **by_name)
def test_a_scan_of_symbolic_length_matches_pytorch(case):
    compare([case], "float64", "llvm", symbolic=True)


@pytest.mark.slow
def test_logcumsumexp_has_a_second_derivative():
    assert_matches_differences(te.grad(lambda x: ops.sum(ops.logcumsumexp(x, 0) ** 2)), uniform(1030))


def test_logcumsumexp_takes_infinities():
    x = np.array([-np.inf, -np.inf, 0.0, np.inf, 1.0])
    assert run(lambda x: ops.logcumsumexp(x, 0), x).tolist() == [-np.inf, -np.inf, 0, np.inf, np.inf]


@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_no_step_of_a_long_sum_waits_for_more_than_a_few_hundred_others(target):
    x = te.placeholder((2**21,))
    state = te.placeholder(x.shape)
    by_hand = te.scan(x[:1], te.compute(x.shape, lambda t: state[t - 1] + x[t]), state)
    outputs = [by_hand, ops.cumsum(x * x), *te.gradient(ops.cumsum(x), x, x), ops.cummax(x)]
    outputs.append(ops.cumsum(x[None] + 1, 1))
    scans = [
        stage.op for stage in te.auto_schedule(outputs, target=target).stages if isinstance(stage.op, ScanOp)
    ]
    assert max(op.shape[op.dimension] for op in scans) == 128


@pytest.mark.slow
def test_lengths_come_to_share_a_kernel():
    jitted = te.jit(ops.cummax)
    for length in 5, 6, 7, 8, 2000:
        x = uniform(length)
        np.testing.assert_array_equal(jitted(x), np.maximum.accumulate(x))
    assert jitted.compile_count <= 3
