"""One walk over a function, which records where everything happens. The checks read only this."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Expr, Has, Var
from tedsl.ir.stmt import (
    THREAD_INDICES,
    Allocate,
    Barrier,
    Body,
    Buffer,
    Combine,
    For,
    Function,
    If,
    Instruction,
    Let,
    LoopKind,
    Origin,
    Stmt,
    Store,
    expressions,
)
from tedsl.ir.walk import loads, substitute


@dataclass(frozen=True, eq=False)
class Place:
    """A body of statements, known by the loops and branches around it, outermost first."""

    parent: Place | None = None
    header: For | If | None = None
    condition: Expr | None = None
    """What holds here, if ``header`` is a branch."""
    loops: tuple[For, ...] = ()
    launch: Launch | None = None

    def headers(self) -> list[For | If]:
        return [*self.parent.headers(), self.header] if self.parent and self.header else []

    def is_under(self, tag: str) -> bool:
        return any(loop.thread == tag for loop in self.loops)


class Spot(NamedTuple):
    """A statement, and the place where it stands."""

    statement: Stmt
    place: Place

    @property
    def loop(self) -> For:
        assert isinstance(self.statement, For)
        return self.statement

    @property
    def origin(self) -> Origin | None:
        for statement in self.statement, *reversed(self.place.loops):
            if origin := getattr(statement, "origin", None):
                return origin
        return None


class Access(NamedTuple):
    buffer: Buffer
    indices: tuple[Expr, ...]
    mask: Expr
    load: Expr | None
    """None for a write."""
    spot: Spot

    @property
    def writes(self) -> bool:
        return self.load is None

    @property
    def adds(self) -> bool:
        return self.writes and bool(getattr(self.spot.statement, "operator", None))


Accesses = dict[Buffer, list[Access]]
"""In program order, so a statement's reads come before its write."""


@dataclass(eq=False)
class Launch:
    spot: Spot
    bound: dict[str, list[Spot]] = field(default_factory=dict)
    """The loops that are bound to each thread index."""
    accesses: Accesses = field(default_factory=dict)


class Survey:
    def __init__(self, function: Function, with_accesses: bool = True) -> None:
        self.function = function
        self.root = Place()
        self.accesses: list[Access] = []
        self.allocations: dict[Buffer, Spot] = {}
        self.launches: list[Launch] = []
        self.concurrent: dict[Spot, Accesses] = {}
        """Each parallel or vector loop, with the accesses in it."""
        self.bound: list[Spot] = []
        self.meetings: list[Spot] = []
        """The statements at which threads wait for each other."""
        self.indices: dict[Expr, Var] = {}
        """The thread index that the variable of each bound loop stands for."""
        self._with_accesses = with_accesses
        self._named: dict[Expr, Expr] = {}
        self._walk(function.body, self.root, ())

    def allocated_at(self, buffer: Buffer) -> Place:
        """Return the place in each visit of which ``buffer`` is fresh."""
        return self.allocations[buffer].place if buffer in self.allocations else self.root

    def _walk(self, body: Body, place: Place, groups: tuple[Accesses, ...]) -> None:
        for statement in body:
            spot = Spot(statement, place)
            if self._with_accesses:
                self._record(spot, groups)
            match statement:
                case For():
                    self._loop(statement, spot, groups)
                case If(condition, then, otherwise):
                    condition = self._spelled(condition)
                    self._walk(then, Place(place, statement, condition, place.loops, place.launch), groups)
                    if otherwise:
                        inside = Place(place, statement, ~condition, place.loops, place.launch)
                        self._walk(otherwise, inside, groups)
                case Allocate(buffer):
                    self.allocations[buffer] = spot
                case Let(variable, value) if variable.dtype not in FLOATS and not value.has & Has.READ:
                    self._named[variable] = self._spelled(value)
                case Barrier() | Combine(threads=(_, *_)):
                    self.meetings.append(spot)

    def _loop(self, loop: For, spot: Spot, groups: tuple[Accesses, ...]) -> None:
        inside = Place(spot.place, loop, None, (*spot.place.loops, loop), spot.place.launch)
        if loop.kind is LoopKind.KERNEL:
            self.launches.append(Launch(spot))
            inside, groups = replace(inside, launch=self.launches[-1]), (*groups, self.launches[-1].accesses)
        elif loop.kind in (LoopKind.PARALLEL, LoopKind.VECTOR):
            groups = (*groups, self.concurrent.setdefault(spot, {}))
        elif loop.thread:
            self.indices[loop.variable] = THREAD_INDICES[loop.thread]
            self.bound.append(spot)
            if inside.launch:
                inside.launch.bound.setdefault(loop.thread, []).append(spot)
        self._walk(loop.body, inside, groups)

    def _record(self, spot: Spot, groups: tuple[Accesses, ...]) -> None:
        statement = spot.statement
        if isinstance(statement, Instruction) and statement.callee:
            return  # It takes addresses. What it does there is its author's promise.
        found = [(load.buffer, load.indices, load.mask, load) for load in loads(expressions(statement))]
        if isinstance(statement, Store):
            found.append((statement.buffer, statement.indices, statement.mask, None))  # type: ignore[arg-type]
        for buffer, indices, mask, load in found:
            if self._named:
                indices, mask = tuple(map(self._spelled, indices)), self._spelled(mask)
            access = Access(buffer, indices, mask, load, spot)
            self.accesses.append(access)
            for group in groups:
                group.setdefault(buffer, []).append(access)

    def _spelled(self, value: Expr) -> Expr:
        """Write out the named indices in ``value``."""
        used = {variable: self._named[variable] for variable in value.free if variable in self._named}
        return substitute(value, used) if used else value
