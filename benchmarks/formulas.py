"""Formulas as people write them, with no schedule, against what they would run in PyTorch.

python -m benchmarks.formulas loop_nests [--cases gram window ...]
python -m benchmarks.formulas large_intermediate [--memory]
"""

from __future__ import annotations

import argparse
import importlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import HUGE_PAGES, Contender, compare, duration, extra_memory, table

GROUPS = ("large_intermediate", "loop_nests")
"""Modules of ``benchmarks.cases``. Each has ``CASES``: for each name, a function that makes a ``Case``.
Its ``HUGE_CASES``, if any, are beyond PyTorch, and serve only ``--memory``."""
CONTENDERS = {"tedsl": Contender("tedsl"), "PyTorch": Contender("PyTorch", HUGE_PAGES)}


class Case(NamedTuple):
    """Two functions of the same PyTorch tensors. With positions to differentiate, both give a scalar."""

    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    arguments: Sequence[Any]
    differentiated: tuple[int, ...] = ()


def cases_of(group: str, huge_too: bool = True) -> dict[str, Callable[[], Case]]:
    module = importlib.import_module(f"benchmarks.cases.{group}")
    return module.CASES | (getattr(module, "HUGE_CASES", {}) if huge_too else {})


def our_step(case: Case) -> Callable[[], Sequence[Any]]:
    import tedsl as te

    arrays = [each.numpy() for each in case.arguments]
    if not case.differentiated:
        plain = te.jit(case.ours)
        return lambda: [plain(*arrays)]
    function = te.jit(te.value_and_grad(case.ours, case.differentiated))

    def step() -> Sequence[Any]:
        value, gradients = function(*arrays)
        return value, *gradients

    return step


def their_step(case: Case) -> Callable[[], Sequence[Any]]:
    import torch

    tensors = [
        each.detach().requires_grad_(k in case.differentiated) for k, each in enumerate(case.arguments)
    ]

    def step() -> Sequence[Any]:
        value = case.theirs(*tensors)
        wanted = [tensors[position] for position in case.differentiated]
        return value.detach(), *(torch.autograd.grad(value, wanted) if wanted else ())

    return step


def check(
    found: Sequence[Any], expected: Sequence[Any], peer: Sequence[Any] | None = None, tolerance: float = 1e-2
) -> None:
    """Compare each result as a whole, since a maximum that is nearly tied moves single elements.

    Where a formula cancels, a ``peer``'s error shows how much it may be off.
    """
    for ours, exact, other in zip(
        *(map(np.asarray, x) for x in (found, expected, peer or expected)), strict=True
    ):
        error, size = np.linalg.norm(ours - exact), np.linalg.norm(exact)
        allowed = tolerance * size + 10 * np.linalg.norm(other - exact)
        assert ours.shape == exact.shape and error <= allowed, f"off by {error:.1e} in {size:.1e}"


def first_call(case: Case) -> Callable[[], Any]:
    """Build the kernel without running it, so that the call has to find all its memory."""
    import tedsl as te

    arrays = [each.numpy() for each in case.arguments]
    function = te.value_and_grad(case.ours, case.differentiated) if case.differentiated else case.ours
    kernel = te.jit(function).program(*arrays).build()
    return lambda: kernel(*arrays)


def memory_beyond_gradients(key: tuple[str, str]) -> int:
    case = cases_of(key[0])[key[1]]()
    gradients = sum(case.arguments[position].nbytes for position in case.differentiated)
    return extra_memory("benchmarks.formulas", Contender("first call"), key) - gradients


def prepare(name: str, key: tuple[str, str]) -> Callable[[], Any]:
    import torch

    torch.manual_seed(0)
    case = cases_of(key[0])[key[1]]()
    if name == "first call":
        return first_call(case)
    step = our_step(case) if name == "tedsl" else their_step(case)
    found = step()
    if name == "tedsl":
        check(found, their_step(case)())
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--cases", nargs="+", help="by default, all of the group's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="measure our peak memory, and not the times")
    options = parser.parse_args()
    known = cases_of(options.group, options.memory)
    if unknown := set(options.cases or ()) - set(known):
        parser.error(f"no case {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    keys = [(options.group, name) for name in options.cases or known]
    if options.memory:
        peaks = ([key[1], f"{memory_beyond_gradients(key) / 1e6:.0f} MB"] for key in keys)
        print(table(["Case", "Peak beyond inputs and gradients"], peaks))
        return
    results = compare("benchmarks.formulas", CONTENDERS, keys, options.rounds)
    ratios = [times["tedsl"] / times["PyTorch"] for times in results]
    header = ["Case", *CONTENDERS, "Our time over PyTorch's"]
    rows = [
        [name, *(duration(times[each]) for each in CONTENDERS), f"{ratio:.2f}"]
        for (_, name), times, ratio in zip(keys, results, ratios, strict=True)
    ]
    print(table(header, rows))
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
