"""Bound inference: the region that each stage computes, and so the extent of every loop.

Readers go first. A stage inside a loop computes a box around what one iteration reads. The box has
the same extents in every iteration, and guards cut it to the tensor. Through a reshape, the reads may run
from the end of one row into the next, and no box is tight. The stage then computes just that run.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tedsl.analysis.footprint import Reach, Region, enclosing_region, unflattened
from tedsl.codegen.lower.placement import Conflict, Loop, Nest, Nests, ShortLoop, Tile, Unread
from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, ZERO, Address, Axis, Const, Expr, Has, Read, Var
from tedsl.ir.facts import Facts
from tedsl.ir.interval import Interval
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Buffer, LoopKind
from tedsl.ir.walk import reads, substitute_all
from tedsl.lang.steps import axis_at, first_values
from tedsl.lang.tensor import ComputeOp, Operation, ScanOp, SortOp, Tensor
from tedsl.schedules import legality
from tedsl.schedules.intrinsics import DotProduct
from tedsl.schedules.relations import Align, descendants, extents_down, values_down, values_up

Use = tuple[Nest, Read | None]
"""A reader and its read. A scan or a scatter uses the tensors that it is made of without one."""


def infer_bounds(nests: Nests, whole: Collection[Operation], addresses: Mapping[Tensor, Buffer]) -> None:
    """Fill in ``nests``, given producers first.

    Stages in ``whole`` must write every element. A loop aligned to a tensor of ``addresses`` takes
    that buffer's address into account.
    """
    uses: dict[Operation, list[Use]] = {op: [] for op in nests}
    joined = ((op, nest.stage.placement) for op, nest in nests.items())
    sharing = {each for op, place in joined if place and place.shares_loops for each in (op, place.host)}
    for op, nest in reversed(list(nests.items())):
        stage = nest.stage
        if isinstance(stage.op, SortOp) and nest.outer:
            _bound_sort(nest, uses[op])
        else:
            _bound(nest, uses[op], addresses, op in whole or op in sharing)
        nest.is_argument = op in whole
        if nest.is_argument and nest.outer:
            _write_once(nest, uses[op], nests)
        nest.reads = reads(nest.expressions)
        for read in nest.reads:
            uses.get(read.tensor.op, []).append((nest, read))
        for part in (*first_values(stage.op), *(stage.op.update if isinstance(stage.op, ScanOp) else ())):
            uses[part.op].append((nest, None))


def _bound(nest: Nest, uses: Sequence[Use], addresses: Mapping[Tensor, Buffer], needs_box: bool) -> None:
    stage = nest.stage
    roots = stage.roots()
    nest.starts = {axis: axis.dom.min for axis in roots}
    partial: set[Axis] = set()
    if nest.outer:
        reaches = _reaches(nest, uses)
        around = {loop.variable for loop in nest.outer}
        for axis, region in _regions(nest, uses, reaches):
            if region and not (nest.is_widened and around.isdisjoint(region.start.free)):
                nest.starts[axis], roots[axis] = region
                partial.add(axis)
                if isinstance(stage.op, ScanOp):
                    nest.tiles[axis].append(
                        Tile(region.start, simplify(region.start + region.extent), len(nest.outer))
                    )
        if not needs_box and (run := _run(nest, uses, reaches, roots)):
            nest.merged, (start, length) = run
            *leading, last = (stage.op.axis[k] for k in nest.merged)
            nest.starts |= dict.fromkeys(leading, ZERO) | {last: start}
            roots |= dict.fromkeys(leading, ONE) | {last: length}
            partial.update((*leading, last))
    leaves = nest.variables
    nest.shift = _shift(nest, roots, leaves, addresses)
    nest.extents = extents_down(stage.relations, roots, nest.shift)

    facts = facts_inside(nest.outer)
    idle: dict[Expr, Axis] = {}
    for leaf, loop in zip(stage.leaves, nest.loops, strict=True):
        if loop.facts is None:
            loop.extent = nest.extents[leaf]
            if loop.extent is ONE and leaf.kind == "spatial" and _has_own_copy(nest, loop.thread):
                loop.kind, loop.thread = LoopKind.SERIAL, None
            loop.facts = facts.within(loop.variable, ZERO, loop.extent)
        elif loop.extent is not (needed := nest.extents[leaf]):
            # The leader's readers may need more of the axis than this stage's do. It sits the rest out.
            if leaf.kind != "spatial" or nest.merged or not Facts().proves(needed <= loop.extent):
                raise ShortLoop(
                    stage, f"it needs {needed} iterations of a shared loop that has {loop.extent}"
                )
            idle[loop.variable < needed] = leaf
        facts = loop.facts

    values, limits = values_up(stage.relations, nest.extents, leaves, nest.shift)
    limits |= idle
    nest.point = _point(nest, values)
    for axis in stage.op.axis:
        if axis in partial:
            limits |= dict.fromkeys((nest.point[axis] >= 0, nest.point[axis] < axis.extent), axis)
        for tile in nest.tiles.get(axis, ()):
            limits |= dict.fromkeys((nest.point[axis] >= tile.start, nest.point[axis] < tile.end), axis)
    nest.guards = {simplify(guard, facts): axis.kind for guard, axis in limits.items()}
    nest.guards.pop(TRUE, None)
    for guard, kind in list(nest.guards.items()) if len(nest.guards) > 1 else ():
        others = [other for other in nest.guards if other is not guard and nest.guards[other] == kind]
        if others and facts.assuming(fold.conjunction(others)).proves(guard):
            del nest.guards[guard]
    nest.facts = facts.assuming(fold.conjunction(nest.guards))


def _bound_sort(nest: Nest, uses: Sequence[Use]) -> None:
    """A sort in a loop takes a box of whole rows, and starts its own threads or kernels."""
    if any(loop.kind is not LoopKind.SERIAL or loop.is_virtual for loop in nest.outer):
        raise Conflict(nest.stage, "a sort starts its own threads, so the loops around it must be serial")
    op, reaches = nest.stage.op, _reaches(nest, uses)
    assert isinstance(op, SortOp)
    nest.facts = facts_inside(nest.outer)
    for k, axis in enumerate(op.result_axes[:-1]):
        parts = [None if read is None else reaches[reader].covers(read.indices[k]) for reader, read in uses]
        region = _enclosing(nest, parts, axis.extent)
        if region and not nest.facts.proves(region.start >= 0):
            raise Conflict(nest.stage, "that loop may read from before its first row")
        nest.starts[axis], nest.extents[axis] = region or (ZERO, axis.extent)


def _point(nest: Nest, offsets: Mapping[Axis, Expr]) -> dict[Axis, Expr]:
    """Return the value of each axis, given how far it is from the start of the region."""
    point = {axis: start + offsets[axis] for axis, start in nest.starts.items()}
    if axes := [nest.stage.op.axis[k] for k in nest.merged]:
        point.update(zip(axes, unflattened(point[axes[-1]], [axis.extent for axis in axes]), strict=True))
    return point


def _has_own_copy(nest: Nest, tag: str | None) -> bool:
    """Whether the threads along ``tag`` do not share the stage's memory, so that each must fill its own."""
    in_kernel = tag is not None and any(loop.thread for loop in nest.outer)
    return in_kernel and (nest.scope == "local" or (nest.scope == "shared" and "threadIdx" not in str(tag)))


