"""A finished schedule as immutable data. This is all that lowering sees of one."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from tedsl.ir.expr import Expr
from tedsl.ir.stmt import LoopKind, Origin, Scope
from tedsl.ir.walk import reads
from tedsl.lang.steps import first_values
from tedsl.lang.tensor import LoopOp, Operation, ScanOp, Tensor
from tedsl.schedules import legality
from tedsl.schedules.inlining import expanded
from tedsl.schedules.intrinsics import Intrinsic
from tedsl.schedules.precision import exact_halves
from tedsl.schedules.relations import IterationSpace
from tedsl.schedules.schedule import Schedule, no_such_stage
from tedsl.schedules.stage import Stage


class Placement(NamedTuple):
    """Inside the first ``depth`` loops of the stage of ``host``. ``compute_with`` shares those loops."""

    host: Operation
    depth: int
    shares_loops: bool = False

    @property
    def primitive(self) -> str:
        return "compute_with" if self.shares_loops else "compute_at"


class Annotation(NamedTuple):
    """How a loop runs."""

    kind: LoopKind
    thread: str | None
    is_virtual: bool


class Prefetching(NamedTuple):
    """A ``prefetch``, inside the stage's first ``depth`` loops."""

    tensor: Tensor
    depth: int
    offset: Expr
    along: int | None


@dataclass(frozen=True, eq=False)
class FrozenStage(IterationSpace):
    """What the primitives made of one operation."""

    name: str
    origin: Origin
    origin_op: Operation
    """The operation whose tensors other stages read. ``op`` is its current definition."""
    is_inlined: bool
    expressions: tuple[Expr, ...]
    """Those of ``op``, reading only tensors that are stored. Empty unless the stage itself is stored."""
    annotations: tuple[Annotation, ...]
    """One for each leaf."""
    placement: Placement | None
    scan: Placement | None
    """The step of the scan that the stage belongs to, where it runs unless it has a placement."""
    intrinsic: Intrinsic | None
    intrinsic_depth: int
    """How many of its loops stay outside the intrinsic."""
    pragmas: tuple[tuple[int, str, int], ...]
    """The position of each one's loop, its name and its value."""
    scope: Scope | None
    per_warp: bool
    """Whether only the threads along threadIdx.x share its part of shared memory."""
    storage_order: tuple[int, ...] | None
    alignments: Mapping[int, tuple[int, int]]
    """The factor and the offset of an axis's stride, by its position."""
    buffers: int
    predicate: Expr
    prefetches: tuple[Prefetching, ...]
    streams: bool
    stored_in: Tensor | None

    @property
    def is_stored(self) -> bool:
        return isinstance(self.op, LoopOp) and not self.is_inlined

    def output(self, index: int = 0) -> Tensor:
        return self.origin_op.output(index)


@dataclass(frozen=True, eq=False)
class FrozenSchedule:
    stages: Mapping[Operation, FrozenStage]
    """Every stage by its ``origin_op``, inputs too, producers first."""
    outputs: tuple[Operation, ...]
    given: tuple[Operation, ...]
    """The outputs as they were before any rewrite."""
    replacements: Mapping[Tensor, Tensor]
    """What rewrites made of the tensors of ``given``."""
    exact_halves: frozenset[Tensor]

    @property
    def stored(self) -> list[FrozenStage]:
        return [stage for stage in self.stages.values() if stage.is_stored]

    def current(self, tensor: Tensor) -> Tensor:
        """Return the tensor of this schedule that a user's stands for."""
        return self.replacements.get(tensor, tensor)

    def stage_of(self, tensor: Tensor) -> FrozenStage:
        if stage := self.stages.get(self.current(tensor).op):
            return stage
        raise no_such_stage(tensor, self.given, bool(self.replacements))

    def at_root(self, stage: FrozenStage) -> FrozenSchedule:
        """Return the schedule that a last ``compute_root`` of ``stage`` would have made."""
        moved = {**self.stages, stage.origin_op: replace(stage, placement=None)}
        return replace(self, stages=MappingProxyType(moved))


