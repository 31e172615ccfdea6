"""Imported graphs keep symbolic dimensions, can be differentiated, and say what they cannot import."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import tedsl as te
from tedsl.lang.evaluate import evaluate
from tedsl.lang.tensor import same_shape
from tedsl.onnx import Backend, UnsupportedError, from_onnx
from tests.onnx.models import parse

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(7, 6)).astype("float32")

CLASSIFIER = parse(
    """classifier (float[batch, steps, 6] x, int32[batch, steps] t) => (float loss) {
        shape = Shape(x)
        zero = Constant<value_ints = [0]>()
        two = Constant<value_ints = [2]>()
        leading = Slice(shape, zero, two)
        rows = ReduceProd(leading)
        width = Gather(shape, two)
        flat_shape = Concat<axis = 0>(rows, width)
        flat = Reshape(x, flat_shape)
        labels = Reshape(t, rows)
        logits = Gemm<transB = 1>(flat, weight)
        loss = SoftmaxCrossEntropyLoss<ignore_index = 2>(logits, labels)
    }""",
    weight=WEIGHT,
)


def example(batch, steps):
    """Return inputs of the classifier, and PyTorch's loss and gradient in the weight."""
    x = RANDOM.normal(size=(batch, steps, 6)).astype("float32")
    t = (np.arange(batch * steps, dtype="int32") % 7).reshape(batch, steps)
    weight = torch.tensor(WEIGHT, dtype=torch.float64, requires_grad=True)
    logits = torch.tensor(x).double().flatten(0, 1) @ weight.T
    loss = F.cross_entropy(logits, torch.tensor(t).long().flatten(), ignore_index=2)
    return x, t, loss.item(), torch.autograd.grad(loss, weight)[0]


def test_one_kernel_gives_an_imported_loss_and_its_gradient_for_any_batch(target):
    model = from_onnx(CLASSIFIER)
    assert same_shape(model.inputs["t"].shape, (model.sizes["batch"], model.sizes["steps"]))
    loss, weight = model.outputs["loss"], model.parameters["weight"]
    outputs = [loss, *te.gradient(loss, [weight])]
    kernel = te.build(
        te.auto_schedule(outputs, target=target), [*model.inputs.values(), weight, *outputs], target
    )
    for x, t, expected, expected_gradient in example(2, 5), example(9, 1):
        value, gradient = kernel(x, t, model.arrays["weight"])
        assert_allclose(value, expected, rtol=1e-5)
        assert_allclose(gradient, expected_gradient, atol=1e-5)


def test_a_model_read_from_a_file_is_a_function_that_jit_and_grad_accept(tmp_path):
    onnx.save(CLASSIFIER, tmp_path / "classifier.onnx")
    model = from_onnx(tmp_path / "classifier.onnx")
    x, t, expected, expected_gradient = example(3, 4)
    step = te.jit(te.value_and_grad(lambda parameters, x, t: model(x, t, parameters=parameters)))
    value, gradients = step(model.arrays, x, t)
    assert_allclose([value, te.jit(model)(x, t)], expected, rtol=1e-5)
    assert_allclose(gradients["weight"], expected_gradient, atol=1e-5)


SUM = parse("total (float[n, m] x, int64[1] axes) => (y) { y = ReduceSum<keepdims = 0>(x, axes) }")


def test_axes_given_as_an_input_are_folded_or_asked_for():
    model = from_onnx(SUM, shapes={"x": (2, 3)}, values={"axes": [1]})
    assert list(model.inputs) == ["x"] and model.outputs["y"].shape == (2,)
    with pytest.raises(UnsupportedError, match=r"ReduceSum node 'y'.* comes from 'axes'.*`values`"):
        from_onnx(SUM)


def test_the_backend_compiles_again_for_new_axes_and_shapes():
    prepared = Backend.prepare(SUM)
    for x in WEIGHT, WEIGHT[:2]:
        for axis in 0, 1:
            assert_allclose(prepared.run({"x": x, "axes": np.array([axis])})["y"], x.sum(axis), atol=1e-5)
    with pytest.raises(te.DTypeError, match="'x' is float32, but was given float64"):
        prepared.run([np.ones((2, 2)), np.array([0])])
    with pytest.raises(te.DTypeError, match="takes the inputs"):
        prepared.run([WEIGHT])


def test_softmax_before_opset_13_spans_all_the_later_axes():
    x = RANDOM.normal(size=(2, 3, 4))
    (y,) = Backend.run_node(onnx.helper.make_node("Softmax", ["x"], ["y"]), [x], opset_version=12)
    assert_allclose(y, torch.tensor(x).flatten(1).softmax(1).reshape(2, 3, 4), rtol=1e-12)


def test_without_ignore_index_a_label_of_minus_100_is_out_of_range():
    node = onnx.helper.make_node("NegativeLogLikelihoodLoss", ["x", "t"], ["y"])
    with pytest.raises(te.BoundsError, match="-100"):
        Backend.run_node(node, [WEIGHT[:1], np.array([-100])])


def test_local_functions_and_operators_that_onnx_defines_by_others_are_expanded():
    text = """outer (double[n] x) => (double[n] y) { y = local.activation(x) }
        <domain: "local", opset_import: ["": 20]> activation (a) => (b) { b = Gelu(a) }"""
    model, x = from_onnx(parse(text, opset=20)), np.linspace(-2, 2, 5)
    assert_allclose(evaluate(model.outputs["y"], {model.inputs["x"]: x}), F.gelu(torch.tensor(x)), rtol=1e-6)


def test_every_unsupported_operator_is_named():
    model = parse("g (float[3, 3] x) => (z) { [picker] y = NonZero(x) z = Det(x) w = local.Mine(x) }")
    assert not Backend.is_compatible(model)
    for load in from_onnx, Backend.prepare:
        with pytest.raises(
            UnsupportedError, match=r"NonZero node 'picker'; the Det node 'z'; the local\.Mine node"
        ):
            load(model)


def test_a_shape_mismatch_names_the_node_and_its_inputs():
    model = parse("g (float[n, 3] a, float[m, 3] b) => (c) { [adder] c = Add(a, b) }")
    with pytest.raises(
        te.ShapeError, match=r"Add node 'adder'.*'a' has shape \(n, 3\) and 'b' has shape \(m, 3\)"
    ):
        from_onnx(model)


def test_a_damaged_file_is_named(tmp_path):
    (path := tmp_path / "cut.onnx").write_bytes(b"\xff" * 9)
    with pytest.raises(te.DTypeError, match=r"cut\.onnx.* is damaged"):
        from_onnx(path)
