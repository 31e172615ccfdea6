"""torch.compile with our back end gives what eager PyTorch gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import tedsl.torch
from tedsl.driver import program
from tedsl.errors import DTypeError
from tedsl.torch.backend import compile_graph, plan_for

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


def normal(*shape, grad=True):
    return torch.randn(shape).requires_grad_(grad)


class Compiled:
    """A compiled function that keeps its plans."""

    def __init__(self, function, everything=True, **options):
        self.function, self.plans = function, []

        def backend(module, inputs):
            self.plans.append(plan_for(module, {"everything": everything}))
            assert not isinstance(self.plans[-1], str), self.plans[-1]
            return self.plans[-1].module.forward

        self.compiled = torch.compile(function, backend=backend, **options)

    @property
    def regions(self):
        return [region for plan in self.plans for region in plan.regions]

    @property
    def left(self):
        return [step.name for plan in self.plans for step in plan.left]

    def check(self, *args, **tolerances):
        """Compare results, strides, gradients, and the inputs afterwards."""
        ours, theirs = observed(self.compiled, args), observed(self.function, args)
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
        assert [x.stride() for x in ours["outputs"]] == [x.stride() for x in theirs["outputs"]]
        assert {each.failure for each in self.regions} == {""}
        return self


def observed(function, args):
    args = copy.deepcopy(args)
    torch.manual_seed(1)
    outputs = pytree.tree_leaves(function(*args))
    heads = [(each * torch.rand(each.shape)).sum() for each in outputs if each.requires_grad]
    if heads:
        sum(heads).backward()
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    recorded = [each.requires_grad for each in outputs]
    return {"outputs": outputs, "recorded": recorded, "inputs": tensors, "grads": [x.grad for x in tensors]}


def dice(x, y):
    p, t = x.softmax(1), F.one_hot(y, x.shape[1])
    return 1 - (2 * (p * t).sum(0) / (p + t).sum(0)).mean()


def test_a_loss_is_one_kernel_for_all_sizes():
    compiled = Compiled(dice)
    for rows in 6, 9, 12:
        compiled.check(normal(rows, 5), torch.randint(5, (rows,)))
    assert len(compiled.plans) == len(compiled.regions) == 2 and not compiled.left


def test_detach_and_no_grad_stop_gradients_inside_a_kernel():
    def loss(x, y, unused):
        with torch.no_grad():
            weight = (x * y).sigmoid()
        return (weight * x * y.detach() + y * unused.detach()).sum(), weight

    assert len(Compiled(loss).check(normal(7), normal(7), normal(7)).regions) == 1


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, upstream):
        return -upstream


def test_a_custom_function_keeps_its_backward():
    assert not Compiled(lambda x: (Reversed.apply(x.exp()) * x).sum()).check(normal(5)).left


def assignments(x, y, total):
    z = x * 2
    before = z.sum()
    z[:, 1] = y.detach()
    z[1:3].mul_(y[0])
    z.diagonal().zero_()
    z[z > 1] = 0.5
    total += z.detach().sum()
    return (z * z).sum() + before + total, z.T


def test_writes_reach_views_and_inputs():
    assert Compiled(assignments).check(normal(4, 3), normal(4), torch.ones(())).left == ["iadd"]


def written_pixels(x):
    y = F.pixel_shuffle(x, 2)
    before = y.exp().sum()
    y.div_(3)[0].diagonal().add_(-1)
    return before + y.square().sum()


def test_a_kernel_takes_the_writes_to_a_tensor_that_pytorch_made():
    compiled = Compiled(written_pixels).check(normal(4, 2, 2))
    assert compiled.left == ["pixel_shuffle"] and len(compiled.regions) == 1


def test_those_writes_need_no_copy_if_they_stay_with_pytorch():
    compiled = Compiled(lambda x: torch.linalg.inv(x).mul_(2), everything=False)
    torch.testing.assert_close(compiled.compiled(torch.eye(3)), 2 * torch.eye(3))
    assert not compiled.regions and "clone" not in compiled.plans[0].module.code


def test_running_statistics_are_read_before_they_are_updated():
    def loss(x, mean, variance):
        drift = (x.mean(0) - mean).square().sum()
        return drift + F.batch_norm(x.detach(), mean, variance, training=True).exp().sum()

    Compiled(loss).check(normal(5, 3), torch.ones(3), torch.ones(3))


def test_a_backward_pass_inside_the_compiled_function_is_not_traced():
    def step(x):
        (x.tanh() * x).sum().backward()

    compiled, x = Compiled(step), torch.ones(5, requires_grad=True)
    compiled.compiled(x)
    assert len(compiled.plans) == 1 and torch.allclose(x.grad, torch.tensor(1.181568))


@slow
def test_normalising_by_the_batch_alone_is_in_the_kernel():
    def loss(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True), F.instance_norm(x, weight=weight)

    assert not Compiled(loss).check(normal(5, 3, 4), normal(3), normal(3), atol=1e-4, rtol=1e-4).left


@slow
def test_the_pieces_of_a_long_loop_share_their_kernel(monkeypatch):
    def recurrence(x, w):
        state = x[0] * 2
        for i in range(1, len(x)):
            state = (state * w + x[i]).tanh().sin()
        return state.sum()

    built, build = [], program.compile_function
    monkeypatch.setattr(program, "compile_function", lambda *args: built.append(0) or build(*args))
    compiled = Compiled(recurrence).check(normal(81, 3), normal(3), atol=1e-4, rtol=1e-4)
    # The first call, a piece, and the last piece with the loss, of which two have a backward kernel.
    assert len(compiled.regions) == 11 and len(built) == 5


def hidden_write(x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(min=0)
        y[1].mul_(x[0])
    return (y * x).sum() + (y + 1).fill_diagonal_(3).square().sum() + F.cosine_similarity(x, y).sum()


def detached_history(x, w):
    y = (x * 2).detach()
    y.add_(w)
    return (y * x).sum()


def overwritten_input(x, buffer):
    y = (x + buffer).exp()
    buffer.mul_(2)
    return y, (buffer * x).sum()


def written_between_pytorchs_calls(x):
    z = torch.linalg.matrix_exp(x)
    row = z[0]
    first = row.exp()
    z.mul_(x)
    second = torch.fft.fft(row).abs()
    z.add_(1)
    return first, second, z, row


def reshaped_in_place(x):
    y = (x * 2).sin() + 1
    z = y.sum(0)
    y.unsqueeze_(0)
    return (y.sum(0) * z).sum()


def random_numbers(x):
    return (torch.fft.rfft(F.dropout(x.exp(), 0.5)).abs().sum() * torch.rand_like(x)).sum()


def memory_orders(x):
    return (x.T * 2).exp(), x.reshape(2, 2, 4).permute(2, 0, 1).sin().flatten()


@slow
@pytest.mark.parametrize(
    ("function", "gradients"),
    [
        (hidden_write, [True]),
        (detached_history, [True, True]),
        (overwritten_input, [True, False]),
        (written_between_pytorchs_calls, [False]),
        (reshaped_in_place, [True]),
        (random_numbers, [True]),
        (memory_orders, [True]),
    ],
)
def test_what_stays_with_pytorch_sees_what_it_would_in_eager_mode(function, gradients):
    Compiled(function).check(*(normal(4, 4, grad=each) for each in gradients))


def test_gradients_at_kinks_are_those_of_the_installed_pytorch():
    def loss(x, y):
        clamps = x.clamp(0, 1) + 2 * x.clamp(min=1) + 3 * x.clamp_max(0) + 5 * x.clamp(min=y) + x.clamp_max(y)
        others = x.abs() + 2 * x.relu() + torch.maximum(x, y) + F.hardtanh(x) + F.leaky_relu(x)
        return (clamps + others).sum() + x.max(0).values + 2 * x.amax() + (x - x).norm()

    x, y = torch.tensor([[0.0, 1, 1, -1], [0, 2, 1, 0]])
    assert not Compiled(loss).check(x.clone().requires_grad_(), y.clone().requires_grad_()).left


@slow
def test_autocast_holds():
    def loss(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            y = (x @ w).tanh() * 3
            return y, F.mse_loss(y, x)

    Compiled(loss).check(normal(4, 4), normal(4, 4), rtol=2e-2, atol=2e-2)


def masked(x, y, labels):
    keep = y > 0
    logarithms = torch.zeros_like(x)
    logarithms[keep] = x[keep] * y[keep].log()
    rows = labels >= 0
    return logarithms.sum() + (x[keep] * y[keep].sqrt()).mean() + F.cross_entropy(x[rows], labels[rows])


def test_masks_that_feed_reductions_and_assignments_stay_in_the_kernel():
    compiled = Compiled(masked, fullgraph=True).check(
        normal(4, 3), normal(4, 3), torch.tensor([0, -1, 2, -7])
    )
    assert len(compiled.regions) == 1 and not compiled.left


@slow
def test_a_selection_that_is_returned_or_scanned_stays_with_pytorch():
    def function(x):
        y = x.exp() + 1
        return y[x > 0] * 2, y[x < 0].cumsum(0).sum()

    Compiled(function, fullgraph=True).check(normal(9))


@slow
def test_changing_numbers_are_honoured():
    compiled = Compiled(lambda x, scale, n: (x[1:n] * scale).exp().sum() / x.numel())
    for rows, scale, n in (9, 0.5, 3), (8, 0.25, 4), (7, 2.0, 5), (7, 3.0, 30):
        compiled.check(normal(rows, 2), scale, n)


@slow
def test_second_derivatives_and_repeated_backward_passes():
    x, y = normal(5, 3).double(), torch.randint(3, (5,))
    compiled = Compiled(dice).compiled
    assert torch.autograd.gradcheck(lambda x: compiled(x, y), x)
    assert torch.autograd.gradgradcheck(lambda x: compiled(x, y), x)


@slow
def test_a_bad_label_raises_pytorchs_error_and_the_kernel_serves_on():
    for function, error in (dice, RuntimeError), (lambda x, y: F.cross_entropy(x * 2, y), IndexError):
        compiled = Compiled(function)
        with pytest.raises(error, match=r"Class values|out of bounds"):
            compiled.compiled(normal(2, 3), torch.tensor([0, 3]))
        compiled.check(normal(2, 3), torch.tensor([0, 2]))


@slow
def test_a_model_keeps_its_layers_in_pytorch_and_its_statistics():
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(True), torch.nn.Conv2d(4, 5, 1)
    models = [torch.nn.Sequential(*layers), copy.deepcopy(torch.nn.Sequential(*layers))]
    x, y = normal(2, 3, 34, 34), torch.randint(5, (2 * 32 * 32,))

    def step(model):
        return dice(model(x).permute(0, 2, 3, 1).flatten(0, 2), y)

    compiled = Compiled(step, everything=False)
    compiled.compiled(models[0]).backward()
    step(models[1]).backward()
    torch.testing.assert_close(*([m.state_dict(), [p.grad for p in m.parameters()]] for m in models))
    assert len(compiled.regions) == 1 and compiled.left.count("conv2d") == 2


@slow
def test_a_graph_with_vmap_stays_whole():
    function = torch.vmap(lambda x: x.exp().sum() * x.sum())
    x = normal(3, 4)
    compiled = torch.compile(function, backend=compile_graph, options={"everything": True})
    torch.testing.assert_close(compiled(x), function(x))


def test_explain_says_what_was_left_and_why():
    def loss(x):
        return (torch.linalg.inv(x).exp() * 2).sum()

    x = normal(3, 3)
    everything = tedsl.torch.explain(loss, x, compile_options={"options": {"everything": True}})
    assert everything.kernels == [["exp", "mul", "sum"]] and 0 < everything.share < 1
    assert "linalg_inv (first at test_compile.py:" in str(everything)
    torch.testing.assert_close(everything.result, loss(x))
    assert "as fast" in str(tedsl.torch.explain(loss, x))


def test_an_unknown_option_is_named():
    with pytest.raises(DTypeError, match="max_autotune"):
        plan_for(None, {"max_autotune": True})
