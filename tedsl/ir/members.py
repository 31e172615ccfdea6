"""A tuple of things whose ``==`` builds a comparison."""

from __future__ import annotations

import sys
from typing import Any, SupportsIndex, TypeVar

_Member = TypeVar("_Member")


class Members(tuple[_Member, ...]):
    """Axes or tensors, which ``in``, ``index`` and ``count`` find by identity."""

    __slots__ = ()

    def __contains__(self, value: object) -> bool:
        return any(each is value for each in self)

    def count(self, value: Any) -> int:
        return sum(each is value for each in self)

    def index(self, value: Any, start: SupportsIndex = 0, stop: SupportsIndex = sys.maxsize) -> int:
        for position in range(len(self))[start:stop]:
            if self[position] is value:
                return position
        names = ", ".join(getattr(each, "name", "?") for each in self)
        raise ValueError(f"{getattr(value, 'name', value)!r} is not among ({names})")
