"""Find memory for the global buffers that last for one call."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.codegen.cuda.program import WORKSPACE_ALIGNMENT
from tedsl.codegen.passes.share_storage import buffers_used, share_slots, size_in_bytes
from tedsl.ir.expr import Const, Expr
from tedsl.ir.stmt import Allocate, Body, Buffer, Function, statements

_LEAST_PLACED_BYTES = 2**16


def workspace_slots(body: Body) -> list[list[Buffer]]:
    """Let global buffers of one type share memory, if they are never live together."""
    allocated = [each.buffer for each in statements(body) if isinstance(each, Allocate)]
    kinds: dict[str, set[Buffer]] = {}
    for buffer in allocated:
        if buffer.scope == "global":
            kinds.setdefault(buffer.dtype, set()).add(buffer)
    return [slot for alike in kinds.values() for slot in share_slots(body, alike.__contains__)]


def place_in_outputs(
    function: Function, body: Body, slots: Sequence[Sequence[Buffer]], sizes: Sequence[Expr]
) -> list[tuple[int, int] | None]:
    """Put large slots in outputs that are first written after their last use, as a weight's gradient is.

    Return, for each slot, the position of such an output and a byte offset in it, or None.
    """
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, statement in enumerate(body):
        for buffer in buffers_used((statement,)):
            first.setdefault(buffer, time)
            last[buffer] = time
    donated = {output for output, _ in function.overwrites}
    room = {
        output: size.value
        for output in function.parameters
        if isinstance(output, Buffer) and output in function.outputs and output in first.keys() - donated
        if isinstance(size := size_in_bytes(output), Const)
    }
    taken = dict.fromkeys(room, 0)
    known = {k: size.value for k, size in enumerate(sizes) if isinstance(size, Const)}
    places: list[tuple[int, int] | None] = [None] * len(slots)
    for k in sorted((k for k in known if known[k] >= _LEAST_PLACED_BYTES), key=lambda k: -known[k]):
        done = max(last.get(buffer, 0) for buffer in slots[k])
        hosts = (each for each in room if first[each] > done and taken[each] + known[k] <= room[each])
        if (host := next(hosts, None)) is not None:
            places[k] = next(n for n, each in enumerate(function.parameters) if each is host), taken[host]
            taken[host] += -(-known[k] // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    return places
