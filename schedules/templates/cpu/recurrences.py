"""Scans and scatters: their steps stay in order, and their independent axes go to threads and lanes."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.lang.tensor import ScanOp, ScatterOp
from tedsl.schedules.fusion.costs import estimate, moving, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.templates.cpu.machine import LEAST_PARALLEL_WORK, MOST_LANES, fitted, register_lanes
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request


def schedule_scan(node: Node, nodes: Sequence[Node], request: Request) -> None:
    stage, op = node.stage, node.stage.op
    assert isinstance(op, ScanOp)
    cell = [each for each in nodes if each.stage._scan is stage and not each.is_input]
    time, *outer = op.axis
    inner = []
    last = op.state[0].ndim - 1
    if op.batch and op.batch[-1] == last:
        outer[-1], lane = stage.split(outer[-1], fitted(MOST_LANES, estimate(outer[-1].extent)))
        inner = [lane]
    order_first(stage, (*outer, time, *inner))
    if outer and sum(each.work for each in cell) >= LEAST_PARALLEL_WORK:
        stage.parallel(fused(stage, outer))
    for each in cell if op.dimension != last else ():
        if each.spatial and not request.is_custom(each.stage):
            each.stage.vectorize(each.spatial[-1])


def schedule_scatter(node: Node, request: Request) -> None:
    stage, op = node.stage, node.stage.op
    assert isinstance(op, ScatterOp)
    outer, inner = moving(op.axis), []
    if outer and op.indices[-1] is outer[-1]:
        lanes = fitted(4 * register_lanes([node], request.target), estimate(outer[-1].extent))
        outer[-1], lane = stage.split(outer[-1], lanes)
        inner = [lane]
        stage.vectorize(lane)
    order_first(stage, (*outer, *op.reduce_axis, *inner))
    if outer and volume(node.axes) * node.cost >= LEAST_PARALLEL_WORK:
        stage.parallel(fused(stage, outer))
