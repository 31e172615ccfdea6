"""Operators under ``torch.compile``.

Dynamo cannot see what an operator's function reads. So the compiled graph holds only the operator's name
and the shapes of its results, and ``torch.ops.tedsl.call`` checks the guards, and traces if it must, when
the graph runs. A number that changes at every step then costs no recompilation.
"""

from __future__ import annotations

import ast
import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo.source import NumpyTensorSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import has_static_value

from tedsl.driver.state import State, state_of
from tedsl.driver.tracing import Trace
from tedsl.errors import DTypeError, ShapeError, TedslError
from tedsl.ir.dtypes import FLOATS
from tedsl.torch._autograd import can_fuse
from tedsl.torch._dispatch import is_autocast, is_eager, launch
from tedsl.torch._errors import TRANSLATIONS, translated
from tedsl.torch._formulas import FUNCTIONS, Formula
from tedsl.torch._resolver import Resolver, resolver_named
from tedsl.torch._sizes import symbolic_trace
from tedsl.torch._templates import LATE_FLOAT, Parts, Template, filled, leaves_of

_STAND_INS = (1.0, 0.5, 2.0)
"""Values to try for a float that is not known yet, if the function must have one to show its shapes."""
_tickets = itertools.count()
_PASSES: dict[int, tuple[Formula, list[Any]]] = {}
"""For each forward pass that awaits its backward one, the formula, and the inputs that the graph lacks."""


