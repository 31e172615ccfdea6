"""What the CUDA runtime keeps: compiled code in the disk cache, and a program inside an artifact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tedsl.codegen.cuda.nvrtc import compile_cuda, nvrtc_version
from tedsl.codegen.cuda.program import (
    Argument,
    DeviceProgram,
    Launch,
    Loop,
    Matrices,
    Product,
    Step,
    Workspace,
)
from tedsl.errors import TargetError
from tedsl.ir.dtypes import FLOATS, numpy_dtype
from tedsl.ir.signature import evaluate_size
from tedsl.runtime import cache
from tedsl.runtime.artifact import Artifact, with_tuples

SOURCE, CUBIN, PTX = "kernel.cu", "kernel.cubin", "kernel.ptx"


def cached(key: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """Return what ``make`` returned for ``key``, in this process or an earlier one."""
    digest = cache.make_key(*key)
    if (data := cache.read(digest)) is None:
        cache.write(digest, data := make())
    return data


def cached_cubin(source: str, arch: int) -> bytes:
    return cached(("cubin", nvrtc_version(), str(arch), source), lambda: compile_cuda(source, arch).cubin)


def details_of(program: DeviceProgram) -> dict[str, Any]:
    """Return all of ``program`` but its signature and source, as an artifact's ``details``."""
    return {
        "steps": _encode_steps(program.steps),
        "workspace": [buffer._asdict() for buffer in program.workspace],
    }


def unpack(artifact: Artifact) -> DeviceProgram:
    """Return the program that an artifact holds."""
    try:
        workspace = tuple(Workspace(**_frozen(buffer)) for buffer in artifact.details["workspace"])
        steps = _decode_steps(artifact.details["steps"])
        program = DeviceProgram(artifact.signature, artifact.files[SOURCE].decode(), steps, workspace)
        for buffer in workspace:
            numpy_dtype(buffer.dtype)
            position, offset = buffer.inside or (None, 0)
            if offset < 0 or (
                position is not None and program.signature.parameters[position].role != "output"
            ):
                raise ValueError(f"the workspace {buffer.name!r} has no place")
            evaluate_size(buffer.bytes, [1] * len(program.signature.sizes))
        _try_steps(program, steps, [1] * len(program.signature.sizes))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise TargetError(
            f"the launches of kernel {artifact.signature.name!r} are damaged ({error}); build it again"
        ) from error
    return program


def _encode_steps(steps: Sequence[Step]) -> list[dict[str, Any]]:
    return [
        {"extent": step.extent, "body": _encode_steps(step.body)}
        if isinstance(step, Loop)
        else step._asdict()
        for step in steps
    ]


def _decode_steps(records: Sequence[dict[str, Any]]) -> tuple[Step, ...]:
    steps: list[Step] = []
    for record in map(_frozen, records):
        if "body" in record:
            steps.append(Loop(record["extent"], _decode_steps(record["body"])))
        elif "extents" in record:
            result, left, right = (
                Matrices(Argument(*record[name][0]), *record[name][1:])
                for name in ("result", "left", "right")
            )
            scratch = Argument(*record["scratch"])
            steps.append(Product(record["extents"], record["accumulates"], result, left, right, scratch))
        else:
            arguments = tuple(Argument(*argument) for argument in record["arguments"])
            steps.append(Launch(**record)._replace(arguments=arguments))
    return tuple(steps)


def _frozen(record: dict[str, Any]) -> dict[str, Any]:
    return {name: with_tuples(value) for name, value in record.items()}


def _try_steps(program: DeviceProgram, steps: Sequence[Step], sizes: list[int]) -> None:
    """Use every field once, so that a malformed one fails now and not in the middle of a call."""
    counts = {"parameter": len(program.signature.parameters), "workspace": len(program.workspace), "error": 1}
    for step in steps:
        if isinstance(step, Loop):
            evaluate_size(step.extent, sizes)
            _try_steps(program, step.body, [*sizes, 0])
            continue
        if isinstance(step, Product):
            sized = step.with_sizes(sizes)
            operands = sized.result, sized.left, sized.right
            shaped = len(sized.extents) == 4 and all(
                len(x.strides) == 3 and x.dtype in FLOATS for x in operands
            )
            if not shaped or not all(value in range(counts[kind]) for kind, value in step.arguments):
                raise ValueError("a call of cuBLAS is malformed")
            continue
        trees = [*step.grid, *step.block, step.shared_bytes]
        for tree in trees + [value for kind, value in step.arguments if kind == "size"]:
            evaluate_size(tree, sizes)
        well_formed = (
            step.kernel.isidentifier()
            and len(step.grid) == len(step.block) == len(step.cluster) == 3
            and all(type(extent) is int and extent > 0 for extent in step.cluster)
            and all(kind == "size" or value in range(counts[kind]) for kind, value in step.arguments)
        )
        if not well_formed:
            raise ValueError(f"the launch of {step.kernel!r} is malformed")
