"""Losses that need more than one pass over a large intermediate, or chunks along several axes."""

import numpy as np
import pytest
import torch

import tedsl as te
import tedsl.torch
from tedsl import ops
from tedsl.report import inspect
from tests.devices import CUDA

pytestmark = pytest.mark.filterwarnings("error")
F32 = te.placeholder


def picked(X, logits, ids):
    pick = ops.take_along_axis if X is ops else torch.take_along_dim
    return pick(X.log_softmax(logits, -1), ids[..., None], -1)[..., 0]


def smallest(X, x, axis):
    return x.min(axis) if X is ops else x.amin(axis)


def next_token(X, h, w, ids):
    return -picked(X, (h @ w.T)[:, :-1], ids[:, 1:]).mean()


def dpo(X, h, w, ids):
    reward = picked(X, h[:, :-1] @ w.T, ids[:, 1:]).sum(1)
    return X.log1p(X.exp(-0.01 * (reward[:2] - reward[2:]))).mean()


def dpo_of_halves(X, h, w, ids):
    logits = h @ w.T
    chosen, rejected = (picked(X, logits[half], ids[half]).sum(1) for half in (slice(2), slice(2, None)))
    return X.log1p(X.exp(-0.01 * (chosen - rejected))).mean()


def root_of_a_mean(X, h, w, ids):
    return X.sqrt(-picked(X, h @ w.T, ids).mean())


def from_logits(X, logits, ids):
    return X.exp(picked(X, logits[:, :-1], ids[:, 1:]) / 9).mean()


def clip(X, a, b):
    s, i = 3 * (a @ b.T), X.arange(a.shape[0])
    return -(X.log_softmax(s, 1)[i, i].mean() + X.log_softmax(s, 0)[i, i].mean())


def chamfer(X, x, y):
    d = ((x[:, :, None] - y[:, None]) ** 2).sum(-1)
    return smallest(X, d, 2).mean() + smallest(X, d, 1).mean()


def by_broadcasting(X, a, b):
    return X.logsumexp((a[:, None] * b[None]).sum(-1), 1).mean()


def attention(X, q, k):
    return X.tanh(X.softmax(q @ k.swapaxes(-1, -2), -1) @ k).mean()


def language_model(batch, steps, width, classes):
    return (batch, steps, width), (classes, width), ((batch, steps), classes)


SMALL_MODEL, LARGE_MODEL = language_model(4, 34, 6, 203), language_model(4, 513, 128, 32000)
CASES = {
    next_token: (SMALL_MODEL, LARGE_MODEL, 1),
    dpo: (SMALL_MODEL, LARGE_MODEL, 2),
    # Only its time axis can be cut, and a GPU's chunk has at least 32 steps.
    dpo_of_halves: (language_model(4, 170, 6, 41), LARGE_MODEL, 2),
    root_of_a_mean: (SMALL_MODEL, LARGE_MODEL, 1),
    clip: (((165, 6), (165, 6)), ((65536, 128), (65536, 128)), 2),
    chamfer: (((2, 101, 3), (2, 135, 3)), ((4, 4096, 3), (4, 4096, 3)), 3),
    by_broadcasting: (((165, 6), (167, 6)), ((8192, 64), (8192, 64)), 1),
    attention: (((3, 96, 4), (3, 95, 4)), ((256, 8192, 64), (256, 8192, 64)), 1),
}
"""Shapes whose matrix has about 110 kB, shapes of real size, and how often that matrix must be computed."""
SMALL_MATRIX_BYTES = 108_000


def arrays(shapes):
    rng = np.random.default_rng(0)
    return [
        rng.integers(0, each[1], each[0])
        if isinstance(each[0], tuple)
        else rng.standard_normal(each, "float32")
        for each in shapes
    ]


def placeholders(shapes):
    return [F32(each[0], "int64") if isinstance(each[0], tuple) else F32(each) for each in shapes]


def with_gradients(loss, wanted=(0, 1), **options):
    return te.jit(te.value_and_grad(lambda *args: loss(ops, *args), wanted), **options)


def assert_matches_pytorch(results, loss, given, wanted=(0, 1)):
    tensors = [
        torch.tensor(a).double().requires_grad_() if a.dtype.kind == "f" else torch.tensor(a) for a in given
    ]
    value = loss(torch, *tensors)
    expected = value.detach(), *torch.autograd.grad(value, [tensors[k] for k in wanted])
    for result, each in zip((results[0], *results[1]), expected, strict=True):
        np.testing.assert_allclose(np.asarray(result), each, rtol=1e-3, atol=2e-5 * float(each.abs().max()))


