"""Set the stages' statements into their loops, in an order that respects every dependence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tedsl.codegen.intrinsics.declared_calls import declared_code
from tedsl.codegen.intrinsics.dot_products import check_padding, dot_product_code, narrow_factors
from tedsl.codegen.intrinsics.library import product_code
from tedsl.codegen.intrinsics.marking import check_tensorized, marked
from tedsl.codegen.intrinsics.tiles import fill_whole_tile
from tedsl.codegen.lower.arguments import preconditions
from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.bounds import facts_inside
from tedsl.codegen.lower.counts import lower_counts
from tedsl.codegen.lower.extern_calls import extern_code, extern_tensors
from tedsl.codegen.lower.formulas import bounds_mask, lower_values, reports
from tedsl.codegen.lower.freeze import ValidSchedule
from tedsl.codegen.lower.ordering import Unit
from tedsl.codegen.lower.placement import Loop, Nest, Nests
from tedsl.codegen.lower.prefetches import prefetches
from tedsl.codegen.lower.reductions import ReductionCode
from tedsl.codegen.lower.stage_code import StageCode, looped, store_results
from tedsl.codegen.lower.strides import align_strides
from tedsl.codegen.lower.warp_memory import separate_warps
from tedsl.codegen.sort import Rows, sort_code
from tedsl.ir import fold
from tedsl.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Has, Reduce, Select, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify_all
from tedsl.ir.stmt import ACCUMULATING_MODES, Allocate, Body, For, Function, LoopKind, Stmt, Store, guarded
from tedsl.ir.walk import substitute_all
from tedsl.lang.tensor import ComputeOp, ExternOp, ScanOp, ScatterOp, SortOp
from tedsl.schedules.declared import DeclaredIntrinsic
from tedsl.schedules.intrinsics import DotProduct, LibraryProduct, MatrixInstruction
from tedsl.target import Target


def assemble(valid: ValidSchedule, target: Target, name: str) -> Function:
    """Return the loops exactly as scheduled, all scalar, with their guards innermost."""
    schedule, arguments = valid.schedule, valid.arguments
    # A CPU would convert a narrow copy again at each use, unless a matrix unit takes it as it is.
    exact = schedule.exact_halves
    narrow = exact if target.kind == "cuda" else narrow_factors(valid.nests, exact)
    bindings = Bindings(
        valid.nests, (*arguments.tensors, *valid.reused), {*narrow, *extern_tensors(valid.nests)}
    )
    body = _body(valid.nests, valid.order, bindings, target)
    return Function(
        name,
        arguments.parameters,
        arguments.outputs,
        body,
        preconditions(schedule),
        arguments.shared_buffers,
        lower_counts(valid, target),
    )


def _body(nests: Nests, order: Sequence[Unit], bindings: Bindings, target: Target) -> Body:
    everything = list(nests.values())
    check_tensorized(everything, target)
    codes = {nest: _stage_code(nest, bindings, target) for nest in everything}
    check_padding(nests)
    for nest, code in codes.items():
        hints = () if isinstance(nest.intrinsic, DotProduct) else prefetches(nest, everything, bindings)
        for depth, body in (*reports(nest, bindings, nests), *hints):
            code.before[depth][:0] = body

    def build(units: Sequence[Unit], depth: int, in_kernel: bool) -> Body:
        body: list[Stmt] = []
        for key, unit, inside in units:
            own = [(codes[nest], depth - len(nest.outer)) for nest in unit if len(nest.outer) <= depth]
            allocations = [
                Allocate(buffer, nest.origin, nest.stage.buffers)
                for nest in unit
                if len(nest.outer) == depth
                for buffer in bindings.allocations[nest]
            ]
            on_host = isinstance(key, Loop) and key.on_host
            starts_kernel = not in_kernel and not on_host and _is_kernel(unit, depth)
            if isinstance(key, Loop):
                busy = _has_work(unit, depth) if target.kind == "llvm" else TRUE
                interleaves = key.is_virtual and target.kind == "cuda"
                loop = replace(key, kind=LoopKind.VIRTUAL) if interleaves else key
                inner = looped((loop,), guarded(busy, build(inside, depth + 1, in_kernel or starts_kernel)))
            else:
                inner = codes[key].core
            first: list[Sequence[Stmt]] = [each.before.get(level, ()) for each, level in own]
            if on_host:
                first = [_launched(part, unit[-1]) for part in first if part]
            code = (
                *(statement for part in first for statement in part),
                *inner,
                *(statement for each, level in own for statement in each.after.get(level, ())),
            )
            # The other intrinsics bring their marked loops with them.
            by_name = isinstance(unit[-1].intrinsic, MatrixInstruction | LibraryProduct)
            if key is unit[-1].tensorized_loop and by_name:
                code = marked(code, unit[-1])
            if starts_kernel:
                code = _launched(code, unit[-1])
            launches = [launch for each, level in own if level == 0 for launch in each.launches]
            body += [*allocations, *launches, *code]
        return tuple(body)

    return separate_warps(align_strides(build(order, 0, False), everything, bindings), everything)


def _launched(code: Sequence[Stmt], nest: Nest) -> Body:
    return (For(Var("kernel"), ZERO, ONE, tuple(code), LoopKind.KERNEL, None, nest.origin),)


def _has_work(unit: Sequence[Nest], depth: int) -> Expr:
    """Return the guards that the loop at ``depth`` decides for all its owners.

    Where they fail, the stages computed inside are idle too, and a large factor would leave very many
    such iterations.
    """
    first, *others = (nest for nest in unit if len(nest.outer) <= depth)
    around = first.path[: depth + 1]
    if around[-1].kind is LoopKind.UNROLLED or any(loop.kind is LoopKind.VECTOR for loop in around):
        return TRUE
    if any(nest.is_argument and len(nest.outer) > depth for nest in unit):
        return TRUE
    inside = {loop.variable for loop in first.path[depth + 1 :]}
    theirs = [_guards(other, depth) for other in others]
    return fold.conjunction(
        guard
        for guard in _guards(first, depth)
        if around[-1].variable in guard.free
        and inside.isdisjoint(guard.free)
        and all(guard in each for each in theirs)
    )


def _guards(nest: Nest, depth: int) -> dict[Expr, str]:
    """In a reduction loop, the index tests of ``where`` count too, since ``rfactor`` puts guards there."""
    reduction = nest.expressions[0] if nest.expressions else None
    if not isinstance(reduction, Reduce) or nest.stage.leaves[depth - len(nest.outer)].kind != "reduce":
        return nest.guards
    where = reduction.where
    if isinstance(where, Select) and where.otherwise is FALSE:
        where = where.condition
    tests = [] if where.has & Has.CHECKED else [p for p in fold.conjuncts(where) if not p.has & Has.READ]
    lowered = simplify_all(substitute_all(tests, nest.point), facts_inside(nest.path))
    return nest.guards | dict.fromkeys(lowered, "reduce")


def _is_kernel(unit: Sequence[Nest], depth: int) -> bool:
    """Whether a unit is one GPU launch. A scan with no bound loop launches its step's stages in turn."""
    scans = [nest for nest in unit if isinstance(nest.stage.op, ScanOp) and len(nest.path) > depth]
    on_host = scans and not any(loop.thread for loop in min(scans, key=lambda nest: len(nest.outer)).path)
    return not on_host and any(loop.thread for nest in unit for loop in nest.loops)


