"""Decide which stages to store, and inline the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tedsl.ir.expr import Expr, Has
from tedsl.ir.paths import ALWAYS, paths_to
from tedsl.ir.walk import substitute_all
from tedsl.lang.tensor import ComputeOp, LoopOp
from tedsl.schedules.legality import is_inlinable
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.costs import TRANSCENDENTAL, arithmetic_cost, volume

_MOST_COPIES = 6
_LONGEST_FORMULA = 256
"""Stages in a row. Past that a value is stored, so that no one loop body grows without bound."""
_SPARSE = 4


class _Use(NamedTuple):
    """A stored stage, and where in its terms it needs an element."""

    reader: Stage
    indices: tuple[Expr, ...]


class _Trail(NamedTuple):
    """What inlining has already cost on the way from the readers."""

    repeated: int = 0
    length: int = 0
    conditional: bool = False


def inline_cheap_stages(
    stages: tuple[Stage, ...], keep: Callable[[Stage], bool], budget: int = TRANSCENDENTAL - 1
) -> None:
    """Inline each stage that is evaluated about once an element, or is cheap to evaluate again.

    ``budget`` is how many instructions an element may be repeated. ``keep`` marks stages to store.
    """
    uses: dict[Stage, dict[_Use, None]] = {stage: {} for stage in stages}
    trails = dict.fromkeys(stages, _Trail())
    for stage in reversed(stages):
        op = stage.op
        if not isinstance(op, LoopOp):
            continue
        trail = (
            _inlined_trail(stage, list(uses[stage]), trails[stage], budget)
            if is_inlinable(stage) and not keep(stage)
            else None
        )
        if trail:
            stage.compute_inline()
        points = (
            [(use.reader, dict(zip(op.axis, use.indices, strict=True))) for use in uses[stage]]
            if trail
            else [(stage, {})]
        )
        lazy = any(root.has & Has.SELECT for root in op.expressions)
        paths = paths_to(op.expressions, lambda node: node.has & Has.READ) if lazy else {}
        for read in op.reads:
            producer = stage._schedule[read.tensor]
            for reader, point in points:
                uses[producer][_Use(reader, substitute_all(read.indices, point))] = None
            here = trail or _Trail()
            here = here._replace(conditional=here.conditional or paths.get(read, [ALWAYS]) != [ALWAYS])
            trails[producer] = _Trail(*map(max, trails[producer], here))  # type: ignore[arg-type]


def _inlined_trail(stage: Stage, uses: list[_Use], trail: _Trail, budget: int) -> _Trail | None:
    """Return the trail that inlining ``stage`` leaves, or None if it is better stored."""
    op = stage.op
    assert isinstance(op, ComputeOp)
    cost = arithmetic_cost(op.body)
    # Whether a bad index is reported must not depend on a condition in another stage.
    if trail.conditional and any(value.has & Has.CHECKED for value in op.body):
        return None
    if not op.reads and not cost:
        return trail
    if len(uses) > _MOST_COPIES and (cost or len(uses) > 8 * _MOST_COPIES):
        return None
    size = max(volume(op.axis), 1)
    evaluations = [_evaluations(use) for use in uses]
    if cost and max(evaluations, default=0) > 2 * size and _reads_vary(op):
        return None
    dense = sum(count * _SPARSE >= size for count in evaluations)
    repeated = trail.repeated + cost if dense > 1 else 0
    if repeated > budget or trail.length >= _LONGEST_FORMULA:
        return None
    return _Trail(repeated, trail.length + 1, trail.conditional)


def _evaluations(use: _Use) -> int:
    return volume((*use.reader.op.axis, *use.reader.op.reduce_axis))


def _reads_vary(op: ComputeOp) -> bool:
    """Whether the value comes from memory or from an axis. Otherwise it is hoisted out of every loop anyway."""
    return any(value.has & (Has.READ | Has.AXIS) for value in op.body)
