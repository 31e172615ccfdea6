"""A traced graph as a JAX function. Its derivatives and its batches are such functions in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from tedsl.autodiff.graphs import Table
from tedsl.driver import transforms
from tedsl.driver.calls import Array, Constant, Convention, Described, constant_key, function_name
from tedsl.driver.pytree import flatten, unflatten
from tedsl.driver.specialise import Specialiser
from tedsl.driver.tracing import Graph, own_stages
from tedsl.errors import DTypeError
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Expr
from tedsl.jax._handlers import register
from tedsl.lang.tensor import Tensor


def op(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``fn``, which is written with ``tedsl.ops``, as a function for ``jit``, ``grad`` and ``vmap``.

    Arrays become tensors, and other arguments are constants. Called with tedsl tensors, it is just ``fn``.
    """
    if not callable(fn):
        raise DTypeError(f"op takes a Python function on tedsl tensors, not {type(fn).__name__}")
    convention, specialiser = Convention(fn, (), ()), Specialiser(fn, differentiable=True)
    functions: dict[str, _Function] = {}

    @functools.wraps(fn)
    def operator(*args: Any, **keywords: Any) -> Any:
        leaves: list[Any] = []
        structure = flatten((args, keywords), leaves)
        if any(isinstance(each, Tensor | Expr) for each in leaves):
            return fn(*args, **keywords)
        call = convention.sort(*unflatten(structure, [_described(each) for each in leaves]))
        with specialiser.lock:
            traced, captures, _ = specialiser.trace(call, specialiser.state(call))
        graph = _with_jax_types(traced.graph)
        if not graph.outputs:
            return traced.answer.assemble(())
        captured = [jax.numpy.asarray(each) for each in captures.values]
        for own, given in zip(graph.inputs[len(call.inputs) :], captured, strict=True):
            if own.dtype != given.dtype.name:
                message = f"{function_name(fn)} uses an array of {own.dtype}, which JAX would narrow"
                raise DTypeError(f"{message}; pass it as an argument, or convert it to {given.dtype.name}")
        function = functions.setdefault(Table(graph).to_json(), _Function(function_name(fn), graph))
        return traced.answer.assemble(function(*call.inputs, *captured))

    return operator


def _described(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array | np.ndarray):
        array = jax.numpy.asarray(leaf)
        return Described(array, Array(array.dtype.name, array.shape, False))
    return (
        Described(leaf, Constant(constant_key(leaf, []))) if isinstance(leaf, float | np.floating) else leaf
    )


def _with_jax_types(graph: Graph) -> Graph:
    """Unless told otherwise, JAX has no types of 64 bits."""
    names = [jax.dtypes.canonicalize_dtype(jax.numpy.dtype(str(x.dtype))).name for x in graph.outputs]
    pairs = zip(graph.outputs, names, strict=True)
    return graph._replace(outputs=own_stages([x if x.dtype == name else x.astype(name) for x, name in pairs]))


class _Function:
    """Takes an array for each input of ``graph``, and returns a tuple of arrays."""

    def __init__(self, name: str, graph: Graph) -> None:
        self._name, self._graph = name, graph
        self._derived: dict[tuple[Any, ...], _Function] = {}
        first, *others = graph.outputs
        self._is_loss = not others and not first.shape and first.dtype in FLOATS

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        return tuple(self._differentiable(*arrays))

    def _derive(self, transform: Callable[..., Graph], *options: Any) -> _Function:
        key = transform, *options
        if key not in self._derived:
            self._derived[key] = _Function(self._name, transform(self._graph, *options))
        return self._derived[key]

    @cached_property
    def _symbol(self) -> str:
        return register(self._name, self._graph)

    @cached_property
    def _batchable(self) -> Callable[..., Any]:
        results = [jax.ShapeDtypeStruct(x.shape, jax.numpy.dtype(str(x.dtype))) for x in self._graph.outputs]

        @jax.custom_batching.custom_vmap
        def launch(*arrays: Any) -> tuple[Any, ...]:
            return tuple(jax.ffi.ffi_call(self._symbol, results)(*arrays))

        @launch.def_vmap
        def _batch(size: int, is_batched: Sequence[bool], *arrays: Any) -> Any:
            positions = tuple(k for k, each in enumerate(is_batched) if each)
            return self._derive(transforms.batched, positions, size)._batchable(*arrays), (True,) * len(
                results
            )

        return launch

    @cached_property
    def _differentiable(self) -> Callable[..., Any]:
        function = jax.custom_vjp(lambda *arrays: self._batchable(*arrays))
        function.defvjp(self._forward, self._backward, symbolic_zeros=True)
        return function

    def _forward(self, *primals: Any) -> Any:
        """A loss forms its gradients now, unless they are float16, which a loss scale must reach first."""
        arrays = [each.value for each in primals]
        inputs = self._graph.inputs
        wanted = tuple(k for k, each in enumerate(primals) if each.perturbed and inputs[k].dtype in FLOATS)
        if self._is_loss and wanted and all(inputs[k].dtype != "float16" for k in wanted):
            loss, *gradients = self._derive(transforms.with_gradients, wanted)(*arrays)
            return (loss,), (dict(zip(wanted, gradients, strict=True)), None)
        return self(*arrays), (dict.fromkeys(wanted), arrays)

    def _backward(self, saved: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
        gradients, arrays = saved
        heads = tuple(
            k
            for k, each in enumerate(upstream)
            if not isinstance(each, SymbolicZero) and self._graph.outputs[k].dtype in FLOATS
        )
        if not heads or not gradients:
            gradients = {}
        elif arrays is None:
            gradients = {k: (each * upstream[0]).astype(each.dtype) for k, each in gradients.items()}
        else:
            pullback = self._derive(transforms.pullback, tuple(gradients), heads)
            gradients = dict(zip(gradients, pullback(*arrays, *(upstream[k] for k in heads)), strict=True))
        return tuple(map(gradients.get, range(len(self._graph.inputs))))
