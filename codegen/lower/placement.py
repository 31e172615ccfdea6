"""Give every stage its loops, and its place among the loops of the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tedsl.errors import ScheduleError, located
from tedsl.ir.expr import ZERO, Axis, Expr, Read, Var
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import LoopKind, Origin, Scope
from tedsl.ir.walk import reads
from tedsl.lang.steps import first_values
from tedsl.lang.tensor import ComputeOp, Operation, SortOp
from tedsl.schedules.frozen import FrozenSchedule, FrozenStage, Placement
from tedsl.schedules.intrinsics import Intrinsic, LibraryProduct, MatrixInstruction

_DEEPEST = 64


class Conflict(Exception):
    """The finished schedule leaves no way to put ``stage`` where it asked to be."""

    def __init__(self, stage: FrozenStage, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage


class Unread(Conflict):
    """Simplification has removed every read of ``stage``, so that it no longer matters where that is."""


class ShortLoop(Conflict):
    """``stage`` needs more of a loop than the stage that it shares it with computes."""


@dataclass(eq=False)
class Loop:
    """One loop of the program, which fused stages share. Bound inference fills in ``extent``."""

    variable: Var
    kind: LoopKind
    thread: str | None
    origin: Origin
    extent: Expr = ZERO
    facts: Facts | None = None
    """The ranges of this loop and of those around it."""
    on_host: bool = False
    """Whether a whole grid of GPU blocks computes a stage inside it, so that the host must run it."""
    is_virtual: bool = False
    """Whether its iterations are virtual threads: independent, and served by the same shared memory."""

    @property
    def shares_memory(self) -> bool:
        """Whether one tile in shared memory serves all its iterations."""
        return self.is_virtual or (self.thread or "").startswith("threadIdx")

    @property
    def separates_warps(self) -> bool:
        return self.thread in ("threadIdx.y", "threadIdx.z")


@dataclass(frozen=True, eq=False)
class Tile:
    """The indices from ``start`` up to ``end``, which the first ``depth`` loops choose."""

    start: Expr
    end: Expr
    depth: int

    def is_among(self, tiles: Sequence[Tile]) -> bool:
        return any(t.start is self.start and t.end is self.end and t.depth == self.depth for t in tiles)


@dataclass(eq=False)
class Nest:
    """A stage that is stored. The fields after ``place`` are filled in by bound inference."""

    stage: FrozenStage
    expressions: tuple[Expr, ...]
    outer: tuple[Loop, ...]
    """The loops that it is computed inside. Its storage lives for one iteration of the last."""
    loops: tuple[Loop, ...]
    """One for each leaf of the stage."""
    place: Placement | None
    scope: Scope = "global"
    is_argument: bool = False
    """Whether the caller gets it, so that every element must be written, read or not."""
    is_widened: bool = False
    """Whether it computes all of each axis that the outer loops do not move along, read or not."""
    feeds: Nest | None = None
    """The stage whose matrix instruction reads this tile, up to its edges even where the tensor ends."""
    reads: Sequence[Read] = ()
    starts: dict[Axis, Expr] = field(default_factory=dict)
    """Where the computed region begins on each axis of the operation."""
    extents: dict[Axis, Expr] = field(default_factory=dict)
    tiles: dict[Axis, list[Tile]] = field(default_factory=dict)
    """Within a scan, its current part of the batch. Other threads may be working on the rest."""
    merged: range = range(0)
    """The dimensions that the region runs through as one. The last has its start and its extent."""
    shift: Expr = ZERO
    point: dict[Axis, Expr] = field(default_factory=dict)
    """Each axis of the operation, in terms of the loops."""
    guards: dict[Expr, str] = field(default_factory=dict)
    """What keeps ``point`` in the domain, each with the kind of the axis that it limits."""
    facts: Facts = field(default_factory=Facts)

    @property
    def path(self) -> tuple[Loop, ...]:
        return self.outer + self.loops

    @property
    def variables(self) -> dict[Axis, Var]:
        return {leaf: loop.variable for leaf, loop in zip(self.stage.leaves, self.loops, strict=True)}

    @property
    def intrinsic(self) -> Intrinsic | None:
        return self.stage.intrinsic

    @property
    def has_whole_tiles(self) -> bool:
        """Whether its box keeps its size in a tensor that is smaller."""
        multiplies = isinstance(self.intrinsic, MatrixInstruction) and self.scope != "global"
        return multiplies or self.feeds is not None

    @property
    def tensorized_loop(self) -> Loop | None:
        """The outermost of the loops that the intrinsic replaces."""
        return self.loops[self.stage.intrinsic_depth] if self.intrinsic else None

    @property
    def origin(self) -> Origin:
        return self.stage.origin


Nests = Mapping[Operation, Nest]
"""The nest of each stored stage, by its ``origin_op``, producers first."""


def common_depth(a: Nest, b: Nest) -> int:
    """Return how many loops enclose both."""
    return sum(x is y for x, y in zip(a.path, b.path, strict=False))


def place_stages(schedule: FrozenSchedule) -> Nests:
    nests: dict[Operation, Nest] = {}
    stored = schedule.stored
    places = {stage: stage.placement or stage.scan for stage in stored}
    for stage in (each for each in stored if each.placement and not each.placement.shares_loops):
        places |= {schedule.stages[start.op]: stage.placement for start in first_values(stage.op)}
    for stage in stored:
        chain = [stage]
        while chain[-1].origin_op not in nests and (place := places[chain[-1]]):
            chain.append(schedule.stages[place.host])
        for each in reversed(chain):
            if each.origin_op not in nests:
                nests[each.origin_op] = _nest(each, places[each], nests)
    has_threads = any(loop.thread for nest in nests.values() for loop in nest.loops)
    for nest in nests.values():
        grid = nest.scope == "global" and any(
            (loop.thread or "").startswith("blockIdx") for loop in nest.loops
        )
        in_step = nest.stage.scan and not nest.stage.placement
        launches = grid or (has_threads and isinstance(nest.stage.op, SortOp))
        if launches and not in_step and all(loop.kind is LoopKind.SERIAL for loop in nest.outer):
            for loop in nest.outer:
                loop.on_host = True
        if isinstance(nest.intrinsic, LibraryProduct):
            for loop in nest.path[: nest.path.index(nest.tensorized_loop)]:
                loop.on_host = True
        for read in reads(nest.expressions) if isinstance(nest.intrinsic, MatrixInstruction) else ():
            tile = nests.get(read.tensor.op)
            if tile and tile.scope == "shared" and tile.outer:
                tile.feeds = nest
    return {stage.origin_op: nests[stage.origin_op] for stage in stored}


def _nest(stage: FrozenStage, place: Placement | None, nests: Nests) -> Nest:
    outer: tuple[Loop, ...] = ()
    loops: list[Loop] = []
    if place:
        host = nests[place.host]
        enclosing = host.loops[: place.depth]
        if place.shares_loops:
            outer, loops, place = host.outer, list(enclosing), host.place
        else:
            outer = host.outer + enclosing
    if (depth := len(outer) + len(stage.leaves)) > _DEEPEST:
        raise ScheduleError(
            located(
                f"{stage.name!r} lies inside {depth} loops, and the limit is {_DEEPEST}; "
                "fuse some, or compute it further out",
                stage.origin_op.location,
            )
        )
    shared = len(loops)
    for leaf, (kind, thread, is_virtual) in zip(
        stage.leaves[shared:], stage.annotations[shared:], strict=True
    ):
        around = {loop.kind for loop in (*outer, *loops)}
        # There is one level of threads and one of lanes: the outermost loop that asks gets it.
        if kind in (LoopKind.PARALLEL, LoopKind.VECTOR) and not around.isdisjoint((kind, LoopKind.VECTOR)):
            kind = LoopKind.SERIAL
        loops.append(Loop(Var(leaf.name), kind, thread, stage.origin, is_virtual=is_virtual))
    return Nest(stage, stage.expressions, outer, tuple(loops), place, _scope(stage, outer, loops))


def _scope(stage: FrozenStage, outer: Sequence[Loop], loops: Sequence[Loop]) -> Scope:
    """Default to the memory nearest to the threads that compute the stage."""
    if stage.scope:
        return stage.scope
    if not any(loop.thread for loop in outer):
        return "global"
    if not isinstance(stage.op, ComputeOp):
        # Other stages fill it, so its own loops do not say who does.
        return "local" if any(loop.shares_memory for loop in outer) else "global"
    spread = any(
        loop.thread and leaf.kind == "spatial" for leaf, loop in zip(stage.leaves, loops, strict=True)
    )
    return "shared" if spread else "local"
