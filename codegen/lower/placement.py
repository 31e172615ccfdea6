"""Give every stage its loops, and its place among the loops of the others."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tedsl.errors import ScheduleError, located
from tedsl.ir.expr import ZERO, Axis, Expr, Read, Var
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import LoopKind, Origin, Scope
from tedsl.ir.walk import reads
from tedsl.lang.tensor import LoopOp
from tedsl.schedules import legality
from tedsl.schedules.intrinsics import Intrinsic, LibraryProduct, MatrixInstruction
from tedsl.schedules.stage import Place, Stage

_DEEPEST = 64


class Conflict(Exception):
    """The finished schedule leaves no way to put ``stage`` where it asked to be."""

    def __init__(self, stage: Stage, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage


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


@dataclass(eq=False)
class Nest:
    """A stage that is stored. The fields after ``place`` are filled in by bound inference."""

    stage: Stage
    expressions: tuple[Expr, ...]
    outer: tuple[Loop, ...]
    """The loops that it is computed inside. Its storage lives for one iteration of the last."""
    loops: tuple[Loop, ...]
    """One for each leaf of the stage."""
    place: Place | None
    scope: Scope = "global"
    is_argument: bool = False
    """Whether the caller gets it, so that every element must be written, read or not."""
    feeds: Nest | None = None
    """The stage whose matrix instruction reads this tile, up to its edges even where the tensor ends."""
    reads: Sequence[Read] = ()
    starts: dict[Axis, Expr] = field(default_factory=dict)
    """Where the computed region begins on each axis of the operation."""
    extents: dict[Axis, Expr] = field(default_factory=dict)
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
        return {leaf: loop.variable for leaf, loop in zip(self.stage._leaves, self.loops, strict=True)}

    @property
    def intrinsic(self) -> Intrinsic | None:
        return self.stage._tensorized.intrinsic if self.stage._tensorized else None

    @property
    def has_whole_tiles(self) -> bool:
        """Whether its box keeps its size in a tensor that is smaller."""
        multiplies = isinstance(self.intrinsic, MatrixInstruction) and self.scope != "global"
        return multiplies or self.feeds is not None

    @property
    def tensorized_loop(self) -> Loop | None:
        """The outermost of the loops that the intrinsic replaces."""
        mark = self.stage._tensorized
        return self.loops[self.stage._position(mark.axis, "tensorize")] if mark else None

    @property
    def origin(self) -> Origin:
        return origin_of(self.stage)


def origin_of(stage: Stage) -> Origin:
    return Origin(stage.origin_op.name, stage._number, stage.origin_op.location)


def common_depth(a: Nest, b: Nest) -> int:
    """Return how many loops enclose both."""
    return sum(x is y for x, y in zip(a.path, b.path, strict=False))


def place_stages(
    expressions: Mapping[Stage, tuple[Expr, ...]], unplaced: Collection[Stage]
) -> dict[Stage, Nest]:
    """Return a nest for each stage of ``expressions``, in its order. ``unplaced`` ones stay at the root."""
    nests: dict[Stage, Nest] = {}
    for stage in expressions:
        chain = [stage]
        while chain[-1] not in nests and (place := _host(chain[-1], unplaced)):
            chain.append(place.stage)
        for each in reversed(chain):
            if each not in nests:
                nests[each] = _nest(
                    each, expressions[each], _host(each, unplaced), each not in unplaced, nests
                )
    for nest in nests.values():
        grid = nest.scope == "global" and any(
            (loop.thread or "").startswith("blockIdx") for loop in nest.loops
        )
        if grid and not nest.stage._scan and all(loop.kind is LoopKind.SERIAL for loop in nest.outer):
            for loop in nest.outer:
                loop.on_host = True
        if isinstance(nest.intrinsic, LibraryProduct):
            for loop in nest.path[: nest.path.index(nest.tensorized_loop)]:
                loop.on_host = True
        for read in reads(nest.expressions) if isinstance(nest.intrinsic, MatrixInstruction) else ():
            tile = nests.get(nest.stage._schedule[read.tensor])
            if tile and tile.scope == "shared" and tile.outer:
                tile.feeds = nest
    return {stage: nests[stage] for stage in expressions}


def stored_stages(stages: Sequence[Stage]) -> list[Stage]:
    return [stage for stage in stages if isinstance(stage.op, LoopOp) and not stage._inlined]


def _host(stage: Stage, unplaced: Collection[Stage]) -> Place | None:
    if stage not in unplaced and (place := stage._at or stage._with):
        return place
    if stage._scan:
        return Place(stage._scan, [axis for axis in stage._scan._leaves if axis.kind == "scan"][-1])
    return None


def _nest(
    stage: Stage,
    expressions: tuple[Expr, ...],
    host: Place | None,
    as_asked: bool,
    nests: Mapping[Stage, Nest],
) -> Nest:
    outer: tuple[Loop, ...] = ()
    loops: list[Loop] = []
    place = host
    if host:
        nest = nests[host.stage]
        enclosing = nest.loops[: legality.depth(host)]
        if as_asked and stage._with:
            outer, loops, place = nest.outer, list(enclosing), nest.place
        else:
            outer = nest.outer + enclosing
    if (depth := len(outer) + len(stage._leaves)) > _DEEPEST:
        raise ScheduleError(
            located(
                f"{stage.name!r} lies inside {depth} loops, and the limit is {_DEEPEST}; "
                "fuse some, or compute it further out",
                stage.origin_op.location,
            )
        )
    for leaf in stage._leaves[len(loops) :]:
        kind = stage._kinds.get(leaf, LoopKind.SERIAL)
        around = {loop.kind for loop in (*outer, *loops)}
        # There is one level of threads and one of lanes: the outermost loop that asks gets it.
        if kind in (LoopKind.PARALLEL, LoopKind.VECTOR) and not around.isdisjoint((kind, LoopKind.VECTOR)):
            kind = LoopKind.SERIAL
        is_virtual = leaf in stage._virtual and all(
            member._leaves[len(loops)].kind == "spatial" for member in legality.sharing(stage, len(loops))
        )
        loops.append(
            Loop(Var(leaf.name), kind, stage._threads.get(leaf), origin_of(stage), is_virtual=is_virtual)
        )
    return Nest(stage, expressions, outer, tuple(loops), place, _scope(stage, outer, loops))


def _scope(stage: Stage, outer: Sequence[Loop], loops: Sequence[Loop]) -> Scope:
    """Default to the memory nearest to the threads that compute the stage."""
    if stage._scope:
        return stage._scope
    if not any(loop.thread for loop in outer):
        return "global"
    spread = any(
        loop.thread and leaf.kind == "spatial" for leaf, loop in zip(stage._leaves, loops, strict=True)
    )
    return "shared" if spread else "local"
