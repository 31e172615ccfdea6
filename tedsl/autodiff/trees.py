"""Nests of tuples, lists and dicts. None is an empty nest, and anything else is a leaf.

Subclasses are opened too, so that no tensor escapes ``stop_gradient``. The driver's ``pytree`` must not
open them: it makes keys for kernels, and rebuilds exactly the types that it was given.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any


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
