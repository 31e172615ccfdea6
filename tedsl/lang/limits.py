"""Ranges of values: checked when a loss is defined, at each call of ``jit``, or by the kernel."""

from __future__ import annotations

import contextvars
import math
from typing import Any, NamedTuple

from tedsl.errors import Location, ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.expr import ONE, ZERO, Checked, Expr, Read, Site


class Limit(NamedTuple):
    """The range in which an option, such as ``label_smoothing``, must lie."""

    name: str
    low: float
    high: float
    above: bool
    """Whether ``low`` itself is excluded."""
    only_ends: bool
    """Whether all between ``low`` and ``high`` is excluded."""
    location: Location | None = None

    @property
    def requirement(self) -> str:
        if self.only_ends:
            return f"{self.name} must be {self.low} or {self.high}"
        if self.above:
            most = f" and at most {self.high}" if self.high < math.inf else ""
            return f"{self.name} must be above {self.low}{most}"
        return f"{self.name} must be from {self.low} to {self.high}"

    def holds(self, value: Any) -> Any:
        """Return whether a number, or an expression, is in range."""
        if self.only_ends:
            return (value == self.low) | (value == self.high)
        return (value > self.low if self.above else value >= self.low) & (value <= self.high)

    def check(self, value: float) -> None:
        if not self.holds(value):
            raise ShapeError(located(f"{self.requirement}, not {value}", self.location))


def required(holds: Expr, requirement: str, subject: Expr, result: Expr) -> Expr:
    """Return ``result``, with a check that makes the kernel raise ``RangeError`` unless ``holds``.

    The error states ``requirement`` and names ``subject``. It is the check of an index, which is out of
    range unless ``holds``, so it survives differentiation and runs on every target.
    """
    holder, position = (
        (subject.tensor.name, subject.indices) if isinstance(subject, Read) else (str(subject), ())
    )
    site = Site(holder, 0, holder, user_location(), requirement)
    check = Checked(fold.select(holds, ZERO, ONE), ONE, site, position)
    return fold.select(check == check, result, fold.const(0, result.dtype))


LATE_LIMITS: contextvars.ContextVar[list[tuple[Expr, Limit]] | None] = contextvars.ContextVar(
    "LATE_LIMITS", default=None
)
"""While ``jit`` traces, the options that are made of its run-time scalars, which each call must check."""
