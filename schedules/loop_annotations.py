"""Annotate a loop as parallel, vectorised, unrolled, bound or tensorized, if its stages can run so."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING

from tedsl.ir import fold
from tedsl.ir.expr import Axis
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import THREAD_INDICES, LoopKind
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules import legality, reshaping
from tedsl.schedules.declared import DeclaredIntrinsic
from tedsl.schedules.intrinsics import INTRINSICS, Intrinsic
from tedsl.schedules.relations import Split
from tedsl.schedules.threads import UNSIZED, VIRTUAL

if TYPE_CHECKING:
    from tedsl.schedules.stage import Stage

MOST_UNROLLED = 1024
"""The most copies of a statement that nested unrolled loops may make."""
PRAGMAS = {
    "auto_unroll_max_step": 0,
    "auto_unroll_max_extent": 0,
    "auto_unroll_max_depth": 8,
    "unroll_explicit": 1,
}
"""Each with its default."""
_IN_PLACE_OF = {
    "import_llvm": "te.decl_tensor_intrin(source=...)",
    "import_c": "te.decl_tensor_intrin(source=...)",
    "tensor_core": "tensorize",
    "parallel_launch_point": "parallel",
}


def _is_settled(stage: Stage, axis: Axis) -> bool:
    """Whether a loop's extent is the same wherever the stage is computed."""
    by_factor = any(
        isinstance(r, Split) and axis is (r.inner if r.sizes_inner else r.outer) for r in stage._relations
    )
    return by_factor or axis.kind == "reduce" or stage._schedule._is_output(stage)


def annotate(stage: Stage, axis: Axis, kind: LoopKind, primitive: str, tag: str = "") -> None:
    position = stage._position(axis, primitive)
    if axis in stage._kinds and (stage._kinds[axis] is not kind or tag):
        stage._refuse(
            primitive,
            f"{axis.name} is already marked {stage._threads.get(axis) or stage._kinds[axis].value}",
        )
    if stage._with and position < legality.depth(stage._with):
        stage._refuse(primitive, f"{axis.name} is a loop of {stage._with.stage.name!r}; mark it there")
    for member in legality.sharing(stage, position):
        if reason := legality.objection(member, member._leaves[position], kind, tag):
            member._refuse(primitive, reason)
    if kind is LoopKind.UNROLLED and _is_settled(stage, axis) and Facts().proves(axis.extent > MOST_UNROLLED):
        stage._refuse(
            primitive,
            f"{axis.name} has {axis.extent} iterations, and the limit is {MOST_UNROLLED}; split it",
        )
    stage._kinds[axis] = kind


def clear(stage: Stage, var: Axis) -> None:
    position = stage._position(var, "serial")
    if stage._with and position < legality.depth(stage._with):
        stage._refuse("serial", f"{var.name} is a loop of {stage._with.stage.name!r}; change it there")
    if stage._tensorized and stage._tensorized.axis is var:
        stage._tensorized = None
    for member in legality.sharing(stage, position):
        member._virtual.discard(member._leaves[position])
        member._kinds.pop(member._leaves[position], None)
        if tag := member._threads.pop(member._leaves[position], None):
            # The thread that a store predicate chose may not exist once the index is bound anew.
            tests = fold.conjuncts(member._predicate)
            member._predicate = fold.conjunction(
                each for each in tests if THREAD_INDICES[tag] not in each.free
            )


def add_pragma(stage: Stage, var: Axis, name: str, value: int | None) -> None:
    stage._position(var, "pragma")
    if not isinstance(name, str) or name not in PRAGMAS:
        instead = _IN_PLACE_OF.get(name) if isinstance(name, str) else None
        stage._refuse("pragma", f"unknown pragma {name!r}; use {instead or 'one of ' + ', '.join(PRAGMAS)}")
    if not isinstance(value, numbers.Integral) or value < 0:
        stage._refuse("pragma", f"{name} takes a whole number from 0 up, not {value!r}")
    stage._pragmas.setdefault(var, {})[name] = int(value)


def vectorize(stage: Stage, var: Axis) -> None:
    for axis, kind in stage._kinds.items():
        if kind is LoopKind.VECTOR and axis is not var:
            stage._refuse("vectorize", f"{axis.name} is already vectorised; fuse the two, or unroll one")
    annotate(stage, var, LoopKind.VECTOR, "vectorize")


def check_tensorize(stage: Stage, var: Axis, name: str) -> Intrinsic:
    position = stage._position(var, "tensorize")
    if not isinstance(name, str) or name not in INTRINSICS:
        stage._refuse("tensorize", f"unknown intrinsic {name!r}; use one of {', '.join(INTRINSICS)}")
    reduction = stage.op.reduction if isinstance(stage.op, ComputeOp) else None
    if isinstance(INTRINSICS[name], DeclaredIntrinsic):
        if not isinstance(stage.op, ComputeOp) or stage.op.num_outputs > 1:
            stage._refuse("tensorize", f"{name} computes one tensor by a formula, and this stage does not")
    elif reduction is None or reduction.reducer.operator != "+":
        stage._refuse("tensorize", f"{name} computes a sum of products, and this stage is no sum")
    if stage._tensorized:
        stage._refuse("tensorize", f"{stage._tensorized.axis.name} is already tensorized; call serial on it")
    reshaping.check_unshared(stage, position, "tensorize")
    return INTRINSICS[name]


def bind(stage: Stage, ivar: Axis, thread_ivar: Axis) -> None:
    stage._position(ivar, "bind")
    if not isinstance(thread_ivar, Axis) or thread_ivar.kind != "thread":
        stage._refuse(
            "bind", f'{thread_ivar!r} is no thread axis; pass te.thread_axis("threadIdx.x") or the like'
        )
    tag = thread_ivar.name
    if tag == VIRTUAL:
        annotate(stage, ivar, LoopKind.UNROLLED, "bind")
        return stage._virtual.add(ivar)
    for axis, other in stage._threads.items():
        if other == tag:
            stage._refuse(
                "bind", f"{tag} is already bound to {axis.name}; fuse the loops, or use another index"
            )
    wanted = thread_ivar.extent
    if wanted is not UNSIZED and _is_settled(stage, ivar) and Facts().proves(ivar.extent > wanted):
        stage._refuse("bind", f"{ivar.name} has {ivar.extent} iterations, but {tag} only {wanted}; split it")
    annotate(stage, ivar, LoopKind.THREAD, "bind", tag)
    stage._threads[ivar] = tag
