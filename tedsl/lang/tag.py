"""Tags: what a computation claims about its own shape. ``compute`` checks each claim."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from tedsl.errors import DTypeError, located

__all__ = ["ELEMWISE", "BROADCAST", "INJECTIVE", "COMM_REDUCE", "OPAQUE"]

ELEMWISE = "elemwise"
"""Each element comes from the elements at the same position (or from single-element tensors)."""
BROADCAST = "broadcast"
"""As ELEMWISE, but an input may lack some axes. The rest keep their order."""
INJECTIVE = "injective"
"""Each element comes from a fixed number of elements, anywhere: there is no reduction."""
COMM_REDUCE = "comm_reduce"
"""A reduction with a commutative reducer."""
OPAQUE = "opaque"
"""No claim."""
FALLBACK = "fallback"
"""A reduction that a rewrite adds for rare values. Its condition is seldom true, so test it first."""

SCOPE = contextvars.ContextVar("SCOPE", default="")


@contextlib.contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """Give ``tag`` to each ``compute`` inside that has none of its own. It also decorates a function."""
    if not isinstance(tag, str):
        raise DTypeError(located(f"a tag must be a string, not {type(tag).__name__}"))
    outside = SCOPE.set(tag)
    try:
        yield
    finally:
        SCOPE.reset(outside)
