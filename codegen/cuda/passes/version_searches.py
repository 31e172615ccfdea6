"""Version a thread's loop, so that only the vector that holds a label compares its lanes with it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from tedsl.codegen.cuda.launches import map_kernels
from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.dtypes import FLOATS, INDEX
from tedsl.ir.expr import ONE, TRUE, Binary, Const, Expr, Has, Lanes, Select, Var
from tedsl.ir.stmt import Body, For, Function, If, Stmt, Store, expressions, map_expressions
from tedsl.ir.walk import loads, post_order, rewrite_all
from tedsl.target import Target

_LEAST_LANES = 8
"""With fewer, the branch costs about as much as it saves."""


def version_searches(function: Function, target: Target) -> Function:
    """Give vector stores that test ``position == label`` a plain version for the vectors without the label.

    That version also leaves out the choices of a constant for a whole vector, as for an ignored row. Needs
    ``hoist_loads``, which names the label, and ``version_vectors``.
    """
    return map_kernels(function, lambda kernel: _visit(kernel.body, ()))


def _visit(body: Body, counters: tuple[Var, ...]) -> Body:
    # Stores that stand together share their loads, so they are versioned together.
    if body and all(isinstance(each, Store) and each.mask is TRUE for each in body):
        return _versioned(body, counters)
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case For(variable, body=inner, thread=thread):
                inside = counters if thread else (*counters, variable)
                result.append(replace(statement, body=_visit(inner, inside)))
            case If(condition, inner, otherwise):
                # The other side is the rare vector that straddles an edge.
                result.append(If(condition, _visit(inner, counters), otherwise))
            case Store(mask=mask) if mask is TRUE:
                result += _versioned((statement,), counters)
            case _:
                result.append(statement)
    return tuple(result)


def _versioned(stores: Body, counters: Collection[Var]) -> Body:
    nodes = post_order((value for each in stores for value in expressions(each)), lambda node: node.lanes > 1)
    comparisons = [node for node in nodes if isinstance(node, Binary) and node.operator in ("==", "!=")]
    searches = {node: miss for node in comparisons if (miss := _missed(node, counters)) is not None}
    if not searches:
        return stores
    known: dict[Expr, Expr] = {node: fold.as_expr(node.operator == "!=") for node in searches}
    tests = list(searches.values())
    written = {each.buffer for each in stores if isinstance(each, Store)}
    for condition, usual in _overrides(nodes):
        private = all(
            each.buffer.scope == "local" and each.buffer not in written for each in loads((condition,))
        )
        if private and condition not in known:
            known[condition] = fold.as_expr(usual)
            tests.append(condition if usual else ~condition)
    plain = map_expressions(stores, lambda roots: rewrite_all(roots, None, None, known))
    return (If(fold.conjunction(dict.fromkeys(tests)), plain, stores),)


def _missed(node: Binary, counters: Collection[Var]) -> Expr | None:
    """For a comparison of consecutive positions with one index, return when no lane has that index."""
    if node.left.dtype != INDEX or node.has & Has.READ or node.lanes < _LEAST_LANES:
        return None
    for position, wanted in (node.left, node.right), (node.right, node.left):
        line = None if wanted.lanes > 1 else poly.linear_in(position, Lanes(node.lanes))
        if line is not None and line[0] is ONE:
            # Counting in vectors leaves the loop one comparison, with a value that it does not change.
            terms = poly.to_polynomial(line[1])
            steps: poly.Polynomial = {
                key: scale // node.lanes
                for key, scale in terms.items()
                if len(key) == 1 and key[0] in set(counters) and scale % node.lanes == 0
            }
            start = poly.to_expr(poly.add(terms, steps, -node.lanes))
            return Binary("!=", poly.to_expr(steps), Binary("-", wanted, start) // node.lanes)
    return None


def _overrides(nodes: list[Expr]) -> Iterator[tuple[Expr, bool]]:
    """Yield each condition that puts a constant in all lanes, with the value under which it does not."""
    for node in nodes:
        match node:
            case Select(condition, Const(), _) | Select(condition, _, Const()) if condition.lanes == 1:
                if node.dtype in FLOATS:
                    yield condition, isinstance(node.otherwise, Const)
