"""Run rows in chunks, so that a large product is never held whole.

A contraction's result, such as an output layer's logits, often feeds stages that work row by row, and
those feed more contractions. If each keeps the rows apart or reduces across them, one serial loop
over chunks of rows can hold them all. The stages that others need *share* that loop, through
``compute_with``; the rest are computed *inside* it, and store one chunk.

A back end's template calls ``open_chunks``, schedules every stage as it would anyway, leaving a
shared loop outermost, and calls ``Chunks.close``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tedsl.ir.dtypes import HALVES, byte_size, working_dtype
from tedsl.ir.expr import ZERO, Axis
from tedsl.schedules.fusion.costs import estimate, is_constant, moving, volume
from tedsl.schedules.fusion.flow import Node, contraction_operands, flow_graph
from tedsl.schedules.fusion.groups import Group, Order, find_groups
from tedsl.schedules.legality import is_movable
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.loops import order_first
from tedsl.schedules.templates.request import Request

_MANY_ROWS = 2**15
"""What a symbolic number of rows is taken to be: to chunk a few costs little, and not to chunk many, much."""
_STEPS = (0, 1, 2, 4, 8, 16, 32, 64)
"""The sizes of a chunk that a tuner may try, in steps of the budget. With 0 there are no chunks."""


class Budget(NamedTuple):
    bytes: int
    """For one chunk of everything that is stored inside the loop."""
    step: int
    """Chunks are multiples of this many rows, so that they hold whole tiles."""
    least_rows: int
    """Each chunk reads the other operands again, so shorter ones would wait for memory."""
    least_summed_rows: int = 0
    """The same, if each chunk adds to a half-precision product, and so reads and writes all of that."""
    epilogues: Mapping[Stage, Stage] = {}
    """For each product that stays in registers, the stage that is stored in its place."""


class Part(NamedTuple):
    """What one chunk covers of a stage. ``WHOLE``, which is false, covers all of it."""

    sizes: Mapping[Axis, int] = {}
    """The iterations of each axis that is cut. Blocks must divide these, or they would run into the next."""
    inner: Mapping[Axis, Axis] = {}
    """The loop that runs those iterations, in a stage that shares the loops over chunks."""
    shared: tuple[Axis, ...] = ()
    """The loops over chunks, in a stage that shares them. They stay outermost."""

    def __bool__(self) -> bool:
        return bool(self.sizes)

    def size(self, axis: Axis) -> int:
        return self.sizes.get(axis) or estimate(axis.extent)

    def volume(self, axes: Iterable[Axis]) -> int:
        return math.prod(map(self.size, axes))

    def multiple(self, axes: Iterable[Axis]) -> int:
        """Return what a block of the fused ``axes`` must divide, or 0 if none of them is cut."""
        cut = [self.sizes[axis] for axis in axes if axis in self.sizes]
        return math.prod(cut) if cut else 0

    def loop(self, axis: Axis) -> Axis:
        return self.inner.get(axis, axis)


WHOLE = Part()


@dataclass
class Chunks:
    """Each chunked stage's part, and for each loop over chunks its stages, producers first."""

    parts: dict[Stage, Part] = field(default_factory=dict)
    loops: list[list[Stage]] = field(default_factory=list)
    original: frozenset[Stage] = frozenset()

    def part(self, stage: Stage) -> Part:
        return self.parts.get(stage, WHOLE)

    def shares_loop(self, stage: Stage) -> bool:
        return bool(self.part(stage).shared)

    def add(self, stage: Stage, part: Part, beside: Stage) -> None:
        """Take in a stage that was split off a member before grouping."""
        self.parts[stage] = part
        next(members for members in self.loops if beside in members).insert(0, stage)

    def members(self, nodes: Sequence[Node]) -> list[list[Node]]:
        return [[node for node in nodes if node.stage in stages] for stages in self.loops]

    def groups(
        self, nodes: Sequence[Node], eligible: Callable[[Node], bool], by_rows: Callable[[Node], bool]
    ) -> list[Group]:
        """Do as ``find_groups``, with each group wholly outside the loops, or wholly inside one."""
        loops = self.members(nodes)
        found = find_groups(
            nodes, lambda node: node.stage not in self.parts and eligible(node), by_rows, loops
        )
        for members in loops:
            inside = {node for node in members if not self.shares_loop(node.stage) and eligible(node)}
            found += find_groups(nodes, inside.__contains__, by_rows)
        return found

    def close(self) -> None:
        """Fuse the shared loops, and move into them the other stages, with any that scheduling added."""
        for members in self.loops:
            *followers, leader = filter(self.shares_loop, members)
            (loop,) = self.parts[leader].shared
            for stage in followers:
                stage.compute_with(leader, loop)
            schedule, inside = leader._schedule, set(members)
            for stage in reversed(schedule.stages):
                if stage not in self.original and inside.issuperset(schedule._readers(stage)):
                    inside.add(stage)
                placed = stage._at or stage._with or stage._inlined or self.shares_loop(stage)
                if stage in inside and not placed:
                    stage.compute_at(leader, loop)


