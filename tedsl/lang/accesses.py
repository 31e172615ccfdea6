"""Make every access of a new operation safe: by proof, by a condition on the sizes, or by a check."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.errors import Location
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import FALSE, ZERO, Axis, Binary, Call, Checked, Const, Expr, Has, Range, Read, Site
from tedsl.ir.facts import Facts
from tedsl.ir.interval import interval
from tedsl.ir.paths import ALWAYS, Path, paths_to
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order, reads, substitute, with_operands
from tedsl.lang.steps import step_axes
from tedsl.lang.tensor import ComputeOp, Operation, ScanOp, SizeCondition, SortOp, format_shape


def guard_accesses(
    roots: Sequence[Expr], axes: Sequence[Axis], name: str, location: Location | None
) -> tuple[tuple[Expr, ...], tuple[SizeCondition, ...]]:
    """Return ``roots`` with ``Checked`` around the indices that need it, and the conditions on sizes."""
    domain = frozenset(axes)
    doubtful = {
        read: dimensions
        for read in reads(roots)
        if (dimensions := [k for k in range(len(read.indices)) if not plainly_inside(read, k, domain)])
    }
    if not doubtful:
        return tuple(roots), ()
    facts = Facts().over(axes)
    paths = paths_to(roots, lambda node: node.has & Has.READ)
    conditions: list[SizeCondition] = []
    results: dict[Expr, Expr] = {}
    for node in paths:
        operands = [results.get(operand, operand) for operand in node.operands]
        if isinstance(node, Read):
            for dimension in doubtful.get(node, ()):
                index, extent = node.indices[dimension], fold.index(node.tensor.shape[dimension])
                if _proved_inside(index, extent, facts, paths[node]):
                    continue
                if paths[node] == [ALWAYS] and (found := _size_condition(node, dimension, axes, facts, name)):
                    conditions.append(found)
                else:
                    operands[dimension] = _checked(node, dimension, operands[dimension], axes, name, location)
        results[node] = with_operands(node, operands)
    return tuple(results.get(root, root) for root in roots), tuple(conditions)


def size_conditions(order: Sequence[Operation]) -> dict[Operation, tuple[SizeCondition, ...]]:
    """Return each operation's conditions. A stage runs only in the steps of every scan that is around it."""
    steps: dict[ComputeOp, dict[Axis, Axis]] = {}
    for scan in (op for op in order if isinstance(op, ScanOp)):
        begin = scan.scan_axis.dom.min
        for op, axis in step_axes(scan).items():
            if isinstance(op, ComputeOp) and op.conditions:
                later = Axis(axis.name, Range(begin, simplify(axis.extent - begin)))
                steps.setdefault(op, {})[axis] = later
    conditions = {op: op.conditions for op in order}
    for op, moved in steps.items():
        axes = [moved.get(each, each) for each in (*op.axis, *op.reduce_axis)]
        at_stake = [substitute(each.read, moved) for each in op.conditions if each.read is not None]
        inherited = tuple(each for each in op.conditions if each.read is None)
        conditions[op] = inherited + guard_accesses(at_stake, axes, op.name, op.location)[1]
    return conditions


def is_sorted_position(index: Expr, extent: Expr) -> bool:
    """Whether ``index`` comes from the sort of a row of that length, and so lies in it."""
    op = index.tensor.op if isinstance(index, Read) else None
    return isinstance(op, SortOp) and fold.index(op.keys.shape[-1]) is extent


def plainly_inside(read: Read, dimension: int, domain: frozenset[Expr]) -> bool:
    """Whether an index is in range by its form alone, while the axes of ``domain`` are in theirs."""
    index, extent = read.indices[dimension], fold.index(read.tensor.shape[dimension])
    match index:
        case Axis() if index in domain:
            return index.dom.min is ZERO and index.extent is extent
        case Checked():
            return index.extent is extent
        case Read():
            return is_sorted_position(index, extent)
    return isinstance(index, Const) and isinstance(extent, Const) and 0 <= index.value < extent.value


def _proved_inside(index: Expr, extent: Expr, facts: Facts, alternatives: Sequence[Path]) -> bool:
    index = simplify(index, facts)
    return holds_on((index >= 0) & (index < extent), facts, alternatives)


def holds_on(condition: Expr, facts: Facts, alternatives: Sequence[Path]) -> bool:
    """Whether ``condition`` can be proved on each of the paths to a node."""
    if facts.proves(condition):
        return True
    reached = (simplify(fold.conjunction(path), facts) for path in alternatives)
    return all(each is FALSE or facts.assuming(each).proves(condition) for each in reached)


def _size_condition(
    read: Read, dimension: int, axes: Sequence[Axis], facts: Facts, name: str
) -> SizeCondition | None:
    """Return the exact condition for an index whose extremes lie at the corners of the domain."""
    index = simplify(read.indices[dimension], facts)
    covered = interval(index, axes, facts) if _is_monotonic(index) else None
    # A call checks these conditions in integers.
    if covered is None or any(node.dtype in FLOATS for node in post_order((covered.first, covered.last))):
        return None
    tensor = read.tensor
    inside = (covered.first >= 0) & (covered.last < tensor.shape[dimension])
    condition = simplify(fold.disjunction(axis.extent <= 0 for axis in axes) | inside)
    message = (
        f"{name!r} reads {read}, whose index on axis {dimension} runs from {covered.first} to "
        f"{covered.last}, but {tensor.name!r} has shape {format_shape(tensor.shape)}"
    )
    return SizeCondition(condition, message, read)


def _is_monotonic(index: Expr) -> bool:
    """Whether each axis occurs once, under operators that keep or reverse order."""
    if index.has & (Has.READ | Has.CHECKED):
        return False
    for node in post_order((index,), lambda node: node.has & Has.AXIS):
        match node:
            case Binary("+" | "-" | "min" | "max", left, right):
                if any(variable.has & Has.AXIS for variable in left.free & right.free):
                    return False
            case Binary("*" | "//", _, right) if not right.has & Has.AXIS:
                pass
            case Axis() | Call("negate"):
                pass
            case _:
                return False
    return True


def _checked(
    read: Read, dimension: int, index: Expr, axes: Sequence[Axis], name: str, location: Location | None
) -> Checked:
    holders = [each for each in reads((index,)) if each.indices] or reads((index,))
    if holders:
        holder, position = holders[-1].tensor.name, holders[-1].indices
    else:
        holder, position = name, tuple(axis for axis in axes if axis in index.free)
    site = Site(read.tensor.name, dimension, holder, location)
    return Checked(index, fold.index(read.tensor.shape[dimension]), site, position)
