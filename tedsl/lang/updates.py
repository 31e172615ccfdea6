"""What ``y += ...`` means in a traced function.

NumPy changes the array, and so every other name for it and every view of it. Tensors never change, so the
statement makes a new one. The two agree unless the old value is used again, and that is refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tedsl.errors import DTypeError, Location, located, user_location
from tedsl.ir.expr import Axis, Expr, Read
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
        self.views: set[Tensor] = set()
        self.copied: set[Tensor] = set()
        """These also stand for copies of themselves, so an update of one may concern no other name."""
        self._is_input = is_input
        self._updates: dict[Tensor, list[_Update]] = {}

    def record(self, target: Tensor, symbol: str, result: Tensor) -> None:
        base = self._base(target)
        if base in self.copied:
            return
        if self._is_input(base):
            message = (
                f"`{symbol}=` cannot change the array {base.name!r}: a traced function only reads its "
                f"inputs. Write `a = a {symbol} b` for `a {symbol}= b`, and return the new value if the "
                "caller needs it; donate_argnums lets it take the old one's memory"
            )
            raise DTypeError(located(message))
        if target.ndim:  # NumPy's scalars do not change either.
            update = _Update(target, symbol, result.op.serial, user_location())
            self._updates.setdefault(base, []).append(update)

    def check(self, tensor: Tensor) -> None:
        """Raise if NumPy would have changed ``tensor`` since it was made."""
        if not self._updates or not tensor.ndim:
            return
        for target, symbol, serial, location in self._updates.get(self._base(tensor), ()):
            pairs = zip(self._spans(tensor), self._spans(target), strict=False)
            if tensor.op.serial < serial and all(a[0] <= b[1] and b[0] <= a[1] for a, b in pairs):
                message = (
                    f"`{symbol}=` makes a new tensor, but the old one, {tensor.name!r}, is used afterwards "
                    "under another name or through a view, which NumPy would have changed too. "
                    f"Write `a = a {symbol} b` for `a {symbol}= b`, and use `a` where the new value is meant"
                )
                lines = dict.fromkeys(str(each) for each in (location, user_location()) if each)
                raise DTypeError("\n\n  ".join((message, *lines)))

    def _reads(self, tensor: Tensor) -> Iterator[tuple[Sequence[Axis], Read]]:
        """Yield the axes and the element of a view, then those of what it is a view of, and so on."""
        while tensor in self.views and tensor not in self.copied:
            op = tensor.op
            if not (isinstance(op, ComputeOp) and isinstance(read := op.body[0], Read)):
                return
            yield op.axis, read
            tensor = read.tensor

    def _base(self, tensor: Tensor) -> Tensor:
        """Return the tensor whose memory NumPy would use for this one."""
        return [tensor, *(read.tensor for _, read in self._reads(tensor))][-1]

    def _spans(self, tensor: Tensor) -> list[Span]:
        """Return the range that a view covers along each axis of its base, or nothing if it is no view."""
        if not (chain := list(self._reads(tensor))):
            return []
        own = chain[0][0]
        indices: Sequence[Expr] = own
        for axes, read in chain:
            indices = substitute_all(read.indices, dict(zip(axes, indices, strict=True)))
        return list(map(Facts().over(own).span, indices))


@contextlib.contextmanager
def watched_updates(is_input: Callable[[Tensor], bool]) -> Iterator[Updates]:
    token = UPDATES.set(updates := Updates(is_input))
    try:
        yield updates
    finally:
        UPDATES.reset(token)
