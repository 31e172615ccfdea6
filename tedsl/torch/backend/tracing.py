"""Find the ATen operators behind each call in a Dynamo graph.

Each call is run alone, on fake tensors, and stays in the graph as it was written. So whatever is not
understood here runs exactly as in eager PyTorch.
"""

from __future__ import annotations

import contextlib
import math
import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tedsl.torch.backend.sizes import SYMBOLIC, can_evaluate, expression, same_sizes, symbols_in
from tedsl.torch.backend.steps import (
    Kind,
    Operation,
    Step,
    TracedGraph,
    Unsupported,
    Value,
    autocast_state,
    values_in,
)

aten = torch.ops.aten

_WHOLE = {
    torch.nn.functional.one_hot: "one_hot.default",
    torch.nn.functional.interpolate: "interpolate.default",
}
"""Taken whole: on fake tensors, the first loses its check of the labels, and the second its structure."""
_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator", "builtins")
_SIZE_QUERIES = ("size", "numel", "nelement", "stride", "getattr", "sym_size", "sym_numel", "sym_stride")
_SIZE_ARITHMETIC = (
    "sym_min",
    "sym_max",
    "sym_float",
    "sym_int",
    "sym_sum",
    "sym_not",
    "Size",
    "broadcast_shapes",
)
_CHANGE_METADATA = (
    "set_", "resize_", "resize_as_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_",
    "swapaxes_", "swapdims_", "detach_", "requires_grad_",
)  # fmt: skip
_IN_PLACE_OPERATORS = (
    "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift setitem"
)
_AUTOCAST = (torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast)
_HARMLESS = (
    "_log_api_usage_once", "_assert_scalar", "_assert", "_check", "_check_is_size", "_assert_async",
    "_are_functorch_transforms_active",
)  # fmt: skip
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


class _DependsOnData(Unsupported):
    pass


def trace(module: torch.fx.GraphModule) -> TracedGraph:
    """Raise ``Unsupported`` if the graph enters a mode, such as ``vmap``, that changes what calls mean."""
    tracer = _Tracer(module)
    with tracer.modes, torch.set_grad_enabled(torch.is_grad_enabled()):
        for node in module.graph.nodes:
            tracer.visit(node)
    return tracer.graph


def _name(node: Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0]


