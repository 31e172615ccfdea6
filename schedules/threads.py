"""GPU thread axes."""

from __future__ import annotations

from typing import Any

from tedsl.errors import ScheduleError, located
from tedsl.ir import fold
from tedsl.ir.expr import ZERO, Axis, Range
from tedsl.ir.stmt import THREAD_INDICES

VIRTUAL = "vthread"
UNSIZED = fold.index(-1)


def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> Axis:
    """Return a GPU index to ``bind`` a loop to, as ``thread_axis("threadIdx.x")``.

    The tags are "blockIdx" and "threadIdx" with ".x", ".y" or ".z"; "clusterIdx.x", a block's rank
    in its cluster; and "vthread", whose iterations each thread interleaves. With
    ``dom=(0, extent)``, ``bind`` holds the loop to that extent. The tag alone identifies the index:
    ``name`` is unused.
    """
    if isinstance(dom, str):
        dom, tag = None, dom
    if isinstance(tag, str) and tag.partition(".")[0] in (VIRTUAL, "cthread"):
        tag = VIRTUAL
    if not isinstance(tag, str) or (tag != VIRTUAL and tag not in THREAD_INDICES):
        raise ScheduleError(
            located(f"unknown thread axis {tag!r}; use {', '.join(THREAD_INDICES)} or {VIRTUAL}")
        )
    if dom is None:
        return Axis(tag, Range(ZERO, UNSIZED), "thread")
    pair = (
        isinstance(dom, tuple | list) and len(dom) == 2 and all(isinstance(e, fold.SCALAR_TYPES) for e in dom)
    )
    if not pair or fold.index(dom[0]) is not ZERO:
        raise ScheduleError(located(f"the range of {tag} must be (0, extent), not {dom!r}"))
    return Axis(tag, Range(ZERO, fold.index(dom[1])), "thread")


def cooperates(tag: str) -> bool:
    """Whether the threads along ``tag`` can combine their values within one launch."""
    return tag.startswith(("threadIdx", "clusterIdx"))
