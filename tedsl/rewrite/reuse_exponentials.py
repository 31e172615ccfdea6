"""The rewrite "reuse_exponentials": get ``exp(log_softmax(x))`` from the exponentials of the normaliser."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tedsl.autodiff.stages import Frame, is_total
from tedsl.ir import fold
from tedsl.ir.expr import Binary, Call, Const, Expr, Has, Read, Select
from tedsl.ir.walk import rewrite_all
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.keys import Keys, corresponding
from tedsl.rewrite.maxima import peak_of, reduction_by, shifted, unfolded


def reuse_exponentials(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Turn ``exp((x - max(x)) - log(total))`` into a product, if ``exp(x - max(x))`` is a stage already."""
    edit, keys = Edit(outputs), Keys()
    stages: dict[object, ComputeOp] = {}

    def reused(op: ComputeOp, node: Expr) -> Expr | None:
        match unfolded(node.operands[0]) if isinstance(node, Call) and node.function == "exp" else None:
            case Binary("-", gap, logarithm) if logarithm.free < gap.free and _is_log_of_total(logarithm):
                source = stages.get(keys.of((unfolded(gap),), op.axis))
                if source is not None and is_total(logarithm):
                    scale = Frame(op.axis, op.name, op.location).stage(fold.call("exp", -logarithm), "_scale")
                    return Read(source.output(0), corresponding(op.axis, source.axis)) * scale
        return None

    for old, op in edit.stages():
        match op.body:
            case (Call("exp", (exponent,)),) if _is_shifted(gap := unfolded(exponent)):
                stages.setdefault(keys.of((gap,), op.axis), op)
            case _ if stages and op.reduction is None:
                rule = functools.partial(reused, op)
                edit.rewrite(old, rewrite_all(op.body, rule, lambda node: node.has & Has.CALL))
    return edit.finish()


def _is_log_of_total(value: Expr) -> bool:
    """Whether ``value`` is the logarithm of a sum that holds ``exp(0)``, so that the scale is at most 1."""
    match unfolded(value):
        case Call("log", (total,)):
            pass
        case Call("log1p", (excess,)) if isinstance(choice := unfolded(excess), Select):
            match choice.otherwise:
                case Binary("-", total, Const(1)):
                    pass
                case _:
                    return False
        case _:
            return False
    total = unfolded(total)
    if not isinstance(total, Read) or (reduction := reduction_by("+", total.tensor.op)) is None:
        return False
    term = unfolded(reduction.values[0])
    row = shifted(term.operands[0], reduction.axes) if getattr(term, "function", "") == "exp" else None
    return row is not None and row.where is reduction.where


def _is_shifted(exponent: Expr) -> bool:
    return isinstance(exponent, Binary) and exponent.operator == "-" and peak_of(exponent.right) is not None
