"""A cached property that is safe across ``fork``."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property  # noqa: TID251
else:

    class cached_property:
        """Python 3.11's takes a lock for the whole class, which the child of a fork may find held.

        Here, threads that race each compute a value, and all get the one that was stored first.
        """

        def __init__(self, function: Any) -> None:
            functools.update_wrapper(self, function)

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.__name__, self.__wrapped__(instance))
