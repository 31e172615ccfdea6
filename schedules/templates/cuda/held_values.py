"""Find the costly values that threads can keep in registers between their passes over a row."""

from __future__ import annotations

from collections.abc import Callable

from tedsl.lang.tensor import Operation
from tedsl.schedules.fusion.flow import Node, flow_graph
from tedsl.schedules.fusion.groups import find_groups
from tedsl.schedules.fusion.inline import inline_cheap_stages
from tedsl.schedules.schedule import create_schedule
from tedsl.schedules.templates.choices import Choices
from tedsl.schedules.templates.cuda.row_plan import RowShape, plan_rows
from tedsl.schedules.templates.request import Request

_MOST_BYTES = 8
"""For each element. With more, a thread has too few elements to repay its share of the reductions."""


def values_to_hold(
    request: Request, eligible: Callable[[Node, Request], bool], by_rows: Callable[[Node, Request], bool]
) -> set[Operation]:
    """Anywhere else, storing such a value costs more than computing it again.

    Whether it stays in registers shows only once the stages are grouped, so that is tried on a copy.
    """
    copy = create_schedule([tensor for op in request.schedule.outputs for tensor in op.outputs])
    trial = request._replace(schedule=copy, choices=Choices())
    inline_cheap_stages(copy.stages, trial.is_custom)
    held: set[Operation] = set()
    for group in find_groups(flow_graph(copy), lambda n: eligible(n, trial), lambda n: by_rows(n, trial)):
        if not group.rows[group.anchor] or not group.inner(group.anchor):
            continue
        shape = RowShape(group)
        if shape.kept and shape.regular and plan_rows(shape, trial).scope == "local":
            wanted = shape.register_bytes() <= _MOST_BYTES
            if not request.choices.flag("recompute", not wanted):
                held.update(node.stage.origin_op for node in shape.kept)
    return held
