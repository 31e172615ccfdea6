"""The small HTML views that notebooks show for tensors, schedules, loop IR and kernels."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence

_MOST_ROWS = 60
_CELL = 'style="text-align:left;font-family:monospace"'


def view(title: str, rows: Sequence[Sequence[object]] = (), folds: Mapping[str, str] | None = None) -> str:
    """Return a title, a table whose first row is its heading, and texts that unfold on a click."""

    def text(value: object) -> str:
        return html.escape(str(value)).encode(errors="backslashreplace").decode()

    lines = [
        "<tr>" + "".join(f"<{cell} {_CELL}>{text(value)}</{cell}>" for value in row) + "</tr>"
        for row, cell in zip(rows, ["th", *["td"] * _MOST_ROWS], strict=False)
    ]
    table = f"<table>{''.join(lines)}</table>" if rows else ""
    rest = f"<p>and {len(rows) - len(lines)} more</p>" if len(rows) > len(lines) else ""
    opening = "<details>" if rows else "<details open>"
    details = "".join(
        f"{opening}<summary>{text(name)}</summary><pre>{text(content)}</pre></details>"
        for name, content in (folds or {}).items()
    )
    return f"<div><b><code>{text(title)}</code></b>{table}{rest}{details}</div>"
