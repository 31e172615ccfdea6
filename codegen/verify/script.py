"""Edit a scratch copy of a schedule, and write down each step as a line that the user can paste."""

from __future__ import annotations

import json
from typing import Any

from tedsl.ir.expr import Axis
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage


class Script:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.lines: list[str] = []
        self._names: dict[Axis, str] = {}

    def stage(self, number: int) -> Stage:
        return list(self.schedule._stages.values())[number]

    def call(self, stage: Stage, primitive: str, *args: Any, into: str = "", **options: Any) -> Any:
        """Apply a primitive. ``into`` names the axes that it returns, as "outer, inner"."""
        owner = next((each for each in args if isinstance(each, Stage)), stage)
        texts = [self._text(each, owner) for each in args] + [f"{k}={v}" for k, v in options.items()]
        result = getattr(stage, primitive)(*args, **options)
        if into:
            names = into.split(", ")
            self._names = {axis: name for axis, name in self._names.items() if name not in names}
            self._names |= zip(result if isinstance(result, tuple) else (result,), names, strict=True)
        self.lines.append(f"{into}{into and ' = '}{self._text(stage, owner)}.{primitive}({', '.join(texts)})")
        return result

    def _text(self, value: Any, owner: Stage) -> str:
        if isinstance(value, Stage):
            return f"s[{json.dumps(value.name)}]"
        if not isinstance(value, Axis):
            return json.dumps(value)
        if value.kind == "thread":
            return f"te.thread_axis({json.dumps(value.name)})"
        if value in self._names:
            return self._names[value]
        lists = {"op.axis": owner.op.axis, "op.reduce_axis": owner.op.reduce_axis}
        return next(
            f"{self._text(owner, owner)}.{attribute}[{position}]"
            for attribute, axes in (lists | {"leaf_iter_vars": owner.leaf_iter_vars}).items()
            for position, axis in enumerate(axes)
            if axis is value
        )
