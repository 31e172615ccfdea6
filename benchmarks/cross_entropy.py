"""Softmax cross-entropy with its gradient, against every peer.

python -m benchmarks.cross_entropy [--shapes 4096x1000 ...] [--only tedsl C ...] [--plot FILE]
"""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import data, losses
from benchmarks.frameworks import jax_step, torch_step
from benchmarks.harness import HUGE_PAGES, Contender, compare, duration, table
from benchmarks.peers import by_hand

SHAPES = [
    *[(64, 10), (65536, 10), (256, 1000), (4096, 1000)],
    *[(2048, 32000), (1024, 50257), (512, 128256), (4, 1000000), (8, 21, 256, 256)],
]
FRAMEWORKS = ("PyTorch", "torch.compile", "JAX")
OURS = ("tedsl", "tedsl jit", "tedsl donated", "tedsl bfloat16", "tedsl focal")
CONTENDERS = {
    **{name: Contender(name) for name in (*OURS, "copy", "C", "C streaming", "C allocating", "Halide")},
    "TVM": Contender("TVM", {"TVM_NUM_THREADS": str(os.cpu_count())}),
    **{name: Contender(name, HUGE_PAGES) for name in FRAMEWORKS},
    **{f"{name} default": Contender(name) for name in FRAMEWORKS},
}
Times = dict[str, float]


def prepare(name: str, shape: Sequence[int]) -> Callable[[], Any] | None:
    import ml_dtypes

    x = data.logits(shape, dtype=ml_dtypes.bfloat16 if name.endswith("bfloat16") else "float32")
    t = data.labels(shape)
    if name == "tedsl focal":
        return _focal(x, t)
    step = _ours(name, x, t) if name in OURS else _peer(name, x, t)
    if step is not None and name != "copy":
        check_loss(step(), data.logits(shape, dtype=x.dtype) if name.endswith("donated") else x, t)
    return step


def _ours(name: str, x: np.ndarray, t: np.ndarray) -> Callable[[], Any]:
    import tedsl as te

    if name in ("tedsl jit", "tedsl donated"):
        donated = (0,) if name == "tedsl donated" else ()
        jitted = te.jit(te.value_and_grad(te.nn.softmax_cross_entropy), donate_argnums=donated)
        return lambda: jitted(x, t)
    logits, labels = te.placeholder(x.shape, x.dtype, "logits"), te.placeholder(t.shape, t.dtype, "labels")
    loss = te.nn.softmax_cross_entropy(logits, labels)
    outputs = [loss, *te.gradient(loss, [logits])]
    kernel = te.build(te.auto_schedule(outputs), [logits, labels, *outputs])
    results = np.zeros((), x.dtype), data.aligned(x.shape, x.dtype)
    return lambda: (kernel(x, t, *results), results)[1]


def _focal(x: np.ndarray, t: np.ndarray) -> Callable[[], Any] | None:
    """The quickstart's focal loss, which has no ``stop_gradient`` and no schedule."""
    import tedsl as te
    from examples.quickstart import focal_loss

    if x.ndim > 2:
        return None
    step = functools.partial(te.jit(te.value_and_grad(focal_loss)), x, t)
    losses.check(step(), "focal", [x, t])
    return step


def _peer(name: str, x: np.ndarray, t: np.ndarray) -> Callable[[], Any] | None:
    if name == "copy":
        return by_hand.copy(x, data.aligned(x.shape))
    if name == "JAX":
        import jax

        def loss(x: Any, t: Any) -> Any:
            return (jax.nn.logsumexp(x, 1) - jax.numpy.take_along_axis(x, t[:, None], 1)[:, 0]).mean()

        return jax_step(loss, x, t)
    if name in FRAMEWORKS:
        import torch

        return torch_step(torch.nn.functional.cross_entropy, x, t, compiled=name == "torch.compile")
    if x.ndim > 2 or (name == "C streaming" and x.shape[1] > by_hand.SCRATCH_CLASSES):
        return None
    if name.startswith("C"):
        gradient = None if name == "C allocating" else data.aligned(x.shape)
        return by_hand.cross_entropy(x, t, gradient, streams=name == "C streaming")
    kernel = importlib.import_module(f"benchmarks.peers.in_{name.lower()}").make(*x.shape)
    return lambda: kernel(x, t)


