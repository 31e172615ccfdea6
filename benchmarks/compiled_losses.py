"""Other libraries' losses with their gradients: eager, under Inductor, and under the tedsl back end.

    python -m benchmarks.compiled_losses [--cases kornia timm.jsd] [--results losses.json] [--plot losses.png]

benchmarks/cases/library_losses.py says what to install. Both compilers start with empty caches, and first
compile one small function, so that no case pays for their start. Inductor takes most of the time.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.cases.library_losses import CASES
from benchmarks.harness import duration, median_seconds, table


class Row(NamedTuple):
    name: str
    seconds: dict[str, float]
    """Without Inductor's, if that failed or ran out of time."""
    first_call: dict[str, float]
    share: float
    """Of tedsl's time, that spent in its kernels. The rest is PyTorch's."""
    error: float
    """The largest relative difference between a result of tedsl's and eager PyTorch's."""

    @property
    def gain(self) -> float:
        return min(each for name, each in self.seconds.items() if name != "tedsl") / self.seconds["tedsl"]

    @property
    def first_call_ratio(self) -> float | None:
        return self.first_call["tedsl"] / self.first_call["inductor"] if "inductor" in self.seconds else None


class _OutOfTime(BaseException):
    """Not an ``Exception``, which Dynamo would catch."""


def _out_of_time(*_: Any) -> None:
    raise _OutOfTime


def step_of(loss: Callable[..., Any], args: Sequence[Any]) -> Callable[[], Any]:
    import torch

    variables = [each for each in args if each.requires_grad]

    def step() -> Any:
        value = loss(*args)
        return value, *torch.autograd.grad(value, variables)

    return step


def share_in_kernels(step: Callable[[], Any]) -> float:
    """Unlike ``explain``, this also counts the backward pass, and what runs between Dynamo's graphs."""
    from tedsl.torch._formulas import Formula

    run, inside = Formula.run, []

    def timed(*args: Any) -> Any:
        before = time.perf_counter()
        results = run(*args)
        inside.append(time.perf_counter() - before)
        return results

    with mock.patch.object(Formula, "run", timed):
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 0.05:
            step()
    return sum(inside) / elapsed


def start_compilers(contenders: Sequence[str]) -> None:
    import torch

    for backend in "eager", *contenders[1:]:
        loss = torch.compile(lambda x: (x.softmax(1) * x).exp().sum(), backend=backend, dynamic=False)
        start = time.perf_counter()
        step_of(loss, [torch.randn(300, 300, requires_grad=True)])()
        print(f"Starting the {backend} back end took {duration(time.perf_counter() - start)}.", flush=True)


def measure(name: str, contenders: Sequence[str], options: argparse.Namespace) -> Row:
    import torch

    torch._dynamo.reset()
    torch._dynamo.config.capture_dynamic_output_shape_ops = options.masks
    steps, first_call, results = {}, {}, {}
    for contender in contenders:
        loss, args = CASES[name](options.size)
        if contender != "eager":
            loss = torch.compile(loss, backend=contender, dynamic=False)
        step = step_of(loss, args)
        torch.manual_seed(0)
        start = time.perf_counter()
        signal.alarm(options.limit if contender == "inductor" else 0)
        try:
            results[contender] = step()
            steps[contender], first_call[contender] = step, time.perf_counter() - start
        except (_OutOfTime, Exception) as problem:
            if contender != "inductor":
                raise
            print(f"{name}: Inductor stopped with {problem!r:.200}")
        finally:
            signal.alarm(0)
    pairs = zip(results["tedsl"], results["eager"], strict=True)
    error = float(
        torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).detach().max()
    )
    rounds = [{key: median_seconds(step, 0.1) for key, step in steps.items()} for _ in range(options.rounds)]
    seconds = {key: min(each[key] for each in rounds) for key in steps}
    return Row(name, seconds, first_call, share_in_kernels(steps["tedsl"]), error)


def plot(rows: Sequence[Row], path: str) -> None:
    from matplotlib.figure import Figure

    rows = sorted(rows, key=lambda row: row.gain)
    figure = Figure(figsize=(8, 1 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh([row.name for row in rows], [row.gain - 1 for row in rows], left=1)
    for place, row in enumerate(rows):
        label = f"{row.gain:.2f}x, {row.share:.0%} in kernels"
        axes.text(1.04 * max(row.gain, 1), place, label, va="center", fontsize=7)
    ticks = [0.5, 1, 2, 4, 8, 16]
    axes.set(xscale="log", xlabel="Speed of the tedsl back end over that of the fastest peer")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xlim(0.9 * min(rows[0].gain, 1), 3.2 * rows[-1].gain)
    axes.margins(y=0.01)
    figure.savefig(path, dpi=110)


def _summary(title: str, ratios: dict[str, float], worst: Callable[..., str]) -> str:
    mean, name = statistics.geometric_mean(ratios.values()), worst(ratios, key=ratios.get)
    return f"{title}: {mean:.2f} in geometric mean of {len(ratios)}; at worst {ratios[name]:.2f} ({name})."


def report(rows: Sequence[Row], contenders: Sequence[str]) -> str:
    def times(seconds: dict[str, float], names: Sequence[str]) -> list[str]:
        return [duration(seconds[each]) if each in seconds else "none" for each in names]

    header = [
        "Loss",
        *contenders,
        "Gain",
        "Time in kernels",
        *(f"First call, {each}" for each in contenders[1:]),
    ]
    cells = [
        [
            row.name,
            *times(row.seconds, contenders),
            f"{row.gain:.2f}",
            f"{row.share:.0%}",
            *times(row.first_call, contenders[1:]),
        ]
        for row in rows
    ]
    lines = [table(header, cells), "", _summary("Gain", {row.name: row.gain for row in rows}, min)]
    if ratios := {row.name: row.first_call_ratio for row in rows if row.first_call_ratio}:
        lines.append(_summary("First call, over Inductor's", ratios, max))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="*", default=[""], help="prefixes of the cases' names")
    parser.add_argument("--size", choices=["small", "real"], default="real")
    parser.add_argument("--no-inductor", action="store_true")
    parser.add_argument("--masks", action="store_true", help="let Dynamo trace x[mask], for both compilers")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--limit", type=int, default=0, help="seconds after which to give up on Inductor")
    parser.add_argument("--results", type=Path, help="a file to keep each case in, and to resume from")
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    contenders = ["eager", "tedsl", *([] if options.no_inductor else ["inductor"])]
    is_resumed = options.results and options.results.exists()
    rows = [Row(**each) for each in json.loads(options.results.read_text())] if is_resumed else []
    names = [x for x in CASES if x.startswith(tuple(options.cases)) and x not in [row.name for row in rows]]
    # Importing Pyro turns on the checks of torch.distributions, which Dynamo turns off and cannot trace.
    names.sort(key=lambda name: name.startswith("pyro"))
    if not names and not rows:
        parser.error(f"no case starts with any of {options.cases}")
    signal.signal(signal.SIGALRM, _out_of_time)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["TEDSL_CACHE_DIR"] = os.path.join(folder, "tedsl")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
        if names:
            start_compilers(contenders)
        for name in names:
            rows.append(measure(name, contenders, options))
            print(f"{name}: {rows[-1].gain:.2f}", flush=True)
            if options.results:
                options.results.write_text(json.dumps([row._asdict() for row in rows], indent=1))
    print(report(rows, contenders))
    if options.plot:
        plot(rows, options.plot)
    if wrong := [f"{row.name} by {row.error:.1e}" for row in rows if not row.error < 1e-3]:
        raise SystemExit(f"These differ from eager PyTorch: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
