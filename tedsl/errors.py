"""The exceptions that tedsl raises, and the source locations they point at."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

__all__ = [
    "TedslError",
    "ShapeError",
    "DTypeError",
    "BoundsError",
    "ScheduleError",
    "VerificationError",
    "TargetError",
]


class TedslError(Exception):
    """The base of every error that tedsl raises on purpose."""


class ShapeError(TedslError, ValueError):
    """A rank, an extent, an axis, a memory layout or an option's value does not fit."""


class DTypeError(TedslError, TypeError):
    """A value has the wrong element type, or is the wrong kind of object."""


class BoundsError(TedslError, IndexError):
    """An index lies outside its tensor."""


class RangeError(ShapeError, BoundsError):
    """A kernel found an option or a probability outside its range. It is reported as a bad index is."""


class ScheduleError(TedslError):
    """A schedule is malformed, or would change the result."""


class VerificationError(TedslError):
    """The verifier refused a lowered program. ``findings`` holds each reason."""

    def __init__(self, message: str, findings: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class TargetError(TedslError):
    """A target is malformed, or this machine cannot compile for it or run it."""


class RunTimeValueError(DTypeError):
    """Python asked for a value, to branch or to count with, that only the running kernel has."""


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}   {self.text}".rstrip()


_NOT_THE_USERS = sys.stdlib_module_names | {"tedsl", "torch"}


def user_location() -> Location | None:
    """Return the innermost line on the call stack outside tedsl, PyTorch and the standard library."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS:
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def located(message: str, location: Location | None = None) -> str:
    """Append the user's line to ``message``: ``location``, or else the one being run."""
    location = location or user_location()
    return f"{message}\n\n  {location}" if location else message


def install_line(extra: str) -> str:
    """Return the command that adds an extra's packages. It works anywhere, since tedsl is installed."""
    return f'pip install "tedsl[{extra}]"'
