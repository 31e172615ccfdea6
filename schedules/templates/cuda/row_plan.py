"""Decide how many threads share a row, and where they keep it between their passes over it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from tedsl.analysis.access import nonunit
from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size, working_dtype
from tedsl.ir.expr import Axis, Const, Expr, Has, Read
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import substitute_all
from tedsl.lang.tensor import Tensor
from tedsl.schedules.fusion.costs import estimate, is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.fusion.groups import Group
from tedsl.schedules.legality import is_movable
from tedsl.schedules.precision import stored_dtype
from tedsl.schedules.templates.cuda.machine import (
    BLOCK,
    WARP,
    access_lanes,
    is_foreseen,
    is_one_run,
    is_only_read,
    power_of_two,
    runs_along,
    threads_to_fill,
)
from tedsl.schedules.templates.request import Request
from tedsl.target import Target

SMALL_PRIVATE = 32
"""Elements that each thread can afford to compute and keep for itself."""
_REGISTER_BYTES = 256
"""Of a row, in one thread. More leaves too few threads on a multiprocessor to hide the memory's latency."""
_COLUMN_BYTES = 128
"""The same, where neighbouring threads take neighbouring rows."""
_MOST_THREADS = 512
_SHARED_RESERVE = 4 * 2**10
_VECTORS_PER_THREAD = 4
_SHORT_ROW = 64
_LEAST_SHARED_COLUMN = 16
"""Fewer terms take one thread less time than a barrier does."""

Scope: TypeAlias = Literal["local", "shared"] | None


class RowPlan(NamedTuple):
    """A row's elements go to ``blocks`` of a cluster, then to steps, ``threads`` and ``lanes``."""

    rows: int
    """In one block."""
    threads: int
    lanes: int = 1
    blocks: int = 1
    across: bool = False
    """Whether neighbouring rows, and not a row's own elements, are neighbours in memory."""
    scope: Scope = None
    """Where the row is held, if it is."""
    aligned: bool = False
    """Whether each loop along a row starts early, at the vector that holds its first element."""


class Source(NamedTuple):
    """A tensor from outside the group that several passes read, and the dimensions along its rows."""

    tensor: Tensor
    dimensions: list[int]
    readers: list[Node]


