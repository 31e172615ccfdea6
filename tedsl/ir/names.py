"""Turn users' names into distinct identifiers, so that any text is safe in generated code."""

from __future__ import annotations

import keyword
import re
from collections.abc import Hashable, Iterable

_LONGEST = 48


def _abbreviated(name: str) -> str:
    """Shorten the name of a loop that many splits and fuses made: ``i.j.outer.inner`` becomes ``ij.oi``."""
    parts = name.split(".")
    steps = [part[0] for part in parts[1:] if part in ("outer", "inner")]
    if len(parts) < 3 or (len(steps) < 2 and parts[-1] not in ("outer", "inner")):
        return name
    axes = list(dict.fromkeys([parts[0], *(part for part in parts[1:] if part not in ("outer", "inner"))]))
    stem = ("" if all(len(axis) == 1 for axis in axes) else ".").join(axes)
    last = next(part for part in reversed(parts) if part in ("outer", "inner"))
    return f"{stem}.{last if len(steps) == 1 else ''.join(steps[-3:])}"


class Names:
    """Gives each object one ASCII identifier, as near to its own name as is free."""

    def __init__(self, reserved: Iterable[str] = keyword.kwlist) -> None:
        self._taken = set(reserved)
        self._names: dict[Hashable, str] = {}
        self._suffixes: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", _abbreviated(wanted)[:_LONGEST]).strip("_") or "t"
        if stem[0].isdigit():
            stem = "t" + stem
        name = stem
        while name in self._taken:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def of(self, key: Hashable, wanted: str) -> str:
        if key not in self._names:
            self._names[key] = self.fresh(wanted)
        return self._names[key]
