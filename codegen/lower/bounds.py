"""Bound inference: the region that each stage computes, and so the extent of every loop.

Readers go first. A stage inside a loop computes a box around what one iteration reads. The box has
the same extents in every iteration, and guards cut it to the tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tedsl.codegen.lower.placement import Conflict, Loop, Nest, Nests
from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, ZERO, Address, Axis, Expr, Has, Read, Var
from tedsl.ir.facts import Facts
from tedsl.ir.interval import Interval, constant_upper_bound, interval, union
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Buffer, LoopKind
from tedsl.ir.walk import reads, substitute, substitute_all
from tedsl.lang.steps import axis_at, first_values
from tedsl.lang.tensor import Operation, ScanOp, Tensor
from tedsl.schedules import legality
from tedsl.schedules.relations import Align, descendants, extents_down, values_down, values_up

Use = tuple[Nest, Read | None]
"""A reader and its read. A scan or a scatter uses the tensors that it is made of without one."""


def infer_bounds(nests: Nests, whole: Collection[Operation], addresses: Mapping[Tensor, Buffer]) -> None:
    """Fill in ``nests``, given producers first.

    Stages in ``whole`` must write every element. A loop aligned to a tensor of ``addresses`` takes
    that buffer's address into account.
    """
    uses: dict[Operation, list[Use]] = {op: [] for op in nests}
    for op, nest in reversed(list(nests.items())):
        stage = nest.stage
        _bound(nest, uses[op], addresses)
        nest.is_argument = op in whole
        if nest.is_argument and nest.outer:
            _write_once(nest, uses[op], nests)
        nest.reads = reads(nest.expressions)
        for read in nest.reads:
            uses.get(read.tensor.op, []).append((nest, read))
        for part in (*first_values(stage.op), *(stage.op.update if isinstance(stage.op, ScanOp) else ())):
            uses[part.op].append((nest, None))


def _bound(nest: Nest, uses: Sequence[Use], addresses: Mapping[Tensor, Buffer]) -> None:
    stage = nest.stage
    roots = stage.roots()
    nest.starts = {axis: axis.dom.min for axis in roots}
    partial: set[Axis] = set()
    if nest.outer:
        for axis, region in _regions(nest, uses):
            if region:
                nest.starts[axis], roots[axis] = region
                partial.add(axis)
                if isinstance(stage.op, ScanOp):
                    nest.ends[axis].append(simplify(sum(region)))
    leaves = nest.variables
    nest.shift = _shift(nest, roots, leaves, addresses)
    nest.extents = extents_down(stage.relations, roots, nest.shift)

    facts = facts_inside(nest.outer)
    for leaf, loop in zip(stage.leaves, nest.loops, strict=True):
        if loop.facts is None:
            loop.extent = nest.extents[leaf]
            if loop.extent is ONE and leaf.kind == "spatial" and _has_own_copy(nest, loop.thread):
                loop.kind, loop.thread = LoopKind.SERIAL, None
            loop.facts = facts.within(loop.variable, ZERO, loop.extent)
        elif loop.extent is not nest.extents[leaf]:
            raise Conflict(
                stage, f"it needs {nest.extents[leaf]} iterations of a shared loop that has {loop.extent}"
            )
        facts = loop.facts

    values, limits = values_up(stage.relations, nest.extents, leaves, nest.shift)
    nest.point = {axis: nest.starts[axis] + values[axis] for axis in roots}
    for axis in stage.op.axis:
        if axis in partial:
            limits |= dict.fromkeys((nest.point[axis] >= 0, nest.point[axis] < axis.extent), axis)
        limits |= {nest.point[axis] < end: axis for end in nest.ends.get(axis, ())}
    nest.guards = {simplify(guard, facts): axis.kind for guard, axis in limits.items()}
    nest.guards.pop(TRUE, None)
    for guard, kind in list(nest.guards.items()) if len(nest.guards) > 1 else ():
        others = [other for other in nest.guards if other is not guard and nest.guards[other] == kind]
        if others and facts.assuming(fold.conjunction(others)).proves(guard):
            del nest.guards[guard]
    nest.facts = facts.assuming(fold.conjunction(nest.guards))


def _has_own_copy(nest: Nest, tag: str | None) -> bool:
    """Whether the threads along ``tag`` do not share the stage's memory, so that each must fill its own."""
    in_kernel = tag is not None and any(loop.thread for loop in nest.outer)
    return in_kernel and (nest.scope == "local" or (nest.scope == "shared" and "threadIdx" not in str(tag)))


