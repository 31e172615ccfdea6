"""Software-pipeline the loads of fragments with the matrix instructions that use them."""

from __future__ import annotations

from dataclasses import replace

from tedsl.codegen.cuda.launches import map_kernels, map_loops
from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.codegen.passes.share_storage import buffers_used
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, ZERO, Const, Load, Var
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    For,
    Function,
    LoopKind,
    Stmt,
    Store,
    expressions,
    map_statements,
    statements,
)
from tedsl.target import Target

_LEAST_STEPS = 8
"""A shorter loop would not repay the one round of instructions on zeros with which it starts."""


def prefetch_fragments(function: Function, target: Target) -> Function:
    """In a long loop, issue each round of instructions after the loads of the next.

    The tensor cores then have work while the warps pass a barrier and wait for their first fragments.
    Needs ``select_matrix_instructions``, whose marks it removes.
    """

    def change(kernel: For) -> Body:
        return map_statements(
            map_loops(kernel.body, _rule), lambda each: _contents(each) if _is_round(each) else None
        )

    return map_kernels(function, change) if any(map(_is_round, statements(function.body))) else function


def _is_round(statement: Stmt) -> bool:
    return isinstance(statement, For) and statement.kind is LoopKind.INTRINSIC


def _contents(statement: Stmt) -> Body:
    return statement.body if isinstance(statement, For) else ()


def _rule(loop: For, facts: Facts) -> Body | None:
    return _skewed(loop) if loop.kind is LoopKind.SERIAL else None


def _skewed(loop: For) -> Body | None:
    """Return None unless the loop is long, and only its one round uses the accumulators, alike each time."""
    inside = list(statements((loop,)))
    rounds = [each for each in inside if _is_round(each)]
    steps = loop.end - loop.begin
    if len(rounds) != 1 or (isinstance(steps, Const) and steps.value < _LEAST_STEPS):
        return None
    *loading, multiply = _contents(rounds[0])
    fragments = [each.buffer for each in loading if isinstance(each, Allocate)]
    own = list(statements((multiply,)))
    counters = {each.variable for each in inside if isinstance(each, For) and each not in own}
    others = map_statements((loop,), lambda each: () if _is_round(each) else None)
    touched = buffers_used(others).keys() | {
        each.buffer for each in statements(others) if isinstance(each, Allocate)
    }
    if not touched.isdisjoint(buffers_used((multiply,))) or any(
        not counters.isdisjoint(value.free) for each in own for value in expressions(each)
    ):
        return None

    held = {each: replace(each, name=f"{each.name}.held") for each in fragments}
    delayed = relocate((multiply,), {old: Relocation(new, tuple) for old, new in held.items()})
    body = (*loading, *delayed, *(_assigned(new, old) for old, new in held.items()))
    return (
        *(each for buffer in held.values() for each in (Allocate(buffer), _assigned(buffer, None))),
        *map_statements((loop,), lambda each: body if _is_round(each) else None),
        *delayed,
    )


def _assigned(registers: Buffer, source: Buffer | None) -> For:
    """Return a loop that copies ``source``, or clears the registers."""
    number = Var("number")
    value = Load(source, (number,), TRUE) if source else fold.const(0, registers.dtype)
    return For(number, ZERO, registers.shape[0], (Store(registers, (number,), value),), LoopKind.UNROLLED)
