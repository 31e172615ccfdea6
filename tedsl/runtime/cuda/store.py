"""What the CUDA runtime keeps: compiled code in the disk cache, and a program inside an artifact."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from tedsl.codegen.cuda.nvrtc import compile_cuda, nvrtc_version
from tedsl.codegen.cuda.program import Argument, DeviceProgram, Launch, Loop, Workspace
from tedsl.errors import TargetError
from tedsl.ir.dtypes import numpy_dtype
from tedsl.ir.signature import evaluate_size
from tedsl.runtime import cache
from tedsl.runtime.artifact import Artifact, with_tuples
from tedsl.target import Target

SOURCE, CUBIN, PTX = "kernel.cu", "kernel.cubin", "kernel.ptx"


def cached(key: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """Return what ``make`` returned for ``key``, in this process or an earlier one."""
    digest = cache.make_key(*key)
    if (data := cache.read(digest)) is None:
        cache.write(digest, data := make())
    return data


def cached_cubin(source: str, arch: int) -> bytes:
    return cached(("cubin", nvrtc_version(), str(arch), source), lambda: compile_cuda(source, arch).cubin)


def package(program: DeviceProgram, target: Target) -> Artifact:
    """Return ``program`` as an artifact, with its cubin if it is for a GPU and NVRTC is installed."""
    files = {SOURCE: program.source.encode()}
    if not target.emulate and _has_nvrtc():
        binary = compile_cuda(program.source, target.arch)
        files |= {CUBIN: binary.cubin, PTX: binary.ptx.encode()}
    details = {
        "steps": _encode_steps(program.steps),
        "workspace": [buffer._asdict() for buffer in program.workspace],
    }
    return Artifact(program.signature, target, files, details)


def unpack(artifact: Artifact) -> DeviceProgram:
    """Return the program that ``package`` was given."""
    try:
        workspace = tuple(Workspace(**_frozen(buffer)) for buffer in artifact.details["workspace"])
        steps = _decode_steps(artifact.details["steps"])
        program = DeviceProgram(artifact.signature, artifact.files[SOURCE].decode(), steps, workspace)
        for buffer in workspace:
            numpy_dtype(buffer.dtype)
            evaluate_size(buffer.bytes, [1] * len(program.signature.sizes))
        _try_steps(program, steps, [1] * len(program.signature.sizes))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise TargetError(
            f"the launches of kernel {artifact.signature.name!r} are damaged ({error}); build it again"
        ) from error
    return program


def _has_nvrtc() -> bool:
    with contextlib.suppress(TargetError):
        return bool(nvrtc_version())
    return False


def _encode_steps(steps: Sequence[Launch | Loop]) -> list[dict[str, Any]]:
    return [
        {"extent": step.extent, "body": _encode_steps(step.body)}
        if isinstance(step, Loop)
        else step._asdict()
        for step in steps
    ]


def _decode_steps(records: Sequence[dict[str, Any]]) -> tuple[Launch | Loop, ...]:
    steps: list[Launch | Loop] = []
    for record in map(_frozen, records):
        if "body" in record:
            steps.append(Loop(record["extent"], _decode_steps(record["body"])))
        else:
            arguments = tuple(Argument(*argument) for argument in record["arguments"])
            steps.append(Launch(**record)._replace(arguments=arguments))
    return tuple(steps)


def _frozen(record: dict[str, Any]) -> dict[str, Any]:
    return {name: with_tuples(value) for name, value in record.items()}


def _try_steps(program: DeviceProgram, steps: Sequence[Launch | Loop], sizes: list[int]) -> None:
    """Use every field once, so that a malformed one fails now and not in the middle of a call."""
    counts = {"parameter": len(program.signature.parameters), "workspace": len(program.workspace), "error": 1}
    for step in steps:
        if isinstance(step, Loop):
            evaluate_size(step.extent, sizes)
            _try_steps(program, step.body, [*sizes, 0])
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
