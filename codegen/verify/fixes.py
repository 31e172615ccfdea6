"""Find schedule lines that mend a defect.

Each kind has a few remedies, the best first. They are applied to a copy of the schedule, which is
lowered and checked again, so the lines that a user sees are known to run and to help.
"""

from __future__ import annotations

import collections
import itertools
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tedsl.codegen.verify.checks import find_defects
from tedsl.codegen.verify.defect import Defect
from tedsl.codegen.verify.finding import Fix
from tedsl.codegen.verify.script import Script
from tedsl.errors import ScheduleError, TedslError
from tedsl.ir.expr import Axis
from tedsl.ir.stmt import For, Function, LoopKind
from tedsl.lang.tensor import ScatterOp
from tedsl.schedules.reshaping import user_of
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage
from tedsl.schedules.threads import thread_axis
from tedsl.target import Target

Edit = Callable[[Script], Any]
Remedy = tuple[str, Edit]

_THREADS = 256
_MOST_TRIED, _STAGES_TRIED = 8, 800
"""Past this many defects, or stages lowered, a remedy is only run, and its result is not verified."""


def suggest_fixes(
    defects: Sequence[Defect],
    schedule: Schedule,
    target: Target,
    lower_again: Callable[[Schedule], Function] | None,
) -> tuple[list[Defect], list[Fix]]:
    """Return the defects that need a fix of their own, and those fixes."""

    def copy() -> Schedule:
        return schedule.trace.replay(list(schedule._given))

    def helps(script: Script, defect: Defect) -> bool:
        assert lower_again
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            left = find_defects(lower_again(script.schedule), target)
        return {each.key for each in left} <= known - {defect.key}

    known, shared, stages = {defect.key for defect in defects}, copy(), list(schedule._stages.values())
    automatic = f"te.auto_schedule(list(s.outputs), target={json.dumps(str(target))})"
    unbound = {stages[each.origin.stage] for each in defects if each.kind == "unbound" and each.origin}
    # A stage in another's loops is mended with it. The IR hides this where those loops run once.
    attached = {
        stage._number for stage in unbound if (at := stage._at or stage._with) and at.stage in unbound
    }
    defects = [
        each
        for each in defects
        if not (each.kind == "unbound" and each.origin and each.origin.stage in attached)
    ]
    fixes = []
    for position, defect in enumerate(defects):
        if defect.kind == "out-of-bounds" or not defect.origin:
            fixes.append(Fix(""))
            continue
        tried = lower_again is not None and position < min(_MOST_TRIED, _STAGES_TRIED // len(stages) + 1)
        for advice, edit in _remedies(defect, stages[defect.origin.stage], target):
            script = Script(copy() if tried else shared)
            try:
                edit(script)
                if script.lines and (not tried or helps(script, defect)):
                    fixes.append(Fix(advice, script.lines))
                    break
            except TedslError:
                continue
        else:
            fixes.append(
                Fix("No small change mends this. Start from the automatic schedule:", [f"s = {automatic}"])
            )
    counts = collections.Counter(stage.origin_op.name for stage in stages)
    twins = {stage._number: stage.name for stage in stages if counts[stage.origin_op.name] > 1}
    return [_renamed(defect, twins) for defect in defects], fixes


def _renamed(defect: Defect, names: dict[int, str]) -> Defect:
    """Tell tensors of one name apart, by the names that their stages have."""
    origin = defect.origin
    if origin is None or origin.stage not in names:
        return defect
    message = defect.message.replace(repr(origin.name), repr(names[origin.stage]), 1)
    return defect._replace(message=message, origin=origin._replace(name=names[origin.stage]))


def _remedies(defect: Defect, stage: Stage, target: Target) -> Iterator[Remedy]:
    def of_stage(edit: Callable[..., Any], *args: Any) -> Edit:
        return lambda script: edit(script, script.stage(stage._number), *args)

    def of_loops(edit: Callable[..., Any], *args: Any) -> Edit:
        return lambda script: [edit(script, *each, *args) for each in _leaves_of(script, defect.loops)]

    in_turn: Remedy = "Run the loop's iterations in turn:", of_loops(_serial)
    match defect.kind:
        case "unbound":
            advice = f'Bind the loop, or let te.auto_schedule(outputs, target="{target}") do it:'
            yield from ((advice, of_stage(edit)) for edit in _BINDINGS)
        case "gpu-loop":
            advice = 'Build with target="cuda" ("cuda -emulate" needs no GPU), or take the bindings back:'
            yield advice, of_loops(_serial)
        case "thread-limit" | "grid-limit":
            size = min(defect.size, _THREADS) if defect.kind == "thread-limit" else defect.size
            if defect.kind == "thread-limit":
                yield "Spread the loop over blocks:", of_loops(_rebind, size, "blockIdx.x")
            if size > 1:
                yield "Give each index several iterations:", of_loops(_rebind, size)
            yield in_turn
        case "extent-mismatch":
            yield f"Split the loop, so that it binds {defect.size} as well:", of_loops(_rebind, defect.size)
            yield in_turn
        case "scope" | "memory-limit":
            yield from _storage_remedies(defect, stage, of_stage, in_turn)
        case _:
            yield in_turn
    if target.kind == "cuda":
        yield from (
            ("Give it a launch of its own:", of_stage(_own_launch, edit)) for edit in (None, *_BINDINGS)
        )


def _storage_remedies(
    defect: Defect, stage: Stage, of_stage: Callable[..., Edit], in_turn: Remedy
) -> Iterator[Remedy]:
    if defect.loops:
        yield (
            "Keep it in shared memory, which the whole block sees:",
            of_stage(Script.call, "set_scope", "shared"),
        )
        yield in_turn
    hosts = [stage._at.stage] if stage._at else stage._schedule._readers(stage)[:1]
    for host in hosts:
        bound = [position for position, leaf in enumerate(host._leaves) if leaf in host._threads]
        for position in range(bound[-1], len(host._leaves)) if bound else ():
            advice = f"Compute just the part that a loop of {host.name!r} needs:"
            yield advice, of_stage(_compute_at, host._number, position)
    if not stage._at:
        yield "Keep it in global memory:", of_stage(Script.call, "set_scope", "global")
    yield "Do without the copy:", of_stage(Script.call, "compute_inline")


def _leaves_of(script: Script, loops: Sequence[For]) -> list[tuple[Stage, Axis]]:
    """Return the annotated axes from which ``loops`` came."""
    found = {}
    for loop in loops:
        stage = script.stage(loop.origin.stage) if loop.origin else None
        for axis, kind in stage._kinds.items() if stage else ():
            assert stage
            if (kind, stage._threads.get(axis), axis.name) == (loop.kind, loop.thread, loop.variable.name):
                found[axis] = stage
    return [(stage, axis) for axis, stage in found.items()]


def _serial(script: Script, stage: Stage, axis: Axis) -> None:
    script.call(stage, "serial", axis)


def _compute_at(script: Script, stage: Stage, host: int, position: int) -> None:
    script.call(stage, "compute_at", script.stage(host), script.stage(host)._leaves[position])


def _rebind(script: Script, stage: Stage, axis: Axis, size: int, outer_tag: str = "") -> None:
    tag = stage._threads[axis]
    script.call(stage, "serial", axis)
    outer, inner = script.call(stage, "split", axis, factor=size, into="outer, inner")
    if outer_tag:
        script.call(stage, "bind", outer, thread_axis(outer_tag))
    script.call(stage, "bind", inner, thread_axis(tag))


def _own_launch(script: Script, stage: Stage, binding: Callable[[Script, Stage], None] | None) -> None:
    if stage._at or stage._with:
        script.call(stage, "compute_root")
    if stage._scope not in (None, "global"):
        script.call(stage, "set_scope", "global")
    if binding:
        for axis in list(stage._threads):
            script.call(stage, "serial", axis)
        binding(script, stage)


def _free_loops(script: Script, stage: Stage, kinds: Sequence[str]) -> list[Axis]:
    """Return the first run of loops of one of ``kinds``, without any annotation that was meant for a CPU."""
    leaves = itertools.dropwhile(lambda axis: axis.kind not in kinds, stage.leaf_iter_vars)
    run = list(next(itertools.groupby(leaves, lambda axis: axis.kind), (None, ()))[1])
    for axis in run:
        if stage._kinds.get(axis) is LoopKind.PARALLEL:
            script.call(stage, "serial", axis)
    run = list(itertools.takewhile(lambda axis: axis not in stage._kinds, run))
    held = next((k + 1 for k, axis in enumerate(run) if user_of(stage, axis)), len(run))
    if not run:
        raise ScheduleError("no such loop")
    return run[:held]


def _bind_elements(script: Script, stage: Stage) -> None:
    """One thread for each element. A reduction to a single number gets one block."""
    scatters = isinstance(stage.op, ScatterOp)
    reducing = not scatters and all(axis.kind == "reduce" for axis in stage.leaf_iter_vars)
    axes = _free_loops(script, stage, ["reduce"] if reducing else ["spatial", *["reduce"] * scatters])
    axis = script.call(stage, "fuse", *axes, into="fused") if len(axes) > 1 else axes[0]
    into = "step, thread" if reducing else "block, thread"
    block, thread = script.call(stage, "split", axis, factor=_THREADS, into=into)
    if not reducing:
        script.call(stage, "bind", block, thread_axis("blockIdx.x"))
    script.call(stage, "bind", thread, thread_axis("threadIdx.x"))


def _bind_outermost(script: Script, stage: Stage) -> None:
    """Take the first loop as it is, whatever its annotation and whoever shares it."""
    if not stage.leaf_iter_vars:
        raise ScheduleError("no such loop")
    axis = stage.leaf_iter_vars[0]
    if axis in stage._kinds:
        script.call(stage, "serial", axis)
    script.call(stage, "bind", axis, thread_axis("threadIdx.x" if axis.kind == "reduce" else "blockIdx.x"))


def _bind_once(script: Script, stage: Stage) -> None:
    script.call(stage, "bind", script.call(stage, "fuse", into="once"), thread_axis("blockIdx.x"))


_BINDINGS = (_bind_elements, _bind_outermost, _bind_once)