@pytest.mark.parametrize(
    "loss, target",
    [
        pytest.param(loss, target, marks=() if target == "llvm" or loss is clip else pytest.mark.slow)
        for loss in CASES
        for target in ("llvm", CUDA)
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_within_a_small_budget_the_values_are_right_and_the_matrix_is_never_held(loss, target):
    given = arrays(CASES[loss][0])
    function = with_gradients(loss, target=target, memory_budget=56_000)
    assert_matches_pytorch(function(*given), loss, given)
    assert inspect(function, *given).plan().workspace < SMALL_MATRIX_BYTES


@pytest.mark.parametrize("loss", CASES, ids=lambda each: each.__name__)
def test_at_real_sizes_the_default_plan_is_small_and_repeats_no_more_than_it_must(loss):
    _, shapes, passes = CASES[loss]
    plan = inspect(with_gradients(loss), *placeholders(shapes)).plan()
    assert plan.workspace < 64e6 + (shapes[0] == (256, 8192, 64)) * 4 * 256 * 8192 * 64
    products = [count for name, count in plan.recomputed.items() if name.startswith(("matmul", "sum"))]
    assert max(products, default=1) == passes


@pytest.mark.parametrize("first", [0, 1])
def test_a_loss_of_sliced_logits_reads_them_once_and_stores_nothing_large(first):
    def loss(X, logits, ids):
        return from_logits(X, logits, ids) if first == 0 else picked(X, logits[:, 1:], ids[:, :-1]).mean()

    given = arrays(((3, 9, 300), ((3, 9), 300)))
    assert_matches_pytorch(with_gradients(loss, (0,))(*given), loss, given, (0,))
    batch = te.var("batch")
    for size in 8, batch:
        found = inspect(with_gradients(loss, (0,)), F32((size, 257, 32000)), F32((size, 257), "int64"))
        plan = found.plan()
        assert not plan.recomputed
        assert all("257, 32000" not in each.shape and "256, 32000" not in each.shape for each in plan.stored)


def test_ties_are_found_again_when_a_distance_is_computed_in_another_phase():
    x, y = (each.round(1) for each in arrays(CASES[chamfer][0]))
    y[:, 1::2] = y[:, :-1:2]
    x[:, 1::2] = x[:, :-1:2]
    chunked, whole = (with_gradients(chamfer, memory_budget=budget)(x, y) for budget in (30_000, 10**9))
    for ours, plain in zip(chunked[1], whole[1], strict=True):
        np.testing.assert_allclose(ours[:, 1::2], ours[:, :-1:2], rtol=1e-5, atol=1e-9)
        np.testing.assert_allclose(ours.sum(1), plain.sum(1), atol=1e-5)


def test_a_bad_label_is_reported_when_the_classes_are_cut():
    h, w, ids = arrays(language_model(4, 5, 6, 2000))
    ids[3, 4] = 2000
    with pytest.raises(te.BoundsError, match="2000"):
        with_gradients(dpo, memory_budget=4000)(h, w, ids)


def test_a_deferred_scale_that_is_infinite_leaves_masked_gradients_at_zero():
    def loss(X, h, w, mask):
        return X.sqrt(X.where(mask > 0, (h @ w.T) ** 2, 0).mean())

    h, w = arrays(((200, 6), (150, 6)))
    value, (gradient,) = with_gradients(loss, (0,), memory_budget=30_000)(h, w, np.zeros((200, 1), "float32"))
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)


def test_the_plan_says_why_a_tensor_is_stored_whole():
    def wins(a, b):
        scores = a @ b.T
        return (scores > scores.T).sum(1)

    plan = inspect(wins, F32((8192, 8)), F32((8192, 8))).plan()
    largest = plan.stored[0]
    assert (largest.stage, largest.bytes) == ("matmul", 4 * 8192**2)
    assert "which no chunk of it can serve" in largest.reason
    assert largest.bytes <= plan.workspace < 1.1 * largest.bytes
    assert "268 MB" in str(plan)


def test_the_default_stores_what_would_take_many_passes_and_a_budget_insists():
    def balanced(a, b):
        kernel, scale = ops.exp(a @ b.T), 1.0
        for _ in range(4):
            scale = 1 / (kernel / (kernel * scale).sum(1, keepdims=True)).sum(0, keepdims=True)
        return scale.sum()

    shapes = F32((8192, 512)), F32((8192, 512))
    assert inspect(balanced, *shapes).plan().workspace >= 4 * 8192**2
    assert inspect(te.jit(balanced, memory_budget=50e6), *shapes).plan().workspace <= 50e6


def test_an_operator_takes_a_budget_too():
    given = arrays(SMALL_MODEL)
    h, w, ids = (torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in given)
    value = tedsl.torch.op(lambda *args: dpo(ops, *args), memory_budget=30_000)(h, w, ids)
    assert_matches_pytorch((value.detach(), torch.autograd.grad(value, (h, w))), dpo, given)


@pytest.mark.parametrize("budget", [0, -1, "64MB", True, float("nan")])
def test_a_budget_must_be_a_positive_number_of_bytes(budget):
    with pytest.raises(te.ScheduleError, match="positive number of bytes"):
        te.jit(ops.sum, memory_budget=budget)


def test_a_plan_replays_from_its_trace():
    a, b = F32((165, 6)), F32((165, 6))
    value = clip(ops, a, b)
    outputs = [value, *te.gradient(value, [a, b])]
    trace = te.auto_schedule(outputs, memory_budget=30_000).trace
    assert "rematerialize" in str(trace)
    replayed = te.Trace.from_json(trace.to_json()).replay(outputs)
    given = arrays(CASES[clip][0])
    value, *gradients = te.build(replayed, [a, b, *outputs])(*given)
    assert_matches_pytorch((value, gradients), clip, given)


def test_a_few_picks_from_each_row_need_no_matrix_for_their_gradient():
    def loss(X, h, w, ids):
        pick = ops.take_along_axis if X is ops else torch.take_along_dim
        return pick(X.log_softmax(h @ w.T, -1), ids, -1).mean()

    given = arrays(((4, 34, 6), (203, 6), ((4, 34, 5), 203)))
    given[2][..., 1] = given[2][..., 0]
    function = with_gradients(loss, memory_budget=56_000)
    assert_matches_pytorch(function(*given), loss, given)
    assert inspect(function, *given).plan().workspace < SMALL_MATRIX_BYTES


def test_a_column_that_is_joined_to_the_scores_adds_no_stored_matrix():
    def loss(X, a, b):
        scores = X.concatenate([(a * a).sum(1)[:, None], a @ b.T], 1)
        return -X.log_softmax(scores, 1)[:, 0].mean()

    given = arrays(((165, 6), (167, 6)))
    function = with_gradients(loss, memory_budget=56_000)
    assert_matches_pytorch(function(*given), loss, given)
    assert inspect(function, *given).plan().workspace < SMALL_MATRIX_BYTES
