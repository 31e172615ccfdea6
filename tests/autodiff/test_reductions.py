import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tedsl.lang.evaluate import evaluate
from tests.autodiff.reference import assert_matches_differences, assert_matches_torch, normal, run

TIED = np.array([[5.0, 2, 5, 5], [1, 1, 7, 3], [2, 9, 0, 5]])


@pytest.mark.parametrize("axis", [0, 1, (0, 1)])
@pytest.mark.parametrize(("ours", "theirs"), [(ops.max, torch.amax), (ops.min, torch.amin)])
def test_ties_in_an_extreme_share_the_gradient(ours, theirs, axis):
    assert_matches_torch(lambda x: ours(x * 2, axis), lambda x: theirs(x * 2, axis), TIED)


def test_a_nan_makes_the_gradient_of_its_maximum_nan():
    assert_matches_torch(lambda x: ops.max(x, 1), lambda x: x.amax(1), [[1, np.nan], [3.0, 2]])


def test_a_maximum_with_a_condition_ignores_ties_outside_it():
    k = te.reduce_axis((1, 4))
    loss = lambda x: te.compute((), lambda: te.max(x[k], axis=k, where=k != 2))  # noqa: E731
    assert run(te.grad(loss), TIED[0]).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("x", [normal(3, 4), np.array([[0.0, 2, 3], [0, 0, 5], [0, 0, 0], [1, 2, 3]])])
def test_a_product_has_first_and_second_derivatives_even_at_zeros(x):
    assert_matches_torch(lambda x: ops.prod(x, 1), lambda x: x.prod(1), x)
    assert_matches_torch(ops.prod, torch.prod, x)
    assert_matches_differences(te.grad(lambda x: ops.sum(ops.prod(x, 1))), x)


@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_product_may_have_any_symbolic_length(length):
    x = te.placeholder((te.var("n"),), "float64")
    gradient = evaluate(te.grad(ops.prod)(x), {x: np.full(length, 2.0)})
    assert gradient.tolist() == [2.0 ** (length - 1)] * length


def test_a_users_reducer_is_differentiated():
    union = te.comm_reducer(lambda a, b: a + b - a * b, lambda dtype: 0)
    j, k = te.reduce_axis((1, 3)), te.reduce_axis((0, 4))
    assert_matches_differences(
        lambda x: te.compute((2,), lambda i: union(te.sin(x[i, j, k]), axis=[j, k], where=j != k)),
        normal(2, 3, 4),
    )


def test_a_tuple_reducer_is_differentiated_through_both_results():
    def merge(a, b):
        peak = te.maximum(a[0], b[0])
        return peak, a[1] * te.exp(a[0] - peak) + b[1] * te.exp(b[0] - peak)

    online = te.comm_reducer(merge, lambda *dtypes: (te.min_value(dtypes[0]), 0))

    def logsumexp(x):
        k = te.reduce_axis((0, 4))
        peak, total = te.compute((3,), lambda i: online((x[i, k], te.const(1, "float64")), axis=k))
        return peak + ops.log(total)

    assert_matches_torch(logsumexp, lambda x: x.logsumexp(1), TIED)


def test_a_reducer_that_carries_an_index_sends_the_gradient_to_its_choice():
    def better(a, b):
        return te.if_then_else(a[1] >= b[1], a[0], b[0]), te.if_then_else(a[1] >= b[1], a[1], b[1])

    argmax = te.comm_reducer(better, lambda index, value: (-1, te.min_value(value)))
    k = te.reduce_axis((0, 4))
    assert_matches_torch(
        lambda x: te.compute((3,), lambda i: argmax((k, x[i, k]), axis=k))[1], lambda x: x.max(1)[0], TIED
    )


def test_both_outputs_of_one_compute_send_their_gradients():
    def both(x):
        a, b = te.compute(x.shape, lambda i: (te.exp(x[i]), te.exp(x[i]) * x[i]))
        return a * ops.sum(b)

    assert_matches_differences(both, normal(4))