def facts_inside(loops: Sequence[Loop]) -> Facts:
    facts = loops[-1].facts if loops else None
    return facts or Facts()


def _regions(nest: Nest, uses: Sequence[Use]) -> Iterator[tuple[Axis, tuple[Expr, Expr] | None]]:
    """Yield each axis along which parts can be computed, with its start and extent, or None for all of it."""
    stage, depth = nest.stage, len(nest.outer)
    if not uses:
        raise Conflict(stage, "nothing in that loop reads it")
    for reader, _ in uses:
        if len(reader.path) < depth or reader.path[depth - 1] is not nest.outer[-1]:
            raise Conflict(stage, f"{reader.stage.name!r} reads it outside that loop")
    facts = facts_inside(nest.outer)
    # Shared memory serves every thread of the block at once.
    spread = [loop for loop in nest.outer if nest.scope == "shared" and loop.shares_memory]
    readers = dict.fromkeys(reader for reader, _ in uses)
    footprints = {reader: _footprint(reader, (*spread, *reader.path[depth:])) for reader in readers}
    for dimension in range(len(stage.op.shape)):
        if (axis := axis_at(stage.op, dimension)) is None:
            continue
        indices = dict.fromkeys((reader, _index(nest, reader, read, dimension)) for reader, read in uses)
        found = [None if index is None else footprints[reader].covers(index) for reader, index in indices]
        ends = _ends(nest, dict(zip(indices, found, strict=True)))
        nest.ends[axis] = [end for end in ends if end.free.isdisjoint(loop.variable for loop in spread)]
        known = [each for each in found if each is not None]
        if len(known) < len(found):
            yield axis, None
        else:
            covered = functools.reduce(lambda a, b: union(a, b, facts), known)
            yield axis, _box(covered, None if nest.has_whole_tiles else axis.extent, nest.outer, facts)


def _ends(nest: Nest, covered: Mapping[tuple[Nest, Any], Interval | None]) -> list[Expr]:
    """Return the ends that a scan sets for its updates, or else those that all the readers keep to."""
    for (reader, index), part in covered.items():
        if _is_update(nest, reader) and index in reader.point and index.kind == "spatial" and part:
            return [*reader.ends.get(index, ()), simplify(part.last + 1)]
    first, *others = (reader.ends.get(index, []) for reader, index in covered)
    return [end for end in first if all(end in set(each) for each in others)]


def _is_update(producer: Nest, reader: Nest) -> bool:
    op = reader.stage.op
    return isinstance(op, ScanOp) and any(each.op is producer.stage.origin_op for each in op.update)


class _Footprint(NamedTuple):
    """Where a reader's axes go while some of its loops run."""

    point: dict[Axis, Expr]
    running: list[Var]
    facts: Facts
    guards: Collection[Expr]

    def covers(self, index: Expr) -> Interval | None:
        facts = self.facts
        if index.has & Has.CHECKED:
            # Where the reader runs at all, the check may be sure to pass.
            facts = facts.assuming(
                fold.conjunction(g for g in self.guards if g.free.isdisjoint(self.running))
            )
        return interval(simplify(substitute(index, self.point), self.facts), self.running, facts)


def _footprint(reader: Nest, loops: Sequence[Loop]) -> _Footprint:
    """An axis whose loops all run covers just its region, however far past the end they count."""
    stage, facts = reader.stage, facts_inside(reader.path)
    running = [loop.variable for loop in loops]
    own = dict(zip(stage.leaves, reader.loops, strict=True))
    fixed = {leaf for leaf, loop in own.items() if loop not in loops}
    given: dict[Axis, Expr] = {leaf: loop.variable for leaf, loop in own.items()}
    for axis, extent in reader.extents.items():
        # The idle iterations of a scan must stay outside the tensor, or they would repeat a step.
        if extent is ONE and not isinstance(stage.op, ScanOp):
            given[axis] = ZERO
        elif axis not in own and fixed.isdisjoint(descendants(stage.relations, (axis,))):
            given[axis] = offset = Var(axis.name)
            running.append(offset)
            facts = facts.within(offset, ZERO, extent)
    values, _ = values_up(stage.relations, reader.extents, given, reader.shift)
    point = {axis: start + values[axis] for axis, start in reader.starts.items()}
    return _Footprint(point, running, facts, reader.guards)


