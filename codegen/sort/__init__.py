"""The loops of a sort, for both targets. Each compares unsigned codes that are ordered as the keys are."""

from __future__ import annotations

from tedsl.codegen.sort.merge import merge_sort
from tedsl.codegen.sort.radix import radix_sort
from tedsl.codegen.sort.rows import Rows
from tedsl.ir.stmt import Body
from tedsl.target import Target

__all__ = ["Rows", "sort_code"]


def sort_code(rows: Rows, target: Target) -> Body:
    return merge_sort(rows) if target.kind == "cuda" else radix_sort(rows, target)
