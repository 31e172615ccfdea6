"""Check a loss and its gradients through autograd, then time them beside their peers."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.cases import Case

_ROUNDS = 5
_ROUND_SECONDS = 0.03
_CHECKED_ROWS = 512
_TOLERANCES = {"float32": (1e-5, 1e-4), "bfloat16": (1e-2, 0.15)}
"""Relative errors in norm, for tedsl and for a peer, which may keep log-probabilities in a half type."""


class Result(NamedTuple):
    seconds: float
    memory: int
    """The bytes that a call allocates at its peak, beyond its gradients."""
    error: float


def step_of(function: Callable[..., Any], case: Case, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
    leaves = [x.detach().requires_grad_(k in case.wanted) for k, x in enumerate(inputs)]
    variables = [leaves[k] for k in case.wanted]
    return lambda: ((loss := function(*leaves)).detach(), *torch.autograd.grad(loss, variables))


def error_of(result: Sequence[torch.Tensor], case: Case, inputs: Sequence[torch.Tensor]) -> float:
    """Return the largest relative error, in norm, of the loss and of each gradient, against float64."""

    def wide(x: torch.Tensor) -> torch.Tensor:
        return x.double() if x.is_floating_point() else x

    count = len(inputs[0])
    rows = _CHECKED_ROWS if case.by_rows else count
    whole = {k: wide(x) for k, x in enumerate(inputs) if k not in case.by_rows}
    found = dict(zip((None, *case.wanted), result, strict=True))
    sums: dict[Any, Any] = {k: 0.0 for k in found if k not in case.by_rows}
    squares = {k: torch.zeros(2, dtype=torch.float64, device=inputs[0].device) for k in found}

    def compare(k: Any, got: torch.Tensor, expected: torch.Tensor) -> None:
        squares[k] += torch.stack([(got - expected).norm(), expected.norm()]) ** 2

    for start in range(0, count, rows):
        part = slice(start, start + rows)
        given = [whole[k] if k in whole else wide(x[part]) for k, x in enumerate(inputs)]
        for k, expected in zip(found, step_of(case.in_torch, case, given)(), strict=True):
            expected *= len(given[0]) / count
            if k in sums:
                sums[k] += expected
            else:
                compare(k, found[k][part], expected)
    for k, expected in sums.items():
        compare(k, found[k], expected)
    return torch.stack([(each[0] / each[1]).sqrt() for each in squares.values()]).max().item()


def checked(name: str, result: Sequence[torch.Tensor], case: Case, inputs: Sequence[torch.Tensor]) -> float:
    error = error_of(result, case, inputs)
    if not error < _TOLERANCES[case.dtype][name != "tedsl"]:
        raise AssertionError(f"{name} is wrong for {case.name} in {case.dtype}: its error is {error:.2g}")
    return error


def measure(case: Case, names: Collection[str]) -> dict[str, Result]:
    """Return each contender's result. "copy" is a device copy of the first input."""
    inputs = case.tensors("cuda")
    steps, results = {}, {}
    for name, function in case.functions().items():
        if name in names:
            # Liger writes the gradient over its input.
            own = [x.clone() for x in inputs] if name in case.peers else inputs
            steps[name] = step_of(function, case, own)
            error = checked(name, steps[name](), case, inputs)
            results[name] = Result(math.nan, _memory(steps[name]), error)
    target = torch.empty_like(inputs[0])
    steps["copy"], results["copy"] = lambda: target.copy_(inputs[0]), Result(math.nan, 0, 0)
    calls = {name: math.ceil(_ROUND_SECONDS / _seconds(step, 2)) for name, step in steps.items()}
    rounds = [{name: _seconds(step, calls[name]) for name, step in steps.items()} for _ in range(_ROUNDS)]
    return {
        name: result._replace(seconds=statistics.median(each[name] for each in rounds))
        for name, result in results.items()
    }


def _seconds(step: Callable[[], Any], calls: int) -> float:
    """Time by the wall clock, so that a call which spends longer in Python than on the GPU shows it."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def _memory(step: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    kept = step()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del kept
    return int(extra)
