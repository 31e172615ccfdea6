"""Remember what a function was traced to, for as long as nothing that it reads has changed."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tedsl.driver.calls import FLOAT_TYPES, Call, Constant, Kind, Scalar, Symbol
from tedsl.driver.captures import Captures
from tedsl.driver.purity import ATOMS
from tedsl.driver.sharing import Variant, Variants, remember
from tedsl.driver.state import State, state_of
from tedsl.driver.tracing import Answer, Graph, Options, Trace, trace
from tedsl.ir.dtypes import INTEGERS
from tedsl.ir.expr import Has, Role
from tedsl.ir.walk import post_order
from tedsl.lang.graph import topological_order

_MOST_OBJECTS = 64
_MOST_STATES = 8
_MOST_CALLS = 1024
_MOST_COPIED_BYTES = 16 << 20
_LONGEST_WAIT = 256


class Specialisation(NamedTuple):
    """What a call does: run the kernel of ``variant`` on its arrays and floats, and on hidden inputs."""

    variant: Variant
    answer: Answer
    options: Options
    captured: Callable[[], Sequence[Any] | None] | None
    numbers: list[int | float]
    true_floats: bool
    """Whether it holds only for the floats that it was traced with."""


@dataclass(eq=False)
class Snapshot:
    """The specialisations that were made under one state."""

    state: State
    calls: dict[Hashable, Specialisation | None] = field(default_factory=dict)
    """``None`` means that the key needs the values of the floats too."""
    shortcuts: Any = None
    """The caller's own quicker ways to repeat a call."""


@dataclass(eq=False)
class _Group:
    """The snapshots for one set of objects among the arguments."""

    references: list[Any]
    """These keep the objects' identities from being reused, or forget the group when that may happen."""
    snapshots: list[Snapshot] = field(default_factory=list)
    unguarded: State | None = None
    wait: int = 0
    """For how many more calls ``unguarded`` stands, before the search for guards is tried again."""
    patience: int = 0


class Found(NamedTuple):
    specialisation: Specialisation
    hidden: list[Any]
    """The captured arrays and the numbers."""
    snapshot: Snapshot | None
    """``None`` if the next such call needs a trace again."""


