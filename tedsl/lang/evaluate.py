"""Evaluate tensor expressions with plain NumPy: the reference that compiled kernels are tested against.

Nothing here is shared with lowering, and nothing is taken on trust: a read that was "proved" to be
inside its tensor is checked all the same.
"""

from __future__ import annotations

import ctypes
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from tedsl.errors import BoundsError, DTypeError, RangeError, ShapeError, located
from tedsl.ir.dtypes import BOOL, FLOATS, INTEGERS, integer_range, numpy_dtype, working_dtype
from tedsl.ir.expr import (
    Axis,
    Binary,
    Call,
    Cast,
    Checked,
    Const,
    Count,
    Expr,
    Has,
    Read,
    Reduce,
    Reducer,
    Select,
    Var,
)
from tedsl.ir.foreign import address_of
from tedsl.ir.functions import FUNCTIONS
from tedsl.ir.walk import post_order
from tedsl.lang.graph import as_operations, topological_order
from tedsl.lang.steps import axis_at, cell_dimensions, members
from tedsl.lang.tensor import (
    ComputeOp,
    Extent,
    ExternOp,
    Operation,
    PlaceholderOp,
    ScanOp,
    ScatterOp,
    SortOp,
    Tensor,
    format_shape,
)

__all__ = ["evaluate"]

_POINTS_AT_ONCE = 2**22

_OPERATORS: dict[str, Any] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "//": np.floor_divide,
    "%": np.remainder, "min": np.minimum, "max": np.maximum, "&": np.bitwise_and, "|": np.bitwise_or,
    "^": np.bitwise_xor, "<<": np.left_shift, ">>": np.right_shift, "<": np.less, "<=": np.less_equal,
    "==": np.equal, "!=": np.not_equal,
}  # fmt: skip

Points = Mapping[Any, Any]
"""The values of variables. Those of axes are arrays that broadcast to a grid."""


def evaluate(outputs: Any, inputs: Mapping[Any, Any] | None = None, *, float64: bool = False) -> Any:
    """Return the value of a tensor as an array, or those of a list of tensors as a list.

    ``inputs`` maps placeholders to arrays, and variables to numbers. A size that is an extent of an
    input is taken from its array. With ``float64``, every float is taken, computed and returned in
    float64, whatever its declared type.
    """
    several = isinstance(outputs, list | tuple)
    tensors = list(outputs) if several else [outputs]
    roots = as_operations(tensors)
    with np.errstate(all="ignore"):
        machine = _Evaluator(float64)
        machine.bind(inputs or {})
        for op in topological_order(roots, _needs):
            machine.run(op)
        results = [machine.stored(machine.arrays[tensor], tensor.dtype) for tensor in tensors]
    return results if several else results[0]


def _needs(op: Operation) -> Sequence[Tensor]:
    if not isinstance(op, ScanOp):
        return op.input_tensors
    cell = members(op.cell)
    inner = {*cell, *(state.op for state in op.state)}
    return [*op.init, *(each for stage in cell for each in stage.input_tensors if each.op not in inner)]


