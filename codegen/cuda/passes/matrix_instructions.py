"""Replace tensorized loops by ``ldmatrix`` and ``mma``."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tedsl.codegen.cuda.launches import map_kernels, thread_nest
from tedsl.codegen.intrinsics.marking import refusal
from tedsl.codegen.intrinsics.matching import Tile, match_instruction
from tedsl.codegen.intrinsics.ptx import LOAD_WORD, ROW_BYTES, load_function
from tedsl.codegen.passes.simplify import simplify_body
from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import ONE, TRUE, ZERO, Expr, Load, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Allocate, Body, Buffer, For, Function, Instruction, LoopKind, Stmt, map_statements
from tedsl.ir.walk import substitute, substitute_all
from tedsl.schedules.intrinsics import INTRINSICS, REGISTER, Fragment, MatrixInstruction
from tedsl.target import Target

_SIDE = 8
"""The rows of a matrix that ``ldmatrix`` loads."""


def select_matrix_instructions(function: Function, target: Target) -> Function:
    """Load each fragment that the marked loops use once, and then issue an instruction for each pair.

    Needs ``gather_threads``, and the tiles' final layout. Refuses loops that do not match. Leaves
    the mark around the loads and, last, one statement with all the instructions.
    """

    def change(kernel: For) -> Body:
        threads, _ = thread_nest(kernel)

        def rule(statement: Stmt) -> Body | None:
            if isinstance(statement, For) and statement.intrinsic:
                instruction = INTRINSICS[statement.intrinsic]
                if isinstance(instruction, MatrixInstruction):
                    return _replacement(statement, instruction, threads)
            return None

        return map_statements(kernel.body, rule)

    return map_kernels(function, change)


def _replacement(mark: For, instruction: MatrixInstruction, threads: Mapping[str, For]) -> Body:
    repeats, accumulators, left, right = match_instruction(mark, instruction, threads)
    lane: Expr = ZERO
    facts = Facts()
    for tag in reversed(list(instruction.lanes)):
        lane = lane * threads[tag].end + threads[tag].variable
        facts = facts.within(threads[tag].variable, ZERO, threads[tag].end)
    first, a = _load_fragments(mark, left, instruction.left, repeats, lane, facts)
    second, b = _load_fragments(mark, right, instruction.right, repeats, lane, facts)
    if instruction.rounding:
        first += (_for_each_register(instruction.rounding, a.buffer),)
        second += (_for_each_register(instruction.rounding, b.buffer),)
    body: Body = (Instruction(instruction.functions[left.corner.dtype], (*accumulators, a, b), mark.origin),)
    for loop in reversed(repeats):
        body = (replace(loop, body=body, kind=LoopKind.UNROLLED),)
    return (replace(mark, body=simplify_body((*first, *second, *body), facts)),)


def _for_each_register(function: str, registers: Buffer) -> For:
    word = Var("word")
    call = Instruction(function, (Load(registers, (word,), TRUE),))
    return For(word, ZERO, registers.shape[0], (call,), LoopKind.UNROLLED)


def _load_fragments(
    mark: For, tile: Tile, fragment: Fragment, repeats: Sequence[For], lane: Expr, facts: Facts
) -> tuple[Body, Load]:
    """Return the loads of all that the ``repeats`` use of a tile, and the first register of one iteration."""
    source = tile.corner.buffer
    loops = [each for each in repeats if each.variable in tile.corner.free]
    shape = (*(each.end for each in loops), fold.index(fragment.registers))
    total = math.prod(map(int, shape))
    width = ROW_BYTES // byte_size(source.dtype)
    transposed = tile.stride(tile.down) is not ONE
    # `ldmatrix` transposes only 16-bit elements. Each lane fetches wider ones for itself.
    by_words = transposed and width != _SIDE
    count = 1 if by_words else 4 if total % 4 == 0 else 2
    step = Var("load")
    facts = facts.within(step, ZERO, fold.index(total // count))

    # Eight neighbouring lanes give the rows of one matrix.
    number = step * count + lane // _SIDE % count
    values: dict[Expr, Expr] = {}
    for variable, extent in zip(
        (REGISTER, *(each.variable for each in reversed(loops))), shape[::-1], strict=True
    ):
        values[variable], number = number % extent, number // extent
    across, down = substitute_all(fragment.corner, values)
    if by_words:
        row = tile.element(across + lane // width, down + lane % width)
    elif transposed:
        row = tile.element(across, down + lane % _SIDE)
    else:
        row = tile.element(across + lane % _SIDE, down)
    indices = tuple(simplify(substitute(index, values), facts) for index in row.indices)
    contiguous = tile.stride(tile.across if transposed else tile.down) is ONE
    if not by_words and (not contiguous or simplify(source.offset(indices) % width, facts) is not ZERO):
        assert mark.origin and mark.intrinsic
        reason = f"the rows of {source.name!r} are not contiguous runs that start at multiples of 16 bytes"
        fix = f"pad them with storage_align(axis, {2 * width}, {width})"
        raise refusal(mark.origin, mark.intrinsic, f"{reason}; {fix}")

    registers = Buffer(f"{source.name}.fragments", "uint32", (fold.index(total),), "local")
    operands = Load(registers, (step * count,), TRUE), Load(source, indices, TRUE)
    load = Instruction(LOAD_WORD if by_words else load_function(count, transposed), operands, mark.origin)
    loop = For(step, ZERO, fold.index(total // count), (load,), LoopKind.UNROLLED, None, mark.origin)
    first = replace(registers, shape=shape).offset((*(each.variable for each in loops), ZERO))
    return (Allocate(registers), loop), Load(registers, (first,), TRUE)
