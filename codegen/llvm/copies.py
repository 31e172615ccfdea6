"""Move elements as they lie in memory, without converting them to a register's type and back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.codegen.llvm import memory
from tedsl.codegen.llvm.builder import memory_type
from tedsl.codegen.llvm.halves import to_memory
from tedsl.codegen.llvm.values import Values
from tedsl.ir import fold
from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import TRUE, ZERO, Const, Expr, Load, Select
from tedsl.ir.polynomial import linear_in
from tedsl.ir.stmt import For, LoopKind, Stmt, Store

_MOST_VECTORS = 64


def as_stored(values: Values, value: Expr, dtype: str, lanes: int) -> str:
    """Emit ``value`` in the type that ``dtype`` has in memory."""
    builder = values.builder
    if dtype in HALVES and _is_copy(value, dtype, lanes):
        match fold.uncast(value):
            case Load(buffer, indices, mask):
                return memory.load(builder, values.access(buffer, indices, mask, lanes))
            case Select(condition, then, otherwise):
                sides = [as_stored(values, side, dtype, lanes) for side in (then, otherwise)]
                return builder.select(
                    condition.lanes, values.of(condition), memory_type(dtype, lanes), *sides
                )
        return "zeroinitializer"
    return to_memory(builder, dtype, lanes, values.of(value, lanes))


def _is_copy(value: Expr, dtype: str, lanes: int) -> bool:
    """Whether ``value`` is an element of that type, perhaps padded with zeros."""
    zero = fold.const(0, value.dtype)
    while isinstance(value, Select) and value.otherwise is zero:
        value = value.then
    load = fold.uncast(value)
    return value is zero or (isinstance(load, Load) and load.dtype == dtype and load.lanes == lanes)


class _Bit(NamedTuple):
    """One binary digit of an element's position in a block, by how far it moves the element on each side."""

    source: int
    destination: int


def permute(values: Values, loop: For) -> bool:
    """Emit unrolled loops that only rearrange a block, if whole vectors and shuffles can do that.

    With powers of two as extents, a transposition or an interleaving permutes the bits of an element's
    position. Some bits number a vector's lanes, and the rest the vectors. A round of shuffles exchanges one
    of each, so n vectors take at most n log n shuffles.
    """
    loops: list[For] = []
    inner: Stmt = loop
    while isinstance(inner, For) and inner.kind is LoopKind.UNROLLED and len(inner.body) == 1:
        loops.append(inner)
        inner = inner.body[0]
    if not isinstance(inner, Store) or inner.mask is not TRUE or inner.mode != "plain":
        return False
    load, dtype = fold.uncast(inner.value), inner.buffer.dtype
    if (
        not isinstance(load, Load)
        or load.mask is not TRUE
        or load.dtype != dtype
        or load.buffer is inner.buffer
    ):
        return False
    lanes = load.lanes
    reading = _strides(values, load, loops, lanes)
    writing = _strides(values, Load(inner.buffer, inner.indices, TRUE), loops, lanes)
    if lanes == 1 or reading is None or writing is None:
        return False
    bits = list(map(_Bit, reading[1], writing[1]))
    units = [1 << place for place in range(lanes.bit_length() - 1)]
    within = [bit for unit in units for bit in bits if bit.source == unit]
    wanted = [bit for unit in units for bit in bits if bit.destination == unit]
    distinct = all(len(set(side[1])) == len(bits) for side in (reading, writing))
    if not distinct or min(len(within), len(wanted)) < len(units) or within == wanted:
        return False
    if 2 ** len(bits) > _MOST_VECTORS * lanes:
        return False

    def access(side: Load | Store, offset: Expr) -> memory.Access:
        pointer = memory.element_pointer(
            values.builder, dtype, values.pointers[side.buffer], values.of(offset)
        )
        return memory.Access(dtype, lanes, pointer, 1, None, None)

    vectors = {
        ones: memory.load(values.builder, access(load, reading[0] + sum(bit.source for bit in ones)))
        for ones in _subsets([bit for bit in bits if bit not in within])
    }
    while within != wanted:
        following = _exchanged(within, wanted)
        old, vectors = vectors, {}
        leaving = frozenset(within) - frozenset(following)
        # Where each lane comes from, apart from the bit that the two results of a pair differ in.
        places = {bit: 1 << within.index(bit) if bit in within else lanes for bit in (*within, *following)}
        picks = [
            sum(places[bit] for k, bit in enumerate(following) if lane >> k & 1) for lane in range(lanes)
        ]
        for ones in _subsets([bit for bit in bits if bit not in following]):
            first, shift = ones - leaving, sum(places[bit] for bit in ones & leaving)
            pair = old[first], old[first.union(following).difference(within)]
            vectors[ones] = values.builder.shuffle(
                memory_type(dtype), lanes, *pair, [k + shift for k in picks]
            )
        within = following
    for ones, vector in vectors.items():
        memory.store(values.builder, access(inner, writing[0] + sum(bit.destination for bit in ones)), vector)
    values.forget_memory()
    return True


def _strides(values: Values, access: Load, loops: Sequence[For], lanes: int) -> tuple[Expr, list[int]] | None:
    """Return the block's first offset, and the stride of each bit of the lane's number and of the loops."""
    offset = values.offset(access.buffer, access.indices)
    if not isinstance(offset, tuple):
        return None
    steps, first = [(offset[0], fold.index(lanes))], offset[1]
    for loop in loops:
        if loop.begin is not ZERO or (line := linear_in(first, loop.variable)) is None:
            return None
        steps.append((line[0], loop.end))
        first = line[1]
    if not all(isinstance(a, Const) and a.value > 0 and int(n).bit_count() == 1 for a, n in steps):
        return None
    return first, [
        int(stride) << bit for stride, count in steps for bit in range(int(count).bit_length() - 1)
    ]


def _exchanged(within: Sequence[_Bit], wanted: Sequence[_Bit]) -> list[_Bit]:
    """Take in one more of the ``wanted`` bits. The highest go first, which keeps the moved pieces wide."""
    entering = [bit for bit in wanted if bit not in within][-1:]
    others = [bit for bit in within if bit not in wanted]
    staying = iter(others[: len(others) - len(entering)])
    return [bit if bit in within or bit in entering else next(staying) for bit in wanted]


def _subsets(bits: Sequence[_Bit]) -> list[frozenset[_Bit]]:
    flags = itertools.product((False, True), repeat=len(bits))
    return [frozenset(itertools.compress(bits, each)) for each in flags]
