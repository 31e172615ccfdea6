"""What ``y += ...`` means in a traced function.

NumPy changes the array, and so every other name for it and every view of it. Tensors never change, so the
statement makes a new one. The two agree unless the old value is used again, and that is refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tedsl.errors import DTypeError, Location, located, user_location
from tedsl.ir.expr import Axis, Expr, Has, Read
from tedsl.ir.facts import Facts
from tedsl.ir.spans import Span
from tedsl.ir.walk import substitute_all
from tedsl.lang.tensor import UPDATES, ComputeOp, Tensor


class _Update(NamedTuple):
    target: Tensor
    symbol: str
    serial: int
    """Operations with a lower serial number were made before it."""
    location: Location | None


class Updates:
    """The augmented assignments of one trace."""

    def __init__(self, is_input: Callable[[Tensor], bool]) -> None:
        self._is_input = is_input
        self._updates: dict[Tensor, list[_Update]] = {}

    def record(self, target: Tensor, symbol: str, result: Tensor) -> None:
        base = _base(target)
        if self._is_input(base):
            name = base.name
            message = (
                f"`{symbol}=` cannot change the array {name!r}: a traced function only reads its inputs. "
                f"Write `{name} = {name} {symbol} ...`, and return the new value if the caller needs it; "
                "donate_argnums lets it take the old one's memory"
            )
            raise DTypeError(located(message))
        if target.ndim:  # NumPy's scalars do not change either.
            update = _Update(target, symbol, result.op.serial, user_location())
            self._updates.setdefault(base, []).append(update)

    def check(self, tensor: Tensor) -> None:
        """Raise if NumPy would have changed ``tensor`` since it was made."""
        if not self._updates or not tensor.ndim:
            return
        for update in self._updates.get(_base(tensor), ()):
            if tensor.op.serial < update.serial and _may_overlap(tensor, update.target):
                symbol = update.symbol
                message = (
                    f"`{symbol}=` makes a new tensor, but {tensor.name!r} is used afterwards under another "
                    f"name or through a view, which NumPy would have changed too. Write `y = y {symbol} ...`"
                    ", and use `y` wherever the new value is meant"
                )
                raise DTypeError(located(message, update.location))


@contextlib.contextmanager
def watched_updates(is_input: Callable[[Tensor], bool]) -> Iterator[Updates]:
    token = UPDATES.set(updates := Updates(is_input))
    try:
        yield updates
    finally:
        UPDATES.reset(token)


def _reads(tensor: Tensor) -> Iterator[tuple[Sequence[Axis], Read]]:
    """Yield the axes and the element of a view, then those of what it is a view of, and so on."""
    while isinstance(op := tensor.op, ComputeOp):
        read = op.body[tensor.value_index]
        if not isinstance(read, Read) or any(index.has & Has.READ for index in read.indices):
            return
        yield op.axis, read
        tensor = read.tensor


def _base(tensor: Tensor) -> Tensor:
    """Return the tensor whose memory NumPy would use for this one."""
    return [tensor, *(read.tensor for _, read in _reads(tensor))][-1]


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    return all(x[0] <= y[1] and y[0] <= x[1] for x, y in zip(_spans(a), _spans(b), strict=False))


def _spans(tensor: Tensor) -> list[Span]:
    """Return the range that a view covers along each axis of its base, or nothing if it is no view."""
    if not (chain := list(_reads(tensor))):
        return []
    own = chain[0][0]
    indices: Sequence[Expr] = own
    for axes, read in chain:
        indices = substitute_all(read.indices, dict(zip(axes, indices, strict=True)))
    return list(map(Facts().over(own).span, indices))
