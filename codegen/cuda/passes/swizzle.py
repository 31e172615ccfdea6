"""Keep the rows that ``ldmatrix`` reads together in different banks of shared memory."""

from __future__ import annotations

import functools
import math

from tedsl.codegen.intrinsics.ptx import LOADS, ROW_BYTES
from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.codegen.passes.simplify import simplify_loops
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import Const, Expr, Load
from tedsl.ir.stmt import Function, Instruction, statements
from tedsl.target import Target


def swizzle_tiles(function: Function, target: Target) -> Function:
    """Permute the vectors within each row of such a tile, by an exclusive or with the row's number.

    Needs ``expand_lanes``, after which no access crosses a vector. Rows of an odd number of vectors, as
    ``storage_align`` can make them, have no conflicts and stay as they are.
    """
    moves = {}
    for statement in statements(function.body):
        match statement:
            case Instruction(name, (_, Load(tile))) if name in LOADS and isinstance(tile.shape[-1], Const):
                width = ROW_BYTES // byte_size(tile.dtype)
                # Eight vectors cover the banks.
                period = math.gcd(tile.shape[-1].value // width, 8)
                if period > 1 and len(tile.shape) > 1:
                    moves[tile] = Relocation(tile, functools.partial(_swizzled, period, width))
    return simplify_loops(function.with_body(relocate(function.body, moves)), target) if moves else function


def _swizzled(period: int, width: int, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Of eight rows, ``period`` start in the same bank, and each of those gets another key."""
    *outer, row, column = indices
    key, span = row // (8 // period) % period, period * width
    vector = ((column // width % period) ^ key) & (period - 1)
    return (*outer, row, column // span * span + vector * width + column % width)
