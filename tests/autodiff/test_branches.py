import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tests.autodiff.reference import assert_matches_differences, normal, run


def in_one_compute(x):
    return te.compute(x.shape, lambda i: te.if_then_else(x[i] > 0, x[i] * te.log(x[i]), 0.0))


@pytest.mark.parametrize("entropy", [in_one_compute, lambda x: ops.where(x > 0, x * ops.log(x), 0)])
def test_an_untaken_branch_adds_nothing_to_a_first_or_second_derivative(entropy):
    first = te.grad(lambda x: ops.sum(entropy(x)))
    np.testing.assert_allclose(run(first, [0.0, -1, 4]), [0, 0, 2.386294361])
    np.testing.assert_allclose(run(te.grad(lambda x: ops.sum(first(x))), [0.0, -1, 4]), [0, 0, 0.25])


def masked_sum(x, y):
    k = te.reduce_axis((0, 3))
    return te.compute((), lambda: te.sum(y[k], axis=k, where=x[k] > 0))


def deep(x, y):
    for level in range(30):
        y = ops.where(x > -10 - level, y, 0)
    return ops.where(x > 0, y, 0)


def running_sums(x, y):
    return ops.where(ops.arange(3) == 0, ops.cumsum(y[::-1], 0), 0)


ROUTES = {
    "broadcast": lambda x, y: ops.where(ops.stack([x > 0, x > 100]), y, 0),
    "reshape": lambda x, y: ops.where(x[None] > 0, ops.reshape(y, (1, 3)), 0),
    "two uses": lambda x, y: ops.where(x > 0, y, 0) + ops.where(x > 100, y * y, 0),
    "gather": lambda x, y: ops.where(
        x[::-1] > 0, ops.take(y, (x * 0 + 2).astype("int64") - ops.arange(3)), 0
    ),
    "reduction with a condition": masked_sum,
    "row sums": lambda x, y: ops.where(x > 0, ops.sum(ops.stack([y, y], 1), 1) / 2, 0),
    "thirty choices": deep,
    "scan": running_sums,
    "checkpoint": lambda x, y: ops.where(x > 0, te.checkpoint(lambda y: y * 1.0)(y), 0),
    "custom gradient": lambda x, y: ops.where(
        x > 0, te.custom_gradient(lambda y: (y, lambda g: g * y / y))(y), 0
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_mask_reaches_the_nan_through_any_stage_between(route):
    gradient = run(te.grad(lambda x: ops.sum(ROUTES[route](x, ops.sqrt(x)))), [0.0, -1, 4])
    np.testing.assert_allclose(gradient, [0, 0, 0.25])


def test_a_nan_on_the_taken_branch_is_kept():
    assert np.isnan(run(te.grad(lambda x: ops.sum(ops.where(x < 0, ops.sqrt(x), 0))), [-1.0])).all()


def test_the_side_that_a_maximum_drops_adds_nothing():
    gradient = run(te.grad(lambda p: ops.sum(ops.maximum(ops.log(p), -100))), [0.0, 0.5])
    assert gradient.tolist() == [0, 2]


def test_nested_and_shared_choices_have_the_right_slopes():
    def tangle(x, y):
        for level in range(12):
            z = ops.where(x > y * 0.1 * level, ops.sin(x) * y, ops.where(y > 0, x, y - x))
            x, y = ops.where(z > 0, z, y * 0.5), ops.maximum(x, z) - ops.mean(z, 0)
        return x * y

    assert_matches_differences(tangle, normal(4, 5), normal(4, 5, seed=1))
