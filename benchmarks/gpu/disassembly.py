"""Instructions, registers, occupancy and traffic of each loss's main kernel. It needs no GPU.

python -m benchmarks.gpu.disassembly [--arch sm_90]

Instructions are counted in the disassembly, along the path with the most floating-point arithmetic: that of a
thread whose vectors are all whole. Traffic is counted in the emulator, on two rows.
"""

from __future__ import annotations

import argparse
import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

from cuda.pathfinder import find_nvidia_binary_utility

import tedsl as te
from benchmarks.gpu.cases import Case, suites
from benchmarks.harness import table
from tedsl.codegen.cuda.nvrtc import compile_cuda

_LINE = re.compile(r"^(\.L_\w+):|/\*\w+\*/\s+(@\S+\s+)?([A-Z0-9_]+)(.*);", re.MULTILINE)
_ARITHMETIC = ("FADD", "FMUL", "FFMA", "FMNMX", "MUFU")
_REGISTER_UNIT, _RESERVED_SHARED_BYTES = 8, 1024


def disassemble(cubin: bytes, function: str, *options: str) -> str:
    program = find_nvidia_binary_utility("nvdisasm")
    if program is None:
        raise SystemExit("this benchmark needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([program, "-c", *options, file.name], text=True)
    return text.partition(f"\n.text.{function}:")[2].partition("\n//-")[0]


def executed_instructions(text: str) -> int | None:
    """Return the length of the shortest path with the most arithmetic, or None if the code has a loop."""
    # From each label, and from the line in hand, the best path's arithmetic and its negated length.
    paths: dict[str, tuple[float, float] | None] = {}
    path: tuple[float, float] | None = None
    for label, predicate, opcode, operands in reversed(_LINE.findall(text)):
        if label:
            paths[label] = path
            continue
        if opcode in ("EXIT", "RET", "BRA"):
            target = re.search(r"\.L_\w+", operands) if opcode == "BRA" else None
            conditional = bool(predicate) or "," in operands
            if target and target[0] not in paths and conditional:
                return None
            taken = paths.get(target[0]) if target else (0, 0)
            options = [each for each in (taken, path if conditional else None) if each is not None]
            path = max(options, default=None)
        path = path and (path[0] + (opcode in _ARITHMETIC), path[1] - 1)
    return None if path is None else int(-path[1])


def blocks_on_a_multiprocessor(kernel: Any, launch: Any) -> int:
    used, target, threads = kernel.resources[launch.kernel], kernel.target, math.prod(launch.block)
    registers = math.ceil(used.registers / _REGISTER_UNIT) * _REGISTER_UNIT
    shared = used.static_shared_bytes + launch.shared_bytes + _RESERVED_SHARED_BYTES
    by_memory = (target.max_shared_bytes + _RESERVED_SHARED_BYTES) // shared
    return int(
        min(target.registers_per_sm // (registers * threads), target.max_threads_per_sm // threads, by_memory)
    )


def row(case: Case, arch: str) -> list[Any]:
    step = te.jit(te.value_and_grad(case.formula), target=f"cuda -arch={arch}")
    described = [
        te.placeholder(shape, "int64" if isinstance(x, int) else case.dtype) for shape, x in case.inputs
    ]
    kernel: Any = step.program(*described).build()
    launch = max(kernel.program.steps, key=lambda each: math.prod((*each.grid, *each.block)))
    count = executed_instructions(
        disassemble(compile_cuda(kernel.get_source(), kernel.target.arch).cubin, launch.kernel)
    )
    share = math.prod((*launch.grid, *launch.block)) / math.prod(case.inputs[0][0])

    few = case._replace(inputs=[((2, *shape[1:]), x) for shape, x in case.inputs]).tensors("cpu")
    small: Any = step.program(*few).build()
    traffic, names = small.traffic(*few), [each.name for each in small.signature.parameters]
    used = kernel.resources[launch.kernel]
    return [
        case.name,
        case.dtype,
        f"{launch.cluster[0]} x {math.prod(launch.block)}",
        "a loop" if count is None else f"{count * share:.1f}",
        used.registers,
        used.spill_bytes,
        blocks_on_a_multiprocessor(kernel, launch),
        f"{traffic[names[0]].reads.bytes / few[0].nbytes:.2f}",
        f"{traffic[names[-1]].writes.bytes / few[0].nbytes:.2f}",
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", default="sm_90")
    options = parser.parse_args(arguments)
    header = "Case,Type,Cluster x threads,Instructions an element,Registers,Spilled,Blocks an SM,Reads,Writes"
    cases = [*suites()["cross-entropy"], *suites()["losses"]]
    print(table(header.split(","), [row(case, options.arch) for case in cases]))


if __name__ == "__main__":
    main()
