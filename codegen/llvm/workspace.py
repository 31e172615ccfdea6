"""Find memory for the buffers that a function allocates: the stack, or one workspace for the call."""

from __future__ import annotations

from typing import NamedTuple

from tedsl.codegen.passes.share_storage import share_slots, size_in_bytes
from tedsl.ir import fold
from tedsl.ir.expr import Const, Expr
from tedsl.ir.stmt import Allocate, Body, Buffer, For, If, LoopKind

ALIGNMENT = 64
_LARGEST_ON_STACK = 8 * 2**10
MOST_STACK = 64 * 2**10
"""Bytes of buffers in one stack frame. The rest go to the workspace."""
_TOO_LARGE = 2**48


class Frame(NamedTuple):
    """The buffers of one thread's code. Those of one slot share its memory."""

    stack: dict[Buffer, int]
    slots: list[list[Buffer]]

    def slot_sizes(self) -> list[Expr]:
        return [_slot_size(slot) for slot in self.slots]


def plan_frame(body: Body) -> Frame:
    """Place what ``body`` allocates outside its parallel loops, each of which gets a frame of its own."""
    stack: dict[Buffer, int] = {}
    own: set[Buffer] = set()
    pending = list(body)
    used = 0
    while pending:
        match pending.pop():
            case Allocate(buffer) if buffer not in own:
                own.add(buffer)
                size = size_in_bytes(buffer)
                if isinstance(size, Const) and 0 <= size.value <= min(_LARGEST_ON_STACK, MOST_STACK - used):
                    stack[buffer] = max(size.value, 1)
                    used += size.value
            case For(body=inner, kind=kind) if kind is not LoopKind.PARALLEL:
                pending += inner
            case If(_, inner, otherwise):
                pending += inner + otherwise
    on_heap = own.difference(stack)
    return Frame(stack, share_slots(body, on_heap.__contains__) if on_heap else [])


def _slot_size(slot: list[Buffer]) -> Expr:
    """Round up to whole cache lines. A size that would overflow becomes one that no allocator grants."""
    largest = fold.index(0)
    for buffer in slot:
        estimate = fold.const(1.0, "float64")
        for extent in buffer.shape:
            estimate = estimate * fold.cast(extent, "float64")
        largest = fold.maximum(largest, fold.select(estimate < _TOO_LARGE, size_in_bytes(buffer), _TOO_LARGE))
    return fold.ceil_divide(largest, ALIGNMENT) * ALIGNMENT