def open_chunks(request: Request, budget: Budget) -> Chunks:
    """Find the chunks among the stages that are still stored, and give the sharing stages their loop."""
    chunks = Chunks()
    for rows, size in _find(request, budget):
        stages: list[Stage] = []
        for node, axis in rows.items():
            exposed = _is_exposed(node, rows)
            parts = _expose(node, axis, size) if exposed else {node.stage: Part({axis: size})}
            chunks.parts |= parts
            stages += parts
        chunks.loops.append(stages)
    chunks.original = frozenset(request.schedule._stages.values())
    return chunks


def _expose(node: Node, axis: Axis, size: int) -> dict[Stage, Part]:
    """Return the stages that do the work of a member which is needed after the loop. The last shares it."""
    stage, schedule = node.stage, node.stage._schedule
    inside, rounds = {}, any(dtype in HALVES for dtype in stage.op.dtypes)
    if node.reduced and axis.kind == "spatial":
        # A reduction along each row is computed inside, like its siblings, and copied out.
        cache = schedule[schedule.cache_write(list(stage.origin_op.outputs), "global")[0]]
        own = dict(zip(node.spatial, cache.op.axis, strict=True))[axis]
        inside[cache] = Part({own: size})
    elif axis.kind == "reduce" and node.is_output and moving(node.spatial) and rounds:
        # The partial sums need float32 memory of their own, which is rounded after the last chunk.
        stage = schedule[schedule.cache_write(list(stage.origin_op.outputs), "global")[0]]
    outer, inner = stage.split(axis, size)
    if not moving(node.spatial):
        # A total keeps one partial result for each row of a chunk, so that the rows can run at once.
        partial = schedule.rfactor(stage.output(), inner, -1)
        stage = schedule[partial[0] if isinstance(partial, tuple) else partial]
        axis = inner = stage.op.axis[-1]
    order_first(stage, (outer,))
    return inside | {stage: Part({axis: size}, {axis: inner}, (outer,))}


def _find(request: Request, budget: Budget) -> list[tuple[dict[Node, Axis], int]]:
    """Return, for each loop, its members with their row axes, and the rows in a chunk."""
    if not any(not stage._inlined and contraction_operands(stage) for stage in request.schedule.stages):
        return []
    nodes = flow_graph(request.schedule)
    free = {
        node
        for node in nodes
        if not node.is_input and is_movable(node.stage) and not request.is_custom(node.stage)
    }
    order, found = Order(nodes), []
    seeds = [node for node in nodes if node in free and contraction_operands(node.stage)]
    for seed in sorted(seeds, key=lambda node: -volume(node.spatial)):
        axes = [axis for axis in moving(seed.spatial) if seed in free and _count(axis) > budget.step]
        plans = [
            (rows, _chunk_size(seed, rows, budget))
            for rows in (_members(seed, axis, nodes, free) for axis in axes)
            if not _is_exposed(seed, rows) and len(order.between(list(rows))) == len(rows)
        ]
        if not plans:
            continue
        rows, size = max(plans, key=lambda plan: plan[1] > 0)
        options = [each for steps in _STEPS if (each := steps * budget.step) < _count(rows[seed])]
        if size := request.choices.pick(f"stage{seed.number}.chunk", options, size):
            found.append((rows, size))
            free.difference_update(rows)
            order.merge(list(rows))
    return found


