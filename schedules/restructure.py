"""The primitives that add a stage: ``cache_read``, ``cache_write``, ``rfactor`` and ``rematerialize``.

A stage keeps the tensors that others read, and gets a new definition. No read needs checking again:
each new stage reads what the old one did, or a whole tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tedsl.ir import fold
from tedsl.ir.expr import TRUE, ZERO, Axis, Expr, Has, Range, Read, Reduce
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import reads, rewrite_all, substitute_all
from tedsl.lang import tag
from tedsl.lang.compute import spatial_axes
from tedsl.lang.declare import as_extent
from tedsl.lang.tensor import ComputeOp, LoopOp, ScanOp, ScatterOp, Tensor
from tedsl.schedules import legality
from tedsl.schedules.inlining import expanded
from tedsl.schedules.relations import Align, extents_down, parents, values_up
from tedsl.schedules.reshaping import check_unshared, user_of
from tedsl.schedules.stage import Stage


def _new_op(like: Stage, suffix: str, axes: Sequence[Axis], body: Sequence[Expr], kind: str) -> ComputeOp:
    name = f"{like.origin_op.name}.{suffix}"
    return ComputeOp(
        name=name,
        shape=tuple(as_extent(axis.extent, name) for axis in axes),
        dtypes=tuple(value.dtype for value in body),
        tag=kind,
        location=like.origin_op.location,
        axis=tuple(axes),
        body=tuple(body),
    )


def cache_read(source: Stage, tensor: Tensor, scope: Any, readers: Sequence[Stage], which: Any) -> Tensor:
    schedule = source._schedule
    scope = legality.check_scope(source, scope, "cache_read")
    if not readers:
        source._refuse("cache_read", "name at least one reader")
    formulas = {reader: _reading(reader, tensor) for reader in readers}
    for reader, roots in formulas.items():
        if isinstance(reader.op, ScanOp) or all(read.tensor is not tensor for read in reads(roots)):
            actual = ", ".join(repr(each.name) for each in schedule._readers(source)) or "nothing"
            source._refuse("cache_read", f"{reader.name!r} does not read it; it is read by {actual}")
        count = len(reads_of(reader, tensor))
        if which is not None and (type(which) is not int or not 0 <= which < count):
            reason = f"{reader.name!r} reads it in {count} ways, so read= is from 0 to {count - 1}"
            source._refuse("cache_read", f"{reason}, not {which!r}")
    axes = spatial_axes(tensor.shape)
    cache = _new_op(source, scope, axes, (Read(tensor, axes),), tag.ELEMWISE).output(0)
    stage = schedule._add(cache.op)
    stage._scope, stage._scan = scope, source._scan

    def redirect(node: Expr) -> Expr | None:
        return Read(cache, node.indices) if isinstance(node, Read) and node.tensor is tensor else None

    for reader, roots in formulas.items():
        if which is None:
            new = rewrite_all(roots, redirect, lambda node: node.has & Has.READ)
        else:
            chosen = reads_of(reader, tensor)[which]
            new = rewrite_all(
                roots, None, lambda node: node.has & Has.READ, {chosen: Read(cache, chosen.indices)}
            )
        _give_formula(reader, new)
    return cache


def _give_formula(stage: Stage, new: tuple[Expr, ...]) -> None:
    if isinstance(stage.op, ScatterOp):
        stage._schedule._redefine(stage, replace(stage.op, where=new[0], value=new[1], indices=new[2:]))
    else:
        stage._schedule._redefine(stage, replace(stage.op, body=new))


def rematerialize(source: Stage, readers: Sequence[Stage]) -> tuple[Tensor, ...]:
    source._require_loops("rematerialize", inlined_too=True)
    op, schedule = source.op, source._schedule
    if not isinstance(op, ComputeOp):
        source._refuse("rematerialize", "it is built up in place")
    if not readers:
        source._refuse("rematerialize", "name at least one reader")
    for reader in readers:
        if all(read.tensor.op is not source.origin_op for read in reader.op.reads):
            actual = ", ".join(repr(each.name) for each in schedule._readers(source)) or "nothing"
            source._refuse("rematerialize", f"{reader.name!r} does not read it; it is read by {actual}")
    fresh = _copies(op.axis)
    copy = _new_op(source, "again", list(fresh.values()), substitute_all(op.body, fresh), op.tag)
    added = schedule._add(copy)
    added._inlined, added._copy_of = source._inlined, source._copy_of or source
    added._scan = source._scan

    def redirect(node: Expr) -> Expr | None:
        if isinstance(node, Read) and node.tensor.op is source.origin_op:
            return Read(copy.output(node.tensor.value_index), node.indices)
        return None

    for reader in readers:
        _give_formula(reader, rewrite_all(reader.op.expressions, redirect, lambda node: node.has & Has.READ))
    return copy.outputs


def reads_of(reader: Stage, tensor: Tensor) -> list[Read]:
    """Return the different reads of ``tensor``, in the order in which ``cache_read`` counts them."""
    return [read for read in reads(_reading(reader, tensor)) if read.tensor is tensor]


def _reading(reader: Stage, tensor: Tensor) -> tuple[Expr, ...]:
    """Return the reader's expressions, with inlined stages written in if they read ``tensor``."""
    if not isinstance(reader.op, LoopOp):
        return ()
    stages, pending = reader._schedule._stages, [reader]
    inlined: set[Stage] = set()
    while pending:
        fresh = {
            each for read in pending.pop().op.reads if (each := stages[read.tensor.op])._inlined
        } - inlined
        inlined |= fresh
        pending += fresh
    through = any(read.tensor is tensor for stage in inlined for read in stage.op.reads)
    return expanded(reader) if through else reader.op.expressions


