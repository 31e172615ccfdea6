"""Build expressions: promote the operands, check their types, and fold what is exactly constant.

No fold changes a result: on floats ``a - a``, ``a * 0`` and ``a + 0`` all stay as written.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tedsl.errors import DTypeError, located
from tedsl.ir.dtypes import (
    BITS,
    BOOL,
    FLOATS,
    HALVES,
    INDEX,
    INTEGERS,
    UNSIGNED,
    integer_range,
    parse_dtype,
    promote,
    working_dtype,
)
from tedsl.ir.expr import COMPARISONS, FALSE, TRUE, Binary, Call, Cast, Const, Expr, Has, Select
from tedsl.ir.signature import SIZE_OPERATORS

if TYPE_CHECKING:
    from tedsl.ir.functions import ScalarFunction

SCALAR_TYPES = (Expr, int, float, np.generic)

FUNCTIONS: dict[str, ScalarFunction] = {}
"""The table of ``tedsl.ir.functions``, whose derivatives are written with this module."""
ROUNDING_FUNCTIONS = frozenset({"floor", "ceil", "trunc", "round"})

_ON_BOOL = {"+": "|", "max": "|", "*": "&", "min": "&"}
_ON_CONSTANTS: dict[str, Callable[[Any, Any], Any]] = {
    **SIZE_OPERATORS,
    "&": lambda a, b: a & b,
    "|": lambda a, b: a | b,
    "^": lambda a, b: a ^ b,
    "<<": lambda a, b: a << b,
    ">>": lambda a, b: a >> b,
    "/": lambda a, b: a / b,
}
_LARGEST_MULTIPLIED_POWER = 4


def const(value: Any, dtype: str) -> Const:
    """Return ``value`` as ``Cast`` would convert it to ``dtype``."""
    if dtype == BOOL:
        return TRUE if value else FALSE
    if dtype in FLOATS:
        value = float(value)
        if dtype != "float64":
            try:
                (value,) = struct.unpack("<f", struct.pack("<f", value))
            except OverflowError:
                value = math.copysign(math.inf, value)
        return Const(value, dtype)
    low, high = integer_range(dtype)
    if isinstance(value, float):
        return Const(0 if math.isnan(value) else int(min(max(value, low), high)), dtype)
    return Const((int(value) - low) % (high - low + 1) + low, dtype)


def index(value: int | Expr) -> Expr:
    """Return an extent or an index as an expression."""
    return cast(value, INDEX) if isinstance(value, Expr) else Const(int(value), INDEX)


def as_expr(value: Any) -> Expr:
    """Return a lone Python or NumPy number as a constant, and an expression as it is."""
    return unify(value)[0]


def is_weak(value: Any) -> bool:
    """Whether ``value`` takes the type of what it meets, as a Python number does.

    Floats computed from run-time scalars and sizes alone are weak too, so that ``1.0 / n`` means
    the same whether or not ``n`` is known.
    """
    if isinstance(value, Expr):
        return value.dtype == "float64" and bool(value.free) and not value.has & (Has.READ | Has.AXIS)
    return True


def unify(*values: Any, floating: bool = False, widen: bool = False) -> tuple[Expr, ...]:
    """Convert ``values`` to their common type: a float if ``floating``.

    A Python integer that does not fit that type is an error, or with ``widen`` makes it int64.
    """
    first = values[0] if values else None
    if isinstance(first, Expr) and (first.dtype in FLOATS or not floating):
        dtypes = {value.dtype if isinstance(value, Expr) else None for value in values}
        if len(dtypes) == 1 and not is_weak(first):
            return values
    values = tuple(value if isinstance(value, Expr) else _number(value) for value in values)
    dtype = None
    for value in values:
        if not is_weak(value):
            dtype = value.dtype if dtype is None else promote(dtype, value.dtype)
    if dtype not in FLOATS:
        expressions = [value for value in values if isinstance(value, Expr)]
        if floating or any(isinstance(v, float) for v in values) or any(map(is_weak, expressions)):
            from_call = any(value.free for value in expressions)
            on_data = any(value.has & (Has.READ | Has.AXIS) for value in expressions)
            dtype = "float64" if from_call and not on_data else "float32"
        elif dtype in (None, BOOL):
            dtype = INDEX if any(type(value) is int for value in values) else BOOL
    assert dtype is not None
    if dtype in INTEGERS:
        low, high = integer_range(dtype)
        for value in values:
            if isinstance(value, int) and not low <= value <= high:
                if not widen or dtype in (INDEX, "uint64"):
                    raise DTypeError(located(f"{value} does not fit {dtype}; widen the tensor with astype"))
                return unify(*(index(v) if isinstance(v, Expr) else v for v in values))
    return tuple(cast(value, dtype) if isinstance(value, Expr) else const(value, dtype) for value in values)


def _number(value: Any) -> bool | int | float:
    if isinstance(value, np.generic) and value.dtype.name in BITS:
        return float(value) if parse_dtype(value.dtype) in FLOATS else value.item()
    for kind in bool, int, float:
        if isinstance(value, kind):
            return kind(value)
    hint = "; index it to get an element" if hasattr(value, "shape") else ""
    raise DTypeError(located(f"expected a number or a scalar expression, not {type(value).__name__}{hint}"))


def uncast(value: Expr) -> Expr:
    """Drop the outer casts that keep the working type, and so change no bits."""
    while isinstance(value, Cast) and working_dtype(value.dtype) == working_dtype(value.value.dtype):
        value = value.value
    return value


def cast(value: Expr, dtype: str) -> Expr:
    """Convert without rounding to half precision: see ``Cast``."""
    if value.dtype == dtype:
        return value
    match value:
        case Const(number):
            return const(number, dtype)
        case Cast(_, inner) if inner.dtype == dtype and _holds(value.dtype, dtype):
            return inner
    return Cast(dtype, value)


def _holds(wide: str, narrow: str) -> bool:
    if wide in FLOATS or narrow in FLOATS:
        return wide in FLOATS and narrow in FLOATS and (wide == "float64" or narrow != "float64")
    return wide != BOOL and BITS[wide] >= BITS[narrow]


def convert(value: Expr, dtype: str) -> Expr:
    """Convert as ``astype`` does, rounding to a half type's precision."""
    if dtype in HALVES and value.dtype not in (dtype, BOOL):
        return Call("round_to_storage", (cast(value, dtype),))
    return cast(value, dtype)