class Specialiser:
    def __init__(self, function: Callable[..., Any], differentiable: bool, varies_sizes: bool = True) -> None:
        self.function, self._differentiable = function, differentiable
        self.variants = Variants(varies_sizes)
        self._groups: dict[Hashable, _Group] = {}
        self._locks: dict[int, threading.RLock] = {}
        self._needs_true_floats = False

    @property
    def lock(self) -> threading.RLock:
        # One for each process: the child of a fork may inherit one that is held.
        return self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.RLock())

    def known(self, objects: Hashable, key: Hashable, inputs: Sequence[Any]) -> Found | None:
        """Return what an earlier call with these keys led to, if it still stands."""
        group = self._groups.get(objects)
        for snapshot in group.snapshots if group else ():
            found = snapshot.calls.get(key, ())
            if found is None:
                found = snapshot.calls.get((key, _digits(inputs)))
            if found and snapshot.state.unchanged():  # type: ignore[misc]
                captured = found.captured()  # type: ignore[misc]
                return None if captured is None else Found(found, [*captured, *found.numbers], snapshot)
        return None

    def specialise(
        self,
        call: Call,
        objects: Hashable,
        key: Hashable,
        is_tuned: Callable[[Graph], bool] = lambda _: False,
    ) -> Found:
        """Trace for ``call``. ``objects`` is a key for the objects in it, and ``key`` for all of it."""
        with self.lock:
            group = self._group(call, objects)
            snapshot = self._snapshot(call, group)
            state = snapshot.state
            exact, captures, true_floats = self.trace(call, state)

            def retrace(kinds: Sequence[Kind]) -> Trace:
                return self._trace(call, state, true_floats, kinds)[0]

            # If the function itself, or another thread, has changed what it reads, the trace is stale.
            is_stale = state.unchanged is not None and not state.unchanged()
            replay = captures.replay() if state.unchanged and not is_stale else None
            has_effects = is_stale or state.has_effects or captures.has_effects
            kinds = [*call.kinds, *captures.kinds]
            variant, numbers = self.variants.find(
                exact, kinds, None if has_effects else retrace, lambda: is_tuned(exact.graph)
            )
            found = Specialisation(variant, exact.answer, exact.options, replay, numbers, true_floats)
            if replay:
                copied = sum(each.nbytes for each in captures.values if type(each) is np.ndarray)
                most = min(_MOST_CALLS, 2 + _MOST_COPIED_BYTES // (copied + 1))
                if true_floats:
                    remember(snapshot.calls, key, None, most)
                remember(snapshot.calls, (key, _digits(call.inputs)) if true_floats else key, found, most)
                # An old state keeps the arrays that it had alive.
                others = [each for each in group.snapshots if each is not snapshot]
                group.snapshots = [snapshot, *others][: 2 if captures.values else _MOST_STATES]
            return Found(found, [*captures.values, *numbers], snapshot if replay else None)

    def forget_calls(self) -> None:
        self._groups.clear()

    def state(self, call: Call, weak: Sequence[Any] = ()) -> State:
        positional = call.arguments[: len(call.arguments) - len(call.keywords)]
        count = next((k for k, each in enumerate(positional) if each.structure), len(positional))
        objects = [
            leaf if type(kind) is Constant and type(leaf) not in ATOMS else None
            for leaf, kind in zip(call.leaves, call.kinds, strict=True)
        ]
        return state_of(self.function, objects[:count], [*objects[count:], *call.classes], weak)

    def trace(self, call: Call, state: State) -> tuple[Trace, Captures, bool]:
        """Trace for exactly these shapes. Floats are symbols, unless the function may be able to tell."""
        if Scalar not in map(type, call.kinds):
            return *self._trace(call, state, False), False
        if not (state.inspects or self._needs_true_floats):
            try:
                traced, captures = self._trace(call, state, False)
                if not _counts_with_scalars(traced.graph):
                    return traced, captures, False
            except Exception:
                pass  # If the call itself is at fault, the next trace raises too.
        traced, captures = self._trace(call, state, True)
        self._needs_true_floats |= not state.inspects and Symbol not in map(type, call.kinds)
        return traced, captures, True

    def _trace(
        self, call: Call, state: State, true_floats: bool, kinds: Sequence[Kind] = ()
    ) -> tuple[Trace, Captures]:
        return trace(
            self.function, call, state, kinds, true_floats=true_floats, differentiable=self._differentiable
        )

    def _group(self, call: Call, objects: Hashable) -> _Group:
        groups = self._groups
        if objects in groups:
            return remember(groups, objects, groups[objects], _MOST_OBJECTS)
        references = [
            weakref.ref(each, lambda _: groups.pop(objects, None)) if type(each).__weakrefoffset__ else each
            for each in call.identities
        ]
        return remember(groups, objects, _Group(references), _MOST_OBJECTS)

    def _snapshot(self, call: Call, group: _Group) -> Snapshot:
        for snapshot in group.snapshots:
            if snapshot.state.unchanged():  # type: ignore[misc]
                return snapshot
        if group.unguarded and group.wait:
            group.wait -= 1
            return Snapshot(group.unguarded)
        state = self.state(call, [each for each in call.identities if type(each).__weakrefoffset__])
        if state.unchanged is None and not state.has_effects:
            group.unguarded, group.wait = state, group.patience
            group.patience = min(2 * group.patience + 1, _LONGEST_WAIT)
        return Snapshot(state)


def _digits(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([(type(each), float(each).hex()) for each in inputs if isinstance(each, FLOAT_TYPES)])


def _counts_with_scalars(graph: Graph) -> bool:
    """Whether integers are made of run-time scalars. Python's neither wrap nor have a dtype."""
    ops = topological_order(each.op for each in graph.outputs)
    return any(
        node.dtype in INTEGERS
        and not node.has & (Has.READ | Has.AXIS)
        and any(each.role is Role.SCALAR for each in node.free)
        for node in post_order(each for op in ops for each in op.expressions)
    )
