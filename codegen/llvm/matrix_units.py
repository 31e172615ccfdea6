"""Emit the instructions that ``select_dot_products`` leaves."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.codegen.intrinsics.dot_instructions import CONFIGURE
from tedsl.codegen.llvm import abi
from tedsl.codegen.llvm.builder import Builder, register_type, vector_of
from tedsl.codegen.llvm.values import Values
from tedsl.ir.expr import TRUE, Expr, Load
from tedsl.ir.stmt import Instruction
from tedsl.schedules.intrinsics import DOT_PRODUCTS, DotProduct
from tedsl.target.host import TILE_REQUEST

_ON_VECTORS = {
    name: unit for unit in DOT_PRODUCTS if not unit.has_tiles for name in unit.instructions.values()
}
_TILE_SHAPES = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])
"""The operand of ``ldtilecfg``: palette 1, in which all 8 registers have 16 rows of 64 bytes."""


def request_tiles(builder: Builder, instructions: Sequence[Instruction]) -> None:
    """Leave the kernel if it uses AMX and Linux refuses that. Once it is granted, asking again is quick."""
    if "linux" in builder.target.triple and any(each.function == CONFIGURE for each in instructions):
        builder.declarations["syscall"] = "declare i64 @syscall(i64, ...)"
        arguments = ", ".join(f"i64 {number}" for number in TILE_REQUEST)
        failed = builder.value(
            f"icmp ne i64 {builder.value(f'call i64 (i64, ...) @syscall({arguments})')}, 0"
        )
        builder.effect(f"br i1 {failed}, label %no_tiles, label %tiles")
        builder.start("no_tiles")
        builder.effect(f"ret i32 {abi.NO_TILES}")
        builder.start("tiles")


def emit_instruction(values: Values, instruction: Instruction) -> None:
    builder, function, operands = values.builder, instruction.function, instruction.operands
    if function == CONFIGURE:
        text = "".join(f"\\{byte:02X}" for byte in _TILE_SHAPES)
        builder.declarations["tile_shapes"] = f'@tile_shapes = private constant [64 x i8] c"{text}", align 64'
        builder.call("void", function, ("ptr", "@tile_shapes"))
    elif function in _ON_VECTORS:
        _on_vectors(values, _ON_VECTORS[function], instruction)
    elif len(operands) > 1 and isinstance(operands[1], Load):
        tile, place, pitch = operands
        builder.call(
            "void",
            function,
            ("i8", values.of(tile)),
            ("ptr", _address(values, place)),
            ("i64", values.of(pitch)),
        )
    else:
        builder.call("void", function, *(("i8", values.of(tile)) for tile in operands))
    values.forget_memory()


def _address(values: Values, place: Expr) -> str:
    assert isinstance(place, Load)
    return values.access(place.buffer, place.indices, TRUE, 1).pointer


def _on_vectors(values: Values, unit: DotProduct, instruction: Instruction) -> None:
    """Every lane takes the same terms of the left factor, and its own of the right."""
    builder, lanes = values.builder, unit.columns
    total, left, right = (_address(values, place) for place in instruction.operands)
    sums = register_type(unit.accumulator, lanes)
    terms = vector_of("bfloat" if unit.accumulator == "float32" else "i8", lanes * unit.terms)
    words = builder.splat("i32", lanes, builder.value(f"load i32, ptr {left}, align 1"))
    factors = [
        builder.convert("bitcast", vector_of("i32", lanes), words, terms),
        builder.value(f"load {terms}, ptr {right}, align 1"),
    ]
    if instruction.operands[1].dtype == "int8":
        factors.reverse()  # The unsigned one goes first.
    before = builder.value(f"load {sums}, ptr {total}, align 4")
    after = builder.call(sums, instruction.function, (sums, before), *((terms, each) for each in factors))
    builder.effect(f"store {sums} {after}, ptr {total}, align 4")
