"""Find the least or greatest bfloat16 from its bits: twice as many fit in a register, and none is widened.

Read as a signed integer, a float's bits rise with its magnitude within each sign. So the least and the
greatest signed integer, and the greatest unsigned one, hold every extreme and a NaN of either sign.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir import fold
from tedsl.ir.expr import Bitcast, Cast, Expr, Load, Reducer, Var
from tedsl.ir.walk import combine

_DTYPES = ("int16", "int16", "uint16")
_INFINITY, _MINUS_INFINITY = 0x7F80, 0xFF80


def _extremes() -> Reducer:
    a, b = (tuple(Var(f"{side}{k}", dtype) for k, dtype in enumerate(_DTYPES)) for side in "ab")
    results = fold.minimum(a[0], b[0]), fold.maximum(a[1], b[1]), fold.maximum(a[2], b[2])
    return Reducer("extremes", a, b, results, tuple(map(fold.const, (2**15 - 1, -(2**15), 0), _DTYPES)))


EXTREMES = _extremes()


def is_decided_by_bits(reducer: Reducer, value: Expr) -> bool:
    """Only a value straight from memory is sure to have no more bits than bfloat16's."""
    stored = value.value if isinstance(value, Cast) and value.dtype == "float32" else value
    return reducer.operator in ("min", "max") and isinstance(stored, Load) and stored.dtype == "bfloat16"


def bits_of(value: Expr) -> list[Expr]:
    """Return what ``EXTREMES`` reduces."""
    bits = Bitcast("uint32", fold.cast(value, "float32")) >> 16
    return [fold.cast(bits, dtype) for dtype in _DTYPES]


def result_from(extremes: Sequence[Expr], reducer: Reducer) -> Expr:
    """Return what ``reducer`` would have made of the same values."""
    least, greatest, unsigned = extremes
    negative = fold.cast(unsigned, "int16")
    if reducer.operator == "max":
        bits = fold.select(unsigned > _MINUS_INFINITY, negative, fold.select(greatest < 0, least, greatest))
    else:
        bits = fold.select(greatest > _INFINITY, greatest, fold.select(least < 0, negative, least))
    (identity,) = reducer.identities
    value = fold.cast(Bitcast("float32", fold.cast(bits, "uint32") << 16), identity.dtype)
    return fold.select(least > greatest, identity, combine(reducer, (identity,), (value,))[0])
