"""The primitives that replace or move a stage's own loops: ``split``, ``fuse``, ``reorder`` and ``align``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import ZERO, Axis, Const, Expr, Has, Range, Role
from tedsl.ir.polynomial import to_polynomial
from tedsl.ir.simplify import simplify
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.schedules import legality
from tedsl.schedules.relations import Align, Fuse, Split, listed, split_extents

if TYPE_CHECKING:
    from tedsl.schedules.stage import Stage

_LARGEST_FACTOR = 2**40
_MOST_FUSED = 2**52


def split(stage: Stage, parent: Axis, factor: Any, nparts: Any) -> tuple[Axis, Axis]:
    position = _free_position(stage, parent, "split")
    if (factor is None) == (nparts is None):
        stage._refuse("split", "give exactly one of factor= and nparts=")
    size = checked_size(stage, nparts if factor is None else factor, "split")
    extents = split_extents(parent.extent, size, factor is not None)
    outer, inner = (
        Axis(f"{parent.name}.{part}", Range(ZERO, extent), parent.kind)
        for part, extent in zip(("outer", "inner"), extents, strict=True)
    )
    stage._relations.append(Split(parent, outer, inner, size, factor is not None))
    stage._leaves[position : position + 1] = outer, inner
    _move_attached(stage, parent, inner)
    _move_pragmas(stage, [parent], outer)
    return outer, inner


def fuse(stage: Stage, axes: Sequence[Axis]) -> Axis:
    if not axes:
        return _add_unit_loop(stage)
    positions = [_free_position(stage, axis, "fuse") for axis in axes]
    if len(axes) == 2 and positions[0] == positions[1] + 1:
        axes, positions = axes[::-1], positions[::-1]
    if positions != list(range(positions[0], positions[0] + len(axes))):
        stage._refuse(
            "fuse", f"{listed(axes)} are not adjacent in {listed(stage._leaves)}; reorder them first"
        )
    if len({axis.kind for axis in axes}) > 1:
        stage._refuse("fuse", f"{listed(axes)} mix {' and '.join(sorted({a.kind for a in axes}))} axes")
    for axis in axes[:-1]:
        if user := user_of(stage, axis):
            stage._refuse("fuse", f"{user} at {axis.name}, which would vanish; fuse first")
    scales = (max(map(abs, to_polynomial(axis.extent).values()), default=0) for axis in axes)
    if math.prod(scales) > _MOST_FUSED:
        stage._refuse("fuse", f"{listed(axes)} would make over 2**52 iterations; use smaller factors")
    fused = axes[0]
    for inner in axes[1:]:
        extent = simplify(fused.extent * inner.extent)
        outer, fused = fused, Axis(f"{fused.name}.{inner.name}", Range(ZERO, extent), fused.kind)
        stage._relations.append(Fuse(outer, inner, fused))
    stage._leaves[positions[0] : positions[-1] + 1] = (fused,)
    _move_attached(stage, axes[-1], fused)
    _move_pragmas(stage, axes, fused)
    return fused


def reorder(stage: Stage, axes: Sequence[Axis]) -> None:
    positions = sorted(stage._position(axis, "reorder") for axis in axes)
    if len(set(axes)) != len(axes):
        stage._refuse("reorder", f"{listed(axes)} names a loop twice")
    leaves = list(stage._leaves)
    for position, axis in zip(positions, axes, strict=True):
        if leaves[position] is not axis:
            check_unshared(stage, position, "reorder")
        leaves[position] = axis
    steps = ([axis for axis in order if axis.kind == "scan"] for order in (leaves, stage._leaves))
    if any(new is not old for new, old in zip(*steps, strict=True)):
        stage._refuse("reorder", "the steps of a scan must stay in order")
    stage._leaves = leaves


def tile(
    stage: Stage, x_parent: Axis, y_parent: Axis, x_factor: Any, y_factor: Any
) -> tuple[Axis, Axis, Axis, Axis]:
    """Check both splits before either is made. The trace records the steps, and no tile."""
    first, last = sorted(_free_position(stage, axis, "tile") for axis in (x_parent, y_parent))
    for factor in x_factor, y_factor:
        checked_size(stage, factor, "tile")
    if x_parent is y_parent or x_parent.kind == y_parent.kind == "scan":
        stage._refuse("tile", "it needs two different axes, at most one of them a scan's")
    between = stage._leaves[first + 1 : last]
    if "scan" in (x_parent.kind, y_parent.kind) and any(axis.kind == "scan" for axis in between):
        stage._refuse("tile", f"it would move steps of a scan past {listed(between)}; reorder first")
    x_outer, x_inner = stage.split(x_parent, x_factor)
    y_outer, y_inner = stage.split(y_parent, y_factor)
    stage.reorder(x_outer, y_outer, x_inner, y_inner)
    return x_outer, y_outer, x_inner, y_inner


def align(stage: Stage, axis: Axis, multiple: int, tensor: Tensor | None) -> Axis:
    position = _free_position(stage, axis, "align")
    size = checked_size(stage, multiple, "align")
    if not isinstance(size, Const) or not isinstance(stage.op, ComputeOp):
        stage._refuse("align", "it needs a te.compute and a constant multiple")
    if any(isinstance(relation, Align) for relation in stage._relations):
        stage._refuse("align", "one of its loops is already aligned")
    tensor = stage.output() if tensor is None else stage._schedule._tensor(tensor)
    aligned = Axis(axis.name, Range(ZERO, simplify(axis.extent + size.value - 1)), axis.kind)
    stage._relations.append(Align(axis, aligned, size.value, tensor))
    stage._leaves[position] = aligned
    _move_attached(stage, axis, aligned)
    _move_pragmas(stage, [axis], aligned)
    return aligned


def _free_position(stage: Stage, axis: Any, primitive: str) -> int:
    """Return the position of a loop that may be replaced."""
    position = stage._position(axis, primitive)
    if axis in stage._kinds:
        kind = stage._threads.get(axis) or stage._kinds[axis].value
        stage._refuse(primitive, f"{axis.name} is already marked {kind}; {primitive} before marking")
    if stage._tensorized and stage._tensorized.axis is axis:
        stage._refuse(primitive, f"{axis.name} is already tensorized; {primitive} before tensorize")
    check_unshared(stage, position, primitive)
    return position


def check_unshared(stage: Stage, position: int, primitive: str) -> None:
    for follower in (stage, *stage._attached):
        place = follower._with
        if place and (follower is stage or place.stage is stage) and position < legality.depth(place):
            stage._refuse(
                primitive,
                f"{follower.name!r} and {place.stage.name!r} share the loop "
                f"{stage._leaves[position].name}; {primitive} before compute_with",
            )


def checked_size(stage: Stage, value: Any, primitive: str, least: int = 1) -> Expr:
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        if least <= value <= _LARGEST_FACTOR:
            return fold.index(int(value))
    elif isinstance(value, Const) and value.dtype == INDEX:
        return checked_size(stage, value.value, primitive, least)
    elif isinstance(value, Expr) and value.dtype == INDEX:
        on_sizes = all(variable.role is Role.SIZE for variable in value.free)
        if on_sizes and not value.has & (Has.READ | Has.CALL):
            return simplify(fold.maximum(value, least))
    stage._refuse(
        primitive, f"expected an integer from {least} to 2**40, or an expression of sizes, not {value!r}"
    )


def user_of(stage: Stage, axis: Axis) -> str | None:
    """Say what is tied to a loop, if anything is."""
    for attached in stage._attached:
        place = attached._at or attached._with
        if place and place.axis is axis:
            return f"{attached.name!r} is computed"
    return next(
        (f"{each.tensor.name!r} is prefetched" for each in stage._prefetches if each.axis is axis), None
    )


def _move_attached(stage: Stage, old: Axis, new: Axis) -> None:
    for attached in stage._attached:
        if attached._at and attached._at.axis is old:
            attached._at = attached._at._replace(axis=new)
    stage._prefetches = [each._replace(axis=new) if each.axis is old else each for each in stage._prefetches]


def _move_pragmas(stage: Stage, old: Sequence[Axis], new: Axis) -> None:
    if settings := {name: value for axis in old for name, value in stage._pragmas.pop(axis, {}).items()}:
        stage._pragmas[new] = settings


def _add_unit_loop(stage: Stage) -> Axis:
    stage._require_loops("fuse")
    check_unshared(stage, 0, "fuse")
    unit = Axis("once", Range(ZERO, fold.index(1)))
    stage._units.append(unit)
    stage._leaves.insert(0, unit)
    return unit
