"""Recognise a sum of exponentials from which the maximum of the same row is subtracted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tedsl.ir.expr import Axis, Binary, Call, Const, Expr, Read, Reduce, Select
from tedsl.ir.walk import post_order, substitute, substitute_all
from tedsl.lang.tensor import ComputeOp, Operation
from tedsl.rewrite.keys import same_range

_DEEPEST = 8


def reduction_by(operator: str, op: Operation) -> Reduce | None:
    reduction = op.reduction if isinstance(op, ComputeOp) else None
    return reduction if reduction is not None and reduction.reducer.operator == operator else None


def formula(read: Expr) -> Expr | None:
    """Return what a stage with no reduction computes for the element ``read``."""
    if (
        not isinstance(read, Read)
        or not isinstance(op := read.tensor.op, ComputeOp)
        or op.reduction is not None
    ):
        return None
    return substitute(op.body[read.tensor.value_index], dict(zip(op.axis, read.indices, strict=True)))


def unfolded(value: Expr) -> Expr:
    """Look through reads, to the operator that makes ``value``."""
    for _ in range(_DEEPEST):
        inner = formula(value)
        if inner is None:
            break
        value = inner
    return value


def peak_of(shift: Expr) -> Read | None:
    """Return the read of a maximum that ``shift`` equals, wherever that maximum is finite."""
    shift = unfolded(shift)
    if isinstance(shift, Select):
        for kept, other, when in (shift.then, shift.otherwise, True), (shift.otherwise, shift.then, False):
            if isinstance(other, Const) and _if_finite(shift.condition, unfolded(kept)) is when:
                shift = unfolded(kept)
                break
    return shift if isinstance(shift, Read) and reduction_by("max", shift.tensor.op) is not None else None


def _if_finite(condition: Expr, value: Expr) -> bool | None:
    """Return what ``condition`` is for every finite ``value``, if it is the same for all."""

    def is_value(node: Expr) -> bool:
        node = unfolded(node)
        return (unfolded(node.operands[0]) if getattr(node, "function", "") == "abs" else node) is value

    truths: dict[Expr, bool] = {}
    condition = unfolded(condition)
    for node in post_order((condition,), lambda node: node.dtype == "bool"):
        match node:
            case Binary("==" | "!=" as operator, a, b) if a is b and is_value(a):
                truths[node] = operator == "=="
            case Binary("==" | "!=" as operator, a, Const(bound)) if is_value(a) and math.isinf(bound):
                truths[node] = operator == "!="
            case Binary("<", a, Const(bound)) if is_value(a) and math.isinf(bound):
                truths[node] = bound > 0
            case Binary("<", Const(bound), a) if is_value(a) and math.isinf(bound):
                truths[node] = bound < 0
            case Binary("&" | "|" as operator, a, b) if a in truths and b in truths:
                truths[node] = (all if operator == "&" else any)((truths[a], truths[b]))
            case Call("not", (a,)) if a in truths:
                truths[node] = not truths[a]
    return truths.get(condition)


def row_of(peak: Read, axes: Sequence[Axis]) -> tuple[Expr, Expr] | None:
    """Return the condition and the element of the maximum ``peak``, if it runs over the same ``axes``."""
    op = peak.tensor.op
    pairs = list(zip(op.reduce_axis, axes, strict=False))
    if len(op.reduce_axis) != len(axes) or not all(same_range(a.dom, b.dom) for a, b in pairs):
        return None
    where, element = substitute_all(
        op.reduction.operands, dict([*pairs, *zip(op.axis, peak.indices, strict=True)])
    )
    return (where, element) if peak.free.isdisjoint(axes) else None


@dataclass(frozen=True, eq=False)
class Shifted:
    """An exponent that is a multiple of ``element - peak``, where ``peak`` is the maximum where ``where``."""

    element: Expr
    peak: Read
    where: Expr


def shifted(exponent: Expr, axes: Sequence[Axis]) -> Shifted | None:
    for _ in range(_DEEPEST):
        match unfolded(exponent):
            case Binary("*" | "/", exponent, scale) if scale.free.isdisjoint(axes):
                continue
            case Binary("*", scale, exponent) if scale.free.isdisjoint(axes):
                continue
            case Binary("-", element, shift) if (peak := peak_of(shift)) is not None:
                row = row_of(peak, axes)
                if row is not None and unfolded(row[1]) is unfolded(element):
                    return Shifted(element, peak, row[0])
        break
    return None