def snapshot(schedule: Schedule, returned: Collection[Tensor] = ()) -> FrozenSchedule:
    """Return ``schedule`` as it stands. Later primitives do not change the result.

    An inlined tensor that is ``returned`` is stored too, though its readers still compute it themselves.
    """
    wanted = {schedule._replacements.get(tensor, tensor).op for tensor in returned}
    stages = {stage.origin_op: _frozen(stage, stage.origin_op in wanted) for stage in schedule.stages}
    return FrozenSchedule(
        MappingProxyType(_without_dead_steps(stages, {*schedule.outputs, *wanted})),
        schedule.outputs,
        schedule._given,
        MappingProxyType(dict(schedule._replacements)),
        frozenset(exact_halves(schedule)),
    )


def _without_dead_steps(
    stages: dict[Operation, FrozenStage], outputs: set[Operation]
) -> dict[Operation, FrozenStage]:
    """Store no stage of a scan's step whose every read has folded away, as under an inlined constant mask."""
    if not any(stage.scan for stage in stages.values()):
        return stages
    live, dead = set(outputs), set()
    for op, stage in reversed(stages.items()):
        if not stage.is_stored:
            continue
        if stage.scan and op not in live:
            dead.add(op)
            continue
        updates = stage.op.update if isinstance(stage.op, ScanOp) else ()
        used = (*(read.tensor for read in reads(stage.expressions)), *first_values(stage.op), *updates)
        live.update(tensor.op for tensor in used)
    kept = dict(stages)
    for op, stage in stages.items():
        if op in dead:
            kept[op] = replace(stage, is_inlined=True, expressions=(), placement=None)
        elif stage.placement and stage.placement.host in dead:
            kept[op] = replace(stage, placement=None)
    return kept


def _frozen(stage: Stage, is_returned: bool) -> FrozenStage:
    is_inlined = (stage._inlined or stage._is_fragment) and not is_returned
    place, scan, tensorized = stage._at or stage._with, stage._scan, stage._tensorized
    steps = [depth for depth, leaf in enumerate(scan._leaves, 1) if leaf.kind == "scan"] if scan else []
    return FrozenStage(
        **vars(stage._space()),
        name=stage.name,
        origin=Origin(stage.origin_op.name, stage._number, stage.origin_op.location),
        origin_op=stage.origin_op,
        is_inlined=is_inlined,
        expressions=expanded(stage) if isinstance(stage.op, LoopOp) and not is_inlined else (),
        annotations=tuple(_annotation(stage, position) for position in range(len(stage._leaves))),
        placement=Placement(place.stage.origin_op, legality.depth(place), not stage._at) if place else None,
        scan=Placement(scan.origin_op, steps[-1]) if scan else None,
        intrinsic=tensorized.intrinsic if tensorized else None,
        intrinsic_depth=_position(stage, tensorized.axis) if tensorized else 0,
        pragmas=tuple(
            (position, *setting)
            for position, leaf in enumerate(stage._leaves)
            for setting in stage._pragmas.get(leaf, {}).items()
        ),
        scope=legality.SCOPES.get(stage._scope or ""),
        per_warp=stage._scope == "warp",
        storage_order=stage._storage_order,
        alignments=MappingProxyType(dict(stage._alignments)),
        buffers=stage._buffers,
        predicate=stage._predicate,
        prefetches=tuple(
            Prefetching(each.tensor, _position(stage, each.axis) + 1, each.offset, each.along)
            for each in stage._prefetches
        ),
        streams=stage._streams,
        stored_in=stage._stored_in,
    )


def _position(stage: Stage, axis: Expr) -> int:
    return next(position for position, leaf in enumerate(stage._leaves) if leaf is axis)


def _annotation(stage: Stage, position: int) -> Annotation:
    leaf = stage._leaves[position]
    is_virtual = leaf in stage._virtual and all(
        member._leaves[position].kind == "spatial" for member in legality.sharing(stage, position)
    )
    return Annotation(stage._kinds.get(leaf, LoopKind.SERIAL), stage._threads.get(leaf), is_virtual)
