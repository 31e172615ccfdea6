"""The checks of launches: what is bound to which thread index, and whether the GPU has room for it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from tedsl.codegen.verify.barriers import check_barriers
from tedsl.codegen.verify.defect import Defect, named
from tedsl.codegen.verify.races import check_gpu_races
from tedsl.codegen.verify.scopes import check_lifetimes, check_visibility
from tedsl.codegen.verify.search import Search
from tedsl.codegen.verify.survey import Launch, Spot, Survey
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import ONE, Const, Expr
from tedsl.ir.stmt import Buffer, Combine, For, Let, Stmt, Store, expressions, statements
from tedsl.ir.walk import loads
from tedsl.target import Target

_LARGEST_CLUSTER = 16
"""With the opt-in that the launcher makes."""
_MOST_LOCAL_BYTES = 512 * 1024


def check_gpu(survey: Survey, searches: Sequence[Search], target: Target) -> Iterator[Defect]:
    """A launch whose bindings are wrong has no meaning, so it is spared the checks that would follow."""
    if target.kind != "cuda":
        yield from _bound_on_cpu(survey)
        return
    strays = list(check_lifetimes(survey))
    yield from strays
    yield from _on_host(survey, {defect.origin for defect in strays})
    for launch in survey.launches:
        if (
            wrong := [*_bound_twice(survey, launch)]
            or [*_differing_extents(launch)]
            or [*_short_hosts(launch)]
        ):
            yield from wrong
            continue
        yield from _too_many_threads(launch, target)
        yield from _too_much_memory(survey, launch, target, {defect.origin for defect in strays})
        yield from check_visibility(survey, launch, searches)
        yield from check_gpu_races(survey, launch, searches)
    yield from check_barriers(survey, searches)


def _length(spot: Spot) -> int | None:
    end = spot.loop.end
    return end.value if isinstance(end, Const) else None


def _bound_on_cpu(survey: Survey) -> Iterator[Defect]:
    stages: dict[object, list[Spot]] = {}
    for spot in survey.bound:
        stages.setdefault(spot.origin, []).append(spot)
    for spots in stages.values():
        origin, tags = spots[0].origin, dict.fromkeys(str(spot.loop.thread) for spot in spots)
        message = f"{named(origin)} is bound to {' and '.join(tags)}, but the target is a CPU"
        marks = [(spot, "only a GPU has this index") for spot in spots]
        yield Defect("gpu-loop", origin, message, marks, [spot.loop for spot in spots])


def _on_host(survey: Survey, reported: set[object]) -> Iterator[Defect]:
    """A stage that is computed in the loops of another needs no binding of its own."""
    stores = [
        access
        for access in survey.accesses
        if access.writes and not access.spot.place.launch
        # The host may call a library.
        if not any(loop.intrinsic for loop in access.spot.place.loops)
    ]
    groups: dict[object, list[Spot]] = {}
    for access in stores:
        groups.setdefault(access.spot.origin, []).append(access.spot)
    touched: dict[object, Buffer] = {}
    for access in survey.accesses:
        if access.buffer.scope == "global" and not access.spot.place.launch:
            best = touched.setdefault(access.spot.origin, access.buffer)
            if not access.writes and len(access.buffer.shape) > len(best.shape):
                touched[access.spot.origin] = access.buffer
    for spots in groups.values():
        spot = max(spots, key=lambda each: len(each.place.loops))
        origin, place, marked = spot.origin, spot.place, None
        # A scan stores nothing itself, and the loop over its steps is the host's by right.
        owners = (loop.origin for loop in place.loops if loop.origin in groups)
        if origin in reported or next(owners, origin) != origin:
            continue
        while place.parent:
            if isinstance(place.header, For) and place.header.origin == origin:
                marked = Spot(place.header, place.parent)
            place = place.parent
        memory = touched[origin].name if origin in touched else getattr(origin, "name", "")
        message = f"{named(origin)} would run on the host, but {memory!r} is in GPU memory"
        marks = [(marked, "bound to no block or thread"), (spot, "")] if marked else [(spot, "in no launch")]
        yield Defect("unbound", origin, message, marks)


def _bound_twice(survey: Survey, launch: Launch) -> Iterator[Defect]:
    """Threads may share out a nested loop only for work that is the same for all of them."""
    for tag, spots in launch.bound.items():
        around = {spot.statement: spot for spot in spots}
        for spot in spots:
            outer, inner = next((each for each in spot.place.loops if each.thread == tag), None), spot.loop
            if outer is None:
                continue
            body = list(statements(inner.body))
            varying = _varying(outer, inner)
            differs = any(_uses(each, varying) for each in body)
            private = any(
                isinstance(each, Store)
                and outer in survey.allocated_at(each.buffer).loops
                and not (each.buffer.scope != "local" and tag.startswith("threadIdx"))
                and any(inner.variable in index.free for index in each.indices)
                for each in body
            )
            if differs or private:
                message = (
                    f"{named(spot.origin)} binds {inner.variable.name} to {tag} inside "
                    f"{outer.variable.name}, which is bound to {tag} already, so only the iterations in "
                    "which the two are equal would run"
                )
                marks = [(around[outer], f"takes {tag}"), (spot, f"takes {tag} again")]
                yield Defect("bound-twice", spot.origin, message, marks, [inner])


def _varying(outer: For, until: For) -> set[Expr | Buffer]:
    """Return the variables and the private buffers that differ between iterations of ``outer``."""
    found: set[Expr | Buffer] = {outer.variable}
    for statement in itertools.takewhile(lambda each: each is not until, statements(outer.body)):
        match statement:
            case Store(buffer) if buffer.scope != "shared" and _uses(statement, found):
                found.add(buffer)
            case Let(variable) if _uses(statement, found):
                found.add(variable)
            case Combine(_, results, _, threads) if outer.thread not in threads and _uses(statement, found):
                found.update(results)
    return found


def _uses(statement: Stmt, varying: set[Expr | Buffer]) -> bool:
    values = expressions(statement)
    return any(not varying.isdisjoint(value.free) for value in values) or any(
        load.buffer in varying for load in loads(values)
    )


def _differing_extents(launch: Launch) -> Iterator[Defect]:
    for tag, spots in launch.bound.items():
        sized = [spot for spot in spots if _length(spot) is not None]
        # The last stage sets the size of the launch; failing that, the outermost loop.
        ranked = sorted(sized, key=lambda spot: (spot.origin != launch.spot.origin, len(spot.place.loops)))
        first = ranked[0] if ranked else None
        for spot in sized:
            if first and (wanted := _length(first)) != _length(spot):
                message = (
                    f"{named(spot.origin)} binds {_length(spot)} iterations to {tag}, "
                    f"but {named(first.origin)} binds {wanted} in the same launch"
                )
                marks = [(first, f"{wanted} along {tag}"), (spot, f"{_length(spot)} along {tag}")]
                yield Defect("extent-mismatch", spot.origin, message, marks, [spot.loop], wanted or 1)


def _short_hosts(launch: Launch) -> Iterator[Defect]:
    """The threads past the end of a loop skip its body, and so could not do their part of a nested one."""
    for tag, spots in launch.bound.items():
        around = {spot.statement: spot for spot in spots}
        for spot in spots:
            outer = next((each for each in spot.place.loops if each.thread == tag), None)
            if outer is None:
                continue
            longer = next((each for each in spots if each.loop.end not in {outer.end, ONE}), None)
            if longer is not None:
                message = (
                    f"{named(spot.origin)} shares out {spot.loop.variable.name} inside a loop over "
                    f"{outer.end} of {tag}, but the launch may have {longer.loop.end}"
                )
                marks = [(around[outer], f"{outer.end} along {tag}"), (spot, "needs every one")]
                yield Defect("bound-twice", spot.origin, message, marks, [spot.loop])


def _too_many_threads(launch: Launch, target: Target) -> Iterator[Defect]:
    sizes = {tag: max(_length(spot) or 1 for spot in spots) for tag, spots in launch.bound.items()}
    threads = {tag: size for tag, size in sizes.items() if tag.startswith("threadIdx")}
    total, most = math.prod(threads.values()), target.max_threads_per_block
    limits = {"clusterIdx.x": _LARGEST_CLUSTER if target.max_cluster_size > 1 else 1}
    for axis, block, grid in zip("xyz", target.max_block_dims, target.max_grid_dims, strict=True):
        limits |= {f"threadIdx.{axis}": block, f"blockIdx.{axis}": grid}
    limits["blockIdx.x"] //= sizes.get("clusterIdx.x", 1)
    for spot in launch.bound.get("clusterIdx.x", ()):
        if _length(spot) is None:
            message = f"{named(spot.origin)} has clusters of {spot.loop.end} blocks, which is no constant"
            marks = [(spot, "not a constant")]
            yield Defect("grid-limit", spot.origin, message, marks, [spot.loop], target.max_cluster_size)
    for tag in sorted(sizes, key=lambda tag: -sizes[tag]):
        unit = "threads" if tag in threads else "blocks"
        need, limit, room = f"{sizes[tag]} {unit} along {tag}", limits[tag], limits[tag]
        if tag in threads:
            room = min(room, max(most // (total // sizes[tag]), 1))
            if sizes[tag] <= limit and total > most and sizes[tag] == max(threads.values()):
                need, limit = f"{total} threads in a block", most
            elif sizes[tag] <= limit:
                continue
        elif sizes[tag] <= limit:
            continue
        spots = sorted(launch.bound[tag], key=lambda spot: len(spot.place.loops))
        message = f"{named(spots[0].origin)} needs {need}, and sm_{target.arch} allows {limit}"
        marks = [(spots[0], f"{sizes[tag]} {unit}")]
        loops = [spot.loop for spot in spots]
        yield Defect(
            "thread-limit" if tag in threads else "grid-limit", spots[0].origin, message, marks, loops, room
        )


def _too_much_memory(
    survey: Survey, launch: Launch, target: Target, reported: set[object]
) -> Iterator[Defect]:
    """A symbolic extent counts as 1 here, and is checked at the launch."""
    for scope, limit, unit in (
        ("shared", target.max_shared_bytes, "block"),
        ("local", _MOST_LOCAL_BYTES, "thread"),
    ):
        sizes = {
            buffer: math.prod(getattr(extent, "value", 1) for extent in buffer.shape)
            * byte_size(buffer.dtype)
            * (getattr(survey.allocations[buffer].statement, "stages", 1) if scope == "shared" else 1)
            for buffer in launch.accesses
            if buffer.scope == scope and buffer in survey.allocations
            if survey.allocations[buffer].origin not in reported
        }
        if (total := sum(sizes.values())) > limit:
            largest = sorted(sizes, key=lambda buffer: -sizes[buffer])
            origin = survey.allocations[largest[0]].origin
            message = (
                f"{named(origin)} brings the {scope} memory of a {unit} to {total:,} bytes, "
                f"and sm_{target.arch} has {limit:,}"
            )
            marks = [(survey.allocations[buffer], f"{sizes[buffer]:,} bytes") for buffer in largest[:3]]
            yield Defect("memory-limit", origin, message, marks)
