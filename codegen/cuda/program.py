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
LIBRARY_SCRATCH_BYTES = 32 * 2**20
"""What cuBLAS asks for on Hopper."""

Triple: TypeAlias = tuple[int, int, int]


class Workspace(NamedTuple):
    """A buffer in device memory that lasts for one call. It starts with no defined contents."""

    name: str
    dtype: str
    bytes: Size
    inside: tuple[int, int] | None = None
    """If it lies in an output that is written only later, that output's position and a byte offset."""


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


class Matrices(NamedTuple):
    """A batch of matrices in the buffer ``argument``. Either its rows or its columns are contiguous."""

    argument: Argument
    dtype: str
    offset: Size
    strides: tuple[Size, Size, Size]
    """Of the batch, the rows and the columns. Like the offset, they count elements."""


class Product(NamedTuple):
    """A call of cuBLAS for ``result = left @ right``, or ``+=``; skipped if an extent is 0."""

    extents: tuple[Size, Size, Size, Size]
    """The batch, the rows, the columns and the depth."""
    accumulates: Size
    result: Matrices
    left: Matrices
    right: Matrices
    scratch: Argument
    """``LIBRARY_SCRATCH_BYTES`` of the workspace."""

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.result.argument, self.left.argument, self.right.argument, self.scratch

    def with_sizes(self, sizes: Sequence[int]) -> Product:
        """Return the same call, with numbers for all its ``Size`` trees."""

        def numbers(trees: Sequence[Size]) -> Any:
            return tuple(evaluate_size(each, sizes) for each in trees)

        result, left, right = (
            each._replace(offset=evaluate_size(each.offset, sizes), strides=numbers(each.strides))
            for each in (self.result, self.left, self.right)
        )
        adds = evaluate_size(self.accumulates, sizes)
        return Product(numbers(self.extents), adds, result, left, right, self.scratch)


class Loop(NamedTuple):
    """Runs ``body`` on the host with a counter from 0 to ``extent - 1``.

    The counter is one more size variable: under ``d`` enclosing loops it is
    ``("size", len(signature.sizes) + d)``.
    """

    extent: Size
    body: tuple[Step, ...]


Step: TypeAlias = Launch | Product | Loop


class DeviceProgram(NamedTuple):
    signature: Signature
    source: str
    steps: tuple[Step, ...]
    workspace: tuple[Workspace, ...] = ()


class SizedLaunch(NamedTuple):
    """A launch for known sizes. Its ``"size"`` arguments hold numbers."""

    kernel: str
    grid: Triple
    block: Triple
    arguments: tuple[Argument, ...]
    shared_bytes: int
    cluster: Triple


def steps_of(steps: Sequence[Step]) -> Iterator[Launch | Product]:
    """Yield each launch and each call that is written in ``steps``, once."""
    for step in steps:
        if isinstance(step, Loop):
            yield from steps_of(step.body)
        else:
            yield step


def launches_of(steps: Sequence[Step]) -> Iterator[Launch]:
    return (each for each in steps_of(steps) if isinstance(each, Launch))


def sized_steps(
    program: DeviceProgram, sizes: Sequence[int], shared_limit: int
) -> list[SizedLaunch | Product]:
    """Return the steps of one call, in order. Sizes that no GPU could launch are refused."""
    launches = list(_unroll(program.steps, tuple(sizes)))
    for launch in launches:
        if isinstance(launch, SizedLaunch) and (excess := _excess(launch, shared_limit)):
            given = ", ".join(f"{n} = {v}" for n, v in zip(program.signature.sizes, sizes, strict=True))
            raise ShapeError(
                f"{program.signature.name!r} cannot run{f' with {given}' if given else ''}: "
                f"its kernel {launch.kernel!r} would need {excess}"
            )
    return launches


def workspace_layout(program: DeviceProgram, sizes: Sequence[int]) -> tuple[list[int], int]:
    """Return each buffer's offset, in one allocation or in its output, and that allocation's bytes."""
    offsets, end = [], 0
    for buffer in program.workspace:
        offsets.append(buffer.inside[1] if buffer.inside else end)
        size = 0 if buffer.inside else max(evaluate_size(buffer.bytes, sizes), 0)
        end += -(-size // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    return offsets, end


def _unroll(steps: Sequence[Step], sizes: tuple[int, ...]) -> Iterator[SizedLaunch | Product]:
    for step in steps:
        if isinstance(step, Loop):
            for counter in range(evaluate_size(step.extent, sizes)):
                yield from _unroll(step.body, (*sizes, counter))
            continue
        if isinstance(step, Product):
            product = step.with_sizes(sizes)
            yield from [product] if all(evaluate_size(each, ()) > 0 for each in product.extents) else []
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
