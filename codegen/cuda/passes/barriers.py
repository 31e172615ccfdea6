"""Put a barrier wherever one thread's access must wait for another's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from tedsl.codegen.cuda.launches import CLUSTER_TAG, THREAD_TAGS, launch_extents, map_kernels
from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, Expr
from tedsl.ir.stmt import (
    THREAD_INDICES,
    Allocate,
    Barrier,
    Body,
    Buffer,
    For,
    Function,
    If,
    Stmt,
    Store,
    expressions,
    statements,
)
from tedsl.ir.walk import loads
from tedsl.target import Target

Level = Literal["block", "cluster"]
Path = tuple[tuple[str, Expr], ...]
"""The bound loops and the writer's guards around a statement: each one's tag, and its variable or test."""


class _Access(NamedTuple):
    """``owners`` says, for each tag, which loop or test picks the thread. With none, every thread acts."""

    buffer: Buffer
    kind: Literal["read", "plain", "stream", "add"]
    owners: Mapping[str, Expr]
    settled: bool = False
    """Whether a block's barrier has followed, so that only other blocks can still collide with it."""


def insert_barriers(function: Function, target: Target) -> Function:
    """Separate two accesses to a buffer, one of them a write, unless each element stays with one thread.

    It does stay when the same bound loops enclose both, since lowering lets no value pass between the
    iterations of a loop that stages share. A barrier stands as far out as it can, and dependences that
    a loop carries get one too. Needs ``choose_writers``.
    """
    aliases = dict(function.overwrites)
    return map_kernels(function, lambda kernel: _Kernel(kernel, aliases).place(kernel.body, (), [])[0])


class _Kernel:
    def __init__(self, kernel: For, aliases: Mapping[Buffer, Buffer]) -> None:
        self.aliases = aliases
        self.tags = {tag for tag, extent in launch_extents(kernel).items() if extent is not ONE}
        stored = {each.buffer for each in statements(kernel.body) if isinstance(each, Store)}
        self.written = {aliases.get(buffer, buffer) for buffer in stored if buffer.scope != "local"}
        self.born: dict[Buffer, Path] = {}

    def place(self, body: Body, path: Path, pending: list[_Access]) -> tuple[Body, list[_Access]]:
        """Return ``body`` with barriers, and the accesses that no barrier has followed by its end."""
        result: list[Stmt] = []
        for statement in body:
            if level := self._needed(pending, list(self._exposed((statement,), path))):
                result.append(Barrier(level))
                pending = self._past(pending, level)
            match statement:
                case For():
                    statement, inner = self._loop(statement, path)
                    pending = inner + self._passed(statement, pending)
                case _:
                    pending = pending + list(self._exposed((statement,), path))
            result.append(statement)
        return tuple(result), pending

    def _loop(self, loop: For, path: Path) -> tuple[For, list[_Access]]:
        inside = (*path, (loop.thread, loop.variable)) if loop.thread else path
        body, pending = self.place(loop.body, inside, [])
        if not loop.thread:
            # Storage that each iteration allocates anew may be divided differently in the next.
            fresh = {each.buffer for each in statements(body) if isinstance(each, Allocate)}
            carried = [each._replace(owners={}) if each.buffer in fresh else each for each in pending]
            for position, statement in enumerate(body):
                if isinstance(statement, Barrier):
                    carried = self._past(carried, statement.level)
                elif level := self._needed(carried, list(self._exposed((statement,), inside))):
                    if level == "cluster" or CLUSTER_TAG in self.tags:
                        position, level = 0, "cluster"
                    body = (*body[:position], Barrier(level), *body[position:])
                    break
        return replace(loop, body=body), pending

    def _passed(self, loop: For, pending: list[_Access]) -> list[_Access]:
        """Return what is left of earlier accesses after a loop, whose barriers count if it surely runs."""
        if (loop.end > loop.begin) is TRUE:
            for statement in loop.body:
                if isinstance(statement, Barrier):
                    pending = self._past(pending, statement.level)
        return pending

    def _past(self, pending: list[_Access], level: Level) -> list[_Access]:
        if level == "cluster" or CLUSTER_TAG not in self.tags:
            return []
        return [each._replace(settled=True) for each in pending if each.buffer.scope == "global"]

    def _exposed(self, body: Body, path: Path) -> Iterator[_Access]:
        """Yield the accesses in ``body`` to buffers that the kernel writes."""
        for statement in body:
            for load in loads(expressions(statement)):
                yield from self._access(load.buffer, "read", path)
            match statement:
                case Allocate(buffer):
                    self.born[buffer] = path
                case Store(buffer, mode=mode):
                    yield from self._access(buffer, mode, path)
                case For(variable, body=inner, thread=thread):
                    yield from self._exposed(inner, (*path, (thread, variable)) if thread else path)
                case If(condition, inner, otherwise):
                    tests = tuple(
                        (tag, part)
                        for part in fold.conjuncts(condition)
                        for tag, index in THREAD_INDICES.items()
                        if index in part.free
                    )
                    yield from self._exposed(inner, path + tests)
                    yield from self._exposed(otherwise, path)

    def _access(
        self, buffer: Buffer, kind: Literal["read", "plain", "stream", "add"], path: Path
    ) -> Iterator[_Access]:
        buffer = self.aliases.get(buffer, buffer)
        if buffer in self.written:
            # Shared memory serves all the threads of the loops around its allocation.
            start = len(self.born.get(buffer, ())) if buffer.scope == "shared" else 0
            yield _Access(buffer, kind, dict(path[start:]))

    def _needed(self, earlier: list[_Access], later: list[_Access]) -> Level | None:
        level: Level | None = None
        for a in earlier:
            for b in later:
                if a.buffer is b.buffer and not a.kind == b.kind in ("read", "add"):
                    apart = {t for t in self.tags if t not in a.owners or a.owners[t] is not b.owners.get(t)}
                    if CLUSTER_TAG in apart and a.buffer.scope == "global":
                        return "cluster"
                    if not a.settled and not apart.isdisjoint(THREAD_TAGS):
                        level = "block"
        return level
