"""Dynamo's symbolic numbers, which are sympy expressions, as arithmetic on anything else."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch

from tedsl.torch.backend.steps import Unsupported

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": operator.pow,
}
_ASSUMED_SIZE = 1024


def expression(number: Any) -> sympy.Expr:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def symbols_in(numbers: Iterable[Any]) -> set[sympy.Symbol]:
    return {x for each in numbers if isinstance(each, SYMBOLIC) for x in each.node.expr.free_symbols}


def evaluate(
    formula: sympy.Expr,
    symbol: Callable[[sympy.Symbol], Any],
    minimum: Callable[[Any, Any], Any] = min,
    maximum: Callable[[Any, Any], Any] = max,
) -> Any:
    """Apply Python's operators to what ``symbol`` gives for each symbol."""
    if formula.is_Symbol:
        return symbol(formula)
    if formula.is_Integer or formula.is_Float:
        return int(formula) if formula.is_Integer else float(formula)
    kind = type(formula).__name__
    folds = {**_FOLDS, "Min": minimum, "Max": maximum}
    is_product = kind == "Pow" and formula.exp.is_Integer and formula.exp > 0
    if kind not in (*folds, "ToFloat") and not is_product:
        raise Unsupported(f"it needs the size {formula}")
    parts = [evaluate(each, symbol, minimum, maximum) for each in formula.args]
    if is_product:
        return functools.reduce(operator.mul, [parts[0]] * parts[1])
    return parts[0] * 1.0 if kind == "ToFloat" else functools.reduce(folds[kind], parts)


def can_evaluate(number: Any) -> bool:
    try:
        evaluate(expression(number), lambda _: _ASSUMED_SIZE)
    except (Unsupported, ArithmeticError):
        return False
    return True


def hint(size: Any) -> int:
    """Return the value that a size has in the call that is being compiled, without a guard on it."""
    known = size.node.hint if isinstance(size, torch.SymInt) else size
    return _ASSUMED_SIZE if known is None else int(known)


def same_sizes(these: Iterable[Any], those: Iterable[Any]) -> bool:
    return [expression(each) for each in these] == [expression(each) for each in those]


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the permutation that makes ``tensor`` contiguous, if there is one."""
    sizes, strides = [hint(n) for n in tensor.shape], [hint(n) for n in tensor.stride()]
    moving = [axis for axis, size in enumerate(sizes) if size != 1]
    order, expected = sorted(moving, key=lambda axis: -strides[axis]), 1
    for axis in reversed(order):
        if strides[axis] != expected:
            return None
        expected *= sizes[axis]
    rest = iter(order)
    return tuple(next(rest) if axis in moving else axis for axis in range(tensor.ndim))
