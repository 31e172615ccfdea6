"""How many blocks of a launch should fit on a multiprocessor, which is what limits their registers.

Asked for none, the assembler spills to fit one more block. Asked for one, it uses registers freely.
"""

from __future__ import annotations

import re

from tedsl.codegen.cuda.nvrtc import compile_cuda
from tedsl.codegen.cuda.shared_memory import shared_bytes
from tedsl.codegen.passes.share_storage import size_in_bytes
from tedsl.ir.expr import Const
from tedsl.ir.stmt import Allocate, For, statements
from tedsl.target import Target

_SMALL_ARRAY_BYTES = 64
_USUALLY_LIVE_BYTES = 256
"""A thread's arrays are seldom all live at once, and the templates keep those that are within this."""
_WORKING_REGISTERS = 32
_BOUNDS = re.compile(r"__launch_bounds__\((\d+), (\d+)\)( __cluster_dims__\(.*?\))? (\w+)\(")


def wanted_blocks(kernel: For, threads: int, target: Target) -> int | None:
    """Estimate it from a thread's arrays. If all are small, leave the choice to the assembler."""
    own = {each.buffer for each in statements(kernel.body) if isinstance(each, Allocate)}
    sizes = [int(size_in_bytes(each)) for each in own if each.scope == "local"]
    large = [size for size in sizes if size > _SMALL_ARRAY_BYTES]
    if not large:
        return None
    live = min(sum(large), max(*large, _USUALLY_LIVE_BYTES))
    shared = shared_bytes(kernel)
    by_memory = target.max_shared_bytes // max(shared.value, 1) if isinstance(shared, Const) else 1
    return max(min(_blocks(threads, live // 4 + _WORKING_REGISTERS, target), by_memory), 1)


def _blocks(threads: int, registers: int, target: Target) -> int:
    """No architecture runs fewer than 16 blocks at once, if they fit."""
    return min(target.registers_per_sm // (threads * registers), target.max_threads_per_sm // threads, 16)


def without_spills(source: str, target: Target) -> str:
    """Ask for fewer blocks wherever the estimate left too few registers. This needs NVRTC."""
    resources = compile_cuda(source, target.arch).resources

    def relax(bounds: re.Match[str]) -> str:
        threads, blocks, used = int(bounds[1]), int(bounds[2]), resources[bounds[4]]
        if used.spill_bytes:
            # Some of what is spilled would be recomputed, given a few more registers.
            blocks = min(_blocks(threads, used.registers + used.stack_bytes // 8, target), blocks - 1)
        return bounds[0].replace(f", {bounds[2]})", f", {max(blocks, 1)})", 1)

    relaxed = _BOUNDS.sub(relax, source)
    return source if relaxed == source else without_spills(relaxed, target)
