import subprocess
import sys

import mpmath
import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops
from tedsl.lang.evaluate import evaluate
from tedsl.rewrite import REWRITES
from tests.autodiff.reference import normal, placeholders, run
from tests.rewrite.rewriting import (
    assert_close,
    calls,
    naive_logsumexp,
    naive_softmax,
    pick,
    reductions,
    results,
    rewritten,
    shifted_log_softmax,
    with_gradient,
)

INF, NAN = np.inf, np.nan
LABELS = np.array([1, 0, 3, 2])
WEIGHTS = np.float32([[0.5, 0.25, 0, 0.25], [0.25] * 4, [0, 0.5, 0.25, 0.25], [0.5, 0, 0.25, 0.25]])
# Float32 overflows and underflows on these, and float64 does not, so the naive float64 result is right.
EXTREME = np.float32([[200, 199, 60, 201], [-200, -203, -201, -199], [90, -90, 89, -30], [0.5, 1, -2, 0]])


def index_level(x, t, w):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(t.shape, lambda i: -te.log(te.exp(x[i, t[i]]) / te.sum(te.exp(x[i, k]), axis=k)))


def masked(x, t, w):
    weights = ops.where(w > 0, ops.exp(x), 0)
    return weights / ops.sum(weights, 1, keepdims=True)


def ignoring(x, t, w):
    log_p = ops.log(naive_softmax(x))
    return te.compute(t.shape, lambda i: te.if_then_else(t[i] != 0, log_p[i, t[i]], 0.0))


NAIVE = {
    "logsumexp": lambda x, t, w: naive_logsumexp(x),
    "over columns": lambda x, t, w: naive_logsumexp(x, 0),
    "over everything": lambda x, t, w: naive_logsumexp(x, None),
    "log of a mean": lambda x, t, w: ops.log2(ops.mean(ops.exp(x * 1.5), 1)),
    "softmax": lambda x, t, w: naive_softmax(x),
    "log of softmax": lambda x, t, w: ops.log(naive_softmax(x)),
    "log of a stable softmax": lambda x, t, w: ops.log(ops.softmax(x, 1)),
    "cross-entropy": lambda x, t, w: ops.mean(naive_logsumexp(x) - pick(x, t)),
    "log, then pick": lambda x, t, w: -ops.mean(pick(ops.log(naive_softmax(x)), t)),
    "pick, then log": lambda x, t, w: -ops.mean(ops.log(pick(naive_softmax(x), t))),
    "one compute": index_level,
    "ignored rows": ignoring,
    "soft targets": lambda x, t, w: -ops.sum(w * ops.log(naive_softmax(x))),
    "the library's": lambda x, t, w: nn.cross_entropy(ops.softmax(x, 1), w),
    "divergence": lambda x, t, w: ops.sum(ops.where(w > 0, w * (ops.log(w) - ops.log(naive_softmax(x))), 0)),
    "entropy": lambda x, t, w: ops.sum(naive_softmax(x) * ops.log(naive_softmax(x)), 1),
    "focal": lambda x, t, w: (1 - pick(naive_softmax(x), t)) ** 2 * ops.log(pick(naive_softmax(x), t)),
    "weighted mean": lambda x, t, w: ops.sum(ops.exp(x) * w, 1) / ops.sum(ops.exp(x), 1),
    "masked softmax": masked,
    "masked logsumexp": lambda x, t, w: ops.log(ops.sum(ops.where(w > 0, ops.exp(x), 0), 1)),
    "rows and columns": lambda x, t, w: ops.sum(naive_logsumexp(x, 0) + naive_logsumexp(x, 1)),
    "a ratio of sums": lambda x, t, w: ops.log(ops.sum(ops.exp(x[:, :2]), 1) / ops.sum(ops.exp(x), 1)),
}


@pytest.mark.parametrize("name", NAIVE)
def test_a_naive_formula_and_its_gradient_no_longer_overflow(name):
    arrays = [EXTREME, LABELS, WEIGHTS]
    assert not all(np.isfinite(each).all() for each in results(NAIVE[name], arrays, ()))
    assert_close(results(NAIVE[name], arrays), results(NAIVE[name], arrays, (), float64=True), 2e-5, 1e-5)


