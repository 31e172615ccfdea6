"""Sequence losses and loops, against eager PyTorch and ``torch.compile``, and against ten times the length.

python -m benchmarks.recurrences [--parts peers loop growth] [--unrolled-gradient]
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.frameworks import torch_step
from benchmarks.harness import HUGE_PAGES, Contender, compare, duration, extra_memory, median_seconds, table

PEERS = ("PyTorch", "torch.compile")
CONTENDERS = {"tedsl": Contender("tedsl")} | {name: Contender(name, HUGE_PAGES) for name in PEERS}
LENGTHS = {"CTC": 400, "RNN-T": 100, "CRF": 128, "soft-DTW": 128, "RNN": 128}
"""Frames, or steps. ``inputs`` has the other sizes."""
WITH_PEERS = ("CTC", "RNN-T", "RNN")
_MODULE = "benchmarks.recurrences"
_STEPS, _SMOOTHING = 50, 0.1


def inputs(name: str, length: int) -> list[np.ndarray]:
    numbers = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return numbers.standard_normal(shape, dtype=np.float32)

    match name:
        case "CTC":
            labels = numbers.integers(1, 64, (32, 60))
            return [normal(length, 32, 64), labels, np.full(32, length), np.full(32, 60)]
        case "RNN-T":
            labels = numbers.integers(0, 255, (8, 30))
            return [normal(8, length, 31, 256), labels, np.full(8, length), np.full(8, 30)]
        case "CRF":
            return [normal(32, length, 48), numbers.integers(0, 48, (32, length)), normal(48, 48)]
        case "soft-DTW":
            return [normal(16, length, 16), normal(16, 128, 16)]
    return [normal(512, 512) / 32, normal(length, 64, 512)]


def our_loss(name: str) -> Callable[..., Any]:
    from tedsl import nn, ops

    def network(w: Any, xs: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            h = ops.tanh(h @ w + x)
            return h, h

        return ops.mean(ops.scan(step, xs[0], xs)[1] ** 2)

    losses: dict[str, Callable[..., Any]] = {
        "CTC": lambda logits, *rest: nn.ctc_loss(ops.log_softmax(logits), *rest),
        "RNN-T": nn.rnnt_loss,
        "CRF": nn.crf_loss,
        "soft-DTW": nn.soft_dtw,
        "RNN": network,
    }
    return losses[name]


def their_loss(name: str, compiled: bool) -> Callable[..., Any]:
    """Only a loop's body is compiled. A whole loop would be unrolled, and take minutes."""
    import torch

    def prepared(function: Callable[..., Any]) -> Any:
        return torch.compile(function, dynamic=False) if compiled else function

    @prepared
    def ctc(logits: Any, *rest: Any) -> Any:
        return torch.nn.functional.ctc_loss(logits.log_softmax(2), *rest)

    @prepared
    def picks(logits: Any, labels: Any) -> Any:
        wanted = torch.stack(
            [torch.full_like(labels[:, :1], 255).expand(-1, 31), labels[:, [*range(30), 0]]], 2
        )
        return logits.log_softmax(3).gather(3, wanted[:, None].expand(-1, logits.shape[1], -1, -1))

    def transducer(logits: Any, labels: Any, *_: Any) -> Any:
        """One step for each label, with a running log-sum-exp over the frames."""
        waits, emits = picks(logits, labels).unbind(3)
        waited = (waits.cumsum(1) - waits).unbind(2)
        alpha = waited[0]
        for emit, so_far in zip(emits.unbind(2), waited[1:], strict=False):
            alpha = (alpha + emit - so_far).logcumsumexp(1) + so_far
        return -(alpha[:, -1] + waits[:, -1, -1]).mean()

    step = prepared(lambda h, w, x: torch.tanh(torch.addmm(x, h, w)))

    def network(w: Any, xs: Any) -> Any:
        states = [xs[0]]
        for x in xs:
            states.append(step(states[-1], w, x))
        return (torch.stack(states[1:]) ** 2).mean()

    losses: dict[str, Callable[..., Any]] = {"CTC": ctc, "RNN-T": transducer, "RNN": network}
    return losses[name]


