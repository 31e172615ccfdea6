"""``jit``: compile a Python function on tensors for the arrays that it is called with."""

from __future__ import annotations

import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl.driver.batching import Extents, Pattern, accepts, family_and_extents, generalise, with_pattern
from tedsl.driver.calls import Call, Constant, Convention, Kind, Symbol
from tedsl.driver.program import Program
from tedsl.driver.pytree import flatten, only_tuples, unflatten
from tedsl.driver.scheduling import has_records
from tedsl.driver.targets import resolve_target
from tedsl.driver.tracing import Answer, Trace, trace
from tedsl.errors import DTypeError
from tedsl.runtime.arrays import host_view, is_foreign, note_written, output_wrapper
from tedsl.runtime.cpu.kernel import CpuKernel
from tedsl.runtime.cpu.plans import Dispatcher, Fresh, Plan, Result, constant_guard
from tedsl.runtime.cpu.threads import notice_torch
from tedsl.runtime.kernel import Kernel
from tedsl.target import Target, parse_target

_MOST_FAMILIES = 256
_MOST_VARIANTS = 64


def jit(
    fn: Callable[..., Any] | None = None,
    target: str | Target | None = None,
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    *,
    rewrites: bool | Iterable[str] = True,
    dynamic_batch: bool = True,
) -> Any:
    """Return a function that traces, schedules and compiles ``fn`` for the arrays it is given.

    Arrays become placeholders. Floats become run-time scalars, unless ``static_argnames`` names
    them. Defaults and all other arguments are constants of the kernel. ``target`` defaults to where
    the arrays are. An argument in ``donate_argnums`` may be overwritten by a result of its shape
    and dtype. ``rewrites`` is passed to ``auto_schedule``. With ``dynamic_batch``, once a leading
    extent has changed, one more kernel serves all its further values.
    """
    if fn is None:
        options = {"rewrites": rewrites, "dynamic_batch": dynamic_batch}
        return lambda fn: Jitted(fn, target, static_argnames, donate_argnums, **options)  # type: ignore[arg-type]
    return Jitted(fn, target, static_argnames, donate_argnums, rewrites, dynamic_batch)


class _Variant(NamedTuple):
    pattern: Pattern
    kernel: Kernel | None
    """``None`` if the function returns only constants."""
    answer: Answer
    output_types: list[tuple[str, int]]


class _Family:
    """The kernels for calls that differ only in their arrays' leading extents."""

    def __init__(self) -> None:
        self.variants: list[_Variant] = []
        self.seen: list[Extents] = []
        self.needs_constant_shapes = False

    def find(self, extents: Extents) -> _Variant | None:
        return next((variant for variant in self.variants if accepts(variant.pattern, extents)), None)


