"""The statements of an extern stage: calls on a CPU, and on a GPU launches whose threads make the call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tedsl.codegen.cuda.launches import BLOCK_TAGS, THREAD_TAGS
from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.placement import Nest, Nests
from tedsl.errors import ScheduleError, located
from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, ZERO, Expr, Load, Var
from tedsl.ir.stmt import Body, Buffer, For, Instruction, LoopKind, Origin, Stmt
from tedsl.lang.tensor import ExternCall, ExternOp, Tensor
from tedsl.target import Target


def extern_tensors(nests: Nests) -> Iterator[Tensor]:
    """Yield the tensors that outside code sees, which must be stored in just their own type."""
    for op, nest in nests.items():
        if isinstance(nest.stage.op, ExternOp):
            yield from (*nest.stage.op.operands, *op.outputs)


def extern_code(nest: Nest, op: ExternOp, bindings: Bindings, target: Target) -> Body:
    """A result that has several buffers, as two outputs of the kernel, is computed once for each."""
    calls = [call for call in op.calls if call.function.kind == target.kind]
    lacking = next((call for call in calls or op.calls if not call.function.runs_on(target)), None)
    if lacking:
        needs = f"{lacking.function.name}, which needs {lacking.function.requirement}"
        message = f"{op.name!r} calls {needs}, and the target is {target}; give its fcompute a call for that"
        raise ScheduleError(located(message, op.location))
    results = [bindings.of[tensor] for tensor in nest.stage.origin_op.outputs]
    body: list[Stmt] = []
    for copy in range(max(map(len, results))):
        buffers = [bindings.of[tensor][0].buffer for tensor in op.operands]
        buffers += [places[min(copy, len(places) - 1)].buffer for places in results]
        body += (_statement(call, buffers, len(op.operands), nest.origin) for call in calls)
    return tuple(body)


def _statement(call: ExternCall, buffers: Sequence[Buffer], inputs: int, origin: Origin) -> Stmt:
    operands = tuple(
        each if isinstance(each, Expr) else Load(buffers[each], (ZERO,) * len(buffers[each].shape), TRUE)
        for each in call.arguments
    )
    written = tuple(k for k, each in enumerate(call.arguments) if isinstance(each, int) and each >= inputs)
    statement: Stmt = Instruction(call.function.name, operands, origin, call.function, written)
    if not call.block:
        return statement
    threads = map(fold.index, call.block)
    bound = [*zip(BLOCK_TAGS, call.grid, strict=False), *zip(THREAD_TAGS, threads, strict=False)]
    for tag, extent in reversed(bound):
        index = Var(tag.partition("Idx")[0])
        statement = For(index, ZERO, extent, (statement,), LoopKind.THREAD, tag, origin)
    return For(Var("kernel"), ZERO, ONE, (statement,), LoopKind.KERNEL, None, origin)
