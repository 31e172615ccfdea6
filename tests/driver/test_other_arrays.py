"""NumPy's and PyTorch's arrays and functions, met inside a function that is being traced."""

import numpy as np
import pytest

import tedsl as te
from tedsl import ops

X = np.array([[1, 2, 4], [0, -1, 3]], np.float32)
W = np.array([0.5, 2, 3], np.float32)
LABELS = np.array([-100, 2])


def test_a_numpy_array_in_a_default_or_a_closure_may_meet_tensors(target):
    def mixed(x, w=W):
        return x * w, W - x, x > W, w >= x, W[:2] @ x, np.float32(2) ** x, x[np.arange(2), np.array([2, 0])]

    for got, wanted in zip(te.jit(mixed, target)(X), mixed(X), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, strict=True)


def test_the_checker_takes_such_a_constant_too():
    te.testing.check_function(lambda x: x * W, lambda x: x * W, values=[X], only_targets=["llvm"])
    with pytest.raises(AssertionError, match="differs"):
        te.testing.check_function(lambda x: x * W, lambda x: x, values=[X], only_targets=["llvm"])


def test_an_array_of_any_size_is_captured_but_none_outside_a_trace():
    large = np.ones((2000, 1, 1), np.float32)
    np.testing.assert_array_equal(te.jit(lambda x: x + large)(X), X + large)
    with pytest.raises(te.DTypeError, match=r"under te\.jit"):
        ops.exp(X)


def test_weights_may_be_passed_as_a_list_of_floats():
    loss = te.jit(te.nn.softmax_cross_entropy)(X, LABELS, weights=[0.5, 2, 3.0], label_smoothing=0.3)
    assert loss.dtype == np.float32
    assert loss == pytest.approx(0.374864115)


@pytest.mark.parametrize("function", [np.exp, np.sum, np.add.reduce, lambda x: np.where(x > 0, x, 0)])
def test_a_numpy_function_on_a_tensor_points_to_ops(function):
    with pytest.raises(te.DTypeError, match=r"NumPy's \w+ cannot take a tedsl tensor.*tedsl\.ops"):
        function(te.placeholder((2, 3)))


def test_a_run_time_scalar_meets_numpys_scalars():
    def scaled(x, k):
        return x * (np.float32(3) * k) + (np.float64(1) < k) * 1.0

    np.testing.assert_array_equal(te.jit(scaled)(X, 2.0), 6 * X + 1)


def test_numpy_may_ask_for_a_tensors_shape():
    x = te.placeholder((2, 3))
    assert (np.shape(x), np.ndim(x), np.size(x)) == ((2, 3), 2, 6)


def test_assigning_to_an_element_points_to_where():
    with pytest.raises(te.DTypeError, match=r"'x' cannot be changed.*ops\.where"):
        te.placeholder((2, 3), name="x")[0] = 1


def test_a_transpose_that_numpy_and_pytorch_read_differently_is_refused():
    x = te.placeholder((2, 3))
    for axes in (0, 1), (-2, -1):
        with pytest.raises(te.ShapeError, match=r"write \.T or \.swapaxes"):
            x.transpose(*axes)
    assert x.transpose(1, 0).shape == (3, 2) and x.transpose((0, 1)).shape == (2, 3)
