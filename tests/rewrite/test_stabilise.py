"""Float32 overflows on these inputs and float64 does not, so the formula as written is right in float64."""

import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops
from tedsl.lang.evaluate import evaluate
from tedsl.rewrite import REWRITES
from tedsl.tuning.transport import pack, unpack
from tests.autodiff.reference import placeholders
from tests.rewrite.rewriting import (
    assert_close,
    calls,
    naive_logsumexp,
    naive_softmax,
    pick,
    results,
    rewritten,
    with_gradient,
)

INF = np.inf
LABELS = np.array([2, 0, 1, 2])
WEIGHTS = np.float32([[0.5, 0.25, 0, 0.25], [0.25] * 4, [0, 0.5, 0.25, 0.25], [0.5, 0, 0.25, 0.25]])
EXTREME = np.float32([[200, 199, 60, 201], [-200, -203, -201, -99], [90, -90, 89, -30], [0.5, 1, -2, 0]])
ARRAYS = [EXTREME, LABELS, WEIGHTS]


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def one_hot(t):
    return t[:, None] == ops.arange(4)


PICKS = {
    "index arrays": lambda p, t: p[ops.arange(4), t],
    "take_along_axis": lambda p, t: ops.take_along_axis(p, t[:, None], 1),
    "a flat index": lambda p, t: p.reshape(-1)[ops.arange(4) * 4 + t],
    "a transpose": lambda p, t: p.T[t, ops.arange(4)],
    "a column": lambda p, t: p[:, 2],
    "a reversed slice": lambda p, t: p[::-1, 1:3],
    "the diagonal": lambda p, t: p[ops.arange(4), ops.arange(4)],
    "a one-hot product": lambda p, t: ops.sum(p * one_hot(t), 1),
    "einsum": lambda p, t: ops.einsum("ij,ij->i", p, one_hot(t).astype("float32")),
    "a mask": lambda p, t: ops.where(one_hot(t), p, 1),
    "a masked sum": lambda p, t: ops.sum(ops.where(one_hot(t), p, 0), 1),
    "a masked maximum": lambda p, t: ops.max(ops.where(one_hot(t), p, 0), 1),
    "a scaling": lambda p, t: (3 * p / 7)[ops.arange(4), t] * (t + 1),
    "a root": lambda p, t: ops.sqrt(pick(p, t)),
    "a concatenation": lambda p, t: ops.concatenate([p[:, 2:], p[:, :1]], 1),
    "a mean of several": lambda p, t: ops.mean(p[:, 1:3], 1),
    "a sum of two": lambda p, t: 0.3 * p[:, 1] + 0.7 * p[:, 2],
    "a product": lambda p, t: ops.prod(pick(p, t)),
    "float64": lambda p, t: pick(p.astype("float64"), t),
}
SOFTMAXES = {
    "library": lambda x: ops.softmax(x, 1),
    "quotient": naive_softmax,
    "reciprocal": lambda x: ops.exp(x) * (1 / ops.sum(ops.exp(x), 1, keepdims=True)),
    "exp of log": lambda x: ops.exp(ops.log_softmax(x, 1)),
}


def assert_stable(fn, arrays=ARRAYS):
    assert not all(np.isfinite(each).all() for each in results(fn, arrays, ()))
    assert_close(results(fn, arrays), results(fn, arrays, (), float64=True), 1e-4, 1e-4)


@pytest.mark.parametrize("softmax", ["library", "quotient", slow("reciprocal"), slow("exp of log")])
@pytest.mark.parametrize("name", PICKS)
def test_the_gradient_is_stable_however_a_probability_is_picked(name, softmax):
    assert_stable(lambda x, t, w: ops.log(PICKS[name](SOFTMAXES[softmax](x), t)))


def binary(p, w):
    return w * ops.log(p) + (1 - w) * ops.log(1 - p)


def contrastive(x):
    positive = ops.exp(x[:, 2])
    return positive / (positive + ops.sum(ops.exp(x[:, :2]), 1))


def attention(x, w):
    weights = ops.exp(x) * (w > 0)
    return (weights @ w) / ops.sum(weights, 1, keepdims=True)


