"""The operator table against eager PyTorch, on PyTorch's own OpInfo samples."""

import itertools
import operator

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tedsl.lang.evaluate import evaluate
from tedsl.runtime.arrays import host_view
from tedsl.torch._formulas import Formula
from tedsl.torch._resolver import _as_tensor
from tedsl.torch.backend import plan_for

pytestmark = pytest.mark.slow

OPERATORS = """
abs acos acosh add addcdiv addcmul addmm addmv all amax amin any argmax argmin asin asinh atan atan2 atanh
baddbmm bitwise_and bitwise_not bitwise_or bitwise_xor bmm broadcast_to cat cdist ceil chunk clamp clamp_max
clamp_min clone constant_pad_nd cos cosh cumprod cumsum diag_embed diagonal digamma div dot einsum eq erf
erfc erfinv exp exp2 expand expm1 fill flatten flip floor floor_divide fmod full_like gather ge gt half
bfloat16 index_add index_put index_select isinf isnan le lerp lgamma linalg.vector_norm log log10 log1p log2
log_softmax logaddexp logcumsumexp logical_and logical_not logical_or logical_xor logit logsumexp long lt
masked_fill matmul max maximum mean min minimum mm mul mv nan_to_num narrow ne neg permute polygamma pow
prod reciprocal remainder repeat reshape roll round rsqrt rsub scatter scatter_add select sgn sigmoid sign
sin sinh softmax sort split split_with_sizes sqrt square squeeze stack std std_mean sub sum t tan tanh
transpose tril triu trunc unbind unfold unsqueeze var var_mean where xlogy zero_ __getitem__ __rpow__
__rdiv__ special.erfcx special.i0e special.i1e special.log_ndtr special.ndtr special.xlog1py
count_nonzero deg2rad fmax fmin frac index_fill linalg.cross nanmean nansum rad2deg trace
"""
FUNCTIONALS = """
adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d binary_cross_entropy
binary_cross_entropy_with_logits conv1d conv2d cosine_embedding_loss cosine_similarity cross_entropy elu
gelu hardtanh hinge_embedding_loss huber_loss interpolate kl_div l1_loss layer_norm leaky_relu linear
logsigmoid margin_ranking_loss max_pool2d max_pool3d mish mse_loss nll_loss normalize one_hot pad
pairwise_distance poisson_nll_loss relu relu6 selu silu smooth_l1_loss soft_margin_loss softplus threshold
triplet_margin_loss glu hardshrink hardsigmoid hardswish prelu unfold
"""
NAMES = [*OPERATORS.split(), *(f"nn.functional.{name}" for name in FUNCTIONALS.split())]
SAMPLES = {torch.float32: 8, torch.int64: 2, torch.bfloat16: 1, torch.bool: 1}
"""How many of each operator's samples, spread over all that it has."""


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


@pytest.fixture(autouse=True)
def evaluator(monkeypatch):
    """The table is under test, so the reference evaluator stands in for thousands of compilations."""

    def run(formula, inputs):
        arrays = dict(zip(formula.graph.inputs, (host_view(x.detach(), "") for x in inputs), strict=True))
        results = evaluate(list(formula.graph.outputs), arrays)
        pairs = zip(results, formula.graph.outputs, strict=True)
        return [_as_tensor(np.asarray(x)).to(getattr(torch, y.dtype)) for x, y in pairs]

    monkeypatch.setattr(Formula, "run", run)


class Recorder(TorchFunctionMode):
    """Writes a graph like Dynamo's, in a tenth of its time."""

    def __init__(self, inputs):
        super().__init__()
        self.graph, self.nodes = torch.fx.Graph(), {}
        for k, each in enumerate(inputs):
            self.note(self.graph.placeholder(f"input{k}"), each)

    def note(self, node, example):
        node.meta["example_value"] = example
        if isinstance(example, torch.Tensor):
            self.nodes[id(example)] = node
        else:
            for k, each in enumerate(example):
                self.note(self.graph.call_function(operator.getitem, (node, k)), each)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        arguments = pytree.tree_map_only(torch.Tensor, lambda x: self.nodes[id(x)], (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if any(isinstance(each, torch.Tensor) for each in pytree.tree_leaves(result)):
            is_method = getattr(torch.Tensor, function.__name__, None) is function
            kind, target = ("call_method", function.__name__) if is_method else ("call_function", function)
            self.note(self.graph.create_node(kind, target, *arguments), result)
        return result


def traced(function, tensors):
    mode = FakeTensorMode()
    inputs = [mode.from_tensor(each.detach().requires_grad_(each.requires_grad)) for each in tensors]
    with mode, Recorder(inputs) as recorder:
        outputs = function(*inputs)
    recorder.graph.output([recorder.nodes[id(each)] for each in outputs])
    return torch.fx.GraphModule({}, recorder.graph)


def run(function, tensors):
    inputs = [each.detach().requires_grad_(each.requires_grad) for each in tensors]
    outputs = function(*inputs)
    heads = [each for each in outputs if each.requires_grad]
    seeded = torch.Generator().manual_seed(0)
    upstream = [torch.rand(each.shape, generator=seeded).to(each.dtype) for each in heads]
    variables = [each for each in inputs if each.requires_grad]
    return outputs, torch.autograd.grad(heads, variables, upstream, allow_unused=True) if heads else ()


def check_sample(info, sample):
    """Return why PyTorch ran some of it."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [k for k, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
    tensors = [leaves[k] for k in places]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten(
            [given.get(k, x) for k, x in enumerate(leaves)], structure
        )
        # A view alone would need no kernel.
        return [each.clone() for each in pytree.tree_leaves(info.op(first, *args, **kwargs))]

    expected = run(function, tensors)
    try:
        module = traced(function, tensors)
    except RuntimeError:
        return ["Dynamo would break the graph"]
    plan = plan_for(module, {"everything": True})
    assert not isinstance(plan, str), plan
    actual = run(plan.module.forward, tensors)
    tolerance = 3e-2 if tensors[0].dtype is torch.bfloat16 else 1e-3
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert ours.requires_grad == theirs.requires_grad
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    for ours, theirs in zip(actual[1], expected[1], strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:  # Where PyTorch's gradient is NaN, ours may be the true one.
            known, scale = (
                ~theirs.isnan(),
                max(1, float(theirs.nan_to_num(0, 0, 0).abs().sum()) / (theirs.numel() or 1)),
            )
            torch.testing.assert_close(ours[known], theirs[known], rtol=tolerance, atol=tolerance * scale)
    assert {region.failure for region in plan.regions} <= {""}
    return list(plan.left.values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_an_operator_gives_pytorchs_values_and_gradients(op_db, name):
    reasons = []
    for info, (dtype, count) in itertools.product([x for x in op_db if x.name == name], SAMPLES.items()):
        if not info.supports_dtype(dtype, "cpu"):
            continue
        differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        samples = list(
            info.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype.is_floating_point)
        )
        for sample in samples[:: -max(1, len(samples) // count)][:count]:
            try:
                reasons.append(check_sample(info, sample))
            except AssertionError as error:
                raise AssertionError(f"{info.full_name}, {dtype}, {sample.summary()}: {error}") from None
    assert [] in reasons
