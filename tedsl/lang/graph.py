"""The dataflow graph, derived from the tensors that operations read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tedsl.errors import DTypeError, located
from tedsl.lang.tensor import Operation, PlaceholderOp, ScanOp, Tensor

if TYPE_CHECKING:
    import networkx


def as_operations(outputs: Any) -> list[Operation]:
    """Return the distinct operations of a tensor, an operation, or a list of them."""
    found: dict[Operation, None] = {}
    for each in outputs if isinstance(outputs, list | tuple) else (outputs,):
        if not isinstance(each, Tensor | Operation):
            raise DTypeError(located(f"expected tensors or their operations, not {type(each).__name__}"))
        found[each.op if isinstance(each, Tensor) else each] = None
    return list(found)


def topological_order(
    roots: Iterable[Operation], inputs: Callable[[Operation], Iterable[Tensor]] = lambda op: op.input_tensors
) -> list[Operation]:
    """List ``roots`` and all that they depend on, producers first, in an order that structure alone fixes."""
    order: list[Operation] = []
    seen: set[Operation] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        op, finished = pending.pop()
        if finished:
            order.append(op)
        elif op not in seen:
            seen.add(op)
            pending.append((op, True))
            pending += [(tensor.op, False) for tensor in inputs(op)][::-1]
    return order


def input_placeholders(outputs: Any) -> list[Tensor]:
    """Return the placeholders that ``outputs`` depend on, leaving out the states of scans."""
    order = topological_order(as_operations(outputs))
    states = {state for op in order if isinstance(op, ScanOp) for state in op.state}
    return [op.output(0) for op in order if isinstance(op, PlaceholderOp) and op.output(0) not in states]


def dataflow_graph(outputs: Any) -> networkx.DiGraph:
    """Return a networkx graph with a node for each operation, and an edge from producer to consumer.

    Nodes carry ``name``, ``tag``, ``shape`` and ``dtypes``; edges carry the ``tensors`` that flow.
    """
    import networkx

    graph = networkx.DiGraph()
    for op in topological_order(as_operations(outputs)):
        graph.add_node(op, name=op.name, tag=op.tag, shape=op.shape, dtypes=op.dtypes)
        for tensor in op.input_tensors:
            graph.add_edge(tensor.op, op)
            graph.edges[tensor.op, op].setdefault("tensors", []).append(tensor)
    return graph