FORMULAS = {
    "log of sigmoid": lambda x, t, w: ops.log(ops.sigmoid(x)),
    "softplus": lambda x, t, w: ops.log(1 + ops.exp(x)),
    "softplus by log1p": lambda x, t, w: ops.log1p(ops.exp(-x)),
    "softplus in base 2": lambda x, t, w: ops.log2(ops.exp2(x) + 1),
    "sigmoid": lambda x, t, w: 1 / (1 + ops.exp(-x)),
    "sigmoid, mirrored": lambda x, t, w: ops.exp(x) / (ops.exp(x) + 1),
    "swish": lambda x, t, w: x / (1 + ops.exp(-x)),
    "tanh": lambda x, t, w: (ops.exp(x) - ops.exp(-x)) / (ops.exp(x) + ops.exp(-x)),
    "logaddexp": lambda x, t, w: ops.log(ops.exp(x) + ops.exp(x.T)),
    "a mixture": lambda x, t, w: ops.log(w * ops.exp(x) + (1 - w) * ops.exp(x.T)),
    "a saturating function": lambda x, t, w: ops.tanh(ops.exp(x)),
    "Gumbel's distribution": lambda x, t, w: ops.exp(-ops.exp(-x)),
    "log cosh": lambda x, t, w: ops.log(ops.cosh(x)),
    "log sinh": lambda x, t, w: ops.log(ops.sinh(abs(x) + 1)),
    "inverse softplus": lambda x, t, w: ops.log(ops.expm1(abs(x) + 1)),
    "one against the rest": lambda x, t, w: contrastive(x),
    "its logarithm": lambda x, t, w: ops.log(contrastive(x)),
    "weights": lambda x, t, w: ops.log(ops.sum(w * ops.exp(x), 1)),
    "an epsilon": lambda x, t, w: ops.log(ops.sum(ops.exp(x), 1) + 1e-9),
    "one plus a masked sum": lambda x, t, w: ops.log1p(ops.sum((w > 0) * ops.exp(x), 1)),
    "masked attention": lambda x, t, w: attention(x, w),
    "a matrix product": lambda x, t, w: ops.log(ops.exp(x) @ ops.exp(w)),
    "sharpening": lambda x, t, w: (p := ops.softmax(x, 1) ** w[1, 1]) / ops.sum(p, 1, keepdims=True),
    "a ratio of policies": lambda x, t, w: pick(ops.softmax(x, 1), t) / pick(ops.softmax(x + w, 1), t),
    "a stopped gradient": lambda x, t, w: x * ops.log(te.stop_gradient(naive_softmax(x))),
    "a checkpoint": lambda x, t, w: ops.log(te.checkpoint(naive_softmax)(x)[ops.arange(4), t]),
    "a second derivative": lambda x, t, w: te.grad(lambda x: ops.sum(naive_logsumexp(x) * t))(x) * w,
    "a Jacobian": lambda x, t, w: te.gradient(naive_logsumexp(x), x)[0],
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_of_exponentials_and_its_gradient_no_longer_overflow(name):
    assert_stable(FORMULAS[name])


@pytest.mark.parametrize(
    "sigmoid", [ops.sigmoid, lambda x: 1 / (1 + ops.exp(-x)), lambda x: ops.exp(x) / (1 + ops.exp(x))]
)
def test_binary_cross_entropy_of_a_sigmoid_is_that_of_the_logits(sigmoid):
    x, w = np.float32([-200, -30, 0, 30, 200]), np.float32([1, 0, 0.5, 1, 0])
    value, gradient = results(lambda x, w: binary(sigmoid(x), w), [x, w])
    np.testing.assert_allclose(value, [-200, -np.exp(-30), -np.log(2), -np.exp(-30), -200], rtol=1e-5)
    np.testing.assert_allclose(gradient / [1, 2, 3, 4, 5], [1, -np.exp(-30), 0, np.exp(-30), -1], rtol=1e-5)


@pytest.mark.parametrize("target", ["llvm", slow("cuda -emulate")])
def test_a_gathered_probability_has_the_gradient_of_cross_entropy(target):
    def loss(x, y):
        return -ops.log(ops.softmax(x, 1)[ops.arange(2), y]).sum()

    step = te.jit(te.value_and_grad(loss), target=target)
    value, gradient = step(np.float32([[0, 200], [200, 0]]), np.array([0, 1]))
    assert value == 400 and gradient.tolist() == [[-1, 1], [1, -1]]
    with pytest.raises(te.BoundsError, match="2"):
        step(np.float32([[0, 200], [200, 0]]), np.array([0, 2]))


def test_textbook_infonce_at_a_low_temperature():
    def loss(a, b):
        similarities = ops.exp(a @ b.T / 0.01)
        return -ops.mean(ops.log(similarities[ops.arange(2), ops.arange(2)] / similarities.sum(1)))

    value, gradient = te.jit(te.value_and_grad(loss))(np.float32([[1], [-1]]), np.float32([[-1], [1]]))
    assert_close([value, gradient], [200, [[100], [-100]]], 1e-6)


def forward_algorithm(emissions, transitions):
    steps, tags = emissions.shape
    state, k = te.placeholder((steps, tags), name="alpha"), te.reduce_axis((0, tags))
    update = te.compute(
        (steps, tags),
        lambda t, j: te.log(te.sum(te.exp(state[t - 1, k] + transitions[k, j]), axis=k)) + emissions[t, j],
    )
    return naive_logsumexp(te.scan(emissions[:1], update, state)[-1], 0)


@pytest.mark.parametrize("target", ["llvm", slow("cuda -emulate")])
def test_a_plainly_written_crf_does_not_overflow(target):
    emissions = np.float32([[100, 101, -INF], [-INF, 300, 301], [5, -200, 6]])
    transitions = np.float32([[0, 1, 0], [2, -1, 0], [0, 0, 1]])
    paths = np.array(list(np.ndindex(3, 3, 3)))
    scores = emissions[range(3), paths].sum(1) + transitions[paths[:, :-1], paths[:, 1:]].sum(1)
    total = np.logaddexp.reduce(scores.astype("float64"))
    marginals = np.einsum("p,ptj->tj", np.exp(scores - total), np.eye(3)[paths])
    value, gradient = te.jit(te.value_and_grad(forward_algorithm), target=target)(emissions, transitions)
    assert_close([value, gradient], [total, marginals], 1e-4, 1e-6)


def test_a_state_that_no_path_reaches_has_no_gradient():
    emissions, transitions = np.float32([[1, -INF], [2, 3], [4, 5]]), np.float32([[0, -INF], [0, 0]])
    value, gradient = results(forward_algorithm, [emissions, transitions])
    assert value == 7 and gradient.tolist() == [[1, 0]] * 3


@pytest.mark.parametrize("logsumexp", [ops.logsumexp, naive_logsumexp])
def test_a_row_of_minus_infinity_has_the_gradient_zero(logsumexp):
    gradient = te.jit(te.grad(lambda x: logsumexp(logsumexp(x, 1), 0)))(np.float32([[-INF, -INF], [0, 0]]))
    assert gradient.tolist() == [[0, 0], [0.5, 0.5]]


def test_nested_normalisers_add_no_nan():
    def loss(x):
        return ops.logsumexp(ops.log(ops.softmax(naive_logsumexp(x), 0)), 0)

    assert te.jit(te.grad(loss))(np.full((1, 4), -100, "float32")).tolist() == [[0] * 4]


def test_a_gradient_with_respect_to_a_probability_is_kept():
    x = te.placeholder((2,))
    p = ops.softmax(x, 0)
    outputs = rewritten(te.gradient(ops.sum(ops.log(p)) + naive_logsumexp(x, 0), [p, x]))
    assert_close(evaluate(outputs, {x: np.float32([100, 100])}), [[2, 2], [0.5, 0.5]], 1e-6)


def test_a_backward_function_runs_once_and_its_graph_reaches_the_tuner():
    runs = []

    @te.custom_gradient
    def doubling(x, unused):
        y = x + 1
        return y, lambda g: (runs.append(g) or 2 * g * (y - x), None)

    x = te.placeholder((1, 2))
    (gradient,) = te.gradient(ops.sum(doubling(naive_logsumexp(doubling(x, lambda: 0)), 0)), x)
    x, gradient = unpack(pack((x, gradient), [gradient.op]))
    assert_close(evaluate(rewritten([gradient]), {x: np.float32([[200, 200]])}), [[[2, 2]]], 1e-4)
    assert len(runs) == 2


def test_a_condition_on_sizes_outlives_the_stage_that_had_it():
    x = te.placeholder((te.var("n"),))
    first = te.compute((3,), lambda i: te.exp(x[i]))
    y = ops.log(first[:1])
    with pytest.raises(te.ShapeError, match="runs from 0 to 2"):
        te.build(te.auto_schedule(y), [x, y])(np.zeros(2, "float32"))


def test_a_stabilised_matrix_product_takes_no_exponential_for_each_multiplication():
    for name in "masked attention", "a matrix product":
        assert calls(rewritten(with_gradient(FORMULAS[name], placeholders(ARRAYS))), "exp", rank=3) == 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, t, w: nn.softmax_cross_entropy(x, t, label_smoothing=0.1),
        lambda x, t, w: nn.binary_cross_entropy_with_logits(x, w),
        lambda x, t, w: nn.sigmoid_focal_loss(x, w),
        lambda x, t, w: ops.softplus(x) + ops.logaddexp(x, w) + ops.logsumexp(x),
        lambda x, t, w: ops.log1p(ops.exp(-abs(x))) + ops.log(ops.softmax(x, 1) + 1e-9),
        lambda x, t, w: nn.layer_norm(ops.softmax(x, 1) @ w + x, (4,)),
        lambda x, t, w: nn.normalize(x * ops.sigmoid(x)),
    ],
)
def test_a_graph_that_is_stable_is_returned_as_it_is(loss):
    outputs = with_gradient(loss, placeholders(ARRAYS))
    assert REWRITES["stabilise"](outputs) is outputs


