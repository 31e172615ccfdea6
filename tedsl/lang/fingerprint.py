"""A digest of a computation that is the same in every process."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from tedsl.ir import fold
from tedsl.ir.expr import Axis, Binary, Call, Checked, Const, Expr, Read, Reduce, Var
from tedsl.ir.walk import post_order
from tedsl.lang.graph import as_operations, topological_order
from tedsl.lang.tensor import ComputeOp, ExternOp, Operation, ScanOp, ScatterOp, SortOp, Tensor


def fingerprint(outputs: Any, arguments: Sequence[Tensor | Var] = (), names: bool = True) -> str:
    """Digest the graph of ``outputs``, and which of its tensors ``arguments`` are.

    With ``names``, the conditions on sizes count too, and the names and source lines that messages quote.
    """
    writer = _Writer(names)
    roots = as_operations(outputs)
    for op in topological_order([*roots, *(each.op for each in arguments if isinstance(each, Tensor))]):
        writer.operation(op)
    writer.lines.append([writer.numbers[op] for op in roots])
    writer.lines.append(
        [writer.tensor(each) if isinstance(each, Tensor) else writer.expr(each) for each in arguments]
    )
    return hashlib.sha256(ascii(writer.lines).encode()).hexdigest()


class _Writer:
    def __init__(self, names: bool) -> None:
        self.names = names
        self.lines: list[Any] = []
        self.numbers: dict[Operation | Expr, int] = {}

    def add(self, key: Operation | Expr, *line: Any) -> None:
        self.numbers[key] = len(self.lines)
        self.lines.append((type(key).__name__, *line))

    def tensor(self, tensor: Tensor) -> tuple[int, int]:
        return self.numbers[tensor.op], tensor.value_index

    def exprs(self, roots: Sequence[Expr]) -> list[int]:
        return [self.expr(root) for root in roots]

    def expr(self, root: Expr) -> int:
        for node in post_order((root,), lambda node: node not in self.numbers):
            if node not in self.numbers:
                self.add(node, node.dtype, self.details(node), [self.numbers[each] for each in node.operands])
        return self.numbers[root]

    def details(self, node: Expr) -> Any:
        match node:
            case Const(detail) | Binary(detail) | Call(detail):
                return detail
            case Axis():
                return node.kind, self.exprs(node.dom), self.names and node.name
            case Var():
                return node.role.name, self.names and node.name
            case Read(tensor):
                return self.tensor(tensor)
            case Checked(site=site):
                return self.names and (
                    site.tensor,
                    site.axis,
                    site.holder,
                    str(site.location),
                    site.requirement,
                )
            case Reduce(reducer, _, axes, _, index):
                parts = (*reducer.left, *reducer.right, *reducer.results, *reducer.identities)
                return index, self.exprs(axes), self.exprs(parts)
        return None

    def operation(self, op: Operation) -> None:
        shape = self.exprs([fold.index(extent) for extent in op.shape])
        looping = isinstance(op, ComputeOp | ScatterOp | ScanOp)
        axes = self.exprs((*op.axis, *op.reduce_axis)) if looping else []  # type: ignore[attr-defined]
        body = self.exprs(op.expressions)
        inputs = [self.tensor(tensor) for tensor in op.input_tensors]
        scan = (
            (op.dimension, [self.tensor(each) if each.op in self.numbers else None for each in op.state])
            if isinstance(op, ScanOp)
            else None
        )
        quoted = None
        if self.names:
            # A gradient inherits conditions that its own formulas do not imply.
            conditions = [(self.expr(each.condition), each.message) for each in op.conditions]
            quoted = op.name, conditions, conditions and str(op.location)
        # A sum adds nothing here, so that the digests in stored tuning records still match.
        settings: list[Any] = [op.descending] if isinstance(op, SortOp) else []
        settings += [op.operator] if isinstance(op, ScatterOp) and op.operator != "+" else []
        if isinstance(op, ExternOp):
            settings += [op.outline, [self.exprs([fold.index(x) for x in each]) for each in op.shapes]]
        self.add(op, shape, op.dtypes, op.tag, axes, body, inputs, scan, quoted, *settings)
