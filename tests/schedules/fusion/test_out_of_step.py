"""Losses whose matrix has readers that cannot keep step with it: gathers, transposes, blocks and sorts."""

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tedsl.report import inspect
from tests.devices import CUDA
from tests.schedules.fusion.test_phases import (
    arrays,
    assert_matches_pytorch,
    language_model,
    picked,
    placeholders,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("error")
slow = pytest.mark.slow


def top(X, x, k):
    return (ops.top_k if X is ops else torch.topk)(x, k)


def triplets(X, a, b, anchors, positives, negatives):
    scores = a @ b.T
    return X.relu(scores[anchors, negatives] - scores[anchors, positives] + 0.3).mean()


def links(X, a, b, rows, columns):
    return -X.log_softmax(a @ b.T, 1)[rows, columns].mean()


def picked_distances(X, a, b, rows, columns):
    return X.exp(-((a[:, None] - b[None]) ** 2).sum(-1) / 9)[rows, columns].mean()


def two_tokens_ahead(X, h, w, ids):
    logits = h @ w.T
    return -sum(picked(X, logits[:, :-k], ids[:, k:]).mean() for k in (1, 2))


def symmetrised(X, a, b):
    scores = a @ b.T / 4
    return X.logsumexp(scores * scores.T, 1).mean()


def blocks(X, a, b):
    kernel, n = X.tanh(a @ b.T), a.shape[0] // 2
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - 2 * kernel[:n, n:].mean()


def hard_negatives(X, a, b):
    return X.logsumexp(top(X, a @ b.T, 3)[0], 1).mean()


def batched_neighbours(X, a, b):
    return (top(X, a @ b.swapaxes(1, 2), 3)[0] ** 2).mean()


def top_of_a_teacher(X, h, w, teacher, head):
    logits, ids = top(X, teacher @ head.T, 3)
    pick = ops.take_along_axis if X is ops else torch.take_along_dim
    return -(X.softmax(logits, -1) * pick(X.log_softmax(h @ w.T, -1), ids, -1)).mean()


def pairs(rows, lists=0):
    return (rows, 6), (rows, 6), *[((rows + 5,), rows)] * lists


CASES = {
    triplets: (pairs(165, 3), pairs(16384, 3)),
    links: (pairs(165, 2), pairs(16384, 2)),
    picked_distances: (pairs(165, 2), pairs(16384, 2)),
    two_tokens_ahead: (language_model(4, 34, 6, 203), language_model(4, 513, 128, 32000)),
    symmetrised: (pairs(165), pairs(16384)),
    blocks: (pairs(331), pairs(16384)),
    hard_negatives: (pairs(165), pairs(16384)),
    batched_neighbours: (((3, 87, 4), (3, 105, 4)), ((3, 20000, 4), (3, 20000, 4))),
    top_of_a_teacher: (((4, 34, 6), (203, 6)) * 2, ((4, 513, 128), (32000, 128)) * 2),
}
"""Shapes whose matrix has 110 kB or more, and shapes of real size."""
QUICK = triplets, picked_distances, hard_negatives


@pytest.mark.parametrize(
    "loss, target",
    [
        pytest.param(loss, target, marks=() if target == "llvm" and loss in QUICK else slow)
        for loss in CASES
        for target in ("llvm", CUDA)
        if loss is not blocks or target == "llvm"  # Its many launches take minutes in the emulator.
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_within_a_small_budget_the_values_are_right_and_the_matrix_is_never_held(loss, target):
    given = arrays(CASES[loss][0])
    function = with_gradients(loss, target=target, memory_budget=56_000)
    assert_matches_pytorch(function(*given), loss, given)
    assert inspect(function, *given).plan().workspace < 108_000


@slow
@pytest.mark.parametrize("loss", CASES, ids=lambda each: each.__name__)
def test_at_real_sizes_the_default_plan_is_small(loss):
    assert inspect(with_gradients(loss), *placeholders(CASES[loss][1])).plan().workspace < 64e6


@pytest.mark.parametrize("target", ["llvm", pytest.param(CUDA, marks=slow)])
@pytest.mark.parametrize("rows, columns", [(301, 203), pytest.param(201, 1100, marks=slow)])
def test_the_nearest_rows_are_found_in_chunks_with_ties_in_order(target, rows, columns):
    a, b = (each.round() for each in arrays(((rows, 4), (columns, 4))))
    search = te.jit(lambda a, b: ops.top_k(a @ b.T, 5), target=target, memory_budget=rows * columns)
    values, positions = search(a, b)
    np.testing.assert_array_equal(positions, np.argsort(-(a @ b.T), 1, kind="stable")[:, :5])
    np.testing.assert_array_equal(values, -np.sort(-(a @ b.T), 1)[:, :5])
    assert inspect(search, a, b).plan().workspace < 4 * rows * columns


def test_a_row_that_no_pair_picks_may_hold_anything():
    a, b, *lists = arrays(CASES[triplets][0])
    lists = [np.maximum(each, 1) for each in lists]
    spoiled = [np.concatenate([np.full((1, 6), np.nan, "float32"), each[1:]]) for each in (a, b)]
    results = with_gradients(triplets, memory_budget=56_000)(*spoiled, *lists)
    assert_matches_pytorch(results, triplets, [a, b, *lists])


def test_a_bad_index_is_reported_though_the_matrix_is_never_made():
    given = arrays(CASES[triplets][0])
    given[3][7] = 165
    with pytest.raises(te.BoundsError, match="index 165"):
        with_gradients(triplets, memory_budget=56_000)(*given)


@slow
def test_a_gathered_log_probability_near_zero_keeps_its_precision():
    a = arrays(((165, 64),))[0]
    rows = np.arange(165)[::-1].copy()
    found = te.jit(lambda a, b, i, j: ops.log_softmax(a @ b.T, 1)[i, j], memory_budget=56_000)(
        a, a, rows, rows
    )
    scores = a.astype("float64") @ a.T
    others = np.exp(scores - np.diag(scores)[:, None]) * (1 - np.eye(165))
    np.testing.assert_allclose(found, -np.log1p(others.sum(1))[rows], rtol=1e-3)


def test_a_test_against_a_maximum_never_meets_a_copy_that_could_round_otherwise():
    def mutual(a, b):
        scores = a @ b.T
        return ((scores == scores.max(1, keepdims=True)) & (scores.max(1) == scores.T)).sum()

    plan = inspect(mutual, te.placeholder((8192, 8)), te.placeholder((8192, 8))).plan()
    assert [each.stage for each in plan.stored if each.stage.startswith("matmul")] == ["matmul"]


def test_a_sort_runs_in_a_serial_loop_and_leaves_a_parallel_one():
    x = te.placeholder((6, 40))
    order = ops.argsort(x)
    doubled = te.compute(order.shape, lambda i, j: 2 * order[i, j])
    given, found = arrays(((6, 40),))[0], np.zeros((6, 40), "int64")
    s = te.create_schedule(doubled.op)
    outer, _ = s[doubled].split(doubled.op.axis[0], 4)
    s[order].compute_at(s[doubled], outer)
    te.build(s, [x, doubled])(given, found)
    np.testing.assert_array_equal(found, 2 * np.argsort(given))
    s[doubled].parallel(outer)
    with pytest.warns(Warning, match="must be serial"):
        te.build(s, [x, doubled])(given, found)
    np.testing.assert_array_equal(found, 2 * np.argsort(given))


@slow
def test_a_budget_is_kept_though_no_one_matrix_of_several_would_meet_it():
    function = with_gradients(blocks, target="cuda", memory_budget=56_000)
    assert inspect(function, *placeholders(CASES[blocks][0])).plan().workspace < 108_000
