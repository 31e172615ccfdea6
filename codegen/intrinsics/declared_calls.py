"""Match marked loops against the formula of an intrinsic that a user declared, and call its function.

The mark holds the call and then the scalar loops, which the verifier reads. A tile that an edge cuts runs
scalar loops.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from tedsl.codegen.intrinsics.marking import marked, refusal
from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.bounds import facts_inside
from tedsl.codegen.lower.formulas import lower_values, point_of, reduction_parts
from tedsl.codegen.lower.placement import Loop, Nest
from tedsl.codegen.lower.stage_code import StageCode, looped, store_results
from tedsl.ir import fold
from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import ONE, TRUE, ZERO, Binary, Expr, Has, Load, Read, Reduce, Var
from tedsl.ir.facts import Facts, slack
from tedsl.ir.interval import interval
from tedsl.ir.polynomial import linear_in, to_expr
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.stmt import (
    Body,
    For,
    Function,
    If,
    Instruction,
    LoopKind,
    Stmt,
    guarded,
    map_statements,
    statements,
)
from tedsl.ir.walk import combine, substitute, substitute_all, with_operands
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.schedules.declared import DeclaredIntrinsic
from tedsl.schedules.intrinsics import INTRINSICS
from tedsl.target import Target

_COMMUTATIVE = ("+", "*", "min", "max", "&", "|", "^", "==", "!=")
_Accesses = list[tuple[Read, Load]]
"""Each access of the formula, with the stage's access that stands in its place."""


def declared_code(nest: Nest, intrinsic: DeclaredIntrinsic, bindings: Bindings) -> StageCode:
    """A reduction is cleared first, and then accumulated in place."""
    start, formula, root = nest.stage.intrinsic_depth, intrinsic.result.op, nest.expressions[0]
    assert isinstance(formula, ComputeOp)
    summed = [loop for leaf, loop in zip(nest.stage.leaves, nest.loops, strict=True) if leaf.kind == "reduce"]
    inside = nest.loops[start:]
    if any(loop.kind is not LoopKind.SERIAL for loop in nest.loops[:start] if loop in summed) or any(
        loop.kind is LoopKind.VECTOR for loop in nest.path[: len(nest.outer) + start]
    ):
        _refuse(nest, "a loop around it is vectorised, or marks a part of its reduction; leave that serial")
    if any(loop.thread for loop in inside):
        _refuse(nest, "one thread makes the call, so no marked loop may be bound; tensorize further in")
    binding, *others = bindings.of[nest.stage.output()]
    if others:
        _refuse(nest, 'its result is stored twice; use s.cache_write(tensor, "global")')
    stored = Load(binding.buffer, binding.indices(point_of(nest)), TRUE)

    code, pattern = StageCode(), formula.body[0]
    where: Expr = TRUE
    if isinstance(root, Reduce) and isinstance(pattern, Reduce):
        where, (value,) = reduction_parts(nest, bindings)
        sides = [(Var(side, root.dtype),) for side in "ab"]
        if (
            root.dtype != pattern.dtype
            or combine(root.reducer, *sides)[0] is not combine(pattern.reducer, *sides)[0]
        ):
            _refuse(nest, f"it reduces in another way or type than {formula.name!r}")
        if stored.dtype in HALVES:
            _refuse(nest, f"each call would round its total to {stored.dtype}; reduce in float32")
        pairs = [(pattern.where, where), (pattern.values[0], value)]
        (value,) = combine(root.reducer, (fold.cast(stored, root.dtype),), (value,))
        first = min([start, *map(nest.loops.index, summed)])
        exists = fold.conjunction(guard for guard, kind in nest.guards.items() if kind != "reduce")
        cleared = guarded(exists, store_results(nest, bindings, root.reducer.identities, final=False))
        code.before[first] += looped([loop for loop in nest.loops[first:] if loop not in summed], cleared)
    elif isinstance(root, Reduce) or isinstance(pattern, Reduce):
        _refuse(nest, f"only one of it and {formula.name!r} is a reduction")
    else:
        (value,) = lower_values((root,), nest, bindings)
        pairs = [(pattern, value)]

    point = _paired_loops(nest, formula, inside, summed)
    whole = _for_whole_tile(nest, inside)
    facts = facts_inside(nest.path).assuming(fold.conjunction(nest.guards))
    accesses = [(Read(intrinsic.result, substitute_all(formula.axis, point)), stored)]
    for wanted, found in pairs:
        if (matched := _matched(simplify(substitute(wanted, point), facts), simplify(found, facts))) is None:
            _refuse(nest, f"it computes `{found}`, where {formula.name!r} has `{wanted}`")
        accesses += matched
    running = [loop.variable for loop in inside]
    operands = [
        x
        for tensor in (*intrinsic.inputs, intrinsic.result)
        for x in _operands(nest, tensor, accesses, running, facts)
    ]

    serial = [replace(loop, kind=LoopKind.SERIAL) for loop in inside]
    update = guarded(where, store_results(nest, bindings, (value,), final=False))
    scalar = looped(serial, guarded(fold.conjunction(nest.guards), update))
    result = max(k for k, each in enumerate(operands) if isinstance(each, Load))
    instruction = Instruction(intrinsic.name, tuple(operands), nest.origin, intrinsic.function, (result,))
    call = marked((instruction, *scalar), nest)
    code.before[start] += call if whole is TRUE else (If(whole, call, scalar),)
    return code


