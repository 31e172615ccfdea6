"""Operators and jitted functions follow the modules that they read, and lose no gradient."""

import gc
import io
import operator
import pickle
import random
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tedsl as te
import tedsl.torch as T
from tedsl import ops
from tedsl.driver.state import state_of
from tests.runtime.processes import run_python


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.loss = 1.0, T.op(self.formula)

    def formula(self, x):
        return x * x * (self.weight if self.training else -1.0)

    def forward(self, x):
        return self.loss(x)


class Layer(torch.nn.Module):
    """Its arithmetic is the same for PyTorch's tensors and tedsl's."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2, dtype=torch.float64)
        self.log_scale = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.register_buffer("shift", torch.ones(2, dtype=torch.float64))
        self.temperature, self.squares = 1.0, False

    def formula(self, x, margin=0.5, power=2):
        y = (x @ self.linear.weight.T + self.linear.bias - self.shift) * torch.exp(self.log_scale)
        y = self.shift * (y / self.temperature + margin) ** power
        return (y * y if self.squares else y) / x.shape[0] ** 2

    def total(self, x, margin=0.5, power=2):
        return self.formula(x, margin, power).sum()


def test_an_operator_follows_its_modules_attributes_and_mode():
    module, x = Scaled(), leaf(1, 2)
    assert module(x).tolist() == [1, 4]
    module.weight = 3.0
    assert module(x).tolist() == [3, 12] and module.eval()(x).tolist() == [-1, -4]


def test_a_gradient_belongs_to_its_forward_pass():
    module, x = Scaled(), leaf(1, 2)
    result = module(x).sum()
    module.weight = 3.0
    assert torch.autograd.grad(result, x)[0].tolist() == [2, 4]
    module.weight = 1.0
    assert torch.autograd.grad(module(x).sum(), x)[0].tolist() == [2, 4]


def test_so_does_a_custom_gradient_to_any_order():
    settings = {"slope": 2.0}
    square = te.custom_gradient(lambda x: (x * x, lambda g: g * settings["slope"] * x))
    f, x = T.op(square), leaf(1, 2)
    for slope in 2.0, 5.0, 7.0:
        settings["slope"] = slope
        result = f(x).sum()
        settings["slope"] = 0.0
        (first,) = torch.autograd.grad(result, x, create_graph=True)
        assert first.tolist() == [slope, 2 * slope]
        assert torch.autograd.grad(first.sum(), x)[0].tolist() == [slope] * 2


def test_operators_with_one_value_keep_their_own_gradients():
    settings = {"stops": False}
    f, x = T.op(lambda x: x * (te.stop_gradient(x) if settings["stops"] else x)), leaf(1, 2)
    for settings["stops"], expected in (False, [2, 4]), (True, [1, 2]):
        assert torch.autograd.grad(f(x).sum(), x)[0].tolist() == expected


def test_autograd_records_a_jitted_call():
    w, f = leaf(1), te.jit(lambda w: (ops.sum(w * w), None))
    (w.sum() + f(w)[0]).backward()
    assert w.grad.tolist() == [3]
    with torch.no_grad():
        assert not f(w)[0].requires_grad
    te.jit(lambda x: ops.sum(w * x))(torch.tensor([4.0]).numpy()).backward()
    assert w.grad.tolist() == [7]
    assert torch.func.jvp(lambda w: f(w)[0], (torch.tensor([3.0]),), (torch.ones(1),))[1] == 6


def test_training_captured_parameters_needs_one_trace():
    layer, traces, x = Layer(), [], torch.ones(4, 3, dtype=torch.float64)
    f = T.op(lambda x: traces.append(1) or layer.total(x))
    parameters = list(layer.parameters())
    for _ in range(3):
        gradients = torch.autograd.grad(f(x), parameters)
        torch.testing.assert_close(gradients, torch.autograd.grad(layer.total(x), parameters))
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.data -= 0.1 * gradient
    assert len(traces) == 1


def test_a_tensor_that_python_reads_or_a_submodule_that_it_calls_is_followed():
    class Shift(torch.nn.Module):
        def forward(self, x):
            return x + self.amount

    scale, shifts = torch.ones(2), torch.nn.ModuleList([Shift()])
    f, shift = te.jit(lambda x: shifts[0](x) * float(scale.sum())), shifts[0]
    for shift.amount in 1.0, 2.0:
        scale.data += 1
        assert f(torch.zeros(1)).item() == shift.amount * scale.sum()
    assert state_of(lambda x: shift(x)).unchanged()


def test_what_cannot_be_followed_is_refused():
    mean = torch.ones(2)
    with pytest.raises(te.DTypeError, match=r"random number.*argument"):
        T.op(lambda x: x * torch.rand(2))(leaf(1, 2))
    with pytest.raises(te.DTypeError, match="in place after using it"):
        T.op(lambda x: (x - mean, mean.mul_(0.9))[0])(leaf(1, 2))
    with pytest.raises(te.TedslError, match="return the new value"):
        T.op(lambda x: operator.isub(mean, x))(leaf(1, 2))


@pytest.mark.parametrize("steps", [8, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("wrap", [T.op, te.jit], ids=["op", "jit"])
def test_random_changes_between_calls_and_passes_match_plain_pytorch(wrap, steps):
    draw, layer = random.Random(steps), Layer()
    torch.manual_seed(steps)
    changes = [
        lambda: setattr(layer, "temperature", draw.choice([1.0, 2, draw.uniform(0.5, 4)])),
        lambda: setattr(layer, "squares", draw.random() < 0.2),
        lambda: setattr(layer, "shift", torch.randn(2, dtype=torch.float64)),
        lambda: setattr(layer, "linear", torch.nn.Linear(3, 2, dtype=torch.float64)),
        lambda: None,
    ]
    pairs = [(wrap(each), each) for each in (layer.formula, layer.total)]
    for _ in range(steps):
        draw.choice(changes)()
        layer.log_scale.data.uniform_(-1, 1)
        ours, plain = draw.choice(pairs)
        x = torch.randn(draw.choice([4, 4, draw.randint(1, 40)]), 3, dtype=torch.float64, requires_grad=True)
        options = {"margin": draw.choice([0.5, draw.random()]), "power": draw.choice([2, 2, 2, 3, 6, 7])}
        variables = [x, *layer.parameters()]
        got, expected = ours(x, **options), plain(x, **options)
        draw.choice(changes)()
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), variables)) for y in (got, expected)))


def cubes(x):
    return ops.sum(abs(x) ** 3)


@T.op
def decorated(x):
    return x * 2


def test_an_operator_pickles_and_is_copied_with_its_module():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(T.op(cubes)))(leaf(2, 3)) == 35
    twin = pickle.loads(pickle.dumps(Scaled()))
    twin.weight = 3.0
    assert twin(leaf(2)) == 12
    cloudpickle = pytest.importorskip("cloudpickle")
    assert pickle.loads(cloudpickle.dumps(T.op(lambda x: x * 2)))(leaf(2)) == 4


def test_an_operator_does_not_keep_its_owner_alive():
    module = Scaled()
    module(leaf(1, 2)).sum().backward()
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None


class Power(torch.nn.Module):
    def __init__(self, power):
        super().__init__()
        self.norm = T.op(lambda x: ops.sum(abs(x) ** power))

    def forward(self, x):
        return self.norm(x)


def test_an_exported_operator_holds_what_it_computes():
    module, file = Power(3), io.BytesIO()
    sizes = ({0: torch.export.Dim("n")},)
    torch.export.save(torch.export.export(module, (torch.ones(4),), dynamic_shapes=sizes), file)
    del module
    gc.collect()
    assert Power(1)(torch.tensor([2.0, 3.0])) == 5
    assert torch.export.load(file).module()(torch.tensor([2.0, 3.0])) == 35


@pytest.mark.slow
def test_an_exported_operator_runs_in_a_process_that_never_defined_it(tmp_path):
    torch.export.save(torch.export.export(Power(3), (torch.ones(2),)), path := str(tmp_path / "power.pt2"))
    code = f"""
    import torch, tedsl.torch
    print(torch.export.load({path!r}).module()(torch.tensor([2.0, 3.0])).item())
    """
    assert float(run_python(code)) == 35


BACKENDS = ["aot_eager", *(pytest.param(each, marks=pytest.mark.slow) for each in ("eager", "inductor"))]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this Dynamo looks for an attribute's op in the class")
@pytest.mark.parametrize("backend", BACKENDS)
def test_changing_numbers_do_not_recompile_and_keep_to_their_forward_pass(backend):
    torch.compiler.reset()
    module, counter, x = Scaled(), CompileCounterWithBackend(backend), leaf(1, 2)
    tempered = T.op(lambda x, temperature, step: ops.sum(x) / temperature + step)
    step = torch.compile(
        lambda x, *numbers: module(x).sum() + tempered(x, *numbers), backend=counter, fullgraph=True
    )
    for k in range(2, 14):
        module.weight = k / 2
        result = step(x, 1 / k, k)
        module.weight = 0.0
        assert result.item() == pytest.approx(6.5 * k)
        assert torch.autograd.grad(result, x)[0].tolist() == pytest.approx([2 * k, 3 * k])
    assert counter.frame_count <= 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_code_sees_its_own_assignments_and_trains_captured_parameters(backend):
    torch.compiler.reset()
    module, layer, x = Scaled(), Layer(), torch.ones(4, 3, dtype=torch.float64)
    total = T.op(layer.total)

    def step(x):
        module.weight = module.weight * 2
        return module(x).sum() + total(x)

    compiled = torch.compile(step, backend=backend)
    for weight in 2, 4:
        results = compiled(x), 12 * weight + layer.total(x)
        torch.testing.assert_close(*((y, torch.autograd.grad(y, list(layer.parameters()))) for y in results))


@pytest.mark.slow
def test_compiled_code_sees_a_buffer_change_around_the_call():
    torch.compiler.reset()
    scale = torch.ones(2)
    scaled, squared = T.op(lambda x: x * scale), te.jit(lambda x: x * x)

    def step(x):
        scale.mul_(2)
        result = scaled(squared(x))
        scale.add_(100)
        return result

    assert torch.compile(step, backend="aot_eager")(leaf(1, 2)).tolist() == [2, 8]


@pytest.mark.slow
def test_a_compiled_operator_whose_shapes_have_changed_says_so():
    torch.compiler.reset()
    settings = {"reduces": True}
    f = torch.compile(T.op(lambda x: ops.sum(x) if settings["reduces"] else x), backend="aot_eager")
    assert f(leaf(1, 2)) == 3
    settings["reduces"] = False
    with pytest.raises(te.ShapeError, match=r"changed the shapes.*torch\.compiler\.reset"):
        f(leaf(1, 2))


class Wrapped(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.loss = T.op(formula)

    def forward(self, x):
        return self.loss(x)


def exported(factor):
    module = Wrapped(lambda x: ops.sum(x) * factor(x.shape[0]))
    sizes = ({0: torch.export.Dim.AUTO},)
    return torch.export.export(module, (torch.ones(4).double(),), dynamic_shapes=sizes).module()


@pytest.mark.parametrize("factor", [lambda n: 1 / n**4, lambda n: 1 / (n**5 * (n - 1) // 2), lambda n: 1 / n])
def test_arithmetic_on_an_exported_size_does_not_wrap(factor):
    program = exported(factor)
    for n in (4, 9, 60000):
        assert program(torch.ones(n).double()).item() == pytest.approx(n * factor(n), rel=1e-12, abs=0)


@pytest.mark.parametrize("factor", [lambda n: 2**-n, lambda n: n**-2, lambda n: 1 / 2**n, lambda n: n**5 % 7])
def test_what_only_python_integers_can_do_is_exported_for_one_size(factor):
    program = exported(factor)
    assert program(torch.ones(4).double()).item() == 4 * factor(4)
    with pytest.raises((AssertionError, RuntimeError)):
        program(torch.ones(70).double())


def test_no_grad_inside_an_op_is_refused_where_a_gradient_would_pass():
    def weighted(x, finish=lambda weight: weight):
        with torch.no_grad():
            weight = finish(2 * x)
            hits = ops.mean((x > 1).astype("float64"))
        return ops.sum(weight * x) + hits

    x = leaf(1, 2)
    with pytest.raises(te.DTypeError, match="stop_gradient"):
        T.op(weighted)(x)
    with pytest.raises(te.DTypeError, match="stop_gradient"):
        te.jit(te.grad(weighted))(x.detach())
    assert te.jit(weighted)(x.detach()) == 10.5
    T.op(lambda x: weighted(x, te.stop_gradient))(x).backward()
    assert x.grad.tolist() == [2, 4]


def test_a_buffer_that_an_op_updates_is_updated_once_for_each_call():
    steps = torch.zeros(())
    counted = T.op(lambda x: ops.mean(x) * steps.add_(1))
    assert [counted(torch.ones(n)).item() for n in range(2, 7)] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_counter_advances_once_beside_a_parameter_or_under_compile(is_compiled):
    steps, scale = 0, 1.0 if is_compiled else leaf(1)

    def counted(x):
        nonlocal steps
        steps += 1
        return ops.mean(x * scale) * steps

    function = torch.compile(Wrapped(counted), backend="aot_eager") if is_compiled else te.jit(counted)
    assert [function(torch.ones(n)).item() for n in (2, 3, 4)] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch lacks it")
def test_torch_jit_trace_follows_a_captured_parameter():
    module = Wrapped(lambda x: ops.sum(x @ module.weight.T))
    module.weight = torch.nn.Parameter(torch.ones(3, 2))
    traced = torch.jit.trace(module, torch.ones(4, 2))
    module.weight.data *= 2
    assert traced(torch.ones(4, 2)) == 48
