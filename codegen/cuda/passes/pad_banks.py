"""Keep the threads of a warp off one another's banks of shared memory."""

from __future__ import annotations

from dataclasses import replace

from tedsl.codegen.cuda.launches import WARP, map_kernels, thread_nest
from tedsl.codegen.cuda.program import ALIGNMENT
from tedsl.codegen.cuda.shared_memory import shared_bytes
from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.codegen.passes.share_storage import buffers_used
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import Const, Load
from tedsl.ir.stmt import Body, For, Function, Store, expressions, statements
from tedsl.ir.walk import loads
from tedsl.target import Target


def pad_banks(function: Function, target: Target) -> Function:
    """Lengthen the rows of a shared tile that a warp walks down, when a column would lie in one bank.

    Needs ``gather_threads``. A tile that is also moved in vectors keeps their alignment. One that a
    matrix instruction reads is left to ``swizzle_tiles``.
    """

    def change(kernel: For) -> Body:
        loops, body = thread_nest(kernel)
        if "threadIdx.x" not in loops:
            return kernel.body
        lane = loops["threadIdx.x"].variable
        everything = list(statements(body))
        accesses: list[Load | Store] = [each for each in everything if isinstance(each, Store)]
        accesses += loads(value for each in everything for value in expressions(each))
        swizzled = buffers_used([each for each in everything if isinstance(each, For) and each.intrinsic])
        accesses = [each for each in accesses if each.buffer not in swizzled]
        moves = {}
        for access in accesses:
            buffer = access.buffer
            if buffer.scope == "shared" and any(lane in index.free for index in access.indices[:-1]):
                *rows, length = buffer.shape
                if isinstance(length, Const) and length.value % WARP == 0:
                    in_vectors = any(
                        each.buffer is buffer and each.indices[-1].lanes > 1 for each in accesses
                    )
                    padding = ALIGNMENT // byte_size(buffer.dtype) if in_vectors else 1
                    moves[buffer] = Relocation(replace(buffer, shape=(*rows, length + padding)), tuple)
        padded = relocate(kernel.body, moves)
        size = shared_bytes(replace(kernel, body=padded))
        return padded if isinstance(size, Const) and size.value <= target.max_shared_bytes else kernel.body

    return map_kernels(function, change)
