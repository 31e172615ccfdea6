"""Write expressions as Python-like text."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from tedsl.ir.dtypes import BOOL, FLOATS
from tedsl.ir.expr import (
    TRUE,
    Address,
    Binary,
    Bitcast,
    Call,
    Cast,
    Checked,
    Const,
    Expr,
    Lanes,
    Load,
    Read,
    Reduce,
    Select,
    Var,
)
from tedsl.ir.walk import post_order

_CHOICE, _OR, _AND, _NOT, _COMPARE, _BITS, _SUM, _PRODUCT, _SIGN, _ATOM = range(10)
_LEVELS = (
    dict.fromkeys(("<", "<=", "==", "!="), _COMPARE)
    | dict.fromkeys(("&", "|", "^", "<<", ">>"), _BITS)
    | dict.fromkeys("+-", _SUM)
    | dict.fromkeys(("*", "/", "//", "%"), _PRODUCT)
)
_LONGEST_DESCRIPTION = 400


class Printer:
    """Prints nodes, leaves first. ``name`` names a variable, a tensor or a buffer.

    The buffers in ``scalars`` are written without an index.
    """

    def __init__(self, name: Callable[[Any], str], scalars: Container[Any] = ()) -> None:
        self.name, self.scalars = name, scalars
        self.texts: dict[Expr, tuple[str, int]] = {}

    def text(self, root: Expr, longest: float = math.inf) -> str:
        for node in post_order((root,), lambda node: node not in self.texts):
            text, level = self._format(node)
            self.texts[node] = (text, level) if len(text) <= longest else ("(...)", _ATOM)
        return self.texts[root][0]

    def rename(self, node: Expr, name: str) -> None:
        """From now on, write ``name`` for ``node``."""
        self.texts[node] = (name, _ATOM)

    def element(self, holder: Any, indices: Sequence[Expr]) -> str:
        if holder in self.scalars:
            return self.name(holder)
        return f"{self.name(holder)}[{self.listed(indices) or '()'}]"

    def listed(self, nodes: Sequence[Expr]) -> str:
        return ", ".join(self.text(node) for node in nodes)

    def _at(self, node: Expr, level: int) -> str:
        text, own = self.texts[node]
        return text if own >= level else f"({text})"

    def _format(self, node: Expr) -> tuple[str, int]:
        at = self._at
        match node:
            case Const(value, dtype):
                single = dtype in FLOATS and dtype != "float64"
                text = str(np.float32(value)) if single else str(value)
                return text, _SIGN if text.startswith("-") else _ATOM
            case Binary(
                "&", Binary("<" | "<=", _, middle) as low, Binary("<" | "<=" as sign, same, high)
            ) if (
                middle is same
                and not isinstance(middle, Const)
                and self.texts[low][1] == self.texts[node.right][1] == _COMPARE
            ):
                return f"{at(low, _COMPARE)} {sign} {at(high, _COMPARE + 1)}", _COMPARE
            case Binary("&" | "|" as operator, left, right) if node.dtype == BOOL:
                word, level = ("and", _AND) if operator == "&" else ("or", _OR)
                return f"{at(left, level)} {word} {at(right, level)}", level
            case Binary(operator, left, right) if operator in _LEVELS:
                level = _LEVELS[operator]
                return f"{at(left, level + (level < _SUM))} {operator} {at(right, level + 1)}", level
            case Call("negate", (value,)):
                return f"-{at(value, _ATOM)}", _SIGN
            case Call("not", (value,)):
                return (
                    (f"not {at(value, _NOT)}", _NOT)
                    if node.dtype == BOOL
                    else (f"~{at(value, _ATOM)}", _SIGN)
                )
            case Select(condition, then, otherwise):
                return f"{at(then, _OR)} if {at(condition, _OR)} else {at(otherwise, _CHOICE)}", _CHOICE
        return self._format_atom(node), _ATOM

    def _format_atom(self, node: Expr) -> str:
        match node:
            case Var():
                return self.name(node)
            case Binary(function) | Call(function) | Cast(function):
                return f"{function}({self.listed(node.operands)})"
            case Bitcast(dtype, value):
                return f"bitcast({self.text(value)}, {dtype})"
            case Read(tensor, indices):
                return self.element(tensor, indices)
            case Load(buffer, indices, mask):
                element = self.element(buffer, indices)
                return element if mask is TRUE else f"load({element}, where={self.text(mask)})"
            case Checked(index, extent):
                return f"checked({self.listed((index, extent))})"
            case Lanes(count):
                return f"lanes({count})"
            case Address(buffer):
                return f"address({self.name(buffer)})"
            case Reduce(reducer, values, axes, where, index):
                condition = "" if where is TRUE else f", where={self.text(where)}"
                over = ", ".join(self.name(axis) for axis in axes)
                text = f"{reducer.name}({self.listed(values)}, axis=[{over}]{condition})"
                return text if len(values) == 1 else f"{text}[{index}]"
        raise TypeError(f"cannot print {type(node).__name__}")


def describe(root: Expr) -> str:
    """Return ``root`` on one line, with users' names as they are, and very long parts elided."""
    return Printer(lambda named: named.name).text(root, _LONGEST_DESCRIPTION)
