"""Tests that some Python values are still what they were, compiled into one function."""

from __future__ import annotations

import builtins
import contextlib
import functools
import operator
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

MISSING: Any = object()
"""The value of an attribute or an item that does not exist."""
_BY_VALUE = (int, float, str, bytes, tuple, types.MethodType, types.BuiltinMethodType)


class Guards:
    """Collects the tests. The text that is compiled holds only names made here, never the user's."""

    def __init__(self) -> None:
        self._tests: dict[str, None] = {}
        self._names: dict[int, str] = {}
        self._items: list[tuple[Any, Any, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._values: dict[str, Any] = {
            "__name__": __name__,
            "__builtins__": builtins,
            "MISSING": MISSING,
            "same": _same,
            "is_": operator.is_,
        }

    def __len__(self) -> int:
        return len(self._tests)

    def watched(self) -> frozenset[int | str]:
        """Return the identities of the objects that the tests look at, and the names that they look up."""
        groups = (each if type(each) is tuple else (each,) for each in self._values.values())
        return frozenset([*self._names, *(each for group in groups for each in group if type(each) is str)])

    def item(self, mapping: Mapping[Any, Any], key: Any, value: Any) -> None:
        self._items.append((mapping, key, value))
        self._compare("{}.get({}, MISSING)", value, mapping, key)

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        self._attributes.append((owner, name, value))
        self._compare("getattr({}, {}, MISSING)", value, owner, name)

    def equal_attribute(self, owner: Any, name: str) -> None:
        self._add("getattr({}, {}) == {}", owner, name, getattr(owner, name))

    def cell(self, cell: types.CellType, value: Any) -> None:
        self._attributes.append((cell, "cell_contents", value))
        self._compare("{}.cell_contents", value, cell)

    def absent(self, mapping: Mapping[Any, Any], keys: Collection[str]) -> None:
        if keys:
            self._add("{}({})", mapping.keys().isdisjoint, tuple(keys))

    def contents(self, container: Collection[Any], items: tuple[Any, ...]) -> None:
        self._add("len({0}) == {1} and all(map(is_, {0}, {2}))", container, len(items), items)

    def elements(self, array: np.ndarray) -> None:
        self._add("{}.tobytes() == {}", array, array.tobytes())

    def remember_items(self, container: Any, copy: dict[Any, Any] | list[Any]) -> None:
        self._items += [
            (container, *each) for each in (copy.items() if type(copy) is dict else enumerate(copy))
        ]

    def restore(self, is_wrong: Callable[[Any], bool]) -> list[str]:
        """Put back each value whose successor ``is_wrong``, and return what they are called."""
        names = []
        places = (self._items, operator.getitem, operator.setitem), (self._attributes, getattr, setattr)
        for entries, get, put in places:
            for owner, key, value in entries:
                with contextlib.suppress(LookupError, AttributeError, ValueError, ReferenceError):
                    if value is not MISSING and (now := get(owner, key)) is not value and is_wrong(now):
                        put(owner, key, value)
                        names.append("a variable" if key == "cell_contents" else repr(key))
        return names

    def compile(self) -> Callable[[], bool]:
        # Each function gets its own code, which the interpreter adapts to its globals.
        return types.FunctionType(_code(" and ".join(self._tests) or "True").replace(), self._values)

    def _compare(self, access: str, value: Any, *operands: Any) -> None:
        found, expected = access.format(*map(self._name, operands)), self._name(value)
        by_value = f"((found := {found}) is {expected} or same(found, {expected}))"
        self._tests[by_value if isinstance(value, _BY_VALUE) else f"{found} is {expected}"] = None

    def _add(self, test: str, *operands: Any) -> None:
        self._tests[test.format(*map(self._name, operands))] = None

    def _name(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"v{len(self._names)}")
        self._values[name] = value
        return name


@functools.lru_cache(maxsize=256)
def _code(condition: str) -> types.CodeType:
    source = f"def guards_hold():\n try:\n  return {condition}\n except Exception:\n  return False"
    constants = compile(source, "<guards>", "exec").co_consts
    return next(each for each in constants if isinstance(each, types.CodeType))


def _same(found: Any, expected: Any) -> bool:
    if found is expected:
        return True
    if type(found) is not type(expected):
        return False
    if type(expected) is tuple:
        return len(found) == len(expected) and all(map(_same, found, expected))
    if isinstance(expected, float):
        return bool(found.hex() == expected.hex())  # 0.0 equals -0.0, and NaN differs from itself.
    return type(expected) in _BY_VALUE and bool(found == expected)
