"""Python's operators and ``repr`` for the IR's classes. Importing the package installs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tedsl.errors import RunTimeValueError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, parse_dtype
from tedsl.ir.expr import Const, Expr, Has
from tedsl.ir.listing import listing
from tedsl.ir.printer import describe
from tedsl.ir.stmt import Function
from tedsl.ir.walk import substitute

_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
_FORWARD = {f"__{name}__": symbol for name, symbol in _ARITHMETIC.items()}
_FORWARD |= {"__lt__": "<", "__le__": "<=", "__eq__": "==", "__ne__": "!=", "equal": "=="}
_REFLECTED = {f"__r{name}__": symbol for name, symbol in _ARITHMETIC.items()}
_REFLECTED |= {"__gt__": "<", "__ge__": "<="}
_UNARY = {"__neg__": "negate", "__abs__": "abs", "__invert__": "not"}


def _binary(symbol: str, reflected: bool) -> Callable[[Expr, Any], Expr]:
    def apply(self: Expr, other: Any) -> Expr:
        if not isinstance(other, fold.SCALAR_TYPES):
            return NotImplemented
        if symbol == "+" and self.dtype == BOOL and self.free and not self.has & (Has.READ | Has.AXIS):
            self = fold.index(self)  # It stands for one of Python's booleans, which add up as integers.
        return fold.binary(symbol, other, self) if reflected else fold.binary(symbol, self, other)

    return apply


def _unary(function: str) -> Callable[[Expr], Expr]:
    return lambda self: fold.call(function, self)


def astype(self: Expr, dtype: Any) -> Expr:
    """Convert to ``dtype``. A conversion to a half type rounds, here and not only when stored."""
    return fold.convert(self, parse_dtype(dtype))


def _known(self: Expr) -> Any:
    examples = {each: fold.index(each.example) for each in self.free if each.example is not None}
    value = substitute(self, examples) if examples else self
    if isinstance(value, Const):
        return value.value
    raise RunTimeValueError(
        located(
            f"Python cannot branch on or count with `{self}`: it has a value only when the kernel runs. "
            "Use te.if_then_else, te.all and te.any (ops.where for tensors)"
        )
    )


def _text(self: Function) -> str:
    return "\n".join(line.text for line in listing(self))


def _install(kind: type, methods: Mapping[str, Callable[..., Any]]) -> None:
    for name, method in methods.items():
        setattr(kind, name, method)


_install(Expr, {name: _binary(symbol, False) for name, symbol in _FORWARD.items()})
_install(Expr, {name: _binary(symbol, True) for name, symbol in _REFLECTED.items()})
_install(Expr, {name: _unary(function) for name, function in _UNARY.items()})
_install(Expr, {"astype": astype, "_known": _known, "__repr__": describe})
_install(Function, {"__repr__": _text})
