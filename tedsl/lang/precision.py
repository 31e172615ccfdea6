"""Tell the values of a half type that have no more bits than that type from those that keep float32's."""

from __future__ import annotations

import math
from collections.abc import Container

from tedsl.ir.expr import Binary, Call, Const, Expr, Read, Select
from tedsl.ir.walk import post_order
from tedsl.lang.tensor import Tensor


def is_exact(root: Expr, exact: Container[Tensor]) -> bool:
    """Whether ``root`` is rounded, or only copies or chooses among elements of the ``exact`` tensors."""
    found: set[Expr] = set()
    for node in post_order((root,), lambda node: node.dtype == root.dtype):
        match node:
            case Call("round_to_storage"):
                holds = True
            case Read():
                holds = node.tensor in exact
            case Const(value):
                holds = value in (0, 1, -1) or not math.isfinite(value)
            case Select(_, a, b) | Binary("max" | "min", a, b):
                holds = a in found and b in found
            case Call("negate" | "abs", (a,)):
                holds = a in found
            case _:
                holds = False
        if holds:
            found.add(node)
    return root in found
