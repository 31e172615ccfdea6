"""Share a kernel between graphs that differ only in integers for which no trace can be given a variable.

A captured integer that is an extent or an index is one. The graphs are compared as tables, and the latest is
built again with size variables. With this call's values put in, it is that graph, so it needs no other proof.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from tedsl.autodiff.graphs import Row, Table
from tedsl.driver.numbers import Skeleton
from tedsl.driver.tracing import Graph
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Const, Expr, Var
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import substitute
from tedsl.lang.accesses import guard_accesses
from tedsl.lang.declare import size_var
from tedsl.lang.tensor import ComputeOp, Operation, SizeCondition, Tensor

History = tuple[int, ...]
"""The values that one integer has had."""


class Outline:
    """A skeleton apart from its integers of 2 or more in size, and its inputs' extents if those may vary."""

    def __init__(self, graph: Graph, skeleton: Skeleton, varies_inputs: bool) -> None:
        self._table: Table = skeleton.table
        self._inputs = {each.op for each in graph.inputs if isinstance(each, Tensor)}
        self._places: list[tuple[int, int | None]] = []
        """The row of each integer, and its axis if that is an operation's."""
        values, rows, numbers = [], list(skeleton.rows), set(skeleton.number_rows)
        for number, node in enumerate(self._table.nodes):
            if type(node) is Const and node.dtype == "int64" and number not in numbers:
                if abs(node.value) > 1:
                    rows[number] = Const, node.value > 0
                    self._places.append((number, None))
                    values.append(int(node.value))
            elif isinstance(node, Operation):
                fixed = node in self._inputs and not varies_inputs
                axes = [k for k, n in enumerate(node.shape) if type(n) is int and n > 1 and not fixed]
                rows[number] = _without_messages(self._with_extents(number, dict.fromkeys(axes)))
                self._places += [(number, axis) for axis in axes]
                values += [int(node.shape[axis]) for axis in axes]
        self.key: Hashable = tuple(rows), self._table.root
        self.values = tuple(values)

    def generalised(
        self, seen: Sequence[Sequence[int]], sizes: Mapping[Var, int]
    ) -> tuple[Graph, dict[Var, int]]:
        """Return the graph with a size for what varies in ``seen``, whose last is this, and all its sizes."""
        histories: list[History] = list(zip(*seen, strict=True))
        of_inputs = {
            history: None
            for (number, _), history in zip(self._places, histories, strict=True)
            if self._table.nodes[number] in self._inputs and len(set(history)) > 1
        }
        variables = {history: size_var(f"extent{k or ''}") for k, history in enumerate(of_inputs)}
        bound = len(variables)
        # The least serves as the variable, so that the others are its multiples, as `2 * k + 1` is.
        varying = sorted({each for each in histories if len(set(each)) > 1}, key=_spread)
        formulas = {history: _formula(history, variables) for history in varying}
        rows, nodes, extents = list(self._table.rows), dict[int, Any](), dict[int, dict[int, Any]]()
        for (number, axis), history in zip(self._places, histories, strict=True):
            if history in formulas and axis is None:
                nodes[number] = formulas[history]
            elif history in formulas and axis is not None:
                extents.setdefault(number, {})[axis] = object, formulas[history]
        for number, own in extents.items():
            rows[number] = self._with_extents(number, own)
        graph: Graph = self._table.rebuilt(nodes, rows=rows)
        values = {**sizes, **{variable: history[-1] for history, variable in variables.items()}}
        for op in _operations(graph):
            vars(op)["conditions"] = _conditions(op, values)
        return graph._replace(inputs=(*graph.inputs, *list(variables.values())[bound:])), values

    def _with_extents(self, number: int, extents: Mapping[int, Any]) -> Row:
        kind, name, (container, *shape), *rest = self._table.rows[number]
        return kind, name, (container, *(extents.get(k, each) for k, each in enumerate(shape))), *rest


def _spread(history: History) -> tuple[Any, ...]:
    return max(history) - min(history), history[-1] < 0, history


def _formula(history: History, variables: dict[History, Var]) -> Expr:
    """Return ``a * size + b`` for one of ``variables``, adding one if none fits."""
    if history in variables:
        return variables[history]
    for other, variable in variables.items():
        far = next(k for k, each in enumerate(other) if each != other[0])
        slope = Fraction(history[far] - history[0], other[far] - other[0])
        offset = history[0] - slope * other[0]
        if slope.denominator == 1 and all(
            y == slope * x + offset for x, y in zip(other, history, strict=True)
        ):
            return simplify(variable * int(slope) + int(offset))
    variable = variables[tuple(map(abs, history))] = size_var(f"extent{len(variables) or ''}")
    return variable if history[-1] > 0 else -variable


def _without_messages(row: Row) -> Row:
    def stripped(field: Any) -> Any:
        if type(field) is not tuple:
            return field
        return field[:2] if field[0] is SizeCondition else tuple(map(stripped, field))

    return tuple(map(stripped, row))


def _operations(graph: Graph) -> Iterator[Operation]:
    return (node for node in Table(graph).nodes if isinstance(node, Operation))


def _conditions(op: Operation, values: Mapping[Var, int]) -> tuple[SizeCondition, ...]:
    """Return what the verifier may assume of the sizes. What constants proved is now among that."""
    found = list(op.conditions)
    if isinstance(op, ComputeOp):
        constants = {variable: fold.index(value) for variable, value in values.items()}
        _, needed = guard_accesses(op.body, (*op.axis, *op.reduce_axis), op.name, op.location)
        found += [each for each in needed if simplify(substitute(each.condition, constants)) is TRUE]
    return tuple(each._replace(message=f"{op.name!r} needs {each.condition}") for each in found)