def _stage_code(nest: Nest, bindings: Bindings, target: Target) -> StageCode:
    op = nest.stage.op
    if isinstance(nest.intrinsic, LibraryProduct):
        return product_code(nest, bindings)
    if isinstance(nest.intrinsic, DeclaredIntrinsic):
        return declared_code(nest, nest.intrinsic, bindings)
    if isinstance(nest.intrinsic, DotProduct):
        return dot_product_code(nest, nest.intrinsic, bindings)
    if isinstance(op, ComputeOp) and isinstance(nest.expressions[0], Reduce):
        return ReductionCode(nest, bindings, target)
    code = StageCode()
    inside = fold.conjunction(nest.guards)
    if nest.feeds:
        code.core = fill_whole_tile(nest, nest.feeds, bindings)
    elif isinstance(op, ComputeOp):
        code.core = guarded(
            inside, store_results(nest, bindings, lower_values(nest.expressions, nest, bindings))
        )
    elif isinstance(op, ExternOp):
        code.launches = extern_code(nest, op, bindings, target)
    elif isinstance(op, SortOp):
        results = [binding.buffer for binding in bindings.of[nest.stage.output()]]
        left = [axis.extent - nest.starts[axis] for axis in op.result_axes[:-1]] if nest.outer else []
        rows = Rows(bindings.of[op.keys][0].buffer, results, op.descending, nest.origin, left)
        code.launches = sort_code(rows, target)
    elif isinstance(op, ScatterOp):
        (where,) = lower_values(nest.expressions[:1], nest, bindings)
        value, *indices = lower_values(nest.expressions[1:], nest, bindings)
        domain = Facts().over((*op.axis, *op.reduce_axis))
        mask = bounds_mask(nest.expressions[2:], indices, op.shape, domain, doubtful=False)
        stores = [
            Store(
                binding.buffer,
                binding.indices(indices),
                fold.cast(value, binding.buffer.dtype),
                mode=ACCUMULATING_MODES[op.operator],
                origin=nest.origin,
            )
            for binding in bindings.of[nest.stage.output()]
        ]
        code.core = guarded(inside, guarded(where, guarded(mask, stores)))
    return code
