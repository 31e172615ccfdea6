"""The arrays that a traced function uses without being passed them. Each becomes a hidden input."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tedsl.driver.calls import Array, array_kind
from tedsl.driver.purity import RANDOM_NUMBER, torch_class
from tedsl.driver.state import LARGEST_COMPARED, State, owner_of
from tedsl.errors import DTypeError, located
from tedsl.lang.tensor import CAPTURE, Tensor
from tedsl.runtime.arrays import is_array

if TYPE_CHECKING:
    from tedsl.driver.recording import Recorder


class Captures:
    """Makes the placeholders. ``shapes`` are for a second trace of the same call, with size variables."""

    def __init__(
        self,
        state: State,
        stand_in: Callable[[Array, str], tuple[Tensor, Tensor]],
        shapes: Sequence[Any] = (),
    ) -> None:
        self.values: list[Any] = []
        self.kinds: list[Array] = []
        self.placeholders: list[Tensor] = []
        self._state, self._stand_in, self._shapes = state, stand_in, shapes
        self._known: dict[int, tuple[Any, Any, Tensor]] = {}
        self._recorder: Recorder | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        before = list(map(_position, self._state.generators))
        token = CAPTURE.set(self._capture)
        try:
            if self._state.uses_torch and torch_class("Tensor"):
                from tedsl.driver.recording import Recorder

                self._recorder = Recorder()
            with self._recorder or contextlib.nullcontext():
                yield
        finally:
            CAPTURE.reset(token)
        if before != list(map(_position, self._state.generators)):
            raise DTypeError(located(RANDOM_NUMBER))
        for value, version, _ in self._known.values():
            if type(version) is int and value._version != version:
                message = "the function changes a tensor in place after using it, but the kernel runs later"
                raise DTypeError(located(f"{message}; use a clone of it, or change it outside the function"))

    @property
    def has_effects(self) -> bool:
        return self._recorder is not None and self._recorder.has_effects

    def refuse_ignored_no_grad(self, outputs: Sequence[Tensor], differentiable: bool) -> None:
        if self._recorder:
            self._recorder.refuse_ignored_no_grad(outputs, differentiable)

    def replay(self) -> Callable[[], Sequence[Any] | None] | None:
        """Return what gives the arrays for a later call, or ``None`` if that takes a new trace."""
        values = self.values
        return self._recorder.replay(values) if self._recorder else lambda: values

    def _capture(self, value: Any) -> Tensor | None:
        if not is_array(value) or isinstance(value, np.generic):
            return None
        with self._recorder.paused() if self._recorder else contextlib.nullcontext():
            if id(value) in self._known:
                _, earlier, tensor = self._known[id(value)]
                if (
                    type(earlier) is not np.ndarray
                    or earlier is value
                    or earlier.tobytes() == value.tobytes()
                ):
                    return tensor
            kept, number = self._kept(value), len(self.values)
            name = f"captured{number or ''}"
            kind = array_kind(kept, "a captured array")
            if isinstance(kept, torch_class("Tensor")) and (order := memory_order(kept)):
                with self._recorder.paused(False) if self._recorder else contextlib.nullcontext():
                    kept = kept.permute(order)
                kind = kind._replace(
                    shape=tuple(kind.shape[k] for k in order), axes=tuple(map(order.index, range(len(order))))
                )
            counts_writes = isinstance(value, torch_class("Tensor")) and not value.is_inference()
            version = value._version if counts_writes else kept
        own, tensor = self._stand_in(
            kind._replace(shape=self._shapes[number]) if self._shapes else kind, name
        )
        self._known[id(value)] = value, version, tensor
        self.values.append(kept)
        self.kinds.append(kind)
        self.placeholders.append(own)
        return tensor

    def _kept(self, value: Any) -> Any:
        """Copy a NumPy array, which the function may go on to change, unless it is large and not its own."""
        if type(value) is not np.ndarray:
            return value
        is_state = value.nbytes > LARGEST_COMPARED and id(owner_of(value)) in self._state.arrays
        return value if is_state else value.copy()


def memory_order(tensor: Any) -> list[int]:
    """For a transposed PyTorch tensor, return its axes as they lie in memory, which is free to undo."""
    if type(tensor).__name__ not in ("Tensor", "Parameter") or tensor.is_sparse or tensor.is_contiguous():
        return []
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return order if tensor.detach().permute(order).is_contiguous() else []


def _position(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return "" if isinstance(generator, random.SystemRandom) else repr(generator.getstate())
    state = (
        generator.get_state(legacy=False)
        if hasattr(generator, "get_state")
        else generator.bit_generator.state
    )
    return repr(state)
