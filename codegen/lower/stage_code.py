"""The statements of one stage, ready to be set into loops that it may share with others."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.formulas import point_of
from tedsl.codegen.lower.placement import Loop, Nest
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, ZERO, Call, Expr, Var
from tedsl.ir.stmt import Body, For, Let, Stmt, Store


class StageCode:
    """``before[d]`` and ``after[d]`` stand around the stage's d-th loop; past the last, around ``core``."""

    def __init__(self) -> None:
        self.core: Body = ()
        self.launches: Body = ()
        """Whole launches that go before all the stage's loops."""
        self.before: dict[int, list[Stmt]] = collections.defaultdict(list)
        self.after: dict[int, list[Stmt]] = collections.defaultdict(list)


def looped(loops: Sequence[Loop], body: Sequence[Stmt]) -> Body:
    """Wrap ``body`` in ``loops``, outermost first."""
    for loop in reversed(loops) if body else ():
        body = (For(loop.variable, ZERO, loop.extent, tuple(body), loop.kind, loop.thread, loop.origin),)
    return tuple(body)


def named(values: Sequence[Expr], name: str) -> tuple[list[Stmt], Sequence[Expr]]:
    """Name several values before any is stored, since a store may change what the next one reads."""
    if len(values) == 1:
        return [], values
    variables = [Var(name, value.dtype) for value in values]
    return [Let(variable, value) for variable, value in zip(variables, values, strict=True)], variables


def store_results(nest: Nest, bindings: Bindings, values: Sequence[Expr], final: bool = True) -> Body:
    """Write one value for each of the stage's tensors, to every buffer that it is bound to."""
    point = point_of(nest)
    outputs = nest.stage.origin_op.outputs
    targets = [
        (binding, value)
        for tensor, value in zip(outputs, values, strict=True)
        for binding in bindings.of[tensor]
    ]
    body, results = named([_unrounded(value, binding.buffer.dtype) for binding, value in targets], "value")
    for (binding, _), result in zip(targets, results, strict=True):
        mode = "stream" if nest.stage.streams and final else "plain"
        stored = fold.cast(result, binding.buffer.dtype)
        body.append(Store(binding.buffer, binding.indices(point), stored, TRUE, mode, nest.origin))  # type: ignore[arg-type]
    return tuple(body)


def _unrounded(value: Expr, stored_as: str) -> Expr:
    """Drop a rounding that the store is about to repeat."""
    match value:
        case Call("round_to_storage", (inner,)) if value.dtype == stored_as:
            return inner
    return value