def prepare(contender: str, case: Sequence[Any]) -> Callable[[], Any]:
    name, length = case
    arrays = inputs(name, length)
    if contender != "tedsl":
        return torch_step(their_loss(name, contender == "torch.compile"), *arrays, compiled=False)
    import tedsl as te

    step = te.jit(te.value_and_grad(our_loss(name)))
    results = step(*arrays)
    if name in WITH_PEERS and length == LENGTHS[name]:
        wide = (each.astype(np.float64) if each.dtype == np.float32 else each for each in arrays)
        for ours, exact in zip(
            results, torch_step(their_loss(name, False), *wide, compiled=False)(), strict=True
        ):
            np.testing.assert_allclose(ours, exact.numpy(), atol=2e-3 * float(exact.abs().max()))
    return lambda: step(*arrays)


def against_peers(rounds: int) -> str:
    results = compare(_MODULE, CONTENDERS, [(name, LENGTHS[name]) for name in WITH_PEERS], rounds)
    rows = [
        [name, duration(times["tedsl"]), *(f"{times[peer] / times['tedsl']:.2f}" for peer in PEERS)]
        for name, times in zip(WITH_PEERS, results, strict=True)
    ]
    return table(["Loss and gradient", *CONTENDERS], rows)


def growth(rounds: int) -> str:
    names, ours = [name for name in LENGTHS if name != "RNN"], CONTENDERS["tedsl"]
    rows = []
    for name in names:
        cases = [(name, LENGTHS[name] * times) for times in (1, 10)]
        short, long = (each["tedsl"] for each in compare(_MODULE, {"tedsl": ours}, cases, rounds))
        sizes = (f"{extra_memory(_MODULE, ours, case) / 1e6:.1f} MB" for case in cases)
        rows.append([name, duration(short), f"{long / short:.1f}", *sizes])
    return table(
        ["Loss and gradient", "Time", "Growth at 10 times the length", "Memory", "At 10 times"], rows
    )


def loop_against_unrolled(rounds: int, with_gradient: bool) -> str:
    import tedsl as te
    from tedsl import ops

    def sinkhorn(cost: Any, unrolled: bool) -> Any:
        def body(_: Any, g: Any) -> Any:
            f = -_SMOOTHING * ops.logsumexp((g[None] - cost) / _SMOOTHING, 1)
            return -_SMOOTHING * ops.logsumexp((f[:, None] - cost) / _SMOOTHING, 0)

        g = ops.zeros(cost.shape[1:])
        for i in range(_STEPS if unrolled else 0):
            g = body(i, g)
        return ops.mean((g if unrolled else ops.fori_loop(0, _STEPS, body, g)) ** 2)

    cost = np.random.default_rng(0).random((512, 512), dtype=np.float32)
    te.jit(lambda x: ops.sum(ops.exp(x)))(cost)  # Imports the compiler.
    rows = []
    for label, transform in ("Value", lambda f: f), ("Gradient", te.grad):
        forms = (False, True) if with_gradient or label == "Value" else (False,)
        steps = [te.jit(transform(lambda cost, form=form: sinkhorn(cost, form))) for form in forms]
        compiles, results = [], []
        for step in steps:
            start = time.perf_counter()
            results.append(step(cost))
            compiles.append(time.perf_counter() - start)
        np.testing.assert_allclose(results[0], results[-1], atol=1e-3 * np.abs(results[0]).max())
        samples = [
            [median_seconds(lambda step=step: step(cost), 0.1) for step in steps] for _ in range(rounds)
        ]  # type: ignore[misc]
        cells = [duration(each) for pair in zip(compiles, np.min(samples, 0), strict=True) for each in pair]
        rows.append([label, *cells, *[""] * (4 - len(cells))])
    return table(["Sinkhorn", "Loop: compile", "Loop: run", "Unrolled: compile", "Unrolled: run"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=("peers", "loop", "growth"), default=["peers", "loop", "growth"]
    )
    parser.add_argument("--unrolled-gradient", action="store_true", help="takes minutes to compile")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TEDSL_CACHE_DIR"] = cache
        if "peers" in options.parts:
            print(against_peers(options.rounds), end="\n\n")
        if "loop" in options.parts:
            print(loop_against_unrolled(options.rounds, options.unrolled_gradient), end="\n\n")
        if "growth" in options.parts:
            print(growth(options.rounds))


if __name__ == "__main__":
    main()
