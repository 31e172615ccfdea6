import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.lang.evaluate import evaluate
from tests.autodiff.reference import assert_matches_differences, normal, operations, run

X = np.array([1.25, -2.5, 3.0])


@pytest.mark.parametrize(
    "product",
    [
        lambda x: x * te.stop_gradient(x),
        lambda x: x * te.stop_gradient({"a": [x]})["a"][0],
        lambda x: te.compute(x.shape, lambda i: x[i] * te.stop_gradient(x[i] + 0)),
    ],
)
def test_a_stopped_value_is_a_constant(product):
    value, gradient = run(lambda x: list(te.value_and_grad(lambda x: ops.sum(product(x)))(x)), X)
    assert (value, gradient.tolist()) == (np.sum(X * X), X.tolist())


@te.custom_gradient
def straight_through(x):
    return ops.floor(x), lambda g: g


def test_a_custom_gradient_replaces_the_derived_one_and_keeps_the_value():
    value, gradient = run(
        lambda x: list(te.value_and_grad(lambda x: ops.sum(straight_through(x) ** 2))(x)), X
    )
    assert (value, gradient.tolist()) == (19, [2, -6, 6])


def test_a_custom_gradient_is_called_once_with_all_heads_and_has_a_second_derivative():
    calls = []

    @te.custom_gradient
    def moments(x, weights, power, *, offset):
        def backward(heads):
            calls.append(heads)
            return (
                heads[0] * weights["w"] * power * x ** (power - 1) + heads[1],
                {"w": heads[0] * x**power},
                None,
            )

        return (weights["w"] * x**power + offset, ops.sum(x), x), backward

    def loss(x, w):
        first, second, _ = moments(x, {"w": w}, 3, offset=1.0)
        return ops.sum(ops.sin(first) * second)

    assert_matches_differences(loss, normal(3), normal(3, seed=1))
    assert len(calls) == 1
    assert_matches_differences(te.grad(loss), normal(3), normal(3, seed=1))


@pytest.mark.parametrize(
    ("definition", "error", "text"),
    [
        (lambda a, b, other: a, te.DTypeError, "must return"),
        (lambda a, b, other: (a, lambda g: g), te.ShapeError, "one gradient for each"),
        (lambda a, b, other: (a, lambda g: (g[1:], None)), te.ShapeError, r"shape \(2,\) for 'x'"),
        (
            lambda a, b, other: (a * other, lambda g: (g, None)),
            te.DTypeError,
            "'exp', whose gradient would be lost",
        ),
    ],
)
def test_a_wrong_custom_gradient_is_explained(definition, error, text):
    def loss(x):
        return ops.sum(te.custom_gradient(definition)(x, x, other=ops.exp(x)))

    with pytest.raises(error, match=text):
        te.grad(loss)(te.placeholder((3,), name="x"))


def test_a_checkpoint_has_the_plain_gradient_with_closures_in_a_loop():
    def network(h, weights):
        for k in range(2):
            h = te.checkpoint(lambda h: ops.tanh(h @ weights[k]) * h)(h)  # noqa: B023
        return h

    assert_matches_differences(network, normal(2, 3), normal(2, 3, 3))


def test_the_gradient_of_a_checkpoint_reads_nothing_from_inside_it():
    x = te.placeholder((3,))
    y = te.checkpoint(lambda x: ops.sin(ops.exp(x)))(x)
    shared = set(operations([y])) & set(operations(te.gradient(ops.sum(y), [x])))
    assert shared == {x.op}


def test_a_custom_gradient_reaches_a_run_time_scalar_only_as_an_argument():
    x, scale = te.placeholder((3,), "float64"), te.var("scale", "float64")
    scaled = te.custom_gradient(lambda x, s: (x * s, lambda g: (None, ops.sum(g * x) * 10)))
    gradient = te.grad(lambda s: ops.sum(scaled(x, s * 2)))(scale)
    assert evaluate(gradient, {x: X, scale: 3.0}) == 20 * X.sum()
    with pytest.raises(te.DTypeError, match="would be lost"):
        te.grad(lambda s: ops.sum(te.custom_gradient(lambda x: (x * s, lambda g: g))(x)))(scale)


def test_a_clipped_gradient_stays_out_of_the_branch_that_is_not_taken():
    @te.custom_gradient
    def clipped(x):
        return x, lambda g: ops.clip(g, -0.25, 0.25)

    @te.custom_gradient
    def raised(x):
        return x, lambda g: ops.maximum(g, 0.25)

    def slope(fn, x):
        return run(te.grad(lambda x: ops.sum(ops.where(x > 1, fn(ops.log(x)), 0))), x).tolist()

    assert slope(clipped, [0.0, 2.0]) == [0, 0.125]
    assert slope(raised, [0.5, 2.0]) == [0.5, 0.5]


def test_a_jacobian_does_not_lose_a_custom_gradient_that_its_backward_function_uses():
    @te.custom_gradient
    def rounded(x):
        return ops.round(x), lambda g: g

    @te.custom_gradient
    def square(x):
        return x * x, lambda g: rounded(g) * 2 * x

    def jacobian(x):
        return te.gradient(square(x) * x, [x])[0]

    np.testing.assert_allclose(run(jacobian, [1.5, 2.25]), np.diag([2 * 3 + 1.5**2, 2 * 4.5 + 2.25**2]))
    with pytest.raises(te.ShapeError, match="passes its adjoint to rounded"):
        run(te.grad(lambda x: ops.sum(jacobian(x))), [1.5, 2.25])


def test_a_jacobian_through_a_log_softmax_of_the_adjoint_has_the_right_slopes():
    odd = te.custom_gradient(lambda x: (x, lambda g: ops.log_softmax(3 * g * x)))
    assert_matches_differences(lambda x: te.gradient(odd(x), [x])[0], X)


def test_a_checkpoint_collects_an_auxiliary_loss_once():
    def loss(x):
        penalties = []

        def block(h):
            penalties.append(ops.sum(h * h))
            return h * 2

        return ops.sum(te.checkpoint(block)(x)) + sum(penalties)

    value, gradient = te.jit(te.value_and_grad(loss))(np.array([1.0, 2, 3]))
    assert value == 26 and gradient.tolist() == [4, 6, 8]


def test_a_custom_gradient_in_a_checkpoint_reads_recomputed_residuals():
    @te.custom_gradient
    def growth(x):
        y, slope = ops.exp(x), ops.cos(x)
        return y, lambda g: g * y * slope

    block = te.checkpoint(lambda x: growth(x * x))
    x = te.placeholder((3,))
    y = block(x)
    assert set(operations([y])) & set(operations(te.gradient(ops.sum(y), [x]))) == {x.op}
    values = np.array([0.5, 1, 1.5])
    gradient = te.jit(te.grad(lambda x: ops.sum(block(x))))(values)
    np.testing.assert_allclose(gradient, 2 * values * np.exp(values**2) * np.cos(values**2))
