"""``jit``: compile a Python function on tensors for the arrays that it is called with."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tedsl.autodiff.controls import global_name
from tedsl.driver.batching import Extents, Pattern, family_and_extents, generalise, sizes_for, with_pattern
from tedsl.driver.calls import Call, Constant, Convention, Symbol
from tedsl.driver.program import Program
from tedsl.driver.pytree import Branch, flatten, only_tuples, unflatten
from tedsl.driver.scheduling import has_records
from tedsl.driver.self_check import build_trusted
from tedsl.driver.targets import resolve_target
from tedsl.driver.tracing import Answer, Trace, trace
from tedsl.errors import DTypeError
from tedsl.ir.expr import Role
from tedsl.ir.signature import evaluate_size
from tedsl.runtime.arrays import host_view, is_foreign, note_written, output_wrapper
from tedsl.runtime.cpu.kernel import CpuKernel
from tedsl.runtime.cpu.plans import Dispatcher, Fresh, Plan, Result, constant_guard
from tedsl.runtime.cpu.threads import notice_torch
from tedsl.runtime.kernel import Kernel
from tedsl.target import Target, parse_target

if TYPE_CHECKING:
    from tedsl.runtime.cuda.prepared import CallCache, PreparedCall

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
    traced: Trace

    def serves(self, extents: Extents) -> bool:
        sizes = sizes_for(self.pattern, extents)
        if not sizes or self.kernel is None or not self.kernel.signature.requirements:
            return sizes is not None
        # Where a reshape does not fit, the function must get the error itself: it may have a way around.
        signature, named = self.kernel.signature, {variable.name: size for variable, size in sizes.items()}
        values = [named[name] for name in signature.sizes]
        return all(evaluate_size(each.condition, values) for each in signature.requirements)


class _Family:
    """The kernels for calls that differ only in their arrays' leading extents."""

    def __init__(self) -> None:
        self.variants: list[_Variant] = []
        self.seen: list[Extents] = []
        self.exact: tuple[Extents, Trace] | None = None
        """The latest trace that had no size variables."""
        self.needs_constant_shapes = False

    def find(self, extents: Extents) -> _Variant | None:
        return next((variant for variant in self.variants if variant.serves(extents)), None)


