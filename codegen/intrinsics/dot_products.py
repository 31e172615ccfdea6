"""The scalar loops of a sum that a CPU's dot-product instructions compute.

The marked loops add to a tile of accumulators, with no guard inside an instruction. So each factor must be
stored out to whole tiles, and be 0 past the end of the sum, as ``pack`` leaves it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from tedsl.codegen.intrinsics.marking import marked, refusal
from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.bounds import facts_inside
from tedsl.codegen.lower.formulas import point_of, reduction_parts
from tedsl.codegen.lower.placement import Loop, Nest, Nests
from tedsl.codegen.lower.stage_code import StageCode, looped, store_results
from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size, working_dtype
from tedsl.ir.expr import ONE, TRUE, ZERO, Const, Expr, Has, Load, Read, Select
from tedsl.ir.facts import Facts, slack
from tedsl.ir.interval import interval
from tedsl.ir.polynomial import linear_in, to_expr
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.stmt import Allocate, Body, Buffer, If, LoopKind, Prefetch, Store, guarded
from tedsl.ir.walk import substitute, substitute_all
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.schedules.intrinsics import DotProduct
from tedsl.target import LINE_BYTES

_MOST_HINTED = 2048
"""Elements of a factor in one step."""


def narrow_factors(nests: Nests, exact: Collection[Tensor]) -> set[Tensor]:
    """Return the ``exact`` tensors that an instruction reads, and those that they are copied from."""
    narrow: set[Tensor] = set()
    for op, nest in reversed(list(nests.items())):
        if isinstance(nest.intrinsic, DotProduct) or not narrow.isdisjoint(op.outputs):
            narrow.update(read.tensor for read in nest.reads if read.tensor in exact)
    return narrow


def dot_product_code(nest: Nest, unit: DotProduct, bindings: Bindings) -> StageCode:
    """Loops of the sum that stay outside the mark add to what is already stored."""
    start = nest.stage.intrinsic_depth
    summed = [loop for leaf, loop in zip(nest.stage.leaves, nest.loops, strict=True) if leaf.kind == "reduce"]
    inside = nest.loops[start:]
    tile = [loop for loop in inside if loop not in summed]
    outside = [loop for loop in summed if loop not in inside]
    own = _own_loops(nest, unit, tile)
    facts, present = facts_inside(nest.path), _at_first(nest, "spatial", tile)
    begun = _at_first(nest, "reduce", own)
    left, right = _factors(nest, unit, bindings, facts.assuming(present & begun))
    binding, dtype = bindings.of[nest.stage.output()][0], nest.stage.output().dtype
    if outside and binding.buffer.dtype != working_dtype(dtype):
        _refuse(
            nest,
            'its partial sums would be rounded; mark the whole sum, or use s.cache_write(tensor, "global")',
        )

    name = f"{nest.stage.origin_op.name}.acc"
    totals = Buffer(name, unit.accumulator, tuple(loop.extent for loop in tile), "local")
    total = Load(totals, tuple(loop.variable for loop in tile), TRUE)
    term = fold.cast(left, total.dtype) * fold.cast(right, total.dtype)
    clear = looped(tile, (Store(totals, total.indices, fold.const(0, total.dtype), origin=nest.origin),))
    update = guarded(begun, (Store(totals, total.indices, total + term, origin=nest.origin),))
    hints = list(_spread_hints(nest, (left, right), bindings, facts))
    for loop in reversed(inside):
        update = looped((loop,), (*(hint for at, own in hints if at is loop for hint in own), *update))
    exists = fold.conjunction(guard for guard, kind in nest.guards.items() if kind != "reduce")

    def written(loops: Sequence[Loop], value: Expr) -> Body:
        return looped(loops, guarded(exists, store_results(nest, bindings, (value,))))

    rows = [replace(loop, kind=LoopKind.VECTOR if loop is tile[-1] else LoopKind.SERIAL) for loop in tile]
    result = fold.cast(total, dtype)
    finish = written(rows, result)
    if outside:
        earlier = fold.cast(Load(binding.buffer, binding.indices(point_of(nest)), TRUE), dtype)
        is_first = fold.conjunction(loop.variable == 0 for loop in outside)
        finish = (If(is_first, finish, written(rows, earlier + result)),)
    code = StageCode()
    code.before[start] += guarded(
        present, (Allocate(totals, nest.origin), *marked((*clear, *update), nest), *finish)
    )
    if outside:
        first = nest.loops.index(outside[0])
        spatial = [replace(loop, kind=LoopKind.SERIAL) for loop in nest.loops[first:] if loop not in summed]
        is_empty = ~fold.conjunction(axis.extent > 0 for axis in nest.stage.op.reduce_axis)
        code.before[first] += guarded(is_empty, written(spatial, fold.const(0, dtype)))
    return code


def _spread_hints(
    nest: Nest, factors: Sequence[Load], bindings: Bindings, facts: Facts
) -> Iterator[tuple[Loop, Body]]:
    """Lower ``prefetch`` to a few lines in each step of the sum, since all at once would stall the unit.

    The iterations that read the same part of a factor take turns. Hints for anything else are dropped.
    """
    start = nest.stage.intrinsic_depth
    for request in (each for each in nest.stage.prefetches if each.along is None and each.depth <= start):
        buffers = [binding.buffer for binding in bindings.of.get(request.tensor, ())]
        for factor in (each for each in factors if each.buffer in buffers):
            offset, ahead = (
                simplify(factor.buffer.offset(factor.indices)),
                nest.loops[request.depth - 1].variable,
            )
            turn, turns = ZERO, ONE
            for loop in nest.loops[request.depth : start]:
                if loop.variable not in factor.free:
                    turn, turns = turn * loop.extent + loop.variable, turns * loop.extent
            line = LINE_BYTES // byte_size(factor.dtype)
            for depth in range(start, len(nest.loops)):
                running = [loop for loop in nest.loops[depth + 1 :] if loop.variable in factor.free]
                span = interval(offset, [loop.variable for loop in running], facts)
                size = fold.product(loop.extent for loop in running)
                if nest.stage.leaves[depth].kind != "reduce" or not isinstance(turns, Const):
                    break
                if (
                    span
                    and isinstance(size, Const)
                    and size.value <= _MOST_HINTED
                    and simplify(span.last - span.first + 1) is size
                ):
                    first = {loop.variable: ZERO for loop in running} | {ahead: ahead + request.offset}
                    *outer, last = substitute_all(factor.indices, first)
                    count = -(-size.value // (line * turns.value))
                    places = ((*outer, last + (turn * count + k) * line) for k in range(count))
                    yield nest.loops[depth], tuple(Prefetch(factor.buffer, place) for place in places)
                    break


def _refuse(nest: Nest, reason: str) -> NoReturn:
    assert nest.intrinsic
    raise refusal(nest.origin, nest.intrinsic.name, reason)


def _own_loops(nest: Nest, unit: DotProduct, tile: Sequence[Loop]) -> Sequence[Loop]:
    """Return the loops of one instruction, once all the marked loops have been checked."""
    own = nest.loops[nest.stage.intrinsic_depth :][-len(unit.loops) :]
    wanted = [(fold.index(extent), name in ("row", "column")) for name, extent in unit.loops.items()]
    if len(own) < len(wanted) or any(
        loop.extent is not extent or (loop in tile) != is_spatial
        for loop, (extent, is_spatial) in zip(own, wanted, strict=True)
    ):
        loops = ", ".join(f"{name} of {extent}" for name, extent in unit.loops.items())
        _refuse(nest, f"its innermost loops must be the instruction's: {loops}; split and reorder them")
    for loop in tile:
        if not isinstance(loop.extent, Const):
            _refuse(
                nest, f"{loop.variable.name} has {loop.extent} iterations, which is no constant; split it"
            )
    if any(loop.kind is LoopKind.VECTOR for loop in nest.path[: nest.path.index(nest.tensorized_loop)]):
        _refuse(nest, "it lies inside a vectorised loop; leave that loop serial")
    if any(each.has & Has.AXIS for axis in nest.stage.op.reduce_axis for each in axis.dom):
        _refuse(nest, "the range of its sum differs from one result to the next")
    return own


def _at_first(nest: Nest, kind: str, loops: Iterable[Loop]) -> Expr:
    """Return the guards of one kind, in the first iteration of ``loops``, where they fail last."""
    first = {loop.variable: ZERO for loop in loops}
    guards = [guard for guard, own in nest.guards.items() if (own == "reduce") == (kind == "reduce")]
    for guard in guards:
        for variable in guard.free.intersection(first):
            margin = slack(guard)
            line = None if margin is None else linear_in(to_expr(margin), variable)
            if line is None or not isinstance(line[0], Const) or line[0].value > 0:
                _refuse(nest, f"only the part of a tile where `{guard}` counts; start its tiles at 0")
    return simplify(fold.conjunction(substitute(guard, first) for guard in guards), facts_inside(nest.path))


def _factors(nest: Nest, unit: DotProduct, bindings: Bindings, facts: Facts) -> list[Load]:
    where, (value,) = reduction_parts(nest, bindings)
    if simplify(where, nest.facts) is not TRUE:
        _refuse(nest, "its sum has a condition; make the factors 0 there, in stages of their own")
    factors = [each for each in unit.factors(value) or () if isinstance(each, Load) and each.mask is TRUE]
    if len(factors) < 2:
        _refuse(nest, f"it must sum, in {unit.accumulator}, the products of two tensors; use s.pack for each")
    if (factors[0].dtype, factors[1].dtype) not in unit.instructions:
        stored = " and ".join(f"{each.buffer.name!r} in {each.dtype}" for each in factors)
        _refuse(
            nest, f"it stores {stored}; convert them to {' or '.join(map(' by '.join, unit.instructions))}"
        )
    factors = [Load(each.buffer, simplify_all(each.indices, facts), TRUE) for each in factors]
    for factor in factors:
        for index, extent in zip(factor.indices, factor.buffer.shape, strict=True):
            if not facts.proves(simplify((index >= 0) & (index < extent), facts)):
                reason = f"a whole tile may reach past the end of {factor.buffer.name!r}"
                _refuse(nest, f"{reason}; use s.pack, with both halves of each split, which pads it")
    return factors


def check_padding(nests: Nests) -> None:
    """Refuse an instruction that would add terms from past the end of its sum."""
    for nest in nests.values():
        if not isinstance(nest.intrinsic, DotProduct):
            continue
        own = nest.loops[-len(nest.intrinsic.loops) :]
        facts = facts_inside(nest.path).assuming(_at_first(nest, "reduce", own))
        for guard, kind in nest.guards.items():
            for read in nest.reads if kind == "reduce" and not facts.proves(guard) else ():
                if not _is_zero(substitute(read, nest.point), nests, facts, ~guard):
                    reason = f"{read.tensor.name!r} is not 0 past the end of the sum"
                    _refuse(nest, f"{reason}; use s.pack, with both halves of each split, which pads it")


def _is_zero(value: Expr, nests: Nests, facts: Facts, condition: Expr) -> bool:
    while True:
        match value:
            case Read(tensor, indices) if tensor.op in nests and isinstance(tensor.op, ComputeOp):
                producer = nests[tensor.op]
                point = dict(zip(producer.stage.op.axis, simplify_all(indices, facts), strict=True))
                value = substitute(producer.expressions[tensor.value_index], point)
            case Select(test, value, Const(0)):
                parts = simplify_all(fold.conjuncts(test), facts)
                if any(facts.assuming(condition).proves(~part) for part in parts):
                    return True
            case _:
                return isinstance(value, Const) and value.value == 0
