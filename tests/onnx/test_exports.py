"""The patterns that PyTorch's exporters write."""

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl.lang.evaluate import evaluate
from tedsl.onnx import from_onnx
from tests.onnx.models import parse


def evaluated(model, *arrays):
    feed = dict(zip(model.inputs.values(), arrays, strict=True))
    return evaluate(model.outputs["y"], feed | {model.parameters[k]: x for k, x in model.arrays.items()})


def test_a_merged_axis_splits_back_into_its_sizes():
    proto = parse(
        """split (float[batch, time] x) => (float[batch, time] y) {
            flat = Reshape(x, open)
            rows = Shape<end = 1>(x)
            shape = Concat<axis = 0>(rows, open)
            y = Reshape(flat, shape)
        }""",
        open=np.array([-1]),
    )
    model = from_onnx(proto)
    assert model.outputs["y"].shape[1] is model.sizes["time"]


def test_a_table_cut_to_the_length_of_the_input_is_checked_at_the_call():
    proto = parse(
        """positions (float[time] x) => (float[time] y) {
            time = Shape(x)
            used = Slice(table, zero, time)
            y = Add(x, used)
        }""",
        table=np.arange(10, dtype="float32"),
        zero=np.array([0]),
    )
    model = from_onnx(proto)
    x, y, table = model.inputs["x"], model.outputs["y"], model.parameters["table"]
    kernel = te.build(te.auto_schedule(y), [x, table, y])
    assert kernel(np.ones(3, "float32"), model.arrays["table"]).tolist() == [1, 2, 3]
    with pytest.raises(te.ShapeError, match=r"the Add node 'y' needs min\(time, 10\) to equal time"):
        kernel(np.ones(11, "float32"), model.arrays["table"])


@pytest.mark.parametrize("length", [10, "n"])
@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [(-100, -(2**63), -1, [0]), (3, 2, 2**62, []), (3, 2**63 - 1, 2**62, [3]), (2, -100, -1, [2, 1, 0])],
)
def test_slice_clamps_its_bounds_as_the_specification_says(length, start, end, step, expected):
    bounds = {name: np.array([n]) for name, n in dict(a=start, b=end, axes=0, c=step).items()}
    proto = parse(f"cut (float[{length}] x) => (float[m] y) {{ y = Slice(x, a, b, axes, c) }}", **bounds)
    assert evaluated(from_onnx(proto), np.arange(10, dtype="float32")).tolist() == expected


def test_only_the_numbers_that_pytorch_learnt_are_parameters():
    numbers = {name: np.array(2, "float32") for name in ("scale", "exponent", "folded")}
    nodes = "a = Pow(x, exponent) b = Mul(a, scale) y = Mul(b, folded)"
    proto = parse(f"f (float x) => (float y) <float folded> {{ {nodes} }}", **numbers)
    signature = "p_scale: PARAMETER target='scale'\np_log: PARAMETER target='log'"
    proto.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    proto.graph.value_info[0].metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value="['log']")
    assert list(from_onnx(proto).parameters) == ["scale", "folded"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_exported_convolutional_network_matches_pytorch_at_another_size(tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.BatchNorm2d(2),
        torch.nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2),
        torch.nn.InstanceNorm2d(4, affine=True),
        torch.nn.MaxPool2d(2, 1),
        torch.nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        torch.nn.AdaptiveAvgPool2d(1),
    ).eval()
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "n", 2: "height"}}}
    torch.onnx.export(network, (torch.randn(1, 2, 9, 9),), tmp_path / "net.onnx", dynamo=False, **names)
    x = torch.randn(3, 2, 13, 9)
    result = evaluated(from_onnx(tmp_path / "net.onnx"), x.numpy())
    np.testing.assert_allclose(result, network(x).detach(), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_an_exported_transformer_matches_pytorch_at_another_size(tmp_path, kind):
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 32}
            config = transformers.AutoConfig.for_model(
                kind, vocab_size=50, num_hidden_layers=1, num_attention_heads=2, use_cache=False, **sizes
            )
            self.model = transformers.AutoModel.from_config(config)

        def forward(self, tokens):
            return self.model(tokens, attention_mask=tokens > 9).last_hidden_state

    torch.manual_seed(0)
    network, (example, tokens) = Encoder().eval(), (torch.randint(50, shape) for shape in ((2, 5), (3, 7)))
    example[1, 4], tokens[:, 0] = 0, 20
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch", 1: "time"}}}
    torch.onnx.export(network, (example,), tmp_path / "net.onnx", dynamo=False, **names)
    result = evaluated(from_onnx(tmp_path / "net.onnx"), tokens.numpy())
    np.testing.assert_allclose(result, network(tokens).detach(), rtol=1e-4, atol=1e-5)


def test_a_scatter_of_the_greatest_elements_has_a_gradient_and_refuses_a_bad_index(target):
    proto = parse(
        """keep (float[4] x, float[4] base, int64[2] offset) => (float y) {
            best, places = TopK(x, k)
            moved = Add(places, offset)
            kept = ScatterElements(base, moved, best)
            y = ReduceSumSquare<keepdims = 0>(kept)
        }""",
        k=np.array([2]),
    )
    step = te.jit(te.value_and_grad(from_onnx(proto), (0, 1)), target)
    x, base = np.float32([1, 4, 2, 3]), np.ones(4, "float32")
    value, (d_x, d_base) = step(x, base, np.array([0, 0]))
    assert value == 27 and d_x.tolist() == [0, 8, 0, 6] and d_base.tolist() == [2, 0, 2, 0]
    with pytest.raises(te.BoundsError, match="index 4"):
        step(x, base, np.array([0, 1]))
