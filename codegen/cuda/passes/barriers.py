"""Put a barrier wherever one thread's access must wait for another's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from tedsl.codegen.cuda.launches import CLUSTER_TAG, THREAD_TAGS, launch_extents, map_kernels
from tedsl.codegen.cuda.passes.single_writer import tested_tags
from tedsl.codegen.intrinsics.declared_calls import is_declared
from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, Expr, Load, Var
from tedsl.ir.stmt import (
    Allocate,
    Barrier,
    Body,
    Buffer,
    For,
    Function,
    If,
    Instruction,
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
    indices: tuple[Expr, ...]
    kind: str
    """The mode of a store, or else the word read."""
    owners: Mapping[str, Expr]
    settled: bool = False
    """Whether a block's barrier has followed, so that only other blocks can still collide with it."""
    carrier: Var | None = None
    """The loop in whose previous iteration it was made, with ``around`` the owners outside that loop."""
    around: frozenset[Expr] = frozenset()

    def has_same_thread(self, later: _Access, tag: str) -> bool:
        """Whether ``later`` can meet this access's elements only in the same thread along ``tag``.

        Lowering lets no value pass between the iterations of a loop that two accesses share. A scan may
        pass one from step to step, though, so across steps the indices must agree as well.
        """
        owner = self.owners.get(tag)
        if owner is None or owner is not later.owners.get(tag):
            return False
        passes_value = self.carrier is not None and "read" in (self.kind, later.kind)
        if not passes_value or not isinstance(owner, Var):
            return True
        pairs = zip(self.indices, later.indices, strict=True)
        chosen = [(a, b) for a, b in pairs if owner in a.free or owner in b.free]
        if owner in self.around:
            # Each thread scans its own part, but a stage in shared memory reads the parts of them all.
            return all(owner in a.free and owner in b.free for a, b in chosen)
        return all(a is b and self.carrier not in a.free for a, b in chosen)


def insert_barriers(function: Function, target: Target) -> Function:
    """Separate two accesses to a buffer, one of them a write, unless each element stays with one thread.

    A barrier stands as far out as it can, and dependences that a loop carries get one too. Needs
    ``choose_writers``.
    """
    aliases = dict(function.overwrites)
    return map_kernels(function, lambda kernel: _Kernel(kernel, aliases).place(kernel.body, ())[0])


class _Kernel:
    def __init__(self, kernel: For, aliases: Mapping[Buffer, Buffer]) -> None:
        self.aliases = aliases
        self.tags = {tag for tag, extent in launch_extents(kernel).items() if extent is not ONE}
        # A pipeline comes with its own barriers.
        stored = {
            each.buffer
            for each in statements(kernel.body)
            if isinstance(each, Store) and each.mode != "async"
        }
        self.written = {aliases.get(buffer, buffer) for buffer in stored if buffer.scope != "local"}
        self.born: dict[Buffer, int] = {}

    def place(self, body: Body, path: Path) -> tuple[Body, list[_Access]]:
        """Return ``body`` with barriers, and the accesses that no barrier has followed by its end."""
        result: list[Stmt] = []
        pending: list[_Access] = []
        for statement in body:
            left: list[_Access] | None = None
            # One thread runs all of a user's intrinsic, so no barrier can stand in it.
            if isinstance(statement, For) and not is_declared(statement):
                statement, left = self._loop(statement, path)
            live_in = list(self._live_in((statement,), path))
            if level := self._needed(pending, live_in):
                result.append(Barrier(level))
                pending = self._past(pending, level)
            result.append(statement)
            pending = self._survivors(pending, statement) + (live_in if left is None else left)
        return tuple(result), pending

    def _loop(self, loop: For, path: Path) -> tuple[For, list[_Access]]:
        inside = (*path, (loop.thread, loop.variable)) if loop.thread else path
        body, pending = self.place(loop.body, inside)
        # Storage that each iteration allocates anew may be divided differently in the next.
        fresh = {each.buffer for each in statements(body) if isinstance(each, Allocate)}
        around = frozenset(owner for _, owner in path)
        carried = [
            each._replace(
                owners={} if each.buffer in fresh else each.owners, carrier=loop.variable, around=around
            )
            for each in (() if loop.thread else pending)
        ]
        placed: list[Stmt] = []
        for statement in body:
            if carried and (level := self._needed(carried, list(self._live_in((statement,), inside)))):
                placed.append(Barrier(level))
                carried = self._past(carried, level)
            placed.append(statement)
            carried = self._survivors(carried, statement)
        return replace(loop, body=tuple(placed)), pending

    def _survivors(self, pending: list[_Access], statement: Stmt) -> list[_Access]:
        """Return what is left after ``statement``. The barriers of a loop count if it surely runs."""
        if isinstance(statement, Barrier):
            return self._past(pending, statement.level)
        if pending and isinstance(statement, For) and (statement.end > statement.begin) is TRUE:
            for inner in statement.body:
                pending = self._survivors(pending, inner)
        return pending

    def _past(self, pending: list[_Access], level: Level) -> list[_Access]:
        if self._orders_everything(level):
            return []
        return [each._replace(settled=True) for each in pending if each.buffer.scope == "global"]

    def _orders_everything(self, level: Level) -> bool:
        return level == "cluster" or CLUSTER_TAG not in self.tags

    def _live_in(self, body: Body, path: Path) -> Iterator[_Access]:
        """Yield the accesses to buffers that the kernel writes, up to the first barrier of each body."""
        for statement in body:
            if isinstance(statement, Instruction) and statement.callee:
                continue  # The scalar loops beside it make the same accesses.
            for load in loads(expressions(statement)):
                yield from self._access(load, "read", path)
            match statement:
                case Barrier(level) if self._orders_everything(level):
                    return
                case Allocate(buffer):
                    self.born[buffer] = len(path)
                case Store(mode=mode):
                    yield from self._access(statement, mode, path)
                case For(variable, body=inner, thread=thread):
                    yield from self._live_in(inner, (*path, (thread, variable)) if thread else path)
                case If(condition, inner, otherwise):
                    tests = [(tag, part) for part in fold.conjuncts(condition) for tag in tested_tags(part)]
                    yield from self._live_in(inner, (*path, *tests))
                    yield from self._live_in(otherwise, path)

    def _access(self, access: Load | Store, kind: str, path: Path) -> Iterator[_Access]:
        buffer = self.aliases.get(access.buffer, access.buffer)
        if buffer in self.written:
            # Shared memory serves all the threads of the loops around its allocation.
            start = self.born.get(buffer, 0) if buffer.scope == "shared" else 0
            yield _Access(buffer, access.indices, kind, dict(path[start:]))

    def _needed(self, earlier: Sequence[_Access], later: Sequence[_Access]) -> Level | None:
        level: Level | None = None
        for a in earlier:
            for b in later:
                if a.buffer is b.buffer and not (
                    a.kind == b.kind and a.kind in ("read", "add", "max", "min")
                ):
                    apart = {tag for tag in self.tags if not a.has_same_thread(b, tag)}
                    if CLUSTER_TAG in apart and a.buffer.scope == "global":
                        return "cluster"
                    if not a.settled and not apart.isdisjoint(THREAD_TAGS):
                        level = "block"
        return level
