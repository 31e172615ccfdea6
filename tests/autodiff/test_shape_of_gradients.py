"""What a gradient costs: which passes over a row it makes, and how it grows with the program."""

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tedsl.ir.walk import post_order
from tests.autodiff.reference import (
    added_operations,
    assert_matches_differences,
    assert_matches_torch,
    normal,
    operations,
    run,
)


def log_softmax(x, temperature=1):
    shifted = (x - ops.max(x, axis=1, keepdims=True)) / temperature
    return shifted - ops.log(ops.sum(ops.exp(shifted), axis=1, keepdims=True))


def pick(x, labels):
    return te.compute(labels.shape, lambda i: x[i, labels[i]])


def focal(x, labels):
    picked = pick(log_softmax(x), labels)
    return ops.mean(-((1 - ops.exp(picked)) ** 2) * picked)


def softmax(x):
    weights = ops.exp(x - ops.max(x, axis=1, keepdims=True))
    return weights / ops.sum(weights, axis=1, keepdims=True)


def logsumexp(x):
    peak = ops.max(x, axis=1)
    shift = ops.where(ops.isfinite(peak), peak, 0)
    return ops.log(ops.sum(ops.exp(x - shift[:, None]), axis=1)) + shift


def smoothed(x, labels):
    log_p = log_softmax(x)
    return ops.mean(-0.9 * pick(log_p, labels) - 0.1 * ops.mean(log_p, axis=1))


LOSSES = {
    "focal": focal,
    "cross-entropy": lambda x, t: -ops.mean(pick(log_softmax(x), t)),
    "with a temperature": lambda x, t: -ops.mean(pick(log_softmax(x, 3.0), t)),
    "of probabilities": lambda x, t: -ops.mean(ops.log(pick(softmax(x), t))),
    "with a guarded shift": lambda x, t: ops.mean(logsumexp(x) - pick(x, t)),
    "smoothed": smoothed,
    "the library's": lambda x, t: -ops.mean(pick(ops.log_softmax(x, 1), t)),
}


def stages_over_rows(loss):
    rows, classes = te.var("n"), te.var("c")
    x, labels = te.placeholder((rows, classes), name="x"), te.placeholder((rows,), "int64", "t")
    output = loss(x, labels)
    added = added_operations(output, te.gradient(output, [x]))
    return [op for op in added if any(axis.extent is classes for axis in (*op.axis, *op.reduce_axis))]


@pytest.mark.parametrize("name", LOSSES)
def test_a_softmax_loss_needs_no_further_reduction_or_function_over_the_row(name):
    assert_matches_differences(LOSSES[name], normal(3, 5), [4, 0, 2])
    for op in stages_over_rows(LOSSES[name]):
        assert op.reduction is None
        assert not any(getattr(node, "function", "negate") != "negate" for node in post_order(op.body))


@pytest.mark.parametrize("name", ["focal", "cross-entropy"])
def test_the_gradient_of_a_row_is_its_exponentials_scaled_plus_one_term_at_the_label(name):
    (op,) = stages_over_rows(LOSSES[name])
    scaled, at_label = op.body[0].operands
    assert [(each.tensor.ndim, scaled.operator) for each in scaled.operands] == [(2, "*"), (1, "*")]
    assert scaled.left.tensor.name == "exp"
    assert str(at_label.condition) == "j == checked(t[i], c)"
    assert op.axis[1] not in at_label.then.free
    assert at_label.otherwise.value == 0


def test_a_shift_that_cancels_gives_ties_the_gradient_of_the_plain_formula():
    gradient = run(te.grad(lambda x: ops.sum(logsumexp(x))), [[5.0, 2, 5, 5]])
    np.testing.assert_allclose(gradient, [[0.3278917438, 0.01632476866, 0.3278917438, 0.3278917438]])


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x, peak: m.log(m.exp(x - peak).sum(1)),
        lambda m, x, peak: m.log(m.exp(x - peak).sum(1)) + 2 * peak[:, 0],
        lambda m, x, peak: m.log(m.exp(x - peak).sum(1) + 1) + peak[:, 0],
        lambda m, x, peak: m.log(m.exp(x - peak).sum(0)) + peak[:, 0],
        lambda m, x, peak: m.log(m.exp(x - peak).sum(1)) + peak.T,
        lambda m, x, peak: m.exp(x - peak) / m.exp((x - peak) * x).sum(1)[:, None],
        lambda m, x, peak: m.where(x > 0, x - peak, 0) + peak,
    ],
)
def test_a_shift_that_does_not_cancel_keeps_its_gradient(formula):
    assert_matches_torch(
        lambda x: formula(ops, x, ops.max(x, 1, keepdims=True)),
        lambda x: formula(torch, x, x.amax(1, keepdim=True)),
        normal(4, 4),
    )


def test_a_shift_that_cancels_only_against_a_stopped_value_keeps_its_gradient():
    def loss(x):
        peak = ops.max(x)
        return ops.sum(x - peak + te.stop_gradient(peak))

    assert run(te.grad(loss), [1.0, 3.0]).tolist() == [1, -1]


def chain(x, length):
    steps = [
        ops.sin,
        lambda y: ops.maximum(y, -5) * 1.01,
        lambda y: y[::-1],
        lambda y: y - ops.max(y) * 0.001,
    ]
    for position in range(length):
        x = steps[position % 4](x)
    return x


def nested(x, depth):
    def element(i):
        value = x[i]
        for level in range(depth):
            value = te.if_then_else(x[i] > -level, te.sin(value), x[i]) if level % 2 else value * 0.99 + x[i]
        return value

    return te.compute(x.shape, element)


def reused(x, levels):
    def element(i):
        value = x[i]
        for _ in range(levels):
            value = te.sin(value) * value * 0.1 + te.tanh(value)
        return value

    y = te.compute(x.shape, element)
    for _ in range(levels):
        y = ops.where(y > 0, y * y, y) * 0.1 - ops.tanh(y)
    return y


def stencil(x, width):
    def element(i):
        value = x[i]
        for offset in range(1, width):
            value = te.sin(value) * te.if_then_else(i + offset < 5, x[i + offset], 1.0)
        return value

    return te.compute(x.shape, element)


def size_of_gradient(program, size):
    x = te.placeholder((5,))
    return sum(
        len(post_order(op.expressions)) for op in operations(te.gradient(ops.sum(program(x, size)), [x]))
    )


@pytest.mark.parametrize("program", [chain, nested, reused, stencil])
def test_a_gradient_grows_in_step_with_its_program(program):
    assert size_of_gradient(program, 80) < 2.3 * size_of_gradient(program, 40)
    assert_matches_differences(lambda x: program(x, 40), normal(5) * 0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("program", "size"), [(chain, 2000), (nested, 5000), (reused, 100)])
def test_a_huge_program_has_a_gradient_of_its_own_order(program, size):
    assert size_of_gradient(program, size) < 1.2 * size / 50 * size_of_gradient(program, 50)
