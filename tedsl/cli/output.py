"""What every command shares: its exit codes, its one-line errors and its JSON."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

from tedsl.errors import TedslError
from tedsl.text import printable

OK, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
"""FAILED means that the command did its work, and the kernel is at fault."""

_JSON_VERSION = 1
_LONGEST_LINE = 600


class UsageError(TedslError):
    """The command line, or a file that it names, cannot be used."""


def one_line(message: str) -> str:
    """Return the first paragraph of a message, with nothing in it that a terminal would act on."""
    text = printable(" ".join(message.strip().partition("\n\n")[0].split()))
    half = _LONGEST_LINE // 2
    return text if len(text) <= _LONGEST_LINE else f"{text[:half]} ... {text[-half:]}"


def complain(message: str) -> None:
    print(f"tedsl: {message}", file=sys.stderr)


def print_json(data: Mapping[str, Any]) -> None:
    print(json.dumps(_finite({"version": _JSON_VERSION, **data}), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
