"""Write the text of LLVM functions. Text is several times quicker to build than llvmlite's objects."""

from __future__ import annotations

import itertools
import struct
from typing import Any

from tedsl.ir.dtypes import BITS, BOOL, FLOATS, working_dtype
from tedsl.target import Target


def register_type(dtype: str, lanes: int = 1) -> str:
    """Return the LLVM type of a value. Half types live in float registers, and booleans in ``i1``."""
    if dtype in FLOATS:
        return vector_of("double" if dtype == "float64" else "float", lanes)
    return vector_of("i1" if dtype == BOOL else f"i{BITS[dtype]}", lanes)


def memory_type(dtype: str, lanes: int = 1) -> str:
    """Return the LLVM type of stored elements. Half types are ``i16``, and booleans ``i8``."""
    if dtype in FLOATS and working_dtype(dtype) == dtype:
        return register_type(dtype, lanes)
    return vector_of(f"i{BITS[dtype]}", lanes)


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def overload(llvm_type: str) -> str:
    """Return the suffix that names an intrinsic's overload for a type, such as ``v16f32``."""
    lanes, _, element = llvm_type.strip("<>").rpartition(" x ")
    element = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return f"v{lanes}{element}" if lanes else element


def literal(value: Any, dtype: str, lanes: int = 1) -> str:
    if dtype in FLOATS:
        text = "0x" + struct.pack(">d", value).hex().upper()
    else:
        text = str(bool(value)).lower() if dtype == BOOL else str(value)
    return text if lanes == 1 else f"splat ({register_type(dtype)} {text})"


class Builder:
    """The instructions of one function. ``declarations`` is shared by the functions of a module."""

    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target = target
        self.declarations = declarations
        self.prologue: list[str] = []
        """Allocations, which LLVM wants in the entry block."""
        self.lines: list[str] = []
        self.block = "entry"
        self._numbers = itertools.count()

    def fresh(self, hint: str = "v") -> str:
        return f"{hint}.{next(self._numbers)}"

    def value(self, instruction: str, hint: str = "v") -> str:
        """Append an instruction, and return the name of its result."""
        name = "%" + self.fresh(hint)
        self.lines.append(f"  {name} = {instruction}")
        return name

    def effect(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def start(self, block: str) -> None:
        self.block = block
        self.lines.append(block + ":")

    def call(self, result: str, function: str, *arguments: tuple[str, str], flags: str = "") -> str:
        """Declare and call an intrinsic. Each argument is a type, perhaps with attributes, and a value."""
        types = ", ".join(kind.partition(" align ")[0] for kind, _ in arguments)
        self.declarations[function] = f"declare {result} @{function}({types})"
        text = f"call {flags}{result} @{function}({', '.join(' '.join(each) for each in arguments)})"
        if result == "void":
            self.effect(text)
            return ""
        return self.value(text)

    def convert(self, instruction: str, source: str, value: str, result: str) -> str:
        return self.value(f"{instruction} {source} {value} to {result}")

    def select(self, condition_lanes: int, condition: str, kind: str, then: str, otherwise: str) -> str:
        flags = vector_of("i1", condition_lanes)
        return self.value(f"select {flags} {condition}, {kind} {then}, {kind} {otherwise}")

    def shuffle(self, element: str, lanes: int, first: str, second: str, picks: list[int]) -> str:
        """Pick lanes from two vectors of ``lanes`` each. A negative pick leaves its lane undefined."""
        kind = vector_of(element, lanes)
        mask = ", ".join(f"i32 {pick if pick >= 0 else 'poison'}" for pick in picks)
        return self.value(f"shufflevector {kind} {first}, {kind} {second}, <{len(picks)} x i32> <{mask}>")

    def splat(self, element: str, lanes: int, scalar: str) -> str:
        kind = vector_of(element, lanes)
        seed = self.value(f"insertelement {kind} poison, {element} {scalar}, i32 0")
        return self.value(f"shufflevector {kind} {seed}, {kind} poison, <{lanes} x i32> zeroinitializer")
