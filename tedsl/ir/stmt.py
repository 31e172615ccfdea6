"""Statements of the loop IR, and the function that holds them.

A body is a tuple of statements. ``Allocate``, ``Let`` and ``Combine`` declare names that last to
the end of their body. A statement made for a stage carries that stage's ``Origin``.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from tedsl.errors import Location
from tedsl.ir.expr import TRUE, ZERO, Count, Expr, Load, Reducer, Site, Var
from tedsl.ir.foreign import Foreign

Scope: TypeAlias = Literal["global", "shared", "local"]
StoreMode: TypeAlias = Literal["plain", "stream", "async", "add", "max", "min"]
ACCUMULATING_MODES: dict[str, StoreMode] = {"+": "add", "max": "max", "min": "min"}
_ACCUMULATING_OPERATORS = {mode: operator for operator, mode in ACCUMULATING_MODES.items()}

THREAD_INDICES = {
    name: Var(name)
    for name in [f"{level}.{axis}" for level in ("blockIdx", "threadIdx") for axis in "xyz"]
    + ["clusterIdx.x"]
}
"""The running thread's own indices. "clusterIdx.x" is a block's rank within its cluster."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array in C order. On a GPU, ``scope`` says who sees it: the grid, one block or one thread."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    scope: Scope = "global"

    def offset(self, indices: Sequence[Expr]) -> Expr:
        """Return how many elements precede the one at ``indices``."""
        total: Expr = ZERO
        for index, extent in zip(indices, self.shape, strict=True):
            total = total * extent + index
        return total


class Origin(NamedTuple):
    """The stage that a statement computes: its name, its place in the schedule, the user's line."""

    name: str
    stage: int
    location: Location | None


class LoopKind(enum.Enum):
    SERIAL = "range"
    PARALLEL = "parallel"
    VECTOR = "vectorized"
    UNROLLED = "unrolled"
    VIRTUAL = "virtual_threads"
    """Independent iterations, which each GPU thread unrolls and may interleave."""
    THREAD = "threads"
    KERNEL = "launch"
    """One iteration, which is one GPU launch: every thread runs the whole body."""
    INTRINSIC = "intrinsic"
    """One iteration, around the scalar loops that an intrinsic will replace."""


@dataclass(frozen=True, eq=False)
class For:
    """Run ``body`` for ``variable`` in ``range(begin, end)``. A THREAD loop is bound to ``thread``.

    An INTRINSIC loop names its ``intrinsic``.
    """

    variable: Var
    begin: Expr
    end: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    thread: str | None = None
    origin: Origin | None = None
    intrinsic: str | None = None


@dataclass(frozen=True, eq=False)
class If:
    """A branch on a scalar. Vectorisation turns a condition that differs by lane into masks."""

    condition: Expr
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class Store:
    """Write ``value`` in the lanes where ``mask`` holds.

    "stream" may bypass the caches. "add" adds to the element, and other lanes or GPU threads may be
    adding to the same one; "max" and "min" likewise keep an extreme.
    "async" may land as late as the wait for its group of copies.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    mask: Expr = TRUE
    mode: StoreMode = "plain"
    origin: Origin | None = None

    @property
    def operator(self) -> str | None:
        """What combines the value with the element, if anything does."""
        return _ACCUMULATING_OPERATORS.get(self.mode)


@dataclass(frozen=True, eq=False)
class Let:
    variable: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Allocate:
    """Fresh storage with undefined contents. A pipeline may hold ``stages`` iterations' copies at once.

    Threads that differ in one of the indices ``owners`` each have their own part of this shared buffer.
    """

    buffer: Buffer
    origin: Origin | None = None
    stages: int = 1
    owners: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Combine:
    """Reduce ``values`` across their lanes and then across ``threads``; everyone gets the ``results``.

    If the results are as wide as the values, the lanes stay apart.
    """

    reducer: Reducer
    results: tuple[Var, ...]
    values: tuple[Expr, ...]
    threads: tuple[str, ...] = ()
    origin: Origin | None = None


@dataclass(frozen=True, eq=False)
class Report:
    """If ``failed`` holds, in any lane, record a bad index in the error slot, and go on unless ``stops``."""

    failed: Expr
    site: Site
    index: Expr
    extent: Expr
    position: tuple[Expr, ...]
    stops: bool = False


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint to fetch the cache line of an element. The indices may lie outside the buffer."""

    buffer: Buffer
    indices: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Barrier:
    """Wait for all threads of the block or cluster, and see what they wrote."""

    level: Literal["block", "cluster"] = "block"


