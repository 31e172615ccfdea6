"""Too few rows for the threads: split each row among them.

Most simply, each sweep then covers all the rows. If those would not stay in the last cache but one
row would, the rows run *in turn* instead, each through all its sweeps.
"""

from __future__ import annotations

from tedsl.analysis.access import nonunit
from tedsl.ir.dtypes import byte_size
from tedsl.schedules.fusion.costs import is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.fusion.groups import Group
from tedsl.schedules.templates.request import Request

_FEW_ROWS = 16
_LONG_ROW = 2**16


def splits_rows(node: Node, request: Request) -> bool:
    """Whether whole rows of the reduction ``node`` would leave threads idle."""
    rows, reduced = nonunit(node.spatial), set(node.reduced)
    along_memory = any(
        read.indices and not reduced.isdisjoint(read.indices[-1].free) for read in node.all_reads()
    )
    if not along_memory or not is_constant(rows) or volume(node.reduced) < _LONG_ROW:
        return False
    return request.choices.flag("split_rows", volume(rows) < _FEW_ROWS)


def wants_rows_in_turn(node: Node, request: Request) -> bool:
    """A row is read, and about as much is written; the two get half of the cache."""
    target = request.target
    row = volume(node.reduced) * byte_size(node.stage.output().dtype)
    if not is_constant(node.axes) or row <= target.l2_bytes or not splits_rows(node, request):
        return False
    return request.choices.flag("rows_in_turn", 4 * row <= target.l3_bytes < 4 * row * volume(node.spatial))


def can_take_rows_in_turn(group: Group) -> bool:
    """Whether there are several sweeps, all along the one long axis, and no reduction is stored whole."""
    length, passes = group.inner(group.anchor)[0].extent, group.passes()
    wide = [node for node in group.rows if group.inner(node)]
    return len({passes[node] for node in wide}) > 1 and all(
        len(inner := group.inner(node)) == 1
        and inner[0].extent is length
        and (not node.reduced or (inner[0].kind == "reduce" and group.is_internal(node)))
        for node in wide
    )
