"""``jit``: compile a Python function on tensors for the arrays that it is called with."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tedsl.autodiff.controls import global_name
from tedsl.driver.calls import Call, Convention, Symbol, default_target, function_name
from tedsl.driver.program import Program
from tedsl.driver.pytree import flatten, unflatten
from tedsl.driver.scheduling import checked_budget, has_records
from tedsl.driver.self_check import build_trusted
from tedsl.driver.sharing import Variant
from tedsl.driver.shortcuts import Shortcuts, finish, need_autograd
from tedsl.driver.specialise import Found, Specialiser
from tedsl.driver.strided import StridedKernels, is_worth_it
from tedsl.driver.targets import resolve_target
from tedsl.driver.tracing import Graph
from tedsl.errors import DTypeError, ScheduleError, VerificationError
from tedsl.runtime.arrays import host_view, is_foreign, is_on_gpu, note_written, output_wrapper
from tedsl.runtime.cpu.threads import notice_torch
from tedsl.runtime.kernel import Kernel
from tedsl.target import Target, parse_target

if TYPE_CHECKING:
    from tedsl.torch._resolver import Resolver


def jit(
    fn: Callable[..., Any] | None = None,
    target: str | Target | None = None,
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    *,
    rewrites: bool | Iterable[str] = True,
    memory_budget: int | None = None,
    dynamic_batch: bool = True,
) -> Any:
    """Return a function that traces, schedules and compiles ``fn`` for the arrays it is given.

    ``fn`` is traced again whenever an argument's shape, a global or an attribute that it reads has changed.

    - ``target`` defaults to the device that holds the arrays.
    - Float arguments are inputs of the kernel. Those named in ``static_argnames`` are constants.
    - An array whose position is in ``donate_argnums`` may be overwritten by a result of its shape and dtype.
    - ``rewrites`` and ``memory_budget`` are passed to ``auto_schedule``.
    - ``dynamic_batch=False`` compiles a kernel for each shape. By default, shapes share kernels.
    """
    options = target, static_argnames, donate_argnums, rewrites, dynamic_batch, checked_budget(memory_budget)
    return (lambda fn: Jitted(fn, *options)) if fn is None else Jitted(fn, *options)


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
        memory_budget: int | None,
    ) -> None:
        if not callable(function) or isinstance(function, Kernel):
            raise DTypeError(f"jit takes a Python function on tensors, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._target = None if target is None else parse_target(target)
        self._convention = Convention(function, static_argnames, donate_argnums)
        self._rewrites = sorted(rewrites, key=str) if isinstance(rewrites, (set, frozenset)) else rewrites
        self._dynamic_batch, self._memory_budget = dynamic_batch, memory_budget
        self.compile_count = 0
        """How many kernels this function has needed, whether compiled or found on disk."""
        self.clear()

    def clear(self) -> None:
        """Forget the kernels, so that the next call traces the function again."""
        self._specialiser = Specialiser(self._function, False, self._dynamic_batch)
        self._resolver: Resolver | None = None
        self._may_have_effects = True
        self.__call__: Callable[..., Any] = self._call

    def program(self, /, *args: Any, **keywords: Any) -> Program:
        """Trace the function for exactly these arguments, for which placeholders may stand in."""
        call = self._convention.sort(args, keywords)
        traced, captures, _ = self._specialiser.trace(call, self._specialiser.state(call))
        return self._program(traced.graph, _is_for_gpu(call, captures.values))

    def kernel_inputs(self, /, *args: Any, **keywords: Any) -> list[Any]:
        """Return what the program's kernel takes: these arrays and floats, and the captured arrays."""
        call = self._convention.sort(args, keywords)
        return [*call.inputs, *self._specialiser.trace(call, self._specialiser.state(call))[1].values]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        convention = self._convention.static, self._convention.donated
        options = *convention, self._rewrites, self._dynamic_batch, self._memory_budget
        return global_name(self) or (Jitted, (self._function, self._target and str(self._target), *options))

    def __repr__(self) -> str:
        return f"<jitted function {function_name(self._function)}>"

    def _call(self, /, *args: Any, **keywords: Any) -> Any:
        compiler: Any = "torch._dynamo" in sys.modules and sys.modules["torch"].compiler
        if compiler and compiler.is_dynamo_compiling():
            return compiler.disable(self._call)(*args, **keywords)  # Else it would compile this compiler.
        if any(map(is_foreign, args)) and not need_autograd(args):
            return self._call_with_views(args, keywords)
        call = self._convention.sort(args, keywords)
        if Symbol in map(type, call.kinds):
            return self._function(*args, **keywords)
        inputs = call.inputs
        if need_autograd(inputs) or self._has_effects_and_parameters(call):
            return self._recorded(args, keywords)
        found = self._find(call, inputs)
        specialisation, hidden, snapshot = found
        if need_autograd(hidden):
            return self._recorded(args, keywords)
        if specialisation.options.limits:
            from tedsl.driver.options import check_options

            check_options(specialisation.options, inputs)
        if not specialisation.answer.output_count:
            return specialisation.answer.assemble(())
        on_gpu = _is_for_gpu(call, hidden)
        views = [host_view(each, "a captured array") if is_foreign(each) else each for each in hidden]
        values = [*inputs, *views]
        if any(map(is_worth_it, values)) and (
            own := self._strided(specialisation.variant, on_gpu).prepare(values)
        ):
            return finish(specialisation.answer, own())
        try:
            kernel = self._kernel(specialisation.variant, on_gpu)
        except (ScheduleError, VerificationError):
            if not specialisation.variant.give_up():
                raise
            self._specialiser.forget_calls()
            return self._call(*args, **keywords)
        result = kernel(*values)
        if snapshot:
            if snapshot.shortcuts is None:
                snapshot.shortcuts = Shortcuts(snapshot.state, self._convention, self._call)
            snapshot.shortcuts.add(args, keywords, call, found, kernel)
            self.__call__ = snapshot.shortcuts.entry
        return finish(specialisation.answer, result)

    def _has_effects_and_parameters(self, call: Call) -> bool:
        """A trace would show whether autograd is needed, but such a function must not then run again."""
        if not self._may_have_effects or "torch" not in sys.modules:
            return False
        state = self._specialiser.state(call)
        self._may_have_effects = state.has_effects
        return state.has_effects and need_autograd(state.tensors)

    def _find(self, call: Call, inputs: Sequence[Any]) -> Found:
        key: Hashable = call.arguments, call.keywords, tuple(call.kinds)

        def is_tuned(graph: Graph) -> bool:
            return has_records() and bool(self._program(graph, _is_for_gpu(call, ())).recorded_choices())

        specialiser, objects = self._specialiser, call.objects
        return specialiser.known(objects, key, inputs) or specialiser.specialise(call, objects, key, is_tuned)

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

    def _recorded(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Make the call one that PyTorch's autograd records."""
        if self._resolver is None:
            from tedsl.torch._resolver import Resolver

            self._resolver = Resolver(self._function, self._convention.static, self._build)
        return self._resolver.call_with_arrays(args, keywords)

    def _kernel(self, variant: Variant, on_gpu: bool) -> Kernel:
        if on_gpu not in variant.compiled:
            with self._specialiser.lock:
                if on_gpu not in variant.compiled:
                    variant.compiled[on_gpu] = self._build(variant.graph, on_gpu)
        kernel: Kernel = variant.compiled[on_gpu]
        return kernel

    def _strided(self, variant: Variant, on_gpu: bool) -> StridedKernels:
        if (StridedKernels, on_gpu) not in variant.compiled:
            target = parse_target(self._target or default_target(on_gpu))
            on_host = target.kind == "llvm" or target.emulate
            own = StridedKernels(variant.graph, on_host, functools.partial(self._build, on_gpu=on_gpu))
            variant.compiled.setdefault((StridedKernels, on_gpu), own)
        kernels: StridedKernels = variant.compiled[StridedKernels, on_gpu]
        return kernels

    def _build(self, graph: Graph, on_gpu: bool) -> Kernel:
        kernel = build_trusted(self._program(graph, on_gpu))
        self.compile_count += 1
        return kernel

    def _program(self, graph: Graph, on_gpu: bool) -> Program:
        target = resolve_target(self._target or default_target(on_gpu))
        name = function_name(self._function)
        return Program(
            name, graph.inputs, graph.outputs, target, graph.donated, self._rewrites, self._memory_budget
        )


def _is_for_gpu(call: Call, hidden: Sequence[Any]) -> bool:
    return any(getattr(kind, "on_gpu", False) for kind in call.kinds) or any(map(is_on_gpu, hidden))
