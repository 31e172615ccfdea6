"""Traces: a schedule as a list of primitive calls, which is data, and never code.

A step is ``{"primitive", "stage", "args", "kwargs"}``. An argument is a number, a string, None, a
list, or one of these references; a "name" in one is only for printing:

    {"stage": n}                            the n-th stage made
    {"stage": n, "output": k}               its k-th tensor
    {"stage": n, "axis": k}                 the k-th of its current op.axis; likewise "reduce_axis"
    {"step": n, "result": k}                the k-th axis that step n returned
    {"thread": tag}                         te.thread_axis(tag)
    {"size": k}                             the k-th of Schedule.sizes
    {"operator": symbol, "operands": [...]} arithmetic on these
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from tedsl.errors import ScheduleError, located
from tedsl.ir import fold
from tedsl.ir.expr import Axis, Binary, Const, Expr, Select, Var
from tedsl.lang.tensor import LoopOp, Operation, Tensor
from tedsl.schedules.threads import thread_axis

if TYPE_CHECKING:
    from tedsl.schedules.schedule import Schedule

_Method = TypeVar("_Method", bound=Callable[..., Any])


def apply_steps(steps: Sequence[dict[str, Any]], schedule: Schedule) -> None:
    """Call each step's primitive on ``schedule``."""
    results: list[Any] = []

    def decoded(value: Any) -> Any:
        return decode(value, list(schedule._stages.values()), schedule, results)

    for number, step in enumerate(steps):
        try:
            subject = schedule if step["stage"] is None else decoded(step["stage"])
            args, kwargs = decoded(step["args"]), {key: decoded(each) for key, each in step["kwargs"].items()}
            result = getattr(subject, step["primitive"])(*args, **kwargs)
        except (LookupError, TypeError, AttributeError, ValueError, ScheduleError) as error:
            missing = "it names a stage, an axis or a size that is not there"
            what = f"step {number} ({step['primitive']}) of the trace"
            cause = missing if isinstance(error, LookupError) else error
            raise ScheduleError(f"{what} does not fit this computation: {cause}") from None
        results.append(_axes_in(result))


def _axes_in(result: Any) -> list[Axis]:
    return [each for each in (result if isinstance(result, tuple) else (result,)) if isinstance(each, Axis)]


def decode(
    value: Any,
    stages: Sequence[Any],
    sized: Schedule,
    results: Sequence[Sequence[Axis]],
) -> Any:
    """Return an argument of a step, given the stages by number and the axes that earlier steps returned."""

    def decoded(value: Any) -> Any:
        match value:
            case list():
                return list(map(decoded, value))
            case {"step": step, "result": position}:
                return results[step][position]
            case {"thread": tag}:
                return thread_axis(tag)
            case {"size": position}:
                return (*sized.sizes, *sized._counts)[position]
            case {"operator": "select", "operands": operands}:
                return fold.select(*decoded(operands))
            case {"operator": symbol, "operands": operands}:
                return fold.binary(symbol, *decoded(operands))
            case {"stage": number, "axis": position}:
                return stages[number].op.axis[position]
            case {"stage": number, "reduce_axis": position}:
                return stages[number].op.reduce_axis[position]
            case {"stage": number}:
                return stages[number].output(value["output"]) if "output" in value else stages[number]
        return value

    return decoded(value)


class Recorder:
    """Collects the steps of one schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.stages = len(schedule._stages)
        self.steps: list[dict[str, Any]] = []
        self._made: dict[Axis, dict[str, Any]] = {}

    def encode(self, value: Any, stages: list[Any]) -> Any:
        """Return ``value`` as data. An axis belongs to one of ``stages``, the last that has it."""
        match value:
            case list() | tuple():
                return [self.encode(each, stages) for each in value]
            case np.generic():
                return value.item()
            case Tensor() | Operation():
                stage = self.schedule[value]
                position = self.schedule._tensor(value).value_index if isinstance(value, Tensor) else 0
                return self.encode(stage, stages) | {"output": position}
            case Axis(kind="thread"):
                return {"thread": value.name}
            case Axis():
                return self._encode_axis(value, stages)
            case Const(number):
                return number
            case Var():
                for position, size in enumerate((*self.schedule.sizes, *self.schedule._counts)):
                    if size is value:
                        return {"size": position}
                raise ScheduleError(
                    located(f"{value.name!r} is not an extent of any tensor of this schedule")
                )
            case Binary() | Select():
                symbol = value.operator if isinstance(value, Binary) else "select"
                return {"operator": symbol, "operands": self.encode(value.operands, stages)}
            case Expr():
                raise ScheduleError(located(f"a primitive takes arithmetic on sizes, not `{value}`"))
        return {"stage": value._number, "name": value.name} if _is_stage(value) else value

    def _encode_axis(self, axis: Axis, stages: list[Any]) -> Any:
        for stage in reversed(stages):
            for attribute in ("axis", "reduce_axis") if isinstance(stage.op, LoopOp) else ():
                for position, own in enumerate(getattr(stage.op, attribute)):
                    if own is axis:
                        return self.encode(stage, stages) | {attribute: position}
        # None for a foreign axis, which the primitive is about to refuse.
        return self._made.get(axis)

    def call(self, subject: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        given = (subject, *args, *kwargs.values())
        stages = [each for each in given if _is_stage(each)]
        if not stages:
            stages = [self.schedule[each] for each in given if isinstance(each, Tensor | Operation)]
        step = {
            "primitive": method.__name__,
            "stage": self.encode(subject, stages) if _is_stage(subject) else None,
            "args": self.encode(args, stages),
            "kwargs": {key: self.encode(value, stages) for key, value in kwargs.items()},
        }
        result = method(subject, *args, **kwargs)
        if axes := _axes_in(result):
            step["results"] = [axis.name for axis in axes]
        for position, axis in enumerate(axes):
            self._made[axis] = {"step": len(self.steps), "result": position}
        if result is not False:
            self.steps.append(step)
        return result


def _is_stage(value: Any) -> bool:
    return type(value).__name__ == "Stage"


def recorded(method: _Method) -> _Method:
    """Make a method of a stage or a schedule a primitive: each call that succeeds joins the trace."""

    @functools.wraps(method)
    def primitive(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_stage(self) and self._schedule._stages.get(self.origin_op) is not self:
            raise ScheduleError(
                located(f"a rewrite has replaced the stage {self.name!r}; get it again with s[...]")
            )
        return self._schedule._recorder.call(self, method, args, kwargs)

    return cast(_Method, primitive)
