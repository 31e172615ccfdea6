"""Shared and local memory, used by a launch, a block or a thread that cannot see what was put there."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence

from tedsl.codegen.verify.defect import Defect, element_text, named
from tedsl.codegen.verify.owners import has_one_owner
from tedsl.codegen.verify.search import Point, Region, Search, Undecided
from tedsl.codegen.verify.survey import Access, Launch, Survey
from tedsl.ir.expr import Expr, Var
from tedsl.ir.facts import Facts
from tedsl.ir.fold import conjuncts
from tedsl.ir.stmt import THREAD_INDICES, Buffer, For
from tedsl.ir.walk import substitute_all

_SCATTERED_POINTS = 24


def check_lifetimes(survey: Survey) -> Iterator[Defect]:
    """Such memory lasts for one launch."""
    first: dict[Buffer, Access] = {}
    for access in survey.accesses:
        buffer = access.buffer
        if buffer.scope == "global":
            continue
        writer = first.setdefault(buffer, access)
        # On the host, what stays within one loop nest is put right by binding that nest.
        nests = writer.spot.place.loops[:1], access.spot.place.loops[:1]
        together = (
            writer.spot.origin == access.spot.origin
            or survey.allocated_at(buffer).loops
            or nests[0] == nests[1] != ()
        )
        left_host = not writer.spot.place.launch and not together
        if left_host or writer.spot.place.launch is not access.spot.place.launch:
            message = (
                f"{buffer.name!r} is in {buffer.scope} memory, which lasts for one launch, "
                f"but {named(access.spot.origin)} reads it in another"
            )
            marks = [(writer.spot, f"written to {buffer.scope} memory"), (access.spot, "gone by now")]
            yield Defect("scope", writer.spot.origin, message, marks)


def check_visibility(survey: Survey, launch: Launch, searches: Sequence[Search]) -> Iterator[Defect]:
    """Each thread has its own copy of a local buffer, and each block of a shared one."""
    for buffer, accesses in launch.accesses.items():
        if buffer.scope == "global" or not accesses[0].writes:
            continue
        outside = (*survey.allocated_at(buffer).loops, *launch.spot.place.loops)
        fixed: set[Expr] = {survey.indices.get(loop.variable, loop.variable) for loop in outside}
        apart = [tag for tag in launch.bound if buffer.scope == "local" or not tag.startswith("threadIdx")]
        for loop in accesses[0].spot.place.loops[len(survey.allocated_at(buffer).loops) :]:
            if loop.thread not in apart:
                continue
            if not _depends(accesses[0], loop):
                yield from _left_out(accesses, loop, launch)
                continue
            index = survey.indices[loop.variable]
            for search in searches:
                if not has_one_owner(accesses, index, fixed - {index}, search):
                    yield from _unseen(accesses, loop, fixed, [THREAD_INDICES[tag] for tag in apart], search)
            fixed.add(index)


def _depends(access: Access, loop: For) -> bool:
    """Whether the iterations of ``loop`` write different parts."""
    return any(loop.variable in value.free for value in (*access.indices, *_guards(access)))


def _left_out(accesses: Sequence[Access], loop: For, launch: Launch) -> Iterator[Defect]:
    """Find a read by threads or blocks that lie past the end of ``loop``, and so never fill their copy."""
    ends = (each.loop.end for each in launch.bound[str(loop.thread)])
    longer = next((end for end in ends if not Facts().proves(end <= loop.end)), None)
    for read in (access for access in accesses if not access.writes and longer is not None):
        if not any(each.thread == loop.thread and each.end is loop.end for each in read.spot.place.loops):
            write = accesses[0]
            unit = "thread" if write.buffer.scope == "local" else "block"
            message = (
                f"{write.buffer.name!r} is in {write.buffer.scope} memory, of which each {unit} has its own, "
                f"but only {loop.end} along {loop.thread} would write it, and the launch has {longer}"
            )
            marks = [(write.spot, f"{loop.end} along {loop.thread}"), (read.spot, "read by the others too")]
            yield Defect("scope", write.spot.origin, message, marks, [loop])
            return


def _guards(access: Access) -> list[Expr]:
    place, found = access.spot.place, conjuncts(access.mask)
    while place.parent:
        place, found = place.parent, found + ([] if place.condition is None else conjuncts(place.condition))
    return found


def _retraces(write: Access, read: Access, variable: Expr) -> bool:
    """Whether a thread reads only what it wrote itself, in loops and under guards like those of the write."""
    if any(
        type(index) is not Var and index is not other
        for index, other in zip(write.indices, read.indices, strict=True)
    ):
        return False
    threads = {loop.thread: loop.variable for loop in read.spot.place.loops}
    twins: dict[Expr, Expr] = {
        loop.variable: threads[loop.thread]
        for loop in write.spot.place.loops
        if loop.thread and loop.thread in threads
    }
    if any(
        loop.thread and loop.variable is index for loop in write.spot.place.loops for index in write.indices
    ):
        return False
    twins |= {
        index: other for index, other in zip(write.indices, read.indices, strict=True) if type(index) is Var
    }
    own = [guard for guard in _guards(write) if variable in guard.free]
    return set(substitute_all(own, twins)) <= set(_guards(read))


def _unseen(
    accesses: Sequence[Access], loop: For, fixed: set[Expr], identity: Sequence[Expr], search: Search
) -> Iterator[Defect]:
    """Find a read of an element that others write, and the reader's own thread or block does not."""
    # A scatter combines with what an element holds, so it is no substitute for the first write.
    plain = (each for each in accesses[1:] if each.writes and not each.adds)
    writes = {access: search.region_of(access) for access in (accesses[0], *plain)}
    index, buffer = search.key(loop.variable), accesses[0].buffer
    for read in (access for access in accesses if not access.writes):
        if _retraces(accesses[0], read, loop.variable) or has_one_owner(
            (accesses[0], read), index, fixed - {index}, search
        ):
            continue
        # The first and the last reader are the likeliest to be far from an element's writer.
        whole = search.region_of(read, lazily=True)
        ends = [whole.limited({index: (at, at)}) for at in dict.fromkeys(whole.box.get(index, ()))]
        for point in itertools.chain(*map(search.examples, (whole, *ends)), _scattered(whole, search)):
            if (element := search.element(read, point)) is None:
                continue
            regions = [
                region.pinned(point, fixed - {index}).at(each, element) for each, region in writes.items()
            ]
            try:
                if any(search.solve(region.pinned(point, identity)) is not None for region in regions):
                    continue
            except Undecided:
                continue
            if (owner := search.witness(regions[0])) is not None and owner[index] != point[index]:
                unit = "thread" if buffer.scope == "local" else "block"
                message = (
                    f"{buffer.name!r} is in {buffer.scope} memory, of which each {unit} has its own, but "
                    f"{named(read.spot.origin)} at {loop.thread} = {point[index]} reads "
                    f"{element_text(buffer, element)}, which {loop.thread} = {owner[index]} wrote"
                )
                marks = [
                    (accesses[0].spot, f"each {unit} writes a part"),
                    (read.spot, "reads another's part"),
                ]
                yield Defect("scope", accesses[0].spot.origin, message, marks, [loop])
                return


def _scattered(region: Region, search: Search) -> Iterator[Point]:
    """Loops that are shifted unlike each other differ only in some lanes of some rows, at no corner."""
    numbers = random.Random(0)
    for _ in range(_SCATTERED_POINTS):
        target = {
            variable: numbers.randint(*span) for variable, span in region.box.items() if span[0] < span[1]
        }
        if (point := search.witness(region, target)) is not None:
            yield point
