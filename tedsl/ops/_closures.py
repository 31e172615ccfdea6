"""Notice that a function which is traced once, but stands for many calls, updates what lies outside it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from tedsl.errors import DTypeError, located
from tedsl.ir.expr import Expr
from tedsl.lang.tensor import Tensor

_MOST_ENTRIES = 4096


@contextlib.contextmanager
def unchanged_surroundings(step: Any) -> Iterator[None]:
    """Raise if the block gives a float or a tensor that ``step`` can reach a new value."""
    before = dict(_values(step))
    yield
    for name, new in _values(step):
        old = before.get(name, new)
        is_number = isinstance(old, Tensor | Expr | float | int) and isinstance(new, Tensor | Expr | float)
        if is_number and new is not old and not (type(old) is type(new) is float and old == new):
            message = (
                f"the step of a loop changes `{name}`, which lies outside it, but the step is traced only "
                "once; put that value in the carry"
            )
            raise DTypeError(located(message))


def _values(step: Any) -> Iterator[tuple[str, Any]]:
    """Yield the variables that ``step`` shares with its surroundings, and their own items and attributes."""
    function = step.__func__ if inspect.ismethod(step) else step
    variables = {"self": step.__self__} if inspect.ismethod(step) else {}
    if inspect.isfunction(function):
        code, known = function.__code__, function.__globals__
        variables |= {name: known[name] for name in code.co_names if name in known}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                variables[name] = cell.cell_contents
    for name, value in variables.items():
        yield name, value
        if isinstance(value, list | dict):
            if len(value) <= _MOST_ENTRIES:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((f"{name}[{key!r}]", item) for key, item in items)
        elif not isinstance(value, Tensor | Expr) and not inspect.ismodule(value):
            yield from ((f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items())
