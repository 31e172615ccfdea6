"""Refuse what a traced function does that a kernel could not repeat, and that would else be lost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tedsl.autodiff.controls import Redirect
from tedsl.autodiff.derivation import origin, sources
from tedsl.errors import DTypeError, located
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Expr, Var
from tedsl.ir.walk import reads
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import Operation, PlaceholderOp, ScanOp, Tensor


def depends_on(value: Any, inputs: Sequence[Tensor | Var]) -> bool:
    """Whether ``value`` is a tensor or an expression that is computed from any of ``inputs``."""
    if not isinstance(value, Tensor | Expr):
        return False
    roots = [value] if isinstance(value, Tensor) else [each.tensor for each in reads((value,))]
    ops = topological_order(each.op for each in roots)
    expressions = [*(each for op in ops for each in op.expressions), *[value][: isinstance(value, Expr)]]
    used = {*(each for op in ops for each in op.outputs), *(x for each in expressions for x in each.free)}
    return any(each in used for each in inputs)


def refuse_stored(name: str) -> DTypeError:
    message = (
        f"the function assigns to {name}, which it also reads, a value that exists only while its kernel "
        "runs; return the new value, and assign it outside"
    )
    return DTypeError(located(message))


def refuse_leftovers(outputs: Sequence[Tensor], inputs: Sequence[Tensor | Var]) -> None:
    """Raise if the outputs need a placeholder of some other trace."""
    order = topological_order(each.op for each in outputs)
    own = {*inputs, *(state for op in order if isinstance(op, ScanOp) for state in op.state)}
    for op in order:
        if isinstance(op, PlaceholderOp) and op.output(0) not in own:
            message = (
                f"the function uses a tensor made from {op.name!r}, which is not an input of this call. If "
                "an earlier call stored it, it has no value now: return it from there, and pass it here"
            )
            raise DTypeError(located(message))


def refuse_ignored_no_grad(
    outputs: Sequence[Tensor], differentiable: bool, is_under_no_grad: Callable[[Operation], bool]
) -> None:
    """Raise if a gradient would pass through a tensor that was made under ``torch.no_grad``."""
    order = topological_order((each.op for each in outputs), sources)
    carriers: set[Operation] = set()
    for op in order:
        is_reached = isinstance(op, PlaceholderOp) or any(each.op in carriers for each in _followed(op))
        if is_reached and not set(op.dtypes).isdisjoint(FLOATS):
            carriers.add(op)
    losses = [found.derivation.output for op in order if (found := origin(op))]
    losses += outputs if differentiable else ()
    for op in topological_order((each.op for each in losses if each.op in carriers), _followed):
        if op in carriers and not isinstance(op, PlaceholderOp) and is_under_no_grad(op):
            message = (
                f"{op.name!r} is computed under torch.no_grad, which has no effect on tedsl's tensors, so a "
                "gradient would pass through it; wrap the result in te.stop_gradient"
            )
            raise DTypeError(located(message, op.location))


def _followed(op: Operation) -> list[Tensor]:
    rule = getattr(op, "gradient_rule", None)
    is_stopped = isinstance(rule, Redirect) and rule.target is None
    return [] if is_stopped else [each for each in op.input_tensors if each.dtype in FLOATS]
