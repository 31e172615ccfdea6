"""Gradients of each kind, built and run on every target."""

import numpy as np
import pytest

import tedsl as te
from tedsl import ops

X = np.float32([[1, 2, 4], [0, -1, 3]])
CASES = {
    "an untaken branch": (
        lambda x: ops.sum(ops.where(x > 0, x * ops.log(x), 0)),
        [np.float32([0, -1, 4])],
        [0, 0, 2.386294361],
    ),
    "ties of a computed value": (
        lambda x: ops.max(x * 0.3 + 0.7),
        [np.float32([5, 2, 5, 5])],
        [0.1, 0, 0.1, 0.1],
    ),
    "a product": (lambda x: ops.sum(ops.prod(x, 1)), [X], [[8, 4, 2], [-3, 0, 0]]),
    "a gather": (lambda x, rows: ops.sum(ops.take(x * x, rows, 0)), [X, np.array([1, 1])], X * [[0], [4]]),
    "a naive logsumexp": (
        lambda x: ops.log(ops.sum(ops.exp(x))),
        [np.float32([505, 502, 505, 505])],
        [0.3278917438, 0.01632476866, 0.3278917438, 0.3278917438],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_compiled_gradient_has_its_known_value(name, target):
    loss, arrays, expected = CASES[name]
    np.testing.assert_allclose(te.jit(te.grad(loss), target=target)(*arrays), expected, rtol=1e-6)
