"""Pieces of C text, with what is known of their values."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from tedsl.codegen.cuda.prelude import VALUE_TYPES
from tedsl.ir.dtypes import BOOL, FLOATS, INDEX, integer_range
from tedsl.ir.expr import Const

CHOICE, PREFIX, ATOM = 0, 8, 9
_LEVELS = {"||": 1, "&&": 2, "==": 4, "!=": 4, "<": 4, "<=": 4, "+": 6, "-": 6, "*": 7, "/": 7, "%": 7}
_BITWISE = 5
INT, LONG = "int", "long long"
_LARGEST_STRIDE = 2**40


class Term(NamedTuple):
    """An int64 is held in an ``int`` when its bounds, ``low`` and ``high``, show that it fits."""

    text: str
    ctype: str
    level: int = ATOM
    """How tightly it binds."""
    low: int = 0
    high: int = 0
    wild: bool = False
    """Whether it is data, on which arithmetic must wrap, and not an index, which cannot overflow."""

    def within(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"

    def to(self, ctype: str) -> Term:
        if ctype == self.ctype:
            return self
        if self.text.isdigit() and ctype == LONG:
            return self._replace(text=f"{self.text}LL", ctype=ctype)
        return self._replace(text=f"({ctype}){self.within(PREFIX)}", ctype=ctype, level=PREFIX)


def unknown(text: str, dtype: str, level: int = ATOM) -> Term:
    """Return a term that may have any value of its type."""
    low, high = (0, 0) if dtype in FLOATS else integer_range(dtype)
    return Term(text, VALUE_TYPES[dtype], level, low, high, True)


def index_type(low: int, high: int) -> str:
    return INT if low > -(2**31) and high < 2**31 else LONG


def infix(left: Term, sign: str, right: Term) -> tuple[str, int]:
    """Return the text and its level. Parentheses stand wherever a reader might hesitate."""
    level = _LEVELS.get(sign)
    if level is None:
        return f"{left.within(PREFIX)} {sign} {right.within(PREFIX)}", _BITWISE
    if sign in ("&&", "||"):
        a, b = (term.text if term.level == level else term.within(3) for term in (left, right))
        return f"{a} {sign} {b}", level
    if level < _BITWISE:
        return f"{left.within(_BITWISE + 1)} {sign} {right.within(_BITWISE + 1)}", level
    return f"{left.within(level)} {sign} {right.within(level + 1)}", level


def literal(constant: Const) -> Term:
    value, dtype = constant.value, constant.dtype
    if dtype == BOOL:
        return Term("true" if value else "false", "bool", ATOM, int(value), int(value))
    if dtype in FLOATS:
        text = _float_text(value, dtype == "float64")
        return Term(text, VALUE_TYPES[dtype], PREFIX if text[0] == "-" else ATOM)
    ctype = index_type(value, value)
    text = f"{value}{'' if ctype == INT else 'LL' if value < 2**63 else 'ULL'}"
    if value == -(2**63):
        text = f"({value + 1}LL - 1)"
    term = Term(text, ctype, PREFIX if value < 0 else ATOM, value, value, abs(value) > _LARGEST_STRIDE)
    if dtype == "uint64" and value >= 2**63:
        return term._replace(ctype=VALUE_TYPES[dtype])
    return term if dtype == INDEX else term.to(VALUE_TYPES[dtype])


def _float_text(value: float, double: bool) -> str:
    if not math.isfinite(value):
        if double:
            bits = "0x7ff8000000000000LL" if math.isnan(value) else "0x7ff0000000000000LL"
        else:
            bits = "0x7fc00000" if math.isnan(value) else "0x7f800000"
        return f"{'-' * (value < 0)}{'__longlong_as_double' if double else '__int_as_float'}({bits})"
    if double:
        return repr(value)
    exact = struct.pack("f", value)
    shortest = next(near for digits in range(1, 10) if _packs_to(near := float(f"{value:.{digits}g}"), exact))
    return f"{shortest!r}f"


def _packs_to(value: float, bits: bytes) -> bool:
    try:
        return struct.pack("f", value) == bits
    except OverflowError:
        return False