def _check_splittable(stage: Stage, primitive: str) -> ComputeOp:
    stage._require_loops(primitive)
    if not isinstance(stage.op, ComputeOp):
        stage._refuse(primitive, "it is a scan or a scatter, and is built up in place")
    for position, axis in enumerate(stage._leaves):
        if axis.kind == "reduce":
            check_unshared(stage, position, primitive)
            if user := user_of(stage, axis) or ("it has a pragma" if axis in stage._pragmas else None):
                stage._refuse(primitive, f"{user} at {axis.name}, which would move; {primitive} first")
    if stage._tensorized:
        stage._refuse(primitive, f"{stage._tensorized.axis.name} is tensorized; {primitive} first")
    if stage._predicate is not TRUE:
        stage._refuse(primitive, f"it has a store predicate; {primitive} first")
    return stage.op


def _hand_over(old: Stage, new: Stage, keep_relations: bool) -> None:
    """Move the reduction loops that ``new`` takes over, with their annotations."""
    reducing = [axis for axis in old._leaves if axis.kind == "reduce"]
    if keep_relations:
        new._relations = [relation for relation in old._relations if parents(relation)[0].kind == "reduce"]
        new._leaves = [*new.op.axis, *reducing]
    old._relations = [relation for relation in old._relations if parents(relation)[0].kind != "reduce"]
    old._leaves = [*(axis for axis in old._leaves if axis.kind != "reduce"), *old.op.reduce_axis]
    for axis in reducing:
        kind, thread = old._kinds.pop(axis, None), old._threads.pop(axis, None)
        if kind and axis in set(new._leaves):
            new._kinds[axis] = kind
            new._threads |= {axis: thread} if thread else {}
    new._scan = old._scan


def _copies(axes: Sequence[Axis]) -> dict[Axis, Axis]:
    return {axis: Axis(axis.name, axis.dom) for axis in axes}


def cache_write(stage: Stage, scope: Any) -> tuple[Tensor, ...]:
    op = _check_splittable(stage, "cache_write")
    scope = legality.check_scope(stage, scope, "cache_write")
    fresh = _copies(op.axis)
    cache = _new_op(stage, scope, list(fresh.values()), substitute_all(op.body, fresh), op.tag)
    added = stage._schedule._add(cache)
    added._scope = scope
    copy = tuple(Read(tensor, op.axis) for tensor in cache.outputs)
    stage._schedule._redefine(stage, replace(op, body=copy, tag=tag.ELEMWISE))
    _hand_over(stage, added, keep_relations=True)
    return cache.outputs


def rfactor(stage: Stage, axis: Axis, factor_axis: Any) -> tuple[Tensor, ...]:
    op = _check_splittable(stage, "rfactor")
    stage._position(axis, "rfactor")
    reduction = op.reduction
    if reduction is None or axis.kind != "reduce":
        stage._refuse("rfactor", f"{axis.name} is not a reduction axis")
    rank = len(op.axis) + 1
    if type(factor_axis) is not int or not -rank <= factor_axis < rank:
        stage._refuse("rfactor", f"factor_axis must be from {-rank} to {rank - 1}, not {factor_axis!r}")
    relations = [relation for relation in stage._relations if parents(relation)[0].kind == "reduce"]
    if any(isinstance(relation, Align) for relation in relations):
        stage._refuse("rfactor", "a reduction axis is aligned; rfactor first, and align the new stage")

    part = Axis(axis.name, Range(ZERO, axis.extent))
    rest = [leaf for leaf in stage._leaves if leaf.kind == "reduce" and leaf is not axis]
    extents = extents_down(relations, {root: root.extent for root in op.reduce_axis})
    values, guards = values_up(
        relations, extents, {axis: part} | {leaf: leaf - leaf.dom.min for leaf in rest}
    )
    fresh = _copies(op.axis)
    axes = list(fresh.values())
    axes.insert(factor_axis % rank, part)
    facts = Facts().over((*axes, *rest))
    point = fresh | {root: simplify(values[root] + root.dom.min, facts) for root in op.reduce_axis}
    where, *operands = substitute_all(reduction.operands, point)
    inside = simplify(fold.conjunction(guards), facts)
    where = fold.select(inside, where, False) if where.has & (Has.READ | Has.CHECKED) else inside & where
    indices = range(len(operands))
    partial = [Reduce(reduction.reducer, tuple(operands), tuple(rest), where, index) for index in indices]
    factored = _new_op(stage, "rf", axes, partial, tag.COMM_REDUCE)

    across = Axis(axis.name, Range(ZERO, axis.extent), "reduce")
    position: list[Expr] = list(op.axis)
    position.insert(factor_axis % rank, across)
    parts = tuple(Read(tensor, tuple(position)) for tensor in factored.outputs)
    body = tuple(Reduce(reduction.reducer, parts, (across,), TRUE, index) for index in indices)
    added = stage._schedule._add(factored)
    stage._schedule._redefine(stage, replace(op, body=body))
    _hand_over(stage, added, keep_relations=False)
    return factored.outputs
