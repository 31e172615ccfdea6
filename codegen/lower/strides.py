"""Pad buffers as ``storage_align`` asks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.placement import Nest
from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Body, Buffer


def align_strides(body: Body, nests: Sequence[Nest], bindings: Bindings) -> Body:
    """An axis that the buffer lacks, or that has come to be contiguous, is left alone."""
    moves: dict[Buffer, Relocation] = {}
    for nest in (each for each in nests if each.stage.alignments):
        for buffer, layout, *_ in (bindings.of[tensor][0] for tensor in nest.stage.origin_op.outputs):
            if buffer in bindings.allocations[nest]:
                move = Relocation(buffer, tuple)
                for dimension in reversed(range(len(layout) - 1)):
                    if alignment := nest.stage.alignments.get(layout[dimension][0]):
                        move = _padded(move, dimension + 1, *alignment)
                moves[buffer] = move
    return relocate(body, moves)


def _padded(move: Relocation, kept: int, factor: int, offset: int) -> Relocation:
    """Merge the dimensions after the first ``kept`` into one, and lengthen it."""
    inner = replace(move.buffer, shape=move.buffer.shape[kept:])
    stride = fold.product(inner.shape)
    shape = (*move.buffer.shape[:kept], simplify(stride + (offset - stride) % factor))

    def place(original: tuple[Expr, ...]) -> tuple[Expr, ...]:
        indices = move.place(original)
        return (*indices[:kept], inner.offset(indices[kept:]))

    return Relocation(replace(move.buffer, shape=shape), place)
