"""``y += ...`` in a traced function gives NumPy's result, or is refused."""

import numpy as np
import pytest

import tedsl as te
from tedsl import ops

X = np.array([[1, 2, 4], [0, -1, 3]], np.float32)


@pytest.mark.parametrize("view", [lambda p: p, lambda p: p.T, lambda p: p[:1].reshape(3)])
def test_updating_an_argument_in_place_is_refused(view):
    def update(p):
        q = view(p)
        q -= 0.1 * q
        return q

    with pytest.raises(te.DTypeError, match=r"`-=` cannot change the array 'p'.*`a = a - b`"):
        te.jit(update)(X)


def running_total(x):
    first = 2 * x
    total = first
    total += x
    total *= total
    return total


def halves(x):
    y = x * x
    left, right = y[:, :1], y[:, 1:]
    left += 1
    right -= left
    return left * right


def used_before(x):
    y = x * x
    z = y * y
    y /= 1 + z
    return y + z


def scalars(x):
    first = (x * x).sum()
    total = first
    total += x.sum()
    return total * first * x


@pytest.mark.parametrize("function", [running_total, halves, used_before, scalars])
def test_an_update_that_no_other_name_sees_gives_numpy_s_values_and_their_gradient(function):
    x, step = X.astype("float64"), 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    slopes = [(function(x + each).sum() - function(x - each).sum()) / 2e-6 for each in step]
    loss = lambda x: function(x).sum()  # noqa: E731
    np.testing.assert_allclose(te.jit(function)(x), function(x))
    for each in loss, te.checkpoint(loss):
        np.testing.assert_allclose(te.jit(te.grad(each))(x).ravel(), slopes, rtol=1e-6, atol=1e-6)


def alias(x):
    y = z = x * x
    y += 1
    return y * z


def returned_alias(x):
    y = z = x * x
    y += 1
    return z


def helper(x):
    def centre(y):
        y -= y.mean()

    h = x * x
    centre(h)
    return h.sum()


def through_a_view(x):
    y = x * x
    row = y[0]
    row *= 2
    return ops.argsort(y)


def scattered_into(x):
    y = z = x * x
    y += 1
    return z.at[ops.array([1, 1])].add(x)


def earlier_view(x):
    y = x * x
    flat = y.reshape(-1)
    y += 1
    return flat[2]


def overlapping_slices(x):
    y = x * x
    ahead, behind = y[:, 1:], y[:, :-1]
    ahead += 1
    return ahead - behind


def history(x):
    y, seen = x * x, []
    for _ in range(2):
        y += x
        seen.append(y)
    return ops.stack(seen)


@pytest.mark.parametrize(
    "function",
    [
        alias,
        returned_alias,
        helper,
        through_a_view,
        scattered_into,
        earlier_view,
        overlapping_slices,
        history,
    ],
)
def test_an_update_that_numpy_would_show_elsewhere_is_refused(function):
    with pytest.raises(te.DTypeError, match=r"(?s)makes a new tensor.*Write `a = a . b`.*[-+*]= "):
        te.jit(function)(X)


COPIES = {
    "a division by 1": lambda x: x / 1,
    "a power of 1": lambda x: x**1,
    "a plus sign": lambda x: +x,
    "a conversion to its own dtype": lambda x: x.astype("float32"),
    "a copy": lambda x: x.copy(),
    "flatten": lambda x: x.flatten(),
    "a list of rows": lambda x: x[[1, 0]],
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("source", [lambda x: x, lambda x: x * x], ids=["an input", "an intermediate"])
def test_what_numpy_copies_may_be_updated(name, source):
    def centred(x):
        y = source(x)
        z = COPIES[name](y)
        z -= z.max()
        return z.sum() * y

    np.testing.assert_array_equal(te.jit(centred)(X), centred(X))


def test_the_results_of_a_loop_may_be_updated_apart():
    def average(x):
        last, sums = ops.scan(lambda total, row: (total + row,) * 2, ops.zeros(3), x)
        last /= len(x)
        return last, sums

    last, sums = te.jit(average)(X)
    assert last.tolist() == X.mean(0).tolist() and sums.tolist() == X.cumsum(0).tolist()


def test_a_step_that_returns_its_carry_from_before_an_update_is_refused():
    def step(total, row):
        old = total
        total += row
        return total, old

    with pytest.raises(te.DTypeError, match="makes a new tensor"):
        te.jit(lambda x: ops.scan(step, ops.zeros(3), x))(X)


def test_the_step_of_a_loop_may_update_its_carry():
    def step(total, row):
        total *= 2
        total += row
        return total, total

    def loss(x):
        last, each = ops.scan(step, ops.zeros(3), x)
        return last.sum() + each[0].sum()

    value, gradient = te.jit(te.value_and_grad(loss))(X)
    assert value == 3 * X[0].sum() + X[1].sum() and gradient.tolist() == [[3] * 3, [1] * 3]
