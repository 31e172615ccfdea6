"""Carry out a region with the public primitives: copies for the later phases, and a loop for each phase."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tedsl.analysis.access import nonunit
from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import Axis
from tedsl.schedules.fusion.chunks import Chunks, Part
from tedsl.schedules.fusion.flow import Node, crosses
from tedsl.schedules.fusion.phases import Region
from tedsl.schedules.fusion.pricing import elements
from tedsl.schedules.fusion.sorts import is_sort, result_axes
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.loops import order_first

_OUTSIDE = -1
_LEAST_PARTIAL_TERMS = 64

_Loop = dict[Stage, tuple[Axis, ...]]
"""The stored stages of a phase, with their cut axes."""


def open_loops(
    chunks: Chunks, region: Region, sizes: Sequence[int], is_alone: Callable[[Node], bool]
) -> None:
    """Add the region's loops to ``chunks``. The stages that outlive a chunk get those loops now."""
    schedule = region.phases[0][0].stage._schedule
    loops = [
        dict(_factored(node, region.cut[node], is_alone(node)) for node in phase) for phase in region.phases
    ]
    transient = {node.stage for node in region.transient}
    sides = _separate(schedule, loops, transient)
    chunks.repeated |= {
        each
        for loop in loops
        for stage in loop
        if stage._copy_of and stage.op.reduce_axis
        for each in (stage, stage._copy_of)
    }
    for number, loop in enumerate(loops):
        parts: dict[Stage, Part] = {}
        for stage in (each for each in schedule.stages if each in loop):
            readers = [] if (stage._copy_of or stage) in transient else schedule._readers(stage)
            later = [each for each in readers if sides.get(each, _OUTSIDE) != number]
            parts |= _placed(stage, dict(zip(loop[stage], sizes, strict=True)), later)
        chunks.parts |= parts
        chunks.loops.append(list(parts))
    chunks.original = frozenset(schedule._stages.values())


def _like(axes: Sequence[Axis], old: Stage, new: Stage) -> tuple[Axis, ...]:
    """Return the axes of ``new`` that stand where ``axes`` do in ``old``."""
    own = dict(zip(result_axes(old), result_axes(new), strict=False))
    return tuple(own.get(axis, axis) for axis in axes)


def _factored(node: Node, cut: tuple[Axis, ...], is_alone: bool) -> tuple[Stage, tuple[Axis, ...]]:
    """Let a total leave one partial result for each row, so that it can join the other stages of that row."""
    stage, schedule = node.stage, node.stage._schedule
    across = [axis for axis in cut if axis.kind == "reduce"]
    within = [axis for axis in nonunit(node.reduced) if axis not in set(cut)]
    if not nonunit(node.spatial):
        across = across if within or len(across) == 1 else across[:-1]
    elif is_alone or elements(within) < _LEAST_PARTIAL_TERMS:
        across = []
    for axis in across:
        partial = schedule.rfactor(stage.output(), axis, -1)
        new = schedule[partial[0] if isinstance(partial, tuple) else partial]
        cut = tuple(new.op.axis[-1] if each is axis else each for each in _like(cut, stage, new))
        stage = new
    return stage, cut


def _separate(schedule: Schedule, loops: Sequence[_Loop], transient: set[Stage]) -> dict[Stage, int]:
    """Give each phase its own copy of the transient stages, and of the inlined ones on the way to them.

    Return the phase of every stage that has one.
    """
    order = schedule.stages
    sides = {stage: number for number, loop in enumerate(loops) for stage in loop}
    reaching = set(sides)
    for stage in order:
        if stage._inlined and any(schedule[each] in reaching for each in stage.op.input_tensors):
            reaching.add(stage)
    for stage in reversed(order):
        if stage not in transient and not (stage._inlined and stage in reaching):
            continue
        readers: dict[int, list[Stage]] = {}
        for reader in schedule._readers(stage):
            readers.setdefault(sides.get(reader, _OUTSIDE), []).append(reader)
        # Where inlining has folded its reads away, a stored stage needs no copy.
        needing = [k for k in readers if stage._inlined or (k != _OUTSIDE and stage in loops[k])]
        sides[stage], *others = sorted(needing, key=lambda side: (side == _OUTSIDE, side)) or [_OUTSIDE]
        cut = next((loop[stage] for loop in loops if stage in loop), None)
        for side in others:
            made = schedule.rematerialize(stage.output(), readers[side])
            copy = schedule[made[0] if isinstance(made, tuple) else made]
            sides[copy] = side
            if cut is not None:
                del loops[side][stage]
                loops[side][copy] = _like(cut, stage, copy)
    return sides


def _placed(stage: Stage, sizes: Mapping[Axis, int], later: Sequence[Stage]) -> dict[Stage, Part]:
    """Return the stages that do a member's work. If it is needed after the loop, the last shares that."""
    schedule, cut = stage._schedule, tuple(sizes)
    is_output = schedule._is_output(stage)
    if not later and not is_output:
        return {stage: Part(sizes)}

    def resized(other: Stage) -> dict[Axis, int]:
        return dict(zip(_like(cut, stage, other), sizes.values(), strict=True))

    if crosses(cut):
        if is_output and any(dtype in HALVES for dtype in stage.op.dtypes):
            # The partial sums need float32 memory of their own, which is rounded after the last chunk.
            total = schedule[schedule.cache_write(list(stage.origin_op.outputs), "global")[0]]
            return {total: _share(total, resized(total))}
        return {stage: _share(stage, sizes)}
    if is_output and not stage.op.reduce_axis:
        return {stage: _share(stage, sizes)}
    # It is computed inside, where it can fuse with its neighbours, and copied out.
    if not is_sort(stage) and (is_output or not all(reader.op.reads for reader in later)):
        inside = schedule[schedule.cache_write(list(stage.origin_op.outputs), "global")[0]]
        return {inside: Part(resized(inside)), stage: _share(stage, sizes)}
    parts = {stage: Part(sizes)}
    for tensor in stage.origin_op.outputs:
        if readers := [reader for reader in later if tensor in set(reader.op.input_tensors)]:
            copy = schedule[schedule.cache_read(tensor, "global", readers)]
            parts[copy] = _share(copy, resized(copy))
    return parts


def _share(stage: Stage, sizes: Mapping[Axis, int]) -> Part:
    splits = {axis: stage.split(axis, size) for axis, size in sizes.items()}
    shared = tuple(outer for outer, _ in splits.values())
    order_first(stage, shared)
    return Part(sizes, {axis: inner for axis, (_, inner) in splits.items()}, shared)
