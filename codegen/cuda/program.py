"""A compiled function for a GPU, as plain data: CUDA C text and the launches that run it.

The emitter writes a ``DeviceProgram``; the launchers, the emulator and the exporter only read it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tedsl.errors import ShapeError
from tedsl.ir.signature import Signature, Size, evaluate_size

ALIGNMENT = 16
"""Every pointer that a kernel receives is a multiple of this."""
WORKSPACE_ALIGNMENT = 256
DYNAMIC_SHARED = "dynamic_shared"
"""The one ``extern __shared__`` array, of ``unsigned char``."""
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024

Triple: TypeAlias = tuple[int, int, int]


class Workspace(NamedTuple):
    """A buffer in device memory that lasts for one call. It starts with no defined contents."""

    name: str
    dtype: str
    bytes: Size


class Argument(NamedTuple):
    """What one parameter of a ``__global__`` function receives. Each is 8 bytes wide.

    - ``"parameter"``: the slot of ``Signature.parameters[value]``: a pointer, a ``double`` or a
      ``long long``;
    - ``"workspace"``: a pointer to ``DeviceProgram.workspace[value]``;
    - ``"size"``: the ``Size`` tree ``value``, as a ``long long``;
    - ``"error"``: a pointer to the error slot.
    """

    kind: Literal["parameter", "workspace", "size", "error"]
    value: Any = 0


class Launch(NamedTuple):
    """One launch of the ``extern "C" __global__`` function ``kernel``; skipped if it has no threads."""

    kernel: str
    grid: tuple[Size, Size, Size]
    """In blocks, so a multiple of ``cluster``."""
    block: tuple[Size, Size, Size]
    arguments: tuple[Argument, ...]
    shared_bytes: Size = 0
    """Dynamic shared memory only."""
    cluster: Triple = (1, 1, 1)
    """What the function's ``__cluster_dims__`` says."""


class Loop(NamedTuple):
    """Runs ``body`` on the host with a counter from 0 to ``extent - 1``.

    The counter is one more size variable: under ``d`` enclosing loops it is
    ``("size", len(signature.sizes) + d)``.
    """

    extent: Size
    body: tuple[Launch | Loop, ...]


class DeviceProgram(NamedTuple):
    signature: Signature
    source: str
    steps: tuple[Launch | Loop, ...]
    workspace: tuple[Workspace, ...] = ()


class SizedLaunch(NamedTuple):
    """A launch for known sizes. Its ``"size"`` arguments hold numbers."""

    kernel: str
    grid: Triple
    block: Triple
    arguments: tuple[Argument, ...]
    shared_bytes: int
    cluster: Triple


def launches_of(steps: Sequence[Launch | Loop]) -> Iterator[Launch]:
    """Yield each launch that is written in ``steps``, once."""
    for step in steps:
        if isinstance(step, Loop):
            yield from launches_of(step.body)
        else:
            yield step


def sized_launches(program: DeviceProgram, sizes: Sequence[int], shared_limit: int) -> list[SizedLaunch]:
    """Return the launches of one call, in order. Sizes that no GPU could launch are refused."""
    launches = list(_unroll(program.steps, tuple(sizes)))
    for launch in launches:
        if excess := _excess(launch, shared_limit):
            given = ", ".join(f"{n} = {v}" for n, v in zip(program.signature.sizes, sizes, strict=True))
            raise ShapeError(
                f"{program.signature.name!r} cannot run{f' with {given}' if given else ''}: "
                f"its kernel {launch.kernel!r} would need {excess}"
            )
    return launches


def workspace_layout(program: DeviceProgram, sizes: Sequence[int]) -> tuple[list[int], int]:
    """Return the offset of each workspace buffer in one allocation, and that allocation's bytes."""
    offsets, end = [], 0
    for buffer in program.workspace:
        offsets.append(end)
        end += -(-max(evaluate_size(buffer.bytes, sizes), 0) // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    return offsets, end


def _unroll(steps: Sequence[Launch | Loop], sizes: tuple[int, ...]) -> Iterator[SizedLaunch]:
    for step in steps:
        if isinstance(step, Loop):
            for counter in range(evaluate_size(step.extent, sizes)):
                yield from _unroll(step.body, (*sizes, counter))
            continue
        grid, block = _triple(step.grid, sizes), _triple(step.block, sizes)
        if min(*grid, *block) <= 0:
            continue
        arguments = tuple(
            Argument("size", evaluate_size(argument.value, sizes)) if argument.kind == "size" else argument
            for argument in step.arguments
        )
        shared_bytes = max(evaluate_size(step.shared_bytes, sizes), 0)
        yield SizedLaunch(step.kernel, grid, block, arguments, shared_bytes, step.cluster)


def _triple(extents: Sequence[Size], sizes: Sequence[int]) -> Triple:
    x, y, z = (evaluate_size(extent, sizes) for extent in extents)
    return x, y, z


def _excess(launch: SizedLaunch, shared_limit: int) -> str | None:
    """Say which limit ``launch`` passes, and how to stay within it."""
    split = "Split the loop that is bound to it, and bind a part of constant extent."
    for axis, blocks, limit, cluster in zip("xyz", launch.grid, MAX_GRID, launch.cluster, strict=True):
        if blocks > limit:
            fix = split if axis == "x" else f"Bind the long loop to blockIdx.x, which reaches {MAX_GRID[0]}."
            return f"{blocks} blocks along blockIdx.{axis}, and the limit is {limit}. {fix}"
        if blocks % cluster:
            return f"{blocks} blocks along blockIdx.{axis}, which do not divide into clusters of {cluster}."
    for axis, threads, limit in zip("xyz", launch.block, MAX_BLOCK, strict=True):
        if threads > limit:
            return f"{threads} threads along threadIdx.{axis}, and the limit is {limit}. {split}"
    if (threads := math.prod(launch.block)) > MAX_THREADS:
        return f"{threads} threads in a block, and the limit is {MAX_THREADS}. Bind shorter loops to threads."
    if launch.shared_bytes > shared_limit:
        return (
            f"{launch.shared_bytes} bytes of dynamic shared memory in a block, and the limit is "
            f"{shared_limit}. Compute the shared stage at an inner loop, so that it holds one tile."
        )
    return None
