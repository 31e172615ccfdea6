"""Accesses outside a buffer, and formulas that would make one at any size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tedsl.codegen.verify.defect import Defect, named
from tedsl.codegen.verify.intervals import NO
from tedsl.codegen.verify.search import Box, Search, call_variables
from tedsl.codegen.verify.survey import Access, Survey
from tedsl.ir.dtypes import INDEX, integer_range
from tedsl.ir.expr import ZERO, Expr, Has, Role

_LARGEST_SIZE = 2**24
_HOSTILE_DATA = (-1, 127, 2**30)


def check_preconditions(survey: Survey) -> Iterator[Defect]:
    """Report a condition on the sizes that only empty arrays meet, if any do."""
    if not survey.function.preconditions:
        return
    search = Search(survey, {})
    box: Box = {size: (1, _LARGEST_SIZE) for size in call_variables(survey) if size.role is Role.SIZE}
    for each in survey.function.preconditions:
        if search.span(each.condition, box) == NO:
            yield Defect("out-of-bounds", each.origin, each.message)


def check_bounds(survey: Survey, searches: Sequence[Search]) -> Iterator[Defect]:
    whole = {
        loop.variable: loop.end for a in survey.accesses for loop in a.spot.place.loops if loop.begin is ZERO
    }
    seen = set()
    with_data = [Search(survey, each.sizes, data) for each in searches[:1] for data in _HOSTILE_DATA]
    for access in survey.accesses:
        for axis, (index, extent) in enumerate(zip(access.indices, access.buffer.shape, strict=True)):
            key = index, extent, access.mask, access.spot.place
            if whole.get(index) is extent or key in seen:  # type: ignore[call-overload]
                continue
            seen.add(key)
            for search in with_data if index.has & Has.READ else searches:
                if defect := _overrun(access, axis, index, extent, search):
                    yield defect
                    break


def _overrun(access: Access, axis: int, index: Expr, extent: Expr, search: Search) -> Defect | None:
    span = search.span_at(index, access.spot.place)
    length = search.span(extent, {})[1]
    if span is None or (span[0] >= 0 and span[1] < length):
        return None
    least, most = integer_range(INDEX)
    region = search.region_of(access)
    for outside, end in ((length, most), 1), ((least, -1), 0):
        corner = {variable: ends[end] for variable, ends in region.box.items()}
        point = search.witness(region.where((index, outside)), corner)
        if point is None or (at := search.value(index, point)) is None:
            continue
        origin, verb = access.spot.origin, "writes" if access.writes else "reads"
        when = search.spell(point, access.spot.place.loops)
        when += f"{when and ', '}the data is {search.data}" if index.has & Has.READ else ""
        message = (
            f"{named(origin)} {verb} index {at} on axis {axis} of {access.buffer.name!r}, "
            f"whose extent is {length}{when and ', when '}{when}"
        )
        return Defect("out-of-bounds", origin, message, [(access.spot, f"{verb} outside the array")])
    return None
