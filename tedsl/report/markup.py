"""HTML that cannot be broken by its text: a string is escaped unless it is already ``Markup``."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import Any

from tedsl.text import printable


class Markup(str):
    __slots__ = ()


def escaped(text: str) -> str:
    return html.escape("\n".join(map(printable, text.split("\n"))))


def joined(children: Iterable[Any]) -> Markup:
    """Join text, markup and lists of them. None and False stand for nothing."""
    parts = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(str(child))
        elif isinstance(child, str):
            parts.append(escaped(child))
        elif child is not None and child is not False:
            parts.append(joined(child))
    return Markup("".join(parts))


def tag(selector: str, *children: Any, **attributes: Any) -> Markup:
    """Return an element, as ``tag("div.card", "text", data_stage=3)``."""
    name, *classes = selector.split(".")
    values = {"class": " ".join(filter(None, classes)) or None} | attributes
    written = "".join(
        f' {key.replace("_", "-")}="{escaped(f"{value:.1f}" if isinstance(value, float) else str(value))}"'
        for key, value in values.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{joined(children)}</{name}>")
