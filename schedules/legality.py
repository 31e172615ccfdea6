"""Where a stage may be computed and stored: the checks behind the placing primitives.

These refuse what no later call could make right. What depends on later calls, such as whether a
reader ends up inside the loop, is settled when the schedule is frozen.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL
from tedsl.ir.expr import TRUE, ZERO, Axis, Const, Expr, Has, Range, Read
from tedsl.ir.stmt import THREAD_INDICES, LoopKind, Scope
from tedsl.ir.walk import reads, substitute
from tedsl.lang.steps import first_values
from tedsl.lang.tensor import ComputeOp, ExternOp, ScanOp, ScatterOp, SortOp
from tedsl.schedules.inlining import expanded
from tedsl.schedules.iterations import Whole, reads_own_iteration
from tedsl.schedules.relations import Align, IterationSpace, descendants
from tedsl.schedules.threads import cooperates

if TYPE_CHECKING:
    from tedsl.schedules.stage import Place, Stage

_MOST_THREADS = 1024
FACTOR_SCOPES = ("wmma.matrix_a", "wmma.matrix_b")
SCOPES: dict[str, Scope] = {
    "global": "global",
    "shared": "shared",
    "local": "local",
    "warp": "shared",
    "wmma.accumulator": "local",
    **dict.fromkeys(FACTOR_SCOPES, "local"),
}
"""The memory that holds each."""


def depth(place: Place) -> int:
    """Return how many of its stage's loops enclose ``place``."""
    return place.stage._position(place.axis, "place") + 1


def owner(stage: Stage, position: int) -> Stage:
    """Return the stage whose loop ``stage`` uses at ``position``: itself, or one that it follows."""
    while stage._with and position < depth(stage._with):
        stage = stage._with.stage
    return stage


def sharing(stage: Stage, position: int) -> Iterator[Stage]:
    """Yield ``stage`` and all that follow it through its loop at ``position``."""
    pending = [stage]
    while pending:
        member = pending.pop()
        yield member
        pending += [
            attached for attached in member._attached if attached._with and position < depth(attached._with)
        ]


def objection(stage: Stage, axis: Axis, kind: LoopKind, tag: str = "") -> str | None:
    """Say why the iterations of ``axis`` cannot run as ``kind`` has them, if they cannot."""
    if axis.kind == "spatial" or kind in (LoopKind.SERIAL, LoopKind.UNROLLED):
        return None
    if isinstance(stage.op, ScanOp):
        return f"each step of {axis.name} needs the one before; use another axis"
    if isinstance(stage.op, ScatterOp):
        return None if tag else f"iterations of {axis.name} may add to the same element; use another axis"
    if kind is LoopKind.VECTOR or cooperates(tag):
        return None
    return (
        f"{axis.name} is a reduction axis, so its iterations would race on the result. "
        "Split it, and let s.rfactor(tensor, outer) give each thread a partial result"
    )


def _hosts(stage: Stage) -> Iterator[Stage]:
    """Yield ``stage``, the stage that it is computed at or with, and so on outwards."""
    current: Stage | None = stage
    while current:
        yield current
        place = current._at or current._with or _owners_place(current)
        current = place.stage if place else current._scan


def _owners_place(stage: Stage) -> Place | None:
    """An init or a base is computed where its scan or its scatter is."""
    owners = (reader for reader in stage._schedule._readers(stage) if reader._at)
    return next(
        (each._at for each in owners if any(t.op is stage.origin_op for t in first_values(each.op))), None
    )


def _shared_storage(stage: Stage) -> str | None:
    if isinstance(stage.op, SortOp):
        return "a sort takes whole rows, in loops of its own"
    if isinstance(stage.op, ExternOp):
        return "outside code writes it whole"
    if not isinstance(stage.op, ComputeOp):
        return f"a {'scan' if isinstance(stage.op, ScanOp) else 'scatter'} is built up in place"
    for reader in stage._schedule._readers(stage):
        if isinstance(reader.op, ExternOp):
            return f"the outside code of {reader.name!r} reads it whole"
        if isinstance(reader.op, ScanOp | SortOp) or (
            isinstance(reader.op, ScatterOp) and reader.op.base.op is stage.origin_op
        ):
            return f"it is stored as part of {reader.name!r}"
    return None


