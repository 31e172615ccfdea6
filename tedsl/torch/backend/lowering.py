"""From steps to a tensor graph. Writes become new tensors, and a view is read through at each use."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from tedsl import ops
from tedsl.autodiff.controls import Redirect, copy, stop_gradient
from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, FLOATS
from tedsl.ir.expr import Var
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_shape, placeholder, size_var, var
from tedsl.lang.tensor import Shape, Tensor, same_shape
from tedsl.torch.backend import sizes
from tedsl.torch.backend.operators import TABLE
from tedsl.torch.backend.operators.table import Masking, Result, Rule, converted, dtype_name
from tedsl.torch.backend.steps import Kind, Operation, Step, Unsupported, Value


class Lowering:
    def __init__(self, masks: Mapping[sympy.Symbol, Value]) -> None:
        self.variables: dict[sympy.Symbol, Var] = {}
        self.checks: list[Tensor] = []
        """Booleans that must all hold, or PyTorch would have raised."""
        self._sources = masks
        self._masks: dict[sympy.Symbol, Tensor] = {}
        self._contents: dict[Value, Tensor | None] = {}

    def take(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """Return a placeholder for an input, whose axes lie in memory in ``order``."""
        shape, order = self.shape(value), order or range(value.example.ndim)
        name = f"input{len(self._contents)}"  # Not Dynamo's name, so that equal regions share a kernel.
        given = placeholder([shape[axis] for axis in order], dtype_name(value.example.dtype), name)
        self._contents[value] = ops.transpose(given, [order.index(axis) for axis in range(len(shape))])
        return given

    def run(self, step: Step) -> None:
        if step.kind is Kind.VIEW:
            return
        for operation in step.operations:
            if operation.in_place:
                self._write(operation.results[0], self._apply(operation)[0], operation.differentiable)
            elif not operation.results[0].view:
                self._contents.update(zip(operation.results, self._apply(operation), strict=True))
        self._contents.update({each: self.read(each) for each in step.made})

    def read(self, value: Value) -> Tensor:
        if value not in self._contents and value.view:
            found = self._apply(value.view, value)[0]
        else:
            found = self._contents[value]
        if found is None:
            raise Unsupported("it returns an operator's workspace")
        return found

    def _write(self, value: Value, new: Any, is_recorded: bool) -> None:
        """A write that autograd does not record leaves the gradient as it was."""
        while value not in self._contents and (view := value.view):
            put = rule_for(view).put
            if put is None or self._count(value) is not None:
                raise Unsupported(f"it writes through a view made by {view.name}")
            (base, *args), kwargs = self._arguments(view)
            new, value = put(base, new, *args, **kwargs), view.args[0]
        if not is_recorded and new.dtype in FLOATS:
            new = copy(new, Redirect(self._contents[value]))
        self._contents[value] = new

    def _apply(self, operation: Operation, only: Value | None = None) -> list[Any]:
        """Return the operation's results, or ``only`` one of its views."""
        rule, first = rule_for(operation), only or operation.results[0]
        args, kwargs = self._arguments(operation)
        position = operation.results.index(first)
        out = Result(self.shape(first), dtype_name(first.example.dtype), position, self.checks)
        count = self._follow_mask(operation, rule, out)
        returned = rule.lower(out, *args, **kwargs)
        if rule.masking is Masking.SELECTS and count is not None:
            self._masks.setdefault(count, out.mask)
        pairs = zip(
            returned if isinstance(returned, tuple) else (returned,),
            [first, *operation.results[1:]],
            strict=False,
        )
        results = [None if x is None else self._conformed(x, value) for x, value in pairs]
        return results if operation.differentiable else stop_gradient(results)

    def _conformed(self, result: Any, value: Value) -> Tensor:
        """Give a result PyTorch's dtype, and PyTorch's spelling of its shape."""
        shape, result = self.shape(value), converted(result, dtype_name(value.example.dtype))
        if not isinstance(result, Tensor):
            return ops.full(shape, result)
        if same_shape(result.shape, shape):
            return result
        pairs = zip(result.shape, shape, strict=True)
        if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
            raise Unsupported(f"its shape came out as {result.shape}, not {shape}")
        return compute(shape, result, result.name)

    def _arguments(self, operation: Operation) -> Any:
        def lowered(argument: Any) -> Any:
            if isinstance(argument, Value):
                return self.read(argument)
            if not isinstance(argument, sizes.SYMBOLIC):
                return argument
            if sizes.symbols_in([argument]) & self._sources.keys():
                raise Unsupported("it needs the number of elements that a mask selects")
            return self._number(argument)

        return pytree.tree_map(lowered, (operation.args, operation.kwargs))

    def shape(self, value: Value) -> Shape:
        """What a mask selects keeps the mask's whole length, and is masked where it is reduced."""
        return as_shape([self._number(each) for each in value.example.shape], "a tensor")

    def _number(self, number: Any) -> Any:
        def symbol(name: sympy.Symbol) -> Any:
            if name in self._sources:
                return self._number(math.prod(self._sources[name].example.shape))
            if name not in self.variables:
                self.variables[name] = _variable(name, number.node.shape_env, len(self.variables))
            return self.variables[name]

        return sizes.evaluate(sizes.expression(number), symbol, fold.minimum, fold.maximum)

    def _count(self, value: Value) -> sympy.Symbol | None:
        """Return the size of the first axis, if that is the count of a mask."""
        shape = value.example.shape
        if not sizes.symbols_in(shape) & self._sources.keys():
            return None
        first = sizes.expression(shape[0])
        if first not in self._sources or sizes.symbols_in(shape[1:]) & self._sources.keys():
            raise Unsupported("it rearranges the elements that a mask selects")
        return first

    def _follow_mask(self, operation: Operation, rule: Rule, out: Result) -> sympy.Symbol | None:
        """Refuse an operation that would mix the rows that a mask drops with those that it keeps."""
        masked = [each for each in operation.operands if self._count(each) is not None]
        counts = {self._count(each) for each in (*masked, *operation.results)} - {None}
        if not counts:
            return None
        count, *others = counts
        result = operation.results[0]
        if rule.masking is Masking.SELECTS and not masked:
            return count
        if rule.masking is Masking.ALONG:
            given = inspect.signature(rule.lower).bind(out, *operation.args, **operation.kwargs)
            given.apply_defaults()
            rank, dims = masked[0].example.ndim, given.arguments["dim"]
            dims = [dims] if isinstance(dims, int) else dims or [0]
            rank = max(rank, result.example.ndim)
            fits = masked == operation.operands and all(dim % rank for dim in dims)
        else:
            fits = rule.masking is Masking.REDUCES or (
                rule.masking is Masking.ELEMENTWISE and all(x.example.ndim == len(out.shape) for x in masked)
            )
        if others or not fits:
            raise Unsupported("it takes the elements that a mask selects")
        # A step that is checked alone has not seen the selection.
        out.mask = self._masks.get(count, placeholder(self.shape([*masked, result][0])[:1], "bool"))
        out.mask_matches = self._sources[count] in operation.operands
        out.masked = [self._count(each) is not None for each in operation.operands]
        return count