def binary(operator: str, left: Any, right: Any) -> Expr:
    """Apply an operator of ``Binary``, or ``**``, to expressions or numbers."""
    if operator == "**":
        return _power(left, right)
    if type(right) is int and isinstance(left, Expr) and left.dtype == INDEX and -(2**62) < right < 2**62:
        right = Const(right, INDEX)
    if not (isinstance(left, Expr) and isinstance(right, Expr) and left.dtype == right.dtype):
        left, right = unify(left, right, floating=operator == "/", widen=operator in COMPARISONS)
    dtype = left.dtype
    if dtype in FLOATS:
        if operator in ("//", "%"):
            return _float_floor_division(operator, left, right)
        if operator in ("&", "|", "^", "<<", ">>"):
            raise DTypeError(located(f"`{operator}` needs integers or booleans, but `{left}` is {dtype}"))
    elif operator == "/":
        return binary("/", *unify(left, right, floating=True))
    elif dtype == BOOL:
        operator = _ON_BOOL.get(operator, operator)
        if operator not in ("&", "|", "^", "==", "!="):
            return binary(operator, index(left), index(right))
    elif operator in ("<<", ">>") and not (isinstance(right, Const) and 0 <= right.value < BITS[dtype]):
        return _any_shift(operator, left, right)
    folded = _fold(operator, left, right)
    return Binary(operator, left, right) if folded is None else folded


def _fold(operator: str, left: Expr, right: Expr) -> Expr | None:
    dtype = left.dtype
    a = left.value if type(left) is Const else None
    b = right.value if type(right) is Const else None
    if a is None and b is None and left is not right:
        return None
    if a is not None and b is not None:
        if a != a or b != b or (operator == "/" and b == 0):
            return None
        return const(_ON_CONSTANTS[operator](a, b), BOOL if operator in COMPARISONS else dtype)
    if operator == "*" and a == 1:
        return right
    if operator in ("*", "/", "//") and b == 1:
        return left
    if left is right and operator in ("min", "max", "&", "|"):
        return left
    if dtype in FLOATS:
        return left if operator == "-" and b == 0 and math.copysign(1, b) > 0 else None
    if b == 0 and operator in ("+", "-", "|", "^", "<<", ">>"):
        return left
    if a == 0 and operator in ("+", "|", "^"):
        return right
    if dtype == BOOL and operator == "&" and True in (a, b):
        return right if a else left
    if (left.has | right.has) & Has.CHECKED:
        return None  # The folds below drop an operand, and would drop its check.
    if dtype == BOOL and operator == "|" and True in (a, b):
        return TRUE
    if (operator in ("*", "&") and 0 in (a, b)) or (operator == "%" and b == 1):
        return const(0, dtype)
    if left is right and operator in COMPARISONS:
        return TRUE if operator in ("<=", "==") else FALSE
    return None


def _any_shift(operator: str, value: Expr, count: Expr) -> Expr:
    """Shift as NumPy does: a count past the width, or below zero, shifts every bit out."""
    dtype, last = value.dtype, BITS[value.dtype] - 1
    emptied = value >> last if operator == ">>" and dtype not in UNSIGNED else const(0, dtype)
    return select((count >= 0) & (count <= last), Binary(operator, value, count & last), emptied)


