"""Repeat a jitted call that Python has checked once: through a plan on a CPU, or a prepared call on a GPU."""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tedsl.driver.calls import Call, Constant, Convention
from tedsl.driver.purity import torch_class
from tedsl.driver.pytree import Branch, only_tuples, unflatten
from tedsl.driver.specialise import Found
from tedsl.driver.state import State
from tedsl.driver.tracing import Answer
from tedsl.runtime.arguments import spread
from tedsl.runtime.cpu.kernel import CpuKernel
from tedsl.runtime.cpu.plans import Dispatcher, Fresh, Plan, Result, constant_guard
from tedsl.runtime.kernel import Kernel
from tedsl.runtime.staging import bind_arrays

if TYPE_CHECKING:
    from tedsl.runtime.cuda.prepared import CallCache, PreparedCall

_MISSED = object()
_CODE = (enum.Enum, type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Shortcuts:
    """``entry`` takes a function's arguments. It calls ``miss`` for a new kind of call, or a new state."""

    def __init__(self, state: State, convention: Convention, miss: Callable[..., Any]) -> None:
        self._state, self._convention, self._miss = state, convention, miss
        self._dispatcher: Dispatcher | None = None
        self._gpu_calls: CallCache[_GpuCall] | None = None
        self._tokens: dict[int, str] = {}
        """What stands for each object among the arguments, by identity. The guards fail once it is gone."""
        self.entry = miss

    def add(
        self, args: Sequence[Any], keywords: dict[str, Any], call: Call, found: Found, kernel: Kernel
    ) -> None:
        # A shortcut keeps its arguments alive, and holds the addresses of the hidden inputs.
        objects = {id(each) for each in call.identities if not isinstance(each, _CODE)}
        positions = [k for k, each in enumerate(args) if id(each) in objects]
        if len(positions) < sum(id(each) in objects for each in call.identities):
            return
        if not all(type(args[k]).__weakrefoffset__ for k in positions):
            return
        if not all(type(each) in (np.ndarray, int, float) for each in found.hidden):
            return
        for position in positions:
            self._tokens.setdefault(id(args[position]), f"\0object {position}")
        args = [self._tokens.get(id(each), each) for each in args]
        if not isinstance(kernel, CpuKernel):
            self._add_on_gpu(args, keywords, call, found, kernel)
        elif plan := _plan(call, (*args, *keywords.values()), kernel, found):
            if self._dispatcher is None:
                self._dispatcher = Dispatcher()
                self._chain()
            self._dispatcher.add(plan)

    def _chain(self) -> None:
        miss, unchanged, tokens = self._miss, self._state.unchanged, self._tokens
        assert unchanged is not None
        entry = self._on_gpu if self._gpu_calls is not None else self._fall_back
        entry = entry if self._dispatcher is None else self._dispatcher.entry(entry)

        def guarded(*args: Any, **keywords: Any) -> Any:
            return (entry if unchanged() else miss)(*args, **keywords)

        def with_tokens(*args: Any, **keywords: Any) -> Any:
            result = entry(*map(tokens.get, map(id, args), args), **keywords) if unchanged() else _MISSED
            return miss(*args, **keywords) if result is _MISSED else result

        self.entry = with_tokens if tokens else guarded if self._state.guard_count else entry

    def _fall_back(self, /, *args: Any, **keywords: Any) -> Any:
        return _MISSED if self._tokens else self._miss(*args, **keywords)

    def _add_on_gpu(
        self, args: Sequence[Any], keywords: dict[str, Any], call: Call, found: Found, kernel: Any
    ) -> None:
        from tedsl.runtime.cuda.prepared import CallCache

        if found.specialisation.true_floats:
            return  # The keys do not hold floats.
        if prepared := kernel.prepared_for([*call.inputs, *found.hidden]):
            if self._gpu_calls is None:
                self._gpu_calls = CallCache()
                self._chain()
            if key := self._gpu_key(args, keywords):
                self._gpu_calls.add(key, _GpuCall(prepared, call, found))

    def _on_gpu(self, /, *args: Any, **keywords: Any) -> Any:
        repeat = self._gpu_calls.get(self._gpu_key(args, keywords))  # type: ignore[union-attr]
        result = None if repeat is None else repeat((*args, *keywords.values()))
        return self._fall_back(*args, **keywords) if result is None else result

    def _gpu_key(self, args: Sequence[Any], keywords: dict[str, Any]) -> Hashable:
        key = self._gpu_calls.key((*args, *keywords.values()))  # type: ignore[union-attr]
        if not keywords and not self._convention.static:
            return key
        static = self._convention.static and self._convention.static_floats(args, keywords)
        return key and (key, tuple(keywords), static)


class _GpuCall:
    """A kernel's prepared call, for the function's own arguments. None of those is a container."""

    def __init__(self, prepared: PreparedCall, call: Call, found: Found) -> None:
        self._prepared, self._hidden = prepared, found.hidden
        self._answer, self._options = found.specialisation.answer, found.specialisation.options
        self._positions = [k for k, kind in enumerate(call.kinds) if type(kind) is not Constant]
        self._passed = [each for each in call.inputs if type(each) is float]
        """The latest floats that were within the options' limits."""
        self._checks_grad_mode = any(hasattr(each, "requires_grad") for each in call.inputs)
        count = self._answer.output_count
        own_structure = Branch(tuple, (), (None,) * count) if count > 1 else None
        self._is_finished = self._answer.structure == own_structure

    def __call__(self, values: Sequence[Any]) -> Any:
        """Return what the function returns, or ``None`` if the call is declined."""
        inputs = [values[position] for position in self._positions]
        if self._checks_grad_mode and need_autograd(inputs):
            return None
        if self._options.limits and (floats := [x for x in inputs if type(x) is float]) != self._passed:
            from tedsl.driver.options import check_options

            check_options(self._options, inputs)
            self._passed = floats
        result = self._prepared(inputs + self._hidden)
        return result if result is None or self._is_finished else finish(self._answer, result)


def need_autograd(values: Sequence[Any]) -> bool:
    """Whether PyTorch has to see a call on these: for a gradient, a tangent, a transform or a tracer."""
    tensor = torch_class("Tensor")
    tensors = [each for each in values if isinstance(each, tensor)]
    if not tensors:
        return False
    torch = sys.modules["torch"]
    return bool(
        (torch.is_grad_enabled() and any([each.requires_grad for each in tensors]))
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    )


def finish(answer: Answer, result: Any) -> Any:
    return answer.assemble(result if answer.output_count > 1 else (result,))


def _plan(call: Call, values: Sequence[Any], kernel: CpuKernel, found: Found) -> Plan | None:
    """Turn the kernel's plan for its inputs into one for the function's own arguments."""
    _, answer, options, _, _, true_floats = found.specialisation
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
    inputs = [*call.inputs, *found.hidden]
    plan = kernel.plan_for(inputs)
    if plan is None:
        return None
    own = plan.guards[: len(positions)]
    if options.limits:
        from tedsl.driver.options import limited_guards

        own = limited_guards(options, own, inputs)
    pairs = zip(positions, own, strict=True)
    guards = {k: guard for k, guard in pairs if not (true_floats and type(values[k]) is float)}
    outputs: Any = plan.result if answer.output_count > 1 else (plan.result,)
    moved: list[Result] = [each if isinstance(each, Fresh) else positions[each] for each in outputs]
    native = only_tuples(answer.structure) and not answer.constants
    # With the sizes filled in, the plan serves only this shape: another must be traced.
    slots = bind_arrays(kernel.signature, spread(kernel.signature, inputs)).slots
    for position in range(len(positions), len(inputs)):
        if type(inputs[position]) is np.ndarray:  # It is a copy, which no argument overlaps.
            slots[position] = inputs[position].ctypes.data
    return plan._replace(
        guards=[guards.get(position) or constant_guard(value) for position, value in enumerate(values)],
        slots=slots,
        disjoint=[pair for pair in plan.disjoint if max(pair) < len(positions)],
        keywords=call.keywords,
        result=unflatten(answer.structure, moved) if native else tuple(moved),
        raise_fault=functools.partial(_raise_fault, plan.raise_fault, found.hidden),
        finish=None if native else answer.assemble,
    )


def _raise_fault(raise_fault: Callable[[bytes], object], kept_alive: object, report: bytes) -> object:
    return raise_fault(report)
