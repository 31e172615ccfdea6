"""Compile a back end's source to machine code, and put both in an artifact for the runtime to load."""

from __future__ import annotations

from tedsl.codegen.cuda.nvrtc import compile_cuda, nvrtc_version
from tedsl.codegen.cuda.program import DeviceProgram
from tedsl.codegen.llvm.abi import HostProgram
from tedsl.errors import TargetError
from tedsl.runtime.artifact import Artifact
from tedsl.target import Target


def package(program: HostProgram | DeviceProgram, target: Target) -> Artifact:
    return _for_cpu(program, target) if isinstance(program, HostProgram) else _for_cuda(program, target)


def _for_cpu(program: HostProgram, target: Target) -> Artifact:
    from tedsl.codegen.llvm.compile import object_code

    files = {"kernel.o": object_code(program.source, target), "kernel.ll": program.source.encode()}
    return Artifact(program.signature, target, files, {})


def _for_cuda(program: DeviceProgram, target: Target) -> Artifact:
    """The artifact has a cubin if it is for a GPU and NVRTC is installed."""
    from tedsl.codegen.cuda.occupancy import without_spills
    from tedsl.runtime.cuda.store import CUBIN, PTX, SOURCE, details_of

    files = {SOURCE: program.source.encode()}
    if not target.emulate and _has_nvrtc():
        source = without_spills(program.source, target)
        binary = compile_cuda(source, target.arch)
        files = {SOURCE: source.encode(), CUBIN: binary.cubin, PTX: binary.ptx.encode()}
    return Artifact(program.signature, target, files, details_of(program))


def _has_nvrtc() -> bool:
    try:
        return bool(nvrtc_version())
    except TargetError:
        return False