def check_loss(result: Any, x: np.ndarray, t: np.ndarray) -> None:
    """Compare the loss and the whole gradient with float64, some rows at a time."""
    loss, gradient, total = float(np.asarray(result[0]).reshape(())), np.asarray(result[1]), 0.0
    tolerance = 1e-3 if x.dtype == np.float32 else 1e-2
    rows = max(2**17 // x[0].size, 1)
    for start in range(0, len(x), rows):
        logits, labels = x[start : start + rows].astype("float64"), t[start : start + rows, None]
        expected = np.exp(logits - logits.max(1, keepdims=True))
        expected /= expected.sum(1, keepdims=True)
        picked = np.take_along_axis(expected, labels, 1)
        total -= np.log(picked).sum()
        np.put_along_axis(expected, labels, picked - 1, 1)
        error = abs(gradient[start : start + rows].astype("float64") * t.size - expected)
        assert (error <= tolerance * abs(expected) + 1e-6).all(), f"wrong gradient in the rows from {start}"
    np.testing.assert_allclose(loss, total / t.size, rtol=tolerance)


def _ratios(
    title: str, base: str, others: Sequence[str], shapes: Sequence[Any], results: Sequence[Times]
) -> str:
    others = [name for name in others if any(name in times for times in results)]
    rows = [
        [
            data.named(shape),
            duration(times[base]),
            *(f"{times[o] / times[base]:.2f}" if o in times else "" for o in others),
        ]
        for shape, times in zip(shapes, results, strict=True)
    ]
    return f"{title}\n\n{table(['Shape', base, *others], rows)}\n"


def _speedups(results: Sequence[Times], suffix: str = "") -> list[float]:
    return [min(times[name + suffix] for name in FRAMEWORKS) / times["tedsl jit"] for times in results]


def report(shapes: Sequence[Any], results: Sequence[Times]) -> str:
    parts = []
    if "tedsl" in results[0]:
        others = ["C", "C streaming", "TVM", "Halide", "copy", "tedsl donated", "tedsl bfloat16"]
        parts.append(
            _ratios(
                "Into the caller's arrays; other columns are multiples of tedsl's time:",
                "tedsl",
                others,
                shapes,
                results,
            )
        )
    if "tedsl jit" in results[0]:
        others = [*FRAMEWORKS, *(f"{name} default" for name in FRAMEWORKS), "C allocating", "tedsl focal"]
        parts.append(
            _ratios(
                "Allocating the gradient; other columns are multiples of tedsl's time:",
                "tedsl jit",
                others,
                shapes,
                results,
            )
        )
        for suffix, setting in ("", "with huge pages"), (" default", "as installed"):
            if all(name + suffix in results[0] for name in FRAMEWORKS):
                mean = statistics.geometric_mean(_speedups(results, suffix))
                parts.append(f"Against the best framework, {setting}: {mean:.1f} times in geometric mean.")
    return "\n".join(parts)


def plot(shapes: Sequence[Any], results: Sequence[Times], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    series = {name: [name] for name in (*FRAMEWORKS, "TVM", "Halide")} | {
        "hand-written C": ["C", "C streaming"]
    }
    for position, (label, names) in enumerate(series.items()):
        base = "tedsl jit" if label in FRAMEWORKS else "tedsl"
        ratios = [
            min((times[n] for n in names if n in times), default=np.nan) / times[base] for times in results
        ]
        axes.bar(np.arange(len(shapes)) + (position - 2.5) * 0.14, ratios, 0.13, label=label)
    axes.axhline(1, color="black", linewidth=1, label="tedsl")
    axes.set_yscale("log")
    axes.set_yticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.set_xticks(range(len(shapes)), map(data.named, shapes), fontsize=8)
    axes.set(ylabel="time, as a multiple of tedsl's", title="Softmax cross-entropy and its gradient, float32")
    axes.legend(ncols=4, frameon=False, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=data.parse_shape, default=SHAPES)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    contenders = {name: CONTENDERS[name] for name in options.only}
    results = compare("benchmarks.cross_entropy", contenders, options.shapes, options.rounds)
    print(report(options.shapes, results))
    if options.plot:
        plot(options.shapes, results, options.plot)


if __name__ == "__main__":
    main()
