"""``op``: an array-level function as a PyTorch operator."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tedsl.autodiff.controls import global_name
from tedsl.driver.scheduling import checked_budget
from tedsl.errors import DTypeError
from tedsl.torch._compiling import in_dynamo
from tedsl.torch._resolver import Resolver, resolver_named
from tedsl.torch._sharded import mesh_of, replicated


def op(
    fn: Callable[..., Any] | None = None,
    *,
    static_argnames: str | Iterable[str] = (),
    memory_budget: int | None = None,
) -> Any:
    """Return ``fn``, which is written with ``tedsl.ops``, as a differentiable function of PyTorch tensors.

    As with ``jit``, a call gives what a fresh trace would, and floats are run-time scalars unless
    ``static_argnames`` names them. ``fn`` returns a tensor, or a tuple, list or dict of them. Called with
    tedsl tensors, the result is just ``fn``. ``memory_budget`` is passed to ``auto_schedule``.
    """
    if fn is None:
        return functools.partial(op, static_argnames=static_argnames, memory_budget=memory_budget)
    if not callable(fn):
        raise DTypeError(f"op takes a Python function on tedsl tensors, not {type(fn).__name__}")
    return Operator(fn, static_argnames, checked_budget(memory_budget))


def call(name: str, args: Sequence[Any], keywords: Mapping[str, Any], overwrites: bool = False) -> Any:
    """Call one of ``FUNCTIONS``."""
    if torch.compiler.is_dynamo_compiling():
        return in_dynamo(name, args, keywords)
    if (mesh := mesh_of(args)) is not None:
        return replicated(lambda *whole, **named: call(name, whole, named), mesh, args, keywords)
    return resolver_named(name).apply(args, keywords, overwrites)


class Operator:
    """What ``op`` returns."""

    def __init__(
        self, function: Callable[..., Any], static_argnames: str | Iterable[str], memory_budget: int | None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._resolver = Resolver(function, static_argnames, memory_budget=memory_budget)
        self._key = self._resolver.key

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return in_dynamo(self._key, args, keywords)
        if (mesh := mesh_of((*args, *keywords.values()))) is not None:
            return replicated(self, mesh, args, keywords)
        return self._resolver.apply(args, keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return global_name(self) or (
            Operator,
            (
                self._resolver.specialiser.function,
                self._resolver.convention.static,
                self._resolver.memory_budget,
            ),
        )

    def __repr__(self) -> str:
        return f"<tedsl operator {self._resolver.name}>"
