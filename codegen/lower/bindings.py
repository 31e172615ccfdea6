"""Where each tensor lives: its buffer, and the place of an element in it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tedsl.analysis.footprint import flattened
from tedsl.codegen.lower.placement import Nest, Nests
from tedsl.codegen.lower.storage_folding import window
from tedsl.ir import fold
from tedsl.ir.dtypes import HALVES, working_dtype
from tedsl.ir.expr import ONE, ZERO, Expr, Read
from tedsl.ir.stmt import Buffer
from tedsl.lang.steps import axis_at
from tedsl.lang.tensor import ComputeOp, ScanOp, ScatterOp, SortOp, Tensor


class Binding(NamedTuple):
    """``layout`` has, for each axis of the buffer, the tensor's axis and the first index held.

    The buffer is circular along its axis ``folded``. The tensor's dimensions in ``merged``, given with their
    extents, count as the last of them, flattened.
    """

    buffer: Buffer
    layout: tuple[tuple[int, Expr], ...]
    folded: int | None = None
    merged: tuple[tuple[int, Expr], ...] = ()

    def indices(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        if self.merged:
            dimensions, extents = zip(*self.merged, strict=True)
            flat = flattened([indices[k] for k in dimensions], extents)
            indices = [flat if k == dimensions[-1] else index for k, index in enumerate(indices)]
        held = (indices[axis] - start for axis, start in self.layout)
        return tuple(
            index % self.buffer.shape[k] if k == self.folded else index for k, index in enumerate(held)
        )


def _whole(buffer: Buffer) -> Binding:
    return Binding(buffer, tuple((axis, ZERO) for axis in range(len(buffer.shape))))


def whole_buffer(tensor: Tensor, dtype: str) -> Buffer:
    return Buffer(tensor.name, dtype, tuple(map(fold.index, tensor.shape)))


def _parts(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that share the memory of one that is built up in place, the first written first."""
    match tensor.op:
        case ScanOp(init=init, update=update, state=state):
            return [each[tensor.value_index] for each in (init, update, state)]
        case ScatterOp(base=base):
            return [base]
    return []


class Bindings:
    """``of[tensor]`` lists the places that a tensor is written to. Readers use the first.

    Tensors of a half type are kept in float32, but for those in ``narrow``.
    """

    def __init__(
        self,
        nests: Nests,
        arguments: Sequence[tuple[Tensor, Buffer]],
        narrow: Collection[Tensor],
    ) -> None:
        self._narrow = narrow
        self._keys = {op.keys for op in nests if isinstance(op, SortOp)}
        self.of: dict[Tensor, list[Binding]] = {}
        self.allocations: dict[Nest, list[Buffer]] = {nest: [] for nest in nests.values()}
        for tensor, buffer in arguments:
            self.of.setdefault(tensor, []).append(_whole(buffer))
        self._readers: dict[Tensor, list[tuple[Nest, Read]]] = {}
        for nest in nests.values():
            for read in nest.reads:
                self._readers.setdefault(read.tensor, []).append((nest, read))
        for op, nest in reversed(list(nests.items())):
            for tensor in op.outputs:
                bindings, parts = self.of.setdefault(tensor, []), _parts(tensor)
                # An output of a half type is rounded, and its readers must not see that.
                bindings.sort(key=lambda binding: binding.buffer.dtype in HALVES)
                rounds = bool(bindings) and bindings[0].buffer.dtype in HALVES and tensor not in narrow
                if not bindings or (rounds and (parts or tensor in self._readers)):
                    bindings.insert(0, self._allocate(nest, tensor))
                    first_writer = parts[0].op if parts else op
                    self.allocations[nests[first_writer]].append(bindings[0].buffer)
                for part in parts:
                    self.of.setdefault(part, []).extend(bindings)

    def _allocate(self, nest: Nest, tensor: Tensor) -> Binding:
        stage, dtype = nest.stage, tensor.dtype if tensor in self._narrow else working_dtype(tensor.dtype)
        if not isinstance(stage.op, ComputeOp):
            return self._allocate_in_place(nest, tensor, dtype)
        axes = stage.op.axis
        order = [
            k
            for k in stage.storage_order or range(len(axes))
            if not nest.outer or nest.extents[axes[k]] is not ONE or tensor in self._keys
        ]
        buffer = Buffer(tensor.name, dtype, tuple(nest.extents[axes[k]] for k in order), nest.scope)
        merged = tuple((k, axes[k].extent) for k in nest.merged)
        return Binding(buffer, tuple((k, nest.starts[axes[k]]) for k in order), merged=merged)

    def _allocate_in_place(self, nest: Nest, tensor: Tensor, dtype: str) -> Binding:
        """A scan or a scatter in another stage's loop holds just that iteration's part of its batch."""
        op, folded = nest.stage.op, None
        starts: list[Expr] = [ZERO] * tensor.ndim
        shape = [fold.index(extent) for extent in tensor.shape]
        for dimension in range(tensor.ndim) if nest.outer else ():
            if (axis := axis_at(op, dimension)) is not None:
                starts[dimension], shape[dimension] = nest.starts[axis], nest.extents[axis]
        for dimension, rows in enumerate(
            op.result_axes[:-1] if isinstance(op, SortOp) and nest.outer else ()
        ):
            starts[dimension], shape[dimension] = nest.starts[rows], nest.extents[rows]
        if isinstance(op, ScanOp) and (steps := window(nest, tensor, self._readers)):
            folded, shape[op.dimension] = op.dimension, fold.index(steps)
        return Binding(Buffer(tensor.name, dtype, tuple(shape), nest.scope), tuple(enumerate(starts)), folded)