class RowShape:
    """How the members of a group walk a row."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.spread = {node: self._spread_axes(node) for node in group.rows}
        """The axes of each member that threads share."""
        self.model = self.spread[group.anchor]
        self.length = max(map(volume, self.spread.values()))
        self.kept = [node for node, axes in self.spread.items() if self._is_kept(node, axes)]
        """The members that only the group needs, and that have a value for each element of a row."""
        self.regular = all(self._is_regular(node) for node in group.rows)
        """Whether the threads can split every member alike, so that no element passes between them."""
        self.streams = {node: self._streams(node) for node in group.rows if self.spread[node]}
        self.sources = self._sources() if self.regular else []

    def _spread_axes(self, node: Node) -> list[Axis]:
        inner = self.group.inner(node)
        spatial = [axis for axis in inner if axis.kind == "spatial"]
        reduced = [axis for axis in inner if axis.kind == "reduce"]
        few = is_constant(spatial) and volume(spatial) <= min(SMALL_PRIVATE, volume(reduced))
        return reduced if not spatial or (reduced and few) else spatial

    def _is_kept(self, node: Node, axes: Sequence[Axis]) -> bool:
        return self.is_private(node) and bool(axes) and axes[0].kind == "spatial"

    def is_private(self, node: Node) -> bool:
        return self.group.is_internal(node) and is_movable(node.stage)

    def _is_regular(self, node: Node) -> bool:
        inner = self.group.inner(node)
        if not inner:
            return True
        alike = len(inner) == len(self.model) and all(
            own.extent is other.extent for own, other in zip(inner, self.model, strict=True)
        )
        in_step = node not in self.kept or all(self.group.same_element(each, node) for each in node.readers)
        return alike and in_step and len(inner) == len(self.spread[node])

    def _streams(self, node: Node) -> list[Read]:
        """Return the accesses that touch a new element in each iteration."""
        axes = (*self.group.rows[node], *self.spread[node])
        return [each for each in node.accesses() if each.free.issuperset(axes) and not _is_gather(each)]

    def in_common(self, node: Node, access: Read) -> tuple[Expr, ...]:
        """Return the indices of an access in the anchor's axes, so that members can be compared."""
        own = (*self.group.rows[node], *self.spread[node])
        theirs = (*self.group.rows[self.group.anchor], *self.model)
        units = {axis: axis.dom.min for axis in node.axes if not nonunit([axis])}
        return simplify_all(substitute_all(access.indices, units | dict(zip(own, theirs, strict=True))))

    def _sources(self) -> list[Source]:
        passes = self.group.passes()
        uses: dict[tuple[int, ...], tuple[Source, set[int]]] = {}
        for node, streams in self.streams.items():
            for read in streams:
                dimensions = _dimensions(read, self.spread[node])
                outside = any(
                    read in set(each) for source, each in node.reads.items() if source not in passes
                )
                if dimensions and outside and is_only_read(node, read):
                    key = (id(read.tensor), *map(id, self.in_common(node, read)))
                    source, seen = uses.setdefault(key, (Source(read.tensor, dimensions, []), set()))
                    source.readers.append(node)
                    seen.add(passes[node])
        return [source for source, seen in uses.values() if len(seen) > 1]

    def register_bytes(self) -> int:
        """Return what one element of a row takes in registers, which are free again after their last use.

        A half counts as a float, since the C compiler keeps what it has once widened.
        """
        passes = self.group.passes(self.kept)
        lives = [(-1, max(passes[node] for node in each.readers), each.tensor) for each in self.sources]
        for node in self.kept:
            last = max(passes[reader] for reader in node.readers)
            lives += [(passes[node], last, tensor) for tensor in node.stage.origin_op.outputs]
        return max(
            sum(
                byte_size(working_dtype(tensor.dtype)) for first, last, tensor in lives if first < now <= last
            )
            for now in range(max(passes.values()) + 1)
        )

    def shared_bytes(self) -> int:
        """Return what one element of a row takes in shared memory."""
        tensors = [each.tensor for each in self.sources]
        tensors += [tensor for node in self.kept for tensor in node.stage.origin_op.outputs]
        schedule = self.group.anchor.stage._schedule
        return sum(byte_size(stored_dtype(schedule, tensor)) for tensor in tensors)

    def is_across(self) -> bool:
        anchor = self.group.anchor
        streams = self.streams[anchor] or anchor.all_reads()
        last = self.group.rows[anchor][-1]
        along = sum(runs_along(each, axis) for each in streams for axis in self.model)
        across = sum(runs_along(each, last) for each in streams)
        # A window runs along memory both ways. Its results are many, and share what they read.
        slides = any(runs_along(each, last) and runs_along(each, self.model[-1]) for each in streams)
        return across > along or (slides and estimate(last.extent) >= estimate(self.model[-1].extent))

    def has_one_layout(self) -> bool:
        """Whether the rows of all streams start equally far from a vector's edge."""
        if not self.regular:
            return False
        layouts = {
            (*map(id, self.in_common(node, each)), *(id(fold.index(extent)) for extent in each.tensor.shape))
            for node, streams in self.streams.items()
            for each in streams[:1]
        }
        sources = {read for each in self.sources for node in each.readers for read in self.streams[node]}
        shapes = {tuple(id(fold.index(extent)) for extent in read.tensor.shape) for read in sources}
        return len(layouts) == 1 and len(shapes) <= 1 and all(self.streams.values())


def _is_gather(access: Read) -> bool:
    return any(index.has & (Has.READ | Has.CHECKED) for index in access.indices)


def _dimensions(read: Read, axes: Sequence[Axis]) -> list[int]:
    """Return the dimension along which each of ``axes`` alone moves a read, one element at a time."""
    found = []
    for axis in axes:
        places = [k for k, index in enumerate(read.indices) if axis in index.free]
        if len(places) != 1 or not isinstance(simplify(read.indices[places[0]] - axis), Const):
            return []
        found += places
    return found


def longest_held_row(target: Target, element_bytes: int) -> int:
    return target.max_cluster_size * (target.max_shared_bytes - _SHARED_RESERVE) // element_bytes


