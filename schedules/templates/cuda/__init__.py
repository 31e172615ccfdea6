"""Schedule any graph for a GPU."""

from __future__ import annotations

from tedsl.lang.tensor import ComputeOp, ScanOp
from tedsl.schedules.templates.flow import flow_graph
from tedsl.schedules.templates.inline import inline_cheap_stages
from tedsl.schedules.templates.loops import fused
from tedsl.schedules.templates.request import Request
from tedsl.schedules.threads import thread_axis


def schedule_for_cuda(request: Request) -> None:
    inline_cheap_stages(request.schedule.stages, request.is_custom)
    for node in flow_graph(request.schedule):
        stage = node.stage
        if node.is_input or request.is_custom(stage) or isinstance(stage.op, ScanOp):
            continue
        axes = node.spatial if isinstance(stage.op, ComputeOp) or node.spatial else node.reduced
        block, thread = stage.split(fused(stage, axes), 128)
        stage.bind(block, thread_axis("blockIdx.x"))
        stage.bind(thread, thread_axis("threadIdx.x"))