def shares_storage(stage: Stage) -> bool:
    """Whether ``stage`` is a scan or a scatter, or is written into the memory of one."""
    return _shared_storage(stage) is not None


def _way_out(stage: Stage) -> str:
    if isinstance(stage.op, ComputeOp):
        return "use s.cache_write for a copy that you can place"
    return "use s.cache_read for a copy that its readers can use"


def check_own_storage(stage: Stage, primitive: str) -> None:
    reason = "it is an output" if stage._schedule._is_output(stage) else _shared_storage(stage)
    if reason:
        stage._refuse(primitive, f"{reason}; {_way_out(stage)}")


def enclosing_scans(stage: Stage) -> Iterator[Stage]:
    """Yield the scans in whose steps ``stage`` runs, innermost first."""
    while stage._scan:
        stage = stage._scan
        yield stage


def check_scope(stage: Stage, scope: Any, primitive: str) -> str:
    name = scope.removesuffix(".dyn") if isinstance(scope, str) else None
    if name is None or name not in SCOPES:
        known = ", ".join(f'"{each}"' for each in SCOPES)
        stage._refuse(primitive, f"unknown scope {scope!r}; use one of {known}")
    return name


def is_movable(stage: Stage) -> bool:
    """Whether ``stage`` is an ordinary compute, and no part of a scan or a scatter."""
    return not stage._scan and not _shared_storage(stage)


def is_inlinable(stage: Stage) -> bool:
    return not (_shared_storage(stage) or stage._schedule._is_output(stage) or stage.op.reduction is not None)


def check_inline(stage: Stage) -> None:
    stage._require_loops("inline", inlined_too=True)
    check_own_storage(stage, "inline")
    if stage.op.reduction is not None:
        stage._refuse("inline", "a reduction needs loops of its own; use compute_at")
    for attached in stage._attached:
        stage._refuse("inline", f"{attached.name!r} is computed in its loops; move that first")


def _check_movable(stage: Stage, place: Place, primitive: str) -> None:
    hosts = list(_hosts(place.stage))
    moving = {stage.origin_op, *(tensor.op for tensor in first_values(stage.op))}
    if any(host is stage or (primitive == "compute_at" and host.origin_op in moving) for host in hosts):
        stage._refuse(primitive, f"{place.stage.name!r} is already computed in its loops")
    scan = stage._scan
    in_step = place.stage is scan and all(leaf.kind != "scan" for leaf in scan._leaves[depth(place) :])
    if scan and not in_step and scan not in enclosing_scans(place.stage):
        stage._refuse(primitive, f"it belongs to a step of {scan.name!r}, so it must stay inside that loop")


def _check_whole_recurrences(stage: Stage) -> None:
    """A scan, a scatter or a sort can be computed for part of its batch. Its first values go along."""
    schedule = stage._schedule
    if schedule._is_output(stage):
        stage._refuse("compute_at", "it is an output that is built up in place; leave it at the root")
    for start in map(schedule.__getitem__, first_values(stage.op)):
        if (
            schedule._is_output(start)
            or schedule._readers(start) != [stage]
            or start._with
            or any(each._with or not isinstance(stage.op, SortOp) for each in start._attached)
        ):
            reason = f"it starts from {start.name!r}, which would move with it, and has other uses"
            stage._refuse("compute_at", f"{reason}; give it an init of its own")


