"""Storage folding: a scan keeps only the steps that are still needed, in a circular buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tedsl.codegen.lower.placement import Nest
from tedsl.ir import fold
from tedsl.ir.expr import Checked, Read
from tedsl.ir.facts import Facts
from tedsl.ir.interval import constant_upper_bound
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import substitute
from tedsl.lang.tensor import ScanOp, Tensor

_LONGEST_WINDOW = 64


def window(scan: Nest, result: Tensor, readers: Mapping[Tensor, Sequence[tuple[Nest, Read]]]) -> int | None:
    """Return how many steps of ``result`` to keep, a power of two, or None for all of them.

    The window holds the init, the steps that one step reads with the one that it writes, and the last steps
    that are read afterwards.
    """
    op = scan.stage.op
    assert isinstance(op, ScanOp)
    if readers.get(op.init[result.value_index]):
        return None
    end, now = fold.index(result.shape[op.dimension]), scan.point[op.scan_axis]
    needed = [constant_upper_bound(op.scan_axis.dom.min, Facts(), _LONGEST_WINDOW)]
    for tensor, latest in (op.state[result.value_index], now), (result, end - 1):
        for reader, read in readers.get(tensor, ()):
            step = read.indices[op.dimension]
            step = substitute(step.index if isinstance(step, Checked) else step, reader.point)
            count = simplify(latest - step + 1, reader.facts)
            needed.append(constant_upper_bound(count, reader.facts, _LONGEST_WINDOW))
    counts = [count for count in needed if count is not None]
    size = 1 << (max([1, *counts]) - 1).bit_length()
    return size if len(counts) == len(needed) and not Facts().proves(end <= size) else None
