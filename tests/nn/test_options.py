"""Options may be Python numbers, run-time scalars or tensors, and unused ones cost nothing."""

import math

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import nn, ops
from tedsl.ir.walk import post_order
from tedsl.lang.evaluate import evaluate
from tests.nn.catalogue import CASES, OTHER_OPTIONS, T, X
from tests.ops.harness import placeholders, run
from tests.runtime.cpu.test_plans import python_frames

WITH_FLOATS = [case for case in CASES + OTHER_OPTIONS if any(type(v) is float for v in case.options.values())]


@pytest.mark.parametrize("case", WITH_FLOATS, ids=lambda case: case.name)
@pytest.mark.parametrize("kind", ["scalar", "tensor"])
def test_a_float_option_may_wait_until_the_call(case, kind):
    arrays = case.arrays("float32")
    inputs = placeholders(arrays)
    feed, late = dict(zip(inputs, arrays, strict=True)), {}
    for name, value in case.options.items():
        if type(value) is float:
            late[name] = te.var(name, "float64") if kind == "scalar" else te.placeholder((), name=name)
            feed[late[name]] = value
    loss = case.ours(*inputs, **late)
    results = evaluate([loss, *te.gradient(te.ops.sum(loss), inputs[:1])], feed)
    for result, expected in zip(results, case.reference(arrays, np.ones(results[0].shape)), strict=False):
        assert result.dtype == "float32"
        np.testing.assert_allclose(result, expected, rtol=2e-5, atol=2e-6)


def test_run_time_smoothing_of_zero_tolerates_masked_logits(target):
    step = te.jit(nn.softmax_cross_entropy, target=target)
    x, t = np.array([[0, -math.inf, 0]], "float32"), np.array([0])
    assert step(x, t, label_smoothing=0.0) == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("loss", "name", "good", "bad"),
    [
        (nn.softmax_cross_entropy, "label_smoothing", [0.0, 1.0], [1.5, -1e-300, math.nan, np.float32(2)]),
        (nn.softmax_cross_entropy, "softcap", [5e-30, 30.0], [0.0, -0.0, -1.0, math.inf]),
        (nn.multi_margin_loss, "p", [1.0, 2.0], [1.5, 3.0]),
        (nn.focal_loss, "gamma", [0.0, 2.0], [-1.0]),
        (lambda x, t, half: nn.softmax_cross_entropy(x, t, label_smoothing=2 * half), "half", [0.5], [0.75]),
    ],
)
def test_a_run_time_option_out_of_range_gets_the_error_of_a_constant(target, loss, name, good, bad):
    late, x, t = te.jit(te.grad(loss), target), np.zeros((2, 3), "float32"), np.array([0, 1])

    def error(step, value):
        with pytest.raises(te.ShapeError, match="must be") as caught:
            step(x, t, **{name: value})
        return str(caught.value)

    for value in bad:
        assert error(late, value) == error(te.jit(loss, target, static_argnames=name), value)
        assert all(np.isfinite(late(x, t, **{name: each})).all() for each in good * 2)
    assert error(late, bad[0]) and late.compile_count == 1


def test_an_option_that_changes_within_its_range_runs_no_python():
    step, x, t = te.jit(nn.softmax_cross_entropy), np.zeros((2, 3), "float32"), np.array([0, 1])
    step(x, t, label_smoothing=0.1)
    assert python_frames(lambda: step(x, t, label_smoothing=1.0)) in ([], ["guarded", "guards_hold"])


def test_an_option_made_of_the_batch_size_is_checked_for_each():
    step = te.jit(lambda x, t: nn.softmax_cross_entropy(x, t, label_smoothing=3 / x.shape[0]))
    for n in 4, 5:
        assert step(np.zeros((n, 3)), np.zeros(n, int)) == pytest.approx(math.log(3))
    with pytest.raises(te.ShapeError, match=r"not 1\.5"):
        step(np.zeros((2, 3)), np.zeros(2, int))


