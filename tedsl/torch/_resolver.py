"""From a call with PyTorch's tensors to the formula that serves it."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tedsl.driver.calls import (
    Array,
    Call,
    Constant,
    Convention,
    Described,
    Integer,
    Scalar,
    constant_key,
    function_name,
)
from tedsl.driver.options import check_options
from tedsl.driver.pytree import flatten, unflatten
from tedsl.driver.sharing import Variant
from tedsl.driver.size_arithmetic import without_wrapping
from tedsl.driver.specialise import Found, Specialisation, Specialiser
from tedsl.driver.tracing import Answer, Trace
from tedsl.errors import DTypeError, ScheduleError, VerificationError, located
from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import Var
from tedsl.runtime.arrays import host_view, is_array, is_on_gpu
from tedsl.torch._autograd import apply
from tedsl.torch._dispatch import is_autocast
from tedsl.torch._errors import TRANSLATIONS, translated
from tedsl.torch._formulas import FUNCTIONS, Builder, Formula
from tedsl.torch._sizes import symbolic_trace
from tedsl.torch._templates import Parts, Template, filled

_numbers = itertools.count()
_LIBRARY: dict[str, Resolver] = {}


def resolver_named(name: str) -> Resolver:
    if name in FUNCTIONS and name not in _LIBRARY:
        # In the library's losses, whole numbers such as 0 and 2 are constants: they select cheaper formulas.
        _LIBRARY.setdefault(name, Resolver(FUNCTIONS[name], is_constant=float.is_integer))
    return _LIBRARY.get(name) or _LIVING[name]


def _never(value: float) -> bool:
    return False


class Resolver:
    """The traces and formulas of one function. A jitted function has its own way to ``build``."""

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnames: str | Iterable[str] = (),
        build: Builder | None = None,
        is_constant: Callable[[float], bool] = _never,
        memory_budget: int | None = None,
    ) -> None:
        self.memory_budget = memory_budget
        self.convention = Convention(function, static_argnames, ())
        self.name, self._build, self._is_constant = function_name(function), build, is_constant
        names = [self.convention.name(k) for k in range(len(inspect.signature(function).parameters))]
        positions = [k for k, name in enumerate(names) if name in self.convention.static]
        self._static = frozenset([*self.convention.static, *positions])
        self.specialiser = Specialiser(function, differentiable=True)
        self.key = f"{self.name}#{next(_numbers)}"
        _LIVING[self.key] = self

    def apply(self, args: Sequence[Any], keywords: Mapping[str, Any], overwrites: bool = False) -> Any:
        parts = self.parts(args, keywords)
        if parts.is_traced:
            return self.specialiser.function(*args, **keywords)
        first = next((each for each in parts.inputs if type(each) is not float), None)
        variant, inputs, answer = self.resolve(parts, first is not None and is_autocast(first))
        if not answer.output_count:
            return answer.assemble(())
        try:
            return answer.assemble(apply(self.formula(variant), inputs, overwrites))
        except (ScheduleError, VerificationError):
            if not variant.give_up():
                raise
        self.specialiser.forget_calls()
        return self.apply(args, keywords, overwrites)

    def call_with_arrays(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Call with the arguments of a jitted function, among which may be any library's arrays."""
        leaves: list[Any] = []
        structure = flatten((args, keywords), leaves)
        is_tensor = [is_array(each) and not isinstance(each, np.generic) for each in leaves]
        pairs = zip(leaves, is_tensor, strict=True)
        return self.apply(*unflatten(structure, [_as_tensor(x) if wanted else x for x, wanted in pairs]))

    def parts(self, args: Sequence[Any], keywords: Mapping[str, Any], permutes: bool = True) -> Parts:
        return Parts(args, keywords, self._is_constant, self._static, permutes)

    def formula(self, variant: Variant) -> Formula:
        formula: Formula | None = variant.compiled.get(Formula)
        return formula or variant.compiled.setdefault(
            Formula, Formula(self.name, variant.graph, self._build, memory_budget=self.memory_budget)
        )

    def resolve(self, parts: Parts, widens: bool) -> tuple[Variant, list[Any], Answer]:
        """Return the graph for a call, and its inputs, with the hidden ones. Autocast ``widens`` halves."""
        try:
            (variant, answer, options, *_), hidden, _ = self._find(parts, widens)
            if options.limits:
                check_options(options, parts.inputs)
        except tuple(TRANSLATIONS) as error:
            raise translated(error) from None
        inputs = parts.inputs
        if hidden:
            parts.captures_tensors = any(isinstance(each, torch.Tensor) for each in hidden)
            inputs = inputs + [float(x) if type(x) in (int, float) else _as_tensor(x) for x in hidden]
        if all(type(each) is float for each in inputs):
            raise DTypeError(f"{self.name} needs a torch.Tensor among its arguments")
        self.check(answer)
        return variant, inputs, answer

    def check(self, answer: Answer) -> None:
        if not self._build and (answer.constants or not answer.output_count):
            message = f"{self.name} must return tedsl tensors, or tuples, lists and dicts of them"
            raise DTypeError(
                located(f"{message}, not {[type(x).__name__ for x in answer.constants.values()]}")
            )

    def _find(self, parts: Parts, widens: bool) -> Found:
        inputs = parts.inputs
        shapes = [() if type(each) is float else each.shape for each in inputs]
        if torch._C._get_tracing_state():  # Under torch.jit.trace, sizes are tensors.
            shapes = [tuple(map(int, shape)) for shape in shapes]
        key = (
            parts.template,
            widens,
            *shapes,
            *[None if type(x) is float else (x.dtype, x.is_cuda) for x in inputs],
        )
        objects = tuple([constant_key(each, []) for each in parts.objects])
        try:
            hash(key)
        except TypeError:  # A symbolic size has no hash.
            if found := self._with_symbolic_sizes(parts, widens, shapes):
                return found
            # Taking real extents makes the tracer guard on them, and raises any true error.
            shapes = [tuple(map(int, shape)) for shape in shapes]
            key = *key[:2], *shapes, *key[2 + len(shapes) :]
        found = self.specialiser.known(objects, key, inputs)
        return found or self.specialiser.specialise(self.call(parts, widens, shapes), objects, key)

    def _with_symbolic_sizes(self, parts: Parts, widens: bool, shapes: Sequence[Any]) -> Found | None:
        """A stored graph must serve sizes that no trace will check, so the function may not inspect them."""
        from tedsl.driver.equivalence import specialises_to

        captured: list[Any] = []
        examples = [tuple(n if type(n) is int else n.node.hint for n in shape) for shape in shapes]

        def trace(shapes: Sequence[Any]) -> Trace:
            call = self.call(parts, widens, shapes)
            if (state := self.specialiser.state(call)).inspects:
                raise TypeError
            traced, captures, _ = self.specialiser.trace(call, state)
            # Python's own integers must lead to the same graph. A size that depends on data has no example.
            if None not in itertools.chain(*examples):
                pairs = zip(itertools.chain(*shapes), itertools.chain(*examples), strict=True)
                exact, _, _ = self.specialiser.trace(self.call(parts, widens, examples), state)
                if not specialises_to(traced, {n: value for n, value in pairs if isinstance(n, Var)}, exact):
                    raise TypeError
            if (graph := without_wrapping(traced.graph)) is None:
                raise TypeError
            captured[:] = captures.values
            return traced._replace(graph=graph)

        if (result := symbolic_trace(shapes, trace)) is None:
            return None
        traced, variant = result[0], Variant(result[0].graph, ())
        return Found(Specialisation(variant, traced.answer, traced.options, None, [], False), captured, None)

    def call(self, parts: Parts, widens: bool, shapes: Sequence[Any], late_float: float = 1.0) -> Call:
        """Describe a call, with one of ``shapes`` for each input. That of an integer holds its value."""
        inputs, objects = zip(parts.inputs, shapes, strict=True), iter(parts.objects)

        def leaf(template: Template) -> Described:
            if template[0] in ("float", "object"):
                value = float.fromhex(template[1]) if template[0] == "float" else next(objects)
                return Described(value, Constant(constant_key(value, [])))
            value, shape = next(inputs)
            if template[0] == "integer":
                (size,) = shape
                return Described(size, Integer(size) if isinstance(size, Var) else Constant((int, size)))
            if template[0] != "tensor":
                return Described(value if template[0] == "scalar" else late_float, Scalar())
            dtype = str(value.dtype).removeprefix("torch.")
            return Described(
                value, Array(dtype, tuple(shape), False, template[1:], widens and dtype in HALVES)
            )

        return self.convention.sort(*filled(parts.template, leaf))


_LIVING: weakref.WeakValueDictionary[str, Resolver] = weakref.WeakValueDictionary()
"""How the graphs that ``torch.compile`` makes in this process find the operators that they call."""


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if is_on_gpu(array):
        return torch.as_tensor(array, device="cuda").clone()
    # A copy, since autograd could not see the array change before the backward pass.
    view = np.array(host_view(array, "an array"), order="C")
    if view.dtype.name == "bfloat16":
        return torch.from_numpy(view.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(view)
