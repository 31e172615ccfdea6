"""Losses with their gradients on a GPU, through autograd, beside PyTorch, torch.compile, Liger and a copy.

python -m benchmarks.gpu [--suites cross-entropy ...] [--only tedsl PyTorch ...]

With ``--rehearse`` it needs no GPU: it checks small cases in the emulator, and prints no times.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping, Sequence

import torch

import tedsl as te
from benchmarks.gpu.cases import Case, suites
from benchmarks.gpu.timing import Result, checked, measure
from benchmarks.harness import duration, table
from tedsl.autodiff.trees import leaves

PEERS = ("PyTorch", "torch.compile", "Liger")


def bytes_moved(case: Case) -> int:
    """Count one read of each floating input, and one write of each gradient."""
    sizes = [math.prod(shape) * isinstance(spread, float) for shape, spread in case.inputs]
    return int(getattr(torch, case.dtype).itemsize * (sum(sizes) + sum(sizes[k] for k in case.wanted)))


def report(suite: str, cases: Sequence[Case], results: Sequence[Mapping[str, Result]]) -> str:
    """Give the peers' times as multiples of tedsl's."""
    rows = []
    for case, found in zip(cases, results, strict=True):
        ours = found["tedsl"]
        row = {"Case": case.name, "Type": case.dtype, "tedsl": duration(ours.seconds)}
        if suite in ("cross-entropy", "losses"):
            copied = 2 * math.prod(case.inputs[0][0]) * getattr(torch, case.dtype).itemsize
            bandwidth = bytes_moved(case) / ours.seconds
            row["TB/s"] = f"{bandwidth / 1e12:.2f}"
            row["Of a copy's"] = f"{bandwidth * found['copy'].seconds / copied:.0%}"
        for name in PEERS:
            if any(name in each for each in results):
                row[name] = f"{found[name].seconds / ours.seconds:.2f}" if name in found else ""
        if suite == "products":
            shown = [name for name in ("tedsl", "PyTorch") if name in found]
            row |= {f"MB, {name}": f"{found[name].memory / 1e6:,.0f}" for name in shown}
            row |= {f"Error, {name}": f"{found[name].error:.1e}" for name in shown}
        rows.append(row)
    return table(list(rows[0]), [list(row.values()) for row in rows])


def rehearse(case: Case) -> None:
    inputs = case.tensors("cpu")
    step = te.jit(te.value_and_grad(case.formula, case.wanted), target="cuda -emulate")
    checked("tedsl", list(leaves(step(*inputs))), case, inputs)
    print(f"- {case.name} in {case.dtype} is right in the emulator")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suites", nargs="+", choices=list(suites()), default=list(suites()))
    parser.add_argument("--only", nargs="+", choices=("tedsl", *PEERS), default=PEERS)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args(arguments)
    if not options.rehearse and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU; --rehearse checks the steps without one")
    for suite in options.suites:
        cases = suites(small=options.rehearse)[suite]
        print(f"### {suite}\n")
        if options.rehearse:
            for case in cases:
                rehearse(case)
        else:
            results = []
            for case in cases:
                torch.compiler.reset()  # One function is compiled for many shapes, and Dynamo has a limit.
                results.append(measure(case, {"tedsl", *options.only}))
            print(report(suite, cases, results))
        print(flush=True)


if __name__ == "__main__":
    main()