@dataclass(frozen=True, eq=False)
class Instruction:
    """A call of one of the back end's own functions, or of the user's ``callee``.

    A ``Load`` among its operands stands for an address. The callee writes through those at ``written``.
    """

    function: str
    operands: tuple[Expr, ...] = ()
    origin: Origin | None = None
    callee: Foreign | None = None
    written: tuple[int, ...] = ()

    @property
    def results(self) -> list[Buffer]:
        return [x.buffer for k, x in enumerate(self.operands) if k in self.written and isinstance(x, Load)]


Stmt: TypeAlias = For | If | Store | Let | Allocate | Combine | Report | Prefetch | Barrier | Instruction
Body: TypeAlias = tuple[Stmt, ...]


class Precondition(NamedTuple):
    """A condition on sizes, without which a stage would read outside a tensor or have no shape."""

    condition: Expr
    message: str
    origin: Origin
    error: Literal["bounds", "shape"] = "bounds"


@dataclass(frozen=True, eq=False)
class Function:
    """A lowered program. ``overwrites`` pairs an output with the input whose memory it shares.

    ``counts`` are the sizes that the kernel finds before it runs ``body``, with their tests as loads.
    """

    name: str
    parameters: tuple[Buffer | Var, ...]
    outputs: frozenset[Buffer]
    body: Body
    preconditions: tuple[Precondition, ...] = ()
    overwrites: tuple[tuple[Buffer, Buffer], ...] = ()
    counts: tuple[tuple[Count, Expr], ...] = ()

    def with_body(self, body: Sequence[Stmt]) -> Function:
        return replace(self, body=tuple(body))

    def _repr_html_(self) -> str:
        from tedsl.ir.notebook import view

        return view(f"Function {self.name}", folds={"loop IR": str(self)})


def statements(body: Sequence[Stmt]) -> Iterator[Stmt]:
    """Yield every statement in ``body``, at any depth, in program order."""
    pending = list(reversed(body))
    while pending:
        statement = pending.pop()
        yield statement
        if isinstance(statement, If):
            pending += reversed(statement.otherwise)
        if isinstance(statement, For | If):
            pending += reversed(statement.body)


def expressions(statement: Stmt) -> tuple[Expr, ...]:
    """Return the expressions that ``statement`` itself evaluates, not those of its body."""
    match statement:
        case Store(_, indices, value, mask):
            return (value, mask, *indices)
        case For(_, begin, end):
            return (begin, end)
        case If(value) | Let(_, value):
            return (value,)
        case Combine(_, _, values) | Prefetch(_, values) | Instruction(_, values):
            return values
        case Report(failed, _, index, extent, position):
            return (failed, index, extent, *position)
    return ()


def with_expressions(statement: Stmt, new: Sequence[Expr]) -> Stmt:
    """The inverse of ``expressions``."""
    match statement:
        case Store(buffer, _, _, _, mode, origin):
            return Store(buffer, tuple(new[2:]), new[0], new[1], mode, origin)
        case For(variable, _, _, body, kind, thread, origin, intrinsic):
            return For(variable, new[0], new[1], body, kind, thread, origin, intrinsic)
        case If(_, body, otherwise):
            return If(new[0], body, otherwise)
        case Let(variable):
            return Let(variable, new[0])
        case Combine():
            return replace(statement, values=tuple(new))
        case Instruction(function, _, origin, callee, written):
            return Instruction(function, tuple(new), origin, callee, written)
        case Prefetch(buffer):
            return Prefetch(buffer, tuple(new))
        case Report(_, site):
            return Report(new[0], site, new[1], new[2], tuple(new[3:]), statement.stops)
    return statement


def map_statements(body: Sequence[Stmt], rule: Callable[[Stmt], Sequence[Stmt] | None]) -> Body:
    """Rebuild ``body`` from the inside out. ``rule`` returns a statement's replacements, or None."""
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case For(variable, begin, end, inner, kind, thread, origin, intrinsic):
                inner = map_statements(inner, rule)
                statement = For(variable, begin, end, inner, kind, thread, origin, intrinsic)
            case If(condition, inner, otherwise):
                statement = If(condition, map_statements(inner, rule), map_statements(otherwise, rule))
        replacements = rule(statement)
        result += (statement,) if replacements is None else replacements
    return tuple(result)


def map_expressions(body: Sequence[Stmt], change: Callable[[Sequence[Expr]], Sequence[Expr]]) -> Body:
    """Pass the expressions of every statement, at any depth, through ``change``."""
    return map_statements(body, lambda each: (with_expressions(each, change(expressions(each))),))


def guarded(condition: Expr, body: Sequence[Stmt]) -> Body:
    return tuple(body) if condition is TRUE or not body else (If(condition, tuple(body)),)
