"""Make arithmetic on axes wrap where it may overflow, as a hash of the indices does.

The compiler reasons about int64 indices as whole numbers. It never looks inside uint64 arithmetic, so
whatever could leave int64's range is done in that.
"""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping, Sequence

from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX, INTEGERS, integer_range
from tedsl.ir.expr import Axis, Binary, Call, Cast, Const, Expr, Has, Read, Select
from tedsl.ir.spans import EVERYTHING, Span, binary_span
from tedsl.ir.walk import post_order, reads, with_operands
from tedsl.lang.tensor import ComputeOp

_LARGEST = 2**63 - 1
_LONGEST_AXIS = 2**31
"""What an axis of unknown length is taken to reach. Sizes count as 1: their products are arrays' sizes."""
_GROWING = ("+", "-", "*")
_OF_STAGES: MutableMapping[ComputeOp, list[int]] = weakref.WeakKeyDictionary()
"""Bounds on the tensors of each stage that has been read, since a schedule may inline its formula."""


def wrap_overflows(roots: Sequence[Expr]) -> tuple[Expr, ...]:
    """Return ``roots`` with the same values."""
    for op in (read.tensor.op for read in reads(roots) if read.dtype == INDEX):
        if isinstance(op, ComputeOp) and op not in _OF_STAGES:
            known = _magnitudes(op.body)
            _OF_STAGES[op] = [_bound(value, known) for value in op.body]
    results: dict[Expr, Expr] = {}
    for node, magnitude in _magnitudes(roots).items():
        if isinstance(node, Binary) and node.operator in _GROWING and magnitude > _LARGEST:
            left, right = (fold.cast(results.get(each, each), "uint64") for each in node.operands)
            results[node] = Cast(INDEX, Binary(node.operator, left, right))
        elif results:
            results[node] = with_operands(node, [results.get(each, each) for each in node.operands])
    return tuple(results.get(root, root) for root in roots)


def _magnitudes(roots: Sequence[Expr]) -> dict[Expr, int]:
    """Return the nodes that depend on axes, operands first, each with its bound if it is an int64."""
    known: dict[Expr, int] = {}
    for node in post_order(roots, lambda node: node.has & Has.AXIS):
        known[node] = _magnitude(node, known) if node.dtype == INDEX else 0
    return known


def _bound(value: Expr, known: dict[Expr, int]) -> int:
    return min(abs(value.value) if isinstance(value, Const) else known.get(value, 1), _LARGEST)


def _span(value: Expr, known: dict[Expr, int]) -> Span:
    return (value.value,) * 2 if isinstance(value, Const) else (-_bound(value, known), _bound(value, known))


def _magnitude(node: Expr, known: dict[Expr, int]) -> int:
    """Bound the absolute value. Data counts as 1, since nothing is proved from its size."""
    match node:
        case Axis(dom=(Const(begin), Const(extent))):
            return abs(begin) + extent
        case Axis():
            return _LONGEST_AXIS
        case Read(tensor) if tensor.op in _OF_STAGES:
            return _OF_STAGES[tensor.op][tensor.value_index]
        case Cast(_, value) if value.dtype in INTEGERS:
            return integer_range(value.dtype)[1]
        case Binary("+" | "-" | "*" | "//" | "%" | "&" as symbol, left, right) if (
            span := binary_span(symbol, _span(left, known), _span(right, known))
        ) is not EVERYTHING:
            return max(-span[0], span[1])
        case Binary() | Select() | Call():
            return max(_bound(each, known) for each in node.operands if each.dtype == INDEX)
    return 1
