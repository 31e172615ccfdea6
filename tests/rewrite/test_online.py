import itertools

import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops
from tedsl.ir import fold
from tedsl.ir.walk import combine
from tedsl.lang.evaluate import evaluate
from tedsl.rewrite import REWRITES
from tests.autodiff.reference import normal, operations, placeholders
from tests.rewrite.rewriting import (
    assert_close,
    naive_logsumexp,
    pick,
    reductions,
    results,
    rewritten,
    shifted_log_softmax,
)

INF = np.inf
ROWS = np.array(
    [[1, 3, 3, -2], [-INF, -INF, 1, 2], [-INF] * 4, [0, INF, 1, 2], [np.nan, 0, 1, 2], [9, 7, 5, 0]]
)
ARRAYS = [ROWS, np.array([1, 2, 0, 1, 2, 0]), normal(6, 4)]


def shifted_sum(term):
    return lambda x, t, w: ops.sum(term(x, ops.max(x, 1, keepdims=True), w), 1)


MERGED = {
    "the library's loss": lambda x, t, w: nn.softmax_cross_entropy(x, t, reduction="none"),
    "log_softmax": lambda x, t, w: ops.log_softmax(x, 1),
    "softmax over columns": lambda x, t, w: ops.softmax(x.T * 2, 0),
    "logsumexp": lambda x, t, w: ops.logsumexp(x, 1),
    "by hand": lambda x, t, w: pick(shifted_log_softmax(x), t),
    "naive": lambda x, t, w: naive_logsumexp(x),
    "a temperature": shifted_sum(lambda x, m, w: ops.exp((x - m) / 3)),
    "base two": shifted_sum(lambda x, m, w: te.exp2(x - m)),
    "a square": shifted_sum(lambda x, m, w: ops.exp(x - m) ** 2),
    "weights": shifted_sum(lambda x, m, w: ops.exp(x - m) * (w * w)),
}


@pytest.mark.parametrize("name", MERGED)
def test_a_maximum_and_its_sums_take_one_pass_and_keep_their_values(name):
    names = [each for each in REWRITES if each != "compact_rows"]
    assert reductions(rewritten([MERGED[name](*placeholders(ARRAYS))], names)) == ["online"]
    assert_close(results(MERGED[name], ARRAYS, REWRITES), results(MERGED[name], ARRAYS), 1e-12, 1e-15)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, m, w: ops.exp(x - m) + 1,
        lambda x, m, w: ops.exp(x - m) * (x - m),
        lambda x, m, w: ops.exp(m - x),
        lambda x, m, w: ops.exp((x - m) * w),
        lambda x, m, w: ops.exp(x - 2 * m),
        lambda x, m, w: ops.exp(w - m),
        lambda x, m, w: ops.exp(x - m.T),
        lambda x, m, w: ops.exp(-((x - m) ** 2)),
        lambda x, m, w: ops.exp(x - ops.where(m > 1, m, 0)),
        lambda x, m, w: ops.exp(x - m) / ops.min(x - m, 1, keepdims=True),
    ],
)
def test_a_sum_that_cannot_be_rescaled_is_left_alone(term):
    outputs = [shifted_sum(term)(*placeholders([normal(4, 4), ARRAYS[1], normal(4, 4)]))]
    assert REWRITES["online"](outputs) is outputs


def test_a_long_masked_row_has_its_loss_and_gradient():
    x = np.full((1, 9001), -INF, np.float32)
    x[0, -2:] = 1, 2
    loss, gradient = results(nn.softmax_cross_entropy, [x, np.array([8999])], REWRITES)
    assert_close([loss, gradient[0, -2:]], [1.313261688, [-0.7310585786, 0.7310585786]], 1e-6)
    assert not gradient[0, :-2].any()


def test_the_derived_reducer_gives_one_result_in_any_order_and_grouping():
    outputs = rewritten([ops.log_softmax(te.placeholder((2, 4), "float64"), 1)], REWRITES)
    (reduction,) = (op.reduction for op in operations(outputs) if getattr(op, "reduce_axis", ()))
    reducer = reduction.reducer
    for row in itertools.permutations([-INF, 2.0, 2.0, 0.0]):
        a, b, c, d = ((fold.const(x, "float64"), *reduction.values[1:]) for x in row)
        left, right = combine(reducer, combine(reducer, reducer.identities, a), b), combine(reducer, c, d)
        total = te.compute((), lambda: combine(reducer, left, right))  # noqa: B023
        np.testing.assert_allclose(evaluate(list(total)), [2, 2 + np.exp(-2), np.exp(-2)], rtol=1e-15)
