"""The rewrite "masked_regions": compute nothing where a mask on two indices, such as ``j <= i``, discards it.

Going forwards, a stage that is constant outside a mask says so, and a reduction leaves out the terms that
are then its identity. Going backwards, a stage that is read only inside a mask is computed only there.
Lowering then skips the tiles that lie wholly outside.

A term that the mask makes 0 is left out even if its other factor is infinite, as in fused attention kernels.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from tedsl.analysis.diagonals import diagonal_margin
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import FALSE, TRUE, Axis, Binary, Call, Const, Expr, Has, Read, Reduce
from tedsl.ir.facts import Facts
from tedsl.ir.polynomial import linear_in
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order, reads, rewrite, rewrite_all, substitute
from tedsl.lang.tensor import ComputeOp, Operation, Tensor
from tedsl.rewrite.edit import Edit

_MOST_MASKS = 4

Margins = dict[Expr, None]
"""Masks, each as what is at least 0 inside it."""


def masked_regions(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return _only_where_read(_with_constants(outputs))


def _with_constants(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit = Edit(outputs)
    patterns: set[Operation] = set()
    """The stages that are functions of their indices alone."""
    constants: dict[Operation, dict[Expr, Expr]] = {}
    for old, op in edit.stages():
        if len(op.body) > 1 or op.body[0].has & Has.CHECKED:
            continue
        body = _written_out(op.body[0], patterns)
        if not body.has & (Has.READ | Has.REDUCE):
            patterns.add(op)
            continue
        outside = {read: _at(constants.get(read.tensor.op, {}), read) for read in reads((body,))}
        margins = _margins(body, op) | {margin: None for each in outside.values() for margin in each}
        if not 0 < len(margins) <= _MOST_MASKS:
            continue
        value = body.values[0] if isinstance(body, Reduce) else body
        known = {}
        for margin in margins:
            given = {read: each[margin] for read, each in outside.items() if margin in each}
            if isinstance(found := _outside(value, margin, op, given, margins), Const):
                known[margin] = found
        if isinstance(body, Reduce):
            idle = [margin for margin, found in known.items() if found is body.reducer.identities[0]]
            edit.rewrite(old, (_within(body, idle, op),))
        else:
            for margin, found in known.items():
                body = fold.select(margin >= 0, _inside(body, margin, op), found)
            constants[edit.rewrite(old, (body,))] = known  # type: ignore[assignment]
    return edit.finish()


def _only_where_read(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit = Edit(outputs)
    needed: dict[Operation, Margins] = {tensor.op: {} for tensor in outputs}
    for op in reversed(edit.order):
        plain = isinstance(op, ComputeOp) and op not in edit.fixed and len(op.body) == 1
        if not isinstance(op, ComputeOp) or not plain or op.body[0].has & Has.CHECKED:
            needed |= {each: {} for each in (op, *(tensor.op for tensor in op.input_tensors))}
            continue
        own = needed.setdefault(op, {})
        remaining = {margin: _still_read(op, margin) for margin in _margins(op.body[0], op)}
        for read in reads(op.body):
            masks = [*own, *(margin for margin, others in remaining.items() if read not in others)]
            theirs = _in_terms_of(read, masks)
            before = needed.setdefault(read.tensor.op, theirs)
            needed[read.tensor.op] = {margin: None for margin in before if margin in theirs}
    for old, op in edit.stages():
        body = op.body[0]
        masks = [margin for margin in needed[old] if margin not in _margins(body, op)]
        if isinstance(body, Reduce):
            edit.rewrite(old, (_within(body, masks, op), *op.body[1:]))
        elif masks and body.has & Has.CALL:
            edit.rewrite(old, (fold.select(_test(masks), body, fold.const(0, body.dtype)),))
    return edit.finish()


def _written_out(value: Expr, patterns: Collection[Operation]) -> Expr:
    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Read) or (op := node.tensor.op) not in patterns:
            return None
        return _written_out(substitute(op.body[0], dict(zip(op.axis, node.indices, strict=True))), patterns)

    return rewrite(value, rule, lambda node: node.has & Has.READ) if patterns else value


def _domain(op: ComputeOp) -> Facts:
    return Facts().over((*op.axis, *op.reduce_axis))


def _margins(value: Expr, op: ComputeOp) -> Margins:
    """Return the masks that ``value`` tests. Which side is the inside is not known, so both are there."""
    tests = (
        node for node in post_order((value,)) if isinstance(node, Binary) and node.operator in ("<", "<=")
    )
    domain = None
    found: Margins = {}
    for test in (each for each in tests if len(each.free) > 1 and not each.has & Has.READ):
        domain = domain or _domain(op)
        if (margin := diagonal_margin(test, domain)) is not None:
            found |= dict.fromkeys((margin, _opposite(margin)))
    return found


def _opposite(margin: Expr) -> Expr:
    return simplify(-1 - margin)


def _test(margins: Iterable[Expr]) -> Expr:
    return fold.conjunction(margin >= 0 for margin in margins)


def _within(reduction: Reduce, margins: Sequence[Expr], op: ComputeOp) -> Expr:
    """Return the reduction of the terms inside the masks, which are then tested in one form, and once."""
    if not margins:
        return reduction
    operands: Sequence[Expr] = reduction.operands
    for margin in margins:
        operands = [_inside(each, margin, op) for each in operands]
    where, *values = operands
    where = fold.select(_test(margins), where, FALSE) if where.has & Has.READ else _test(margins) & where
    return Reduce(reduction.reducer, tuple(values), reduction.axes, where, reduction.index)


def _at(known: Mapping[Expr, Expr], read: Read) -> dict[Expr, Expr]:
    if not known or any(index.has & Has.READ for index in read.indices):
        return {}
    point = dict(zip(read.tensor.op.axis, read.indices, strict=True))
    moved = {simplify(substitute(margin, point)): value for margin, value in known.items()}
    return {margin: value for margin, value in moved.items() if len(margin.free) > 1}


def _in_terms_of(read: Read, margins: Iterable[Expr]) -> Margins:
    """Return those of a reader's masks that follow from the indices of ``read``, in the producer's axes."""
    if not isinstance(op := read.tensor.op, ComputeOp):
        return {}
    point = {
        index: axis for index, axis in zip(read.indices, op.axis, strict=True) if isinstance(index, Axis)
    }
    fitting = (each for each in margins if all(x in point for x in each.free if isinstance(x, Axis)))
    return {simplify(substitute(margin, point)): None for margin in fitting}


def _decided(node: Expr, margin: Expr, domain: Facts) -> Expr | None:
    """Return what a test is outside the mask."""
    own = None if node.has & Has.READ else diagonal_margin(node, domain)
    return FALSE if own is margin else TRUE if own is _opposite(margin) else None


def _inside(value: Expr, margin: Expr, op: ComputeOp) -> Expr:
    domain = _domain(op)
    return rewrite(value, lambda node: _decided(node, _opposite(margin), domain))


def _still_read(op: ComputeOp, margin: Expr) -> set[Read]:
    """Return the reads that a stage makes outside the mask."""
    domain, body = _domain(op), op.body[0]
    roots = body.operands if isinstance(body, Reduce) else (body,)
    roots = rewrite_all(roots, lambda node: _decided(node, margin, domain))
    return set() if isinstance(body, Reduce) and roots[0] is FALSE else set(reads(roots))


def _outside(value: Expr, margin: Expr, op: ComputeOp, given: dict[Read, Expr], masks: Margins) -> Expr:
    """Return ``value`` outside the mask, where the reads ``given`` are constants, and the others finite."""
    domain = _domain(op)

    def shows_elsewhere(other: Expr) -> bool:
        """A row's maximum or sum is degenerate if the masks leave the row nothing, and that must show."""
        lacking = [axis for axis in margin.free - other.free if isinstance(axis, Axis)]
        alike = [each for each in masks if each is margin or _opposite(each) not in masks]
        return not lacking or (len(lacking) == 1 and _is_never_empty(alike, lacking[0], domain))

    def rule(node: Expr) -> Expr | None:
        match node:
            case Call("exp" | "exp2", (Const(exponent),)) if exponent == -math.inf:
                return fold.const(0, node.dtype)
            case Binary(operator, left, right) if node.dtype in FLOATS:
                constant, other = (left, right) if isinstance(left, Const) else (right, left)
                if not isinstance(constant, Const) or isinstance(other, Const):
                    return None
                if operator == "*":
                    return constant if constant.value == 0 else None
                is_absorbing = constant.value == 0 if operator == "/" else constant.value == -math.inf
                fits = operator == "+" or (operator in ("-", "/") and constant is left)
                return constant if is_absorbing and fits and shows_elsewhere(other) else None
        return _decided(node, margin, domain)

    return rewrite(value, rule, None, dict(given.items()))


def _is_never_empty(margins: Sequence[Expr], axis: Axis, domain: Facts) -> bool:
    """Whether some iteration of ``axis`` lies inside all the masks: an end, or a point on a diagonal."""
    first, last = axis.dom.min, axis.dom.min + axis.extent - 1
    others = {each: None for margin in margins for each in margin.free if isinstance(each, Axis)}
    edges = [-x[1] * x[0] for margin in margins if (x := linear_in(margin, axis)) is not None]
    for point in (first, last, *edges, *(each for each in others if each is not axis)):
        tests = (point >= first, point <= last, *(substitute(each, {axis: point}) >= 0 for each in margins))
        if all(domain.proves(simplify(test, domain)) for test in tests):
            return True
    return False
