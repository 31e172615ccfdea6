"""A function of flat inputs, with its kernels and its derivatives of every order."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tedsl.autodiff import gradient
from tedsl.autodiff.controls import copy
from tedsl.driver.jit import jit
from tedsl.driver.pytree import flatten
from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import BITS, FLOATS, HALVES
from tedsl.ir.expr import Expr
from tedsl.ir.names import Names
from tedsl.lang.compute import compute
from tedsl.lang.declare import placeholder
from tedsl.lang.tensor import Tensor
from tedsl.ops import sum as total
from tedsl.ops._creation import arrays_as_constants
from tedsl.torch._templates import Template, filled, input_kinds

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The array-level functions, by the names under which traced graphs know them."""

Step = tuple[Any, ...]
"""``("pullback", wanted, heads)`` or ``("with gradients", wanted)``: how a formula came from another."""
_CALL_FIELDS = 4
"""A formula's origin is the arguments of ``formula_of``, and then its steps."""


class Layout(NamedTuple):
    """What a formula returns: how its outputs nest, and each one's shape and dtype."""

    structure: Any
    outputs: tuple[tuple[tuple[Any, ...], str], ...]


class Formula:
    """``function`` takes tensors and floats, one for each of ``names``, and returns some tensors."""

    def __init__(
        self, function: Callable[..., Any], names: Sequence[str], is_tensor: Sequence[bool], origin: Template
    ) -> None:
        self.function, self.origin, self.is_tensor = function, origin, tuple(is_tensor)
        fresh = Names()
        self.names = [fresh.fresh(name) for name in names]
        self._derived: dict[Step, Formula] = {}
        self.layout = functools.lru_cache(maxsize=1024)(self.trace_layout)

        def flat(*inputs: Any) -> tuple[Tensor, ...]:
            return self._traced(inputs)[1]

        flat.__name__ = origin[0].rpartition(".")[2].partition("#")[0]
        flat.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in self.names]
        )
        self.kernel = jit(flat)
        self.overwriting_kernel = jit(flat, donate_argnums=(0,) if names else ())

    def _traced(self, inputs: Sequence[Any]) -> tuple[Any, tuple[Tensor, ...]]:
        leaves: list[Any] = []
        structure = flatten(self.function(*inputs), leaves)
        if not leaves or not all(isinstance(leaf, Tensor | Expr) for leaf in leaves):
            message = f"{self.origin[0]} must return tedsl tensors, or tuples, lists and dicts of them"
            raise DTypeError(located(f"{message}, not {[type(leaf).__name__ for leaf in leaves]}"))
        return structure, tuple(leaf if isinstance(leaf, Tensor) else _stage(leaf) for leaf in leaves)

    def trace_layout(self, *inputs: Any) -> Layout:
        """Check the arguments, and say what they give. A tensor is described by its shape and dtype."""
        stand_ins = [
            placeholder(tuple(each[0]), _dtype_name(each[1], name), name) if is_tensor else each
            for each, name, is_tensor in zip(inputs, self.names, self.is_tensor, strict=True)
        ]
        structure, outputs = self._traced(stand_ins)
        return Layout(structure, tuple((each.shape, each.dtype) for each in outputs))

    @property
    def step(self) -> Step | None:
        """How this formula came from another, if it did."""
        return self.origin[-1] if len(self.origin) > _CALL_FIELDS else None

    @cached_property
    def text(self) -> str:
        """Return what ``formula_from`` reads, in any process that has defined the same operators."""
        text = repr(self.origin)
        try:
            ast.literal_eval(text)
        except (ValueError, SyntaxError):
            raise DTypeError(
                f"to be traced or transformed, {self.origin[0]} needs options that are numbers, strings, "
                "None, or tuples of them; bind the others with functools.partial before calling op"
            ) from None
        return text

    def derived(self, step: Step) -> Formula:
        if step not in self._derived:
            heads = len(step[2]) if step[0] == "pullback" else 0
            self._derived[step] = Formula(
                functools.partial(self._pullback if heads else self._with_gradients, *step[1:]),
                [*self.names, *["upstream"] * heads],
                [*self.is_tensor, *[True] * heads],
                (*self.origin, step),
            )
        return self._derived[step]

    def _with_gradients(self, wanted: Sequence[int], *inputs: Any) -> tuple[Tensor, ...]:
        """Return the one output, which has no axes, and then its gradients."""
        own = _with_own_variables(inputs, wanted)
        (loss,) = self._traced(own)[1]
        return loss, *gradient(loss, [own[k] for k in wanted])

    def _pullback(self, wanted: Sequence[int], heads: Sequence[int], *inputs: Any) -> tuple[Tensor, ...]:
        """After the inputs come the upstream gradients of the outputs at ``heads``."""
        own, upstream = _with_own_variables(inputs[: len(self.names)], wanted), inputs[len(self.names) :]
        outputs, variables = self._traced(own)[1], [own[k] for k in wanted]
        if len(heads) == 1:
            return tuple(gradient(outputs[heads[0]], variables, upstream[0]))
        first, *others = (total(outputs[k] * head) for k, head in zip(heads, upstream, strict=True))
        return tuple(gradient(sum(others, first), variables))


def _with_own_variables(inputs: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
    return [copy(each) if position in wanted else each for position, each in enumerate(inputs)]


def _stage(value: Expr) -> Tensor:
    stage: Tensor = compute((), lambda: value, "result")
    return stage


def _dtype_name(dtype: torch.dtype, name: str) -> str:
    text = str(dtype).removeprefix("torch.")
    if text not in BITS:
        raise DTypeError(located(f"{name!r} is {text}; convert it to one of {', '.join(BITS)}"))
    return text


def is_float(output: tuple[Any, str]) -> bool:
    return output[1] in FLOATS


@functools.lru_cache(maxsize=256)
def formula_of(name: str, positional: Template, keywords: Template, widens: bool) -> Formula:
    """Return the formula for calls of one function with these templates. Autocast ``widens`` half inputs."""
    if name not in FUNCTIONS:
        raise ShapeError(f"this graph calls {name}, which no tedsl.torch.op defines; import its module first")
    function = FUNCTIONS[name]

    @arrays_as_constants()
    def call(*inputs: Any) -> Any:
        remaining = (
            each.astype("float32") if widens and isinstance(each, Tensor) and each.dtype in HALVES else each
            for each in inputs
        )
        return function(*filled(positional, remaining), **filled(keywords, remaining))

    labels = [*parameter_names(function, len(positional) - 2), *keywords[1]]
    kinds = [
        (label, kind)
        for label, template in zip(labels, (*positional[2:], *keywords[2:]), strict=True)
        for kind in input_kinds(template)
    ]
    origin = (name, positional, keywords, widens)
    return Formula(call, [label for label, _ in kinds], [kind for _, kind in kinds], origin)


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    """Return the names of the first ``count`` positional arguments."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "argument")
    return [*names, *[rest] * count][:count]


@functools.lru_cache(maxsize=256)
def formula_from(text: str) -> Formula:
    origin = ast.literal_eval(text)
    return functools.reduce(Formula.derived, origin[_CALL_FIELDS:], formula_of(*origin[:_CALL_FIELDS]))