def test_the_former_name_of_the_rewrite_still_allows_it():
    stable = te.jit(lambda x: naive_logsumexp(x, 0), rewrites=["log_sum_exp"])
    assert stable(np.float32([1000, 0])) == 1000


@pytest.mark.parametrize(("views", "init"), [(False, 0.0), (True, None)])
def test_no_earlier_rewrite_hides_what_a_gradient_was_derived_from(views, init):
    def loss(x, y):
        k = te.reduce_axis((0, 2))
        x = x + te.compute((2, 1), lambda i, _: te.max(x[i, k], axis=k, init=init))
        p = ops.softmax(x, 1)
        return -ops.log(p.reshape(-1)[ops.arange(2) * 2 + y] if views else p[ops.arange(2), y]).sum()

    gradient = te.jit(te.grad(loss))(np.float32([[0, 200], [200, 0]]), np.array([0, 1]))
    assert gradient.tolist() == [[-1, 1], [1, -1]]


@pytest.mark.parametrize(
    ("function", "values", "slopes"),
    [
        (lambda x: ops.tanh(x - ops.exp(x)), [np.tanh(-1), -1], [0, 0]),
        (lambda x: ops.exp(-x * ops.exp(x)), [1, 0], [-1, 0]),
        (lambda x: ops.sigmoid(1 - ops.exp(x)), [0.5, 0], [-0.25, 0]),
        (lambda x: ops.log(ops.exp(-ops.exp(x / 2))), [-1, -np.exp(50)], [-0.5, -np.exp(50) / 2]),
    ],
)
def test_a_saturated_function_of_an_overflow_has_its_true_value_and_slope(function, values, slopes):
    both = te.jit(lambda x: (function(x), te.grad(lambda x: function(x).sum())(x)))
    np.testing.assert_allclose(both(np.float32([0, 100])), [values, slopes], rtol=1e-5, atol=1e-7)


def test_a_shared_scale_that_overflows_leaves_a_saturated_function_finite_slopes():
    step = te.jit(te.value_and_grad(lambda d, s: ops.exp(-ops.exp(s) * d).sum(), (0, 1)))
    value, (d_d, d_s) = step(np.float32([0.5, 3]), np.array(100, "float32"))
    assert value == 0 and not d_d.any() and d_s == 0
    _, (d_d, d_s) = step(np.float32([0.5, 3]), np.array(0, "float32"))
    np.testing.assert_allclose([*d_d, d_s], [*-np.exp([-0.5, -3]), -np.exp([-0.5, -3]) @ [0.5, 3]], rtol=1e-6)


def test_a_softmax_with_a_learned_scale_is_left_as_it_is():
    x, s = te.placeholder((4, 5)), te.placeholder(())
    assert not te.create_schedule(ops.softmax(ops.exp(s) * x, 1)).rewrite("stabilise")
