"""Losses as users write them, with no schedule, against the same formulas in the frameworks.

python -m benchmarks.losses [--shapes 4096x1000 ...] [--losses focal ...]
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks import data
from benchmarks.frameworks import jax_step, torch_step
from benchmarks.harness import HUGE_PAGES, Contender, compare, duration, table

SHAPES = [(4096, 1000), (1024, 32000)]
FRAMEWORKS = ("PyTorch", "torch.compile", "JAX")
CONTENDERS = {"tedsl": Contender("tedsl")} | {name: Contender(name, HUGE_PAGES) for name in FRAMEWORKS}


class Library(NamedTuple):
    """NumPy-like functions, and the few that each library spells its own way."""

    xp: Any
    log_softmax: Callable[[Any], Any]
    logsumexp: Callable[[Any], Any]
    softplus: Callable[[Any], Any]
    pick: Callable[[Any, Any], Any]


def focal(f: Library, logits: Any, labels: Any) -> Any:
    picked = f.pick(f.log_softmax(logits), labels)
    return (-((1 - f.xp.exp(picked)) ** 2) * picked).mean()


def smoothed_capped_z(f: Library, logits: Any, labels: Any) -> Any:
    capped = 30 * f.xp.tanh(logits / 30)
    total = f.logsumexp(capped)
    return (total - 0.9 * f.pick(capped, labels) - 0.1 * capped.mean(1) + 1e-4 * total**2).mean()


def distillation(f: Library, student: Any, teacher: Any) -> Any:
    log_p, log_q = f.log_softmax(teacher / 2), f.log_softmax(student / 2)
    return 4 * (f.xp.exp(log_p) * (log_p - log_q)).sum(1).mean()


def jensen_shannon(f: Library, first: Any, second: Any) -> Any:
    log_p, log_q = f.log_softmax(first), f.log_softmax(second)
    p, q = f.xp.exp(log_p), f.xp.exp(log_q)
    log_mixture = f.xp.log(0.5 * (p + q))
    return 0.5 * (p * (log_p - log_mixture) + q * (log_q - log_mixture)).sum(1).mean()


def binary(f: Library, logits: Any, targets: Any) -> Any:
    return (f.softplus(logits) - logits * targets).mean()


def huber(f: Library, predictions: Any, targets: Any) -> Any:
    error = abs(predictions - targets)
    return f.xp.where(error < 1, 0.5 * error * error, error - 0.5).mean()


LOSSES = {
    loss.__name__: loss for loss in (focal, smoothed_capped_z, distillation, jensen_shannon, binary, huber)
}
WITH_LABELS = ("focal", "smoothed_capped_z")


def inputs(loss: str, shape: Sequence[int]) -> list[np.ndarray]:
    if loss in WITH_LABELS:
        return [data.logits(shape), data.labels(shape)]
    second = data.logits(shape, seed=2)
    if loss == "binary":
        second[:] = second > 0
    return [data.logits(shape), second]


def ours(loss: str) -> Callable[..., Any]:
    import tedsl as te
    from tedsl import ops

    def pick(x: Any, labels: Any) -> Any:
        return te.compute(labels.shape, lambda i: x[i, labels[i]])

    library = Library(ops, lambda x: ops.log_softmax(x, 1), lambda x: ops.logsumexp(x, 1), ops.softplus, pick)
    return lambda first, second: LOSSES[loss](library, first, second)


def in_torch(loss: str) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    # Where PyTorch has a kernel for the whole loss, it gets to use it.
    if loss in ("binary", "huber"):
        return functional.binary_cross_entropy_with_logits if loss == "binary" else functional.huber_loss
    library = Library(
        torch,
        lambda x: x.log_softmax(1),
        lambda x: x.logsumexp(1),
        functional.softplus,
        lambda x, labels: x.gather(1, labels[:, None])[:, 0],
    )
    return functools.partial(LOSSES[loss], library)


def in_jax(loss: str) -> Callable[..., Any]:
    import jax

    library = Library(
        jax.numpy,
        lambda x: jax.nn.log_softmax(x, 1),
        lambda x: jax.nn.logsumexp(x, 1),
        jax.nn.softplus,
        lambda x, labels: jax.numpy.take_along_axis(x, labels[:, None], 1)[:, 0],
    )
    return functools.partial(LOSSES[loss], library)


def prepare(name: str, case: tuple[str, Sequence[int]]) -> Callable[[], Any]:
    loss, shape = case
    arrays = inputs(loss, shape)
    step: Callable[[], Any]
    if name == "tedsl":
        import tedsl as te

        step = functools.partial(te.jit(te.value_and_grad(ours(loss))), *arrays)
    elif name == "JAX":
        step = jax_step(in_jax(loss), *arrays)
    else:
        step = torch_step(in_torch(loss), *arrays, compiled=name == "torch.compile")
    check(step(), loss, arrays)
    return step


def check(result: Any, loss: str, arrays: Sequence[np.ndarray]) -> None:
    """Compare with the formula in NumPy's float64: the loss, and the gradient along a random direction."""

    def logsumexp(x: Any) -> Any:
        peak = x.max(1)
        return peak + np.log(np.exp(x - peak[:, None]).sum(1))

    library = Library(
        np,
        lambda x: x - logsumexp(x)[:, None],
        logsumexp,
        lambda x: np.logaddexp(x, 0),
        lambda x, t: x[range(len(t)), t],
    )
    count, rows = len(arrays[0]), math.gcd(len(arrays[0]), 8)

    def part(start: int, nudge: Any = 0.0) -> float:
        first, second = (array[start : start + rows] for array in arrays)
        second = second.astype("float64") if second.ndim > 1 else second
        return LOSSES[loss](library, first.astype("float64") + nudge, second) * rows / count

    np.testing.assert_allclose(float(np.asarray(result[0])), sum(map(part, range(0, count, rows))), rtol=1e-3)
    for start in 0, count - rows:
        gradient = np.asarray(result[1])[start : start + rows].astype("float64")
        direction = np.random.default_rng(start).standard_normal(gradient.shape)
        slope = (part(start, 1e-5 * direction) - part(start, -1e-5 * direction)) / 2e-5
        assert abs((gradient * direction).sum() - slope) < 1e-3 * np.linalg.norm(gradient), "wrong gradient"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=data.parse_shape, default=SHAPES)
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    cases = [(loss, shape) for loss in options.losses for shape in options.shapes]
    results = compare("benchmarks.losses", CONTENDERS, cases, options.rounds)
    ratios = [[times[name] / times["tedsl"] for name in FRAMEWORKS] for times in results]
    rows = [
        [loss, data.named(shape), duration(times["tedsl"]), *(f"{ratio:.2f}" for ratio in row)]
        for (loss, shape), times, row in zip(cases, results, ratios, strict=True)
    ]
    print(table(["Loss", "Shape", *CONTENDERS], rows))
    mean = statistics.geometric_mean(map(min, ratios))
    print(f"\nAgainst the best framework in each row: {mean:.1f} times in geometric mean.")


if __name__ == "__main__":
    main()
