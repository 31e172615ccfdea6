"""Runs a whole device program in the emulator, on copies of the caller's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tedsl.codegen.cuda.program import WORKSPACE_ALIGNMENT, DeviceProgram, sized_launches
from tedsl.ir.dtypes import numpy_dtype
from tedsl.ir.signature import ERROR_WORDS, evaluate_size
from tedsl.runtime.arguments import Binding
from tedsl.runtime.cuda.emulator import core
from tedsl.runtime.cuda.emulator.module import Module
from tedsl.runtime.cuda.emulator.traffic import BufferTraffic, Traffic

# An access this near a buffer cannot land in another one. The pages between are never touched.
_GUARD_BYTES = 1 << 16


class _Memory:
    """One buffer of emulated device memory, aligned as the driver aligns allocations."""

    def __init__(self, name: str, size: int, item: int, contents: np.ndarray | None, writable: bool) -> None:
        whole = np.empty(size + 2 * _GUARD_BYTES + WORKSPACE_ALIGNMENT, np.uint8)
        start = _GUARD_BYTES + -whole.ctypes.data % WORKSPACE_ALIGNMENT
        self.data = whole[start : start + size]
        self.address = whole.ctypes.data + start
        self.written = np.zeros(size // item + 1, np.uint8) if contents is None else None
        if contents is not None:
            self.view(contents)[...] = contents
        flags = None if self.written is None else self.written.ctypes.data
        self.buffer = core.Buffer(name.encode(errors="replace"), self.address, size, item, writable, flags)

    def view(self, like: np.ndarray) -> np.ndarray:
        return self.data.view(like.dtype).reshape(like.shape)

    def copy_to(self, array: np.ndarray) -> None:
        """Give ``array`` what kernels stored here, and leave the rest of it alone."""
        stored = True if self.written is None else self.written[:-1].view(bool).reshape(array.shape)
        np.copyto(array, self.view(array), where=stored)


def emulate(
    program: DeviceProgram, module: Module, values: Sequence[Any], binding: Binding, shared_limit: int
) -> tuple[Traffic, list[int]]:
    """Run ``program``, and return what was counted and the error slot.

    ``values`` has a NumPy array for each array parameter. After a fault, no output has changed.
    """
    sizes = binding.sizes
    launches = sized_launches(program, sizes, shared_limit)
    parameters = program.signature.parameters
    memories = _place_arrays(program, values)
    workspace = [
        _Memory(name, max(evaluate_size(size, sizes), 0), numpy_dtype(dtype).itemsize, None, True)
        for name, dtype, size in program.workspace
    ]
    words = np.zeros(ERROR_WORDS, np.int64)
    error = _Memory("the error slot", words.nbytes, words.itemsize, words, writable=True)

    # An output that overwrites an input shares its memory, and is counted under the input's name.
    owned = [*dict.fromkeys(memories.values()), *workspace]
    buffers = (core.Buffer * (len(owned) + 1))(*(memory.buffer for memory in [*owned, error]))
    slots = {
        "parameter": [memories[k].address if k in memories else v for k, v in enumerate(binding.slots)],
        "workspace": [memory.address for memory in workspace],
        "error": [error.address],
    }
    with module.load() as loaded:
        for launch in launches:
            arguments = [value if kind == "size" else slots[kind][value] for kind, value in launch.arguments]
            loaded.launch(launch, arguments, buffers)

    for position, parameter in enumerate(parameters):
        if parameter.role == "output":
            memories[position].copy_to(values[position])
    return Traffic(launches, _count(buffers[:-1])), error.view(words).tolist()


def _place_arrays(program: DeviceProgram, values: Sequence[Any]) -> dict[int, _Memory]:
    parameters = program.signature.parameters
    donors = {k: p.overwrites for k, p in enumerate(parameters) if p.overwrites is not None}
    memories = {}
    for position, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        if parameter.role in ("input", "output") and position not in donors:
            contents = value if parameter.role == "input" else None
            writable = parameter.role == "output" or position in donors.values()
            memories[position] = _Memory(parameter.name, value.nbytes, value.itemsize, contents, writable)
    return memories | {position: memories[donor] for position, donor in donors.items()}


def _count(buffers: Sequence[core.Buffer]) -> dict[str, BufferTraffic]:
    counted: dict[str, BufferTraffic] = {}
    for buffer in buffers:
        name = first = buffer.name.decode()
        repeats = 1
        while name in counted:
            repeats += 1
            name = f"{first}#{repeats}"
        counted[name] = traffic = BufferTraffic()
        traffic.reads.add(buffer.reads)
        traffic.writes.add(buffer.writes)
        traffic.atomics.add(buffer.atomics)
    return counted
