"""How the threads that share a reduction lie in their block."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from tedsl.codegen.cuda.launches import CLUSTER_TAG, THREAD_TAGS, WARP
from tedsl.ir import fold
from tedsl.ir.dtypes import working_dtype
from tedsl.ir.expr import ONE, Const, Expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Buffer, Combine


class ThreadGroup(NamedTuple):
    """The threads that combine their values: ``parts`` runs of ``width`` in each of ``blocks`` blocks.

    A run lies within one warp. ``tags`` tell a group's threads apart, and ``others`` the groups of a block.
    """

    tags: tuple[str, ...]
    others: tuple[str, ...]
    width: int
    parts: Expr
    blocks: Expr

    def scratch(self, statement: Combine, extents: Mapping[str, Expr]) -> list[Buffer]:
        """Return the shared buffers in which the runs meet, if there are several."""
        if self.parts is ONE and self.blocks is ONE:
            return []
        shape = (*(extents[tag] for tag in self.others), self.parts)
        return [
            Buffer(f"{each.name}.parts", working_dtype(each.dtype), shape, "shared")
            for each in statement.results
        ]


def thread_group(statement: Combine, extents: Mapping[str, Expr]) -> ThreadGroup:
    present = [tag for tag in THREAD_TAGS if extents.get(tag, ONE) is not ONE]
    consecutive = 1
    for tag in present:
        if tag not in statement.threads or not isinstance(extent := extents[tag], Const):
            break
        consecutive *= extent.value
    width = math.gcd(consecutive, WARP)
    tags = tuple(tag for tag in reversed(present) if tag in statement.threads)
    return ThreadGroup(
        tags,
        tuple(tag for tag in reversed(present) if tag not in tags),
        width,
        simplify(fold.product(extents[tag] for tag in tags) // width),
        extents.get(CLUSTER_TAG, ONE) if CLUSTER_TAG in statement.threads else ONE,
    )
