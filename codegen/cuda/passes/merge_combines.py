"""Let reductions that end together cross the threads together."""

from __future__ import annotations

from dataclasses import replace

from tedsl.codegen.passes.share_storage import buffers_used
from tedsl.ir.expr import Reducer, Var
from tedsl.ir.stmt import Body, Combine, For, Function, If, Stmt, Store, map_statements
from tedsl.ir.walk import combine
from tedsl.target import Target


def merge_combines(function: Function, target: Target) -> Function:
    """Make one ``Combine`` of independent neighbours over the same threads, so that they share a barrier.

    The stores of the first one's results move after the second. Runs before ``expand_lanes``.
    """

    def rule(statement: Stmt) -> Body | None:
        return (
            (replace(statement, body=_merged(statement.body)),) if isinstance(statement, For | If) else None
        )

    return function.with_body(map_statements(function.body, rule))


def _merged(body: Body) -> Body:
    result: list[Stmt] = []
    for statement in body:
        start = len(result)
        while isinstance(statement, Combine) and start and isinstance(result[start - 1], Store):
            start -= 1
        first = result[start - 1] if start else None
        if isinstance(statement, Combine) and isinstance(first, Combine):
            stores = result[start:]
            if _can_merge(first, statement) and not buffers_used((statement,)).keys() & buffers_used(stores):
                result[start - 1] = _both(first, statement)
                continue
        result.append(statement)
    return tuple(result)


def _can_merge(first: Combine, second: Combine) -> bool:
    widths = {
        (max(value.lanes for value in each.values), each.results[0].lanes, each.threads)
        for each in (first, second)
    }
    independent = all(value.free.isdisjoint(first.results) for value in second.values)
    return bool(first.threads) and len(widths) == 1 and independent


def _both(first: Combine, second: Combine) -> Combine:
    a, b = first.reducer, second.reducer
    # Two sums have one and the same reducer, so the second needs operands of its own.
    left, right = (tuple(Var(each.name, each.dtype) for each in side) for side in (b.left, b.right))
    results = (*a.results, *combine(b, left, right))
    reducer = Reducer(
        f"{a.name}_{b.name}", a.left + left, a.right + right, results, a.identities + b.identities
    )
    return replace(
        first, reducer=reducer, results=first.results + second.results, values=first.values + second.values
    )
