"""Lay out the shared memory of a launch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tedsl.codegen.cuda.launches import launch_extents
from tedsl.codegen.cuda.program import ALIGNMENT
from tedsl.codegen.cuda.thread_groups import thread_group
from tedsl.codegen.passes.share_storage import size_in_bytes
from tedsl.ir import fold
from tedsl.ir.expr import ZERO, Const, Expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Allocate, Buffer, Combine, For, statements
from tedsl.target import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class Peers(Buffer):
    """The shared buffer ``own`` as every block of a cluster has it. The first index is a block's rank."""

    own: Buffer


class SharedPlan(NamedTuple):
    """``dynamic`` has the byte offset of each buffer in the memory that the launch asks for."""

    static: list[Buffer]
    dynamic: dict[Buffer, Expr]
    dynamic_bytes: Expr


def shared_buffers(kernel: For) -> list[Buffer]:
    """Return what a launch allocates in shared memory, and what its combinations will."""
    extents = launch_extents(kernel)
    found: dict[Buffer, None] = {}
    for statement in statements(kernel.body):
        if isinstance(statement, Allocate) and statement.buffer.scope == "shared":
            found[statement.buffer] = None
        elif isinstance(statement, Combine):
            found |= dict.fromkeys(thread_group(statement, extents).scratch(statement, extents))
    return list(found)


def shared_bytes(kernel: For) -> Expr:
    return _offsets(shared_buffers(kernel))[1]


def plan_shared(kernel: For, target: Target) -> SharedPlan:
    """Declare each buffer as an array of its own while the static limit allows, the smallest first."""
    buffers = shared_buffers(kernel)
    sizes = {each: int(_padded_size(each)) for each in buffers if isinstance(size_in_bytes(each), Const)}
    static, room = set(), target.max_static_shared_bytes
    for buffer in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[buffer]) >= 0:
            static.add(buffer)
    dynamic = _offsets(each for each in buffers if each not in static)
    return SharedPlan([each for each in buffers if each in static], *dynamic)


def _offsets(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, Expr], Expr]:
    offsets: dict[Buffer, Expr] = {}
    end: Expr = ZERO
    for buffer in buffers:
        offsets[buffer], end = end, simplify(end + _padded_size(buffer))
    return offsets, end


def _padded_size(buffer: Buffer) -> Expr:
    return simplify(fold.ceil_divide(size_in_bytes(buffer), ALIGNMENT) * ALIGNMENT)