def _example(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def _is_number(example: Any) -> bool:
    parts = example if isinstance(example, tuple) else (example,)
    return all(isinstance(each, (int, float, *SYMBOLIC)) for each in parts)


def _is_arithmetic(node: Node) -> bool:
    """Whether the node only reads sizes, or computes on numbers."""
    if node.op not in ("call_function", "call_method") or not _is_number(_example(node)):
        return False
    if _name(node) in (*_SIZE_QUERIES, *_SIZE_ARITHMETIC):
        return True
    is_operator = getattr(node.target, "__module__", None) in ("_operator", "math")
    return is_operator and all(_is_number(_example(each)) for each in node.all_input_nodes)


def _is_pytorchs(node: Node) -> bool:
    """Whether the target is one of PyTorch's functions, which do nothing but call operators."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith("aten.")
    if node.op == "call_method":
        return isinstance(_example(node.args[0]), torch.Tensor)
    home = getattr(target, "__module__", None) or ""
    is_builtin = home in ("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")
    is_dispatcher = home == "torch._jit_internal"  # As for max_pool2d, which chooses between two functions.
    return node.op == "call_function" and (home in _MODULES or is_builtin or is_dispatcher)


def _may_write(node: Node) -> bool:
    name = _name(node)
    in_place = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_")
    return in_place or name.strip("_") in _IN_PLACE_OPERATORS.split() or "out" in node.kwargs


def _holds_by_construction(node: Node) -> bool:
    """Whether this is Dynamo's assertion that a mask selects between none and all of a tensor."""
    if _name(node) != "_assert_scalar" or not isinstance(test := node.args[0], Node) or len(test.args) != 2:
        return False
    size, bound = test.args
    if not isinstance(size, Node) or _name(size) != "sym_size":
        return False
    if test.target is operator.ge:
        return bound == 0
    selection: Any = size.args[0]
    mask: Any = _example(selection.args[1]) if selection.target is operator.getitem else None
    is_mask = isinstance(mask, torch.Tensor) and mask.dtype is torch.bool and size.args[1] == 0
    return test.target is operator.le and is_mask and same_sizes([_example(bound)], [math.prod(mask.shape)])


class _Tracer:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.graph = TracedGraph(module, [], {}, {})
        self.modes = contextlib.ExitStack()
        self._autocasts: dict[Node, contextlib.ExitStack] = {}
        self._bound: set[Any] = set()
        nodes = list(module.graph.nodes)
        # An example shows a tensor as it is at the end of the graph, and so misleads if that has changed.
        changed = [each.args[0] for each in nodes if _name(each) in _CHANGE_METADATA and each.args]
        changed += [each.kwargs["out"] for each in nodes if "out" in each.kwargs]
        self._changed = {id(_example(each)) for each in pytree.tree_leaves(changed)}
        self._dead: set[Node] = set()
        for node in reversed(nodes):
            # Dynamo gives no example for a constant shape, and does not use the node that made it.
            is_size = _is_arithmetic(node) or (_example(node) is None and _name(node) in _SIZE_ARITHMETIC)
            if _holds_by_construction(node) or (is_size and self._dead.issuperset(node.users)):
                self._dead.add(node)

    def visit(self, node: Node) -> None:
        results, example = self.graph.results, _example(node)
        if node in self._dead:
            return
        if node.target is torch._C._set_grad_enabled:
            torch._C._set_grad_enabled(*node.args)
            return
        if _is_arithmetic(node) and self._can_evaluate(example):
            results[node] = example
            return
        if node.target is operator.getitem and isinstance(whole := results.get(node.args[0]), tuple | list):
            index = node.args[1]
            if isinstance(index, int) and isinstance(whole[index], Value):
                results[node] = whole[index]
                return
        operands = list(dict.fromkeys(values_in([results.get(each) for each in node.all_input_nodes])))
        step = Step(node, len(self.graph.steps), operands, torch.is_grad_enabled(), autocast_state())
        self._classify(step)
        if step.kind in (Kind.PURE, Kind.BARRIER):
            step.result = pytree.tree_map_only(torch.Tensor, lambda each: Value(each, step), example)
            if isinstance(example, SYMBOLIC) and expression(example).is_Symbol:
                self._bound.add(expression(example))
        results[node] = step.result
        if step.operations or step.kind is not Kind.VIEW:
            self.graph.steps.append(step)

    def _can_evaluate(self, example: Any) -> bool:
        parts = example if isinstance(example, tuple) else (example,)
        symbolic = [each for each in parts if isinstance(each, SYMBOLIC)]
        return symbols_in(parts) <= self._bound and all(map(can_evaluate, symbolic))

    def _classify(self, step: Step) -> None:
        node = step.node
        if node.op in ("placeholder", "get_attr") or _is_arithmetic(node):
            step.kind = Kind.PURE
        elif node.target in _AUTOCAST:
            self._switch_autocast(node)
        elif (
            _name(node) in _HARMLESS
            or (node.target is operator.getitem and not _is_indexing(node))
            or (not step.operands and _name(node).startswith(("is_", "get_")))
        ):
            step.kind = Kind.PURE
        elif node.op != "output":
            tensors = pytree.tree_leaves(_example(node))
            if not step.operands and not any(isinstance(each, torch.Tensor) for each in tensors):
                raise Unsupported(f"it calls {step.name}, which may change the meaning of other calls")
            try:
                self._record(step)
            except Exception as error:
                step.operations, step.written = [], []
                is_pure = isinstance(error, _DependsOnData) and not _may_write(node)
                step.kind = Kind.PURE if is_pure else step.kind
                step.reason = str(error) if isinstance(error, Unsupported) else "it could not be traced"

    def _switch_autocast(self, node: Node) -> None:
        if node.target is _AUTOCAST[0]:
            self._autocasts[node] = self.modes.enter_context(contextlib.ExitStack())
            self._autocasts[node].enter_context(torch.autocast(*node.args))
        elif node.args[0] in self._autocasts:
            self._autocasts[node.args[0]].close()
        else:
            raise Unsupported("it leaves an autocast region that it did not enter")

    def _record(self, step: Step) -> None:
        """Fill in the step. Once it is known to write nothing, it is ``PURE`` even if this raises."""
        node, example = step.node, _example(step.node)
        tensors = [each for each in pytree.tree_leaves(example) if isinstance(each, torch.Tensor)]
        given = [each.example for each in step.operands]
        if not _is_pytorchs(node) or any(_example(each) is None for each in node.all_input_nodes):
            raise Unsupported("it is not one of PyTorch's operators")
        if any(id(each) in self._changed for each in (*given, *tensors)):
            is_simple = (
                node.op == "call_method"
                or node.target.__module__ == "_operator"
                or node.target is torch.where
            )
            if _name(node) in _CHANGE_METADATA or (is_simple and not _may_write(node)):
                step.kind = Kind.PURE
            raise Unsupported("the shape, the storage or the history of its tensor is changed in place")
        if any(type(each) is not FakeTensor for each in (*given, *tensors)) or not (given or tensors):
            raise Unsupported("it takes a subclass of torch.Tensor")
        if node.target == "fill_diagonal_":  # It would write through as_strided.
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self.graph.results.__getitem__)
            step.result, step.written, step.kind = args[0], [args[0]], Kind.COMPUTE
            name = "fill_diagonal.default"
            step.operations = [Operation(name, args, dict(kwargs), [args[0]], step.grad_enabled, True)]
            return
        if node.target in _WHOLE:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self.graph.results.__getitem__)
            step.result, step.kind = Value(example, step), Kind.COMPUTE
            whole = Operation(_WHOLE[node.target], args, dict(kwargs), [step.result], step.grad_enabled)
            step.operations = [whole]
            return

        is_symbolic = symbols_in(n for each in (*given, *tensors) for n in each.shape)
        dispatcher = enable_python_dispatcher() if is_symbolic else contextlib.nullcontext()
        with (given or tensors)[0].fake_mode, dispatcher:
            stand_ins = {each: each.example.detach() for each in step.operands}
            recorder = _Recorder(step, stand_ins, example, self.graph.masks)

            def argument(source: Node) -> Any:
                result = self.graph.results[source]
                return pytree.tree_map_only(Value, stand_ins.get, result) if values_in(result) else result

            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), argument)
            with recorder:
                returned = call(node, args, kwargs)
        if not step.written and not _may_write(node) and tensors and not recorder.hides_writes:
            step.kind = Kind.PURE
        if recorder.problem:
            raise Unsupported(recorder.problem)
        step.result = recorder.result(returned, example)
        _classify_results(step)


