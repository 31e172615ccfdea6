"""A graph as a table of plain values, which can be compared, stored, and built again with changes.

Each row is a class and its fields, where an integer stands for an earlier row. The fields are those of
the dataclass, so a new kind of node needs nothing here. Unlike a fingerprint, a table holds gradient rules.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tedsl.autodiff.controls import CustomOp
from tedsl.autodiff.derivation import Derivation
from tedsl.autodiff.trees import map_leaves
from tedsl.errors import DTypeError
from tedsl.ir.expr import Axis, Expr, Var
from tedsl.lang.tensor import Operation, Tensor, next_serial

Row = tuple[Any, ...]
_NOT_FIELDS = ("serial", "summary")
_BUILT_IN = {kind.__name__: kind for kind in (bool, int, float, tuple, list, dict, type)}
_OWN_PACKAGES = ("tedsl.ir.", "tedsl.lang.", "tedsl.autodiff.", "tedsl.ops.", "tedsl.driver.", "tedsl.errors")


class CallNumber(NamedTuple):
    """Stands for the serial number of a call of a function with a custom gradient."""

    position: int


class Table:
    """``root`` is any nest of tensors and expressions. An untraced backward function is left out.

    An operation that ``is_opaque`` has a row without fields, and must be replaced in a rebuilt graph.
    """

    def __init__(self, root: Any, is_opaque: Callable[[Operation], bool] | None = None) -> None:
        self.nodes: list[Any] = []
        self.rows: list[Row] = []
        self._numbers: dict[int, int] = {}
        self._calls: dict[int, int] = {}
        self._pending: list[Any] = []
        self._encode(root)
        self._pending.reverse()
        while self._pending:
            node, waiting = self._pending[-1], len(self._pending)
            if id(node) not in self._numbers:
                is_closed = is_opaque and isinstance(node, Operation) and is_opaque(node)
                names = () if is_closed else _fields(type(node))
                row = (type(node), *[self._encode(self._field(node, name)) for name in names])
                if len(self._pending) > waiting:
                    continue
                self._numbers[id(node)] = len(self.rows)
                self.nodes.append(node)
                self.rows.append(row)
            self._pending.pop()
        self.root = self._encode(root)

    def number(self, node: Any) -> int | None:
        return self._numbers.get(id(node))

    def _field(self, node: Any, name: str) -> Any:
        """Return a field, without what differs between two traces of one custom gradient."""
        value, kind = getattr(node, name), type(node)
        if kind is Derivation and name == "backwards":
            return {self._call_number(call): backward for call, backward in value.items()}
        if kind is not CustomOp:
            return value
        if name == "arguments":
            return map_leaves(lambda leaf: leaf if isinstance(leaf, Tensor | Expr | None) else 0, value)
        if name == "backward":
            return value if _fields(type(value)) else None
        return self._call_number(value) if name == "call" else value

    def _call_number(self, call: int) -> CallNumber:
        return CallNumber(self._calls.setdefault(call, len(self._calls)))

    def _encode(self, value: Any) -> Any:
        number = self._numbers.get(id(value))
        kind = type(value)
        if number is not None or value is None or kind is str:
            return value if number is None else number
        if kind in (int, bool):
            return kind, value
        if isinstance(value, (tuple, list)):
            return kind, *map(self._encode, value)
        if kind is float:
            return kind, value.hex()  # As keys, 0.0 equals -0.0 and NaN differs from itself.
        if _fields(kind) is not None:
            self._pending.append(value)
            return None
        if isinstance(value, dict):
            return dict, *map(self._encode, value.items())
        if isinstance(value, str):
            return str(value)
        if isinstance(value, enum.Enum):
            return kind, value.name
        return type if isinstance(value, type) else object, value

    def rebuilt(
        self, replacements: Mapping[int, Any], share: bool = False, rows: list[Row] | None = None
    ) -> Any:
        """Return the root with other nodes in some rows. With ``share``, the unaffected are reused."""
        nodes, rows = dict(replacements), rows or self.rows
        if not share:
            kept = [k for k, node in enumerate(self.nodes) if type(node) is Var]
            return _build(rows, self.root, {k: self.nodes[k] for k in kept} | nodes)
        changed = self._dependents(set(nodes))
        ops = [op for number in changed if isinstance(op := self.nodes[number], Operation)]
        axes = {self._numbers[id(axis)] for op in ops for axis in getattr(op, "axis", ())}
        changed = self._dependents(changed | axes)
        return _build(rows, self.root, {k: n for k, n in enumerate(self.nodes) if k not in changed} | nodes)

    def rebuilt_nodes(self, replacements: Mapping[int, Any]) -> tuple[Any, Mapping[int, Any]]:
        """Return the root, and the node in each row. All but ``replacements`` are made anew."""
        nodes = dict(replacements)
        return _build(self.rows, self.root, nodes), nodes

    def _dependents(self, numbers: set[int]) -> set[int]:
        def refers(value: Any) -> bool:
            if type(value) is tuple:
                return value[0] not in (int, bool, object) and any(map(refers, value[1:]))
            return type(value) is int and value in numbers

        for number, row in enumerate(self.rows):
            if refers(row):
                numbers.add(number)
        return numbers

    def to_json(self) -> str:
        classes: dict[type, int] = {}

        def name(kind: Any) -> dict[str, int]:
            if (
                not isinstance(kind, type)
                or _class_named(f"{kind.__module__}:{kind.__qualname__}") is not kind
            ):
                raise DTypeError(f"a graph that holds {kind!r} cannot be stored")
            return {"class": classes.setdefault(kind, len(classes))}

        body = json.dumps([self.rows, self.root], default=name, separators=(",", ":"))
        return (
            json.dumps([[f"{each.__module__}:{each.__qualname__}", _fields(each)] for each in classes])
            + f"\n{body}"
        )


def from_json(text: str) -> Any:
    """Return the root of a stored table. Raise ``ValueError`` if its classes are not this version's."""
    header, _, body = text.partition("\n")
    classes = []
    for name, fields in json.loads(header):
        kind = _class_named(name)
        if kind is None or _fields(kind) != (fields and tuple(fields)):
            raise ValueError(f"{name} has changed")
        classes.append(kind)
    rows, root = json.loads(body, object_hook=lambda entry: classes[entry["class"]])
    return _build(rows, root, {})