def facts_inside(loops: Sequence[Loop]) -> Facts:
    facts = loops[-1].facts if loops else None
    return facts or Facts()


def _reaches(nest: Nest, uses: Sequence[Use]) -> dict[Nest, Reach]:
    """Return where each reader goes in one iteration of the loop that ``nest`` is computed at."""
    stage, depth = nest.stage, len(nest.outer)
    if not uses:
        raise (Conflict if nest.is_argument else Unread)(stage, "nothing in that loop reads it")
    readers = dict.fromkeys(reader for reader, _ in uses)
    for reader in readers:
        if len(reader.path) < depth or reader.path[depth - 1] is not nest.outer[-1]:
            raise Conflict(stage, f"{reader.stage.name!r} reads it outside that loop")
    looping = (reader for reader in readers if not isinstance(reader.stage.op, SortOp))
    return {reader: _reach(reader, (*_spread(nest), *reader.path[depth:])) for reader in looping}


def _spread(nest: Nest) -> list[Loop]:
    """Shared memory serves every thread of the block at once, and warp memory those along threadIdx.x."""
    loops = (loop for loop in nest.outer if nest.scope == "shared" and loop.shares_memory)
    return [loop for loop in loops if not (nest.stage.per_warp and loop.separates_warps)]


def _regions(
    nest: Nest, uses: Sequence[Use], reaches: Mapping[Nest, Reach]
) -> Iterator[tuple[Axis, Region | None]]:
    """Yield each axis along which parts can be computed, with its region, or None for all of it."""
    stage, spread = nest.stage, _spread(nest)
    sort = uses[0][0]
    if isinstance(sort.stage.op, SortOp):
        for own, rows in zip(stage.op.axis, sort.stage.op.result_axes[:-1], strict=False):
            yield own, Region(sort.starts[rows], sort.extents[rows])
        return
    for dimension in range(len(stage.op.shape)):
        if (axis := axis_at(stage.op, dimension)) is None:
            continue
        indices = dict.fromkeys((reader, _index(nest, reader, read, dimension)) for reader, read in uses)
        found = [None if index is None else reaches[reader].covers(index) for reader, index in indices]
        shared = {loop.variable for loop in spread}
        tiles = _tiles(nest, dict(zip(indices, found, strict=True)))
        around = (tile for tile in tiles if tile.depth <= len(nest.outer))
        nest.tiles[axis] = [tile for tile in around if shared.isdisjoint(tile.start.free | tile.end.free)]
        # The readers keep to the tile, however far past it their loops count.
        own = [
            Interval(tile.start, tile.end - 1) for tile in nest.tiles[axis] if tile.depth == len(nest.outer)
        ]
        found = [own[-1]] if own else found
        yield axis, _enclosing(nest, found, None if nest.has_whole_tiles else axis.extent)


