"""The stages that share a loop over chunks, and carry results out of it: copies, and sums across rows."""

from __future__ import annotations

import math

from tedsl.schedules.fusion.chunks import Budget, Part
from tedsl.schedules.fusion.costs import estimate, moving
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.templates.cpu.machine import LEAST_PARALLEL_WORK, fitted, register_lanes
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

BUDGET = Budget(bytes=48 * 2**20, step=24, least_rows=96)


def schedule_chunk_edge(node: Node, part: Part, request: Request) -> None:
    stage = node.stage
    own = moving(stage.leaf_iter_vars[len(part.shared) :])
    spatial = [axis for axis in own if axis.kind == "spatial"]
    reduced = [axis for axis in own if axis.kind == "reduce"]
    if not spatial:
        return
    along_rows = len(spatial) == 1 and spatial[0] in set(part.inner.values()) and reduced
    axis = reduced[-1] if along_rows else spatial[-1]
    outer, lane = stage.split(axis, fitted(4 * register_lanes([node], request.target), estimate(axis.extent)))
    (reduced if along_rows else spatial)[-1] = outer
    order_first(stage, (*part.shared, *spatial, *reduced, lane))
    if math.prod(estimate(each.extent) for each in own) * node.cost >= LEAST_PARALLEL_WORK:
        stage.parallel(fused(stage, spatial))
    stage.vectorize(lane)
