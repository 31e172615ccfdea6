import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.lang.evaluate import evaluate
from tedsl.rewrite import REWRITES
from tests.autodiff.reference import normal, operations, run
from tests.rewrite.rewriting import assert_close, calls, pick, reductions, results, with_gradient

share = REWRITES["share"]


def test_equal_stages_are_merged_through_copies_and_kept_axes():
    def twice(x):
        first = ops.sum(ops.exp(te.stop_gradient(x)), 1, keepdims=True)
        return first * ops.expand_dims(ops.sum(ops.exp(x.T.T), 1), 1)

    x = te.placeholder((3, 4), "float64")
    outputs = share([twice(x)])
    assert len(operations(outputs)) == 4
    np.testing.assert_allclose(
        evaluate(outputs[0], {x: normal(3, 4)})[:, 0], np.exp(normal(3, 4)).sum(1) ** 2
    )


def test_stages_that_differ_in_a_reducer_a_range_or_a_sign_of_zero_stay_apart():
    x = te.placeholder((4, 4))
    outputs = [ops.sum(x, 1), ops.sum(x, 0), ops.max(x, 1), x * 0.0, x * -0.0]
    for dom in (0, 3), (1, 4):
        k = te.reduce_axis(dom)
        outputs.append(te.compute((4,), lambda i: te.sum(x[i, k], axis=k)))  # noqa: B023
    assert share(outputs) is outputs


def test_equal_outputs_stay_distinct_and_untouched_stages_are_reused():
    x = te.placeholder((3,))
    first, second = ops.exp(x), ops.exp(x)
    outputs = share([first, second])
    assert outputs[0] is first
    assert outputs[1].op.input_tensors[0] is first


def test_a_call_that_a_gradient_repeats_gets_one_stage():
    def loss(x):
        k = te.reduce_axis((0, 4))
        return te.compute((3,), lambda i: te.sum(te.exp(te.tanh(x[i, k])), axis=k))

    outputs = with_gradient(loss, [te.placeholder((3, 4))])
    assert (calls(outputs, "exp"), calls(share(outputs), "exp"), calls(share(outputs), "tanh")) == (2, 1, 1)
    assert_close(results(loss, [normal(3, 4)], ["share"]), results(loss, [normal(3, 4)], ()), 0)


def test_a_call_over_more_elements_than_any_input_gets_no_stage():
    a, b, k = te.placeholder((5, 6)), te.placeholder((6, 7)), te.reduce_axis((0, 6))
    product = te.compute((5, 7), lambda i, j: te.sum(te.exp(a[i, k] + b[k, j]), axis=k))
    assert (
        max(len(op.shape) for op in operations(share([product, *te.gradient(ops.sum(product), [a, b])]))) == 2
    )


def test_what_a_checkpoint_computes_again_is_not_merged():
    outputs = with_gradient(te.checkpoint(lambda x: ops.sum(ops.exp(x), 1) ** 2), [te.placeholder((3, 4))])
    assert (calls(share(outputs), "exp"), reductions(share(outputs))) == (2, ["sum", "sum"])


def test_reading_through_a_broadcast_keeps_the_check_of_a_label():
    with pytest.raises(te.BoundsError):
        run(lambda x, t: share([pick(ops.broadcast_to(x, (2, 3)), t)]), np.ones((2, 1)), [0, 3])


def test_scans_and_scatters_are_rebuilt_around_merged_stages():
    def loss(x, rows):
        y = ops.cumsum(ops.exp(x.T.T), 1) * ops.cumsum(ops.exp(x), 1)
        return ops.take(y, rows, 0) * ops.take(ops.prod(x, 1, keepdims=True), rows, 0)

    arrays = [normal(3, 4), np.array([2, 2, 0])]
    assert_close(results(loss, arrays, REWRITES), results(loss, arrays, ()), 1e-14)


def test_a_softplus_of_each_sign_shares_its_calls_and_keeps_its_slope_at_zero():
    x, values = te.placeholder((4,), "float64"), np.array([-3.0, 0.0, 2.0, 800.0])
    loss = (2 * ops.softplus(x) + ops.softplus(-x)).sum()
    outputs = share([loss, *te.gradient(loss, [x])])
    assert (calls(outputs, "exp", 1), calls(outputs, "log1p", 1)) == (1, 1)
    value, slope = (evaluate(each, {x: values}) for each in outputs)
    np.testing.assert_allclose(value, (2 * np.logaddexp(0, values) + np.logaddexp(0, -values)).sum())
    np.testing.assert_allclose(slope, 3 / (1 + np.exp(-values)) - 1)
