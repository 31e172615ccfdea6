"""A stage's expressions, with the formulas of inlined stages written in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tedsl.ir import fold
from tedsl.ir.expr import Expr, Has, Read, Select
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import substitute, with_operands

if TYPE_CHECKING:
    from tedsl.schedules.stage import Stage


def expanded(stage: Stage) -> tuple[Expr, ...]:
    """Return ``stage.op.expressions``, reading only tensors that are stored.

    It works from the reader down, so a long chain of inlined stages takes linear time.
    """
    stages = stage._schedule._stages
    facts = Facts().over((*stage.op.axis, *stage.op.reduce_axis))
    results: dict[Expr, Expr] = {}
    formulas: dict[Expr, Expr] = {}
    pending = [root for root in stage.op.expressions if root.has & Has.READ]
    while pending:
        node = pending[-1]
        if node in results:
            pending.pop()
            continue
        if type(node) is Read and node not in formulas:
            producer = stages[node.tensor.op]
            if producer._inlined or producer._is_fragment:
                formulas[node] = formula_at(producer, node, facts)
        parts: Sequence[Expr] = (formulas[node],) if node in formulas else node.operands
        if waiting := [part for part in parts if part.has & Has.READ and part not in results]:
            pending += waiting
            continue
        done = [results.get(part, part) for part in parts]
        results[node] = done[0] if node in formulas else with_operands(node, done)
    return tuple(results.get(root, root) for root in stage.op.expressions)


def formula_at(producer: Stage, read: Read, facts: Facts) -> Expr:
    body = producer.op.body[read.tensor.value_index]
    point = {axis: simplify(index, facts) for axis, index in zip(producer.op.axis, read.indices, strict=True)}
    value = substitute(body, point)
    # An index that the formula ignores must still be checked.
    ignored = [
        index >= 0 for axis, index in point.items() if index.has & Has.CHECKED and axis not in body.free
    ]
    return Select(fold.conjunction(ignored), value, value) if ignored else value
