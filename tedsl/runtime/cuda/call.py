"""One call on a GPU: where it runs, and how each array gets to the kernel and back."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl.codegen.cuda.program import ALIGNMENT, WORKSPACE_ALIGNMENT
from tedsl.errors import TargetError
from tedsl.ir.dtypes import numpy_dtype
from tedsl.ir.signature import Signature
from tedsl.runtime import staging
from tedsl.runtime.arguments import Binding, bind, is_array_parameter, label
from tedsl.runtime.arrays import dtype_name, is_on_gpu, note_written
from tedsl.runtime.cuda.arrays import (
    PYCUDA,
    DeviceArray,
    DeviceView,
    Library,
    address_span,
    device_view,
    item_bytes,
    library_of,
    total_bytes,
)
from tedsl.runtime.cuda.bindings import bindings_launcher
from tedsl.runtime.cuda.launcher import Launcher, chosen_stream, stream_handle
from tedsl.runtime.cuda.loaded import LoadedProgram, Plan
from tedsl.runtime.cuda.pycuda_launcher import pycuda_launcher, require_pycuda_context
from tedsl.runtime.cuda.streams import order
from tedsl.runtime.cuda.strided import copy_strided
from tedsl.runtime.dlpack import phantom


class Placement(NamedTuple):
    launcher: Launcher
    stream: Any
    libraries: dict[int, Library]
    """By position, for the arguments that are in GPU memory. The first makes the outputs."""


def place(signature: Signature, values: Sequence[Any], launcher_name: str) -> Placement:
    """Choose the device, the launcher and the stream for the values of ``spread``."""
    libraries = {
        position: library_of(value)
        for position, (parameter, value) in enumerate(zip(signature.parameters, values, strict=True))
        if value is not None and is_array_parameter(parameter) and is_on_gpu(value)
    }
    device, holder = None, 0
    for position, library in libraries.items():
        found = library.device(values[position])
        if device is None:
            device, holder = found, position
        elif found not in (None, device):
            raise TargetError(
                f"{label(signature, holder)} is on GPU {device}, but {label(signature, position)} is on "
                f"GPU {found}; move them to one device"
            )
    stream = chosen_stream.get()
    uses_pycuda = PYCUDA in libraries.values()
    if launcher_name == "pycuda" or (uses_pycuda and not launcher_name):
        launcher = pycuda_launcher(None if uses_pycuda else device)
    else:
        launcher = bindings_launcher(device)
    if uses_pycuda:
        require_pycuda_context(launcher)
    for position, library in sorted(libraries.items(), key=lambda item: not item[1].orders_memory):
        own = library.stream(values[position])
        if stream is None:
            stream = own
        elif library.orders_memory and stream_handle(own) != stream_handle(stream):
            raise TargetError(
                f"{label(signature, position)} belongs to {library.name}, whose current stream is not the "
                f"one that this call runs on; make that stream current in {library.name}"
            )
    return Placement(launcher, launcher.adopt_stream(stream or 0), libraries)


def check_capturable(signature: Signature, placement: Placement, values: Sequence[Any]) -> None:
    """Refuse the arrays that tedsl would have to copy, or to hold until an event."""
    for position, (parameter, value) in enumerate(zip(signature.parameters, values, strict=True)):
        library = placement.libraries.get(position)
        matters = is_array_parameter(parameter) and (value is not None or not placement.libraries)
        if matters and not (library and library.orders_memory):
            raise TargetError(
                f"the stream is being captured into a graph, so {label(signature, position)} must be an "
                "array of PyTorch or CuPy on the GPU; convert it before the capture starts"
            )


def call_with_host_arrays(
    signature: Signature, program: LoadedProgram, placement: Placement, arrays: list[Any], binding: Binding
) -> None:
    """Copy the conforming ``arrays`` of ``run_on_host`` in, run, copy the outputs back, and wait."""
    launcher, stream, _ = placement
    plan = program.plan(*binding.sizes)
    scratch = _Scratch(plan.workspace_bytes)
    parameters = signature.parameters
    donors = {k: p.overwrites for k, p in enumerate(parameters) if p.overwrites is not None}
    offsets = {k: scratch.take(a.nbytes) for k, a in enumerate(arrays) if a is not None and k not in donors}
    with launcher.scratch(scratch.size or 1, stream) as base:
        slots = binding.slots
        for position, (parameter, array) in enumerate(zip(parameters, arrays, strict=True)):
            if array is not None:
                slots[position] = base + offsets[donors.get(position, position)]
            if parameter.role == "input" and array.size:
                launcher.upload(slots[position], _flat_bytes(array), stream)
        program.enqueue(plan, slots, base, stream)
        for position, (parameter, array) in enumerate(zip(parameters, arrays, strict=True)):
            if parameter.role == "output" and array.size:
                launcher.download(_flat_bytes(array), slots[position], stream)
    launcher.wait_for(launcher.record(stream))
    launcher.raise_reported(program.error_slot)


def call_with_device_arrays(
    signature: Signature, program: LoadedProgram, placement: Placement, values: list[Any]
) -> tuple[Any, Binding]:
    """Put the call on its stream, without waiting. Return the outputs, and the sizes that were found."""
    launcher, stream, libraries = placement
    handle = stream_handle(stream or 0)
    views = [_view(signature, position, value, libraries, handle) for position, value in enumerate(values)]
    binding = bind(signature, [_facts(view, value) for view, value in zip(views, values, strict=True)])
    plan = program.plan(*binding.sizes)
    outputs = [
        position for position, parameter in enumerate(signature.parameters) if parameter.role == "output"
    ]
    for position in outputs:
        if views[position] is not None:
            _check_output(signature, position, views)

    first = next(iter(libraries))
    library, like = libraries[first], values[first]
    allocated = []
    for position in outputs:
        if views[position] is not None:
            continue
        parameter, shape = signature.parameters[position], binding.shapes[position]
        if parameter.overwrites is not None and _can_donate(parameter.overwrites, views):
            values[position], views[position] = values[parameter.overwrites], views[parameter.overwrites]
        else:
            values[position], address = library.empty(like, shape, parameter.dtype, launcher, stream)
            own = values[position].stream if isinstance(values[position], DeviceArray) else None
            views[position] = DeviceView(address, parameter.dtype, shape, None, stream=own)
            allocated.append(position)

    named = (views[position].stream for position in (*libraries, *allocated))
    others = {stream_handle(each) for each in named if each is not None} - {handle}
    for other in others:
        order(other, handle)
    _enqueue(signature, program, placement, (library, like), views, binding, plan)
    for other in others:
        order(handle, other)
    if not all(each.orders_memory or each is PYCUDA for each in libraries.values()):
        launcher.hold((list(values), views), stream)

    for position in outputs:
        if position in allocated:
            values[position] = library.finish(like, values[position])
        else:
            note_written(values[position])
    results = tuple(values[position] for position in outputs)
    return results[0] if len(results) == 1 else results, binding


def _enqueue(
    signature: Signature,
    program: LoadedProgram,
    placement: Placement,
    allocator: tuple[Library, Any],
    views: list[Any],
    binding: Binding,
    plan: Plan,
) -> None:
    """Launch the program, between copies of the arrays that it cannot use as they are."""
    launcher, stream, _ = placement
    parameters = signature.parameters
    # An input that is overwritten must be put where its output is worked on.
    heirs = {p.overwrites: k for k, p in enumerate(parameters) if p.overwrites is not None}
    scratch = _Scratch(plan.workspace_bytes)
    staged = {
        position: scratch.take(view.nbytes if isinstance(view, np.ndarray) else total_bytes(view))
        for position, view in enumerate(views)
        if view is not None and position not in heirs and not _conforms(view)
    }
    library, like = allocator
    lease: contextlib.AbstractContextManager[int] = contextlib.nullcontext(0)
    if scratch.size and library.orders_memory:
        _block, address = library.empty(like, (scratch.size,), "uint8", launcher, stream)
        lease = contextlib.nullcontext(address)
    elif scratch.size:
        lease = launcher.scratch(scratch.size, stream)
    with lease as base:
        slots = binding.slots
        for position, view in enumerate(views):
            if view is not None:
                home = heirs.get(position, position)
                slots[position] = base + staged[home] if home in staged else views[home].address
        for position, view in enumerate(views):
            if parameters[position].role != "input":
                continue
            if isinstance(view, np.ndarray):
                if view.size:
                    launcher.upload(slots[position], _flat_bytes(view), stream)
            elif view.address != slots[position]:
                copy_strided(launcher, view, slots[position], stream, gather=True)
        program.enqueue(plan, slots, base, stream)
        for position in staged:
            if parameters[position].role == "output":
                copy_strided(launcher, views[position], slots[position], stream, gather=False)


class _Scratch:
    """Lays out one allocation."""

    def __init__(self, size: int) -> None:
        self.size = size

    def take(self, size: int) -> int:
        offset = self.size
        self.size += -(-size // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        return offset


def _view(signature: Signature, position: int, value: Any, libraries: dict[int, Library], stream: int) -> Any:
    """Return a ``DeviceView``, a NumPy array for an input on the host, or ``None``."""
    if position in libraries:
        return device_view(value, libraries[position], stream, repr(signature.parameters[position].name))
    if value is None or not is_array_parameter(signature.parameters[position]):
        return None
    view = staging.view_argument(signature, position, value)
    if signature.parameters[position].role == "output":
        raise TargetError(
            f"{label(signature, position)} is in host memory, but {label(signature, next(iter(libraries)))} "
            "is on a GPU; pass an output on that GPU, or leave the outputs out"
        )
    return view


def _facts(view: Any, value: Any) -> Any:
    if view is None:
        return value
    return (dtype_name(view.dtype) if isinstance(view, np.ndarray) else view.dtype), view.shape


def _conforms(view: Any) -> bool:
    return isinstance(view, DeviceView) and view.strides is None and view.address % ALIGNMENT == 0


def _may_overlap(position: int, views: Sequence[Any]) -> bool:
    low, high = address_span(views[position])
    others = (view for k, view in enumerate(views) if k != position and isinstance(view, DeviceView))
    return any(start < high and low < end for start, end in map(address_span, others))


def _can_donate(position: int, views: Sequence[Any]) -> bool:
    return _conforms(views[position]) and views[position].writable and not _may_overlap(position, views)


def _check_output(signature: Signature, position: int, views: Sequence[Any]) -> None:
    output = views[position]
    if output.writable and output.strides is None and not _may_overlap(position, views):
        return
    # The exact test is the host's, which looks only at addresses and strides.
    layouts = [
        phantom(view.address, item_bytes(view), view.shape, view.strides, view.writable)
        if isinstance(view, DeviceView) and 0 not in view.shape
        else None
        for view in views
    ]
    if layouts[position] is None:
        return
    try:
        staging.check_output(signature, position, layouts)
    except Exception as error:
        layouts.clear()  # A debugger that printed one of them would crash.
        raise error.with_traceback(None) from None


def _flat_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, numpy_dtype(dtype_name(array.dtype))).reshape(-1).view(np.uint8)
