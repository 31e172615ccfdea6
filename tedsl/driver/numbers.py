"""Turn the constants in which similar graphs differ into run-time scalars, so that they share a kernel."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from tedsl.autodiff.graphs import Table
from tedsl.ir.dtypes import BOOL, FLOATS, HALVES
from tedsl.ir.expr import Axis, Binary, Cast, Checked, Const, Expr, Has, Read, Reducer, Role, Var
from tedsl.ir.walk import post_order
from tedsl.lang.tensor import ComputeOp, Operation

_LARGEST_EXACT = 2**53
"""A scalar is a float64."""


class Skeleton:
    """A graph apart from its numbers: the constants that no index, shape or proof of safety rests on."""

    def __init__(self, graph: Any) -> None:
        table = self.table = Table(graph)
        pinned = set(_pinned(table.nodes))
        self.number_rows = [
            k for k, node in enumerate(table.nodes) if _is_number(node) and node not in pinned
        ]
        rows = list(table.rows)
        for number in self.number_rows:
            rows[number] = Const, table.nodes[number].dtype
        self.rows = tuple(rows)
        self.key: Hashable = self.rows, table.root
        self.numbers = tuple(float(table.nodes[number].value).hex() for number in self.number_rows)
        """Their digits: as keys, 0.0 equals -0.0 and NaN differs from itself."""

    def with_scalars(self, pattern: Sequence[Any], hints: Mapping[Var, int] = {}) -> Any:
        """Return the graph, with each variable of ``pattern`` in the place of that number."""
        table, pairs = self.table, zip(self.number_rows, pattern, strict=True)
        nodes = {k: _as(each, table.nodes[k].dtype) for k, each in pairs if isinstance(each, Var)}
        for size, hint in hints.items():
            own = nodes[table.number(size)] = Var(size.name, size.dtype, size.role)  # type: ignore[index]
            vars(own)["hint"] = hint
        return table.rebuilt(nodes)


def scalar(number: int) -> Var:
    return Var(f"number{number or ''}", "float64", Role.SCALAR)


def _as(variable: Var, dtype: str) -> Expr:
    if dtype in HALVES:  # Such a constant keeps float32's precision.
        return Cast(dtype, Cast("float32", variable))
    return variable if dtype == variable.dtype else Cast(dtype, variable)


def _is_number(node: Any) -> bool:
    return (
        type(node) is Const
        and node.dtype != BOOL
        and (node.dtype in FLOATS or abs(node.value) < _LARGEST_EXACT)
    )


def _pinned(nodes: Sequence[Any]) -> Iterator[Expr]:
    structural: list[Any] = []
    integral: list[Expr] = []
    for node in nodes:
        match node:
            case Read() | Checked():
                structural += node.operands
            case Axis():
                structural += node.dom
            case Reducer():
                structural += (*node.results, *node.identities)
            case Binary("<<" | ">>", _, count):
                structural.append(count)
            case Expr(operands=operands) if not node.has & Has.READ:
                yield from (each for each in operands if each.dtype not in FLOATS)
            case Operation():
                structural += (*node.shape, *(each.condition for each in node.conditions))
                # A comparison with an integer may be why an index that comes from data needs no check.
                indices = (index for read in node.reads for index in read.indices)
                if not isinstance(node, ComputeOp) or any(
                    each.has & Has.READ and type(each) is not Checked for each in indices
                ):
                    integral += node.expressions
    yield from post_order(each for each in structural if isinstance(each, Expr))
    yield from (each for each in post_order(integral) if each.dtype not in FLOATS)
