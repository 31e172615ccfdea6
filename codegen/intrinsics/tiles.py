"""Fill the shared tiles of a matrix instruction to their edges, so that it needs no guard.

Both factors are 0 wherever the sum has no term. One would not do: the other may hold an infinity there.
"""

from __future__ import annotations

from collections.abc import Iterator

from tedsl.codegen.intrinsics.marking import refusal
from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.bounds import facts_inside
from tedsl.codegen.lower.formulas import lower_values, reduction_parts
from tedsl.codegen.lower.placement import Nest
from tedsl.codegen.lower.stage_code import store_results
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Expr, Has, Load
from tedsl.ir.facts import slack
from tedsl.ir.polynomial import to_expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Body, guarded
from tedsl.ir.walk import rewrite, substitute
from tedsl.schedules.relations import values_up


def fill_whole_tile(tile: Nest, product: Nest, bindings: Bindings) -> Body:
    """Return the statement that stores one element of ``tile``: 0 past the tensor's end, or the sum's."""
    _, in_box = values_up(tile.stage.relations, tile.extents, tile.variables, tile.shift)
    facts = facts_inside(tile.path)
    tests = [
        test
        for axis in tile.stage.op.axis
        for test in (tile.point[axis] >= 0, tile.point[axis] < axis.extent)
    ]
    present = TRUE
    for test in (*_limits_of_sum(tile, product, bindings), *tests):
        if not facts.assuming(present).proves(test := simplify(test, facts)):
            present &= test
    values = [_zero_unless(present, value) for value in lower_values(tile.expressions, tile, bindings)]
    return guarded(fold.conjunction(in_box), store_results(tile, bindings, values))


def _limits_of_sum(tile: Nest, product: Nest, bindings: Bindings) -> Iterator[Expr]:
    """Yield each condition on the terms of the sum, as a condition on the element of the tile."""
    where, _ = reduction_parts(product, bindings)
    conditions = [guard for guard, kind in product.guards.items() if kind == "reduce"] + fold.conjuncts(where)
    read = next(each for each in product.reads if each.tensor.op is tile.stage.origin_op)
    pairs = [
        (substitute(index, product.point), tile.point[axis])
        for index, axis in zip(read.indices, tile.stage.op.axis, strict=True)
    ]
    # One tile serves every thread, and every iteration of the loops inside it.
    running = {loop.variable for loop in product.path[len(tile.outer) :]}
    running |= {loop.variable for loop in tile.outer if loop.shares_memory}
    facts = facts_inside(product.path)
    for condition in (simplify(each, facts) for each in conditions):
        if running.isdisjoint(condition.free) and not condition.has & Has.READ:
            yield condition
            continue
        margin = None if condition.has & Has.READ else slack(condition)
        for index, own in pairs if margin is not None else ():
            limit = simplify(to_expr(margin or {}) + index, facts)
            if running.isdisjoint(limit.free):
                yield own < limit + 1
                break
        else:
            assert product.intrinsic
            reason = f"its terms count only where `{condition}`, which is no end of {read.tensor.name!r}"
            raise refusal(product.origin, product.intrinsic.name, f"{reason}; mask a factor in its own stage")


def _zero_unless(present: Expr, value: Expr) -> Expr:
    def mask(node: Expr) -> Expr | None:
        return Load(node.buffer, node.indices, present & node.mask) if isinstance(node, Load) else None

    masked = rewrite(value, mask, lambda node: node.has & Has.READ)
    return masked if isinstance(masked, Load) else fold.select(present, masked, fold.const(0, value.dtype))
