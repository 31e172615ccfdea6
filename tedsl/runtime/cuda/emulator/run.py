"""Runs a whole device program in the emulator, on copies of the caller's arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tedsl.codegen.cuda.program import (
    Argument,
    DeviceProgram,
    Product,
    SizedLaunch,
    sized_steps,
)
from tedsl.ir.dtypes import numpy_dtype
from tedsl.ir.signature import ERROR_WORDS, evaluate_size
from tedsl.runtime.arguments import Binding
from tedsl.runtime.cuda.emulator import core
from tedsl.runtime.cuda.emulator.device_memory import Memory
from tedsl.runtime.cuda.emulator.module import Module
from tedsl.runtime.cuda.emulator.products import multiply
from tedsl.runtime.cuda.emulator.traffic import BufferTraffic, Traffic


def emulate(
    program: DeviceProgram, module: Module, values: Sequence[Any], binding: Binding, shared_limit: int
) -> tuple[Traffic, list[int]]:
    """Run ``program``, and return what was counted and the error slot.

    ``values`` has a NumPy array for each array parameter. After a fault, no output has changed.
    """
    sizes = binding.sizes
    steps = sized_steps(program, sizes, shared_limit)
    parameters = program.signature.parameters
    memories = _place_arrays(program, values)
    workspace = [
        Memory(name, max(evaluate_size(size, sizes), 0), numpy_dtype(dtype).itemsize, None, True)
        for name, dtype, size, _ in program.workspace
    ]
    words = np.zeros(ERROR_WORDS, np.int64)
    error = Memory("the error slot", words.nbytes, words.itemsize, words, writable=True)

    # An output that overwrites an input shares its memory, and is counted under the input's name.
    owned = [*dict.fromkeys(memories.values()), *workspace]
    buffers = (core.Buffer * (len(owned) + 1))(*(memory.buffer for memory in [*owned, error]))
    slots = {
        "parameter": [memories[k].address if k in memories else v for k, v in enumerate(binding.slots)],
        "workspace": [memory.address for memory in workspace],
        "error": [error.address],
    }
    held = {Argument("parameter", position): memory for position, memory in memories.items()}
    held |= {Argument("workspace", number): memory for number, memory in enumerate(workspace)}
    with module.load() as loaded:
        for step in steps:
            if isinstance(step, Product):
                multiply(step, [held[each] for each in step.arguments])
            else:
                arguments = [
                    value if kind == "size" else slots[kind][value] for kind, value in step.arguments
                ]
                loaded.launch(step, arguments, buffers)
            _share_places(program, step.arguments, held)

    for position, parameter in enumerate(parameters):
        if parameter.role == "output":
            memories[position].copy_to(values[position])
    launches = [each for each in steps if isinstance(each, SizedLaunch)]
    return Traffic(launches, _count(buffers[:-1])), error.view(words).tolist()


def _share_places(program: DeviceProgram, used: Sequence[Argument], held: Mapping[Argument, Memory]) -> None:
    """On a GPU, a workspace buffer may lie inside an output. A step that uses one undefines the other."""
    for number, buffer in enumerate(program.workspace):
        if buffer.inside:
            guest, host = Argument("workspace", number), Argument("parameter", buffer.inside[0])
            if guest in used:
                held[host].forget(buffer.inside[1], held[guest].data.size)
            if host in used:
                held[guest].forget(0, held[guest].data.size)


def _place_arrays(program: DeviceProgram, values: Sequence[Any]) -> dict[int, Memory]:
    parameters = program.signature.parameters
    donors = {k: p.overwrites for k, p in enumerate(parameters) if p.overwrites is not None}
    memories = {}
    for position, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        if parameter.role in ("input", "output") and position not in donors:
            contents = value if parameter.role == "input" else None
            writable = parameter.role == "output" or position in donors.values()
            memories[position] = Memory(parameter.name, value.nbytes, value.itemsize, contents, writable)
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
