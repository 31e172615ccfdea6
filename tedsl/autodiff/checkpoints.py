"""``checkpoint``: the gradient goes through a second copy of a function's stages."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tedsl.autodiff.controls import CustomOp, Recompute, Redirect, Transformed, copy, function_name
from tedsl.autodiff.graphs import Table
from tedsl.autodiff.trees import leaves, map_leaves
from tedsl.ir.expr import Var
from tedsl.lang.tensor import Operation, Tensor, next_serial


def checkpoint(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``fn``, with a gradient that computes its intermediate tensors again instead of keeping them."""
    function_name(fn, "te.checkpoint")

    def apply(*args: Any, **kwargs: Any) -> Any:
        given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        start = next_serial()
        result = fn(*args, **kwargs)
        twins = _Twins(range(start, next_serial()), {each: copy(each, Recompute) for each in given})
        found = twins.of(result, next_serial())
        return map_leaves(lambda x: copy(x, Redirect(found[x])) if isinstance(x, Tensor) else x, result)

    return Transformed(apply, checkpoint, fn)


class _Twins:
    """Copies the operations with ``serials``. Calling the function again would repeat its side effects."""

    def __init__(self, serials: range, restarts: dict[Tensor, Tensor]) -> None:
        self._serials = serials
        self._known: dict[Any, Any] = dict(restarts)
        """The twin of each argument, and of each operation that has been copied."""

    def of(self, nest: Any, since: int) -> dict[Tensor, Tensor]:
        """Return the twin of each tensor in ``nest``. What was made after ``since`` is copied too."""
        tensors = [leaf for leaf in leaves(nest) if isinstance(leaf, Tensor)]

        def is_settled(op: Operation) -> bool:
            return op in self._known or not (op.serial in self._serials or op.serial > since)

        table = Table(tensors, is_settled)
        replacements = {
            number: self._known.get(node, node)
            for number, node in enumerate(table.nodes)
            if type(node) is Var
            or (isinstance(node, Operation) and is_settled(node))
            or (isinstance(node, Tensor) and node in self._known)
        }
        twins, nodes = table.rebuilt_nodes(replacements)
        for number, node in enumerate(table.nodes):
            if isinstance(node, Operation) and number not in replacements:
                self._known[node] = nodes[number]
                if isinstance(node, CustomOp):
                    vars(nodes[number])["backward"] = functools.partial(self._backward, node.backward)
        return dict(zip(tensors, twins, strict=True))

    def _backward(self, backward: Callable[[Any], Any], adjoints: Any) -> Any:
        """Let a custom gradient read the twins of what its forward pass kept."""
        since = next_serial()
        gradients = backward(adjoints)
        found = self.of(gradients, since)
        return map_leaves(lambda each: found[each] if isinstance(each, Tensor) else each, gradients)
