"""Cut long running sums, maxima and minima into blocks that run in parallel."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from tedsl.ir import fold
from tedsl.ir.expr import ONE, ZERO, Binary, Checked, Expr, Has, Read
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import reads, rewrite, substitute
from tedsl.lang.broadcast import elementwise
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.tensor import ComputeOp, Operation, ScanOp, Tensor
from tedsl.ops._arguments import replaced
from tedsl.ops._associative import in_blocks, is_worth_blocks
from tedsl.rewrite.scans import convert_in_steps, outermost_scans, substitute_each

_ASSOCIATIVE = ("+", "max", "min")
"""Not products: a block's own could overflow where the whole one is 0."""
_ROWS_FOR_CORES = 8
_ROWS_FOR_A_GPU = 2**14


def split_lone_scans(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Split those with too few recurrences side by side for a CPU's cores."""
    return _split(outputs, _ROWS_FOR_CORES)


def split_scans(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Split those with too few recurrences side by side for a GPU's threads."""
    return _split(outputs, _ROWS_FOR_A_GPU)


def split_lone_unit_scans(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Like ``split_lone_scans``, which must run later, for the scans that have an axis of length 1."""
    return substitute_each(outputs, functools.partial(_in_blocks, _ROWS_FOR_CORES, True))


def split_unit_scans(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Like ``split_scans``, which must run later, for the scans that have an axis of length 1."""
    return substitute_each(outputs, functools.partial(_in_blocks, _ROWS_FOR_A_GPU, True))


def _split(outputs: Sequence[Tensor], enough_rows: int) -> Sequence[Tensor]:
    """A scan that converts in its steps has two states, and could no longer be split."""
    return convert_in_steps(substitute_each(outputs, functools.partial(_in_blocks, enough_rows, False)))


def _in_blocks(
    enough_rows: int, unit_axis: bool, order: Sequence[Operation], outputs: Sequence[Tensor]
) -> Iterator[tuple[ScanOp, Operation]]:
    # Where only the last step is read, no other is stored, and blocks would store them all.
    stored = {each.op for each in outputs} | {
        read.tensor.op
        for op in order
        for read in op.reads
        if isinstance(read.tensor.op, ScanOp)
        and read.indices[read.tensor.op.dimension].has & (Has.AXIS | Has.READ)
    }
    for op in outermost_scans(order):
        is_long = (
            op in stored and len(op.state) == 1 and is_worth_blocks(op.output(0), op.dimension, enough_rows)
        )
        has_unit_axis = any(fold.index(extent) is ONE for extent in op.shape)
        if is_long and has_unit_axis == unit_axis and (found := scan_terms(op, _ASSOCIATIVE)):
            function = functools.partial(fold.binary, found[0])
            (result,) = in_blocks(
                lambda a, b, function=function: [elementwise(function, *a, *b, name="combined")],  # type: ignore[misc]
                [found[1]],
                op.dimension,
                op.name,
            )
            yield op, result.op.revised(conditions=(*result.op.conditions, *op.conditions))


def scan_terms(op: ScanOp, operators: Sequence[str]) -> tuple[str, Tensor] | None:
    """If each step combines the one before with a term that needs no state, return the operator and terms."""
    (state,), (init,), (update,), cell = op.state, op.init, op.update, set(op.cell)
    begin, end = op.scan_axis.dom.min, fold.index(op.shape[op.dimension])
    is_elementwise = all(isinstance(each, ComputeOp) and each.reduction is None for each in cell)
    if not is_elementwise or not Facts().assuming(end >= 1).proves(begin == 1):
        return None
    formulas: dict[Operation, Sequence[Expr]] = {}

    def written_out(node: Expr) -> Expr | None:
        if isinstance(node, Read) and node.tensor.op in cell:
            point = dict(zip(node.tensor.op.axis, node.indices, strict=True))
            return substitute(formulas[node.tensor.op][node.tensor.value_index], point)
        return None

    for stage in op.cell:
        formulas[stage] = [rewrite(value, written_out) for value in stage.expressions]
    axes = spatial_axes(op.shape)
    time = axes[op.dimension]
    facts = Facts().over(axes).assuming(time >= 1)
    previous = simplify(Read(state, replaced(axes, op.dimension, time - 1)), facts)

    def unchecked(node: Expr) -> Expr | None:
        is_inside = isinstance(node, Checked) and facts.proves((node.index >= 0) & (node.index < node.extent))
        return node.operands[0] if is_inside else None

    match simplify(rewrite(rewrite(Read(update, axes), written_out), unchecked), facts):
        case Binary(operator, left, right) if operator in operators and (
            left is previous or right is previous
        ):
            term = right if left is previous else left
            if all(read.tensor is not state for read in reads((term,))):
                value = fold.select(time >= 1, term, Read(init, replaced(axes, op.dimension, ZERO)))
                return operator, define(axes, (value,), f"{op.name}_terms", location=op.location).output(0)
    return None
