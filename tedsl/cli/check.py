"""Check a kernel: the verifier, its values against the NumPy evaluator, and its gradients against
finite differences. The exit code is 1 if one of them fails.

  tedsl check losses.py:focal f32:64,10 i64:64
  tedsl check softmax_cross_entropy f32:n,c i64:n --grad --target cuda
"""

from __future__ import annotations

import argparse
import math
from typing import Any, NamedTuple

import numpy as np

from tedsl.cli.output import FAILED, OK, UsageError, print_json
from tedsl.cli.workload import Workload, add_kernel_arguments
from tedsl.driver.build import build
from tedsl.ir.dtypes import FLOATS
from tedsl.lang.evaluate import evaluate
from tedsl.lang.tensor import Tensor
from tedsl.report import terminal
from tedsl.target import Target, parse_target
from tedsl.testing import check_function
from tedsl.testing._comparison import NothingCheckedError, Subject, Tolerance, compare
from tedsl.testing._targets import why_unavailable

_USUAL_SIZE = 19
_MOST_DIFFERENCED = 20_000
"""Elements. Finite differences evaluate the function some hundred times, so larger shapes are shrunk."""


class _Result(NamedTuple):
    ok: bool | None
    """None if it could not be tried."""
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_kernel_arguments(parser)


def run(options: argparse.Namespace) -> int:
    workload = Workload(options, _USUAL_SIZE)
    findings = workload.inspection().findings
    counted = f"{len(findings) or 'no'} finding{'s' * (len(findings) != 1)}"
    results = {"verifier": _Result(not findings, f"{counted} for {str(workload.target)!r}")}
    target = _runnable(workload.target)
    excuse = "the verifier refuses the kernel" if findings else why_unavailable(target)
    results["values"] = _Result(None, excuse) if excuse else _check_values(workload, target)
    results["gradients"] = _Result(None, excuse) if excuse else _check_gradients(workload, options, target)
    passed = all(result.ok is not False for result in results.values())
    if options.json:
        checks = {name: result._asdict() for name, result in results.items()}
        listed = [finding.as_dict() for finding in findings]
        print_json(
            {
                "kernel": workload.name,
                "target": str(workload.target),
                "ok": passed,
                "checks": checks,
                "findings": listed,
            }
        )
    else:
        terminal.print_findings(findings)
        terminal.print_checklist((name, *result) for name, result in results.items())
    return OK if passed else FAILED


def _runnable(target: Target) -> Target:
    """Without a GPU, the emulator stands in."""
    if target.kind == "cuda" and not target.emulate and why_unavailable(target):
        return parse_target(f"{target} -emulate")
    return target


def _check_values(workload: Workload, target: Target) -> _Result:
    inputs, outputs = workload.kernel_inputs(), workload.outputs
    results = build(workload.schedule, workload.args, target)(*inputs)
    given = [each for each in workload.args if each not in set(outputs)]
    expected = evaluate(outputs, dict(zip(given, inputs, strict=True)))
    dtypes = [each.dtype for each in workload.args if isinstance(each, Tensor)]
    # The evaluator's float32 sums are no more exact than the kernel's, so float64 has the last word.
    precise = None
    for position, (tensor, result) in enumerate(
        zip(outputs, results if len(outputs) > 1 else [results], strict=True)
    ):
        subject = Subject(f"the output {tensor.name!r}", "the evaluator")
        tolerance = Tolerance.default(tensor.dtype, dtypes) if tensor.dtype in FLOATS else None
        try:
            compare(subject, np.asarray(result), expected[position], tolerance)
        except AssertionError:
            precise = precise or evaluate(outputs, dict(zip(given, inputs, strict=True)), float64=True)
            try:
                compare(subject, np.asarray(result), precise[position], tolerance)
            except AssertionError as error:
                return _Result(False, str(error))
    names = ", ".join(tensor.name for tensor in outputs)
    return _Result(True, f"{names}: as the NumPy evaluator has it, on {str(target)!r}")


def _check_gradients(workload: Workload, options: argparse.Namespace, target: Target) -> _Result:
    if workload.program is None:
        return _Result(None, "a finished schedule has no function to differentiate")
    small = _shrunk(workload, options)
    tensors = {tensor.name: tensor for tensor in small.specs if tensor is not small.head}
    wanted = small.differentiated or None

    def function(**given: Tensor) -> Any:
        positional, named = small.substituted(
            {tensors[name]: each for name, each in given.items()}, plain=True
        )
        return small.plain(*positional, **named)

    if not tensors:
        return _Result(None, "the kernel takes no array")
    values = {name: small.arrays[tensor] for name, tensor in tensors.items()}
    try:
        check_function(
            function, values=values, grad_input_vars=wanted, only_targets=target, numerical_grads=True
        )
    except NothingCheckedError as error:
        return _Result(None, str(error))
    except AssertionError as error:
        return _Result(False, str(error))
    names = wanted or [name for name, tensor in tensors.items() if tensor.dtype in FLOATS]
    shapes = ", ".join(f"{name}{list(values[name].shape)}" for name in names)
    return _Result(True, f"{shapes}: as finite differences have it")


def _shrunk(workload: Workload, options: argparse.Namespace) -> Workload:
    """Return the workload at small shapes, if it is large and the function accepts them."""
    arrays = workload.arrays.values()
    if sum(each.size for each in arrays) <= _MOST_DIFFERENCED or any(
        spec.values is not None or spec.bounds for spec in workload.specs.values()
    ):
        return workload
    rank = max(each.ndim for each in arrays)
    longest = max(int(math.pow(_MOST_DIFFERENCED / 8, 1 / rank)), 2)
    # Extents that were equal stay equal, and the others stay apart and in order.
    large = sorted({length for each in arrays for length in each.shape if length > longest})
    try:
        return Workload(options, _USUAL_SIZE, {length: longest + k for k, length in enumerate(large, 1)})
    except UsageError:
        return workload
