"""An initializer is a parameter or a default, whatever its shape."""

import numpy as np
import pytest

import tedsl as te
from tedsl.onnx import Backend, from_onnx
from tests.onnx.models import parse

X = np.float32([1, 2])
SCALED = parse(
    """scaled (float[2] x, float scale, int64[1] pick) => (float y) {
        factor = Exp(scale)
        product = Mul(x, factor)
        picked = Gather(product, pick)
        y = ReduceSum<keepdims = 0>(picked)
    }""",
    scale=np.array(0, "float32"),
    pick=np.array([1]),
)


def test_a_learnt_number_trains():
    model = from_onnx(SCALED)
    gradients = te.jit(te.grad(lambda parameters, x: model(x, parameters=parameters)))(model.arrays, X)
    assert list(model.parameters) == ["scale"] and gradients["scale"] == 2


def test_a_number_that_gives_a_shape_is_no_parameter():
    numbers = {name: np.array(value, "float32") for name, value in dict(a=0, b=3, c=1).items()}
    model = from_onnx(
        parse("steps (float x) => (float[3] y) { r = Range(a, b, c) y = Mul(x, r) }", **numbers)
    )
    assert not model.parameters and te.jit(model)(np.array(2, "float32")).tolist() == [0, 2, 4]


def test_the_backend_lets_an_input_override_its_initializer():
    run, scale = Backend.prepare(SCALED).run, np.array(np.log(3), "float32")
    assert run([X])[0] == 2
    assert run({"x": X, "scale": scale})[0] == pytest.approx(6)
    assert run([X, scale, np.array([0])])[0] == pytest.approx(3)
    with pytest.raises(te.DTypeError, match=r"and perhaps \['scale', 'pick'\]"):
        run({"x": X, "factor": scale})


def test_a_model_lets_an_input_override_its_initializer():
    first = np.array([0])
    assert te.jit(from_onnx(SCALED, values={"pick": first}))(X) == 1
    assert te.jit(from_onnx(SCALED, shapes={"pick": (1,)}))(X, first) == 1
    model = from_onnx(SCALED)
    assert te.jit(lambda x, pick: model(x, parameters={"pick": pick}))(X, first) == 1


def test_layer_normalization_of_equal_elements_is_zero():
    text = "norm (float[1, 768] x) => (float[1, 768] y) { y = LayerNormalization(x, scale) }"
    proto = parse(text, scale=np.ones(768, "float32"))
    assert not Backend.run_model(proto, [np.full((1, 768), 10000.1, "float32")])[0].any()
