"""Turn a stage's tensor expressions into loads, and its checks into reports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.placement import Nest, Nests, common_depth
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, ZERO, Checked, Expr, Has, Load, Read, Reduce
from tedsl.ir.facts import Facts
from tedsl.ir.paths import ALWAYS, path_condition, paths_to
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Body, Report, guarded
from tedsl.ir.walk import post_order, reads, substitute_all, with_operands
from tedsl.lang.tensor import ScatterOp


def lower_values(
    roots: Sequence[Expr], nest: Nest, bindings: Bindings, mask_all: bool = False
) -> tuple[Expr, ...]:
    """Return ``roots`` in terms of loops and buffers, safe to evaluate on both sides of every choice.

    The language guarantees a read only on the path that leads to it. Any other gets a mask, made of
    whichever of its own bounds cannot be proved.
    """
    op = nest.stage.op
    domain = Facts().over((*op.axis, *op.reduce_axis))
    lazy = any(root.has & Has.SELECT for root in roots) and not mask_all
    paths = paths_to(roots, lambda node: node.has & Has.READ) if lazy else {}
    results: dict[Expr, Expr] = dict(nest.point)  # type: ignore[arg-type]
    for node in post_order(roots, lambda node: node not in nest.point):
        operands = [results.get(operand, operand) for operand in node.operands]
        if isinstance(node, Read):
            doubtful = mask_all or paths.get(node, [ALWAYS]) != [ALWAYS]
            mask = bounds_mask(node.indices, operands, node.tensor.shape, domain, doubtful)
            binding = bindings.of[node.tensor][0]
            results[node] = fold.cast(Load(binding.buffer, binding.indices(operands), mask), node.dtype)
        elif isinstance(node, Checked):
            results[node] = fold.select(_inside(operands[0], operands[1]), operands[0], ZERO)
        else:
            results[node] = with_operands(node, operands)
    return tuple(results.get(root, root) for root in roots)


def _inside(index: Expr, extent: Expr) -> Expr:
    return (index >= 0) & (index < extent)


def bounds_mask(
    indices: Sequence[Expr],
    lowered: Sequence[Expr],
    shape: Sequence[int | Expr],
    domain: Facts,
    doubtful: bool,
) -> Expr:
    """Return the bounds that an access must still test. A checked index is valid unless its axis is empty."""
    parts: list[Expr] = []
    for index, value, extent in zip(indices, lowered, map(fold.index, shape), strict=True):
        if isinstance(index, Checked) and index.extent is extent:
            parts.append(domain.decide(extent > 0))
        elif doubtful or index.has & Has.CHECKED:
            index = simplify(index, domain)
            parts += [
                test
                for known, test in ((index >= 0, value >= 0), (index < extent, value < extent))
                if not domain.proves(known)
            ]
    return fold.conjunction(parts)


def reports(nest: Nest, bindings: Bindings, nests: Nests) -> Iterator[tuple[int, Body]]:
    """Yield each check of an index, with the number of the stage's loops that it needs around it."""
    op, roots = nest.stage.op, nest.expressions
    if not any(root.has & Has.CHECKED for root in roots):
        return
    if isinstance(op, ScatterOp):
        roots = tuple(fold.select(roots[0], root, fold.const(0, root.dtype)) for root in roots[1:])
    for node, alternatives in paths_to(roots, lambda node: node.has & Has.CHECKED).items():
        if not isinstance(node, Checked):
            continue
        parts = (path_condition(alternatives) & ~_inside(node.index, node.extent), *node.operands)
        used = frozenset().union(*(part.free for part in parts))
        needed = frozenset().union(*(value.free for axis, value in nest.point.items() if axis in used))
        depth = max((k + 1 for k, loop in enumerate(nest.loops) if loop.variable in needed), default=0)
        for read in reads(parts):
            if producer := nests.get(read.tensor.op):
                depth = max(depth, common_depth(nest, producer) - len(nest.outer))
        unbound = {loop.variable for loop in nest.loops[depth:]}
        conditions = [guard for guard in nest.guards if unbound.isdisjoint(guard.free)]
        conditions += [axis.extent > 0 for axis in nest.point if axis not in used]
        failed, index, extent, *position = lower_values(parts, nest, bindings, mask_all=True)
        report = Report(failed, node.site, index, extent, tuple(position))
        yield depth, guarded(fold.conjunction(conditions), (report,))


def reduction_parts(nest: Nest, bindings: Bindings) -> tuple[Expr, tuple[Expr, ...]]:
    """Return the condition of a reduction, and the values, which are evaluated only under it."""
    reduction = nest.expressions[0]
    assert isinstance(reduction, Reduce)
    where = TRUE if reduction.where is TRUE else lower_values((reduction.where,), nest, bindings)[0]
    return where, lower_values(reduction.values, nest, bindings)


def point_of(nest: Nest) -> tuple[Expr, ...]:
    """Return the indices of the element that an iteration computes."""
    return substitute_all(nest.stage.op.axis, nest.point)
