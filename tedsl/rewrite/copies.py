"""Let a reduction write straight into the output that only copies or transposes it."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from tedsl.ir.expr import Axis, Expr, Read
from tedsl.ir.walk import substitute_all
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import ComputeOp, Operation, Tensor


def drop_copies(outputs: Sequence[Tensor]) -> list[Tensor]:
    """A reduction cannot be inlined, so without this a weight's gradient would be stored twice."""
    asked = dict.fromkeys(tensor.op for tensor in outputs)
    users = collections.Counter(list(asked))
    for op in topological_order(asked):
        users.update({tensor.op for tensor in op.input_tensors})
    direct = {op: _direct(op, users) for op in asked}
    return [direct[tensor.op].output(tensor.value_index) for tensor in outputs]


def _direct(output: Operation, users: Mapping[Operation, int]) -> Operation:
    if not isinstance(output, ComputeOp) or users[output] > 1 or output.num_outputs > 1:
        return output
    body, conditions = output.body, output.conditions
    while isinstance(read := body[0], Read):
        source = read.tensor.op
        if not isinstance(source, ComputeOp) or users[source] > 1 or source.num_outputs > 1:
            break
        if not _is_permutation(read.indices, source.axis, output.axis):
            break
        body = substitute_all(source.body, dict(zip(source.axis, read.indices, strict=True)))
        conditions += source.conditions
        if source.reduction is not None:
            return output.revised(body=body, conditions=conditions, tag=source.tag)
    return output


def _is_permutation(indices: Sequence[Expr], of: Sequence[Axis], axes: Sequence[Axis]) -> bool:
    whole = all(isinstance(i, Axis) and i.extent is axis.extent for i, axis in zip(indices, of, strict=True))
    return whole and len(indices) == len(axes) and set(indices) == set(axes)
