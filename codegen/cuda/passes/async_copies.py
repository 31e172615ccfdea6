"""Turn the copies of a pipeline into ``cp.async``."""

from __future__ import annotations

from dataclasses import replace

from tedsl.codegen.intrinsics.ptx import COPY, LEAST_ASYNC_ARCH
from tedsl.codegen.passes.buffers import flat_offset
from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Has, Lanes, Load
from tedsl.ir.facts import Facts, slack
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Body, For, Function, If, Instruction, Stmt, Store, statements
from tedsl.ir.walk import rewrite
from tedsl.target import Target

_WIDTHS = (4, 8, 16)


def select_async_copies(function: Function, target: Target) -> Function:
    """Issue each "async" store that copies 4, 8 or 16 aligned bytes from global memory, and is 0 if masked.

    Needs vectors, so it runs before ``expand_lanes``. Where the alignment depends on sizes, one test
    chooses between such copies and plain ones. Any other store stays, and is complete at once.
    """
    deferred = any(isinstance(each, Store) and each.mode == "async" for each in statements(function.body))
    if not deferred or target.arch < LEAST_ASYNC_ARCH:
        return function
    return function.with_body(_visit(function.body, Facts()))


def _visit(body: Body, facts: Facts) -> Body:
    return tuple(_one(statement, facts) for statement in body)


def _one(statement: Stmt, facts: Facts) -> Stmt:
    match statement:
        case For(variable, begin, end, inner):
            match inner, _visit(inner, facts.within(variable, begin, end)):
                case (Store(),), (If(test, fast, slow),) if not test.has & Has.AXIS:
                    return If(test, (replace(statement, body=fast),), (replace(statement, body=slow),))
                case _, new:
                    return replace(statement, body=new)
        case If(condition, inner, otherwise):
            return If(condition, _visit(inner, facts), _visit(otherwise, facts))
        case Store(buffer, _, Load() as source, mode="async"):
            if source.buffer.scope == "global" and source.dtype == buffer.dtype:
                return _copy(statement, source, facts)
    return statement


def _copy(store: Store, source: Load, facts: Facts) -> Stmt:
    place = Load(store.buffer, store.indices, TRUE)
    count, size = place.lanes, byte_size(source.dtype)
    indirect = any(each.has & Has.READ for each in (*source.operands, store.mask))
    if count * size not in _WIDTHS or indirect:
        return store
    present, wanted = _leading_lanes(source.mask, count, facts), _leading_lanes(store.mask, count, facts)
    if present is None or wanted is None:
        return store
    test = simplify(
        _is_aligned(place, count, facts) & _is_aligned(source, count, facts) & (wanted == count), facts
    )
    to, origin = (Load(each.buffer, tuple(map(_first_lane, each.indices)), TRUE) for each in (place, source))
    length = () if source.mask is TRUE else (present * size,)
    copy = Instruction(f"{COPY}<{count * size}>", (to, origin, *length), store.origin)
    return copy if test is TRUE else store if test is FALSE else If(test, (copy,), (store,))


def _first_lane(value: Expr) -> Expr:
    return rewrite(value, lambda node: ZERO if isinstance(node, Lanes) else None, lambda node: node.lanes > 1)


def _leading_lanes(mask: Expr, count: int, facts: Facts) -> Expr | None:
    """Return how many lanes ``mask`` leaves on, if those are always the first."""
    uniform, lanes = TRUE, fold.index(count)
    for part in fold.conjuncts(mask):
        if part.lanes == 1:
            uniform &= part
            continue
        margin = slack(part)
        line = None if margin is None else poly.linear_in(poly.to_expr(margin), Lanes(count))
        if line is None or line[0] is not fold.index(-1):
            return None
        if simplify((line[1] + 1) % count, facts) is ZERO:
            uniform &= _first_lane(part)
        else:
            lanes = fold.minimum(lanes, fold.maximum(line[1] + 1, 0))
    return simplify(fold.select(uniform, lanes, ZERO), facts)


def _is_aligned(access: Load, count: int, facts: Facts) -> Expr:
    """Return a condition on sizes alone, under which the lanes are one aligned run in every thread."""
    if count == 1:
        return TRUE
    line = poly.linear_in(flat_offset(access.buffer, access.indices, facts), Lanes(count))
    if line is None or line[0] is not ONE:
        return FALSE
    strides: dict[poly.Monomial, poly.Polynomial] = {}
    for monomial, scale in poly.to_polynomial(line[1]).items():
        if scale % count:
            varying = tuple(atom for atom in monomial if atom.has & Has.AXIS)
            sizes = tuple(atom for atom in monomial if not atom.has & Has.AXIS)
            strides.setdefault(varying, {})[sizes] = scale % count
    return fold.conjunction(dict.fromkeys(poly.to_expr(each) % count == 0 for each in strides.values()))