def _members(seed: Node, axis: Axis, nodes: Sequence[Node], free: Collection[Node]) -> dict[Node, Axis]:
    """Follow the rows of ``seed`` to its readers, then back to the producers that only members need."""
    rows = {seed: axis}
    later: set[Node] = set()
    for node in nodes[seed.number + 1 :]:
        sources = [each for each in node.reads if each in rows]
        waits = not later.isdisjoint(node.reads) or any(rows[each].kind == "reduce" for each in sources)
        if not sources and not waits:
            continue
        indices = {
            read.indices[position]
            for each in sources
            for position, own in enumerate(each.spatial)
            if own is rows[each]
            for read in node.reads[each]
        }
        own = indices.pop() if len(indices) == 1 else None
        whole = isinstance(own, Axis) and own.dom.min is ZERO and own.extent is axis.extent
        if node in free and whole and not waits:
            rows[node] = own  # type: ignore[assignment]
        else:
            later.add(node)
    for node in reversed(nodes):
        if node in free and node not in rows and not _is_exposed(node, rows):
            reads = [(read, rows[reader]) for reader in node.readers for read in reader.reads[node]]
            for position, own in enumerate(node.spatial):
                if own.extent is axis.extent and all(read.indices[position] is row for read, row in reads):
                    rows[node] = own
                    break
    return {node: rows[node] for node in nodes if node in rows}


def _is_exposed(node: Node, rows: Collection[Node]) -> bool:
    return node.is_output or any(reader not in rows for reader in node.readers)


def _chunk_size(seed: Node, rows: dict[Node, Axis], budget: Budget) -> int:
    """Return how many rows to take at a time, or 0 if all of them fit."""
    inside = [node for node in rows if not _is_exposed(node, rows) and node.stage not in budget.epilogues]
    held = [node for node in inside if _is_held(node, rows) or node.stage in budget.epilogues.values()]
    row_bytes = sum(
        volume(each for each in node.spatial if each is not rows[node]) * byte_size(working_dtype(dtype))
        for node in held
        for dtype in node.stage.op.dtypes
    )
    count = _count(rows[seed])
    fitting = budget.bytes // max(row_bytes, 1)
    summed = (contraction_operands(node.stage) for node, axis in rows.items() if axis.kind == "reduce")
    if any(factors and all(each.dtype in HALVES for each in factors) for factors in summed):
        budget = budget._replace(least_rows=max(budget.least_rows, budget.least_summed_rows))
    size = min(max(fitting, budget.least_rows) // budget.step, _STEPS[-1]) * budget.step
    if not all(is_constant(each for each in node.spatial if each is not rows[node]) for node in held):
        size = min(size, 2 * budget.least_rows)
    elif count <= fitting:
        return 0
    return size if size < count else 0


def _count(axis: Axis) -> int:
    return estimate(axis.extent) if is_constant([axis]) else _MANY_ROWS


def _is_held(node: Node, rows: Collection[Node]) -> bool:
    """Whether a whole chunk of ``node`` is stored. A value between two row stages needs only a row."""
    return bool(contraction_operands(node.stage)) or any(
        contraction_operands(reader.stage) or _is_exposed(reader, rows) for reader in node.readers
    )
