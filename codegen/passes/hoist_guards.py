"""Move guards outwards, and into the bounds of loops."""

from __future__ import annotations

from dataclasses import replace

from tedsl.analysis.regions import solve_for
from tedsl.ir import fold
from tedsl.ir.expr import Expr, Has
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    Combine,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Prefetch,
    Stmt,
    Store,
    guarded,
    map_statements,
    statements,
)
from tedsl.ir.walk import loads
from tedsl.target import Target


def hoist_guards(function: Function, target: Target) -> Function:
    """Lift a guard out of each loop that it does not depend on, until it can shorten one that it does.

    Lowering puts guards innermost. This moves one only when it covers a loop's whole body, and never
    out of a loop over GPU threads.
    """
    # The bounds of a loop are the same in every lane.
    lanes = {
        s.variable for s in statements(function.body) if isinstance(s, For) and s.kind is LoopKind.VECTOR
    }

    def lift(loop: Stmt) -> Body | None:
        if not isinstance(loop, For) or loop.kind in (LoopKind.THREAD, LoopKind.KERNEL):
            return None
        conditions, body = _common_guards(loop.body)
        if not conditions:
            return None
        begin, end = loop.begin, loop.end
        shortens = loop.kind in (LoopKind.SERIAL, LoopKind.PARALLEL)
        outside, inside = [], []
        for condition in conditions:
            limit = (
                solve_for(condition, loop.variable) if shortens and lanes.isdisjoint(condition.free) else None
            )
            if loop.variable not in condition.free:
                outside.append(condition)
            elif limit is None:
                inside.append(condition)
            elif limit[0]:
                begin = fold.maximum(begin, limit[1])
            else:
                end = fold.minimum(end, limit[1])
        shorter = replace(
            loop, begin=simplify(begin), end=simplify(end), body=guarded(fold.conjunction(inside), body)
        )
        return guarded(fold.conjunction(outside), (shorter,))

    body = map_statements(function.body, lift)
    return function.with_body(map_statements(body, _unswitch) if target.kind == "cuda" else body)


def _unswitch(loop: Stmt) -> Body | None:
    """Test once a flag in memory that guards all of a long loop. NVRTC would test it in every iteration."""
    match loop:
        case For(variable, begin, end, (If(condition, body, ()),), LoopKind.SERIAL) if not loop.intrinsic:
            read = {load.buffer for load in loads((condition,))}
            written = {each.buffer for each in statements(body) if isinstance(each, Store)}
            is_steady = read.isdisjoint(written) and all(buffer.scope == "global" for buffer in read)
            if read and is_steady and variable not in condition.free:
                return guarded(simplify(begin < end), guarded(condition, (replace(loop, body=body),)))
    return None


def _common_guards(body: Body) -> tuple[list[Expr], Body]:
    """Return the index conditions that guard everything with an effect, and the body without them."""
    private = {statement.buffer for statement in body if isinstance(statement, Allocate)}
    named = {statement.variable for statement in body if isinstance(statement, Let)}
    common: dict[Expr, None] | None = None
    for statement in body:
        if isinstance(statement, If) and not statement.otherwise:
            own = {
                part: None
                for part in _conditions(statement)
                if not part.has & Has.READ and named.isdisjoint(part.free)
            }
            common = own if common is None else {part: None for part in common if part in own}
        elif not _is_preparation(statement, private):
            return [], body
    if not common:
        return [], body
    return list(common), tuple(each for statement in body for each in _without(statement, common))


def _is_preparation(statement: Stmt, private: set[Buffer]) -> bool:
    """Whether skipping ``statement`` goes unnoticed outside the body that allocates ``private``."""
    match statement:
        case Store(buffer, _, value):
            return buffer in private and not loads((value,))
        case For(kind=kind) if kind is not LoopKind.THREAD:
            return all(_is_preparation(inner, private) for inner in statement.body)
        case Combine(threads=threads):
            return not threads
    return isinstance(statement, Allocate | Let | Prefetch)


def _conditions(branch: If) -> list[Expr]:
    inner = branch.body[0] if len(branch.body) == 1 else None
    nested = _conditions(inner) if isinstance(inner, If) and not inner.otherwise else []
    return fold.conjuncts(branch.condition) + nested


def _without(statement: Stmt, dropped: dict[Expr, None]) -> Body:
    if not isinstance(statement, If) or statement.otherwise:
        return (statement,)
    kept = [part for part in fold.conjuncts(statement.condition) if part not in dropped]
    return guarded(
        fold.conjunction(kept),
        _without(statement.body[0], dropped) if len(statement.body) == 1 else statement.body,
    )
