"""Write one row out to memory during the arithmetic of the next.

A loop that streams a result waits for memory, and one that takes exponentials waits for the
arithmetic units. In turn they take the sum of their times, and in one loop about the longer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tedsl.ir import fold
from tedsl.ir.dtypes import working_dtype
from tedsl.ir.expr import ONE, TRUE, Expr, Has, Load, Var
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    Combine,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Prefetch,
    Stmt,
    Store,
    expressions,
    guarded,
    map_expressions,
    map_statements,
    statements,
)
from tedsl.ir.walk import loads, post_order, rewrite_all, substitute, substitute_all
from tedsl.target import Target


def software_pipeline(function: Function, target: Target) -> Function:
    """In a loop over rows, move a loop of streaming stores into an earlier loop of the next iteration.

    Runs after partitioning, which leaves such a loop without guards, and before vectorisation. The
    loop also stays where it was, for the last row and for the steps that the other has no room for.
    """
    aliased = {buffer for pair in function.overwrites for buffer in pair}

    def rule(rows: Stmt) -> Body | None:
        if not isinstance(rows, For) or rows.kind is not LoopKind.SERIAL or rows.end - rows.begin is ONE:
            return None
        hoisted: list[Stmt] = []
        for stream in filter(_only_streams, rows.body):
            assert isinstance(stream, For)
            if moved := _Delay(rows, stream).apply(aliased):
                hoisted += moved[0]
                rows = moved[1]
        return (*hoisted, rows)

    return function.with_body(map_statements(function.body, rule)) if target.kind == "llvm" else function


def _only_streams(stream: Stmt) -> bool:
    match stream:
        case For(body=(For(body=stores, kind=LoopKind.VECTOR),), kind=LoopKind.SERIAL):
            return all(isinstance(each, Store) and each.mode == "stream" for each in stores)
    return False


class _Delay:
    """The move of one streaming loop into the *host*, an earlier loop of the same body, step for step."""

    def __init__(self, rows: For, stream: For) -> None:
        self.rows, self.stream, self.position = rows, stream, rows.body.index(stream)
        (vector,) = stream.body
        assert isinstance(vector, For)
        self.own = {stream.variable, vector.variable}
        self.roots = [root for store in vector.body for root in expressions(store)]
        varying = post_order(self.roots, self._varies)
        self.sources = {node.buffer for node in varying if isinstance(node, Load)}
        """What that loop reads element by element."""
        parts = (*self.roots, *(operand for node in varying for operand in node.operands))
        self.held = {
            value: Buffer("held", working_dtype(value.dtype), (), "local")
            for value in parts
            if value.has & Has.READ and not self._varies(value)
        }
        """Each value that is the same for the whole row, and where it waits for the next."""

    def _varies(self, value: Expr) -> bool:
        return not self.own.isdisjoint(value.free)

    def apply(self, aliased: set[Buffer]) -> tuple[list[Stmt], For] | None:
        """Return the buffers that must now outlive an iteration, and the new loop over the rows."""
        rows, stream, row = self.rows, self.stream, self.rows.variable
        host = next(filter(self._is_latest_place, rows.body[: self.position]), None)
        if not isinstance(host, For) or host.kind is not LoopKind.SERIAL or not self._can_wait(host, aliased):
            return None
        steps = fold.maximum(fold.minimum(stream.end - stream.begin, host.end - host.begin), 0)
        step, earlier = host.variable - host.begin, {row: row - 1}
        point = {**earlier, stream.variable: substitute(stream.begin, earlier) + step}
        waiting: dict[Expr, Expr] = {
            value: fold.cast(Load(buffer, (), TRUE), value.dtype) for value, buffer in self.held.items()
        }
        delayed = map_expressions(
            stream.body, lambda roots: substitute_all(rewrite_all(roots, done=dict(waiting)), point)
        )
        if not self._reads_ahead(delayed, host):
            return None
        due = If((row > rows.begin) & (step < substitute(steps, earlier)), delayed)
        is_followed = row + 1 < rows.end
        keep = [
            Store(buffer, (), fold.cast(value, buffer.dtype), origin=stream.origin)
            for value, buffer in self.held.items()
        ]
        changes: dict[Stmt, Body] = {
            host: (replace(host, body=(due, *host.body)),),
            stream: (
                *guarded(stream.begin < stream.end, keep),
                replace(stream, begin=stream.begin + fold.select(is_followed, steps, 0)),
            ),
        }
        lasting = [each for each in rows.body if isinstance(each, Allocate) and each.buffer in self.sources]
        changes |= dict.fromkeys(lasting, ())
        body = tuple(new for statement in rows.body for new in changes.get(statement, (statement,)))
        holders = [Allocate(buffer, stream.origin) for buffer in self.held.values()]
        return [*lasting, *holders], replace(rows, body=body)

    def _is_latest_place(self, statement: Stmt) -> bool:
        """The loop that fetches the next row is the long one, but none may replace a source first."""
        return any(
            isinstance(each, Prefetch) or (isinstance(each, Store) and each.buffer in self.sources)
            for each in statements((statement,))
        )

    def _can_wait(self, host: For, aliased: set[Buffer]) -> bool:
        """Whether nothing in the row needs the streamed results, or takes away what that loop needs."""
        rows, stream = self.rows, self.stream
        everything = list(statements(rows.body))
        results = {each.buffer for each in statements(stream.body) if isinstance(each, Store)}
        read = {load.buffer for load in loads(root for each in everything for root in expressions(each))}
        plain = {each.buffer for each in everything if isinstance(each, Store) and each.mode != "stream"}
        later = {each.buffer for each in statements(rows.body[self.position :]) if isinstance(each, Store)}
        named = {variable for each in rows.body for variable in _declared(each)}
        shapes = [extent for buffer in self.sources for extent in buffer.shape]
        limits = (stream.begin, stream.end, host.begin, host.end, *shapes)
        return (
            results.isdisjoint(read | plain)
            and self.sources.isdisjoint(later)
            and aliased.isdisjoint(results | self.sources)
            and all(named.isdisjoint(value.free) for value in (*self.roots, *limits))
            and not any(value.has & Has.READ for value in limits)
            and all(rows.variable not in value.free for value in (host.begin, host.end, *shapes))
        )

    def _reads_ahead(self, delayed: Body, host: For) -> bool:
        """Whether each step of ``delayed`` reads past all that the host's earlier steps have written."""
        past = Var("past")
        facts = Facts().within(self.rows.variable, self.rows.begin, self.rows.end)
        facts = facts.within(host.variable, host.begin, host.end).within(past, host.begin, host.variable)
        before = map_expressions(host.body, lambda roots: substitute_all(roots, {host.variable: past}))
        for store, inside in _leaves(before, facts):
            if isinstance(store, Store) and store.buffer in self.sources:
                written = store.buffer.offset(store.indices)
                for reader, known in _leaves(delayed, inside):
                    for load in loads(expressions(reader)):
                        if load.buffer is store.buffer:
                            ahead = written < load.buffer.offset(load.indices)
                            if ahead.has & Has.READ or not known.proves(ahead):
                                return False
        return True


def _declared(statement: Stmt) -> Sequence[Var]:
    match statement:
        case Let(variable):
            return (variable,)
        case Combine(_, results):
            return results
    return ()


def _leaves(body: Body, facts: Facts) -> Iterator[tuple[Stmt, Facts]]:
    """Yield the statements that have no body, each with the ranges of the loops around it."""
    for statement in body:
        match statement:
            case For(variable, begin, end, inner):
                yield from _leaves(inner, facts.within(variable, begin, end))
            case If(_, inner, otherwise):
                yield from _leaves(inner + otherwise, facts)
            case _:
                yield statement, facts
