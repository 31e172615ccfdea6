"""AVX-512 instructions at any number of lanes: min, max and the primitives of ``math.machine``."""

from __future__ import annotations

from tedsl.codegen.llvm.builder import Builder, literal, register_type, vector_of
from tedsl.codegen.math.coefficients import EXP2_SIXTEENTHS
from tedsl.ir import fold

_CURRENT_ROUNDING = ("i32", "4")
_MANTISSA_NEAR_ONE = ("i32", str(0b11_11))
"""Negative inputs give NaN and others a positive result; the interval is [0.75, 1.5)."""


def emit_primitive(builder: Builder, function: str, dtype: str, lanes: int, operands: list[str]) -> str:
    """Emit ``function`` a register at a time. A narrower value is padded with zeros."""
    element = register_type(dtype)
    width = 8 if dtype == "float64" else 16
    if lanes == 1:
        kind = vector_of(element, width)
        padded = [
            builder.value(f"insertelement {kind} zeroinitializer, {element} {x}, i32 0") for x in operands
        ]
        return builder.value(
            f"extractelement {kind} {_on_register(builder, function, dtype, width, padded)}, i32 0"
        )
    parts = []
    for start in range(0, lanes, width):
        picks = [min(lane, lanes) for lane in range(start, start + width)]
        pieces = [builder.shuffle(element, lanes, value, "zeroinitializer", picks) for value in operands]
        parts.append(_on_register(builder, function, dtype, width, pieces))
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [builder.shuffle(element, width, low, high, list(range(2 * width))) for low, high in pairs]
        width *= 2
    return builder.shuffle(element, width, parts[0], "poison", list(range(lanes)))


def select_by_mask(
    builder: Builder, dtype: str, lanes: int, condition: str, then: str, otherwise: str
) -> str:
    """Choose between vectors by one flag, in a mask register. For a plain select, LLVM would branch."""
    word = builder.convert("sext", "i1", condition, f"i{lanes}")
    mask = builder.convert("bitcast", f"i{lanes}", word, vector_of("i1", lanes))
    return builder.select(lanes, mask, register_type(dtype, lanes), then, otherwise)


def _on_register(builder: Builder, function: str, dtype: str, width: int, operands: list[str]) -> str:
    kind = register_type(dtype, width)
    suffix = "pd.512" if dtype == "float64" else "ps.512"
    arguments = [(kind, operand) for operand in operands]
    if function == "exp2_sixteenths":
        return _look_up(builder, dtype, width, operands[0])
    if function in ("min", "max"):
        return builder.call(kind, f"llvm.x86.avx512.{function}.{suffix}", *arguments, _CURRENT_ROUNDING)
    if function == "mantissa":
        arguments.append(_MANTISSA_NEAR_ONE)
    name = {"scale": "scalef", "exponent": "getexp", "mantissa": "getmant"}[function]
    unmasked = (kind, "zeroinitializer"), (f"i{width}", "-1")
    return builder.call(
        kind, f"llvm.x86.avx512.mask.{name}.{suffix}", *arguments, *unmasked, _CURRENT_ROUNDING
    )


def _look_up(builder: Builder, dtype: str, width: int, value: str) -> str:
    element, kind = register_type(dtype), register_type(dtype, width)
    words = vector_of(f"i{512 // width}", width)
    index = words, builder.convert("bitcast", kind, value, words)
    entries = [f"{element} {literal(fold.const(entry, dtype).value, dtype)}" for entry in EXP2_SIXTEENTHS]
    tables = [(kind, f"<{', '.join(entries[start : start + width])}>") for start in range(0, 16, width)]
    if len(tables) == 1:
        return builder.call(kind, "llvm.x86.avx512.permvar.sf.512", tables[0], index)
    return builder.call(kind, "llvm.x86.avx512.vpermi2var.pd.512", tables[0], index, tables[1])
