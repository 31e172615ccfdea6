import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tedsl.torch as T
from tedsl import ops

torch.manual_seed(0)
X, W = torch.randn(2, 4, 5, dtype=torch.float64)
LABELS = torch.tensor([1, -100, 0, 3])


@T.op
def stacked(x, scale):
    return ops.concatenate([x, ops.tanh(x) * scale])


def step(library, own, module):
    linear = getattr(library, "linear_cross_entropy", lambda x, w, y: F.cross_entropy(F.linear(x, w), y))

    def loss(x, w, labels):
        rows = library.cross_entropy(x, labels, reduction="none", label_smoothing=0.1)
        head = linear(x, w, labels) + library.binary_cross_entropy(x.sigmoid(), x.sigmoid())
        return rows.square().sum() + 2 * head + module(x, labels) + own(x, 0.5).square().mean()

    return loss


OURS = step(T, stacked, T.CrossEntropyLoss())
THEIRS = step(F, lambda x, scale: torch.cat([x, x.tanh() * scale]), torch.nn.CrossEntropyLoss())


def differentiated(loss, rows):
    x, w = (each.clone().requires_grad_() for each in (X.repeat(3, 1)[:rows], W))
    value = loss(x, w, LABELS.repeat(3)[:rows])
    return value, *torch.autograd.grad(value, (x, w))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_step_compiles_as_one_graph_and_a_second_serves_every_batch_size(backend):
    torch.compiler.reset()
    compiled = torch.compile(OURS, fullgraph=True, backend=backend)
    for rows in 6, 7:
        torch.testing.assert_close(differentiated(compiled, rows), differentiated(THEIRS, rows))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(differentiated(compiled, 9), differentiated(THEIRS, 9))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_registered_operator_passes_opcheck(smoothing):
    graph = make_fx(lambda x, t: T.cross_entropy(x, t, label_smoothing=smoothing))(X, LABELS).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.tedsl.evaluate.default)
    formula, _, scalars = node.args
    results = torch.library.opcheck(
        node.target, (formula, [X.clone().requires_grad_(), LABELS], list(scalars))
    )
    assert set(results.values()) == {"SUCCESS"}


def test_an_exported_module_computes_from_its_new_inputs():
    exported = torch.export.export(T.CrossEntropyLoss(), (X, LABELS)).module()
    torch.testing.assert_close(exported(W, LABELS), F.cross_entropy(W, LABELS))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch lacks it")
def test_a_module_under_the_older_tracer_does_too():
    traced = torch.jit.trace(T.CrossEntropyLoss(), (X, LABELS))
    torch.testing.assert_close(traced(W, LABELS), F.cross_entropy(W, LABELS))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch lacks it")
def test_the_older_tracer_follows_parameters_that_require_gradients(tmp_path):
    x = X.clone().requires_grad_()
    torch.jit.trace(lambda x, labels: T.cross_entropy(x, labels), (x, LABELS)).save(str(tmp_path / "loss.pt"))
    losses = torch.jit.load(tmp_path / "loss.pt")(x, LABELS), F.cross_entropy(x, LABELS)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in losses))


def test_meta_tensors_give_the_shape():
    assert T.cross_entropy(X.to("meta"), LABELS.to("meta"), reduction="none").shape == (4,)


def test_with_a_host_tensor_first_a_traced_result_is_on_the_other_device():
    product = T.op(ops.multiply)
    with FakeTensorMode():
        assert product(torch.ones(()), torch.ones(3, device="cuda")).is_cuda
    assert product(torch.ones(()), torch.ones(3, device="meta")).is_meta


@pytest.mark.parametrize("function", [lambda x, y: (x, x, x + y), lambda x, y: (ops.sum(x + y),)])
def test_no_result_or_gradient_is_an_alias(function):
    def gradients(*inputs):
        return torch.autograd.grad(sum(each.sum() for each in T.op(function)(*inputs)), inputs)

    graph = make_fx(gradients)(X.clone().requires_grad_(), W.clone().requires_grad_()).graph
    nodes = graph.find_nodes(op="call_function", target=torch.ops.tedsl.evaluate.default)
    assert nodes
    for node in nodes:
        tensors = [torch.randn_like(X) for _ in node.args[1]]
        results = torch.library.opcheck(
            node.target, (node.args[0], tensors, []), test_utils=("test_schema", "test_faketensor")
        )
        assert set(results.values()) == {"SUCCESS"}
