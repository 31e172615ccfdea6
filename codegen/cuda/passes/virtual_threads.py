"""Run virtual threads in step with one another, and do once what is the same for all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tedsl.codegen.cuda.launches import kernels
from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.ir.expr import Const, Var
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    Combine,
    For,
    Function,
    Let,
    LoopKind,
    Stmt,
    Store,
    expressions,
    map_statements,
    statements,
)
from tedsl.ir.walk import loads
from tedsl.target import Target

_ENTERED = (LoopKind.SERIAL, LoopKind.UNROLLED, LoopKind.THREAD)


def interleave_virtual_threads(function: Function, target: Target) -> Function:
    """Sink each VIRTUAL loop to the statements that depend on it, and leave it UNROLLED.

    A local buffer whose contents differ gets a copy for each iteration. If a buffer in other memory would
    need that too, the iterations stay whole. Runs before ``choose_writers``.
    """

    def rule(statement: Stmt) -> Body | None:
        if isinstance(statement, For) and statement.kind is LoopKind.VIRTUAL:
            return _interleaved(replace(statement, kind=LoopKind.UNROLLED))
        return None

    return function.with_body(map_statements(function.body, rule))


def _interleaved(loop: For) -> Body:
    own = {each.buffer for each in statements(loop.body) if isinstance(each, Allocate)}
    varying: set[Var | Buffer] = {loop.variable}
    while _spread(loop.body, varying, own):
        pass
    copied = [each for each in own if each in varying]
    if (
        not isinstance(loop.end, Const)
        or any(kernels(loop.body))
        or any(each.scope != "local" for each in copied)
    ):
        return (loop,)
    moves = {
        each: Relocation(
            replace(each, shape=(loop.end, *each.shape)), lambda indices: (loop.variable, *indices)
        )
        for each in copied
    }

    def sink(body: Body) -> Body:
        # A name lasts to the end of its body, so such a body stays in one piece.
        if any(isinstance(each, Let | Combine) for each in body):
            allocations = [each for each in body if isinstance(each, Allocate)]
            return (*allocations, replace(loop, body=tuple(each for each in body if each not in allocations)))
        result: list[Stmt] = []
        for statement in body:
            if isinstance(statement, Allocate) or not _differs(statement, varying, own):
                result.append(statement)
            elif isinstance(statement, For) and statement.kind in _ENTERED and not _uses(statement, varying):
                result.append(replace(statement, body=sink(statement.body)))
            else:
                result.append(replace(loop, body=(statement,)))
        return tuple(result)

    return relocate(sink(loop.body), moves)


def _spread(body: Sequence[Stmt], varying: set[Var | Buffer], own: set[Buffer]) -> bool:
    """Add to ``varying`` all that is set by a statement which will be repeated. Say whether it grew."""
    before = len(varying)
    whole = any(isinstance(each, Let | Combine) for each in body)
    for statement in body:
        enters = isinstance(statement, For) and statement.kind in _ENTERED and not _uses(statement, varying)
        if isinstance(statement, For) and enters and not whole:
            if _differs(statement, varying, own):
                _spread(statement.body, varying, own)
        elif whole or _differs(statement, varying, own):
            varying.update(each.buffer for each in statements((statement,)) if isinstance(each, Store))
    return len(varying) > before


def _differs(statement: Stmt, varying: set[Var | Buffer], own: set[Buffer]) -> bool:
    """Whether each iteration must run ``statement``. Only the loop's own buffers can be filled for all."""
    return any(
        _uses(each, varying)
        or (isinstance(each, Store) and (each.buffer in varying or each.buffer not in own))
        for each in statements((statement,))
    )


def _uses(statement: Stmt, varying: set[Var | Buffer]) -> bool:
    values = expressions(statement)
    return any(not varying.isdisjoint(value.free) for value in values) or any(
        load.buffer in varying for load in loads(values)
    )
