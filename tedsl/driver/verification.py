"""Lowering with the verifier in between: every kernel is made from what ``lower_verified`` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tedsl.codegen.pipeline import build_loops, lower
from tedsl.codegen.verify import Finding, refusal, verify_barriers, verify_loops
from tedsl.errors import VerificationError
from tedsl.ir.stmt import Function
from tedsl.lang.tensor import Tensor
from tedsl.schedules.schedule import Schedule
from tedsl.target import Target


def lower_verified(
    schedule: Schedule,
    args: Sequence[Any],
    target: Target,
    name: str = "main",
    overwrites: Mapping[Tensor, Tensor] | None = None,
) -> Function:
    def lower_again(edited: Schedule) -> Function:
        return build_loops(edited, args, target, name, overwrites)

    def check(step: str, function: Function) -> None:
        if step == "build_loops" and (found := verify_loops(function, target, schedule, lower_again)):
            raise refusal(found)

    function = lower(schedule, args, target, name=name, overwrites=overwrites, observe=check)
    if target.kind == "cuda" and (found := verify_barriers(function)):
        raise refusal(found)
    return function


def findings_of(
    schedule: Schedule,
    args: Sequence[Any],
    target: Target,
    name: str = "main",
    overwrites: Mapping[Tensor, Tensor] | None = None,
) -> list[Finding]:
    try:
        lower_verified(schedule, args, target, name, overwrites)
    except VerificationError as error:
        return [finding for finding in error.findings if isinstance(finding, Finding)]
    return []
