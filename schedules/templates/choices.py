"""The decisions that a template leaves to the tuner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

_Option = TypeVar("_Option")


class Knob(NamedTuple):
    options: tuple[Any, ...]
    default: Any


class Choices:
    """Answers a template's questions from ``values``, and notes each one in ``knobs``: the search space."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self.values = dict(values or {})
        self.knobs: dict[str, Knob] = {}

    def pick(self, name: str, options: Sequence[_Option], default: _Option) -> _Option:
        """Return the chosen option. Any other value, as from an outdated record, gives the default."""
        allowed = tuple(dict.fromkeys((*options, default)))
        self.knobs[name] = Knob(allowed, default)
        chosen = self.values.get(name, default)
        return next((option for option in allowed if option == chosen), default)

    def flag(self, name: str, default: bool) -> bool:
        return self.pick(name, (False, True), default)
