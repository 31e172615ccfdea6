"""Software-pipeline the copies into shared memory, as ``double_buffer`` asks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tedsl.codegen.cuda.launches import map_kernels
from tedsl.codegen.intrinsics.ptx import COMMIT, LEAST_ASYNC_ARCH, WAIT
from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.ir import fold
from tedsl.ir.expr import ZERO, Const, Expr, Var
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Barrier,
    Body,
    Buffer,
    For,
    Function,
    If,
    Instruction,
    LoopKind,
    Stmt,
    Store,
    expressions,
    guarded,
    map_expressions,
    map_statements,
    statements,
)
from tedsl.ir.walk import loads, substitute_all
from tedsl.target import Target

_IN_TURN = (LoopKind.SERIAL, LoopKind.UNROLLED)


def pipeline_copies(function: Function, target: Target) -> Function:
    """Rotate a loop's tiles through several buffers, and fill each some iterations before it is read.

    Needs ``choose_writers``. Leaves the tiles' stores "async", with all the waits and barriers that they
    need: one of each an iteration. The last iterations, which fetch nothing, get a loop of their own.
    A tile whose formula reads what the launch writes keeps one buffer.
    """

    def change(kernel: For) -> Body:
        changing = {each.buffer for each in statements(kernel.body) if isinstance(each, Store)}
        changing |= {donor for output, donor in function.overwrites if output in changing}

        def visit(body: Body, repeated: bool) -> Body:
            result: list[Stmt] = []
            for statement in body:
                match statement:
                    case For(body=inner, kind=kind) if kind is not LoopKind.VECTOR:
                        loop = replace(statement, body=visit(inner, repeated or not statement.thread))
                        result += (
                            _pipelined(loop, changing, repeated, target) if kind in _IN_TURN else (loop,)
                        )
                    case _:
                        result.append(statement)
            return tuple(result)

        return visit(kernel.body, False)

    return map_kernels(function, change)


def _pipelined(loop: For, changing: Collection[Buffer], repeated: bool, target: Target) -> Body:
    """If the loop is ``repeated``, other threads may still be reading its tiles from the last time."""
    fills = {
        each: fill
        for each in loop.body
        if isinstance(each, Allocate) and each.stages > 1 and each.buffer.scope == "shared"
        if (fill := _only_fill(each.buffer, loop, changing))
    }
    if not fills or loop.begin is not ZERO:
        return (loop,)
    stages = min(each.stages for each in fills)
    rings = {
        each.buffer: replace(each.buffer, shape=(fold.index(stages), *each.buffer.shape)) for each in fills
    }

    def in_slot(body: Sequence[Stmt], iteration: Expr) -> Body:
        moves = {old: Relocation(ring, lambda at: (iteration % stages, *at)) for old, ring in rings.items()}
        return relocate(tuple(body), moves)

    def fetches(iteration: Expr) -> Body:
        body = map_statements(list(fills.values()), _deferred)
        return in_slot(
            map_expressions(body, lambda roots: substitute_all(roots, {loop.variable: iteration})), iteration
        )

    def asynchronous(function: str) -> Body:
        return (Instruction(function),) if target.arch >= LEAST_ASYNC_ARCH else ()

    # Past the barrier, this iteration's tiles are complete, and the last one's are free to be filled again.
    arrive = (*asynchronous(f"{WAIT}<{stages - 2}>"), Barrier())
    # Every iteration commits a group, even an empty one, since the wait counts groups.
    commit = asynchronous(COMMIT)
    work = in_slot(
        [each for each in loop.body if each not in fills and each not in fills.values()], loop.variable
    )
    first = Var(f"{loop.variable.name.partition('.')[0]}.ahead")
    last = simplify(fold.maximum(loop.end - (stages - 1), 0))
    return (
        *(Allocate(rings[each.buffer], each.origin) for each in fills),
        *([Barrier()] if repeated else []),
        For(
            first,
            ZERO,
            fold.index(stages - 1),
            (*guarded(first < loop.end, fetches(first)), *commit),
            LoopKind.UNROLLED,
        ),
        replace(
            loop,
            end=last,
            body=(*arrive, *_interleaved(fetches(loop.variable + (stages - 1)), work), *commit),
        ),
        replace(loop, begin=last, body=(*arrive, *work, *commit)),
    )


def _interleaved(fetches: Body, work: Body) -> Body:
    """If the work comes in unrolled steps, issue the copies between those, where they delay nothing."""
    match work:
        case (For(step, begin, Const(count), body, LoopKind.UNROLLED) as loop,) if (
            begin is ZERO and count > 1
        ):
            spread = [If(step == min(number, count - 2), (each,)) for number, each in enumerate(fetches)]
            return (replace(loop, body=(*body, *spread)),)
    return (*fetches, *work)


def _only_fill(buffer: Buffer, loop: For, changing: Collection[Buffer]) -> Stmt | None:
    """Return the one statement of ``loop`` that writes ``buffer``, if it could as well run earlier."""
    writers = [
        statement
        for statement in loop.body
        if any(isinstance(each, Store) and each.buffer is buffer for each in statements((statement,)))
    ]
    inside = list(statements(writers))
    plain = all(
        isinstance(each, For | If) or (isinstance(each, Store) and each.buffer is buffer) for each in inside
    )
    sources = {load.buffer for load in loads(value for each in inside for value in expressions(each))}
    return writers[0] if len(writers) == 1 and plain and sources.isdisjoint(changing) else None


def _deferred(statement: Stmt) -> Body | None:
    return (replace(statement, mode="async"),) if isinstance(statement, Store) else None
