"""The rewrite "widen_accumulators": keep in float64 the float32 totals whose rounding would matter.

Lowering already bounds the error of a sum along an axis. What remains are running sums and products, long
products, scatters with many collisions, and a mean that is subtracted from its own terms.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any

from tedsl.autodiff.copying import Copier
from tedsl.autodiff.trees import leaves
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Binary, Const, Expr, Has, Read, Reduce, Select
from tedsl.ir.walk import post_order, reads, rewrite_all, substitute_all
from tedsl.lang import reducers
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.declare import placeholder
from tedsl.lang.graph import topological_order
from tedsl.lang.scan import scan
from tedsl.lang.scatter import scatter_add
from tedsl.lang.tensor import ComputeOp, Operation, ScanOp, ScatterOp, Tensor
from tedsl.rewrite.maxima import formula, reduction_by, unfolded

_WIDE = "float64"
_NARROW = frozenset(FLOATS) - {_WIDE}
_MOST_STEPS = 1024
"""So many roundings in float32 lose at most 3e-5 of a total, and as a rule a hundredth of that."""
_LARGEST_TABLE = 2**20
_MOST_COLLISIONS = 2**14
"""Widening a larger table, with fewer terms than elements, costs more than the scatter. This is its limit."""


def widen_accumulators(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Accumulate in float64, and round each result once."""
    order = topological_order(tensor.op for tensor in outputs)
    steps = {stage for op in order if isinstance(op, ScanOp) for stage in op.cell}
    chosen = {op for op in order if _is_long(op)} | {each for op in order for each in _centring_sums(op)}
    if not chosen - steps:
        return outputs
    widener = _Widener(chosen - steps)
    widener.visit(outputs)
    return list(map(widener.current, outputs))


def _exceeds(count: Expr, limit: int) -> bool:
    return not isinstance(count, Const) or count.value > limit


def _is_long(op: Operation) -> bool:
    if _NARROW.isdisjoint(op.dtypes):
        return False
    if isinstance(op, ScanOp):
        return _exceeds(op.scan_axis.extent, _MOST_STEPS) and _only_accumulates(op)
    if isinstance(op, ScatterOp) and op.operator == "+":
        collisions, size = fold.product(axis.extent for axis in op.reduce_axis), fold.product(op.shape)
        terms = collisions * fold.product(axis.extent for axis in op.axis)
        is_cheap = isinstance(size, Const) and size.value <= max(_LARGEST_TABLE, getattr(terms, "value", 0))
        limit = _MOST_STEPS if is_cheap else _MOST_COLLISIONS
        # A count of visits is only compared with 0.
        return _exceeds(collisions, limit) and op.value is not fold.const(1, op.dtypes[0])
    product = reduction_by("*", op)
    return product is not None and _exceeds(fold.product(axis.extent for axis in product.axes), _MOST_STEPS)


def _only_accumulates(op: ScanOp) -> bool:
    """Whether the floating states are only added to, or only multiplied. One that decays forgets errors."""
    if not all(isinstance(stage, ComputeOp) and stage.reduction is None for stage in op.cell):
        return False
    carried: set[Any] = {state for state in op.state if state.dtype in FLOATS}
    operators = set()
    for stage in op.cell:
        for node in post_order(stage.expressions):
            if isinstance(node, Read) and node.tensor in carried:
                carried.add(node)
            elif not carried.isdisjoint(node.operands):
                carried.add(node)
                if not isinstance(node, Select):
                    operators.add(getattr(node, "operator", None))
        carried.update(
            t for t, value in zip(stage.outputs, stage.expressions, strict=True) if value in carried
        )
    return operators == {"*"} or (bool(operators) and operators <= {"+", "-"})


def _centring_sums(op: Operation) -> Iterator[Operation]:
    """Yield the sum of each ``x - mean(x)``. Its error would be all that is left of equal elements."""
    for node in post_order(op.expressions, lambda node: node.has & Has.READ):
        if isinstance(node, Binary) and node.operator == "-" and node.dtype in _NARROW:
            match unfolded(node.right):
                case Binary("/", total, count) if not count.has & Has.READ:
                    total, element = unfolded(total), unfolded(node.left)
                    reduction = reduction_by("+", total.tensor.op) if isinstance(total, Read) else None
                    if reduction is not None and _is_alike(element, unfolded(reduction.values[0])):
                        yield total.tensor.op  # type: ignore[attr-defined]


