"""Users' templates for tags of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tedsl.errors import ScheduleError, located
from tedsl.lang import tag as tags

TagTemplate = Callable[[Any, Any, Any], Any]

TEMPLATES: dict[tuple[str, str], TagTemplate] = {}
"""By tag and kind of target."""


def register_template(tag: str, target: str | None = None) -> Callable[[TagTemplate], TagTemplate]:
    """Decorate ``function(s, tensor, target)``, which then schedules each stage that has ``tag``.

    ``target`` is "llvm", "cuda", or None for both. ``auto_schedule`` and ``jit`` leave such a stage to
    the function, and schedule the rest of the graph as usual.
    """
    if not isinstance(tag, str) or tag in ("", *(getattr(tags, name) for name in tags.__all__)):
        raise ScheduleError(located(f"a template needs a tag of your own, not {tag!r}"))
    if target not in (None, "llvm", "cuda"):
        raise ScheduleError(located(f'the target of a template is "llvm", "cuda" or None, not {target!r}'))

    def register(function: TagTemplate) -> TagTemplate:
        for kind in ("llvm", "cuda") if target is None else (target,):
            TEMPLATES[tag, kind] = function
        return function

    return register
