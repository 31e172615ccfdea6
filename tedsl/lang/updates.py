"""What ``y += ...`` means in a traced function.

NumPy changes the array, and so every other name for it and every view of it. Tensors never change, so the
statement makes a new one. The two agree unless the old value is used again, and that is refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tedsl.errors import DTypeError, Location, located, user_location
from tedsl.ir.expr import Has, Read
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
        base = _views(target)[-1]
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
        for update in self._updates.get(_views(tensor)[-1], ()):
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


def _views(tensor: Tensor) -> list[Tensor]:
    """Return ``tensor``, what it is a view of, and so on, to the one whose memory NumPy would use."""
    chain = [tensor]
    while isinstance(op := chain[-1].op, ComputeOp):
        read = op.body[chain[-1].value_index]
        if not isinstance(read, Read) or any(index.has & Has.READ for index in read.indices):
            break
        chain.append(read.tensor)
    return chain


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    return all(x[0] <= y[1] and y[0] <= x[1] for x, y in zip(_spans(a), _spans(b), strict=False))


def _spans(tensor: Tensor) -> list[Span]:
    """Return the range that a view covers along each axis of its base, or nothing if it is the base."""
    *views, _ = _views(tensor)
    if not views:
        return []
    indices = tensor.op.axis
    for view in views:
        point = dict(zip(view.op.axis, indices, strict=True))
        indices = substitute_all(view.op.body[view.value_index].indices, point)
    return list(map(Facts().over(tensor.op.axis).span, indices))
