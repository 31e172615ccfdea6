"""A kernel that runs on the CPU."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tedsl.codegen.llvm.abi import ENTRY, NO_TILES, OUT_OF_MEMORY
from tedsl.errors import TargetError
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import numpy_dtype
from tedsl.ir.foreign import address_of, linked_symbols, pointer_symbols
from tedsl.ir.signature import ERROR_WORDS, Signature
from tedsl.runtime.arguments import Binding, index_error, is_array_parameter, spread
from tedsl.runtime.artifact import Artifact
from tedsl.runtime.cpu.loader import LoadedCode
from tedsl.runtime.cpu.native import MAX_SLOTS
from tedsl.runtime.cpu.plans import Dispatcher, Fresh, Plan, Result, array_guard, constant_guard, float_guard
from tedsl.runtime.cpu.threads import notice_torch, runtime_address
from tedsl.runtime.kernel import Kernel
from tedsl.runtime.staging import bind_arrays, conforms, run_on_numpy, through_views
from tedsl.target.host import why_not_runnable

_KernelFunction = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
# A call this small keeps the GIL, unless its first, cold run showed that it loops over something else.
_BRIEF_ELEMENTS = 2048
_BRIEF_SECONDS = 1e-3


class WorkspaceError(TargetError, MemoryError):
    """A kernel could not get its scratch memory."""


class CpuKernel(Kernel):
    """The code is loaded at the first call, so a kernel for another CPU can be read and exported."""

    _NATIVE_SUFFIX = ".o"

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        if not {"kernel.o", "kernel.ll"} <= artifact.files.keys():
            raise TargetError(f"the file of kernel {self.name!r} holds no code for a CPU; export it again")
        self._dispatcher = Dispatcher()
        self._seconds = math.inf

    def plan_for(self, args: Sequence[Any]) -> Plan | None:
        """Return a plan for calls like this valid one, unless its arguments need Python's care."""
        parameters = self.signature.parameters
        values = spread(self.signature, args)
        passed = [position for position, value in enumerate(values) if value is not None]
        arrays = [position for position in passed if is_array_parameter(parameters[position])]
        if len(passed) != len(args) or not all(_is_plain(values[position]) for position in arrays):
            return None
        binding = bind_arrays(self.signature, values)
        outputs = [position for position, parameter in enumerate(parameters) if parameter.role == "output"]
        # For each array that the kernel writes, the position of the output that it is.
        written = {parameters[k].overwrites if k not in passed else k: k for k in outputs}
        if len(binding.slots) > MAX_SLOTS or any(parameters[k].overwrites is not None for k in arrays):
            return None

        shapes, slots = _generalised(self.signature, binding)
        guards = []
        for position in passed:
            value, output = values[position], written.get(position, position)
            if position in arrays:
                if position in written and not value.flags.writeable:
                    return None
                guards.append(
                    array_guard(value.dtype, shapes[position], position, output, position in written)
                )
            elif type(value) is float:
                guards.append(float_guard(position))
            elif type(value) in (int, bool):
                guards.append(constant_guard(value))
            else:
                return None
        disjoint = [(a, b) for a, b in itertools.combinations(arrays, 2) if a in written or b in written]
        results: list[Result] = []
        for position in outputs:
            holder = position if position in passed else parameters[position].overwrites
            fresh = Fresh(position, numpy_dtype(parameters[position].dtype), shapes[position])
            results.append(fresh if holder is None else passed.index(holder))
        elements = sum(map(math.prod, binding.shapes))
        return Plan(
            guards,
            self._code.addresses[ENTRY],
            runtime_address(),
            slots,
            disjoint,
            [result for result in results if isinstance(result, Fresh)],
            results[0] if len(results) == 1 else tuple(results),
            self._raise_fault,
            brief=slots == binding.slots and elements <= _BRIEF_ELEMENTS and self._seconds < _BRIEF_SECONDS,
        )

    def export(self, path: str | os.PathLike[str]) -> list[str]:
        if self._pointers:
            raise TargetError(
                f"kernel {self.name!r} calls a ctypes function, whose address means nothing to another "
                "process; give te.call_extern the function's name, or its source"
            )
        return super().export(path)

    @property
    def _pointers(self) -> list[str]:
        return pointer_symbols(self._artifact.files["kernel.ll"].decode())

    @cached_property
    def _code(self) -> LoadedCode:
        reason = why_not_runnable(self.target)
        if reason:
            raise TargetError(f'kernel {self.name!r} cannot run here: {reason}; build it for "llvm"')
        files = self._artifact.files
        imports = {symbol: address_of(symbol) for symbol in self._pointers}
        try:
            code = LoadedCode(files["kernel.o"], [ENTRY], imports)
        except TargetError:
            # LLVM's error does not say which function it missed.
            for symbol in linked_symbols(files["kernel.ll"].decode()):
                address_of(symbol)
            raise
        self.__call__ = self._dispatcher.entry(self._call_by_position)
        return code

    def _call(self, *args: Any) -> Any:
        if self._needs_views(args):
            notice_torch()
            return through_views(self.signature, args, self.__call__)
        result = run_on_numpy(self.signature, args, self._run)
        plan = self.plan_for(args)
        if plan:
            self._dispatcher.add(plan)
        return result

    def _needs_views(self, args: Sequence[Any]) -> bool:
        return any(
            type(value) is not np.ndarray and value is not None and is_array_parameter(parameter)
            for parameter, value in zip(self.signature.parameters, spread(self.signature, args), strict=True)
        )

    def _run(self, arrays: list[Any], binding: Binding) -> None:
        function = _KernelFunction(self._code.addresses[ENTRY])
        error = (ctypes.c_int64 * ERROR_WORDS)()
        slots, runtime = (ctypes.c_int64 * len(binding.slots))(*binding.slots), runtime_address()
        start = time.perf_counter()
        status = function(slots, runtime, error)
        self._seconds = time.perf_counter() - start
        if status or error[0]:
            self._raise_fault(struct.pack(f"{1 + ERROR_WORDS}q", status, *error))

    def _raise_fault(self, report: bytes) -> NoReturn:
        status, *error = struct.unpack(f"{1 + ERROR_WORDS}q", report)
        if status == OUT_OF_MEMORY:
            raise WorkspaceError(
                f"kernel {self.name!r} could not allocate {error[1]:,} bytes of workspace, and wrote "
                "nothing; use smaller arrays, or a schedule that keeps less in memory at once"
            )
        if status == NO_TILES:
            raise TargetError(
                f"kernel {self.name!r} uses AMX, which the system refuses to this process; "
                'build it for "llvm -mattr=-amx-tile"'
            )
        raise index_error(self.signature, error)

    def _sources(self) -> dict[str, Callable[[], str]]:
        from tedsl.codegen.llvm.compile import assembly, optimised_source

        source = self._artifact.files["kernel.ll"].decode()
        return {
            "llvm": lambda: optimised_source(source, self.target),
            "asm": lambda: assembly(source, self.target),
        }

    def _native_files(self, path: str) -> dict[str, bytes]:
        from tedsl.runtime.cpu.c_export import object_and_header

        code, header = object_and_header(self._artifact, os.path.basename(path).removesuffix(".o"))
        return {path: code, path.removesuffix(".o") + ".h": header.encode()}


def _generalised(signature: Signature, binding: Binding) -> tuple[list[tuple[int, ...]], list[int]]:
    """Return a plan's shapes and slots: with variables if any sizes would do, or else this call's."""
    first = len(signature.parameters)
    extents = [size for parameter in signature.parameters for size in parameter.shape]
    if (
        signature.requirements
        or any(parameter.role == "size" for parameter in signature.parameters)
        or any(not isinstance(size, int) and size[0] != "size" for size in extents)
        or any(size < 2 for size in binding.sizes)
    ):
        return binding.shapes, binding.slots
    shapes = [
        tuple(size if isinstance(size, int) else ~(first + size[1]) for size in parameter.shape)
        for parameter in signature.parameters
    ]
    return shapes, binding.slots[:first] + [-1] * len(binding.sizes)


def _is_plain(value: object) -> bool:
    return type(value) is np.ndarray and conforms(value)
