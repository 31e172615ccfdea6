import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tedsl as te
from tedsl import nn, ops
from tedsl.codegen.passes.share_storage import size_in_bytes
from tedsl.ir.stmt import Allocate, statements
from tedsl.report.inspection import Inspection
from tedsl.schedules.fusion.costs import volume
from tedsl.schedules.templates import apply_template
from tedsl.schedules.templates.choices import Choices
from tests.devices import CUDA
from tests.schedules.templates.knobs import Preferring

TARGETS = ["llvm", CUDA]
pytestmark = pytest.mark.filterwarnings("error")


def layer(rows=77, width=20, classes=83):
    random = np.random.default_rng(0)
    labels = random.integers(0, classes, rows)
    labels[::5] = -100
    hidden, weight, bias = (
        random.standard_normal(each) for each in ((rows, width), (classes, width), classes)
    )
    return hidden.astype("float32"), (weight / 3).astype("float32"), labels, bias.astype("float32")


def in_chunks(function, target, *args):
    """Build within a budget that only chunks can keep."""
    program, choices = te.jit(function, target=target, memory_budget=16_000).program(*args), Choices()
    apply_template(list(program.outputs), program.target, choices=choices, memory_budget=16_000)
    assert any(name.endswith(".chunk") for name in choices.knobs)
    return program.build()


def reference(function, arrays, wanted):
    tensors = [torch.tensor(a, dtype=torch.float64 if a.dtype.kind != "i" else None) for a in arrays]
    variables = [tensors[k].requires_grad_() for k in wanted]
    value = function(*tensors)
    return [value.detach(), *torch.autograd.grad(value, variables)]


def assert_all_close(results, expected, tolerance=2e-5):
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.asarray(result, "float64"), value, rtol=tolerance, atol=tolerance)


def distillation(module, log_softmax, hidden, weight, labels, bias):
    student, teacher = (
        log_softmax(hidden @ weight.T, 1),
        log_softmax(module.tanh(hidden) @ weight.T + bias, 1),
    )
    return module.sum(module.exp(teacher) * (teacher - student))


LOSSES = {
    "library": (
        lambda h, w, t, b: nn.linear_cross_entropy(h, w, t, b, label_smoothing=0.1),
        lambda h, w, t, b: F.cross_entropy(h @ w.T + b, t, label_smoothing=0.1),
    ),
    "a user's own": (
        lambda h, w, t, b: ops.mean(ops.logsumexp(h @ w.T + b, 1) ** 2),
        lambda h, w, t, b: torch.mean(torch.logsumexp(h @ w.T + b, 1) ** 2),
    ),
    "elementwise": (
        lambda h, w, t, b: ops.mean(ops.tanh(h @ w.T - b) ** 2),
        lambda h, w, t, b: torch.mean(torch.tanh(h @ w.T - b) ** 2),
    ),
    "a batch of sequences": (
        lambda h, w, t, b: ops.sum(ops.logsumexp(ops.stack([h, ops.tanh(h)]) @ w.T + b, 2)),
        lambda h, w, t, b: torch.sum(torch.logsumexp(torch.stack([h, h.tanh()]) @ w.T + b, 2)),
    ),
    "two products": (
        lambda *args: distillation(ops, ops.log_softmax, *args),
        lambda *args: distillation(torch, torch.log_softmax, *args),
    ),
}


