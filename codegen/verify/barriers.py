"""Barriers and reductions across threads that only some of those threads reach."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tedsl.codegen.verify.defect import Defect, named
from tedsl.codegen.verify.intervals import NO
from tedsl.codegen.verify.search import Region, Search
from tedsl.codegen.verify.survey import Place, Spot, Survey
from tedsl.ir.stmt import THREAD_INDICES, Barrier, Combine

_BLOCK = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


def check_barriers(survey: Survey, searches: Sequence[Search]) -> Iterator[Defect]:
    for spot in survey.meetings:
        match spot.statement:
            case Combine(threads=tags):
                pass
            case Barrier(level):
                tags = _BLOCK if level == "block" else (*_BLOCK, "clusterIdx.x")
        for search in searches:
            if defect := _absentee(spot, tags, search):
                yield defect
                break


def _absentee(spot: Spot, tags: Sequence[str], search: Search) -> Defect | None:
    """Find a thread that arrives, and one that it would wait for and that turns away."""
    party = {THREAD_INDICES[tag] for tag in tags}
    place: Place = spot.place
    while place.parent and place.header and place.launch:
        inside, outside = search.region(place), search.region(place.parent)
        for condition, _ in inside.goals[len(outside.goals) :]:
            if party.isdisjoint(map(search.key, condition.free)):
                continue
            for point in search.examples(search.region(spot.place)):
                others = Region(inside.box, outside.goals).pinned(point, point.keys() - party)
                if (absent := search.witness(others.where((condition, NO)))) is None:
                    continue
                tag = next(tag for tag in tags if absent[THREAD_INDICES[tag]] != point[THREAD_INDICES[tag]])
                what = "barrier" if isinstance(spot.statement, Barrier) else "reduction across threads"
                message = (
                    f"{named(spot.origin)} has a {what} at which {tag} = {point[THREAD_INDICES[tag]]} "
                    f"would wait for ever, since {tag} = {absent[THREAD_INDICES[tag]]} never arrives"
                )
                marks = [
                    (Spot(place.header, place.parent), "differs between threads"),
                    (spot, "waits for all"),
                ]
                loops = [loop for loop in spot.place.loops if loop.thread == tag]
                return Defect("divergent-barrier", spot.origin, message, marks, loops)
        place = place.parent
    return None