def plan_rows(shape: RowShape, request: Request) -> RowPlan:
    """Short rows share a warp, longer ones get a block, and the longest that can be held a cluster."""
    name, choices = shape.group.anchor.key, request.choices
    count, length = volume(shape.group.rows[shape.group.anchor]), shape.length
    known = is_constant(axis for axes in shape.spread.values() for axis in axes)
    passes_values = bool(shape.kept) and not shape.regular
    if passes_values and (shape.is_across() or (known and length <= SMALL_PRIVATE)):
        return RowPlan(power_of_two(count, WARP, BLOCK // 2), 1, across=True)
    if shape.is_across():
        return _plan_across(shape, request, known)

    lanes, aligned = _vector_lanes(shape, known)
    vectors = -(-(length + (lanes - 1) * aligned) // lanes)
    # A few rows can fill the GPU only with more threads each.
    share = _VECTORS_PER_THREAD if count * vectors > threads_to_fill(request.target) else 2
    least = WARP if passes_values else min(power_of_two(vectors, 1, WARP), 8)
    threads, blocks, scope = power_of_two(vectors / share, least, BLOCK), 1, None
    if known and shape.regular and shape.register_bytes() and choices.flag(f"{name}.hold", True):
        threads, blocks, scope = _hold(shape, vectors, lanes, threads, request)
    else:
        options = [each for each in (threads // 4, threads // 2, threads * 2, threads * 4) if each >= least]
        threads = choices.pick(f"{name}.threads", options, threads)
    alone = blocks > 1 or scope == "shared" or passes_values
    rows = 1 if alone else power_of_two(count, max(WARP // threads, 1), max(BLOCK // 2 // threads, 1))
    return RowPlan(rows, threads, lanes, blocks, False, scope, aligned)


def _vector_lanes(shape: RowShape, known: bool) -> tuple[int, bool]:
    """Return the lanes of a vector, and whether the rows must be aligned to them."""
    last = shape.model[-1]
    streams = [each for each in shape.streams[shape.group.anchor] if runs_along(each, last)]
    lanes = 1 if any(nonunit(node.reduced) for node in shape.kept) else access_lanes(streams)
    schedule = shape.group.anchor.stage._schedule
    if len(shape.model) == 1 and streams and all(schedule[each.tensor]._alignments for each in streams):
        return lanes, False
    whole = all(is_one_run(each, shape.model) for each in streams)
    if not known:
        return lanes, lanes > 1 and (whole or len(shape.model) == 1) and shape.has_one_layout()
    run = shape.length if whole else estimate(last.extent)
    ragged = run % lanes > 0 if whole else len(shape.model) == 1
    if lanes > 1 and ragged and run >= _SHORT_ROW and shape.has_one_layout():
        return lanes, True
    return math.gcd(lanes, run), False


def _hold(
    shape: RowShape, vectors: int, lanes: int, threads: int, request: Request
) -> tuple[int, int, Scope]:
    """Return the threads of a block, the blocks of a cluster and the memory that hold a row, if any do."""
    name, pick, target = shape.group.anchor.key, request.choices.pick, request.target
    clusters = [each for each in (1, 2, 4, 8) if each <= target.max_cluster_size]
    widths = [2**power for power in range(10)]
    each_thread = max(_REGISTER_BYTES // (shape.register_bytes() * lanes), 1)
    each_block = (target.max_shared_bytes - _SHARED_RESERVE) // (shape.shared_bytes() * lanes)
    fitting: dict[Scope, list[tuple[int, int]]] = {
        "local": [(b, t) for b in clusters for t in widths if b * t * each_thread >= vectors],
        "shared": [(b, t) for b in clusters for t in widths[5:] if -(-vectors // (b * t)) * t <= each_block],
    }
    scopes = [scope for scope, layouts in fitting.items() if layouts]
    if not scopes:
        return _MOST_THREADS, 1, None
    scope = pick(f"{name}.memory", scopes, scopes[0])
    needed = vectors / each_thread
    wanted = power_of_two(needed / BLOCK, 1, target.max_cluster_size)
    options = sorted({b for b, _ in fitting[scope] if b == 1 or b * 2 * WARP <= vectors})
    blocks = pick(
        f"{name}.cluster", options, min(each for each in options if each >= min(wanted, options[-1]))
    )
    # A row that one warp can hold needs no barrier.
    least = min(threads, WARP) if needed <= WARP else threads
    wanted = power_of_two(needed / blocks, least, _MOST_THREADS)
    possible = [t for b, t in fitting[scope] if b == blocks]
    options = [t for t in possible if wanted // 4 <= t <= wanted * 4] or possible[:1]
    return pick(f"{name}.threads", options, min(options, key=lambda t: abs(t - wanted))), blocks, scope


def _plan_across(shape: RowShape, request: Request, known: bool) -> RowPlan:
    """A warp takes neighbouring rows. If there are too few, the warps of a block share each."""
    count = volume(shape.group.rows[shape.group.anchor])
    wanted = min(threads_to_fill(request.target) / max(count, 1), shape.length / _VECTORS_PER_THREAD)
    if is_foreseen(shape.model) and shape.length < _LEAST_SHARED_COLUMN:
        wanted = 1
    holds = known and shape.regular and 0 < shape.length * shape.register_bytes() <= WARP * _COLUMN_BYTES
    if holds:
        wanted = max(wanted, shape.length * shape.register_bytes() / _COLUMN_BYTES)
    threads = power_of_two(wanted, 1, WARP if holds else 16)
    rows = power_of_two(count, 1, max(BLOCK // threads, WARP // (1 + (threads == WARP))))
    return RowPlan(rows, threads, across=True, scope="local" if holds else None)
