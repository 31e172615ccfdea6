"""How a stage's loops derive from the axes of its computation.

Every axis counts from 0 here. Going down the relations gives each loop's extent; going up gives
each axis's value in terms of the loops.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tedsl.ir import fold
from tedsl.ir.expr import ONE, ZERO, Axis, Const, Expr
from tedsl.ir.simplify import simplify
from tedsl.lang.tensor import Tensor


class Split(NamedTuple):
    """``parent = outer * extent(inner) + inner``. ``size`` is the inner extent, or else the outer."""

    parent: Axis
    outer: Axis
    inner: Axis
    size: Expr
    sizes_inner: bool


class Fuse(NamedTuple):
    """``fused = outer * extent(inner) + inner``."""

    outer: Axis
    inner: Axis
    fused: Axis


class Align(NamedTuple):
    """``aligned = parent + shift``: a multiple of ``multiple`` wherever the offset in ``tensor`` is one."""

    parent: Axis
    aligned: Axis
    multiple: int
    tensor: Tensor


Relation: TypeAlias = Split | Fuse | Align


@dataclass(frozen=True, eq=False)
class IterationSpace:
    """The loops of an operation, outermost first, and how they derive from its axes."""

    op: Any
    leaves: tuple[Axis, ...]
    relations: tuple[Relation, ...]
    units: tuple[Axis, ...]
    """The loops of one iteration that ``fuse()`` added."""

    def roots(self) -> dict[Axis, Expr]:
        """Return each axis that no relation made, with its full extent."""
        return {axis: axis.extent for axis in (*self.units, *self.op.axis, *self.op.reduce_axis)}


def parents(relation: Relation) -> tuple[Axis, ...]:
    return (relation.outer, relation.inner) if isinstance(relation, Fuse) else (relation.parent,)


def children(relation: Relation) -> tuple[Axis, ...]:
    match relation:
        case Split(_, outer, inner):
            return outer, inner
        case Fuse(_, _, child) | Align(_, child):
            return (child,)


def descendants(relations: Sequence[Relation], axes: Iterable[Axis]) -> set[Axis]:
    """Return ``axes`` and every axis made from them."""
    found = set(axes)
    for relation in relations:
        if not found.isdisjoint(parents(relation)):
            found.update(children(relation))
    return found


def counterparts(
    own: Sequence[Relation], others: Sequence[Relation], roots: Mapping[Axis, Expr]
) -> dict[Axis, Expr]:
    """Extend ``roots``, which pairs equal axes of two stages, to the axes that both made from them alike."""
    paired = dict(roots)
    made_from: dict[Expr | None, Relation] = {parents(relation)[0]: relation for relation in others}
    for relation in own:
        match relation, made_from.get(paired.get(parents(relation)[0])):
            case Split() as a, Split() as b if a.size is b.size and a.sizes_inner == b.sizes_inner:
                paired |= {a.outer: b.outer, a.inner: b.inner}
            case Fuse() as a, Fuse() as b if paired.get(a.inner) is b.inner:
                paired[a.fused] = b.fused
    return paired


def split_extents(extent: Expr, size: Expr, sizes_inner: bool) -> tuple[Expr, Expr]:
    other = simplify(fold.ceil_divide(extent, size))
    return (other, size) if sizes_inner else (size, other)


def extents_down(
    relations: Sequence[Relation], roots: Mapping[Axis, Expr], shift: Expr = ZERO
) -> dict[Axis, Expr]:
    """Return the extent of every axis, given those of the computation's own."""
    extents = dict(roots)
    for relation in relations:
        match relation:
            case Split(parent, outer, inner, size, sizes_inner):
                extents[outer], extents[inner] = split_extents(extents[parent], size, sizes_inner)
            case Fuse(outer, inner, fused):
                extents[fused] = simplify(extents[outer] * extents[inner])
            case Align(parent, aligned, multiple):
                extents[aligned] = simplify(
                    extents[parent] + (shift if isinstance(shift, Const) else multiple - 1)
                )
    return extents


def values_up(
    relations: Sequence[Relation],
    extents: Mapping[Axis, Expr],
    leaves: Mapping[Axis, Expr],
    shift: Expr = ZERO,
) -> tuple[dict[Axis, Expr], dict[Expr, Axis]]:
    """Return the value of every axis, and the guards that keep an axis within its extent.

    ``leaves`` may also hold other axes, whose values then stand in for those of their descendants.
    """
    values = dict(leaves)
    guards: dict[Expr, Axis] = {}
    for relation in reversed(relations):
        match relation:
            case Split(parent, outer, inner):
                values.setdefault(parent, values[outer] * extents[inner] + values[inner])
            case Fuse(outer, inner, fused):
                # A remainder would wrap in the idle iterations, and a region would then cover the whole axis.
                is_lone = extents[outer] is ONE
                values.setdefault(outer, ZERO if is_lone else values[fused] // extents[inner])
                values.setdefault(inner, values[fused] if is_lone else values[fused] % extents[inner])
                continue
            case Align(parent, aligned):
                values.setdefault(parent, values[aligned] - shift)
                guards[values[parent] >= 0] = parent
        guards[values[parent] < extents[parent]] = parent
    return values, guards


def values_down(
    relations: Sequence[Relation],
    extents: Mapping[Axis, Expr],
    roots: Mapping[Axis, Expr],
    shift: Expr = ZERO,
) -> dict[Axis, Expr]:
    """Invert ``values_up``: return the iteration of each loop that visits the point ``roots``."""
    values = dict(roots)
    for relation in relations:
        if all(parent in values for parent in parents(relation)):
            match relation:
                case Split(parent, outer, inner):
                    values[outer], values[inner] = (
                        values[parent] // extents[inner],
                        values[parent] % extents[inner],
                    )
                case Fuse(outer, inner, fused):
                    values[fused] = values[outer] * extents[inner] + values[inner]
                case Align(parent, aligned):
                    values[aligned] = values[parent] + shift
    return values


def listed(axes: Sequence[Axis]) -> str:
    return f"[{', '.join(axis.name for axis in axes)}]"
