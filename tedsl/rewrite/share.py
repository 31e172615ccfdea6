"""The rewrite "share": compute nothing twice."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from tedsl.autodiff.controls import Recompute
from tedsl.autodiff.stages import Frame, is_total
from tedsl.ir import fold
from tedsl.ir.expr import ONE, Axis, Binary, Call, Const, Expr, Has, Read, Role, Select
from tedsl.ir.walk import post_order, reads, rewrite_all
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.keys import Keys, corresponding
from tedsl.rewrite.maxima import unfolded

_OF_FLOATS = {name for name, function in fold.FUNCTIONS.items() if function.takes == "floats"}
_EXPENSIVE = _OF_FLOATS - {"copysign", "fma", "multiply_no_nan", "round_to_storage", "sqrt"}
_LARGEST_SHARED_CALL = 32


def share(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Read through copies, merge equal stages, and give a call that several stages make its own stage.

    No value changes. What a checkpoint computes again stays apart.
    """
    merged = _merge_stages(_drop_signs(outputs))
    hoisted = _hoist_calls(merged)
    return merged if hoisted is merged else _merge_stages(hoisted)


def _drop_signs(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """``exp(-|x|)`` is the same for ``-x``, so a softplus of each has one exponential and one logarithm."""
    edit = Edit(outputs)
    if not edit.calls("exp"):
        return outputs

    def rule(node: Expr) -> Expr | None:
        match node:
            case Call("exp", (Select(Binary("<", Const(0), x), negated, kept),)) if (
                kept is x and negated is -x
            ):
                match unfolded(x):
                    case Call("negate", (plain,)):
                        return fold.call("exp", fold.select(plain > 0, -plain, plain))
        return None

    for old, op in edit.stages():
        edit.rewrite(old, rewrite_all(op.body, rule, lambda node: node.has & Has.CALL))
    return edit.finish()


def _merge_stages(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit, keys = Edit(outputs), Keys()
    seen: dict[object, ComputeOp] = {}
    # A key is costly, so a stage gets one only once another reads the same tensors.
    unkeyed: dict[tuple[int, ...], list[ComputeOp]] = {}
    for old, op in edit.stages():
        if op.gradient_rule is Recompute:
            continue
        if not op.conditions and all(map(_is_copy, op.body)):
            edit.inline(old, op.body)
            continue
        inputs = tuple(map(id, op.input_tensors))
        if inputs not in unkeyed:
            unkeyed[inputs] = [op]
            continue
        while unkeyed[inputs]:
            earlier = unkeyed[inputs].pop()
            seen[keys.of(earlier.body, earlier.axis)] = earlier
        first = seen.setdefault(keys.of(op.body, op.axis), op)
        if first is not op and len(op.conditions) <= len(first.conditions):
            indices = corresponding(op.axis, first.axis)
            edit.inline(old, [Read(tensor, indices) for tensor in first.outputs])
    return edit.finish()


def _is_copy(value: Expr) -> bool:
    return isinstance(value, Read) and all(isinstance(index, Axis | Const) for index in value.indices)


def _hoist_calls(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The gradient of ``sum(exp(x[i, k]))``, written as one compute, makes the same call again."""
    edit, keys = Edit(outputs), Keys()
    calls = {
        op: [(call, axes, keys.of((call,), axes)) for call, axes in _shareable_calls(op)]
        for op in edit.order
        if isinstance(op, ComputeOp) and op not in edit.fixed
    }
    users = collections.Counter(key for found in calls.values() for key in {key for *_, key in found})
    if all(count == 1 for count in users.values()):
        return outputs
    stages: dict[object, Tensor] = {}
    for old, op in edit.stages():
        held: dict[Expr, Expr] = {}
        for call, axes, key in calls[old]:
            if users[key] > 1:
                (now,) = edit.current((call,))
                if key not in stages:
                    frame = Frame(axes, op.name if now is op.body[0] else call.function, op.location)
                    stages[key] = frame.tensor(rewrite_all((now,), done=dict(held))[0])
                held[now] = Read(stages[key], axes)
        if held:
            edit.rewrite(old, rewrite_all(op.body, done=held))
    return edit.finish()


def _shareable_calls(op: ComputeOp) -> Iterator[tuple[Call, tuple[Axis, ...]]]:
    """Yield the small, safe, expensive calls that have no more elements than a tensor which they read."""
    sizes: dict[Expr, int] = {}
    for node in post_order(op.body) if any(value.has & Has.CALL for value in op.body) else ():
        sizes[node] = min(1 + sum(sizes[operand] for operand in node.operands), _LARGEST_SHARED_CALL)
        if isinstance(node, Call) and node.function in _EXPENSIVE and sizes[node] < _LARGEST_SHARED_CALL:
            used = {variable for variable in node.free if variable.role is Role.LOCAL}
            widest = next((read for read in reads((node,)) if used <= read.free), None)
            if used and widest is not None and is_total(node):
                axes = tuple(dict.fromkeys(index for index in widest.indices if isinstance(index, Axis)))
                if all(axis.extent is not ONE for axis in axes):
                    yield node, axes
