"""Read once what stays the same for the whole life of a thread."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from tedsl.codegen.cuda.launches import map_kernels, nested, thread_nest
from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, Expr, Has, Load, Role, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Body,
    For,
    Function,
    If,
    Instruction,
    Let,
    Store,
    expressions,
    map_expressions,
    statements,
)
from tedsl.ir.walk import loads, rewrite_all
from tedsl.target import Target


def hoist_loads(function: Function, target: Target) -> Function:
    """Fetch at the start each element, such as a row's label, that a thread would read again and again.

    The C compiler will not lift a load out of a guard. This does, under a mask of the buffer's own
    bounds. Needs ``gather_threads``.
    """
    overwritten = {donor for _, donor in function.overwrites}
    inputs = set(function.parameters) - function.outputs

    def change(kernel: For) -> Body:
        loops, body = thread_nest(kernel)
        changing = overwritten | {each.buffer for each in statements(body) if isinstance(each, Store)}
        calls = (each for each in statements(body) if isinstance(each, Instruction))
        # Such a load stands for an address.
        changing |= {load.buffer for each in calls for load in loads(each.operands)}
        indices, facts = {loop.variable for loop in loops.values()}, Facts()
        for loop in loops.values():
            facts = facts.within(loop.variable, loop.begin, loop.end)
        uses: collections.Counter[Load] = collections.Counter()
        defined: set[Load] = set()
        for load, weight, is_guarded in _weighted_loads(body, 1, False):
            fixed = all(each in indices or each.role is Role.SIZE for each in load.free) and load.lanes == 1
            direct = load.mask is TRUE and not any(index.has & Has.READ for index in load.indices)
            if fixed and direct and load.buffer.scope == "global" and load.buffer not in changing:
                uses[load] += weight
                # A guard may be all that keeps a thread from a part of the workspace that nothing wrote.
                if not is_guarded or not load.indices or load.buffer in inputs:
                    defined.add(load)
        names: dict[Expr, Expr] = {}
        lets = []
        for load in (each for each, count in uses.items() if count > 1 and each in defined):
            pairs = zip(load.indices, load.buffer.shape, strict=True)
            inside = simplify(
                fold.conjunction((index >= 0) & (index < extent) for index, extent in pairs), facts
            )
            names[load] = variable = Var(f"{load.buffer.name}.value", load.dtype)
            lets.append(Let(variable, Load(load.buffer, load.indices, inside)))
        body = map_expressions(
            body, lambda roots: rewrite_all(roots, None, lambda n: n.has & Has.READ, names)
        )
        return nested(loops, (*lets, *body))

    return map_kernels(function, change)


def _weighted_loads(body: Body, weight: int, is_guarded: bool) -> Iterator[tuple[Load, int, bool]]:
    for statement in body:
        for load in loads(expressions(statement)):
            yield load, weight, is_guarded
        if isinstance(statement, For):
            yield from _weighted_loads(statement.body, weight if statement.end is ONE else 2, is_guarded)
        elif isinstance(statement, If):
            yield from _weighted_loads(statement.body + statement.otherwise, weight, True)
