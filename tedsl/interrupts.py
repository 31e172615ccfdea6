"""Hold Ctrl-C back while llvmlite is at work."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a ``SIGINT`` only at the end.

    llvmlite takes its lock and frees LLVM's objects in Python code. An exception between two of those
    lines leaves the lock held for good, or frees a module twice, or after its context.
    """
    handler = signal.getsignal(signal.SIGINT)
    held: list[tuple[Any, ...]] = []
    try:
        if callable(handler):
            signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    except ValueError:  # Only the main thread is ever interrupted.
        handler = None
    try:
        yield
    finally:
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
            if held:
                handler(*held[0])
