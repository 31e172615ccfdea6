"""Let buffers whose lifetimes do not overlap share memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from tedsl.analysis.access import nominal_size
from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import Expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Allocate, Body, Buffer, For, If, Prefetch, Stmt, Store, expressions, statements
from tedsl.ir.walk import loads


@functools.lru_cache(maxsize=256)
def size_in_bytes(buffer: Buffer) -> Expr:
    return simplify(fold.product(buffer.shape) * byte_size(buffer.dtype))


def buffers_used(body: Sequence[Stmt]) -> dict[Buffer, None]:
    """Return the buffers that ``body`` reads, writes or prefetches."""
    everything = list(statements(body))
    used = {each.buffer: None for each in everything if isinstance(each, Store | Prefetch)}
    return used | {load.buffer: None for load in loads(e for each in everything for e in expressions(each))}


def share_slots(body: Body, wanted: Callable[[Buffer], bool]) -> list[list[Buffer]]:
    """Group the ``wanted`` buffers that ``body`` allocates. Those of one group are never live together."""
    slots: list[list[Buffer]] = []
    lifetimes = _lifetimes(body, wanted)
    # The largest go first, or a small buffer could keep two large ones from sharing.
    for buffer in sorted(lifetimes, key=lambda each: -nominal_size([size_in_bytes(each)])):
        birth, death = lifetimes[buffer]
        free = (s for s in slots if all(lifetimes[b][1] < birth or death < lifetimes[b][0] for b in s))
        if (slot := next(free, None)) is None:
            slots.append([buffer])
        else:
            slot.append(buffer)
    for slot in slots:
        slot.sort(key=lifetimes.__getitem__)
    return sorted(slots, key=lambda slot: lifetimes[slot[0]])


def _lifetimes(body: Body, wanted: Callable[[Buffer], bool]) -> dict[Buffer, list[int]]:
    """A buffer lives from its first ``Allocate`` to the end of the last sibling statement that uses it."""
    lifetimes: dict[Buffer, list[int]] = {}
    clock = itertools.count()

    def visit(body: Body) -> None:
        own: set[Buffer] = set()
        for statement in body:
            if isinstance(statement, Allocate) and wanted(statement.buffer):
                own.add(statement.buffer)
                lifetimes.setdefault(statement.buffer, [next(clock), 0])[1] = next(clock)
            elif isinstance(statement, For | If):
                visit(statement.body)
                visit(statement.otherwise if isinstance(statement, If) else ())
            for buffer in own.intersection(buffers_used((statement,)) if own else ()):
                lifetimes[buffer][1] = next(clock)

    visit(body)
    return lifetimes