def _variable(symbol: sympy.Symbol, shape_env: Any, number: int) -> Var:
    """Variables are numbered, so that equal layers of a model have equal graphs, and share their kernels."""
    if not symbol.is_integer:
        return var(f"number{number}", "float64")
    if shape_env.is_unbacked_symint(symbol):
        raise Unsupported("one of its sizes depends on data")
    if shape_env.var_to_range[symbol].lower < 0:
        raise Unsupported("it takes an integer that varies and may be negative")
    return size_var(f"size{number}")


def rule_for(operation: Operation) -> Rule:
    if operation.name not in TABLE:
        raise Unsupported(f"tedsl has no {operation.name.partition('.')[0]}")
    return TABLE[operation.name]


def check(step: Step, masks: Mapping[sympy.Symbol, Value]) -> None:
    """Raise ``Unsupported`` unless ``step`` can be lowered."""
    for operation in step.operations:
        rule_for(operation)
    _check_tensors(step.tensors)
    if step.kind is Kind.COMPUTE and any(sizes.memory_order(each.example) is None for each in step.made):
        raise Unsupported("its result has gaps in memory")
    for value in step.written:
        recorded = value.example.requires_grad or value.owner.example.requires_grad
        if recorded and value.detached and step.grad_enabled:
            raise Unsupported("it writes to a detached view")
    lowering = Lowering(masks)
    try:
        for value in step.operands:
            lowering.take(value.owner if value in step.written else value)
        lowering.run(step)
        for value in step.made:
            lowering.read(value)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"tedsl does not take these arguments ({type(error).__name__}: {error})") from error
    if lowering.checks and next(step.tensors).is_cuda:
        raise Unsupported("checking its values would wait for the GPU")


def _check_tensors(tensors: Iterable[torch.Tensor]) -> None:
    devices = set()
    for each in tensors:
        devices.add(each.device)
        if dtype_name(each.dtype) not in BITS or each.layout is not torch.strided or each.is_neg():
            raise Unsupported(f"no kernel reads a {each.layout} tensor of {each.dtype}")
        if 0 in map(sizes.hint, each.shape):
            raise Unsupported("one of its tensors is empty")
    if len(devices) > 1 or devices.pop().type not in ("cpu", "cuda"):
        raise Unsupported("its tensors are not all on the CPU or on one CUDA device")