def _is_alike(a: Expr, b: Expr) -> bool:
    first, second = ([each.tensor.op for each in reads((value,))] for value in (a, b))
    return type(a) is type(b) and first == second


class _Widener(Copier):
    def __init__(self, chosen: set[Operation]) -> None:
        super().__init__({})
        self._chosen = chosen
        self._rounded: dict[Tensor, Tensor] = {}
        self._wide: dict[Tensor, Tensor] = {}

    def needs(self, op: Operation) -> Sequence[Tensor]:
        return op.input_tensors

    def current(self, value: Any) -> Any:
        found = super().current(value)
        return self._rounded.get(found, found) if isinstance(found, Tensor) else found

    def copy(self, op: Operation) -> Operation:
        copy = super().copy(op)
        if op in self._chosen:
            for tensor, wide in zip(copy.outputs, _widened(copy), strict=True):
                self._rounded[tensor] = rounded = _converted(wide, tensor.dtype)
                self._wide[rounded] = wide
        return copy

    def formulas(self, op: ComputeOp, body: Sequence[Expr]) -> Sequence[Expr]:
        """Divide a wide sum before it is rounded, so that the mean of equal elements is that element."""

        def rule(node: Expr) -> Expr | None:
            match node:
                case Binary("/", total, count) if isinstance(
                    read := _through_copies(total, self._wide), Read
                ):
                    wide = Read(self._wide[read.tensor], read.indices)
                    return fold.cast(wide / fold.cast(count, _WIDE), node.dtype)
            return None

        return rewrite_all(body, rule, lambda node: node.has & Has.DIVISION)


def _through_copies(value: Expr | None, wanted: Container[Tensor]) -> Read | None:
    while isinstance(value, Read) and value.tensor not in wanted:
        value = formula(value)
    return value if isinstance(value, Read) else None


def _converted(tensor: Tensor, dtype: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    axes = spatial_axes(tensor.shape)
    return define(
        axes, (fold.cast(Read(tensor, axes), dtype),), tensor.name, location=tensor.op.location
    ).output(0)


def _widened(op: Operation) -> Sequence[Tensor]:
    if isinstance(op, ScanOp):
        return _widened_scan(op)
    if isinstance(op, ScatterOp):
        axes, value = (*op.axis, *op.reduce_axis), fold.cast(op.value, _WIDE)
        return [scatter_add(op.shape, axes, op.indices, value, op.where, op.name, op.location)]
    assert isinstance(op, ComputeOp) and op.reduction is not None
    old = op.reduction
    reducer = (reducers.sum if old.reducer.operator == "+" else reducers.prod).typed((_WIDE,))
    return _redefined(op, [Reduce(reducer, (fold.cast(old.values[0], _WIDE),), old.axes, old.where, 0)])


def _redefined(op: ComputeOp, body: Sequence[Expr]) -> Sequence[Tensor]:
    axes = spatial_axes(op.shape, [axis.name for axis in op.axis])
    body = substitute_all(body, dict(zip(op.axis, axes, strict=True)))
    return define(axes, body, op.name, location=op.location).outputs


def _widened_scan(op: ScanOp) -> Sequence[Tensor]:
    def wide_type(tensor: Tensor) -> str:
        return _WIDE if tensor.dtype in FLOATS else tensor.dtype

    wide = {state: placeholder(state.shape, wide_type(state), state.name) for state in op.state}

    def rule(node: Expr) -> Expr | None:
        # The operators above a wide element promote their other operands.
        return (
            Read(wide[node.tensor], node.indices) if isinstance(node, Read) and node.tensor in wide else None
        )

    for stage in op.cell:
        assert isinstance(stage, ComputeOp)
        body = rewrite_all(stage.body, rule, lambda node: node.has & Has.READ)
        body = tuple(fold.cast(value, wide_type(t)) for value, t in zip(body, stage.outputs, strict=True))
        wide.update(zip(stage.outputs, _redefined(stage, body), strict=True))
    init = [_converted(each, wide_type(each)) for each in op.init]
    update, state = ([wide[each] for each in tensors] for tensors in (op.update, op.state))
    return leaves(scan(init, update, state, None, op.name, op.tag, op.dimension))
