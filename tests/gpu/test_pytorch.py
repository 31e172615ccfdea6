"""PyTorch's CUDA tensors through ``jit``, built kernels and ``tedsl.torch``, against PyTorch in float64."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import tedsl as te
import tedsl.torch as T
from tedsl import ops

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
ROWS, CLASSES = 37, 1003
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@pytest.fixture(autouse=True)
def no_deferred_error():
    yield
    te.synchronize()


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def batch(rows=ROWS, dtype=torch.float32, seed=0):
    labels = torch.randint(CLASSES, (rows,), generator=torch.Generator().manual_seed(seed))
    labels[1::5] = -100
    return random(rows, CLASSES, dtype=dtype, seed=seed), labels.to(DEVICE)


def reference(logits, labels, upstream=1.0, **options):
    loss = F.cross_entropy(x := logits.detach().double().requires_grad_(), labels, **options)
    return loss.detach(), torch.autograd.grad((loss * upstream).sum(), x)[0]


def check(results, expected):
    """The absolute tolerance is a small part of the typical element, so that zeros cannot pass."""
    for result, wanted in zip(results, expected, strict=True):
        assert result.device.type == DEVICE
        tolerance = TOLERANCES[result.dtype]
        floor = tolerance * wanted.abs().mean().item() + (2**-24 if result.dtype is torch.float16 else 0)
        torch.testing.assert_close(result.detach().double(), wanted, rtol=tolerance, atol=floor)


def new_step(**options):
    return te.jit(te.value_and_grad(te.nn.softmax_cross_entropy), **options)


shared_step = functools.cache(new_step)


@functools.cache
def affine():
    x, scale = te.placeholder((te.var("n"), te.var("c")), name="x"), te.var("scale", "float32")
    y = te.compute(x.shape, lambda i, j: x[i, j] * scale + 1, name="y")
    return te.build(te.auto_schedule(y, target=DEVICE), [x, scale, y], target=DEVICE)


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "padded": lambda x: F.pad(x, (0, 5))[:, :-5],
    "stepped": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "misaligned": lambda x: F.pad(x.flatten(), (1, 0))[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_jitted_step_gives_each_call_its_own_results(dtype):
    cases = [batch(dtype=dtype, seed=seed) for seed in range(3)]
    results = [shared_step()(*case) for case in cases]
    for case, (loss, gradient) in zip(cases, results, strict=True):
        assert gradient.dtype is dtype
        check((loss, gradient), reference(*case))


def test_a_jitted_step_takes_any_layout_between_contiguous_calls():
    logits, labels = batch()
    for layout in LAYOUTS.values():
        for x in logits, layout(logits):
            check(shared_step()(x, labels), reference(x, labels))


def test_two_kernels_serve_every_batch_size():
    step = new_step()
    for rows in ROWS, 5, 300, 5, ROWS, 2:
        check(step(*batch(rows)), reference(*batch(rows)))
    assert step.compile_count == 2


def test_each_call_reads_and_checks_its_own_scalars():
    logits, labels = batch()
    for smoothing in 0.1, 0.3, 0.1:
        results = shared_step()(logits, labels, label_smoothing=smoothing)
        check(results, reference(logits, labels, label_smoothing=smoothing))
    with pytest.raises(te.ShapeError, match="label_smoothing must be"):
        shared_step()(logits, labels, label_smoothing=1.5)


def test_a_donated_tensor_holds_the_gradient():
    step = new_step(donate_argnums=0)
    for seed in range(2):
        logits, labels = batch(seed=seed)
        expected, version = reference(logits, labels), logits._version
        results = step(logits, labels)
        assert results[1].data_ptr() == logits.data_ptr() and logits._version > version
        check(results, expected)


def test_threads_call_one_function_at_once():
    cases = [batch(seed=seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        for case, results in zip(cases, pool.map(lambda case: shared_step()(*case), cases), strict=True):
            check(results, reference(*case))


def test_a_built_kernel_writes_into_outputs_of_any_layout():
    x = random(ROWS, CLASSES)
    for scale, name in enumerate(("transposed", "padded", "stepped", "misaligned")):
        for y in torch.zeros_like(x), LAYOUTS[name](torch.zeros_like(x)):
            assert affine()(x, float(scale), y) is y
            check([y, affine()(y, 2.0)], [x.double() * scale + 1, (x.double() * scale + 1) * 2 + 1])


def test_a_built_kernel_takes_empty_tensors_and_refuses_bad_ones():
    x = random(4, 8)
    for shape in (0, 8), (4, 0):
        assert affine()(x.new_empty(shape), 2.0).shape == shape
    affine()(x, 2.0, torch.empty_like(x))
    with pytest.raises(te.ShapeError, match="overlaps argument 'x'"):
        affine()(x, 2.0, x)
    with pytest.raises(te.DTypeError, match="must be float32"):
        affine()(x.double(), 2.0)
    with pytest.raises(te.ShapeError, match="must have shape"):
        affine()(x, 2.0, x.new_empty(5, 8))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_backward_scales_the_gradient_by_the_upstream_value(dtype):
    for seed, upstream in enumerate((1.0, 3.0, -0.375, 1.0, 0.0)):
        logits, labels = batch(dtype=dtype, seed=seed)
        loss = T.cross_entropy(logits.requires_grad_(), labels)
        (loss * upstream).backward()
        assert loss.dtype is logits.grad.dtype is dtype
        check((loss, logits.grad), reference(logits, labels, upstream))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_the_scaled_gradient_is_rounded_as_by_mul(dtype):
    def gradient(upstream):
        loss = T.cross_entropy(logits, labels)
        return torch.autograd.grad(loss, logits, upstream)[0]

    logits, labels = batch(dtype=dtype)
    logits.requires_grad_()
    upstream = torch.tensor(0.3, dtype=dtype, device=DEVICE)
    assert torch.equal(gradient(upstream), gradient(torch.ones_like(upstream)).mul_(upstream))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_a_float32_loss_and_a_half_gradient(dtype):
    for upstream in 1.0, 1000.3:
        logits, labels = batch(dtype=dtype)
        with torch.autocast(DEVICE, dtype):
            loss = T.cross_entropy(logits.requires_grad_(), labels)
        (loss * upstream).backward()
        assert (loss.dtype, logits.grad.dtype) == (torch.float32, dtype)
        check((loss, logits.grad), reference(logits, labels, upstream))


def test_each_row_takes_its_own_upstream_value():
    (logits, labels), upstream = batch(), random(ROWS)
    losses = T.cross_entropy(logits.requires_grad_(), labels, reduction="none", label_smoothing=0.1)
    losses.backward(upstream)
    check((losses, logits.grad), reference(logits, labels, upstream, reduction="none", label_smoothing=0.1))


def test_inplace_writes_the_gradient_over_the_logits_and_autograd_knows():
    for upstream in 1.0, 2.5:
        x, labels = batch()
        logits = x.requires_grad_() * 1
        loss = T.cross_entropy(logits, labels, inplace=True)
        (loss * upstream).backward()
        expected = reference(x, labels, upstream)
        check((loss, x.grad, logits), (*expected, expected[1]))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        T.cross_entropy(x.tanh(), labels, inplace=True).backward()


def test_a_loss_follows_a_changing_batch_size():
    for rows in ROWS, 6, 513, 6, 1:
        logits, labels = batch(rows)
        loss = T.cross_entropy(logits.requires_grad_(), labels, reduction="sum")
        (loss * 0.5).backward()
        check((loss, logits.grad), reference(logits, labels, 0.5, reduction="sum"))


def test_a_loss_takes_any_layout():
    for layout in LAYOUTS.values():
        logits, labels = batch()
        logits = layout(logits).detach().requires_grad_()
        loss = T.cross_entropy(logits, labels.repeat_interleave(2)[::2])
        check((loss, *torch.autograd.grad(loss * 2, logits)), reference(logits, labels, 2.0))


def test_an_empty_batch_sums_to_zero():
    logits, labels = batch(0)
    loss = T.cross_entropy(logits.requires_grad_(), labels, reduction="sum")
    (loss * 2).backward()
    assert loss.item() == 0 and logits.grad.shape == (0, CLASSES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_output_layer_and_its_loss_give_both_gradients(dtype):
    _, labels = batch()
    ours = [
        random(ROWS, 64, dtype=dtype).requires_grad_(),
        (random(CLASSES, 64, dtype=dtype, seed=1) / 8).requires_grad_(),
    ]
    theirs = [each.detach().double().requires_grad_() for each in ours]
    loss, expected = T.linear_cross_entropy(*ours, labels), F.cross_entropy(F.linear(*theirs), labels)
    check([loss], [expected.detach()])
    for result, wanted in zip(
        torch.autograd.grad(loss * 2, ours), torch.autograd.grad(expected * 2, theirs), strict=True
    ):
        assert (result - wanted).norm() < TOLERANCES[dtype] * wanted.norm()


def test_an_operator_has_second_derivatives():
    def derivatives(function):
        x = random(5, 33, dtype=torch.float64).requires_grad_()
        (first,) = torch.autograd.grad(function(x), x, create_graph=True)
        return first.detach(), torch.autograd.grad(first.square().sum(), x)[0]

    ours = T.op(lambda x: ops.sum(ops.logsumexp(x, 1)))
    check(derivatives(ours), derivatives(lambda x: x.logsumexp(1).sum()))


def test_a_kernel_is_first_loaded_and_run_on_autograds_own_thread():
    x, threads = random(5, 33).requires_grad_(), []
    y = T.op(lambda x: ops.tanh(x) * 3)(x)
    y.register_hook(lambda _: threads.append(threading.get_ident()))
    y.backward(torch.ones_like(y))
    check([x.grad], [3 - 3 * x.detach().double().tanh() ** 2])
    assert threads != [threading.get_ident()]


def test_a_compiled_step_is_one_graph():
    compiled = torch.compile(lambda x, y: 2 * T.cross_entropy(x, y), fullgraph=True, backend="aot_eager")
    for rows in ROWS, 6, 9:
        logits, labels = batch(rows)
        loss = compiled(logits.requires_grad_(), labels)
        loss.backward()
        check((loss / 2, logits.grad), reference(logits, labels, 2.0))


def test_a_bad_label_makes_nan_and_raises_once():
    logits, labels = batch()
    bad = labels.clone()
    bad[3] = CLASSES
    loss, _ = shared_step()(logits, bad)
    with pytest.raises(te.BoundsError, match=rf"index {CLASSES}, from .*\[3\]"):
        te.synchronize()
    assert loss.isnan()
    check(shared_step()(logits, labels), reference(logits, labels))


def test_a_bad_label_is_raised_by_the_next_call_as_pytorchs_error():
    logits, labels = batch()
    logits.requires_grad_()
    T.cross_entropy(logits, labels)
    assert T.cross_entropy(logits, torch.full_like(labels, -1)).isnan()
    with pytest.raises(IndexError, match="index -1"):
        T.cross_entropy(logits, labels)
    check([T.cross_entropy(logits, labels)], reference(logits, labels)[:1])
