"""The trials that tuning made for a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tedsl.driver.program import Program


class Trial(NamedTuple):
    seconds: float | None
    """None if the trial failed."""
    choices: Mapping[str, Any]


def tuning_history(program: Program | None) -> list[Trial]:
    """Return the recorded trials in their order, the default schedule first."""
    return []