def _class_named(name: str) -> type | None:
    """Return one of the classes that graphs are made of. Stored text can name no other code."""
    module, _, own = name.partition(":")
    if module == "builtins":
        return _BUILT_IN.get(own)
    kind = getattr(sys.modules.get(module), own, None) if module.startswith(_OWN_PACKAGES) else None
    if not isinstance(kind, type) or kind.__module__ != module:
        return None
    is_data = dataclasses.is_dataclass(kind) or issubclass(kind, tuple | enum.Enum)
    return kind if is_data or kind.__init__ is object.__init__ else None  # type: ignore[misc]


def _field_names(kind: type) -> tuple[str, ...] | None:
    """Return the names of a node's fields, or ``None`` if ``kind`` is no class of nodes."""
    if kind is Axis:
        return "name", "dom", "kind"
    if not dataclasses.is_dataclass(kind) or not kind.__module__.startswith(_OWN_PACKAGES):
        return None
    return tuple(each.name for each in dataclasses.fields(kind) if each.init and each.name not in _NOT_FIELDS)


_fields: Callable[[type], Any] = functools.cache(_field_names)


def _build(rows: list[Row], root: Any, nodes: dict[int, Any]) -> Any:
    calls: dict[int, int] = {}

    def decode(value: Any) -> Any:
        if not isinstance(value, tuple | list):
            return nodes[value] if type(value) is int else value
        kind, *parts = value
        if kind in (int, bool, type, object):
            return parts[0]
        if kind is float:
            return float.fromhex(parts[0])
        if kind is CallNumber:
            return calls.setdefault(decode(parts[0]), next_serial())
        if issubclass(kind, enum.Enum):
            return kind[parts[0]]
        return (kind._make if hasattr(kind, "_fields") else kind)(map(decode, parts))

    for number, (kind, *fields) in enumerate(rows):
        if number not in nodes:
            nodes[number] = _constructor(kind)(*map(decode, fields))
    return decode(root)


@functools.cache
def _constructor(kind: type) -> Callable[..., Any]:
    if kind is Tensor:
        return Operation.output
    if issubclass(kind, Expr):
        return kind
    return lambda *values: kind(**dict(zip(_fields(kind), values, strict=True)))
