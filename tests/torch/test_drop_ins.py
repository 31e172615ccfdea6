"""Each function and module against PyTorch's of the same name."""

import inspect
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tedsl as te
import tedsl.torch as T

torch.manual_seed(0)
X, Y, Z = torch.randn(3, 5, 7, dtype=torch.float64)
P, Q, W = X.sigmoid(), Y.sigmoid(), Z[0].abs()
LABELS = torch.tensor([1, 6, 0, 3, 3])
IGNORING = torch.tensor([1, -100, 0, 3, 6])
NEEDS_LINEAR = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this PyTorch lacks it")

MODULES = {
    "CrossEntropyLoss": ((X, IGNORING), {"weight": W, "label_smoothing": 0.2}),
    "NLLLoss": ((X, LABELS), {"weight": W, "ignore_index": 3}),
    "BCELoss": ((P, Q), {"weight": W}),
    "BCEWithLogitsLoss": ((X, Q), {"weight": P[0], "pos_weight": W}),
    "SoftMarginLoss": ((X, Y.sign()), {}),
    "MultiLabelSoftMarginLoss": ((X, Q.round()), {"weight": W}),
    "KLDivLoss": ((X, Y), {"log_target": True, "reduction": "batchmean"}),
    "MSELoss": ((X, Y), {"reduction": "none"}),
    "L1Loss": ((X, Y), {"reduction": "sum"}),
    "SmoothL1Loss": ((X, Y), {"beta": 0.7}),
    "HuberLoss": ((X, Y), {"delta": 0.6}),
    "PoissonNLLLoss": ((P, Q * 4), {"log_input": False, "full": True, "eps": 0.1}),
    "GaussianNLLLoss": ((X, Y, P), {"full": True, "eps": 0.3}),
    "MarginRankingLoss": ((X, Y, Z.sign()), {"margin": 0.3}),
    "HingeEmbeddingLoss": ((X, Y.sign()), {"margin": 0.4}),
    "CosineEmbeddingLoss": ((X, Y, Z[:, 0].sign()), {"margin": -0.5}),
    "TripletMarginLoss": ((X, Y, Z), {"margin": 1.5, "p": 3, "swap": True, "eps": 0.01}),
    "TripletMarginWithDistanceLoss": ((X, Y, Z), {"distance_function": F.cosine_similarity, "swap": True}),
    "MultiMarginLoss": ((X, LABELS), {"p": 2, "margin": 0.8, "weight": W}),
    "MultiLabelMarginLoss": ((X, torch.tensor([[3, 0, -1, 1, 0, 0, 0]] * 5)), {}),
}


def loss_and_gradient(function, first, *others):
    first = first.clone().requires_grad_()
    loss = function(first, *others)
    return loss, *torch.autograd.grad(loss, first, torch.full_like(loss, 0.7))


@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_pytorchs_loss_and_gradient(name):
    arguments, options = MODULES[name]
    ours, theirs = (getattr(library, name)(**options) for library in (T, torch.nn))
    torch.testing.assert_close(loss_and_gradient(ours, *arguments), loss_and_gradient(theirs, *arguments))