def in_dynamo(name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Dynamo traces this."""
    if torch.compiler.is_exporting():
        return _in_graph(name, args, keywords, False)
    transforms = torch._C._are_functorch_transforms_active()
    if name not in FUNCTIONS and (
        transforms or not _holds_only_data((args, keywords)) or not _can_wait(name)
    ):
        return _outside_graph(name, args, keywords)
    if transforms:
        return _in_graph(name, args, keywords, False)
    return _in_graph(name, _with_late_floats(args), _with_late_floats(keywords), True)


def _holds_only_data(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all([_holds_only_data(each) for each in (value.values() if type(value) is dict else value)])
    return value is None or isinstance(value, (torch.Tensor, bool, int, float, str))


def _with_late_floats(value: Any) -> Any:
    """Put each float that Dynamo has seen change in a tensor, by the one operation that does not fix it."""
    if type(value) in (tuple, list):
        return type(value)([_with_late_floats(each) for each in value])
    if type(value) is dict:
        return {key: _with_late_floats(each) for key, each in value.items()}
    if isinstance(value, float) and not has_static_value(value):
        return {LATE_FLOAT: torch.ones((), dtype=torch.float64, device="cpu") * value}
    return value


@torch.compiler.assume_constant_result
def _can_wait(name: str) -> bool:
    """Whether the function can be left until the graph runs. A graph must know all the tensors it uses."""
    state = state_of(resolver_named(name).specialiser.function)
    is_plain = state.unchanged is not None and not state.tensors and not state.has_effects
    return is_plain and not _is_about_to_change(state)


def _is_about_to_change(state: State) -> bool:
    """Dynamo makes the assignments that it has met only after the graph has run."""
    output = InstructionTranslator.current_tx().output
    if state.arrays and any(isinstance(each, NumpyTensorSource) for each in output.input_source_to_var):
        return True
    effects = output.side_effects
    for identity, variable in effects.id_to_variable.items():
        if effects.is_modified(variable):
            names = effects.store_attr_mutations.get(variable, {}).keys() - {"cell_contents"}
            if not state.watched.isdisjoint(names or [identity]):
                return True
    return False


@torch.compiler.disable
def _outside_graph(name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    return resolver_named(name).apply(args, keywords)


@torch.compiler.allow_in_graph
def _in_graph(name: str, args: Sequence[Any], keywords: Mapping[str, Any], late: bool) -> Any:
    """Dynamo leaves this to the tracers after it, which see the operators."""
    resolver, parts = resolver_named(name), Parts(args, keywords, lambda _: True, permutes=False, late=True)
    tensors = [each for each in parts.inputs if isinstance(each, torch.Tensor)]
    integers = [each for each in parts.inputs if not isinstance(each, torch.Tensor)]
    kinds = [leaf[0] for leaf in leaves_of(parts.template) if leaf[0] in ("tensor", "late float")]
    is_fixed = name in FUNCTIONS and not integers and "late float" not in kinds
    if not late or is_fixed or is_eager(tensors) or "tensor" not in kinds:
        return resolver.apply(args, keywords)
    widens = is_autocast(tensors[kinds.index("tensor")])
    try:
        traced, shapes = _traced(resolver, parts, widens)
    except tuple(TRANSLATIONS) as error:
        raise translated(error) from None
    resolver.check(traced.answer)
    outputs = traced.graph.outputs
    wanted = tuple(k for k, each in enumerate(tensors) if each.requires_grad and torch.is_grad_enabled())
    is_loss = len(outputs) == 1 and not outputs[0].shape and outputs[0].dtype in FLOATS
    fused = bool(wanted) and is_loss and can_fuse([tensors[k] for k in wanted])
    layout = tuple((each.ndim, str(each.dtype)) for each in outputs)
    site = _Site(name, parts.template, widens, layout, wanted, fused)
    return traced.answer.assemble(_Call.apply(site, integers, [n for each in shapes for n in each], *tensors))


def _traced(resolver: Resolver, parts: Parts, widens: bool) -> tuple[Trace, list[tuple[Any, ...]]]:
    """Return a trace that shows the results' structure, and their shapes."""

    def trace(shapes: Sequence[Any]) -> Trace:
        for stand_in in _STAND_INS:
            call = resolver.call(parts, widens, shapes, stand_in)
            try:
                traced: Trace = resolver.specialiser.trace(call, resolver.specialiser.state(call))[0]
                return traced
            except TedslError:
                if stand_in == _STAND_INS[-1] or ("late float",) not in leaves_of(parts.template):
                    raise
        raise AssertionError

    shapes = [each.shape if isinstance(each, torch.Tensor) else (each,) for each in parts.inputs]
    is_symbolic = any(type(size) is not int for shape in shapes for size in shape)
    if found := is_symbolic and symbolic_trace(shapes, trace):
        return found
    traced = trace([tuple(map(int, shape)) for shape in shapes])
    return traced, [each.shape for each in traced.graph.outputs]


class _Site(NamedTuple):
    """What is fixed about a call in a compiled graph."""

    name: str
    template: Template
    widens: bool
    layout: tuple[tuple[int, str], ...]
    """The rank and the dtype of each result."""
    wanted: tuple[int, ...]
    fused: bool
    """Whether the gradients follow the result. If some are wanted and they do not, a ticket does."""

    def shapes(self, sizes: Sequence[Any]) -> list[tuple[Any, ...]]:
        remaining = iter(sizes)
        return [tuple(itertools.islice(remaining, rank)) for rank, _ in self.layout]


@functools.lru_cache(maxsize=1024)
def _site(text: str) -> _Site:
    return _Site(*ast.literal_eval(text))


@torch.library.custom_op(
    "tedsl::call",
    mutates_args=(),
    schema="(str site, Tensor[] tensors, SymInt[] integers, SymInt[] sizes) -> Tensor[]",
    tags=[torch.Tag.cudagraph_unsafe],
)
def _call(site: str, tensors: Sequence[Any], integers: Sequence[int], sizes: Sequence[int]) -> list[Any]:
    own, given, numbers = _site(site), enumerate(tensors), iter(integers)
    arrays: list[int] = []

    def leaf(template: Template) -> Any:
        if template[0] in ("float", "integer"):
            return float.fromhex(template[1]) if template[0] == "float" else next(numbers)
        position, tensor = next(given)
        arrays.extend([position] if template[0] == "tensor" else [])
        return tensor if template[0] == "tensor" else tensor.item()

    resolver = resolver_named(own.name)
    args, keywords = filled(own.template, leaf)
    parts = resolver.parts(args, keywords, permutes=False)
    variant, inputs, _ = resolver.resolve(parts, own.widens)
    formula = resolver.formula(variant)
    # Where each of the graph's tensors stands among the formula's inputs.
    places = dict(
        zip(arrays, (k for k, is_tensor in enumerate(formula.is_tensor) if is_tensor), strict=False)
    )
    wanted = tuple(places[k] for k in own.wanted)
    fits = len(formula.graph.outputs) == len(own.layout) and (formula.is_loss or not own.fused)
    outputs = launch(formula.derived(("with gradients", wanted)) if own.fused and fits else formula, inputs)
    found = [(tuple(each.shape), str(each.dtype)) for each in outputs[: len(own.layout)]]
    expected = [
        (shape, f"torch.{dtype}") for shape, (_, dtype) in zip(own.shapes(sizes), own.layout, strict=True)
    ]
    if not fits or found != expected or parts.captures_tensors:
        raise ShapeError(
            f"since it was compiled, {formula.name} has changed the shapes or dtypes of its results, or "
            "begun to use a tensor that it is not passed; pass what decides that as an argument, or call "
            "torch.compiler.reset()"
        )
    if own.fused or not wanted:
        return list(outputs)
    ticket = np.array(next(_tickets))
    kept = [
        each if type(each) is float else each if k >= len(parts.inputs) else None
        for k, each in enumerate(inputs)
    ]
    _PASSES[int(ticket)] = formula, kept
    weakref.finalize(ticket, _PASSES.pop, int(ticket))
    return [*outputs, torch.from_numpy(ticket)]


@_call.register_fake
def _(site: str, tensors: Sequence[Any], integers: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    own = _site(site)
    like = next((each for each in tensors if each.device.type != "cpu"), tensors[0])
    pairs = zip(own.shapes(sizes), own.layout, strict=True)
    outputs = [like.new_empty(shape, dtype=getattr(torch, dtype)) for shape, (_, dtype) in pairs]
    if own.fused:
        return outputs + [like.new_empty(tensors[k].shape, dtype=tensors[k].dtype) for k in own.wanted]
    return outputs + [torch.empty((), dtype=torch.int64, device="cpu")] * bool(own.wanted)


@torch.library.custom_op(
    "tedsl::pull_back",
    mutates_args=(),
    schema="(Tensor ticket, Tensor[] tensors, int[] wanted, int[] heads, Tensor[] upstream) -> Tensor[]",
    tags=[torch.Tag.cudagraph_unsafe],
)
def _pull_back(
    ticket: Any, tensors: Sequence[Any], wanted: Sequence[int], heads: Sequence[int], upstream: Sequence[Any]
) -> list[Any]:
    if int(ticket) not in _PASSES:
        raise DTypeError(
            "the saved tensors of a compiled tedsl operator were moved; call it outside torch.compile"
        )
    formula, kept = _PASSES[int(ticket)]
    places, given = [k for k, each in enumerate(kept) if each is None], iter(tensors)
    step = "pullback", tuple(places[k] for k in wanted), tuple(heads)
    return list(launch(formula.derived(step), [*(next(given) if x is None else x for x in kept), *upstream]))


@_pull_back.register_fake
def _(ticket: Any, tensors: Sequence[Any], wanted: Sequence[int], heads: Any, upstream: Any) -> list[Any]:
    return [upstream[0].new_empty(tensors[k].shape, dtype=tensors[k].dtype) for k in wanted]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, site: _Site, integers: Any, sizes: Any, *tensors: Any) -> tuple[Any, ...]:
        results = _call(repr(tuple(site)), tensors, integers, sizes)
        kinds = [leaf[0] for leaf in leaves_of(site.template) if leaf[0] in ("tensor", "late float")]
        context.site, context.arrays = site, [k for k, kind in enumerate(kinds) if kind == "tensor"]
        arrays = [] if site.fused else [tensors[k] for k in context.arrays]
        context.save_for_backward(*results[len(site.layout) :], *arrays)
        context.set_materialize_grads(False)
        return tuple(results[: len(site.layout)])

    @staticmethod
    def backward(context: Any, *upstream: Any) -> tuple[Any, ...]:
        site = context.site
        heads = {k: each for k, each in enumerate(upstream) if each is not None and each.is_floating_point()}
        gradients: Sequence[Any] = [None] * len(site.wanted)
        if heads and site.fused:
            gradients = [each * heads[0] for each in context.saved_tensors]
        elif heads:
            ticket, *arrays = context.saved_tensors
            wanted = [context.arrays.index(k) for k in site.wanted]
            gradients = _pull_back(ticket, arrays, wanted, list(heads), list(heads.values()))
        found = dict(zip(site.wanted, gradients, strict=True))
        return None, None, None, *map(found.get, range(len(context.needs_input_grad) - 3))
