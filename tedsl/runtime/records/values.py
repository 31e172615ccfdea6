"""What a record holds, and the checks that every stored or imported field passes."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tedsl.errors import TedslError
from tedsl.text import printable

_DEEPEST_OPTION = 4


class RecordsError(TedslError):
    """A file of tuning records is damaged, foreign, too new, or out of reach."""


class Key(NamedTuple):
    """Kernels find a record by the first two fields. Times are compared only when all four agree."""

    computation: str
    """A digest of the graph, with its shapes and dtypes and without its names."""
    hardware: str
    processor: str
    threads: int


class Trial(NamedTuple):
    """One candidate that the search tried."""

    schedule: str
    """A digest of the schedule that ``choices`` gave."""
    choices: dict[str, Any]
    status: str
    """Either "ok", or why there is no time: "refused", "wrong", "timeout", "crashed" or "failed"."""
    seconds: float | None = None
    detail: str = ""


class Winner(NamedTuple):
    """The verdict of the finals."""

    choices: dict[str, Any]
    """Empty if the default schedule held its place."""
    seconds: float
    default_seconds: float
    among: str
    """A digest of the trials that it was chosen from."""
    time: float
    """When it was chosen, in seconds since 1970."""


class Record(NamedTuple):
    key: Key
    name: str
    shapes: str
    winner: Winner | None
    """``None`` until a search has finished."""
    trials: tuple[Trial, ...]


def is_option(value: Any, depth: int = 0) -> bool:
    """Tell whether a knob may take ``value``: it must come back from JSON as it was."""
    if type(value) is tuple:
        return depth < _DEEPEST_OPTION and all(is_option(each, depth + 1) for each in value)
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def parse_json(text: str | bytes) -> Any:
    """Like ``json.loads``, but an ambiguous object is a ``ValueError``, as is nesting without end."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in pairs:
            if name in found:
                raise ValueError(f"{_quoted(name)} stands twice in one object")
            found[name] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=unambiguous)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class Fields:
    """Reads the fields of a JSON object or of a row. One of the wrong kind raises ``ValueError``."""

    def __init__(self, data: Any, place: str) -> None:
        if not isinstance(data, Mapping):
            raise ValueError(f"{place} must be an object, not {_quoted(data)}")
        self._data, self._place = data, place

    def _refusal(self, name: str, expected: str) -> ValueError:
        if name not in self._data:
            return ValueError(f'{self._place} lacks "{name}"')
        return ValueError(f'"{name}" of {self._place} must be {expected}, not {_quoted(self._data[name])}')

    def has(self, name: str) -> bool:
        return self._data.get(name) is not None

    def text(self, name: str) -> str:
        value = self._data.get(name)
        if not isinstance(value, str):
            raise self._refusal(name, "text")
        return printable(value)

    def digest(self, name: str) -> str:
        value = self.text(name)
        if len(value) != 64 or value.strip("0123456789abcdef"):
            raise self._refusal(name, "64 hexadecimal digits")
        return value

    def count(self, name: str) -> int:
        value: Any = self._data.get(name)
        if type(value) not in (int, float) or not 0 <= value < 2**31 or value % 1:
            raise self._refusal(name, "a whole number")
        return int(value)

    def positive(self, name: str) -> float:
        value: Any = self._data.get(name)
        if type(value) not in (int, float) or not 1e-15 < value < 1e11:
            raise self._refusal(name, "a positive number of seconds")
        return float(value)

    def items(self, name: str) -> list[Any]:
        value = self._data.get(name)
        if not isinstance(value, list):
            raise self._refusal(name, "a list")
        return value

    def part(self, name: str) -> Fields:
        return Fields(self._data.get(name), f'"{name}" of {self._place}')

    def choices(self) -> dict[str, Any]:
        value = self._data.get("choices")
        if isinstance(value, dict):
            choices = {name: _with_tuples(each) for name, each in value.items()}
            if all(map(is_option, choices.values())):
                return choices
        raise self._refusal("choices", "an object of numbers, text, booleans and short lists")

    def key(self) -> Key:
        return Key(
            self.digest("computation"), self.text("hardware"), self.text("processor"), self.count("threads")
        )

    def trial(self) -> Trial:
        # Any other status is a failure, so a later release may add more.
        status = self.text("status")
        if status != "ok" and self.has("seconds"):
            raise self._refusal("status", '"ok", since it has a time')
        seconds = self.positive("seconds") if status == "ok" else None
        detail = self.text("detail") if self.has("detail") else ""
        return Trial(self.digest("schedule"), self.choices(), status, seconds, detail)

    def winner(self) -> Winner:
        times = self.positive("seconds"), self.positive("default_seconds")
        return Winner(self.choices(), *times, self.digest("among"), self.positive("time"))


def _with_tuples(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list) and depth < _DEEPEST_OPTION:
        return tuple(_with_tuples(each, depth + 1) for each in value)
    return value


def _quoted(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "this object"
    text = json.dumps(value, default=repr)
    return text if len(text) <= 70 else f"{text[:67]}..."
