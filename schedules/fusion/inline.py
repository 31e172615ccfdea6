"""Decide which stages to store, and inline the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tedsl.analysis.access import is_sparse, nonunit
from tedsl.ir.expr import Axis, Checked, Expr, Has, Read
from tedsl.ir.paths import ALWAYS, Path, paths_to
from tedsl.ir.walk import post_order, substitute_all
from tedsl.lang.tensor import ComputeOp, LoopOp, ScatterOp
from tedsl.schedules.fusion.costs import TRANSCENDENTAL, arithmetic_cost, volume
from tedsl.schedules.legality import is_inlinable
from tedsl.schedules.stage import Stage

_MOST_COPIES = 6
_LONGEST_FORMULA = 256
"""Stages in a row. Past that a value is stored, so that no one loop body grows without bound."""
_LARGEST_INDEX = 40
"""Nodes. Composed index maps cost more to simplify and to run than a stored copy does."""
_SPARSE = 4
_LONGEST_CLOSED_FORM = 8


class _Use(NamedTuple):
    """A stored stage, and where in its terms it needs an element."""

    reader: Stage
    indices: tuple[Expr, ...]


class _Trail(NamedTuple):
    """What inlining has already cost on the way from the readers."""

    repeated: int = 0
    length: int = 0


_Uses = dict[_Use, Path]
"""Each use, with conditions under which it certainly happens."""


def inline_cheap_stages(
    stages: tuple[Stage, ...], keep: Callable[[Stage], bool], budget: int = TRANSCENDENTAL - 1
) -> None:
    """Inline each stage that is evaluated about once an element, or is cheap to evaluate again.

    ``budget`` is how many instructions an element may be repeated. ``keep`` marks stages to store.
    """
    uses: dict[Stage, _Uses] = {stage: {} for stage in stages}
    trails = dict.fromkeys(stages, _Trail())
    closed = _closed_forms(stages)
    for stage in reversed(stages):
        op = stage.op
        if not isinstance(op, LoopOp):
            continue
        trail = None
        if is_inlinable(stage) and not keep(stage):
            is_free = stage in closed
            trail = trails[stage] if is_free else _inlined_trail(op, uses[stage], trails[stage], budget)
        if trail:
            stage.compute_inline()
        lazy = any(root.has & Has.SELECT for root in op.expressions)
        paths = paths_to(op.expressions, lambda node: node.has & Has.READ) if lazy else {}
        for read in op.reads:
            producer = stage._schedule[read.tensor]
            path = min(paths.get(read, [ALWAYS]), key=len)
            for use, outer in uses[stage].items() if trail else [(_Use(stage, op.axis), ALWAYS)]:
                moved = substitute_all((*read.indices, *path), _point(op, use))
                key, inner = _Use(use.reader, moved[: len(read.indices)]), moved[len(read.indices) :]
                conditions = outer.union(inner)
                uses[producer][key] = min(uses[producer].get(key, conditions), conditions, key=len)
            trails[producer] = _Trail(*map(max, trails[producer], trail or _Trail()))


def _closed_forms(stages: tuple[Stage, ...]) -> dict[Stage, int]:
    """Return the cost of each short formula of positions alone, such as a causal mask. None is stored."""
    costs: dict[Stage, int] = {}
    for stage in filter(is_inlinable, stages):
        sources = [stage._schedule[read.tensor] for read in stage.op.reads]
        if all(each in costs for each in sources) and not any(x.has & Has.CHECKED for x in stage.op.body):
            cost = max(arithmetic_cost(stage.op.body), 1) + sum(costs[each] for each in sources)
            costs |= {stage: cost} if cost <= _LONGEST_CLOSED_FORM else {}
    return costs


def _point(op: LoopOp, use: _Use) -> Mapping[Axis, Expr]:
    return {axis: index for axis, index in zip(op.axis, use.indices, strict=True) if axis is not index}


def _inlined_trail(op: LoopOp, uses: _Uses, trail: _Trail, budget: int) -> _Trail | None:
    """Return the trail that inlining ``op`` leaves, or None if it is better stored."""
    assert isinstance(op, ComputeOp)
    cost = arithmetic_cost(op.body)
    if not op.reads and not cost:
        return trail
    if (len(uses) > _MOST_COPIES and cost) or len(uses) > 8 * _MOST_COPIES or _hides_a_check(op, uses):
        return None
    if trail.length and any(len(post_order(use.indices)) > _LARGEST_INDEX for use in uses):
        return None
    # A scatter joins no loop over chunks, so all of what it gathers from would have to be stored.
    if any(isinstance(use.reader.op, ScatterOp) for use in uses) and any(
        isinstance(read.tensor.op, ComputeOp) and is_sparse(op.axis, read.tensor.shape) for read in op.reads
    ):
        return None
    size = max(volume(op.axis), 1)
    evaluations = [volume((*use.reader.op.axis, *use.reader.op.reduce_axis)) for use in uses]
    # A value that depends on neither memory nor an axis is hoisted out of every loop anyway.
    varies = any(value.has & (Has.READ | Has.AXIS) for value in op.body)
    if cost and varies and max(evaluations, default=0) > 2 * size:
        return None
    dense = sum(count * _SPARSE >= size for count in evaluations)
    repeated = trail.repeated + cost + _gathers(op) * TRANSCENDENTAL if dense > 1 else 0
    if repeated > budget or trail.length >= _LONGEST_FORMULA:
        return None
    return _Trail(repeated, trail.length + 1)


def _gathers(op: ComputeOp) -> int:
    """Count the reads that look up a position for every element. A copy is no larger than those positions."""
    axes = frozenset(nonunit(op.axis))
    indices = (post_order(read.indices) for read in op.reads if axes)
    return sum(any(isinstance(node, Read) and node.free >= axes for node in each) for each in indices)


def _hides_a_check(op: ComputeOp, uses: _Uses) -> bool:
    """Whether, once inlined, a condition in another stage could keep a bad index from being reported."""
    if not any(value.has & Has.CHECKED for value in op.body) or not all(uses.values()):
        return False
    paths = paths_to(op.body, lambda node: node.has & Has.CHECKED)
    needed = [tuple(path) for node, each in paths.items() if isinstance(node, Checked) for path in each]
    return not any(
        all(conditions <= set(substitute_all(path, _point(op, use))) for path in needed)
        for use, conditions in uses.items()
    )
