import numpy as np
import pytest

from tedsl import BoundsError, DTypeError, ShapeError
from tedsl.ir.signature import Parameter, Signature
from tedsl.runtime.arguments import bind
from tests.runtime.probes import N, scaled_gather

X = np.array([10, 20, 30, 40], np.float32)
T = np.array([3, 0, 2])


def outputs(n=3):
    return np.zeros(n, np.float32), np.zeros(n, np.int64)


@pytest.fixture
def gather():
    """A kernel that has made valid calls, so that a bad one must get past the native entry too."""
    kernel = scaled_gather()
    kernel(X, T, 1.0)
    kernel(X, T, 1.0, *outputs())
    return kernel


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((X, T), DTypeError, r"takes 3 arguments \('x', 't', 'scale'\), or 5"),
        ((X.astype("float64"), T, 1.0), DTypeError, "'x' must be float32, but is float64"),
        ((X.view("int32"), T, 1.0), DTypeError, "'x' must be float32, but is int32"),
        ((X.reshape(4, 1), T, 1.0), ShapeError, r"'x' must have rank 1 .* \(4, 1\)"),
        (([1.0, 2.0], T, 1.0), DTypeError, "'x' must be an array .* not list"),
        ((None, T, 1.0), DTypeError, "'x' is None"),
        ((np.ma.array(X), T, 1.0), DTypeError, "'x' is a masked array"),
        ((X, T, "1"), DTypeError, "'scale' must be a number"),
        ((X, T, X), DTypeError, "'scale' must be a number"),
        ((X, T, 1.0, *outputs(2)), ShapeError, r"'y' must have shape \(3,\).*n = 3, from argument 't'"),
        ((X[:1], T, 1.0), BoundsError, r"'x' is read at index 1 \(m = 1, from argument 'x'\)"),
        ((X, np.array([0, 4, 1]), 1.0), BoundsError, r"(?s)index 4, from 't'\[1\].*'x'.* is 4.*model.py:3"),
        ((X, np.array([-2]), 1.0), BoundsError, r"index -2, from 't'\[0\]"),
        ((X, T, 1.0, X[1:], outputs()[1]), ShapeError, "output 'y' overlaps argument 'x'"),
        ((X, T, 1.0, outputs()[0], T), ShapeError, "output 'u' overlaps argument 't'"),
        ((X, T, 1.0, np.frombuffer(bytes(12), "float32"), outputs()[1]), ShapeError, "'y' is read-only"),
        ((X, T, 1.0, np.broadcast_to(np.float32(0), 3), outputs()[1]), ShapeError, "'y' overlaps itself"),
    ],
)
def test_a_bad_call_names_the_argument_and_the_next_call_works(gather, args, error, message):
    with pytest.raises(error, match=message):
        gather(*args)
    assert gather(X, T, 2.0)[0].tolist() == [80, 20, 60]


def test_keywords_are_refused(gather):
    with pytest.raises(DTypeError, match="by position, not as scale="):
        gather(X, T, scale=1.0)


@pytest.mark.parametrize("scale", [3, 3.0, np.float32(3), np.int8(3), np.array(3.0)])
def test_a_scalar_may_be_any_real_number(gather, scale):
    for _ in range(2):
        assert gather(X, T, scale)[0].tolist() == [120, 30, 90]
    assert gather(X, T, 4)[0].tolist() == [160, 40, 120]


def test_a_size_argument_fixes_the_shapes_that_are_computed_from_it():
    parameters = (Parameter("n", "size", "int64", (N,)), Parameter("y", "output", "int8", (("-", N, 2),)))
    signature = Signature("f", parameters, ("n",))
    assert bind(signature, [5, None]).shapes[1] == (3,)
    with pytest.raises(ShapeError, match=r"'y' would have the impossible shape \(-1,\) \(n = 1"):
        bind(signature, [1, None])
    with pytest.raises(ShapeError, match="'n' must be from 0 to"):
        bind(signature, [-1, None])
    with pytest.raises(DTypeError, match="'n' must be an integer, not float"):
        bind(signature, [5.0, None])


def test_a_size_that_only_an_output_has_asks_for_that_output():
    signature = Signature("f", (Parameter("y", "output", "int8", (N,)),), ("n",))
    with pytest.raises(ShapeError, match="gives the size 'n'; pass the outputs"):
        bind(signature, [None])