@pytest.mark.parametrize("name", [each for each in T.__all__ if hasattr(F, each) or hasattr(torch.nn, each)])
def test_a_signature_begins_with_pytorchs(name):
    def parameters(function):
        return [
            (each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()
        ]

    ours, theirs = getattr(T, name), getattr(F, name, None) or getattr(torch.nn, name)
    assert parameters(ours)[: len(parameters(theirs))] == parameters(theirs)
    assert all(
        kind is inspect.Parameter.KEYWORD_ONLY for _, kind, _ in parameters(ours)[len(parameters(theirs)) :]
    )
    if inspect.isclass(ours):
        assert parameters(ours.forward) == parameters(theirs.forward)


@pytest.mark.parametrize(
    "arguments, options",
    [
        ((X, Y.softmax(1)), {"weight": W, "label_smoothing": 0.1}),
        ((X[0], LABELS[0]), {}),
        ((X.T[:, :4], IGNORING.clamp(max=3).repeat(3)[::2][:7]), {"reduction": "none"}),
        ((X, LABELS.to(torch.uint8)), {"size_average": False}),
        ((X[None], LABELS.clamp(max=4)[None, :1].expand(1, 7)), {}),
        ((X[:0], LABELS[:0]), {"reduction": "sum"}),
    ],
    ids=["probabilities", "one row", "strided", "bytes", "extra axis", "empty"],
)
@pytest.mark.filterwarnings("ignore:size_average")
def test_cross_entropy_takes_what_pytorch_takes(arguments, options):
    ours, theirs = (
        loss_and_gradient(lambda *args, f=f: f(*args, **options), *arguments)
        for f in (T.cross_entropy, F.cross_entropy)
    )
    torch.testing.assert_close(ours, theirs)


@NEEDS_LINEAR
@pytest.mark.parametrize("out_features, reduction", [((), "mean"), ((), "none"), ((2,), "sum")])
def test_the_linear_module_takes_pytorchs_state_and_gives_its_gradients(out_features, reduction):
    options = {"out_features": out_features, "bias": True, "dtype": torch.float64, "weight": W}
    options |= {"reduction": reduction, "label_smoothing": 0.1}
    ours, theirs = T.LinearCrossEntropyLoss(7, 7, **options), torch.nn.LinearCrossEntropyLoss(7, 7, **options)
    ours.load_state_dict(theirs.state_dict())
    labels, results = torch.stack([IGNORING, LABELS], 1) if out_features else IGNORING, []
    for module in ours, theirs:
        loss = module(hidden := X.clone().requires_grad_(), labels)
        results.append([loss, *torch.autograd.grad(loss.square().sum(), [hidden, *module.parameters()])])
    torch.testing.assert_close(*results)


MISTAKES = {
    "label too large": lambda f: f.cross_entropy(X, LABELS + 1),
    "negative label": lambda f: f.nll_loss(X, LABELS - 1),
    "batch sizes": lambda f: f.cross_entropy(X, LABELS[:4]),
    "two-dimensional labels": lambda f: f.cross_entropy(X, LABELS[:, None]),
    "no axes": lambda f: f.cross_entropy(X[0, 0], LABELS[0]),
    "int32 labels": lambda f: f.cross_entropy(X, LABELS.int()),
    "floating labels": lambda f: f.cross_entropy(X, LABELS.double()),
    "integer logits": lambda f: f.cross_entropy(X.long(), LABELS),
    "complex logits": lambda f: f.cross_entropy(X.cdouble(), LABELS),
    "a list": lambda f: f.cross_entropy(X, LABELS.tolist()),
    "an array": lambda f: f.binary_cross_entropy_with_logits(X, Q.numpy()).backward(),
    "weight length": lambda f: f.cross_entropy(X, LABELS, W[:3]),
    "weight dtype": lambda f: f.cross_entropy(X, LABELS, W.float()),
    "reduction": lambda f: f.cross_entropy(X, LABELS, reduction="average"),
    "smoothing": lambda f: f.cross_entropy(X, LABELS, label_smoothing=1.5),
    "ignoring probabilities": lambda f: f.cross_entropy(X, P, ignore_index=1),
    "not probabilities": lambda f: f.binary_cross_entropy(X, Q),
    "target not probabilities": lambda f: f.binary_cross_entropy(P, Y),
    "NaN probability": lambda f: f.binary_cross_entropy(X.sqrt().clamp(max=1), Q),
    "unequal shapes": lambda f: f.binary_cross_entropy(P, Q[0]),
    "no broadcast": lambda f: f.mse_loss(X, Y.T),
    "negative variance": lambda f: f.gaussian_nll_loss(X, Y, Z),
    "negative delta": lambda f: f.huber_loss(X, Y, delta=-0.5),
    "margin label": lambda f: f.multi_margin_loss(X, LABELS + 1),
    "linear width": lambda f: f.linear_cross_entropy(X, Y.T, LABELS),
    "linear bias": lambda f: f.linear_cross_entropy(X, Y, LABELS % 5, linear_bias=W),
    "linear dtype": lambda f: f.linear_cross_entropy(X, Y.float(), LABELS % 5),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[NEEDS_LINEAR] * ("linear" in each)) for each in MISTAKES]
)
def test_a_mistake_raises_pytorchs_kind_of_error(name):
    with warnings.catch_warnings(action="ignore"), pytest.raises(Exception) as theirs:
        MISTAKES[name](F)
    with pytest.raises(theirs.type) as ours:
        MISTAKES[name](T)
    assert isinstance(ours.value, te.TedslError)


def test_an_error_points_at_the_users_line_through_a_module():
    with pytest.raises(ValueError, match=r"(?s)'targets'.*CrossEntropyLoss\(\)\(X, LABELS\[:4\]\)"):
        T.CrossEntropyLoss()(X, LABELS[:4])


def inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


ZEROS, ONES = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
SIGNS, SINGLE = torch.tensor([1.0, -1.0, 0.0]), X.float()
CALLS = {
    "target from inference mode": lambda f, x: f.l1_loss(x, inference(Y)),
    "the same, unreduced": lambda f, x: f.l1_loss(x, inference(Y), reduction="none"),
    "tie in a ranking": lambda f, x: f.margin_ranking_loss(x[0, :3] - X[0, :3], ZEROS, ONES),
    "tie in a hinge": lambda f, x: f.hinge_embedding_loss(x[0, :3] - X[0, :3], SIGNS, 0.0, reduction="none"),
    "tie in a cosine": lambda f, x: f.cosine_embedding_loss(
        (x - X)[:3, :2] + torch.eye(2)[0], torch.eye(2)[[1] * 3], SIGNS
    ),
    "tie in a triplet": lambda f, x: f.triplet_margin_loss(
        (x - X)[:3, :1], ONES[:, None], 2 * ONES[:, None], p=1, eps=0
    ),
    "integer input": lambda f, x: f.l1_loss(LABELS, x[:, 0]),
    "integers alone": lambda f, x: f.l1_loss(LABELS, IGNORING, reduction="sum") / x.sum(),
    "complex": lambda f, x: f.l1_loss(torch.complex(x, Y), torch.complex(Y, Z)),
    "sparse target": lambda f, x: f.l1_loss(x, Y.to_sparse()),
    "ignore_index in a tensor": lambda f, x: f.cross_entropy(x, LABELS, None, None, torch.tensor(3)),
    "ignore_index in an array": lambda f, x: f.nll_loss(x, LABELS, ignore_index=np.array(3)),
    "flag and option in tensors": lambda f, x: f.gaussian_nll_loss(x, Y, P, torch.tensor(True), W[:1]),
    "wider option": lambda f, x: f.smooth_l1_loss(x.float(), SINGLE * 2, beta=W[0]),
    "wider target": lambda f, x: f.huber_loss(x.float().detach(), Y) + x.float().sum(),
    "narrower target": lambda f, x: f.binary_cross_entropy_with_logits(x, Q.float()),
    "wider class weights": lambda f, x: f.cross_entropy(x.float(), Q.float(), W).float(),
    "broadcast input": lambda f, x: f.multilabel_soft_margin_loss(x[:, :1], Q.round()),
    "old name of the mean": lambda f, x: f.mse_loss(x, Y, reduction="elementwise_mean"),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.filterwarnings("ignore:reduction='elementwise_mean'")
def test_a_call_that_the_installed_pytorch_takes_gives_its_result(name):
    ours, theirs = (loss_and_gradient(lambda x, f=f: CALLS[name](f, x), X) for f in (T, F))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def test_a_target_from_inference_mode_may_change_before_the_backward_pass():
    target, x = inference(Y), X.clone().requires_grad_()
    losses = T.l1_loss(x, target, reduction="none")
    with torch.inference_mode():
        target.neg_()
    assert torch.equal(*torch.autograd.grad(losses.sum(), x), (X - Y).sign())


def test_a_loss_is_one_node_of_a_symbolic_trace():
    traced = torch.fx.symbolic_trace(lambda x, y: T.cross_entropy(x, y, label_smoothing=0.2))
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [T.cross_entropy]
    expected = F.cross_entropy(X, LABELS, label_smoothing=0.2)
    torch.testing.assert_close(pickle.loads(pickle.dumps(traced))(X, LABELS), expected)


MASKED = {
    "a mask for each": lambda f, x, y: f.cross_entropy(x[y >= 0], y[y >= 0], reduction="none"),
    "a mask for one": lambda f, x, y: f.cross_entropy(x[y >= 0], LABELS[:4]),
}


@pytest.mark.parametrize("name", MASKED)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data_compile_as_one_graph(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, y: MASKED[name](T, x, y), fullgraph=True, backend="aot_eager")
    expected = loss_and_gradient(lambda x: MASKED[name](F, x, IGNORING), X)
    torch.testing.assert_close(loss_and_gradient(compiled, X, IGNORING), expected)


def test_probabilities_are_checked_in_a_compiled_graph_too():
    torch.compiler.reset()
    compiled = torch.compile(lambda x, y: T.binary_cross_entropy(x, y), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="binary_cross_entropy"):
        compiled(X, Q)