def test_arrays_from_a_closure_serve_as_options():
    x, t = np.zeros((2, 2)), np.array([0, 1])
    focal = te.jit(lambda x, t: nn.focal_loss(x, t, gamma=np.array(1.0), alpha=np.array([1.0, 3.0])))
    assert focal(x, t) == pytest.approx(math.log(2))
    assert te.jit(lambda x: nn.gaussian_nll_loss(x, x, np.full((2, 2), math.e)))(x) == pytest.approx(0.5)


def test_an_option_out_of_range_in_an_array_is_refused(target):
    step = te.jit(te.grad(lambda x, t, s: nn.softmax_cross_entropy(x, t, label_smoothing=s)), target)
    x, t = np.zeros((2, 3)), np.array([0, 1])
    with pytest.raises(te.ShapeError, match="label_smoothing must be from 0 to 1, but 's' is not"):
        step(x, t, np.array(1.5))
    np.testing.assert_allclose(step(x, t, np.array(1.0)), 0, atol=1e-15)


def test_a_built_kernel_refuses_an_option_out_of_range():
    x, delta = te.placeholder((2,)), te.var("delta", "float64")
    loss = nn.huber_loss(x, ops.zeros_like(x), delta=delta)
    kernel = te.build(te.auto_schedule(loss), [x, delta, loss])
    assert kernel(np.float32([3, 3]), 1.0) == 2.5
    with pytest.raises(te.ShapeError, match="delta must be above 0"):
        kernel(np.float32([3, 3]), 0.0)


@pytest.mark.parametrize(
    ("loss", "bad", "message"),
    [
        (nn.binary_cross_entropy, 1.5, "input of binary_cross_entropy must be a probability"),
        (nn.binary_cross_entropy, math.nan, "input of binary_cross_entropy must be a probability"),
        (lambda x, y: nn.binary_cross_entropy(y, x), -0.1, "target of binary_cross_entropy must be a"),
        (nn.cross_entropy, -0.1, "probability of cross_entropy must be at least 0"),
        (lambda x, y: nn.js_div(y, x), -0.1, "target of js_div must be at least 0"),
        (lambda x, y: nn.gaussian_nll_loss(y, y, x), -1, "variance must be at least 0"),
    ],
)
def test_data_out_of_range_is_refused_as_a_bad_label_is(target, loss, bad, message):
    x = np.full((2, 40), 0.5, "float32")
    y, x[1, 37] = x.copy(), bad
    with pytest.raises(te.BoundsError, match=message + r".*, but 'x'\[1, 37\] is not"):
        te.jit(te.grad(lambda x, y: loss(x, y)), target)(x, y)


def test_the_plain_loss_touches_each_logit_in_one_exponential_and_one_gradient_stage():
    x, t = placeholders([X.astype("float32"), T])
    loss = nn.softmax_cross_entropy(x, t, weights=None, label_smoothing=0.0, z_loss=0.0)
    stages = [op for op in te.dataflow_graph([loss, *te.gradient(loss, [x])]) if op.input_tensors]
    assert sum(op.shape == X.shape for op in stages) == 2
    assert sum(op.reduction is not None and len(op.shape) > 0 for op in stages) == 3


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_no_float32_value_stands_in_a_float64_loss_or_gradient(case):
    inputs = placeholders(case.arrays("float64"))
    loss = te.ops.sum(case.ours(*inputs))
    stages = te.dataflow_graph([loss, *te.gradient(loss, [inputs[k] for k in case.varied])])
    nodes = post_order(each for op in stages for each in op.expressions)
    assert [node for node in nodes if node.dtype == "float32"] == []


def test_the_log_probabilities_come_with_the_loss():
    log_p = run(lambda x, t: nn.softmax_cross_entropy(x, t, return_log_prob=True)[1], X, T)
    np.testing.assert_allclose(log_p, torch.tensor(X).log_softmax(1), rtol=1e-13)


def test_narrow_labels_listed_weights_and_no_ignore_value_are_accepted():
    x, t, weights = np.zeros((2, 200)), np.array([156, 199], "uint8"), [1.0] * 199 + [3.0]
    for ignored in -100, None:
        total = run(lambda x, t, i=ignored: nn.softmax_cross_entropy(x, t, weights, "sum", i), x, t)
        assert total == pytest.approx(4 * math.log(200))
