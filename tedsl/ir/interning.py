"""Make one object of all the nodes that have equal fields.

Every expression is made here, so this does by hand what ``WeakValueDictionary`` and a
dataclass's ``__init__`` would do in twice the time.
"""

from __future__ import annotations

import os
import struct
import threading
import weakref
from typing import Any


class _Entry(weakref.ref[Any]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


_entries: dict[tuple[Any, ...], _Entry] = {}
_dead: list[_Entry] = []
"""Entries whose nodes have gone. A callback written in Python would swallow a Ctrl-C that came during it."""
_lock = threading.RLock()
"""Twin nodes would break every test by identity."""
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _forget_the_dead() -> None:
    while _dead:
        entry = _dead.pop()
        key = getattr(entry, "key", ())  # A Ctrl-C may have come before it got one.
        if _entries.get(key) is entry:
            del _entries[key]


class Interning(type):
    """The metaclass of a dataclass whose instances are interned. Fields are given by position."""

    def __call__(cls: Any, *fields: Any) -> Any:
        # A float goes by its bits: as keys, 0.0 equals -0.0 and NaN differs from itself.
        key = (cls, struct.pack("d", fields[0]), fields[1]) if type(fields[0]) is float else (cls, *fields)
        entry = _entries.get(key)
        if entry is not None and (node := entry()) is not None:
            return node
        node = object.__new__(cls)
        node.__dict__.update(zip(cls.__match_args__, fields, strict=True))
        node.__post_init__()
        with _lock:
            if _dead:
                _forget_the_dead()
            entry = _entries.get(key)
            if entry is not None and (earlier := entry()) is not None:
                return earlier
            entry = _Entry(node, _dead.append)
            entry.key = key
            _entries[key] = entry
        return node


class Distinct(Interning):
    """For a subclass of which every instance is its own."""

    __call__ = type.__call__
