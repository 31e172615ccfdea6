import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops
from tedsl.lang.evaluate import evaluate
from tests.autodiff.reference import assert_matches_differences, assert_matches_torch, normal


def recur(x, step, first=1):
    state = te.placeholder(x.shape, x.dtype, "state")
    return te.scan(x[:first], te.compute(x.shape, lambda t, i: step(state, t, i)), state)


def network(x, w):
    state, k = te.placeholder(x.shape, x.dtype, "state"), te.reduce_axis((0, 3))
    mixed = te.compute(x.shape, lambda t, i: te.sum(state[t - 1, k] * w[k, i], axis=k))
    return te.scan(te.exp(x[:1]), te.compute(x.shape, lambda t, i: te.tanh(mixed[t, i] + x[t, i])), state)


def coupled(x, w):
    a, b = te.placeholder(x.shape, x.dtype), te.placeholder(x.shape[:1], x.dtype)
    next_a = te.compute(x.shape, lambda t, i: te.sin(a[t - 1, i]) * b[t - 1] + x[t, i])
    next_b = te.compute(b.shape, lambda t: b[t - 1] * w[0, 0] + a[t - 1, 2])
    return te.scan([x[:1], w[:1, 1]], [next_a, next_b], [a, b])[1]


def best_path(x, w):
    k = te.reduce_axis((0, 3))
    return recur(x, lambda s, t, i: te.max(s[t - 1, k] + w[k, i], axis=k) + x[t, i])


def permuted(x, w):
    source = ops.argmax(w, 0)
    return recur(x, lambda s, t, i: te.sin(s[t - 1, source[i]]) * x[t, i])


def normalised(x, w):
    state = te.placeholder(x.shape, x.dtype, "state")
    scores = te.compute(x.shape, lambda t, i: state[t - 1, i] * w[0, i] + x[t, i])
    return te.scan(x[:1], ops.log_softmax(scores, 1), state)


def labels_from_the_state(x, w):
    """Only the labels depend on the state, so the sum of the exponentials lies outside the step."""
    state = te.placeholder(x.shape[:1], x.dtype, "state")
    labels = te.compute(state.shape, lambda t: (state[t - 1] > 1).astype("int64"))
    losses = nn.softmax_cross_entropy(x, labels, reduction="none")
    return te.scan(w[:1, 0], te.compute(state.shape, lambda t: te.sin(state[t - 1]) * losses[t]), state)


SCANS = {
    "log-softmax": normalised,
    "labels from the state": labels_from_the_state,
    "network": network,
    "two states": coupled,
    "two steps back": lambda x, w: recur(x, lambda s, t, i: s[t - 1, i] * w[0, i] + te.sin(s[t - 2, i]), 2),
    "neighbours": lambda x, w: recur(
        x, lambda s, t, i: s[t - 1, i] * x[t, i] + te.if_then_else(i > 0, s[t - 1, i - 1] * w[i, i], 0.0)
    ),
    "best path": best_path,
    "gathered state": permuted,
    "product of inputs": lambda x, w: recur(
        x, lambda s, t, i: s[t - 1, i] * te.prod(x[t, k := te.reduce_axis((0, 3))] + w[i, k], axis=k)
    ),
    "product of the state": lambda x, w: recur(
        x, lambda s, t, i: te.prod(s[t - 1, k := te.reduce_axis((0, 3))] * w[i, k], axis=k) + x[t, i]
    ),
    "no feedback": lambda x, w: recur(x, lambda s, t, i: x[t, i] * w[0, i]),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_has_the_right_slopes(name):
    assert_matches_differences(SCANS[name], normal(5, 3), normal(3, 3, seed=1))


@pytest.mark.parametrize("name", ["network", "two steps back", "log-softmax", "labels from the state"])
def test_a_scan_has_the_right_second_derivative(name):
    first = te.grad(lambda x, w: ops.sum(SCANS[name](x, w) ** 2))
    assert_matches_differences(first, normal(4, 3), normal(3, 3, seed=1))


@pytest.mark.parametrize("shape", [(2, 5), (2, 1), (1, 2)])
def test_a_cumulative_sum_follows_pytorch(shape):
    assert_matches_torch(lambda x: ops.cumsum(x * x, 1), lambda x: (x * x).cumsum(1), normal(*shape))


@pytest.mark.parametrize("length", [0, 1, 4])
def test_a_scan_may_have_any_symbolic_length(length):
    x = te.placeholder((te.var("n"),), "float64")
    gradient = te.grad(lambda x: ops.sum(ops.cumsum(x, 0)))(x)
    assert evaluate(gradient, {x: np.zeros(length)}).tolist() == list(range(length, 0, -1))


def test_a_read_of_the_state_at_no_fixed_distance_is_refused_with_a_fix():
    x = te.placeholder((5, 3))
    with pytest.raises(te.ShapeError, match="another state"):
        te.gradient(ops.sum(recur(x, lambda s, t, i: s[0, i] * x[t, i])), [x])


def controlled(control, x):
    state = te.placeholder(x.shape, x.dtype)
    return te.scan(x[:1], control(te.compute(x.shape, lambda t, i: state[t - 1, i] * x[t, i])), state)


def test_a_step_may_hold_a_checkpoint():
    assert_matches_differences(lambda x: controlled(te.checkpoint(ops.sin), x), normal(5, 3))


def test_a_custom_gradient_in_a_step_is_refused_with_a_fix():
    x = te.placeholder((5, 3))
    with pytest.raises(te.ShapeError, match="around the whole scan"):
        te.gradient(ops.sum(controlled(te.custom_gradient(lambda x: (x, lambda g: -g)), x)), [x])


def test_a_fading_adjoint_keeps_its_value_down_to_the_least_normal_float():
    def last(x):
        return recur(x, lambda s, t, i: te.tanh(s[t - 1, i]) / 2 + x[t, i])[-1].sum()

    gradient = te.jit(te.grad(last))(np.zeros((126, 1), "float32"))
    np.testing.assert_array_equal(gradient[::-1, 0], 0.5 ** np.arange(126))
