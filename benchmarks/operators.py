"""Losses that need a sort, a scatter, a window or a special function, against PyTorch.

python -m benchmarks.operators [--cases cox argsort ...]

Each loss is timed with its gradient. Both libraries run the same formula, as a user would write it.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import HUGE_PAGES, Contender, compare, duration, table

FRAMEWORKS = ("PyTorch", "torch.compile")
CONTENDERS = {"tedsl": Contender("tedsl")} | {name: Contender(name, HUGE_PAGES) for name in FRAMEWORKS}


class Library(NamedTuple):
    """NumPy-like functions, and those that each library spells its own way."""

    xp: Any
    softplus: Callable[..., Any]
    descending: Callable[..., Any]
    """The order along the last axis, with equal elements kept in theirs."""
    pick: Callable[..., Any]
    top_k: Callable[..., Any]
    ssim: Callable[..., Any]


def ssim(f: Library, x: Any, y: Any) -> Any:
    return 1 - f.ssim(x, y)


def negative_binomial(f: Library, logits: Any, log_dispersion: Any, counts: Any) -> Any:
    r, lgamma = f.xp.exp(log_dispersion), f.xp.lgamma
    ways = lgamma(counts + r) - lgamma(r) - lgamma(counts + 1)
    return (r * f.softplus(logits) + counts * f.softplus(-logits) - ways).sum(1).mean()


def lovasz_hinge(f: Library, logits: Any, labels: Any) -> Any:
    errors = 1 - logits * (2 * labels - 1)
    order = f.descending(errors)
    errors, labels = f.pick(errors, order), f.pick(labels, order)
    positives = labels.sum(1)[:, None]
    jaccard = 1 - (positives - labels.cumsum(1)) / (positives + (1 - labels).cumsum(1))
    steps = f.xp.concatenate([jaccard[:, :1], jaccard[:, 1:] - jaccard[:, :-1]], 1)
    return (f.xp.relu(errors) * steps).sum(1).mean()


def hard_examples(f: Library, logits: Any, labels: Any) -> Any:
    return f.top_k(f.softplus(logits) - logits * labels, logits.shape[0] // 4).mean()


def cox(f: Library, log_hazards: Any, times: Any, events: Any) -> Any:
    order = f.descending(times)
    log_hazards, events = log_hazards[order], events[order]
    return ((f.xp.logcumsumexp(log_hazards, 0) - log_hazards) * events).sum() / events.sum()


class Case(NamedTuple):
    formula: Callable[..., Any]
    shape: tuple[int, ...]
    inputs: str
    """The distribution of each, and after a colon any other shape."""
    gradients: int = 1
    """How many of the first inputs get one."""


CASES = {
    "ssim": Case(ssim, (4, 3, 256, 256), "uniform uniform"),
    "negative-binomial": Case(negative_binomial, (256, 4000), "normal normal:4000 counts", 2),
    "lovasz": Case(lovasz_hinge, (4, 16384), "normal bits"),
    "top-k": Case(hard_examples, (16384,), "normal bits"),
    "cox": Case(cox, (16384,), "normal uniform bits"),
    "argsort": Case(lambda f, x: f.xp.argsort(x), (2**20,), "distinct", 0),
    "argsort-int64": Case(lambda f, x: f.xp.argsort(x), (2**20,), "permutation", 0),
    "bincount": Case(lambda f, x: f.xp.bincount(x, minlength=4096), (2**20,), "bins", 0),
}


def draw(case: Case) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    kinds: dict[str, Callable[[Any], np.ndarray]] = {
        "normal": lambda shape: random.standard_normal(shape, "float32"),
        "uniform": lambda shape: random.random(shape, "float32"),
        "bits": lambda shape: random.integers(0, 2, shape).astype("float32"),
        "counts": lambda shape: random.integers(0, 20, shape).astype("float32"),
        "bins": lambda shape: random.integers(0, 4096, shape),
        "permutation": lambda shape: random.permutation(shape[0]),
        "distinct": lambda shape: random.permutation(np.unique(kinds["normal"](2 * shape[0])))[: shape[0]],
    }
    parts = (each.partition(":") for each in case.inputs.split())
    return [kinds[kind](int(length) if length else case.shape) for kind, _, length in parts]


def ours(case: Case, arrays: Sequence[np.ndarray]) -> Callable[[], Any]:
    import tedsl as te
    from tedsl import nn, ops

    library = Library(
        ops,
        ops.softplus,
        lambda x: ops.argsort(x, descending=True),
        ops.take_along_axis,
        lambda x, k: ops.top_k(x, k)[0],
        nn.ssim,
    )

    def function(*tensors: Any) -> Any:
        return case.formula(library, *tensors)

    varied = tuple(range(case.gradients))
    return functools.partial(te.jit(te.value_and_grad(function, varied) if varied else function), *arrays)


def torch_ssim(x: Any, y: Any) -> Any:
    """The usual way: each of five moments is blurred by two depthwise convolutions."""
    import torch
    from torch.nn.functional import conv2d

    channels = x.shape[1]
    window = torch.softmax(-((torch.arange(11, dtype=x.dtype) - 5) ** 2) / 4.5, 0).repeat(channels, 1, 1, 1)

    def blurred(image: Any) -> Any:
        return conv2d(conv2d(image, window.transpose(2, 3), groups=channels), window, groups=channels)

    a, b = blurred(x), blurred(y)
    covariance, variances = blurred(x * y) - a * b, blurred(x * x) - a * a + blurred(y * y) - b * b
    return (
        (2 * a * b + 1e-4) * (2 * covariance + 9e-4) / ((a * a + b * b + 1e-4) * (variances + 9e-4))
    ).mean()


def in_torch(case: Case, arrays: Sequence[np.ndarray], compiled: bool = False) -> Callable[[], Any]:
    import torch

    library = Library(
        torch,
        torch.nn.functional.softplus,
        lambda x: x.argsort(dim=-1, descending=True, stable=True),
        lambda x, order: x.gather(-1, order),
        lambda x, k: x.topk(k)[0],
        torch_ssim,
    )
    tensors = [torch.from_numpy(array) for array in arrays]
    varied = [each.requires_grad_() for each in tensors[: case.gradients]]

    def function(*tensors: Any) -> Any:
        return case.formula(library, *tensors)

    forward = torch.compile(function, dynamic=False) if compiled else function

    def step() -> Any:
        result = forward(*tensors)
        return (result.detach(), torch.autograd.grad(result, varied)) if varied else result

    return step


def prepare(name: str, chosen: str) -> Callable[[], Any]:
    """Return the step, once its results agree with eager PyTorch's."""
    case = CASES[chosen]
    arrays = draw(case)
    step = ours(case, arrays) if name == "tedsl" else in_torch(case, arrays, name == "torch.compile")
    result, expected = step(), in_torch(case, arrays)()
    if not case.gradients:
        np.testing.assert_array_equal(result, expected)
        return step
    for actual, wanted in zip((result[0], *result[1]), (expected[0], *expected[1]), strict=True):
        error = np.linalg.norm(np.asarray(actual) - wanted.numpy())
        assert error <= 2e-3 * np.linalg.norm(wanted.numpy()), f"{name} is wrong on {chosen}"
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    results = compare("benchmarks.operators", CONTENDERS, options.cases, options.rounds)
    rows = [
        [
            name,
            " x ".join(f"{extent:,}" for extent in CASES[name].shape),
            duration(times["tedsl"]),
            *(f"{times[each] / times['tedsl']:.2f}" for each in FRAMEWORKS),
        ]
        for name, times in zip(options.cases, results, strict=True)
    ]
    print(table(["Case", "Shape", *CONTENDERS], rows))


if __name__ == "__main__":
    main()
