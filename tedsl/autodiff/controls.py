"""``stop_gradient`` and ``custom_gradient``: copies whose gradient goes elsewhere."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.autodiff.trees import leaves, map_leaves
from tedsl.errors import DTypeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Binary, Expr, Read, Role, Var
from tedsl.ir.walk import rewrite
from tedsl.lang import tag
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import ComputeOp, Operation, Tensor, as_scalar, next_serial


@dataclass(frozen=True, eq=False)
class Redirect:
    """The ``gradient_rule`` of a copy whose adjoint goes to ``target`` instead, or nowhere."""

    target: Tensor | None
    is_saved: bool = False
    """Whether the copy holds a stored value of ``target``, which must not be computed again."""


class Recompute:
    """The ``gradient_rule`` of a copy from which a checkpoint starts again. Rewrites must not merge it."""


class LogOfTotal:
    """The ``gradient_rule`` of a stage that takes the logarithm of a shifted sum of exponentials.

    Such a sum is 0 only if every exponent is ``-inf``. Their gradient is then 0, and not 0 / 0.
    """


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CustomOp(Operation):
    """One call of a function with a custom gradient. Only the autodiff ever reaches it.

    ``captured`` holds the tensors that the function used without taking them as arguments, and
    ``formulas`` the expressions of its stages, which may have captured a run-time scalar.
    ``call`` is the same in every copy of the operation.
    """

    call: int
    arguments: tuple[Any, ...]
    captured: tuple[Tensor, ...]
    formulas: tuple[Expr, ...]
    result: Any
    backward: Callable[[Any], Any]

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return (*(leaf for leaf in leaves(self.arguments) if isinstance(leaf, Tensor)), *self.captured)

    @property
    def scalars(self) -> list[Expr]:
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, Expr)]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.scalars, *self.formulas)

    @property
    def results(self) -> list[Tensor]:
        return leaves(self.result)


def gradient_sources(op: Operation) -> Sequence[Tensor]:
    """Return the tensors to which the adjoint of ``op`` flows."""
    if isinstance(op, ComputeOp) and isinstance(op.gradient_rule, Redirect):
        return () if op.gradient_rule.target is None else (op.gradient_rule.target,)
    return [tensor for tensor in op.input_tensors if tensor.dtype in FLOATS]


def copy(tensor: Tensor, rule: Any = None) -> Tensor:
    axes = spatial_axes(tensor.shape)
    return define(axes, (Read(tensor, axes),), tensor.name, tag.ELEMWISE, gradient_rule=rule).output(0)


def stop_gradient(x: Any) -> Any:
    """Return ``x``, but let no gradient flow back through it.

    It takes a tensor, an expression inside a compute, or a tuple, list or dict of them.
    """
    return map_leaves(_stopped, x)


def _stopped(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return copy(leaf, Redirect(None)) if leaf.dtype in FLOATS else leaf
    leaf = as_scalar(leaf)
    if not isinstance(leaf, Expr):
        return leaf

    def stop(node: Expr) -> Expr | None:
        if isinstance(node, Read):
            return Read(_stopped(node.tensor), node.indices)
        is_scalar = isinstance(node, Var) and node.role is Role.SCALAR
        return Binary("/", node, fold.const(1, node.dtype)) if is_scalar else None

    return rewrite(leaf, stop)


def is_stopped(node: Expr) -> bool:
    """Whether ``node`` is ``scalar / 1``, which no fold leaves: it marks a stopped run-time scalar."""
    return isinstance(node, Binary) and node.operator == "/" and node.right is fold.const(1, node.dtype)


def custom_gradient(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that returns ``(result, backward)``, to make one that returns ``result``.

    ``backward`` takes the adjoint of ``result`` and returns one gradient for each positional
    argument, with None for those that have none. Keyword arguments are constants.
    """
    name = function_name(fn, "te.custom_gradient")

    def apply(*args: Any, **kwargs: Any) -> Any:
        start = next_serial()
        returned = fn(*args, **kwargs)
        is_pair = isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])
        if not is_pair or isinstance(returned[1], Tensor):
            message = f"{name} has a custom gradient, so it must return (result, backward function)"
            raise DTypeError(located(message))
        result, backward = returned
        results = leaves(result)
        if not all(isinstance(each, Tensor) for each in results):
            raise DTypeError(
                located(f"the result of {name} must be tensors: call it on whole tensors, outside te.compute")
            )
        given = {leaf for leaf in leaves(args) if isinstance(leaf, Tensor)}
        inner = topological_order(
            (each.op for each in results), lambda op: gradient_sources(op) if op.serial > start else ()
        )
        used = (*results, *(each for op in inner if op.serial > start for each in gradient_sources(op)))
        op = CustomOp(
            name=name,
            shape=(),
            dtypes=tuple(each.dtype for each in results),
            location=user_location(),
            call=start,
            arguments=args,
            captured=tuple(each for each in used if each.op.serial < start and each not in given),
            formulas=tuple(each for op in inner if op.serial > start for each in op.expressions),
            result=result,
            backward=backward,
        )
        outputs = iter(op.outputs)
        return map_leaves(lambda each: copy(each, Redirect(next(outputs))), result)

    return Transformed(apply, custom_gradient, fn)


def function_name(fn: Any, caller: str) -> str:
    if not callable(fn) or isinstance(fn, Tensor):
        hint = "; for a tensor, use te.gradient(output, inputs)" if isinstance(fn, Tensor) else ""
        raise DTypeError(located(f"{caller} takes a function, not {type(fn).__name__}{hint}"))
    return getattr(fn, "__name__", "the function")


class Transformed:
    """``transform(function, *options)``, which ``apply`` carries out. Unlike a closure, it pickles."""

    def __init__(
        self, apply: Callable[..., Any], transform: Callable[..., Any], function: Any, *options: Any
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._apply, self._recipe = apply, (transform, (function, *options))

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._apply(*args, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return global_name(self) or self._recipe

    def __repr__(self) -> str:
        transform, (function, *_) = self._recipe
        return f"<{transform.__name__} of {function!r}>"


def global_name(wrapper: Any) -> str | None:
    """Return the name of a function's wrapper, if as a decorator it has taken the function's place."""
    name = getattr(wrapper, "__qualname__", "")
    found: Any = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None