class _GpuCall:
    """A kernel's prepared call, for the function's own arguments. None of those is a container."""

    def __init__(self, prepared: PreparedCall, call: Call, traced: Trace) -> None:
        self._prepared, self._traced = prepared, traced
        self._positions = [k for k, kind in enumerate(call.kinds) if type(kind) is not Constant]
        self._passed = [each for each in call.inputs if type(each) is float]
        """The latest floats that were within the options' limits."""
        count = traced.answer.output_count
        own_structure = Branch(tuple, (), (None,) * count) if count > 1 else None
        self._is_finished = traced.answer.structure == own_structure

    def __call__(self, values: Sequence[Any]) -> Any:
        """Return what the function returns, or ``None`` if the call is declined."""
        inputs = [values[position] for position in self._positions]
        if self._traced.limits and (floats := [x for x in inputs if type(x) is float]) != self._passed:
            _check_options(self._traced, inputs)
            self._passed = floats
        result = self._prepared(inputs)
        return result if result is None or self._is_finished else _finish(self._traced.answer, result)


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
        self._gpu_calls: CallCache[_GpuCall] | None = None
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
        options = (self._convention.static, self._convention.donated, self._rewrites, self._dynamic_batch)
        return global_name(self) or (Jitted, (self._function, self._target and str(self._target), *options))

    def __repr__(self) -> str:
        return f"<jitted function {self._name}>"

    @property
    def _name(self) -> str:
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        return str(getattr(function, "__name__", type(function).__name__)).strip("<>")

    def _call(self, /, *args: Any, **keywords: Any) -> Any:
        if (gpu_calls := self._gpu_calls) is not None:
            repeat = gpu_calls.get(self._gpu_key(gpu_calls, args, keywords))
            if repeat is not None and (result := repeat((*args, *keywords.values()))) is not None:
                return result
        if any(map(is_foreign, args)):
            return self._call_with_views(args, keywords)
        call = self._convention.sort(args, keywords)
        if any(type(kind) is Symbol for kind in call.kinds):
            return self._function(*args, **keywords)
        key, extents = family_and_extents(call)
        family = self._families.get(key)
        variant = (family and family.find(extents)) or self._compile(call, key, extents)
        _check_options(variant.traced, call.inputs)
        if variant.kernel is None:
            return variant.traced.answer.assemble(())
        result = variant.kernel(*call.inputs)
        if isinstance(variant.kernel, CpuKernel):
            self._remember(_plan(call, (*args, *keywords.values()), variant.kernel, variant.traced))
        else:
            self._remember_on_gpu(args, keywords, call, variant)
        return _finish(variant.traced.answer, result)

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

    def _remember_on_gpu(
        self, args: Sequence[Any], keywords: dict[str, Any], call: Call, variant: _Variant
    ) -> None:
        from tedsl.runtime.cuda.kernel import CudaKernel
        from tedsl.runtime.cuda.prepared import CallCache

        if isinstance(variant.kernel, CudaKernel) and (prepared := variant.kernel.prepared_for(call.inputs)):
            gpu_calls = self._gpu_calls = self._gpu_calls or CallCache()
            if key := self._gpu_key(gpu_calls, args, keywords):
                gpu_calls.add(key, _GpuCall(prepared, call, variant.traced))

    def _gpu_key(self, cache: CallCache[_GpuCall], args: Sequence[Any], keywords: dict[str, Any]) -> Hashable:
        if not keywords and not self._convention.static:
            return cache.key(args)
        key = cache.key((*args, *keywords.values()))
        static = self._convention.static and self._convention.static_floats(args, keywords)
        return key and (key, tuple(keywords), static)

    def _compile(self, call: Call, key: Hashable, extents: Extents) -> _Variant:
        # A lock for each process: the child of a fork may inherit one that is held.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            family = self._families.get(key) or _Family()
            variant = family.find(extents)
            if variant is None:
                variant = self._generalised(call, family, extents) or self._exact(call, family, extents)
                family.variants = [*family.variants, variant][-_MOST_VARIANTS:]
                family.seen = [*family.seen, extents][-_MOST_VARIANTS:]
                self._families[key] = family
                self.compile_count += 1
                if len(self._families) > _MOST_FAMILIES:
                    del self._families[next(iter(self._families))]
            return variant

    def _exact(self, call: Call, family: _Family, extents: Extents) -> _Variant:
        traced = trace(self._function, call, call.kinds)
        _check_options(traced, call.inputs)  # Before the wait for the compiler.
        variant = self._variant(call, traced, extents)
        family.exact = extents, traced
        return variant

    def _generalised(self, call: Call, family: _Family, extents: Extents) -> _Variant | None:
        """Compile for symbolic leading extents, if they have changed and the function allows it."""
        if not self._dynamic_batch or family.exact is None or family.needs_constant_shapes:
            return None
        if any(sizes_for(variant.pattern, extents) for variant in family.variants):
            return None  # It has been done, and these extents do not meet the kernel's conditions.
        if has_records() and self._program(call, trace(self._function, call, call.kinds)).recorded_choices():
            return None  # This very shape has been tuned.
        from tedsl.driver.equivalence import specialises_to

        earlier, exact = family.exact
        pattern = generalise([*family.seen, earlier, extents])
        sizes = sizes_for(pattern, earlier) or {}
        with contextlib.suppress(Exception):
            traced = trace(self._function, call, with_pattern(call.kinds, pattern), sizes)
            limits_sizes = any(each.role is Role.SIZE for option, _ in traced.limits for each in option.free)
            if not (traced.inspects_sizes or limits_sizes) and specialises_to(traced, sizes, exact):
                variant = self._variant(call, traced, pattern)
                if variant.serves(extents):
                    return variant
        # Whatever the function does with a real extent, it gets one from now on. If the call itself is
        # at fault, this raises the error, and the next call may still generalise.
        variant = self._exact(call, family, extents)
        family.needs_constant_shapes = True
        return variant

    def _variant(self, call: Call, traced: Trace, pattern: Pattern) -> _Variant:
        kernel = build_trusted(self._program(call, traced)) if traced.outputs else None
        return _Variant(pattern, kernel, traced)

    def _program(self, call: Call, traced: Trace) -> Program:
        target = resolve_target(self._target or call.default_target)
        return Program(self._name, traced.inputs, traced.outputs, target, traced.donated, self._rewrites)


def _finish(answer: Answer, result: Any) -> Any:
    return answer.assemble(result if answer.output_count > 1 else (result,))


def _check_options(traced: Trace, inputs: Sequence[Any]) -> None:
    if traced.limits:
        from tedsl.driver.options import check_options

        check_options(traced, inputs)


def _plan(call: Call, values: Sequence[Any], kernel: CpuKernel, traced: Trace) -> Plan | None:
    """Turn the kernel's plan for its inputs into one for the function's own arguments."""
    if any(type(kind) is Constant and kind.may_change for kind in call.kinds):
        return None
    answer = traced.answer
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
    if traced.limits:
        from tedsl.driver.options import limited_guards

        plan = plan._replace(guards=limited_guards(traced, plan.guards, call.inputs))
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
