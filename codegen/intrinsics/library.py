"""The scalar body of a product that the host hands to a library."""

from __future__ import annotations

from tedsl.codegen.intrinsics.marking import refusal
from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.formulas import point_of, reduction_parts
from tedsl.codegen.lower.placement import Nest
from tedsl.codegen.lower.stage_code import StageCode, store_results
from tedsl.errors import ScheduleError
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, working_dtype
from tedsl.ir.expr import ONE, TRUE, ZERO, Binary, Expr, Has, Load, Var
from tedsl.ir.stmt import Allocate, Buffer, For, LoopKind, Store, guarded

_THREADS = 256


def product_code(nest: Nest, bindings: Bindings) -> StageCode:
    """Sum each result in a register. Loops of the sum that stay outside add to what is already stored."""
    assert nest.intrinsic and nest.tensorized_loop

    def refuse(reason: str) -> ScheduleError:
        assert nest.intrinsic
        return refusal(nest.origin, nest.intrinsic.name, reason)

    loops, start = nest.loops, nest.loops.index(nest.tensorized_loop)
    summed = [k for k, leaf in enumerate(nest.stage.leaves) if leaf.kind == "reduce"]
    outside, first = [k for k in summed if k < start], min((k for k in summed if k >= start), default=None)
    where, (value,) = reduction_parts(nest, bindings)
    factors = _factors(value)
    binding, *others = bindings.of[nest.stage.output()]
    if any(each.kind is not LoopKind.SERIAL for each in nest.path):
        raise refuse("the host makes the call, so no loop around it or in it may be bound or marked")
    if any(each.has & Has.AXIS for axis in nest.stage.op.reduce_axis for each in axis.dom):
        raise refuse("the range of its sum differs from one result to the next")
    if first is None or not set(range(first, len(loops))) <= set(summed):
        raise refuse("its innermost loops must be those of the sum; reorder them")
    if where is not TRUE:
        raise refuse("its sum has a condition; make the factors 0 there, in stages of their own")
    if factors is None:
        raise refuse("it must sum the products of two tensors, and nothing else; store each factor")
    if factors[0].dtype != factors[1].dtype or factors[0].dtype not in FLOATS:
        stored = " and ".join(each.dtype for each in factors)
        raise refuse(f"its factors are stored as {stored}; convert them to one floating type")
    wide = working_dtype(factors[0].dtype)
    if others or binding.buffer.dtype not in ((wide,) if outside else (wide, factors[0].dtype)):
        raise refuse(f'its result must be stored once, as {wide}; use s.cache_write(tensor, "global")')

    total = Buffer(f"{nest.stage.origin_op.name}.acc", wide, (), "local")
    current, nothing = Load(total, (), TRUE), fold.const(0, wide)
    inside = fold.conjunction(guard for guard, kind in nest.guards.items() if kind != "reduce")
    begins = fold.conjunction(loops[k].variable == 0 for k in outside)
    earlier = fold.select(
        begins, nothing, fold.cast(Load(binding.buffer, binding.indices(point_of(nest)), TRUE), wide)
    )
    term = fold.cast(factors[0], wide) * fold.cast(factors[1], wide)
    code = StageCode()
    code.before[first] += [Allocate(total, nest.origin), *guarded(inside, (Store(total, (), earlier),))]
    code.core = guarded(
        fold.conjunction(nest.guards), (Store(total, (), current + term, origin=nest.origin),)
    )
    code.after[first] += guarded(inside, store_results(nest, bindings, (current,), final=False))
    some = fold.conjunction(axis.extent > 0 for axis in nest.stage.op.reduce_axis)
    code.launches = guarded(~some, (_cleared(binding.buffer, nest),))
    return code


def _cleared(buffer: Buffer, nest: Nest) -> For:
    """Return a launch that writes an empty sum, for which no call is made."""
    block, thread, size = Var("block"), Var("thread"), fold.product(buffer.shape)
    position = block * _THREADS + thread
    indices = [position // fold.product(buffer.shape[k + 1 :]) % n for k, n in enumerate(buffer.shape)]
    body = guarded(position < size, (Store(buffer, tuple(indices), fold.const(0, buffer.dtype)),))
    for variable, end, tag in (
        (thread, fold.index(_THREADS), "threadIdx.x"),
        (block, fold.ceil_divide(size, _THREADS), "blockIdx.x"),
    ):
        body = (For(variable, ZERO, end, body, LoopKind.THREAD, tag, nest.origin),)
    return For(Var("kernel"), ZERO, ONE, body, LoopKind.KERNEL, None, nest.origin)


def _factors(value: Expr) -> tuple[Load, Load] | None:
    match fold.uncast(value):
        case Binary("*", left, right):
            a, b = fold.uncast(left), fold.uncast(right)
            if isinstance(a, Load) and isinstance(b, Load) and a.mask is b.mask is TRUE:
                return a, b
    return None
