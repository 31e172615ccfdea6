"""Keep the rows that ``ldmatrix`` reads together in different banks of shared memory."""

from __future__ import annotations

import functools
import math

from tedsl.codegen.intrinsics.ptx import LOADS
from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.codegen.passes.simplify import simplify_loops
from tedsl.ir.expr import Const, Expr, Load
from tedsl.ir.stmt import Function, Instruction, statements
from tedsl.target import Target

_VECTOR = 8
"""The elements in 16 bytes. Eight such vectors cover the banks."""


def swizzle_tiles(function: Function, target: Target) -> Function:
    """Permute the vectors within each row of such a tile, by an exclusive or with the row's number.

    Needs ``expand_lanes``, after which no access crosses a vector. Rows of an odd number of vectors, as
    ``storage_align`` can make them, have no conflicts and stay as they are.
    """
    moves = {}
    for statement in statements(function.body):
        match statement:
            case Instruction(name, (_, Load(tile))) if name in LOADS and isinstance(tile.shape[-1], Const):
                period = math.gcd(tile.shape[-1].value // _VECTOR, 8)
                if period > 1 and len(tile.shape) > 1:
                    moves[tile] = Relocation(tile, functools.partial(_swizzled, period))
    return simplify_loops(function.with_body(relocate(function.body, moves)), target) if moves else function


def _swizzled(period: int, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Of eight rows, ``period`` start in the same bank, and each of those gets another key."""
    *outer, row, column = indices
    key, span = row // (8 // period) % period, period * _VECTOR
    vector = ((column // _VECTOR % period) ^ key) & (period - 1)
    return (*outer, row, column // span * span + vector * _VECTOR + column % _VECTOR)
