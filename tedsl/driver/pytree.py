"""Nests of tuples, lists and dicts, taken apart into leaves and put together again."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Branch(NamedTuple):
    """The structure of a container. That of a leaf is ``None``."""

    kind: type
    keys: tuple[Any, ...]
    """A dict's keys, each with its type, since ``1`` equals ``True``. Empty for a sequence."""
    children: tuple[Branch | None, ...]


def flatten(tree: Any, leaves: list[Any]) -> Branch | None:
    """Append the leaves of ``tree`` to ``leaves``, and return its structure."""
    kind = type(tree)
    if kind in (tuple, list) or (isinstance(tree, tuple) and hasattr(kind, "_fields")):
        return Branch(kind, (), tuple([flatten(child, leaves) for child in tree]))
    if kind in (dict, collections.OrderedDict):
        keys = tuple([(key, type(key)) for key in tree])
        return Branch(kind, keys, tuple([flatten(child, leaves) for child in tree.values()]))
    leaves.append(tree)
    return None


def unflatten(structure: Branch | None, leaves: Iterable[Any]) -> Any:
    leaves = iter(leaves)
    if structure is None:
        return next(leaves)
    children = [unflatten(child, leaves) for child in structure.children]
    if structure.keys:
        return structure.kind(zip((key for key, _ in structure.keys), children, strict=True))
    return structure.kind(*children) if hasattr(structure.kind, "_fields") else structure.kind(children)


def leaf_names(structure: Branch | None, name: str) -> Iterator[str]:
    """Yield a name for each leaf of the tree ``name``, such as ``batch.labels`` or ``pair.0``."""
    if structure is None:
        yield name
        return
    keys = [key for key, _ in structure.keys] or getattr(structure.kind, "_fields", None)
    for key, child in zip(keys or range(len(structure.children)), structure.children, strict=True):
        yield from leaf_names(child, f"{name}.{key}")


def only_tuples(structure: Branch | None) -> bool:
    return structure is None or (structure.kind is tuple and all(map(only_tuples, structure.children)))