def _true_readers(stage: Stage) -> list[Stage]:
    """Return the stored readers. An inlined stage's choice may fall, for one of its readers, on another."""
    schedule = stage._schedule
    direct = schedule._readers(stage)
    pending, found = list(direct), dict.fromkeys(direct)
    while pending:
        if (reader := pending.pop())._inlined:
            fresh = [each for each in schedule._readers(reader) if each not in found]
            found |= dict.fromkeys(fresh)
            pending += fresh

    def is_true(reader: Stage) -> bool:
        return reader in direct or any(read.tensor.op is stage.origin_op for read in reads(expanded(reader)))

    return [each for each in found if not each._inlined and is_true(each)]


def check_compute_at(stage: Stage, place: Place) -> None:
    if isinstance(stage.op, ExternOp) or (isinstance(stage.op, SortOp) and len(stage.op.shape) == 1):
        stage._refuse("compute_at", f"{_shared_storage(stage)}; leave it at the root")
    elif not isinstance(stage.op, ComputeOp):
        _check_whole_recurrences(stage)
    elif reason := _shared_storage(stage):
        stage._refuse("compute_at", f"{reason}; {_way_out(stage)}")
    _check_movable(stage, place, "compute_at")
    schedule, parent = stage._schedule, place.stage
    position = depth(place) - 1
    inside = set(sharing(owner(parent, position), position))
    readers = schedule._readers(stage)
    if schedule._is_output(stage) and not _covers_output(stage, place):
        stage._refuse(
            "compute_at",
            f"it is an output, and the iterations of {parent.name!r} down to {place.axis.name} do not each "
            "read their own part of it; use compute_with, or s.cache_write",
        )
    pending = _true_readers(stage)
    seen = set(pending)
    while pending:
        reader = pending.pop()
        if any(host in inside for host in _hosts(reader) if host is reader or not _follows(reader, host)):
            continue
        if schedule._is_output(reader) or _shared_storage(reader):
            legal = ", ".join(f"s[{each.name!r}]" for each in readers) if len(readers) == 1 else "none"
            stage._refuse(
                "compute_at",
                f"{reader.name!r} needs it too, outside the loop {place.axis.name} of {parent.name!r}. "
                f"Stages that hold all its readers: {legal}. Fuse the readers first, with compute_with, "
                "or leave it at the root",
            )
        fresh = [each for each in schedule._readers(reader) if each not in seen]
        seen.update(fresh)
        pending += fresh


def _follows(stage: Stage, leader: Stage) -> bool:
    while stage._with:
        stage = stage._with.stage
        if stage is leader:
            return True
    return False


def _covers_output(stage: Stage, place: Place) -> bool:
    parent = place.stage
    if parent._at or parent._with or parent._scan or stage._schedule._readers(stage) != [parent]:
        return False
    reads = [read for read in parent.op.reads if read.tensor.op is stage.origin_op]
    return reads_each_once(parent._space(), depth(place), reads, stage.op.axis)


def reads_each_once(reader: IterationSpace, count: int, reads: Sequence[Read], axes: Sequence[Axis]) -> bool:
    """Whether each element along ``axes`` is read in exactly one iteration of the reader's first loops."""
    if len({tuple(map(id, read.indices)) for read in reads}) != 1:
        return False
    indices = reads[0].indices
    varying = [index for index in indices if index is not ZERO]
    for index, axis in zip(indices, axes, strict=True):
        whole = (
            Range(ZERO, fold.index(1)) if index is ZERO else index.dom if isinstance(index, Axis) else None
        )
        if whole is None or whole.min is not ZERO or whole.extent is not axis.extent:
            return False
    others = descendants(reader.relations, set(reader.roots()).difference(varying))
    aligned = any(isinstance(relation, Align) for relation in reader.relations)
    return len(set(varying)) == len(varying) and not aligned and others.isdisjoint(reader.leaves[:count])