def select_declared_calls(function: Function, target: Target) -> Function:
    """Drop the scalar loops that stand beside each call."""

    def select(statement: Stmt) -> Body | None:
        return _calls(statement.body) if isinstance(statement, For) and is_declared(statement) else None

    marks = any(isinstance(each, For) and each.intrinsic for each in statements(function.body))
    return function.with_body(map_statements(function.body, select)) if marks else function


def is_declared(loop: For) -> bool:
    """Whether ``loop`` is the mark around a call of a user's function."""
    return isinstance(INTRINSICS.get(loop.intrinsic or ""), DeclaredIntrinsic)


def _calls(body: Body) -> Body:
    """Keep the guards that choose which thread calls."""
    kept: list[Stmt] = []
    for statement in body:
        if isinstance(statement, Instruction):
            kept.append(statement)
        elif isinstance(statement, If):
            kept += guarded(statement.condition, _calls(statement.body))
            kept += guarded(~statement.condition, _calls(statement.otherwise))
    return tuple(kept)


def _refuse(nest: Nest, reason: str) -> NoReturn:
    assert nest.intrinsic
    raise refusal(nest.origin, nest.intrinsic.name, reason)


def _paired_loops(
    nest: Nest, formula: ComputeOp, inside: Sequence[Loop], summed: Sequence[Loop]
) -> dict[Expr, Expr]:
    """Return the loop that runs each axis of the formula. Those of each kind pair up in order."""
    point: dict[Expr, Expr] = dict.fromkeys((*formula.axis, *formula.reduce_axis), ZERO)
    for axes, reduces in (formula.axis, False), (formula.reduce_axis, True):
        own = [axis for axis in axes if axis.extent is not ONE]
        loops = [loop for loop in inside if (loop in summed) == reduces and loop.extent is not ONE]
        found, wanted = ([str(each.extent) for each in group] for group in (loops, own))
        if len(own) != len(loops) or any(a.extent is not b.extent for a, b in zip(own, loops, strict=True)):
            kind = "reduction" if reduces else "spatial"
            extents = f"[{', '.join(found)}], and those of {formula.name!r} [{', '.join(wanted)}]"
            _refuse(nest, f"its marked {kind} loops have the extents {extents}; split and reorder them")
        point |= {axis: loop.variable for axis, loop in zip(own, loops, strict=True)}
    return point


