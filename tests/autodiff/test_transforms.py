import collections
import subprocess
import sys

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tedsl.lang.evaluate import evaluate
from tedsl.lang.fingerprint import fingerprint
from tests.autodiff.reference import normal, run

X = np.array([1.0, -2.0, 3.0])


def test_value_and_grad_returns_the_loss_the_extras_and_the_gradient():
    def both(x):
        (loss, extras), gradient = te.value_and_grad(
            lambda x: (ops.sum(x * x), {"top": ops.max(x)}), 0, True
        )(x)
        return [loss, extras["top"], gradient, te.grad(lambda x: (ops.sum(x), -x), has_aux=True)(x)[1]]

    assert [each.tolist() for each in run(both, X)] == [14, 3, [2, -4, 6], [-1, 2, -3]]


def test_gradients_are_nested_as_their_arguments_are():
    layer = collections.namedtuple("layer", "weight bias")

    def gradients(a, b, c):
        def loss(parameters, _, last):
            return ops.sum(parameters["layers"][0].weight * last[0] + 2 * parameters["layers"][0].bias)

        first, last = te.grad(loss, argnums=(0, -1))({"layers": [layer(a, b)], "none": None}, "text", (c,))
        assert first["none"] is None
        return [*first["layers"][0], *last]

    assert [each.tolist() for each in run(gradients, X, X, X * 2)] == [[2, -4, 6], [2, 2, 2], [1, -2, 3]]


def test_other_uses_of_the_same_tensor_are_constants():
    assert run(lambda x: te.grad(lambda a, b: ops.sum(a * b * x))(x, x), X).tolist() == [1, 4, 9]


def test_an_argument_may_be_passed_by_name():
    assert run(lambda x: te.grad(lambda a, b: ops.sum(a * b), 1)(b=x * 0, a=x), X).tolist() == X.tolist()


def test_an_unused_input_has_a_zero_gradient():
    assert run(te.grad(lambda a, b: ops.sum(b)), X, X).tolist() == [0, 0, 0]


def test_an_intermediate_tensor_has_a_gradient_too():
    def gradients(x):
        y = x * 3
        return te.gradient(ops.sum(y * y), [y, x])

    assert [each.tolist() for each in run(gradients, X)] == [[6, -12, 18], [18, -36, 54]]


def test_a_run_time_scalar_has_a_gradient_and_still_does_not_widen_a_tensor():
    x, scale = te.placeholder((3,), "float32"), te.var("scale", "float64")
    loss, gradients = te.value_and_grad(lambda x, s: ops.sum(x * s**2 + scale + s), (0, 1))(x, scale)
    second = te.grad(te.grad(lambda s: ops.sum(x * s**3)))(scale)
    stopped = te.grad(lambda s: ops.sum(x * s * te.stop_gradient(s)))(scale)
    direct = te.gradient(ops.sum(x * scale), [scale])[0]
    assert loss.dtype == gradients[0].dtype == "float32"
    results = evaluate([*gradients, second, stopped, direct], {x: np.float32(X), scale: 5.0})
    assert [each.tolist() for each in results] == [[25] * 3, 23, 60, 10, 2]


def test_a_constant_float_argument_has_a_gradient():
    assert run(lambda x: te.grad(lambda x, s=0.1: ops.sum(x * s * s), 1)(x), X) == pytest.approx(
        0.4, rel=1e-14
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: ops.softmax(x, 1)[:, :2], lambda x: x.softmax(1)[:, :2]),
        (lambda x: ops.cumsum(x * x, 1), lambda x: (x * x).cumsum(1)),
        (lambda x: ops.take(x * x, ops.argmax(x, 0), 0), lambda x: (x * x)[x.argmax(0)]),
        (lambda x: ops.zeros_like(x)[0], lambda x: x[0] * 0),
    ],
)
def test_with_no_head_the_gradient_is_the_jacobian(ours, theirs):
    expected = torch.func.jacrev(theirs)(torch.tensor(normal(2, 3)))
    np.testing.assert_allclose(
        run(lambda x: te.gradient(ours(x), [x])[0], normal(2, 3)), expected, atol=1e-14
    )


def test_the_leading_axes_of_a_head_lead_the_gradient():
    head = normal(4, 3)
    np.testing.assert_allclose(run(lambda x, h: te.gradient(x * x, x, h)[0], X, head), 2 * X * head)


def test_the_same_function_always_gives_the_same_graph():
    def traced():
        x = te.placeholder((4, 5))
        loss = lambda x: ops.sum(ops.where(x > 0, ops.softmax(x), ops.prod(x, 0)) * ops.max(x))  # noqa: E731
        return fingerprint([te.grad(loss)(x)])

    assert len({traced() for _ in range(4)}) == 1


def test_differentiating_imports_no_heavy_library():
    code = (
        "import sys, tedsl as te; te.grad(lambda x: te.ops.max(te.ops.softmax(x)))(te.placeholder((2, 3)));"
        "assert not {'sympy', 'networkx', 'llvmlite'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda x, t: te.grad(ops.sum)(X), te.DTypeError, "te.jit"),
        (lambda x, t: te.grad(lambda a, b: b)(torch.ones(2), x), te.DTypeError, "te.jit"),
        (lambda x, t: te.gradient(ops.sum(x), [X]), te.DTypeError, "te.jit"),
        (lambda x, t: te.grad(x), te.DTypeError, "te.gradient"),
        (lambda x, t: te.grad(ops.exp)(x), te.ShapeError, r"shape \(3,\); reduce it"),
        (lambda x, t: te.grad(lambda x: (ops.sum(x), x))(x), te.DTypeError, "has_aux"),
        (lambda x, t: te.grad(ops.sum, has_aux=True)(x), te.DTypeError, "pair"),
        (lambda x, t: te.grad(ops.sum)(t), te.DTypeError, "'labels' is int64"),
        (lambda x, t: te.grad(ops.argmax)(x), te.DTypeError, "is int64"),
        (lambda x, t: te.grad(lambda x: x, 1)(x), te.ShapeError, "argument 1"),
        (lambda x, t: te.grad(ops.sum, "x"), te.DTypeError, "argnums"),
        (
            lambda x, t: te.gradient(x, [x], x[1:]),
            te.ShapeError,
            r"\(2,\), which must end with the shape \(3,\)",
        ),
    ],
)
def test_a_mistake_is_explained(mistake, error, text):
    with pytest.raises(error, match=text):
        mistake(te.placeholder((3,), name="x"), te.placeholder((3,), "int64", "labels"))


def test_the_gradient_of_an_ordered_dict_is_one():
    weights = collections.OrderedDict(b=te.placeholder((2,)), a=te.placeholder((3,)))
    slopes = te.grad(lambda each: ops.sum(each["a"]) + ops.sum(each["b"]))(weights)
    assert type(slopes) is collections.OrderedDict
    assert [(name, slope.shape) for name, slope in slopes.items()] == [("b", (2,)), ("a", (3,))]
