"""Make arithmetic on size variables give what Python's integers would, in a graph for export."""

from __future__ import annotations

from tedsl.autodiff.derivation import sources
from tedsl.autodiff.graphs import Table
from tedsl.driver.tracing import Graph
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, INTEGERS
from tedsl.ir.expr import Binary, Call, Cast, Expr, Has, Read, Select
from tedsl.ir.walk import post_order
from tedsl.lang.graph import topological_order

_LARGE_FACTOR = 2**24


def without_wrapping(graph: Graph) -> Graph | None:
    """Work out in float64 what may wrap on its way to a float. ``None`` if it has to stay an integer."""
    table = Table(graph)
    floats = {
        number: fold.cast(_real(node.operands[0]), node.dtype)
        for number, node in enumerate(table.nodes)
        if type(node) is Cast and node.dtype in FLOATS and _is_of_sizes(node.operands[0])
        if any(map(_may_wrap, post_order(node.operands)))
    }
    graph = table.rebuilt(floats) if floats else graph
    ops = topological_order((each.op for each in graph.outputs), sources)
    # An index counts elements that exist.
    values = post_order((x for op in ops for x in op.expressions), lambda node: not isinstance(node, Read))
    return None if any(map(_may_wrap, values)) else graph


def _is_of_sizes(node: Expr) -> bool:
    return node.dtype in INTEGERS and bool(node.free) and not node.has & (Has.READ | Has.AXIS)


def _may_wrap(node: Expr) -> bool:
    match node if _is_of_sizes(node) else None:
        case Binary("<<") | Binary("&", Binary(">>")):  # The second tests the bits of an exponent.
            return True
        case Binary("*", a, b):
            return bool(a.free & b.free) or any(abs(getattr(x, "value", 0)) > _LARGE_FACTOR for x in (a, b))
    return False


def _real(node: Expr) -> Expr:
    match node if _is_of_sizes(node) else None:
        case Binary("+" | "-" | "*" | "//" | "min" | "max" as symbol, a, b):
            return fold.binary(symbol, _real(a), _real(b))
        case Binary("<<", a, b):
            return _real(a) * fold.call("exp2", _real(b))
        case Call("negate" | "abs" as function, arguments):
            return fold.call(function, *map(_real, arguments))
        case Select(condition, a, b):
            return fold.select(condition, _real(a), _real(b))
    return fold.cast(node, "float64")
