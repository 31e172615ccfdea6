"""Kernels that read strided inputs in place.

A graph is traced and differentiated for its inputs' logical shapes. Only when it is compiled does a strided
input become a view stage over a contiguous array, as if the function had done the slicing itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tedsl.autodiff.graphs import Table
from tedsl.driver.patterns import values_for
from tedsl.driver.tracing import Graph
from tedsl.errors import ScheduleError, VerificationError
from tedsl.ir.expr import Expr, Var
from tedsl.lang import tag
from tedsl.lang.compute import compute
from tedsl.lang.declare import placeholder, size_var
from tedsl.lang.tensor import Tensor
from tedsl.runtime.kernel import Kernel
from tedsl.runtime.layouts import StorageAxis, is_strided, reach, storage_of
from tedsl.runtime.log import complain

SMALLEST_BYTES = 64 * 1024
"""A smaller array is copied, which takes microseconds, where another kernel would take a compilation."""
_MOST_FAMILIES = 8
_GPU_ALIGNMENT = 16

Layouts = Mapping[int, Sequence[StorageAxis]]
"""By the position of the input."""


@dataclass(eq=False)
class _Family:
    """The layouts that differ only in the extents and offsets of their storage."""

    numbers: list[int | None]
    """Those that the kernel is for. ``None`` stands for one that it takes at each call."""
    compiled: tuple[list[int | None], Kernel | None, list[Var]] | None = None
    """``numbers`` as it was, the kernel if it compiled, and the sizes that follow the inputs."""


@dataclass(eq=False)
class StridedKernels:
    """Those of one graph on one target."""

    graph: Graph
    reads_host_memory: bool
    """Whether the kernels do so directly, and not from a copy on a GPU."""
    build: Callable[[Graph], Kernel]
    _families: dict[Hashable, _Family] = field(default_factory=dict)

    def prepare(self, inputs: Sequence[Any]) -> Callable[[], Any] | None:
        """Return the call for these inputs, or ``None`` to have the graph's own kernel copy the arrays."""
        found = {
            k: own for k, each in enumerate(inputs) if is_worth_it(each) and (own := self._storage(each))
        }
        sizes = self._sizes(inputs) if found else None
        if sizes is None:
            return None
        layouts = {k: [_without_tight_extent(each, inputs[k].shape) for each in found[k][1]] for k in found}
        key = tuple((k, *[(each.axis, each.step, not each.extent) for each in layouts[k]]) for k in layouts)
        numbers = [
            n for axes in layouts.values() for each in axes if each.extent for n in (each.extent, each.offset)
        ]
        if key not in self._families and len(self._families) >= _MOST_FAMILIES:
            return None
        family = self._families.get(key) or self._families.setdefault(key, _Family(self._constants(layouts)))
        wanted = [old if old == new else None for old, new in zip(family.numbers, numbers, strict=True)]
        family.numbers = wanted
        compiled = family.compiled
        if compiled is None or compiled[0] != wanted:
            compiled = family.compiled = wanted, *self._compile(layouts, wanted)
        _, kernel, own_sizes = compiled
        if kernel is None:
            return None
        arrays = [found[k][0] if k in found else each for k, each in enumerate(inputs)]
        varying = [number for number, constant in zip(numbers, wanted, strict=True) if constant is None]
        return functools.partial(kernel, *arrays, *(sizes[each] for each in own_sizes), *varying)

    def _storage(self, array: Any) -> tuple[Any, Sequence[StorageAxis]] | None:
        """Storage that had to be uploaded or aligned would be copied, and it is larger than its slice."""
        on_gpu = getattr(array, "is_cuda", False)
        if on_gpu == self.reads_host_memory:
            return None
        found = storage_of(array)
        return None if found and on_gpu and found[0].data_ptr() % _GPU_ALIGNMENT else found

    def _sizes(self, inputs: Sequence[Any]) -> dict[Var, int] | None:
        """Return the graph's sizes, or ``None`` if the arrays do not fit it."""
        pairs = [
            (own.shape, x.shape)
            for own, x in zip(self.graph.inputs, inputs, strict=True)
            if isinstance(own, Tensor) and hasattr(x, "shape")
        ]
        if any(len(own) != len(given) for own, given in pairs):
            return None
        return values_for(tuple(n for own, _ in pairs for n in own), [n for _, given in pairs for n in given])

    def _constants(self, layouts: Layouts) -> list[int | None]:
        """Where a slice's extent varies, that of its storage will too."""
        numbers: list[int | None] = []
        for k, axes in layouts.items():
            shape = self.graph.inputs[k].shape  # type: ignore[union-attr]
            for axis, _, extent, offset in (each for each in axes if each.extent):
                numbers += [None if axis is not None and isinstance(shape[axis], Var) else extent, offset]
        return numbers

    def _compile(self, layouts: Layouts, numbers: Sequence[int | None]) -> tuple[Kernel | None, list[Var]]:
        graph, own_sizes = _over_storage(self.graph, layouts, numbers)
        try:
            return self.build(graph), own_sizes
        except (ScheduleError, VerificationError) as error:
            cause = str(error).partition("\n")[0]
            complain(f"tedsl is copying a strided input, since reading it in place fails ({cause})")
            return None, []


def is_worth_it(value: Any) -> bool:
    """Tell whether ``value`` is a strided array that is too large to copy."""
    return is_strided(value) and value.nbytes >= SMALLEST_BYTES


def _without_tight_extent(own: StorageAxis, shape: Sequence[int]) -> StorageAxis:
    """An extent of 0 stands for one that follows from the slice's."""
    return own._replace(extent=0) if own.extent == reach(own, shape) else own


def _over_storage(graph: Graph, layouts: Layouts, numbers: Sequence[int | None]) -> tuple[Graph, list[Var]]:
    """Return the graph on the inputs' storage, and the sizes that it can no longer read off its arrays.

    After its inputs it takes those sizes, and then the ``numbers`` that are ``None``.
    """
    remaining = iter(numbers)
    varying: list[Var] = []

    def number(name: str, example: int) -> Any:
        if (constant := next(remaining)) is not None:
            return constant
        varying.append(size_var(f"{name}{len(varying) or ''}"))
        vars(varying[-1])["hint"] = example
        return varying[-1]

    table, inputs, views = Table(graph.outputs), list(graph.inputs), {}
    for k, axes in layouts.items():
        logical: Any = inputs[k]
        placed = [
            each._replace(extent=number("pitch", each.extent), offset=number("offset", each.offset))
            if each.extent
            else each._replace(extent=reach(each, logical.shape))
            for each in axes
        ]
        inputs[k] = storage = placeholder([each.extent for each in placed], logical.dtype, logical.name)
        if (row := table.number(logical.op)) is not None:
            views[row] = _view(storage, placed, logical).op
    known = set(Graph(tuple(inputs), ()).sizes)
    own_sizes = [each for each in graph.sizes if each not in known]
    donated = tuple(each for each in graph.donated if each in set(inputs))
    return Graph((*inputs, *own_sizes, *varying), table.rebuilt(views, share=True), donated), own_sizes


def _view(storage: Tensor, axes: Sequence[StorageAxis], logical: Tensor) -> Tensor:
    def position(own: StorageAxis, indices: Sequence[Expr]) -> Any:
        if own.axis is None:
            return own.offset
        index = indices[own.axis] if own.step > 0 else logical.shape[own.axis] - 1 - indices[own.axis]
        return own.offset + abs(own.step) * index

    view: Tensor = compute(
        logical.shape, lambda *i: storage(*(position(each, i) for each in axes)), logical.name, tag.INJECTIVE
    )
    return view
