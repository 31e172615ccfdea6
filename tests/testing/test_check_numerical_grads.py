import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.testing import check_numerical_grads

CASES = {
    "smooth": (lambda x: np.sin(3 * x), lambda x: 3 * np.cos(3 * x), 1),
    "near a pole": (lambda x: 1 / x, lambda x: -1 / x**2, 1e-3),
    "tiny": (lambda x: np.log(abs(x)), lambda x: 1 / x, 1e-12),
    "far out": (np.sin, np.cos, 1e4),
    "near kinks": (abs, np.sign, 1e-4),
    "on a large offset": (lambda x: x**2 + 1e6, lambda x: 2 * x, 1),
    "computed in float32": (lambda x: np.exp(x.astype("float32")), np.exp, 1),
}


@pytest.mark.parametrize("case", CASES)
def test_right_gradients_pass_and_wrong_ones_fail(case):
    function, derivative, scale = CASES[case]
    for seed in range(20):
        x = scale * np.random.default_rng(seed).uniform(-1, 1, 3)
        check_numerical_grads(lambda x: float(function(x).sum()), [x], [derivative(x)])
        with pytest.raises(AssertionError, match="input 0 differs"):
            check_numerical_grads(lambda x: float(function(x).sum()), [x], [1.05 * derivative(x)])


def test_dicts_go_by_keyword_and_may_leave_gradients_out():
    inputs = {"y": np.array([2.0, 3.0]), "x": 5.0, "power": 2}
    function = lambda x, y, power: (x * y**power).sum()  # noqa: E731
    check_numerical_grads(function, inputs, {"x": 13.0, "y": [20, 30]})
    with pytest.raises(AssertionError, match=r"'y'(.|\n)*\(1,\)(.|\n)*31\.0"):
        check_numerical_grads(function, inputs, {"y": [20, 31]})
    check_numerical_grads(function, inputs, {"y": [20, 31]}, rtol=0.1)


def test_a_kernel_that_takes_only_float32_can_be_checked():
    x = te.placeholder((3,))
    total = ops.sum(x * x)
    kernel = te.build(te.create_schedule(total.op), [x, total])
    values = np.array([0.3, -1.2, 2.1], "float32")
    check_numerical_grads(kernel, [values], [2 * values])
    with pytest.raises(AssertionError, match="differs"):
        check_numerical_grads(kernel, [values], [values])


@pytest.mark.parametrize(
    ("function", "gradients", "error", "message"),
    [
        (np.sum, [], AssertionError, "nothing was checked"),
        (lambda x: np.nan, [np.ones(3)], AssertionError, "nothing was checked"),
        (lambda x: np.floor(x).sum(), [np.zeros(3)], AssertionError, "do not settle"),
        (np.sum, [np.ones(2)], AssertionError, "has shape"),
        (np.sum, [np.array([1, np.nan, 1])], AssertionError, "differs"),
        (np.sum, [np.array([1, np.inf, 1])], AssertionError, "differs"),
        (np.sin, [np.ones(3)], te.ShapeError, "must return one number"),
        (np.sum, np.ones(3), te.DTypeError, "grad_values must be a dict"),
    ],
)
def test_what_cannot_be_confirmed_is_refused(function, gradients, error, message):
    with pytest.raises(error, match=message):
        check_numerical_grads(function, [np.ones(3)], gradients)