def _enclosing(nest: Nest, parts: Sequence[Interval | None], whole: Expr | None) -> Region | None:
    return enclosing_region(parts, whole, [loop.variable for loop in nest.outer], facts_inside(nest.outer))


def _run(
    nest: Nest, uses: Sequence[Use], reaches: Mapping[Nest, Reach], box: Mapping[Axis, Expr]
) -> tuple[range, Region] | None:
    """Return the dimensions along which the reads cover a run of elements much smaller than their box."""
    stage, accesses = nest.stage, [(reaches[reader], read) for reader, read in uses if read is not None]
    fixed = any(loop.thread or loop.kind is LoopKind.UNROLLED for loop in nest.loops)
    laid_out = stage.storage_order or stage.alignments or any(isinstance(r, Align) for r in stage.relations)
    if (
        not isinstance(stage.op, ComputeOp)
        or len(accesses) < len(uses)
        or stage.scan
        or any(nest.tiles.values())
    ):
        return None
    if fixed or laid_out or stage.intrinsic or nest.has_whole_tiles:
        return None
    axes, found = stage.op.axis, None
    for last in reversed(range(1, len(axes))):
        if not any(reach.wraps(read.indices[last]) for reach, read in accesses):
            continue
        for first in reversed(range(last)):
            if box[axes[first + 1]] is not axes[first + 1].extent:
                break
            merged = axes[first : last + 1]
            extents = [axis.extent for axis in merged]
            parts = [reach.covers_flat(read.indices[first : last + 1], extents) for reach, read in accesses]
            region, volume = _enclosing(nest, parts, None), fold.product(box[axis] for axis in merged)
            if region and isinstance(region.extent, Const) and (2 * volume < 3 * region.extent) is not TRUE:
                found = range(first, last + 1), region
                if box[axes[first]] is not axes[first].extent:
                    break
        if found:
            return found
    return None


def _tiles(nest: Nest, covered: Mapping[tuple[Nest, Any], Interval | None]) -> list[Tile]:
    """Return the tiles that a scan sets for its updates, or else those that all the readers keep to."""
    for (reader, index), part in covered.items():
        if _is_update(nest, reader) and index in reader.point and index.kind == "spatial" and part:
            own = Tile(simplify(part.first), simplify(part.last + 1), len(nest.outer))
            return [*reader.tiles.get(index, ()), own]
    first, *others = (reader.tiles.get(index, []) for reader, index in covered)
    return [tile for tile in first if all(map(tile.is_among, others))]


def _is_update(producer: Nest, reader: Nest) -> bool:
    op = reader.stage.op
    return isinstance(op, ScanOp) and any(each.op is producer.stage.origin_op for each in op.update)


def _reach(reader: Nest, loops: Sequence[Loop]) -> Reach:
    """An axis whose loops all run covers just its region, however far past the end they count."""
    stage, facts = reader.stage, facts_inside(reader.path)
    running = [loop.variable for loop in loops]
    own = dict(zip(stage.leaves, reader.loops, strict=True))
    fixed = {leaf for leaf, loop in own.items() if loop not in loops}
    given: dict[Axis, Expr] = {leaf: loop.variable for leaf, loop in own.items()}
    # An instruction reads whole tiles, also where the tensor ends.
    overruns = isinstance(stage.intrinsic, DotProduct)
    for axis, extent in reader.extents.items():
        # The idle iterations of a scan must stay outside the tensor, or they would repeat a step.
        if extent is ONE and not isinstance(stage.op, ScanOp):
            given[axis] = ZERO
        elif not overruns and axis not in own and fixed.isdisjoint(descendants(stage.relations, (axis,))):
            given[axis] = offset = Var(axis.name)
            running.append(offset)
            facts = facts.within(offset, ZERO, extent)
    values, _ = values_up(stage.relations, reader.extents, given, reader.shift)
    return Reach(_point(reader, values), running, facts, {} if overruns else reader.guards)


def _index(producer: Nest, reader: Nest, read: Read | None, dimension: int) -> Expr | None:
    if read is not None:
        return read.indices[dimension]
    op = reader.stage.op
    return (
        op.scan_axis if _is_update(producer, reader) and dimension == op.dimension else axis_at(op, dimension)
    )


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
        or parent.place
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
