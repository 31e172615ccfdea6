import random

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.rewrite import DEFAULT_REWRITES, REWRITES
from tests.autodiff.reference import normal
from tests.rewrite.rewriting import pick, results


def random_loss(seed):
    """Return a function that mixes exponentials, sums, quotients and masks. It takes logs of positives."""

    def loss(x, labels, w):
        rng = random.Random(seed)
        reals, positives = [x, w], [ops.exp(x)]
        whole = lambda value: ops.broadcast_to(value, x.shape)  # noqa: E731
        recent = lambda values: values[-1 - min(int(rng.expovariate(0.8)), len(values) - 1)]  # noqa: E731
        for _ in range(rng.randint(2, 7)):
            a, b, p, q = recent(reals), rng.choice(reals), recent(positives), rng.choice(positives)
            axis = rng.choice([0, 1, 1, 1, None])
            total = lambda value, axis=axis: ops.sum(whole(value), axis, keepdims=True)  # noqa: E731
            peak = ops.max(whole(a), axis, keepdims=True)
            masked = ops.where(w > -0.5, p, 0)
            picked = pick(whole(p), labels)[:, None]
            positive = [ops.exp(ops.tanh(a)), ops.exp(a - peak), p / total(p), total(p), p * q, p / q, p + q]
            positive += [
                total(masked),
                total(p * q) / total(q),
                picked,
                p * 0.5,
                ops.where(w > 0, p, q),
                1 / p,
            ]
            real = [ops.log(p), ops.log(total(p)) + peak, a - b, a * p, -p, masked / total(masked), p - q]
            real += [ops.log(picked), total(a * p) / total(p), te.stop_gradient(a), ops.log(p / total(p))]
            positives.append(rng.choice(positive))
            reals.append(rng.choice(real))
        return whole(reals[-1] + rng.choice(reals) * ops.log(positives[-1]))

    return loss


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 150), marks=pytest.mark.slow)])
def test_rewrites_keep_the_values_and_gradients_of_random_graphs(seeds):
    w = normal(3, 3, seed=1)
    np.fill_diagonal(w, 0.3)
    arrays = [normal(3, 3), np.array([2, 0, 2]), w]
    for seed in seeds:
        names = [DEFAULT_REWRITES, REWRITES, ["log_sum_exp"]][seed % 3]
        loss = random_loss(seed)
        for after, before in zip(results(loss, arrays, names), results(loss, arrays, ()), strict=True):
            finite = np.isfinite(before)
            tolerance = 1e-9 * (1 + np.abs(before[finite]).max(initial=0))
            np.testing.assert_allclose(after[finite], before[finite], atol=tolerance, err_msg=str(seed))


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 100), marks=pytest.mark.slow)])
def test_rewrites_keep_the_finite_values_of_random_graphs_with_an_infinite_input(seeds):
    w = normal(3, 3, seed=1)
    np.fill_diagonal(w, 0.3)
    for seed in seeds:
        x = normal(3, 3)
        x.flat[seed % 9] = (-np.inf, np.inf)[seed % 2]
        arrays = [x, np.array([2, 0, 2]), w]
        after, before = (results(random_loss(seed), arrays, names)[0] for names in (DEFAULT_REWRITES, ()))
        finite = np.isfinite(before)
        np.testing.assert_allclose(after[finite], before[finite], rtol=1e-9, atol=1e-9, err_msg=str(seed))
