"""The primitive ``pack``: store the parts of a stage's formula that depend on only some of its axes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import ONE, ZERO, Axis, Expr, Has, Range, Read, Reduce, Select
from tedsl.ir.facts import Facts
from tedsl.ir.paths import ALWAYS, paths_to
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import post_order, reads, rewrite_all, substitute_all
from tedsl.lang import tag
from tedsl.lang.declare import as_extent
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.schedules import legality
from tedsl.schedules.inlining import expanded
from tedsl.schedules.relations import Fuse, Split, descendants, extents_down, listed, values_down
from tedsl.schedules.stage import Stage


def operands_over(formula: Sequence[Expr], own: Collection[Axis], axes: Collection[Expr]) -> list[Expr]:
    """Return the largest parts of ``formula`` that read memory, and use just ``axes`` of all ``own``.

    A part that checks an index counts only if no condition stands before it: a copy would make every check.
    """
    varying = frozenset(axis for axis in own if axis.extent is not ONE)
    wanted = varying.intersection(axes)
    checks = any(root.has & Has.CHECKED for root in formula)
    paths = paths_to(formula, lambda node: node.has & Has.CHECKED) if checks else {}
    # A choice between equal values is there for its check alone, and would fold away without it.
    kept = {node.condition for node in paths if isinstance(node, Select) and node.then is node.otherwise}
    found = []

    def enter(node: Expr) -> bool:
        if not node.has & Has.READ or node in kept:
            return False
        if isinstance(node, Reduce):
            return True
        if node.free & varying == wanted and node.dtype != INDEX and paths.get(node, [ALWAYS]) == [ALWAYS]:
            found.append(node)
            return False
        return node.free >= wanted

    post_order(formula, enter)
    return found


def pack(stage: Stage, axes: Any, scope: Any, which: Any) -> tuple[Tensor, ...]:
    schedule, op = stage._schedule, stage.op
    stage._require_loops("pack")
    if not isinstance(op, ComputeOp):
        stage._refuse("pack", "it is a scan or a scatter; use s.cache_read")
    scope = legality.check_scope(stage, scope, "pack")
    own = (*op.axis, *op.reduce_axis)
    known = descendants(stage._relations, own)
    given = list(axes) if isinstance(axes, list | tuple) else [axes]
    if not given or not all(isinstance(axis, Axis) and axis in known for axis in given):
        stage._refuse("pack", f"give some of its axes, {listed(own)}, or loops that were made from them")
    extents = extents_down(stage._relations, stage._space().roots())
    fresh = tuple(Axis(axis.name, Range(ZERO, extents[axis])) for axis in given)
    values, guards = _determined(stage, extents, dict(zip(given, fresh, strict=True)))
    roots = [axis for axis in own if axis in values]
    position = values_down(stage._relations, extents, {axis: axis - axis.dom.min for axis in roots})
    overlap = any(len(descendants(stage._relations, (axis,)).intersection(given)) > 1 for axis in given)
    if overlap or len(set(given)) < len(given) or not all(axis in position for axis in given):
        stage._refuse("pack", f"{listed(given)} must cover whole axes once: give both halves of a split")

    formula = expanded(stage)
    parts = _chosen(stage, formula, roots, which)
    paths = paths_to(formula, lambda node: node.has & Has.READ)
    domain, facts = Facts().over(own), Facts().over(fresh)
    safe = [part if paths[part] == [ALWAYS] else _safe_everywhere(part, domain) for part in parts]
    point = {axis: simplify(values.get(axis, ZERO) + axis.dom.min, facts) for axis in own}
    inside = simplify(fold.conjunction(guards), facts)
    body = tuple(fold.select(inside, x, fold.const(0, x.dtype)) for x in substitute_all(safe, point))
    name = f"{reads(parts)[-1].tensor.name}.packed"
    packed = ComputeOp(
        name=name,
        shape=tuple(as_extent(axis.extent, name) for axis in fresh),
        dtypes=tuple(value.dtype for value in body),
        tag=tag.INJECTIVE,
        location=op.location,
        axis=fresh,
        body=body,
    )
    added = schedule._add(packed)
    added._scope = scope
    # A read such as x[t - 1] is safe only in the steps that run.
    if stage._scan and (
        any(schedule[read.tensor]._scan for read in reads(parts))
        or any(_safe_everywhere(part, domain) is not part for part in parts)
    ):
        added._scan = stage._scan
    indices = simplify_all([position[axis] for axis in given], domain)
    done: dict[Expr, Expr] = {
        x: Read(tensor, indices) for x, tensor in zip(parts, packed.outputs, strict=True)
    }
    schedule._redefine(stage, replace(op, body=rewrite_all(formula, None, lambda x: x.has & Has.READ, done)))
    return packed.outputs


def _determined(
    stage: Stage, extents: dict[Axis, Expr], given: dict[Axis, Expr]
) -> tuple[dict[Axis, Expr], list[Expr]]:
    """Return the value of each axis that follows from ``given``, and the tests that they lie in range."""
    values, guards = dict(given), []
    for relation in reversed(stage._relations):
        match relation:
            case Split(parent, outer, inner) if outer in values and inner in values:
                values[parent] = values[outer] * extents[inner] + values[inner]
                guards.append(values[parent] < extents[parent])
            case Fuse(outer, inner, fused) if fused in values:
                values[outer], values[inner] = values[fused] // extents[inner], values[fused] % extents[inner]
    return values, guards


def _chosen(stage: Stage, formula: Sequence[Expr], roots: Sequence[Axis], which: Any) -> list[Expr]:
    own = frozenset((*stage.op.axis, *stage.op.reduce_axis))
    if which is None:
        parts = operands_over(formula, own, roots)
    else:
        found = reads(formula)
        if type(which) is not int or not 0 <= which < len(found):
            stage._refuse("pack", f"it has {len(found)} reads, which read= counts from 0, not {which!r}")
        read = found[which]
        used = [{axis for axis in each if axis.extent is not ONE} for each in (own & read.free, roots)]
        parts = [read] if used[0] == used[1] and not read.has & Has.CHECKED else []
    if not parts:
        stage._refuse("pack", f"nothing that it reads depends on just {listed(roots)}")
    return parts


def _safe_everywhere(value: Expr, domain: Facts) -> Expr:
    """The language guarantees a read only under the conditions that lead to it, so test its own bounds."""

    def guard(node: Expr) -> Expr | None:
        if not isinstance(node, Read):
            return None
        pairs = zip(node.indices, node.tensor.shape, strict=True)
        tests = [test for index, extent in pairs for test in (index >= 0, index < extent)]
        doubtful = [test for test in tests if not domain.proves(simplify(test, domain))]
        return fold.select(fold.conjunction(doubtful), node, fold.const(0, node.dtype))

    return rewrite_all((value,), guard, lambda node: node.has & Has.READ)[0]
