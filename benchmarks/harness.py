"""Time implementations against each other: one process each, results checked first, rounds in turn.

A benchmark module defines ``prepare(name, case)``, which runs in the worker. It checks its result,
and returns the function to time, or None if that implementation does not handle the case.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_SLOWING = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_SHORTEST_SAMPLE = 50e-6


class Contender(NamedTuple):
    """``name`` is what ``prepare`` receives."""

    name: str
    environment: Mapping[str, str] = {}


class Worker:
    """A process that is stopped between its turns, so that its spinning threads cannot slow the others."""

    def __init__(self, module: str, contender: Contender) -> None:
        environment = {key: value for key, value in os.environ.items() if key not in _SLOWING}
        self.name = contender.name
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.harness", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=environment | dict(contender.environment),
        )

    def ask(self, command: str, argument: Any = None) -> Any:
        self.send(command, argument)
        return self.receive()

    def send(self, command: str, argument: Any = None) -> None:
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps([command, self.name, argument]), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        assert self.process.stdout
        answer = self.process.stdout.readline()
        if not answer:
            raise SystemExit(f"{self.name} failed; its error is above")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def compare(
    module: str,
    contenders: Mapping[str, Contender],
    cases: Iterable[Any],
    rounds: int = 5,
    seconds: float = 0.1,
) -> list[dict[str, float]]:
    """Return, for each case, each contender's seconds a call: the best of its rounds' medians."""
    results = []
    with contextlib.ExitStack() as stack:
        workers = {
            label: stack.enter_context(contextlib.closing(Worker(module, contender)))
            for label, contender in contenders.items()
        }
        for case in cases:
            print(f"  {case}", end="", file=sys.stderr, flush=True)
            for worker in workers.values():
                worker.send("prepare", case)
            ready = {label: worker for label, worker in workers.items() if worker.receive()}
            best = dict.fromkeys(ready, math.inf)
            for _ in range(rounds):
                for label, worker in ready.items():
                    best[label] = min(best[label], worker.ask("time", seconds))
            for worker in ready.values():
                worker.ask("forget")
            print("", *(f"{label}: {duration(best[label])}" for label in best), sep="  ", file=sys.stderr)
            results.append(best)
    return results


def extra_memory(module: str, contender: Contender, case: Any) -> int:
    """Return by how many bytes one call raises a fresh worker's resident memory at its peak."""
    with contextlib.closing(Worker(module, contender)) as worker:
        worker.ask("prepare", case)
        return int(worker.ask("memory"))


def median_seconds(function: Callable[[], Any], seconds: float) -> float:
    """Time calls for about ``seconds``. Very short ones are timed in batches."""
    start = time.perf_counter()
    function()
    batch = range(max(int(_SHORTEST_SAMPLE / (time.perf_counter() - start)), 1))
    samples: list[float] = []
    while len(samples) < 3 or time.perf_counter() < start + seconds:
        before = time.perf_counter()
        for _ in batch:
            function()
        samples.append((time.perf_counter() - before) / len(batch))
    return statistics.median(samples)


def peak_growth(function: Callable[[], Any]) -> int:
    def status(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s")
        if seconds >= 1
        else (seconds * 1e3, "ms")
        if seconds >= 1e-3
        else (seconds * 1e6, "µs")
    )
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:.0f} {unit}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return a Markdown table, with the first column to the left and the figures to the right."""
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *rows))


def _serve(module: str) -> None:
    # Libraries print to standard output, so the answers get a copy of it to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    prepare = importlib.import_module(module).prepare
    function: Any = None
    for line in sys.stdin:
        command, name, argument = json.loads(line)
        answer: Any = None
        if command == "prepare":
            function = prepare(name, argument)
            answer = function is not None
        elif command == "time":
            answer = median_seconds(function, argument)
        elif command == "memory":
            answer = peak_growth(function)
        else:
            function = None
            gc.collect()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
