"""Inputs of the kinds that have broken other loss kernels, on every target."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

import tedsl as te
from tedsl import nn, ops
from tedsl.ir.dtypes import numpy_dtype
from tedsl.nn import softmax_cross_entropy
from tests.ops.harness import execute, placeholders, run

INF = math.inf
X = np.array([[1, 2, 4], [0, -1, 3]], "float32")
CLOSE = {"rtol": 2e-6}


def floats(values):
    return np.array(values, "float32")


def reductions(x, t, target):
    """Return the loss and its gradient for "mean", "sum" and "none", from one kernel."""
    logits, labels = placeholders([x, t])
    losses = [softmax_cross_entropy(logits, labels, reduction=each) for each in ("mean", "sum", "none")]
    gradients = [te.gradient(ops.sum(loss), [logits])[0] for loss in losses]
    results = execute(losses + gradients, {logits: x, labels: t}, target)
    return results[:3], results[3:]


def test_with_everything_ignored_the_mean_is_nan_and_the_gradient_zero(target):
    (mean, total, rows), gradients = reductions(X, np.array([-100, -100]), target)
    assert math.isnan(mean) and total == 0 and rows.tolist() == [0, 0]
    assert_array_equal(gradients, np.zeros((3, 2, 3)))


def test_an_empty_batch_sums_to_zero(target):
    (mean, total, rows), gradients = reductions(np.zeros((0, 5), "float32"), np.zeros(0, "int64"), target)
    assert math.isnan(mean) and total == 0 and rows.shape == (0,)
    assert [each.shape for each in gradients] == [(0, 5)] * 3


def test_a_long_run_of_masked_logits_has_exactly_no_gradient(target):
    x = floats([[-INF] * 8999 + [1, 2]])
    loss, gradient = run(softmax_cross_entropy, x, [8999], target=target, grad=True)
    assert_allclose(loss, 1.313261688, **CLOSE)
    assert_allclose(gradient, [[0] * 8999 + [-0.7310585786, 0.7310585786]], **CLOSE)


def test_a_masked_class_with_probability_zero_adds_nothing(target):
    x, q = floats([[1, -INF, 3]]), floats([[0.25, 0, 0.75]])
    loss, gradient = run(softmax_cross_entropy, x, q, target=target, grad=True)
    assert_allclose(loss, 0.626928011, **CLOSE)
    assert_allclose(gradient, [[-0.130797078, 0, 0.130797078]], **CLOSE)


def test_the_ignore_value_is_never_used_as_an_index(target):
    def smoothed(x, t, weights):
        return softmax_cross_entropy(x, t, weights, label_smoothing=0.3)

    loss, gradient = run(smoothed, X, [-100, 2], floats([0.5, 2, 3]), target=target, grad=True)
    assert_allclose(loss, 0.374864115, **CLOSE)
    assert_allclose(gradient, [[0, 0, 0], [0.02450781661, -0.05151942077, 0.02701160416]], rtol=1e-5)


@pytest.mark.parametrize("function", [softmax_cross_entropy, te.grad(softmax_cross_entropy), nn.nll_loss])
def test_a_label_out_of_range_is_reported_with_its_position(function, target):
    kernel = te.jit(function, target=target)
    for label in 3, -2:
        with pytest.raises(te.BoundsError, match=rf"(?s)\[1\].* {label}\b| {label}\b.*\[1\]"):
            kernel(X, np.array([0, label]))


def test_the_ignore_value_may_lie_outside_the_classes(target):
    rows = run(lambda x, t: softmax_cross_entropy(x, t, None, "none", 77), X, [0, 77], target=target)
    assert_allclose(rows, [3.16984602, 0], **CLOSE)


def test_strided_inputs_and_a_broadcast_upstream_gradient_are_read_rightly(target):
    x = floats(np.arange(12) ** 2 / 16).reshape(3, 4).T
    t = np.array([2, 9, 0, 9, 1, 9, 2, 9])[::2]
    upstream = np.broadcast_to(np.float32(2), (4,))
    logits, labels, head = placeholders([x, t, upstream])
    rows = softmax_cross_entropy(logits, labels, reduction="none")
    outputs = [rows, *te.gradient(rows, [logits], head)]
    loss, gradient = execute(outputs, {logits: x, labels: t, head: upstream}, target)
    assert_allclose(loss, [0.06588390376, 5.036269565, 4.020581139, 0.01194920159], **CLOSE)
    assert_allclose(gradient, 2 * (torch.tensor(x).double().softmax(1).numpy() - np.eye(3)[t]), atol=1e-6)


def test_logits_that_something_else_needs_are_left_alone(target):
    x, t = placeholders([X, np.array([2, 0])])
    h = ops.tanh(x)
    total = softmax_cross_entropy(h, t) + ops.sum(h * h)
    loss, gradient, kept = execute([total, *te.gradient(total, [x]), h], {x: X, t: np.array([2, 0])}, target)
    assert_allclose(loss, 5.298843954, **CLOSE)
    expected = [[0.6998208484, 0.1486019544, 0.002253106631], [-0.3801474836, -0.6161975239, 0.0228329232]]
    assert_allclose(gradient, expected, atol=1e-6)
    assert_allclose(kept, np.tanh(X), **CLOSE)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_accumulate_in_float32_and_round_once(dtype, target):
    x = np.zeros((70_000, 3), numpy_dtype(dtype))
    loss = run(softmax_cross_entropy, x, np.zeros(70_000, "int64"), target=target)
    assert_array_equal(loss, np.array(1.098612289, x.dtype), strict=True)


def test_a_tiny_loss_is_not_rounded_to_zero(target):
    x, t, q = floats([[30, 0, 1]]), np.array([0]), floats([[1, 0, 0]])
    logits, labels, probabilities = placeholders([x, t, q])
    losses = [
        softmax_cross_entropy(logits, labels),
        softmax_cross_entropy(logits, probabilities),
        softmax_cross_entropy(logits, labels, return_log_prob=True)[0],
        nn.nll_loss(ops.log_softmax(logits), labels),
    ]
    assert_allclose(
        execute(losses, {logits: x, labels: t, probabilities: q}, target), 3.4794279e-13, rtol=1e-4
    )


def test_huge_scaled_logits_do_not_overflow(target):
    x = floats([[3.1e12, 1e12, -2e12], [1e10, 7.7e12, 0]])
    loss, gradient = run(lambda x, t: softmax_cross_entropy(x * 0.7, t), x, [0, 1], target=target, grad=True)
    assert loss == 0
    assert_array_equal(gradient, np.zeros((2, 3)))


def test_the_branch_not_taken_leaks_no_nan(target):
    y, gradient = run(
        lambda x: ops.where(x > 0, x * ops.log(x), 0), floats([0, -1, 4]), target=target, grad=True
    )
    assert_allclose(y, [0, 0, 5.545177444], **CLOSE)
    assert_allclose(gradient, [0, 0, 2.386294361], **CLOSE)


def test_ties_in_a_max_share_the_gradient(target):
    x = te.placeholder((4,))
    peak = ops.max(x)
    by_hand = peak + ops.log(ops.sum(ops.exp(x - peak)))
    outputs = [*te.gradient(peak, [x]), by_hand, *te.gradient(by_hand, [x])]
    shares, value, gradient = execute(outputs, {x: floats([5, 2, 5, 5])}, target)
    assert_allclose(shares, [1 / 3, 0, 1 / 3, 1 / 3], **CLOSE)
    assert_allclose(value, 6.115071775, **CLOSE)
    assert_allclose(gradient, [0.3278917438, 0.01632476866, 0.3278917438, 0.3278917438], **CLOSE)


def test_nan_in_an_ignored_row_reaches_neither_loss_nor_gradient(target):
    x = floats([[math.nan, INF, 0], [0, 0, 0]])
    loss, gradient = run(softmax_cross_entropy, x, [-100, 1], target=target, grad=True)
    assert_allclose(loss, math.log(3), **CLOSE)
    assert_allclose(gradient, [[0, 0, 0], [1 / 3, -2 / 3, 1 / 3]], **CLOSE)


@pytest.mark.parametrize(
    "name, x, y",
    [
        ("binary_cross_entropy", [0, 0, 1, 1, 1e-20, 0.5], [0, 1, 0, 1, 1, 0.5]),
        ("binary_cross_entropy_with_logits", [-1e4, 1e4, 0, 0, -20], [1, 0, 1, 0.3, 0]),
        ("hinge_embedding_loss", [2, 1, 0], [-1, 1, -1]),
        ("l1_loss", [1, 2], [1, 0]),
        ("huber_loss", [1, 2, -1, math.nan, INF], [1, 1, 0, 0, 0]),
        ("smooth_l1_loss", [1, 2, -1, math.nan, INF], [1, 1, 0, 0, 0]),
        ("kl_div", [-1, -2], [0, 1]),
    ],
)
def test_saturated_inputs_and_kinks_follow_pytorch(name, x, y):
    x, y = np.array(x, "float64"), np.array(y, "float64")
    theirs = torch.tensor(x, requires_grad=True)
    expected = getattr(F, name)(theirs, torch.tensor(y), reduction="none")
    expected.sum().backward()
    losses, gradient = run(lambda x, y: getattr(nn, name)(x, y, reduction="none"), x, y, grad=True)
    assert_allclose(losses, expected.detach(), rtol=1e-6)
    assert_allclose(gradient, theirs.grad, rtol=1e-12)


@pytest.mark.parametrize(
    "function, x, expected",
    [
        (nn.cross_entropy, [0, 1], [0, -1]),
        (nn.cross_entropy_with_logits, [-INF, 0], [0, -1]),
        (nn.kl_div, [-INF, 0], [0, -0.5]),
        (nn.js_div, [-INF, 0], [0, 0]),
        (lambda x, q: nn.focal_loss(x, ops.argmax(q), gamma=0.5), [-INF, 0], [0, 0]),
    ],
)
def test_a_certain_right_prediction_has_no_loss_and_a_finite_gradient(function, x, expected):
    loss, gradient = run(function, floats(x), floats([0, 1]), grad=True)
    assert loss == 0
    assert_allclose(gradient, expected, atol=1e-7)
