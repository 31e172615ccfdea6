"""What a sort reads and writes, and the few words in which its loops are written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, FLOATS, SIGNED, integer_range, working_dtype
from tedsl.ir.expr import TRUE, ZERO, Binary, Bitcast, Const, Expr, Load, Var
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Allocate, Body, Buffer, For, If, Let, LoopKind, Origin, Scope, Stmt, Store

Code = Iterable[Stmt]


@dataclass(frozen=True, eq=False)
class Rows:
    """``keys`` holds rows of ``length``, and each of ``results`` gets ``count`` positions for each row."""

    keys: Buffer
    results: Sequence[Buffer]
    descending: bool
    origin: Origin
    left: Sequence[Expr] = ()
    """If the buffers hold a chunk: how much of each dimension of rows remains, from the chunk's start."""

    @property
    def _shape(self) -> Sequence[Expr]:
        rows = self.keys.shape[:-1]
        return [simplify(fold.minimum(*each)) for each in zip(self.left, rows, strict=False)] or rows

    @property
    def capacity(self) -> Expr:
        return simplify(fold.product(self.keys.shape[:-1]))

    @property
    def number(self) -> Expr:
        return simplify(fold.product(fold.maximum(each, 0) if self.left else each for each in self._shape))

    @property
    def length(self) -> Expr:
        return self.keys.shape[-1]

    @property
    def count(self) -> Expr:
        return self.results[0].shape[-1]

    @property
    def code_type(self) -> str:
        return "uint64" if BITS[self.keys.dtype] == 64 else "uint32"

    def code(self, row: Expr, position: Expr, mask: Expr = TRUE) -> Expr:
        """Return a key as an unsigned integer that rises in the wanted order. Both zeros give the same."""
        key, dtype = Load(self.keys, (*self._unflattened(row), position), mask), self.code_type
        top, ones = fold.const(1 << BITS[dtype] - 1, dtype), fold.const(integer_range(dtype)[1], dtype)
        if key.dtype in FLOATS:
            value = fold.cast(key, working_dtype(key.dtype))
            bits = Bitcast(dtype, value)
            code = fold.select(value != value, ones, fold.select(value < 0, ~bits, bits | top))
        else:
            code = fold.cast(key, dtype) ^ top if key.dtype in SIGNED else fold.cast(key, dtype)
        return ~code if self.descending else code

    def write(self, row: Expr, rank: Expr, position: Expr) -> Code:
        for result in self.results:
            yield Store(result, (*self._unflattened(row), rank), fold.index(position), origin=self.origin)

    def _unflattened(self, row: Expr) -> list[Expr]:
        indices: list[Expr] = []
        for extent in reversed(self._shape[1:]):
            indices.insert(0, row % extent)
            row = row // extent
        return [row, *indices] if len(self.keys.shape) > 1 else []


class Array:
    """A buffer to write loops with: ``array[i]`` loads, and ``array.put(i, value)`` is a store."""

    def __init__(self, name: str, dtype: str, *shape: int | Expr, scope: Scope = "local") -> None:
        self.buffer = Buffer(name, dtype, tuple(map(fold.index, shape)), scope)
        self.allocation = Allocate(self.buffer)

    def __getitem__(self, indices: Any) -> Expr:
        return self.where(TRUE, *(indices if isinstance(indices, tuple) else (indices,)))

    def where(self, mask: Expr, *indices: Any) -> Expr:
        return Load(self.buffer, tuple(map(fold.index, indices)), mask)

    def put(self, *indices_and_value: Any) -> Store:
        *indices, value = indices_and_value
        dtype = self.buffer.dtype
        stored = fold.cast(value, dtype) if isinstance(value, Expr) else fold.const(value, dtype)
        return Store(self.buffer, tuple(map(fold.index, indices)), stored)

    def starting_at(self, value: Any) -> Code:
        return self.allocation, self.put(value)


def loop(
    name: str,
    extent: int | Expr,
    body: Callable[[Expr], Code],
    kind: LoopKind = LoopKind.SERIAL,
    thread: str | None = None,
) -> For:
    variable = Var(name)
    return For(variable, ZERO, fold.index(extent), tuple(body(variable)), kind, thread)


def branch(condition: Expr, then: Callable[[], Code], otherwise: Callable[[], Code] = tuple) -> Body:
    """Choose now if the sizes are known, so that the other side is never written."""
    condition = simplify(condition)
    if isinstance(condition, Const):
        return tuple(then() if condition.value else otherwise())
    return (If(condition, tuple(then()), tuple(otherwise())),)


def let(name: str, value: Expr) -> tuple[Let, Var]:
    """Fix a value that is read from memory, which later stores may change."""
    variable = Var(name, value.dtype)
    return Let(variable, value), variable


def lets(**values: Expr) -> tuple[list[Let], list[Var]]:
    named = [let(name, value)[0] for name, value in values.items()]
    return named, [each.variable for each in named]


def shifted(value: Expr, operator: str, bits: Expr) -> Expr:
    """Shift by a count that is known to be below the width."""
    return Binary(operator, value, fold.cast(bits, value.dtype))