def _index(producer: Nest, reader: Nest, read: Read | None, dimension: int) -> Expr | None:
    if read is not None:
        return read.indices[dimension]
    op = reader.stage.op
    return (
        op.scan_axis if _is_update(producer, reader) and dimension == op.dimension else axis_at(op, dimension)
    )


def _box(
    covered: Interval, whole: Expr | None, outer: Sequence[Loop], facts: Facts
) -> tuple[Expr, Expr] | None:
    start = simplify(covered.first, facts)
    length = simplify(covered.last - covered.first + 1, facts)
    if length.has & Has.AXIS:
        bound = constant_upper_bound(length, facts)
        if bound is not None:
            length = fold.index(bound)
        elif widest := interval(length, [loop.variable for loop in outer], facts):
            length = widest.last
        else:
            return None
    length = simplify(fold.maximum(length, 0))
    # A single step stays one even when it is all there is: a scan must not run ahead.
    if whole is not None and (length is not ONE or start is ZERO) and Facts().proves(length >= whole):
        return None
    return start, length


def _shift(
    nest: Nest, roots: Mapping[Axis, Expr], leaves: Mapping[Axis, Expr], addresses: Mapping[Tensor, Buffer]
) -> Expr:
    """Return how far before its first element an aligned loop starts."""
    stage = nest.stage
    relation = next((each for each in stage.relations if isinstance(each, Align)), None)
    if relation is None:
        return ZERO
    tensor = relation.tensor
    own = [Read(tensor, stage.op.axis)] if tensor.op is stage.origin_op else []
    accesses = [read for read in (*own, *reads(nest.expressions)) if read.tensor is tensor]
    access = next(
        (read for read in accesses if not any(i.has & (Has.READ | Has.CHECKED) for i in read.indices)), None
    )
    if access is None:
        return ZERO
    # The shift may depend on any loop but the aligned ones, and for an element's place, on no reduction.
    aligned = descendants(stage.relations, (relation.aligned,))
    still = {
        leaf: ZERO if leaf in aligned or leaf.kind == "reduce" else value for leaf, value in leaves.items()
    }
    values, _ = values_up(stage.relations, extents_down(stage.relations, roots), still)
    indices = substitute_all(access.indices, {axis: nest.starts[axis] + values[axis] for axis in roots})
    offset = Buffer("", tensor.dtype, tuple(map(fold.index, tensor.shape))).offset(indices)
    # The order of a reduction must not depend on where an array happens to lie.
    if tensor in addresses and relation.parent.kind == "spatial":
        offset = offset + Address(addresses[tensor])
    return simplify(offset % relation.multiple)


def _write_once(nest: Nest, uses: Sequence[Use], nests: Nests) -> None:
    """Limit an output that is computed in a loop to the elements that belong to the iteration."""
    place = nest.place
    parent = nests[place.host] if place else None
    direct = [read for _, read in uses if read is not None]
    if (
        place is None
        or parent is None
        or parent.stage.placement
        or parent.stage.scan
        or any(reader is not parent for reader, read in uses if read is not None)
        or not legality.reads_each_once(parent.stage, place.depth, direct, nest.stage.op.axis)
    ):
        raise Conflict(
            nest.stage, "it is an output, and that loop's iterations do not each read their own part of it"
        )
    pairs = zip(direct[0].indices, nest.stage.op.axis, strict=True)
    roots = {index: nest.point[axis] for index, axis in pairs if isinstance(index, Axis)}
    values = values_down(parent.stage.relations, parent.extents, roots)
    for leaf, loop in zip(parent.stage.leaves, nest.outer, strict=False):
        if (guard := simplify(values[leaf] == loop.variable, nest.facts)) is not TRUE:
            nest.guards[guard] = "spatial"
