"""Nests of tuples, lists and dicts. None is an empty nest, and anything else is a leaf.

Subclasses are opened too, so that no tensor escapes ``stop_gradient``. The driver's ``pytree`` must not
open them: it makes keys for kernels, and rebuilds exactly the types that it was given.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tedsl.errors import DTypeError, ShapeError, located


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        kind = collections.OrderedDict if type(tree) is collections.OrderedDict else dict
        return kind((key, map_leaves(function, value)) for key, value in tree.items())
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return None if tree is None else function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


@contextlib.contextmanager
def unchanged_containers(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Raise if the block changes a list or a dict in ``arguments``, which are copies of the caller's."""
    containers = []
    pending = list(arguments.items())
    for name, value in pending:
        if type(value) in (dict, collections.OrderedDict, list) or isinstance(value, tuple):
            items = _items(value)
            containers.append((name, value, items))
            pending += [(f"{name}[{key!r}]", child) for key, child in items]
    yield
    for name, value, items in containers:
        if [(key, id(child)) for key, child in _items(value)] != [(key, id(child)) for key, child in items]:
            kind = "list" if type(value) is list else "dict"
            message = (
                f"the function changes {name}, but gets a copy of that {kind}, so its caller would not see "
                f"the change. Change a new one, made with `{kind}(...)`, and return it if the caller needs it"
            )
            raise DTypeError(located(message))


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def leaves_like(model: Any, tree: Any, role: str) -> list[Any]:
    """Return the leaves of ``tree`` in the order of those of ``model``, which must be nested alike."""
    if isinstance(model, dict) and isinstance(tree, dict) and model.keys() == tree.keys():
        return [leaf for key in model for leaf in leaves_like(model[key], tree[key], role)]
    if isinstance(model, tuple | list) and isinstance(tree, tuple | list) and len(model) == len(tree):
        return [leaf for a, b in zip(model, tree, strict=True) for leaf in leaves_like(a, b, role)]
    if any(isinstance(each, dict | tuple | list) for each in (model, tree)) or (model is None) != (
        tree is None
    ):
        before, after = (map_leaves(lambda _: "tensor", each) for each in (model, tree))
        raise ShapeError(located(f"{role} must keep its structure, but {before} comes back as {after}"))
    return leaves(tree)
