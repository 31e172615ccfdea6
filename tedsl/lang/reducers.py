"""Reducers: ``sum``, ``max``, ``min``, ``prod``, and those that users define."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, INDEX
from tedsl.ir.expr import TRUE, Axis, Const, Expr, Has, Reduce, Reducer, Var
from tedsl.ir.walk import combine
from tedsl.lang.declare import check_name, const, max_value, min_value
from tedsl.lang.tensor import Tensor, as_scalar


class CommReducer:
    """A reduction inside a ``compute``, such as ``te.sum`` or ``te.max``.

    ``reducer(value, axis=k)`` reduces ``value`` over the ``reduce_axis`` ``k``, or over a list of them.
    ``where`` is a condition that selects the terms, and ``init`` a first value. ``reducer(a, b)``
    combines two values.
    """

    def __init__(self, fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str) -> None:
        self._combine, self._identity, self.name = fcombine, fidentity, name
        self._typed: dict[tuple[tuple[str, ...], bool], Reducer] = {}

    def __repr__(self) -> str:
        return f"<reducer {self.name}>"

    def __reduce__(self) -> Any:
        if globals().get(self.name) is self:
            return self.name
        return CommReducer, (self._combine, self._identity, self.name)

    def __call__(self, expr: Any, *others: Any, axis: Any = None, where: Any = None, init: Any = None) -> Any:
        if axis is None and others and _are_axes(others[0]):
            axis, where, others = others[0], others[1] if len(others) > 1 else where, others[2:]
        if isinstance(expr, Tensor) and expr.ndim:
            raise DTypeError(
                located(
                    f"te.{self.name} reduces elements such as {expr.name}[i, k] inside a compute; "
                    "to reduce a whole tensor, use tedsl.ops"
                )
            )
        if axis is None and others and init is None:
            return functools.reduce(self._pair, map(as_scalar, others), as_scalar(expr))
        axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
        if others or not _are_axes(axes) or len(set(axes)) != len(axes):
            raise ShapeError(
                located(f"te.{self.name} needs axis= to be distinct te.reduce_axis, not {axis!r}")
            )
        is_tuple = isinstance(expr, tuple | list)
        values = tuple(self._operand(as_scalar(value)) for value in (expr if is_tuple else (expr,)))
        if init is not None:
            values, initial = self._with_initial(values, init, axes)
        reducer = self.typed(tuple(value.dtype for value in values), is_tuple)
        condition = TRUE if where is None else fold.cast(fold.as_expr(as_scalar(where)), BOOL)
        first = None if init is None else at_first_point(axes)
        if first is not None:
            # As one more term, it leaves the reduction whole, for a schedule to split or factor.
            terms, once = (
                [fold.select(test, *pair) for pair in zip(each, reducer.identities, strict=True)]
                for test, each in ((condition, values), (first, initial))
            )
            values, condition = combine(reducer, terms, once), TRUE
        results: Sequence[Expr] = [Reduce(reducer, values, axes, condition, k) for k in range(len(values))]
        if init is not None and first is None:
            results = combine(reducer, results, initial)
        return tuple(results) if is_tuple else results[0]

    def _with_initial(
        self, values: Sequence[Expr], init: Any, axes: Sequence[Axis]
    ) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        """Return the values and their initial values, each pair in one type."""
        given = [as_scalar(each) for each in (init if isinstance(init, tuple | list) else (init,))]
        if len(given) != len(values):
            raise ShapeError(located(f"init= of te.{self.name} needs {len(values)} values, not {len(given)}"))
        values, initial = zip(*map(fold.unify, values, given), strict=True)
        for each in initial:
            if not each.free.isdisjoint(axes):
                raise ShapeError(
                    located(f"init= of te.{self.name} cannot use an axis that it reduces: `{each}`")
                )
        return values, initial

    def _operand(self, value: Any) -> Expr:
        value = fold.as_expr(value)
        return fold.cast(value, INDEX) if value.dtype == BOOL and self in (sum, prod) else value

    def _pair(self, left: Any, right: Any) -> Expr:
        left, right = fold.unify(left, right)
        return combine(self.typed((left.dtype,)), (left,), (right,))[0]

    def typed(self, dtypes: tuple[str, ...], is_tuple: bool = False) -> Reducer:
        """Return this reducer for values of ``dtypes``."""
        if (dtypes, is_tuple) not in self._typed:
            left, right = (tuple(Var(f"{side}{k}", dtype) for k, dtype in enumerate(dtypes)) for side in "ab")
            combined = self._combine(left, right) if is_tuple else self._combine(left[0], right[0])
            results = self._fit(combined, dtypes, "combining function", frozenset(left + right))
            identities = self._fit(self._identity(*dtypes), dtypes, "identity", frozenset())
            self._typed[dtypes, is_tuple] = Reducer(self.name, left, right, results, identities)
        return self._typed[dtypes, is_tuple]

    def _fit(
        self, returned: Any, dtypes: Sequence[str], what: str, allowed: frozenset[Var]
    ) -> tuple[Expr, ...]:
        values = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        subject = f"the {what} of the reducer {self.name!r}"
        if len(values) != len(dtypes):
            raise ShapeError(located(f"{subject} must return {len(dtypes)} values, not {len(values)}"))
        for value, dtype in zip(values, dtypes, strict=True):
            if isinstance(value, Expr) and value.free and value.dtype != dtype:
                raise DTypeError(located(f"{subject} turns {dtype} into {value.dtype}; convert with astype"))
            if isinstance(value, Expr) and (value.has & (Has.READ | Has.REDUCE) or value.free - allowed):
                raise ShapeError(
                    located(f"{subject} may use only its arguments and constants, not `{value}`")
                )
        return tuple(const(value, dtype) for value, dtype in zip(values, dtypes, strict=True))


def at_first_point(axes: Sequence[Axis]) -> Expr | None:
    """Return the test for the first point of a reduction, if it is known to have one."""
    if all(isinstance(axis.extent, Const) and axis.extent.value > 0 for axis in axes):
        return fold.conjunction(axis == axis.dom.min for axis in axes)
    return None


def _are_axes(axis: Any) -> bool:
    axes = axis if isinstance(axis, tuple | list) else (axis,)
    return all(isinstance(each, Axis) and each.kind == "reduce" for each in axes)


def comm_reducer(
    fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> CommReducer:
    """Define a reducer from an associative, commutative function and its identity.

    ``fcombine(a, b)`` takes two values, or two tuples. ``fidentity(*dtypes)`` gives the identity.
    Schedules combine values in any order and grouping.
    """
    if not callable(fcombine) or not callable(fidentity):
        raise DTypeError(located(f"the reducer {name!r} needs two functions: fcombine and fidentity"))
    return CommReducer(fcombine, fidentity, check_name(name))


sum = comm_reducer(lambda a, b: a + b, lambda dtype: 0, "sum")
prod = comm_reducer(lambda a, b: a * b, lambda dtype: 1, "prod")
max = comm_reducer(fold.maximum, min_value, "max")
min = comm_reducer(fold.minimum, max_value, "min")
