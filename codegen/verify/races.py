"""Iterations that run at once and touch one element, which at least one of them writes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from tedsl.codegen.passes.vector_width import lane_count
from tedsl.codegen.verify.defect import Defect, element_text, named
from tedsl.codegen.verify.intervals import Span
from tedsl.codegen.verify.owners import has_one_owner
from tedsl.codegen.verify.search import Search
from tedsl.codegen.verify.survey import Access, Launch, Spot, Survey
from tedsl.ir.expr import ONE, Binary, Const, Expr
from tedsl.ir.stmt import THREAD_INDICES, LoopKind
from tedsl.target import Target

_FAR = 2**62
_MOST_PAIRS = 64


class _Contest(NamedTuple):
    """The iterations of ``variable``, with ``fixed`` the same in all, and their accesses to one buffer."""

    loop: Spot
    variable: Expr
    fixed: Collection[Expr]
    accesses: Sequence[Access]
    who: str
    lanes: int = 0
    """For a vector loop: how many neighbouring iterations run together, statement by statement."""
    adds_are_safe: bool = True


def check_cpu_races(survey: Survey, searches: Sequence[Search], target: Target) -> Iterator[Defect]:
    """Check the parallel and the vector loops."""
    for spot, buffers in survey.concurrent.items():
        loop, depth = spot.loop, len(spot.place.loops)
        is_vector = loop.kind is LoopKind.VECTOR
        lanes = lane_count(loop.end - loop.begin, target) if is_vector else 0
        if target.kind == "cuda" and not is_vector:
            continue
        fixed = [survey.indices.get(each.variable, each.variable) for each in spot.place.loops]
        fixed += THREAD_INDICES.values() if spot.place.launch else ()
        who = f"{'lanes' if is_vector else 'parallel iterations'} of {loop.variable.name}"
        for buffer, accesses in buffers.items():
            if len(survey.allocated_at(buffer).loops) <= depth and not _by_lane(
                accesses, loop.variable, lanes
            ):
                contest = _Contest(spot, loop.variable, fixed, accesses, who, lanes, is_vector)
                yield from _race(contest, searches)


def _by_lane(accesses: Sequence[Access], variable: Expr, lanes: int) -> bool:
    """Whether the buffer has an element for each lane, as the accumulator of a reduction does."""
    match accesses[0].indices[-1:]:
        case (Binary("%", left, Const(period)) as index,) if lanes and left is variable and period >= lanes:
            return all(access.indices[-1] is index for access in accesses)
    return False


def check_gpu_races(survey: Survey, launch: Launch, searches: Sequence[Search]) -> Iterator[Defect]:
    """Blocks must not meet at all. Threads get barriers between statements, so they race only within one."""
    several = [tag for tag, spots in launch.bound.items() if any(each.loop.end is not ONE for each in spots)]
    blocks = [tag for tag in several if tag.startswith("blockIdx")]
    for buffer, accesses in launch.accesses.items():
        if buffer.scope == "local" or not any(access.writes for access in accesses):
            continue
        outside = (*survey.allocated_at(buffer).loops, *launch.spot.place.loops)
        fixed = [survey.indices.get(loop.variable, loop.variable) for loop in outside]
        for tag in blocks if buffer.scope == "global" else ():
            index = THREAD_INDICES[tag]
            # Of what a launch allocates, each block has its own, unless the blocks fill it together.
            together = any(access.writes and access.spot.place.is_under(tag) for access in accesses)
            if index in set(fixed) or (survey.allocated_at(buffer).launch and not together):
                fixed.append(index)
            else:
                loop = next(
                    (each for each in launch.bound[tag] if each.statement in accesses[0].spot.place.loops),
                    launch.bound[tag][0],
                )
                yield from _race(_Contest(loop, index, [*fixed], accesses, f"blocks along {tag}"), searches)
                fixed.append(index)
        for spot, group in itertools.groupby(accesses, lambda access: access.spot):
            own, inner = list(group), spot.place.loops[len(survey.allocated_at(buffer).loops) :]
            # Each block of a cluster has its own shared memory.
            rivals = ("threadIdx", "clusterIdx") if buffer.scope == "global" else ("threadIdx",)
            loops = [loop for loop in inner if loop.thread in several and loop.thread.startswith(rivals)]
            free = {survey.indices[loop.variable] for loop in loops}
            every = {survey.indices.get(loop.variable, loop.variable) for loop in spot.place.loops}
            still = (every | set(THREAD_INDICES.values())) - free
            for each in loops:
                assert each.thread
                loop = next(bound for bound in launch.bound[each.thread] if bound.statement is each)
                index, who = THREAD_INDICES[each.thread], f"threads along {each.thread}"
                yield from _race(_Contest(loop, index, still, own, who), searches)
                if buffer.scope == "global":
                    # No barrier parts the iterations of the loops inside, as far as writes go.
                    nested = spot.place.loops[spot.place.loops.index(each) + 1 :]
                    turning = {inside.variable for inside in nested if not inside.thread}
                    writes = [access for access in own if access.writes] if turning else []
                    yield from _race(_Contest(loop, index, still - turning, writes, who), searches)
                still = still | {index}


def _race(contest: _Contest, searches: Sequence[Search]) -> Iterator[Defect]:
    accesses = contest.accesses
    if not any(access.writes for access in accesses) or contest.lanes == 1:
        return
    if contest.adds_are_safe and all(access.adds for access in accesses):
        return
    for search in searches:
        if has_one_owner(accesses, contest.variable, contest.fixed, search):
            continue
        pairs = (
            (first, second)
            for k, second in enumerate(accesses)
            for first in accesses[: k + 1]
            if (first.writes or second.writes) and not (contest.adds_are_safe and first.adds and second.adds)
        )
        for first, second in itertools.islice(pairs, _MOST_PAIRS):
            if defect := _collision(contest, first, second, search):
                yield defect
                return


def _collision(contest: _Contest, first: Access, second: Access, search: Search) -> Defect | None:
    """``first`` stands no later in the program than ``second``."""
    variable, fixed = contest.variable, set(contest.fixed)
    if has_one_owner((first, second), variable, fixed, search):
        return None
    rivals: Callable[[int], Sequence[Span]] = lambda at: ((at + 1, _FAR), (-_FAR, at - 1))  # noqa: E731
    if contest.lanes:
        # Lanes run `first` before `second`, which is wrong only if an earlier iteration has `second`.
        rivals = lambda at: ((at - at % contest.lanes, at - 1),)  # noqa: E731
        common = set(first.spot.place.loops) & set(second.spot.place.loops)
        fixed |= {search.key(loop.variable) for loop in common} - {variable}
    others = search.region_of(second, lazily=True)
    for point in search.examples(search.region_of(first, lazily=True)):
        element = search.element(first, point)
        for span in rivals(point[variable]) if element is not None else ():
            assert element is not None
            rival = search.witness(others.pinned(point, fixed).limited({variable: span}).at(second, element))
            if rival is not None:
                return _defect(contest, (first, point[variable]), (second, rival[variable]), element, search)
    return None


def _defect(
    contest: _Contest, a: tuple[Access, int], b: tuple[Access, int], element: Sequence[int], search: Search
) -> Defect:
    (writer, one), (other, two) = (a, b) if a[0].writes else (b, a)
    loop, what = contest.loop.loop, element_text(writer.buffer, element)
    clash = f"{one} writes {what}, and {two} reads it"
    if other.writes:
        clash = f"{min(one, two)} and {max(one, two)} both write {what}"
    sizes = search.spell({}, ())
    message = f"{named(writer.spot.origin)} has a race between the {contest.who}: {clash}"
    marks = {other.spot: "written here too" if other.writes else "read here", writer.spot: "written here"}
    return Defect(
        "race",
        writer.spot.origin,
        message + (f" (when {sizes})" if sizes else ""),
        [(contest.loop, "these iterations run at once"), *marks.items()],
        [loop],
    )
