"""tedsl.jax.op against the same functions in jax.numpy."""

import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops

jax = pytest.importorskip("jax")
jnp = jax.numpy
op = pytest.importorskip("tedsl.jax").op

numbers = np.random.default_rng(0)
X, W = (numbers.standard_normal(shape, np.float32) for shape in ((3, 4, 5), (5, 6)))
LABELS = numbers.integers(6, size=(3, 4), dtype=np.int32)


@op
def ours(w, x, labels, scale=1.0):
    return nn.softmax_cross_entropy(scale * (x @ w), labels)


def theirs(w, x, labels, scale=1.0):
    return -jnp.take_along_axis(jax.nn.log_softmax(scale * (x @ w)), labels[:, None], 1).mean()


def assert_same(transform, *args, functions=(ours, theirs)):
    actual, expected = (jax.tree.leaves(jax.jit(transform(each))(*args)) for each in functions)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)


def test_a_loss_and_its_gradients_under_jit():
    assert_same(lambda f: jax.value_and_grad(lambda *a: 3 * f(*a), (0, 3)), W, X[0], LABELS[0], 0.5)


def test_vmap_is_one_call_inside_or_outside_grad():
    def per_sample(f):
        return jax.vmap(jax.grad(f), (None, 0, 0))

    assert_same(per_sample, W, X, LABELS)
    assert_same(lambda f: jax.grad(lambda *a: jax.vmap(f, (None, 0, 0))(*a).sum()), W, X, LABELS)
    text = jax.jit(per_sample(ours)).lower(W, X, LABELS).as_text()
    assert text.count("custom_call @tedsl") == 1 and "while" not in text


@pytest.mark.slow
def test_second_derivatives():
    assert_same(lambda f: jax.grad(lambda *a: (jax.grad(f)(*a) ** 2).sum()), W, X[0], LABELS[0])


@pytest.mark.slow
def test_several_results_with_an_integer_among_them():
    pair = (
        op(lambda x: {"p": ops.softmax(x), "best": ops.argmax(x, 1), "unused": ops.log(x)}),
        lambda x: {"p": jax.nn.softmax(x), "best": jnp.argmax(x, 1)},
    )
    assert_same(
        lambda f: jax.grad(lambda x: ((f(x)["p"] ** 2).sum(), f(x)["best"]), has_aux=True), W, functions=pair
    )


@pytest.mark.slow
def test_a_custom_gradient_and_captured_state_hold():
    state = {"weights": np.float32([1, 2])}
    rounded = te.custom_gradient(lambda x: (ops.round(x), lambda g: (g,)))
    gradient = jax.grad(op(lambda x: ops.sum(rounded(x) * state["weights"])))
    assert gradient(jnp.float32([0.3, 0.9])).tolist() == [1, 2]
    state["weights"] = np.float32([3, 4])
    assert gradient(jnp.float32([0.3, 0.9])).tolist() == [3, 4]


def test_a_bad_label_is_an_error_that_shows_it():
    with pytest.raises(Exception, match=r"BoundsError.*77"):
        ours(W, X[0], np.int32([0, 77, 1, 2])).block_until_ready()