@pytest.mark.parametrize(
    "name, target",
    [
        pytest.param(name, target, marks=() if target == "llvm" or name == "library" else pytest.mark.slow)
        for name in LOSSES
        for target in TARGETS
    ],
)
def test_a_loss_of_a_product_and_its_gradients_are_the_same_in_chunks(name, target):
    ours, theirs = LOSSES[name]
    arrays = layer(rows=77 if target == "llvm" else 141)
    kernel = in_chunks(te.value_and_grad(ours, (0, 1, 3)), target, *arrays)
    assert_all_close(kernel(*arrays), reference(theirs, arrays, (0, 1, 3)), 1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_results_for_each_row_leave_the_loop(target):
    def statistics(h, w, t):
        logits = h @ w.T
        return nn.softmax_cross_entropy(logits, t, reduction="none"), ops.max(logits, 1)

    hidden, weight, labels, _ = layer(rows=141)
    logits = torch.tensor(hidden).double() @ torch.tensor(weight).double().T
    expected = F.cross_entropy(logits, torch.tensor(labels), reduction="none"), logits.amax(1)
    assert_all_close(in_chunks(statistics, target, hidden, weight, labels)(hidden, weight, labels), expected)


@pytest.mark.cuda
def test_on_a_gpu_a_chunks_deep_sum_is_dealt_to_more_blocks():
    arrays = layer(rows=130, width=8, classes=530)[:3]
    step = te.jit(te.value_and_grad(nn.linear_cross_entropy, (0, 1)), CUDA, memory_budget=600_000)
    program = step.program(*arrays)
    kernel = te.build(program.schedule(Preferring({"cut": "0", "chunk": 128})), program.args, CUDA)
    assert_all_close(kernel(*arrays), reference(lambda h, w, t: F.cross_entropy(h @ w.T, t), arrays, (0, 1)))
    assert "d_hidden_sum_rf" in kernel.get_source()


def test_one_chunked_kernel_serves_any_number_of_rows_and_refuses_a_bad_label():
    rows = te.var("rows")
    symbolic = te.placeholder((rows, 20)), te.placeholder((83, 20)), te.placeholder((rows,), "int64")
    summed = te.value_and_grad(lambda h, w, t: nn.linear_cross_entropy(h, w, t, reduction="sum"), (0, 1))
    kernel = in_chunks(summed, "llvm", *symbolic)
    for count in 0, 1, 24, 50:
        arrays = layer(count)[:3]
        expected = reference(lambda h, w, t: F.cross_entropy(h @ w.T, t, reduction="sum"), arrays, (0, 1))
        assert_all_close(kernel(*arrays), expected)
    arrays[2][49] = 83
    with pytest.raises(te.BoundsError, match="83"):
        kernel(*arrays)


@pytest.mark.parametrize("target", TARGETS)
def test_a_result_that_later_products_read_is_right_for_symbolic_sizes(target):
    def twice(h, w):
        logits = h @ w.T
        first = ops.tanh(logits) @ w
        return first, ops.max(first @ w.T, 1)

    rows, width, classes = te.var("rows"), te.var("width"), te.var("classes")
    kernel = in_chunks(twice, target, te.placeholder((rows, width)), te.placeholder((classes, width)))
    hidden, weight, _, _ = layer(rows=141)
    first = np.tanh(hidden.astype("float64") @ weight.T) @ weight
    assert_all_close(kernel(hidden, weight), (first, (first @ weight.T).max(1)), 1e-4)


@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_with_symbolic_sizes_no_stage_in_the_loop_takes_all_the_rows(target):
    rows, width, classes = te.var("rows"), te.var("width"), te.var("classes")
    shapes = te.placeholder((rows, width)), te.placeholder((classes, width)), te.placeholder((rows,), "int64")
    function = te.jit(te.value_and_grad(nn.linear_cross_entropy, (0, 1)), target).program(*shapes).lower()
    sizes = [
        size_in_bytes(each.buffer).free for each in statements(function.body) if isinstance(each, Allocate)
    ]
    assert any(classes in each for each in sizes)
    assert not any(classes in each and rows in each for each in sizes)


def test_half_gradients_are_summed_across_chunks_in_float32():
    arrays = [each.astype("float16") if each.dtype.kind == "f" else each for each in layer(rows=500)]
    kernel = in_chunks(te.value_and_grad(nn.linear_cross_entropy, (0, 1, 3)), "llvm", *arrays)
    expected = reference(lambda h, w, t, b: F.cross_entropy(h @ w.T + b, t), arrays, (0, 1, 3))
    for result, value in zip(kernel(*arrays), expected, strict=True):
        np.testing.assert_allclose(result.astype("float64"), value, rtol=2**-10, atol=2e-7)


@pytest.mark.parametrize(
    "loss", [nn.linear_cross_entropy, lambda h, w, t: nn.focal_loss(h @ w.T, t)], ids=["library", "own"]
)
@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_a_language_model_head_needs_under_64_megabytes_and_three_products(loss, target):
    shapes = te.placeholder((4096, 768)), te.placeholder((50257, 768)), te.placeholder((4096,), "int64")
    program = te.jit(te.value_and_grad(loss, (0, 1)), target).program(*shapes)
    assert Inspection.of(program).plan().workspace < 64e6
    axes = [
        [*stage.op.axis, *stage.op.reduce_axis] for stage in program.schedule().stages if stage.leaf_iter_vars
    ]
    work = [volume(each) / (4096 * 768 * 50257) for each in axes]
    assert [round(each, 1) for each in work if each > 0.5] == [1, 1, 1]