def _is_indexing(node: Node) -> bool:
    return isinstance(_example(node.args[0]), torch.Tensor)


def call(node: Node, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _classify_results(step: Step) -> None:
    """Tell views from new tensors. Each of those must have a storage to itself."""

    def origin(value: Value) -> Value:
        while value.step is step and value.view:
            value = value.view.args[0]
        return value

    if not step.operations and (_may_write(step.node) or not values_in(step.result)):
        raise Unsupported("it calls no operator")
    origins = [origin(each) for each in step.made]
    is_view = all(each.view for operation in step.operations for each in operation.results)
    if is_view and not step.written:
        for value, parent in zip(step.made, origins, strict=True):
            value.parent = parent
    elif len(set(origins)) < len(origins) or any(each.step is not step for each in origins):
        raise Unsupported("its results share memory")
    else:
        step.allocates = True
        for value in step.made:
            value.detached = False
    step.written = [each for each in map(origin, step.written) if each.step is not step]
    step.kind = Kind.VIEW if is_view and not step.written else Kind.COMPUTE


class _Recorder(TorchDispatchMode):
    def __init__(
        self, step: Step, stand_ins: dict[Value, Any], example: Any, masks: dict[Any, Value]
    ) -> None:
        super().__init__()
        self._step, self._example, self._masks = step, example, masks
        self._known = {id(tensor): (tensor, value) for value, tensor in stand_ins.items()}
        self.problem, self.hides_writes = "", False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, step = kwargs or {}, self._step
        returned = self._run(function, args, kwargs)
        schema, name = function._schema, function.__name__
        tensors = [each for each in pytree.tree_leaves(returned) if isinstance(each, torch.Tensor)]
        if not tensors and not schema.is_mutable:
            return returned
        if function is aten.empty.memory_format and same_sizes(returned.shape, [0]):
            return returned  # A workspace that a composite operator makes and never uses.
        # Batch normalisation updates its running statistics without declaring so.
        if "batch_norm" in name and any(isinstance(each, torch.Tensor) for each in args[3:5]):
            self.problem, self.hides_writes = "it may update running statistics", True
        self.hides_writes |= function.namespace != "aten" or schema.is_mutable
        # That is also how a custom gradient would look from here. This one only clamps its norms.
        if torch.is_grad_enabled() != step.grad_enabled and step.name != "cosine_similarity":
            self.problem = "it switches gradients on or off"
        if function is aten.lift_fresh.default:
            args = (args[0].constant if isinstance(args[0], FakeTensor) else args[0],)
        else:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._value, (args, kwargs))
        differentiable = torch.is_grad_enabled() and function is not aten.detach.default
        operation = Operation(name.replace("_.", "."), tuple(args), kwargs, [], differentiable)
        step.operations.append(operation)
        if schema.is_mutable:
            if [each.is_write for each in schema.arguments].count(True) > 1 or "_." not in name:
                self.problem = "it writes to another argument than its first"
            operation.in_place, operation.results = True, list(args[:1])
            step.written += values_in(args[:1])
            return returned
        is_view = (function.is_view and name != "lift_fresh.default") or name == "_unsafe_view.default"
        for tensor in tensors:
            value = Value(tensor, step, operation if is_view else None)
            value.detached = is_view and (not differentiable or args[0].detached)
            self._known[id(tensor)] = tensor, value
            operation.results.append(value)
        return returned

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Running an operator whose result's size depends on data would make a symbol that nothing binds."""
        masks = [args[1]] if function is aten.masked_select.default else []
        if function is aten.index.Tensor:
            masks = [each for each in args[1] if each is not None and each.dtype in (torch.bool, torch.uint8)]
            if not masks:
                return function(*args, **kwargs)
        if masks and isinstance(self._example, torch.Tensor) and self._example.ndim:
            count, mask = expression(self._example.shape[0]), self._value(masks[0])
            is_new = count.is_Symbol and self._example.shape[0].node.hint is None
            if is_new and self._masks.setdefault(count, mask) is mask:
                return self._example.detach()
        if masks or any(tag in function.tags for tag in _DATA_DEPENDENT):
            if args and getattr(args[0], "constant", None) is not None:
                return function(*args, **kwargs)
            kind = Unsupported if self.hides_writes else _DependsOnData
            raise kind("its result's size, or a number that it needs, depends on data")
        return function(*args, **kwargs)

    def _value(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self._known:
            self.problem = "it uses a tensor that no operator made"
            return Value(tensor)
        return self._known[id(tensor)][1]

    def result(self, returned: Any, example: Any) -> Any:
        """Return ``returned`` with values for tensors. Dynamo's examples say which require gradients."""
        if returned is None:
            return None
        leaves, structure = pytree.tree_flatten(returned)
        values = []
        for tensor, expected in zip(leaves, pytree.tree_leaves(example), strict=True):
            if not isinstance(tensor, torch.Tensor) or id(tensor) not in self._known:
                raise Unsupported("no operator makes its result")
            if tensor.dtype != expected.dtype or not same_sizes(tensor.shape, expected.shape):
                raise Unsupported("its result is not the one that Dynamo expects")
            values.append(self._value(tensor))
            if values[-1].step is self._step:
                values[-1].example = expected
        return pytree.tree_unflatten(values, structure)
