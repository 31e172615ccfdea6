"""However a loss is spelled, it has the same values, workspace and arithmetic."""

import random

import numpy as np
import pytest

import tedsl as te
from tedsl.report import inspect
from tests.devices import CUDA
from tests.schedules.fusion.respelling import Loss, Sizes, arrays, expected, graph

pytestmark = pytest.mark.filterwarnings("error")


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


def check_values(seed, target):
    loss, pick = Loss.draw(seed), random.Random(seed).choice
    sizes = Sizes(pick([2, 3, 5]), pick([9, 30, 41]), pick([3, 8, 20]), pick([70, 131, 200]))
    shape = sizes._replace(batch=te.var("batch"), steps=te.var("steps")) if seed % 3 == 2 else sizes
    inputs, outputs = graph(loss, seed, shape)
    schedule = te.auto_schedule(outputs, target, memory_budget=pick([4000, 12000, 30000]))
    given = arrays(sizes, seed)
    results = te.build(schedule, [*inputs, *outputs], target)(*given)
    for result, value in zip(results, expected(loss, given), strict=True):
        np.testing.assert_allclose(np.asarray(result), value, rtol=2e-4, atol=2e-5 * max(abs(value).max(), 1))


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_any_spelling_in_chunks_gives_what_pytorch_does(seed):
    check_values(seed, "llvm")


@pytest.mark.cuda
@pytest.mark.parametrize("seed", seeds(1, 8))
def test_any_spelling_in_chunks_gives_what_pytorch_does_on_a_gpu(seed):
    check_values(seed + 100, CUDA)


@pytest.mark.parametrize("seed", seeds(2, 24))
def test_spellings_of_one_loss_need_about_the_same_workspace_and_arithmetic(seed, request):
    if seed == 17:
        reason = "in one spelling a bias's gradient reads the exponentials, so a chunk holds a third tensor"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))
    # A chunk is sized for the last cache, in steps, so the figures differ between processors.
    counts, target = [], "llvm -mtriple=x86_64-linux-gnu -mcpu=znver3"
    for spelling in range(3):
        inputs, outputs = graph(Loss.draw(seed), 10 * seed + spelling, Sizes(8, 257, 128, 32000))
        found = inspect(te.auto_schedule(outputs, target), [*inputs, *outputs], target=target)
        counts.append((found.plan().workspace, found.work().flops))
    for each in zip(*counts, strict=True):
        assert max(each) <= 1.25 * min(each), counts
    assert max(workspace for workspace, _ in counts) < 64e6  # The matrix has 262 MB.
