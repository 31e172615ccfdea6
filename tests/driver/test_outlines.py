"""Captured integers that are extents or indices come to share a kernel."""

import numpy as np
import pytest

import tedsl as te
from tedsl import ops

slow = pytest.mark.slow
FORMULAS = [
    pytest.param(lambda m, x, k: x[:, :k].mean() + x[1, k], id="prefix and index"),
    pytest.param(lambda m, x, k: (x[:, k:] * x[:, :-k]).sum(), id="lag", marks=slow),
    pytest.param(lambda m, x, k: (x[:, -k:] ** 2).mean(), id="suffix", marks=slow),
    pytest.param(lambda m, x, k: (x[:, k : 2 * k + 1] ** 2).sum(), id="window", marks=slow),
    pytest.param(lambda m, x, k: (x[:, ::k] ** 2).sum(), id="stride", marks=slow),
    pytest.param(lambda m, x, k: (m.roll(x, k, 1) * x).sum(), id="roll", marks=slow),
    pytest.param(lambda m, x, k: (m.cumsum(x[:, :k], 1) ** 2).sum(), id="scan", marks=slow),
    pytest.param(lambda m, x, k: (m.sort(x, 1)[:, -k:] ** 2).sum(), id="largest", marks=slow),
    pytest.param(lambda m, x, k: m.log(m.exp(x[:, :k]).sum(1)).sum(), id="log-sum-exp", marks=slow),
    pytest.param(lambda m, x, k: (x[:, :k] @ x[:, :k].T).max(), id="product", marks=slow),
    pytest.param(
        lambda m, x, k: (x[:, : 3 * k].reshape(-1, 3, k).sum(1) ** 2).sum(), id="groups", marks=slow
    ),
    pytest.param(
        lambda m, x, k: (m.concatenate([x[:, :k], 2 * x[:, k:]], 1) * x).sum(), id="join", marks=slow
    ),
]


@pytest.mark.parametrize("varies_batch", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_captured_integer_costs_a_few_kernels(formula, varies_batch):
    settings, random = {}, np.random.default_rng(0)
    step = te.jit(te.value_and_grad(lambda x: formula(ops, x, settings["k"])))
    counts = []
    for k in (*range(11, 40), 2, 1, 3, 5):
        settings["k"] = k
        x, direction = random.normal(size=(2, 4 + k % 3 * varies_batch, 127))
        value, gradient = step(x)
        above, below = (formula(np, x + each * direction, k) for each in (1e-7, -1e-7))
        assert value == pytest.approx(formula(np, x, k))
        assert (gradient * direction).sum() == pytest.approx((above - below) / 2e-7, rel=1e-4, abs=1e-5)
        counts.append(step.compile_count)
    assert counts[28] <= 9


def test_a_shared_kernel_gives_each_shape_and_refuses_a_bad_index():
    settings, x = {}, np.arange(20.0)
    head = te.jit(lambda x: x[: settings["k"]] + x[settings["k"]])
    for k in range(2, 20):
        settings["k"] = k
        assert head(x).tolist() == (x[:k] + k).tolist()
    assert head.compile_count <= 4
    settings["k"] = 20
    with pytest.raises(IndexError):
        head(x)