class _Evaluator:
    def __init__(self, float64: bool) -> None:
        self.float64 = float64
        self.scalars: dict[Any, Any] = {}
        self.arrays: MutableMapping[Tensor, Any] = {}

    def held(self, dtype: str) -> np.dtype[Any]:
        return np.dtype("float64" if self.float64 and dtype in FLOATS else working_dtype(dtype))

    def stored(self, array: Any, dtype: str) -> Any:
        return np.array(array, dtype=self.held(dtype) if self.float64 else numpy_dtype(dtype))

    def bind(self, inputs: Mapping[Any, Any]) -> None:
        for key, given in inputs.items():
            if not isinstance(key, Tensor | Var):
                raise DTypeError(located(f"inputs are keyed by placeholders and variables, not by {key!r}"))
            array = np.asarray(given)
            if key.dtype not in FLOATS and array.size and array.dtype.kind not in "biu":
                raise DTypeError(located(f"{key.name!r} is {key.dtype}, but was given {array.dtype}"))
            array = self.stored(array, key.dtype).astype(self.held(key.dtype), copy=False)
            if isinstance(key, Var):
                self.scalars[key] = array[()]
            else:
                self.arrays[key] = array
        for tensor, array in self.arrays.items():
            for extent, length in zip(tensor.shape, array.shape, strict=False):
                if isinstance(extent, Var):
                    self.scalars.setdefault(extent, np.int64(length))
        for tensor, array in self.arrays.items():
            if array.ndim != tensor.ndim or array.shape != self.shape(tensor.shape):
                wanted = format_shape(tensor.shape)
                raise ShapeError(located(f"{tensor.name!r} has shape {wanted}, but was given {array.shape}"))

    def number(self, value: Extent) -> int:
        return int(self.values([value], {})[0]) if isinstance(value, Expr) else value

    def shape(self, extents: Sequence[Extent]) -> tuple[int, ...]:
        shape = tuple(map(self.number, extents))
        if any(length < 0 for length in shape):
            raise ShapeError(located(f"the shape {format_shape(extents)} comes to {shape} for these inputs"))
        return shape

    def run(self, op: Operation) -> None:
        if all(tensor in self.arrays for tensor in op.outputs):
            return
        if isinstance(op, PlaceholderOp):
            raise ShapeError(located(f"no array was given for the placeholder {op.name!r}"))
        for condition in op.conditions:
            if not self.number(condition.condition):
                error = ShapeError if condition.read is None else BoundsError
                raise error(located(condition.message, op.location))
        self.allocate(op)
        self.fill(op, {})

    def fill(self, op: Operation, only: Mapping[int, range]) -> None:
        """Compute the part of the results that ``only`` selects along some dimensions."""
        axes: dict[Any, range] = {axis_at(op, dimension): chosen for dimension, chosen in only.items()}
        match op:
            case ComputeOp():
                self.compute(op, axes)
            case ScatterOp():
                part = _slices(only)
                self.arrays[op.output(0)][part] = self.arrays[op.base][part]
                self.scatter(op, axes)
            case ScanOp():
                self.scan(op, only)
            case SortOp():
                self.sort(op)
            case ExternOp():
                self.call_outside(op)

    def allocate(self, op: Operation) -> None:
        for tensor in op.outputs:
            self.arrays[tensor] = np.zeros(self.shape(tensor.shape), self.held(tensor.dtype))

    def ranges(self, axes: Sequence[Axis]) -> dict[Axis, range]:
        firsts = [self.number(axis.dom.min) for axis in axes]
        return {
            axis: range(first, first + self.number(axis.extent))
            for axis, first in zip(axes, firsts, strict=True)
        }

    def compute(self, op: ComputeOp, only: Mapping[Axis, range]) -> None:
        for box in _boxes(self.ranges((*op.axis, *op.reduce_axis)) | dict(only), op.axis):
            if op.reduction is None:
                results = self.values(op.body, _grid(box))
            else:
                results = self.reduce(op.reduction, box)
            region = tuple(slice(box[axis].start, box[axis].stop) for axis in op.axis)
            for tensor, result in zip(op.outputs, results, strict=True):
                self.arrays[tensor][region] = result

    def reduce(self, reduction: Reduce, box: Mapping[Axis, range]) -> list[Any]:
        identities = self.values(reduction.reducer.identities, {})
        shape = tuple(map(len, box.values()))
        if 0 in shape:
            return identities
        kept = shape[: len(shape) - len(reduction.axes)]
        points = _grid(box)
        (where,) = self.values([reduction.where], points)
        columns = [
            np.broadcast_to(np.where(where, value, identity), shape).reshape(*kept, -1)
            for value, identity in zip(self.values(reduction.values, points, where), identities, strict=True)
        ]
        # A balanced tree works for any reducer, and keeps long float32 sums accurate.
        while half := columns[0].shape[-1] // 2:
            left = [column[..., :half] for column in columns]
            right = [column[..., half : 2 * half] for column in columns]
            columns = [
                np.concatenate([np.broadcast_to(paired, (*kept, half)), column[..., 2 * half :]], axis=-1)
                for paired, column in zip(self.combine(reduction.reducer, left, right), columns, strict=True)
            ]
        return self.combine(reduction.reducer, identities, [column[..., 0] for column in columns])

    def combine(self, reducer: Reducer, left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
        operands = dict(zip((*reducer.left, *reducer.right), (*left, *right), strict=True))
        return self.values(reducer.results, operands)

    def scatter(self, op: ScatterOp, only: Mapping[Axis, range]) -> None:
        result = self.arrays[op.output(0)]
        axes = (*op.axis, *op.reduce_axis)
        for box in _boxes(self.ranges(axes) | dict(only), axes):
            points, shape = _grid(box), tuple(map(len, box.values()))
            (where,) = self.values([op.where], points)
            value, *indices, _ = self.values(
                [op.value, *op.indices, Read(op.base, op.indices)], points, where
            )
            chosen = np.broadcast_to(where, shape)
            added, *places = (np.broadcast_to(each, shape)[chosen] for each in (value, *indices))
            everywhere = np.zeros(added.shape, np.int64)
            _OPERATORS[op.operator].at(result[None], (everywhere, *places), added)

    def sort(self, op: SortOp) -> None:
        keys, result = self.arrays[op.keys], self.arrays[op.output(0)]
        if op.descending:
            order = keys.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(keys, kind="stable")
        result[...] = order[..., : result.shape[-1]]

    def call_outside(self, op: ExternOp) -> None:
        calls = [call for call in op.calls if call.function.kind == "llvm"]
        if not calls or any(call.function.source is not None for call in calls):
            message = f"{op.name!r} is defined by source code, which only a kernel can run; compare it with"
            raise DTypeError(located(f"{message} a reference of your own", op.location))
        tensors = (*op.operands, *op.outputs)
        arrays = [np.array(self.arrays[each], numpy_dtype(each.dtype), order="C") for each in tensors]
        for call in calls:
            arguments = [
                np.ctypeslib.as_ctypes_type(np.dtype(each.dtype))(
                    np.asarray(self.values([each], {})[0]).item()
                )
                if isinstance(each, Expr)
                else ctypes.c_void_p(arrays[each].ctypes.data)
                for each in call.arguments
            ]
            ctypes.CFUNCTYPE(None, *map(type, arguments))(address_of(call.function.symbol))(*arguments)
        for tensor, array in zip(op.outputs, arrays[len(op.operands) :], strict=True):
            self.arrays[tensor][...] = array

    def scan(self, op: ScanOp, only: Mapping[int, range]) -> None:
        later = self.ranges([op.scan_axis])[op.scan_axis]
        results = [self.arrays[tensor] for tensor in op.outputs]
        first = _slices({**only, op.dimension: range(later.start)})
        for result, init in zip(results, op.init, strict=True):
            result[first] = self.arrays[init][first]
        outside = self.arrays
        self.arrays = ChainMap(dict(zip(op.state, results, strict=True)), outside)
        for stage in op.cell:
            self.allocate(stage)
        places = {dimension: cell_dimensions(op, dimension) for dimension in (*only, op.dimension)}
        for time in later:
            now = {**only, op.dimension: range(time, time + 1)}
            for stage in op.cell:
                self.fill(stage, {places[dimension][stage]: chosen for dimension, chosen in now.items()})
            for result, update in zip(results, op.update, strict=True):
                result[_slices(now)] = self.arrays[update][_slices(now)]
        self.arrays = outside

    def values(self, roots: Sequence[Expr], points: Points, where: Any = np.True_) -> list[Any]:
        """Evaluate both sides of every choice, then blame only the bad indices that were really used."""
        order = post_order(roots)
        known: dict[Expr, Any] = {}
        for node in order:
            known[node] = self.apply(node, [known[operand] for operand in node.operands], points)
        used = dict.fromkeys(roots, where)
        for node in reversed(order):
            if not node.has & (Has.READ | Has.CHECKED):
                continue
            masks = [used[node]] * len(node.operands)
            if isinstance(node, Select):
                masks[1:] = used[node] & known[node.condition], used[node] & ~known[node.condition]
            for operand, mask in zip(node.operands, masks, strict=True):
                used[operand] = used[operand] | mask if operand in used else mask
        for node in order:
            if isinstance(node, Read | Checked):
                self.check(node, [known[operand] for operand in node.operands], used[node])
        return [known[root] for root in roots]

    def check(self, node: Read | Checked, operands: Sequence[Any], used: Any) -> None:
        if isinstance(node, Checked):
            if found := _first_outside(used, *operands):
                index, extent, *position = found
                site = node.site
                message = (
                    f"{site.holder}[{', '.join(map(str, position))}] gives the index {index}, "
                    f"but axis {site.axis} of {site.tensor!r} has length {extent}"
                )
                if site.requirement:
                    holder = f"{site.holder!r}{position or ''}"
                    raise RangeError(located(f"{site.requirement}, but {holder} is not", site.location))
                raise BoundsError(located(message, site.location))
            return
        shape = self.arrays[node.tensor].shape
        for index, extent in zip(operands, shape, strict=True):
            if found := _first_outside(used, index, extent, *operands):
                message = (
                    f"{node} reads the element at {found[2:]}, but {node.tensor.name!r} has shape {shape}"
                )
                raise BoundsError(located(message))

    def apply(self, node: Expr, operands: Sequence[Any], points: Points) -> Any:
        held = self.held(node.dtype)
        match node:
            case Const(value):
                return held.type(value)
            case Var() if node in points:
                return points[node]
            case Var() if node in self.scalars:
                return self.scalars[node]
            case Count(axis=axis, test=test):
                rows = np.arange(self.number(axis.extent))
                self.scalars[node] = np.broadcast_to(self.values([test], {axis: rows})[0], rows.shape).sum()
                return self.scalars[node]
            case Var(name):
                raise ShapeError(located(f"no value was given for the variable {name!r}"))
            case Read(tensor):
                array = self.arrays[tensor]
                if not array.size:
                    return held.type(0)
                pairs = zip(operands, array.shape, strict=True)
                return array[tuple(np.minimum(np.maximum(index, 0), length - 1) for index, length in pairs)]
            case Checked():
                return np.where((operands[0] >= 0) & (operands[0] < operands[1]), operands[0], 0)
            case Select():
                return np.where(*operands)
            case Binary(operator):
                return _OPERATORS[operator](*operands)
            case Cast(dtype, value) if dtype in INTEGERS and value.dtype in FLOATS:
                return _saturate(operands[0], dtype)
            case Cast(dtype):
                return operands[0] != 0 if dtype == BOOL else np.asarray(operands[0]).astype(held)
            case Call("round_to_storage"):
                return self.stored(operands[0], node.dtype).astype(held)
            case Call(name):
                if node.dtype in FLOATS:
                    operands = [np.asarray(operand, np.float64) for operand in operands]
                return np.asarray(FUNCTIONS[name].reference(*operands)).astype(held)
        raise DTypeError(located(f"a tensor expression cannot hold a {type(node).__name__}"))


def _boxes(whole: dict[Axis, range], divisible: Sequence[Axis]) -> Iterator[dict[Axis, range]]:
    """Cut a domain along its longest divisible axis, into parts whose grids fit in memory."""
    if not divisible:
        yield whole
    elif all(whole[axis] for axis in divisible):
        longest = max(divisible, key=lambda axis: len(whole[axis]))
        others = math.prod(len(points) for axis, points in whole.items() if axis is not longest)
        step = max(_POINTS_AT_ONCE // max(others, 1), 1)
        for first in range(0, len(whole[longest]), step):
            yield whole | {longest: whole[longest][first : first + step]}


def _slices(only: Mapping[int, range]) -> tuple[Any, ...]:
    chosen = (only.get(dimension) for dimension in range(max(only, default=-1) + 1))
    return (*(slice(None) if each is None else slice(each.start, each.stop) for each in chosen), ...)


def _grid(box: Mapping[Axis, range]) -> Points:
    lines = (np.arange(each.start, each.stop, dtype=np.int64) for each in box.values())
    return dict(zip(box, np.ix_(*lines), strict=True))


def _first_outside(used: Any, index: Any, extent: Any, *others: Any) -> list[int] | None:
    """Return the index, the extent and ``others`` at the first used point where the index is outside."""
    outside = (index < 0) | (index >= extent)
    if not outside.any() or not (outside & used).any():
        return None
    outside, *arrays = np.broadcast_arrays(outside & used, index, extent, *others)
    return [int(array[outside][0]) for array in arrays]


def _saturate(value: Any, dtype: str) -> Any:
    low, high = integer_range(dtype)
    value = np.asarray(value, np.float64)
    inside = np.where((value > low) & (value < high), value, 0).astype(dtype)
    return np.where(
        value >= high, np.array(high, dtype), np.where(value <= low, np.array(low, dtype), inside)
    )
