"""Other libraries' losses with their gradients: eager, under Inductor, and under the tedsl back end.

    python -m benchmarks.compiled_losses [--cases kornia timm.jsd] [--no-inductor] [--plot losses.png]

benchmarks/cases/library_losses.py says what to install. Both compilers start with empty caches. Inductor
takes most of the time, some ten seconds a case.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.cases.library_losses import CASES
from benchmarks.harness import duration, median_seconds, table


class Row(NamedTuple):
    name: str
    seconds: dict[str, float]
    first_call: dict[str, float]
    share: float

    @property
    def gain(self) -> float:
        return min(each for name, each in self.seconds.items() if name != "tedsl") / self.seconds["tedsl"]


def step_of(loss: Callable[..., Any], args: Sequence[Any]) -> Callable[[], Any]:
    import torch

    variables = [each for each in args if each.requires_grad]

    def step() -> Any:
        value = loss(*args)
        return value, *torch.autograd.grad(value, variables)

    return step


def measure(name: str, size: str, contenders: Sequence[str], fullgraph: bool) -> Row:
    import torch

    from tedsl.torch import explain
    from tedsl.torch.backend import compile_graph

    torch._dynamo.reset()
    steps, first_call, results = {}, {}, {}
    for contender in contenders:
        loss, args = CASES[name](size)
        if contender != "eager":
            backend = compile_graph if contender == "tedsl" else contender
            loss = torch.compile(loss, backend=backend, dynamic=False, fullgraph=fullgraph)
        steps[contender] = step_of(loss, args)
        torch.manual_seed(0)
        start = time.perf_counter()
        results[contender] = steps[contender]()
        first_call[contender] = time.perf_counter() - start
    for ours, theirs in zip(results["tedsl"], results["eager"], strict=True):
        error = float((ours - theirs).detach().norm() / theirs.detach().norm())
        if not error < 1e-3:
            raise SystemExit(f"{name}: a result differs from eager PyTorch's by {error:.1e}")
    rounds = [{key: median_seconds(step, 0.1) for key, step in steps.items()} for _ in range(3)]
    loss, args = CASES[name](size)
    share = explain(loss, *args, compile_options={"fullgraph": fullgraph}).share
    return Row(name, {key: min(each[key] for each in rounds) for key in steps}, first_call, share)


def plot(rows: Sequence[Row], path: str) -> None:
    from matplotlib.figure import Figure

    rows = sorted(rows, key=lambda row: row.gain)
    figure = Figure(figsize=(8, 1 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row.name for row in rows], [row.gain - 1 for row in rows], left=1)
    axes.bar_label(
        bars, [f"{row.gain:.1f}x, {row.share:.0%} in kernels" for row in rows], padding=3, fontsize=7
    )
    axes.set(xscale="log", xlabel="Speed of the tedsl back end over that of the fastest peer")
    axes.margins(x=0.25, y=0.01)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="*", default=[""], help="prefixes of the cases' names")
    parser.add_argument("--size", choices=["small", "real"], default="real")
    parser.add_argument("--no-inductor", action="store_true")
    parser.add_argument("--fullgraph", action="store_true")
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    contenders = ["eager", "tedsl", *([] if options.no_inductor else ["inductor"])]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEDSL_CACHE_DIR"] = os.path.join(folder, "tedsl")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
        rows = []
        for name in CASES:
            if name.startswith(tuple(options.cases)):
                rows.append(measure(name, options.size, contenders, options.fullgraph))
                print(f"{name}: {rows[-1].gain:.2f}", flush=True)
    header = ["Loss", *contenders, "Gain", "In kernels", *(f"First call, {each}" for each in contenders[1:])]
    cells = [
        [
            row.name,
            *(duration(row.seconds[each]) for each in contenders),
            f"{row.gain:.2f}",
            f"{row.share:.0%}",
            *(duration(row.first_call[each]) for each in contenders[1:]),
        ]
        for row in rows
    ]
    print(table(header, cells))
    print(f"Geometric mean of the gains: {statistics.geometric_mean(row.gain for row in rows):.2f}")
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