@pytest.mark.parametrize("name", NAIVE)
@pytest.mark.parametrize("names", [["log_sum_exp"], list(REWRITES)])
def test_rows_of_infinities_and_nans_keep_their_answers(name, names):
    x = np.array([[-INF, -INF, -INF, -INF], [1, INF, 2, -INF], [1, 2, NAN, 3], [-INF, -INF, 1, 2]])
    tensors = placeholders([x, LABELS, np.float64(WEIGHTS)])
    before = with_gradient(NAIVE[name], tensors)
    after = rewritten(before, names)
    for rows in [0, 1, 2, 3], [3, 3, 3, 3], [0, 3, 3, 3], [3, 1, 3, 3]:
        feed = dict(zip(tensors, (x[rows], LABELS, WEIGHTS), strict=True))
        (value, gradient), (old_value, old_gradient) = evaluate(after, feed), evaluate(before, feed)
        np.testing.assert_allclose(value, old_value, rtol=1e-12)
        finite = np.isfinite(old_gradient)
        np.testing.assert_allclose(gradient[finite], old_gradient[finite], rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, t: naive_logsumexp(x) - pick(x, t),
        lambda x, t: -(pick(x, t) - naive_logsumexp(x)),
        lambda x, t: -pick(ops.log(naive_softmax(x)), t),
        lambda x, t: -pick(ops.log(ops.softmax(x, 1)), t),
        lambda x, t: -pick(shifted_log_softmax(x), t),
        lambda x, t: ops.logsumexp(x, 1) - pick(x, t),
        lambda x, t: naive_logsumexp(x - pick(x, t)[:, None]),
    ],
)
@pytest.mark.parametrize("names", [["share", "log_sum_exp"], list(REWRITES)])
def test_a_tiny_loss_is_kept(loss, names):
    x, labels = np.float32([[30, 0, 1], [7, 7, -9], [-3, 80, 10]]), np.array([0, 1, 1])
    with mpmath.workdps(60):
        exact = [
            float(mpmath.log(sum(mpmath.exp(float(each)) for each in row)) - float(row[label]))
            for row, label in zip(x, labels, strict=True)
        ]
    assert results(loss, [x, labels], ())[0][0] == 0
    np.testing.assert_allclose(results(loss, [x, labels], names)[0], exact, rtol=1e-5)


def test_a_weight_of_zero_on_the_greatest_term_does_not_lose_the_others():
    def loss(x, w):
        return ops.log(ops.sum(w * ops.exp(x), 1))

    value, gradient = results(loss, [np.float32([[80, -30]]), np.float32([[0, 1]])])
    assert_close([value, gradient], [[-30], [[0, 1]]], 1e-6)


def test_an_empty_row_has_a_logarithm_of_minus_infinity():
    x = te.placeholder((2, te.var("c")))
    (output,) = rewritten([naive_logsumexp(x)], REWRITES)
    assert evaluate(output, {x: np.zeros((2, 0))}).tolist() == [-INF, -INF]


@pytest.mark.parametrize("name", ["cross-entropy", "log, then pick", "pick, then log", "one compute"])
def test_naive_cross_entropy_becomes_as_cheap_as_the_stable_one(name):
    outputs = rewritten(with_gradient(NAIVE[name], placeholders([EXTREME, LABELS, WEIGHTS])))
    assert (calls(outputs, "exp"), calls(outputs, "log"), calls(outputs, "log1p")) == (1, 0, 0)
    assert reductions(outputs).count("max") == 1


@pytest.mark.parametrize("name", ["cross-entropy", "log, then pick", "pick, then log", "one compute"])
def test_a_rewritten_gradient_still_refuses_a_bad_label(name):
    def gradient(*tensors):
        return rewritten(with_gradient(NAIVE[name], tensors)[1:])

    with pytest.raises(te.BoundsError, match="9"):
        run(gradient, normal(4, 4), [0, 9, 1, 1], np.float64(WEIGHTS))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, t: nn.softmax_cross_entropy(x, t, label_smoothing=0.1),
        lambda x, t: ops.softmax(x, 1),
        lambda x, t: ops.mean(ops.exp(x) - x),
        lambda x, t: ops.sum(x * x),
    ],
)
def test_a_graph_with_nothing_to_stabilise_is_returned_as_it_is(loss):
    outputs = rewritten(with_gradient(loss, placeholders([EXTREME, LABELS])), ["share"])
    assert REWRITES["log_sum_exp"](outputs) is outputs


def test_the_default_rewrites_do_not_import_sympy():
    code = (
        "import sys; from tests.rewrite.rewriting import *;"
        "results(lambda x: ops.log(naive_softmax(x)) + shifted_log_softmax(x), [np.ones((2, 3))]);"
        "assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=__file__.rsplit("tests", 1)[0])


def test_a_weight_is_not_read_where_its_sum_is_skipped():
    def loss(x, t, w):
        k = te.reduce_axis((0, 2))
        total = te.compute(t.shape, lambda i: te.sum(w[t[i]] * te.exp(x[i, k]), axis=k, where=t[i] >= 0))
        return ops.log(total)

    value, _ = results(loss, [np.zeros((2, 2)), np.array([-100, 0]), np.array([0.5])])
    assert value.tolist() == [-INF, 0]


def test_an_exponential_that_cancels_leaves_its_nan():
    def cancelling(x, w):
        e = ops.exp(x)
        return e * ops.exp(w) / e + ops.sum(w, 1, keepdims=True)

    result = te.jit(cancelling)(np.float32([[np.nan, 1000]]), np.float32([[1, 0]]))
    np.testing.assert_array_equal(result, [[np.nan, 2]])
