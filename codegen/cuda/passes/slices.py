"""Find room in global memory for what a kernel allocates and cannot keep nearer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tedsl.codegen.cuda.launches import THREAD_TAGS, launch_extents, map_kernels, thread_loops
from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.codegen.passes.share_storage import size_in_bytes
from tedsl.ir.expr import Const, Expr
from tedsl.ir.stmt import THREAD_INDICES, Allocate, Body, Buffer, For, Function, Stmt, Store, statements
from tedsl.target import Target

_LARGEST_LOCAL = 32 * 2**10


def slice_scratch(function: Function, target: Target) -> Function:
    """Give each block, or each thread, its own slice of a global buffer that is allocated in a kernel.

    A local buffer goes there too, if it is large or its size is only known at the call.
    """

    def change(kernel: For) -> Body:
        extents = launch_extents(kernel)
        moves: dict[Buffer, Relocation] = {}

        def visit(body: Body, bound: frozenset[str | None]) -> None:
            for statement in body:
                match statement:
                    case For(body=inner, thread=thread):
                        visit(inner, bound | {thread})
                    case Allocate(buffer) if buffer.scope == "global":
                        owners = {tag for tag in extents if tag in bound or tag not in THREAD_TAGS}
                        moves[buffer] = _sliced(buffer, extents, owners - _writing_tags(body, buffer))
                    case Allocate(buffer) if buffer.scope == "local" and not _fits_thread(buffer):
                        moves[buffer] = _sliced(buffer, extents, set(extents))

        visit(kernel.body, frozenset())
        return relocate(kernel.body, moves)

    return map_kernels(function, change)


def _fits_thread(buffer: Buffer) -> bool:
    size = size_in_bytes(buffer)
    return isinstance(size, Const) and size.value <= _LARGEST_LOCAL


def _writing_tags(body: Sequence[Stmt], buffer: Buffer) -> set[str | None]:
    """Return the indices whose threads fill ``buffer`` together."""
    return {
        loop.thread
        for loop in thread_loops(body)
        if any(isinstance(each, Store) and each.buffer is buffer for each in statements(loop.body))
    }


def _sliced(buffer: Buffer, extents: Mapping[str, Expr], owners: set[str]) -> Relocation:
    tags = [tag for tag in extents if tag in owners]
    whole = replace(buffer, shape=(*(extents[tag] for tag in tags), *buffer.shape), scope="global")
    return Relocation(whole, lambda indices: (*(THREAD_INDICES[tag] for tag in tags), *indices))