def check_compute_with(stage: Stage, place: Place) -> None:
    leader, count = place.stage, depth(place)
    _check_movable(stage, place, "compute_with")
    if isinstance(stage.op, ScanOp) or isinstance(leader.op, ScanOp) or stage._scan is not leader._scan:
        stage._refuse("compute_with", "a scan shares its loops only with the stages of its step")
    if leader._at and _shared_storage(stage):
        stage._refuse("compute_with", f"{_shared_storage(stage)}, but {leader.name!r} is computed in parts")
    if len(stage._leaves) < count:
        stage._refuse(
            "compute_with", f"it has {len(stage._leaves)} loops, and would share {count} of {leader.name!r}"
        )
    for position, (own, other) in enumerate(zip(stage._leaves[:count], leader._leaves, strict=False)):
        if own.extent is not other.extent:
            stage._refuse(
                "compute_with",
                f"its loop {own.name} has {own.extent} iterations, but {other.name} of {leader.name!r} has "
                f"{other.extent}; split and reorder the two alike",
            )
        holder = owner(leader, position)
        loop = holder._leaves[position]
        kind, tag = holder._kinds.get(loop, LoopKind.SERIAL), holder._threads.get(loop, "")
        if own in stage._kinds and (stage._kinds[own], stage._threads.get(own, "")) != (kind, tag):
            stage._refuse(
                "compute_with", f"{own.name} and {other.name} are marked differently; mark only the leader"
            )
        for member in sharing(stage, position):
            if reason := objection(member, member._leaves[position], kind, tag):
                member._refuse("compute_with", reason)
    for producer, reader in (stage, leader), (leader, stage):
        if isinstance(reader.op, ScatterOp) and reader.op.base.op is producer.origin_op:
            stage._refuse(
                "compute_with", f"{producer.name!r} must be complete before {reader.name!r} adds to it"
            )
        for read in (read for read in reader.op.reads if read.tensor.op is producer.origin_op):
            written = Whole(producer._space(), reader._leaves[:count])
            if not reads_own_iteration(Whole(reader._space()), read, written, count):
                stage._refuse(
                    "compute_with",
                    f"{reader.name!r} reads {read}, which the same iteration of {place.axis.name} has not "
                    "finished; share fewer loops, or use compute_at",
                )


def _reducing_threads(stage: Stage) -> dict[str, Expr]:
    """Return the threads that all hold the stage's result: its reduction's, or those of one inside it."""
    found: dict[str, Expr] = {}
    for attached in stage._attached:
        found |= _reducing_threads(attached) if attached._at else {}
    for axis, tag in stage._threads.items():
        found.pop(tag, None)
        found |= {tag: axis.extent} if axis.kind == "reduce" else {}
    return found


def check_predicate(stage: Stage, predicate: Any) -> Expr:
    """Return the predicate in terms of the thread indices, if it leaves exactly one writer."""
    sharers = _reducing_threads(stage)
    if not isinstance(predicate, Expr) or predicate.dtype != BOOL or predicate.has & (Has.READ | Has.CALL):
        stage._refuse(
            "set_store_predicate", f"expected a condition such as tx.var.equal(0), not {predicate!r}"
        )
    for variable in predicate.free:
        if not (isinstance(variable, Axis) and variable.kind == "thread" and variable.name in sharers):
            stage._refuse(
                "set_store_predicate",
                f"no reduction axis is bound to {variable.name}, so some results would never be written; "
                "bind and place first, and test only those threads",
            )
    result = substitute(predicate, {variable: THREAD_INDICES[variable.name] for variable in predicate.free})
    tags = [tag for tag in sharers if THREAD_INDICES[tag] in result.free]
    extents = (sharers[tag] for tag in tags)
    counts = [min(extent.value, _MOST_THREADS) if isinstance(extent, Const) else 1 for extent in extents]
    for point in itertools.islice(itertools.product(*map(range, counts)), _MOST_THREADS):
        values = {THREAD_INDICES[tag]: fold.index(value) for tag, value in zip(tags, point, strict=True)}
        if substitute(result, values) is TRUE:
            # The first thread that qualifies writes alone: the others hold the same value.
            return fold.conjunction(index == value for index, value in values.items())
    stage._refuse(
        "set_store_predicate", f"no thread satisfies `{predicate}`, so the result would never be written"
    )
