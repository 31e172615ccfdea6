"""Keep the rows of a chunk from competing for the same sets of a cache."""

from __future__ import annotations

from tedsl.analysis.access import nonunit
from tedsl.ir.dtypes import byte_size, working_dtype
from tedsl.schedules.fusion.chunks import Chunks
from tedsl.schedules.fusion.costs import is_constant
from tedsl.schedules.legality import is_movable
from tedsl.target import LINE_BYTES

_CONFLICTING_BYTES = 1024


def pad_rows(chunks: Chunks) -> None:
    """Lengthen by one line the rows that lie a large power of two apart, since tiles walk down them."""
    for stage, part in chunks.parts.items():
        axes, is_output = nonunit(stage.op.axis), stage._schedule._is_output(stage)
        if part.shared or len(axes) < 2 or is_output or not is_movable(stage) or stage in chunks.in_outputs:
            continue
        size = byte_size(working_dtype(stage.output().dtype))
        is_known = axes[-1] in part.sizes or is_constant(axes[-1:])
        if is_known and part.size(axes[-1]) * size % _CONFLICTING_BYTES == 0 and not stage._alignments:
            stage.storage_align(axes[-2], 2 * LINE_BYTES // size, LINE_BYTES // size)
