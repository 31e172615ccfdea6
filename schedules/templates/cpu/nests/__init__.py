"""Choose a stage's loop nest by cost.

A matrix product, a convolution, a distance and a transposition are one case here: a formula whose
accesses have strides, and whose operands lack some axes and so can be reused. ``body`` describes that,
``search`` lists the candidates, ``estimate`` ranks them, and ``apply`` writes the best into the schedule.
The runners-up are the tuner's options, best first.
"""

from __future__ import annotations

from tedsl.analysis.access import nonunit
from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import ZERO
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules.fusion.chunks import WHOLE, Part
from tedsl.schedules.fusion.costs import volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.relations import Fuse
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cpu.nests.accesses import members
from tedsl.schedules.templates.cpu.nests.apply import apply_candidate
from tedsl.schedules.templates.cpu.nests.body import Body
from tedsl.schedules.templates.cpu.nests.candidate import blocking_name, tile_name
from tedsl.schedules.templates.cpu.nests.search import Search
from tedsl.schedules.templates.request import Request

__all__ = ["prefers_nest", "schedule_nest"]

_SMALL = 2**12
"""Iterations that take less time than leaving a row group does."""
_FEW_COLUMNS = 1024
_LEAST_GAIN = 1.3
_STORED_BYTES = 16
"""For each cycle, of a result that a row group would have kept in the nearest cache."""
_TILES, _BLOCKINGS = 16, 8
"""How many a tuner may try."""


def prefers_nest(node: Node, request: Request, part: Part = WHOLE) -> bool:
    """Whether a stage is faster in a nest of its own than in a row group. The schedule is not changed.

    A row group shares its loads with its neighbours, but has no register tile and packs nothing.
    """
    stage = node.stage
    if not isinstance(stage.op, ComputeOp) or any(isinstance(each, Fuse) for each in stage._relations):
        return False
    axes = nonunit(node.axes)
    if len(axes) < 2 or part.volume(axes) <= _SMALL or not nonunit(node.spatial):
        return False
    if any(axis.extent is ZERO for axis in axes) or _is_streamed(node):
        return False
    search = Search(body := Body(stage, part, request.target, may_split=not part and not stage._scan))
    nest = search.best()[0].score
    stored = 0 if node.is_output else body.volume(body.spatial) * body.store.element / _STORED_BYTES
    return search.plain(_row_groups_axis(body)) > _LEAST_GAIN * nest + stored


def _row_groups_axis(body: Body) -> int:
    """Return the axis that a row group would put in its lanes."""
    last = members(body.spatial & ~body.phases)[-1]
    loads = [each for each in body.term().loads.values() if each.axes & body.reduced]
    everything = body.spatial | body.reduced
    if body.volume(body.reduced) < 2 * body.lanes or any(
        x.axes == everything and x.strides[last] == 1 for x in loads
    ):
        return last
    return max(members(body.reduced), key=lambda axis: (sum(x.strides[axis] == 1 for x in loads), axis))


def _is_streamed(node: Node) -> bool:
    """Whether the largest reads take each element once, along one axis, so that no tile could save a load."""
    axes, reads = frozenset(nonunit(node.axes)), node.all_reads()
    whole = [read for read in reads if read.free >= axes]
    if node.reduced and any(len(index.free & axes) > 1 for read in whole for index in read.indices):
        return False
    if node.reduced and any(not axes <= read.free and len(read.free & axes) > 1 for read in reads):
        return False
    accesses = whole if node.reduced else [read for read in node.accesses() if len(read.free & axes) > 1]
    last = [next(i.free & axes for i in reversed(read.indices) if i.free & axes) for read in accesses]
    if not node.reduced:
        column = nonunit(node.spatial)[-1]
        return all(column in own or column not in read.free for own, read in zip(last, accesses, strict=True))
    along = frozenset.intersection(*last) if whole else frozenset()
    sources = [each for each, own in node.reads.items() if any(read.free >= axes for read in own)]
    # A row group would give long columns, of which there are few, to one thread, or gather along them.
    is_narrow = volume(node.spatial) < _FEW_COLUMNS <= volume(node.reduced)
    is_shared = not is_narrow and any(len(each.readers) > 1 or not each.is_input for each in sources)
    return bool(along) and (is_shared or not along.isdisjoint(node.reduced))


def schedule_nest(node: Node, request: Request, part: Part = WHOLE, key: str | None = None) -> None:
    """Schedule all of a stage, or the ``part`` of it that one chunk covers. ``key`` names its knobs."""
    stage = node.stage
    key = key or f"stage{node.number}"
    rounds = node.is_output and any(dtype in HALVES for dtype in stage.op.dtypes)
    if rounds and nonunit(node.reduced) and not part and not stage._scan:
        # The partial sums need float32 memory of their own.
        sums = request.schedule.cache_write(list(stage.origin_op.outputs), "global")[0]
        _schedule(stage, WHOLE, request, f"{key}.rounding")
        stage = request.schedule[sums]
    _schedule(stage, part, request, key, may_split=not part and not stage._scan)


def _schedule(stage: Stage, part: Part, request: Request, key: str, may_split: bool = False) -> None:
    body = Body(stage, part, request.target, may_split=may_split)
    if not body.axes or any(axis.extent is ZERO for axis in body.axes):
        return
    search, pick = Search(body), request.choices.pick
    tiles = {tile_name(body, tile): tile for tile in search.tiles()[:_TILES]}
    ranking = search.blockings(tiles[pick(f"{key}.tile", list(tiles), next(iter(tiles)))])
    blockings = {blocking_name(each[1]): each for each in ranking[:_BLOCKINGS]}
    estimate, best = blockings[pick(f"{key}.blocks", list(blockings), next(iter(blockings)))]
    if best.parts == 1:
        apply_candidate(body, best, estimate.cycles)
        return
    axis = next(body.axes[axis] for axis in members(body.reduced) if body.sizes[axis] >= best.parts)
    partial = request.schedule.rfactor(stage.output(), stage.split(axis, nparts=best.parts)[0])
    _schedule(
        request.schedule[partial[0] if isinstance(partial, tuple) else partial],
        WHOLE,
        request,
        f"{key}.parts",
    )
    _schedule(stage, WHOLE, request, f"{key}.total")
