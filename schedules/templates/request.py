"""What a template is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tedsl.lang.tensor import Tensor
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.choices import Choices
from tedsl.schedules.templates.registry import TEMPLATES
from tedsl.target import Target


class Request(NamedTuple):
    schedule: Schedule
    target: Target
    choices: Choices
    rewrites: frozenset[str]
    donated: tuple[Tensor, ...]
    memory_budget: int | None
    start: Callable[[], Schedule]
    """Makes the schedule as every template first sees it."""

    def restarted(self) -> Request:
        return self._replace(schedule=self.start())

    def rewrite(self, name: str) -> bool:
        """Apply a rewrite, unless the user turned it off."""
        return name in self.rewrites and self.schedule.rewrite(name)

    def is_custom(self, stage: Stage) -> bool:
        """Whether a user's template will schedule ``stage``, which must then be left alone."""
        return (stage.origin_op.tag, self.target.kind) in TEMPLATES