def _float_floor_division(operator: str, left: Expr, right: Expr) -> Expr:
    """Python's ``//`` and ``%``, from the exact remainder; ``floor(a / b)`` can be off by one."""
    remainder = call("fmod", left, right)
    wrapped = (remainder != 0) & ((remainder < 0) != (right < 0))
    if operator == "%":
        return select(wrapped, remainder + right, remainder)
    quotient = call("round", (left - remainder) / right)
    return select(right == 0, left / right, select(wrapped, quotient - 1, quotient))


def _power(base: Any, exponent: Any) -> Expr:
    base, exponent = unify(base, exponent)
    if base.dtype == BOOL:
        base, exponent = index(base), index(exponent)
    one = const(1, base.dtype)
    if base.dtype not in FLOATS:
        return _integer_power(base, exponent)
    if isinstance(exponent, Const) and exponent.value in range(-1, _LARGEST_MULTIPLIED_POWER + 1):
        return one / base if exponent.value == -1 else _integer_power(base, index(exponent))
    return Call("pow", (base, exponent))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """Square and multiply. A negative exponent truncates the reciprocal, as in PyTorch."""
    one = const(1, base.dtype)
    result: Expr = one
    square = base
    for bit in range(integer_range(exponent.dtype)[1].bit_length()):
        if isinstance(exponent, Const) and 0 <= exponent.value < 2**bit:
            break
        result = select((exponent >> bit) & 1 != 0, result * square, result)
        square = square * square
    if exponent.dtype in UNSIGNED:
        return result
    return select(exponent < 0, select(abs(base) == 1, result, const(0, base.dtype)), result)


def call(function: str, *arguments: Any) -> Expr:
    """Apply a function of ``FUNCTIONS``. One that needs floats takes integers as float32."""
    operands = unify(*arguments, floating=FUNCTIONS[function].takes == "floats")
    first = operands[0]
    floating = first.dtype in FLOATS
    if function in ROUNDING_FUNCTIONS and not floating:
        return first
    if FUNCTIONS[function].takes == "integers" and floating:
        spelling = "~" if function == "not" else function
        raise DTypeError(
            located(f"`{spelling}` needs an integer or a boolean, but `{first}` is {first.dtype}")
        )
    if function == "negate" and first.dtype == BOOL:
        raise DTypeError(located(f"`{first}` is a boolean and has no negative; use `~` to invert it"))
    match function, first:
        case "abs", _ if first.dtype == BOOL or first.dtype in UNSIGNED:
            return first
        case "popcount", _ if first.dtype == BOOL:
            return first
        case "abs", Const(value):
            return const(abs(value), first.dtype)
        case "negate", Const(value):
            return const(-value, first.dtype)
        case "not", Const(value):
            return const(not value if first.dtype == BOOL else ~value, first.dtype)
        case (("negate" | "not"), Call(inner, (operand,))) if inner == function:
            return operand
        case "not", Binary("==" | "!=" as operator, a, b):
            return Binary("!=" if operator == "==" else "==", a, b)
        case "not", Binary("<" | "<=" as operator, a, b) if a.dtype not in FLOATS:
            return Binary("<=" if operator == "<" else "<", b, a)
    return Call(function, operands)


def select(condition: Any, then: Any, otherwise: Any) -> Expr:
    condition = cast(condition if isinstance(condition, Expr) else as_expr(condition), BOOL)
    if not (isinstance(then, Expr) and isinstance(otherwise, Expr) and then.dtype == otherwise.dtype):
        then, otherwise = unify(then, otherwise)
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    if then is otherwise and not condition.has & Has.CHECKED:
        return then
    return Select(condition, then, otherwise)


def minimum(left: Any, right: Any) -> Expr:
    return binary("min", left, right)


def maximum(left: Any, right: Any) -> Expr:
    return binary("max", left, right)


def ceil_divide(dividend: Expr, divisor: Expr | int) -> Expr:
    return (dividend + (divisor - 1)) // divisor


def product(factors: Iterable[Expr | int]) -> Expr:
    result = index(1)
    for factor in factors:
        result = result * factor
    return result


def conjunction(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = result & condition
    return result


def disjunction(conditions: Iterable[Expr]) -> Expr:
    result: Expr = FALSE
    for condition in conditions:
        result = result | condition
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """Return the distinct conditions whose ``&`` is ``condition``, left to right."""
    seen: dict[Expr, bool] = {TRUE: False}
    pending = [condition]
    while pending:
        part = pending.pop()
        if part not in seen:
            seen[part] = not (isinstance(part, Binary) and part.operator == "&")
            if not seen[part]:
                pending += reversed(part.operands)
    return [part for part, is_leaf in seen.items() if is_leaf]