def _for_whole_tile(nest: Nest, inside: Sequence[Loop]) -> Expr:
    """Return when the guards hold in every iteration of the marked loops."""
    facts, running, tests = facts_inside(nest.path), [loop.variable for loop in inside], []
    for guard in nest.guards:
        if not guard.free.isdisjoint(running):
            margin = slack(guard)
            reached = None if margin is None else interval(to_expr(margin), running, facts)
            if reached is None:
                _refuse(nest, f"its iterations count only where `{guard}`, which is no edge of a tile")
            guard = reached.first >= 0
        tests.append(guard)
    return simplify(fold.conjunction(tests), facts)


def _matched(wanted: Expr, found: Expr) -> _Accesses | None:
    """Return the accesses that correspond, if the two are one formula."""
    wanted, found = fold.uncast(wanted), fold.uncast(found)
    if isinstance(wanted, Read):
        return [(wanted, found)] if isinstance(found, Load) and found.mask is TRUE else None
    if (
        not wanted.has & Has.READ
        or type(wanted) is not type(found)
        or len(wanted.operands) != len(found.operands)
    ):
        return [] if wanted is found else None
    if with_operands(wanted, found.operands) is not found:
        return None
    swaps = isinstance(wanted, Binary) and wanted.operator in _COMMUTATIVE
    for operands in (found.operands, found.operands[::-1])[: 1 + swaps]:
        parts = [_matched(a, b) for a, b in zip(wanted.operands, operands, strict=True)]
        pairs = [pair for part in parts for pair in part or ()]
        if all(part is not None for part in parts) and (
            not swaps or all(_moves_alike(*each) for each in pairs)
        ):
            return pairs
    return None


def _moves_alike(read: Read, load: Load) -> bool:
    return read.dtype == load.dtype and read.free <= load.free


def _operands(
    nest: Nest, tensor: Tensor, accesses: _Accesses, running: Sequence[Var], facts: Facts
) -> list[Expr]:
    """Return the address of the first element of ``tensor``'s tile, and its strides."""
    own = [(read, load) for read, load in accesses if read.tensor is tensor]
    if not own:
        _refuse(nest, f"the formula's value does not depend on {tensor.name!r}; leave that out")
    buffer = own[0][1].buffer
    if buffer.dtype != tensor.dtype:
        _refuse(nest, f"{buffer.name!r} is stored as {buffer.dtype}, and {tensor.name!r} is {tensor.dtype}")
    offsets = [(read, simplify(load.buffer.offset(load.indices), facts)) for read, load in own]
    strides = [*(_stride(offsets, k) for k in range(tensor.ndim - 1)), ONE][: tensor.ndim]
    rests = [
        simplify(offset - sum(a * b for a, b in zip(read.indices, strides, strict=True)), facts)
        for read, offset in offsets
    ]
    if any(load.buffer is not buffer for _, load in own) or any(
        rest is not rests[0] or rest.has & Has.READ or not rest.free.isdisjoint(running) for rest in rests
    ):
        reason = f"{buffer.name!r} does not lie as {tensor.name!r} does, with its last dimension contiguous"
        _refuse(nest, f"{reason}; copy it with s.pack or s.cache_write")
    at_first: Mapping[Expr, Expr] = dict.fromkeys(running, ZERO)
    read, load = own[0]
    before = substitute(sum((a * b for a, b in zip(read.indices, strides, strict=True)), ZERO), at_first)
    indices = list(substitute_all(simplify_all(load.indices, facts), at_first))
    indices[-1:] = [index - before for index in indices[-1:]]
    return [Load(buffer, tuple(indices), TRUE), *strides[:-1]]


def _stride(offsets: Sequence[tuple[Read, Expr]], dimension: int) -> Expr:
    """Return the slope along a loop that moves only this index, and by 1. The caller checks the guess."""
    for read, offset in offsets:
        index, others = read.indices[dimension], read.indices[:dimension] + read.indices[dimension + 1 :]
        for variable in index.free.difference(*(each.free for each in others)):
            unit, line = linear_in(index, variable), linear_in(offset, variable)
            if unit and line and unit[0] is ONE:
                return line[0]
    return ZERO
