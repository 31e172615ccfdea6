"""Bring into a launch the shared and local buffers that lowering allocated before it."""

from __future__ import annotations

from dataclasses import replace

from tedsl.codegen.cuda.launches import is_kernel
from tedsl.codegen.passes.share_storage import buffers_used
from tedsl.ir.stmt import Allocate, Body, For, Function, If, Stmt
from tedsl.target import Target


def sink_allocations(function: Function, target: Target) -> Function:
    """Move each into the one launch that uses it. Any other is left for the verifier to find."""
    return function.with_body(_sink(function.body))


def _sink(body: Body) -> Body:
    waiting = [each for each in body if isinstance(each, Allocate) and each.buffer.scope != "global"]
    used = {each: buffers_used((each,)) for each in body} if waiting else {}
    sunk: dict[Stmt, list[Stmt]] = {}
    for allocation in waiting:
        users = [each for each in body if allocation.buffer in used[each]]
        if len(users) == 1 and is_kernel(users[0]):
            sunk.setdefault(users[0], []).append(allocation)
    moved = {allocation for each in sunk.values() for allocation in each}
    result: list[Stmt] = []
    for statement in body:
        if isinstance(statement, For) and is_kernel(statement):
            result.append(replace(statement, body=(*sunk.get(statement, ()), *statement.body)))
        elif isinstance(statement, For | If):
            result.append(replace(statement, body=_sink(statement.body)))
        elif statement not in moved:
            result.append(statement)
    return tuple(result)
