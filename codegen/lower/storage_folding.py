"""Storage folding: a scan keeps only the steps that are still needed, in a circular buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tedsl.codegen.lower.placement import Nest
from tedsl.ir import fold
from tedsl.ir.expr import ZERO, Checked, Expr, Read
from tedsl.ir.facts import Facts
from tedsl.ir.interval import constant_upper_bound
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import substitute
from tedsl.lang.tensor import ScanOp, Tensor
from tedsl.schedules.frozen import FrozenStage
from tedsl.schedules.relations import Split

_LONGEST_WINDOW = 64


def window(scan: Nest, result: Tensor, readers: Mapping[Tensor, Sequence[tuple[Nest, Read]]]) -> int | None:
    """Return how many steps of ``result`` to keep, a power of two, or None for all of them.

    The window holds the init, the steps that one step reads with the one that it writes, and the last steps
    that are read afterwards.
    """
    op = scan.stage.op
    assert isinstance(op, ScanOp)
    if readers.get(op.init[result.value_index]) or not _runs_once(scan.stage):
        return None
    end, now = fold.index(result.shape[op.dimension]), scan.point[op.scan_axis]
    needed = [constant_upper_bound(op.scan_axis.dom.min, Facts(), _LONGEST_WINDOW)]
    state = op.state[result.value_index]
    in_place = all(_overwrites(op, result, *each) for each in readers.get(state, ()))
    for tensor, latest in (state, now - 1 if in_place else now), (result, end - 1):
        for reader, read in readers.get(tensor, ()):
            step = substitute(_unchecked(read.indices[op.dimension]), reader.point)
            count = simplify(latest - step + 1, reader.facts)
            needed.append(constant_upper_bound(count, reader.facts, _LONGEST_WINDOW))
    counts = [count for count in needed if count is not None]
    size = 1 << (max([1, *counts]) - 1).bit_length()
    return size if len(counts) == len(needed) and not Facts().proves(end <= size) else None


def _runs_once(scan: FrozenStage) -> bool:
    """Whether the loops around the steps cut the batch into boxes that do not overlap.

    If they do, some recurrences run again, and need their init again.
    """
    depth = max(position for position, leaf in enumerate(scan.leaves) if leaf.kind == "scan")
    roots = set(scan.op.axis)
    tiles = {each.inner for each in scan.relations if isinstance(each, Split) and each.parent in roots}
    is_cut = any(leaf.kind == "spatial" for leaf in scan.leaves[:depth])
    return not is_cut or all(leaf in roots or leaf in tiles for leaf in scan.leaves[depth + 1 :])


def _overwrites(op: ScanOp, result: Tensor, reader: Nest, read: Read) -> bool:
    """Whether ``reader`` is the update, and reads only the element of the last step that it will replace."""
    stage = reader.stage
    if stage.origin_op is not op.update[result.value_index].op or stage.op.reduction is not None:
        return False
    # On a GPU, several threads may each compute an element that no loop shares out among them.
    if any(loop.thread for loop in reader.path):
        return False
    own = (axis - 1 if k == op.dimension else axis for k, axis in enumerate(stage.op.axis))
    return all(
        simplify(_unchecked(index) - each) is ZERO for index, each in zip(read.indices, own, strict=True)
    )


def _unchecked(index: Expr) -> Expr:
    return index.index if isinstance(index, Checked) else index