class Jitted:
    """What ``jit`` returns. Called with tensors, as in another trace, it is just the function."""

    __slots__ = ("__call__", "__dict__", "__weakref__")  # As in Kernel.

    def __init__(
        self,
        function: Callable[..., Any],
        target: str | Target | None,
        static_argnames: str | Iterable[str],
        donate_argnums: int | Iterable[int],
        rewrites: bool | Iterable[str],
        dynamic_batch: bool,
    ) -> None:
        if not callable(function) or isinstance(function, Kernel):
            raise DTypeError(f"jit takes a Python function on tensors, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._target = None if target is None else parse_target(target)
        self._convention = Convention(function, static_argnames, donate_argnums)
        self._rewrites = sorted(rewrites, key=str) if isinstance(rewrites, (set, frozenset)) else rewrites
        self._dynamic_batch = dynamic_batch
        self._locks: dict[int, threading.RLock] = {}
        self.compile_count = 0
        """How many kernels this function has needed, whether compiled or found on disk."""
        self.clear()

    def clear(self) -> None:
        """Forget the kernels, so that the next call traces the function again."""
        self._families: dict[Hashable, _Family] = {}
        self._dispatcher: Dispatcher | None = None
        self.__call__: Callable[..., Any] = self._call

    def program(self, /, *args: Any, **keywords: Any) -> Program:
        """Trace the function for exactly these arguments, for which placeholders may stand in."""
        call = self._convention.sort(args, keywords)
        return self._program(call, trace(self._function, call, call.kinds))

    def kernel_inputs(self, /, *args: Any, **keywords: Any) -> list[Any]:
        """Return the arrays and floats among these arguments: what the program's kernel takes."""
        return self._convention.sort(args, keywords).inputs

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        holder = sys.modules.get(self.__module__)
        if functools.reduce(lambda scope, part: getattr(scope, part, None), name.split("."), holder) is self:
            return name  # As a decorator, it has taken the name under which the function would be found.
        options = (self._convention.static, self._convention.donated, self._rewrites, self._dynamic_batch)
        return Jitted, (self._function, self._target and str(self._target), *options)

    def __repr__(self) -> str:
        return f"<jitted function {self._name}>"

    @property
    def _name(self) -> str:
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        return str(getattr(function, "__name__", type(function).__name__)).strip("<>")

    def _call(self, /, *args: Any, **keywords: Any) -> Any:
        if any(map(is_foreign, args)):
            return self._call_with_views(args, keywords)
        call = self._convention.sort(args, keywords)
        if any(type(kind) is Symbol for kind in call.kinds):
            return self._function(*args, **keywords)
        key, extents = family_and_extents(call)
        family = self._families.get(key)
        variant = (family and family.find(extents)) or self._compile(call, key, extents)
        if variant.kernel is None:
            return variant.answer.assemble(())
        result = variant.kernel(*call.inputs)
        if isinstance(variant.kernel, CpuKernel):
            self._remember(_plan(call, (*args, *keywords.values()), variant.kernel, variant.answer))
        return _finish(variant.answer, result)

    def _call_with_views(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Put NumPy views in the place of PyTorch's and JAX's arrays, so that plans serve those too."""
        notice_torch()
        views = [
            host_view(value, f"argument {self._convention.name(position)!r}") if is_foreign(value) else value
            for position, value in enumerate(args)
        ]
        results: list[Any] = []
        structure = flatten(self(*views, **keywords), results)
        for position in self._convention.donated:
            if position < len(args) and any(result is views[position] for result in results):
                note_written(args[position])
        wrap = output_wrapper(filter(is_foreign, args)) or np.asarray
        return unflatten(structure, [wrap(each) if type(each) is np.ndarray else each for each in results])

    def _remember(self, plan: Plan | None) -> None:
        if plan is not None:
            if self._dispatcher is None:
                self._dispatcher = Dispatcher()
                self.__call__ = self._dispatcher.entry(self._call)
            self._dispatcher.add(plan)

    def _compile(self, call: Call, key: Hashable, extents: Extents) -> _Variant:
        # A lock for each process: the child of a fork may inherit one that is held.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            family = self._families.get(key) or _Family()
            variant = family.find(extents)
            if variant is None:
                variant = self._generalised(call, family, extents) or self._variant(call, call.kinds, extents)
                family.variants = [*family.variants, variant][-_MOST_VARIANTS:]
                family.seen = [*family.seen, extents][-_MOST_VARIANTS:]
                self._families[key] = family
                self.compile_count += 1
                if len(self._families) > _MOST_FAMILIES:
                    del self._families[next(iter(self._families))]
            return variant

    def _generalised(self, call: Call, family: _Family, extents: Extents) -> _Variant | None:
        """Compile for symbolic leading extents, if they have changed and the function allows it."""
        if not self._dynamic_batch or not family.seen or family.needs_constant_shapes:
            return None
        if has_records() and self._program(call, trace(self._function, call, call.kinds)).recorded_choices():
            return None  # This very shape has been tuned.
        pattern = generalise([*family.seen, extents])
        try:
            variant = self._variant(call, with_pattern(call.kinds, pattern), pattern)
        except Exception:
            # Whatever the function does with a real extent, it gets one now. If the call itself is
            # at fault, that raises the error again, and the next call may still generalise.
            trace(self._function, call, call.kinds)
            variant = None
        # A size variable is an int64, where a Python int would have taken a tensor's dtype.
        earlier = family.variants[0]
        if variant and variant.answer == earlier.answer and variant.output_types == earlier.output_types:
            return variant
        family.needs_constant_shapes = True
        return None

    def _variant(self, call: Call, kinds: Sequence[Kind], pattern: Pattern) -> _Variant:
        traced = trace(self._function, call, kinds)
        kernel = self._program(call, traced).build() if traced.outputs else None
        return _Variant(pattern, kernel, traced.answer, [(each.dtype, each.ndim) for each in traced.outputs])

    def _program(self, call: Call, traced: Trace) -> Program:
        target = resolve_target(self._target or call.default_target)
        return Program(self._name, traced.inputs, traced.outputs, target, traced.donated, self._rewrites)


def _finish(answer: Answer, result: Any) -> Any:
    return answer.assemble(result if answer.output_count > 1 else (result,))


def _plan(call: Call, values: Sequence[Any], kernel: CpuKernel, answer: Answer) -> Plan | None:
    """Turn the kernel's plan for its inputs into one for the function's own arguments."""
    positions = []  # Of the kernel's inputs among the arguments.
    start = 0
    for position, argument in enumerate(call.arguments):
        kinds = call.kinds[start : start + argument.leaf_count]
        start += argument.leaf_count
        constant = all(type(kind) is Constant for kind in kinds)
        if argument.structure is not None and not (constant and only_tuples(argument.structure)):
            return None
        if not constant:
            positions.append(position)
    plan = kernel.plan_for(call.inputs)
    if plan is None:
        return None
    guards = dict(zip(positions, plan.guards, strict=True))
    outputs: Any = plan.result if answer.output_count > 1 else (plan.result,)
    moved: list[Result] = [each if isinstance(each, Fresh) else positions[each] for each in outputs]
    native = only_tuples(answer.structure) and not answer.constants
    return plan._replace(
        guards=[guards.get(position) or constant_guard(value) for position, value in enumerate(values)],
        keywords=call.keywords,
        result=unflatten(answer.structure, moved) if native else tuple(moved),
        finish=None if native else answer.assemble,
    )
