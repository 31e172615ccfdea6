"""Repeat a call that has been checked once, when only its addresses and floats have changed.

Nothing here words an error or copies an array. A call that needs either is declined, and takes the general
path of ``call.py``.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

from tedsl.codegen.cuda.program import ALIGNMENT
from tedsl.ir.dtypes import numpy_dtype
from tedsl.ir.signature import Signature
from tedsl.runtime.arguments import Binding, is_array_parameter
from tedsl.runtime.arrays import note_written
from tedsl.runtime.cuda.arrays import Library, library_of
from tedsl.runtime.cuda.launcher import chosen_stream
from tedsl.runtime.cuda.loaded import LoadedProgram
from tedsl.runtime.cuda.streams import is_capturing

_MOST_CALLS = 64
_CONSTANTS = frozenset({type(None), bool, int, str})
_pack_double, _unpack_word = struct.Struct("d").pack, struct.Struct("q").unpack

Entry = TypeVar("Entry")


class CallCache(Generic[Entry]):
    """An entry for each of the latest kinds of call."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}
        self.get = self._entries.get

    @staticmethod
    def key(values: Sequence[Any]) -> tuple[Any, ...] | None:
        """Return all of ``values`` but their addresses and floats, or ``None`` if that is not quick."""
        key: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is float:
                key.append(kind)
            elif kind in _CONSTANTS:
                key.append((kind, value))
            elif layout := library_of(value).layout_key(value):
                key.append(layout)
            else:
                return None
        return tuple(key)

    def add(self, key: Hashable, entry: Entry) -> None:
        self._entries[key] = entry
        for oldest in list(self._entries)[:-_MOST_CALLS]:
            self._entries.pop(oldest, None)  # Another thread may have come first.


def can_prepare(signature: Signature, libraries: dict[int, Library], values: Sequence[Any]) -> bool:
    """Tell whether a call that has a key can be prepared. ``values`` are those of ``spread``."""
    for position, parameter in enumerate(signature.parameters):
        if parameter.role == "input" and position not in libraries:
            return False
        if parameter.overwrites is not None and position in libraries:
            return False  # The input may have to be copied there first.
        if not is_array_parameter(parameter) and not isinstance(values[position], (int, float)):
            return False  # A key does not hold the value of a tensor that stands for a number.
    return len(set(libraries.values())) == 1


class PreparedCall:
    """Serves the calls with the ``CallCache.key`` of ``args``, for which ``binding`` was made.

    An ``index`` counts the arguments, and a ``position`` the parameters.
    """

    def __init__(
        self, signature: Signature, program: LoadedProgram, binding: Binding, args: Sequence[Any]
    ) -> None:
        parameters = signature.parameters
        passed = [k for k, p in enumerate(parameters) if p.role != "output" or len(args) == len(parameters)]
        given = {position: index for index, position in enumerate(passed) if args[index] is not None}
        arrays = [position for position in given if is_array_parameter(parameters[position])]
        self._program, self._plan, self._slots = program, program.plan(*binding.sizes), binding.slots
        self._first = given[arrays[0]]
        self._library = library_of(args[self._first])
        self._arrays = [(position, given[position]) for position in arrays]
        self._floats = [(position, index) for position, index in given.items() if type(args[index]) is float]

        # For each output, the position of the argument whose memory it has, if any.
        sources = {
            position: position if position in given else parameter.overwrites
            for position, parameter in enumerate(parameters)
            if parameter.role == "output"
        }
        self._outputs = [
            (k, source, None if source is None else given[source], binding.shapes[k], parameters[k].dtype)
            for k, source in sources.items()
        ]
        written = [source for source in sources.values() if source is not None]
        self._written = [given[position] for position in written]
        size = {k: math.prod(binding.shapes[k]) * numpy_dtype(parameters[k].dtype).itemsize for k in arrays}
        self._disjoint = [(a, size[a], b, size[b]) for a in written for b in arrays if a != b]

    def __call__(self, args: Sequence[Any]) -> Any:
        """Put the call on its stream and return the outputs, or do nothing and return ``None``."""
        library, program, slots = self._library, self._program, self._slots.copy()
        if chosen_stream.get() is not None or program.has_report():
            return None
        try:
            for position, index in self._arrays:
                slots[position] = address = library.address(args[index])
                if address % ALIGNMENT:
                    return None
        except (ValueError, RuntimeError):  # It has no memory.
            return None
        for a, a_bytes, b, b_bytes in self._disjoint:
            if slots[a] < slots[b] + b_bytes and slots[b] < slots[a] + a_bytes:
                return None
        for position, index in self._floats:
            (slots[position],) = _unpack_word(_pack_double(args[index]))

        launcher, plan, like = program.launcher, self._plan, args[self._first]
        handle = library.stream(like) or 0
        with launcher.activate():
            if is_capturing(handle):
                return None
            launcher.release_finished()
            stream, outputs, workspace = launcher.adopt_stream(handle), [], 0
            for position, source, donor, shape, dtype in self._outputs:
                if source is None or donor is None:
                    output, slots[position] = library.empty(like, shape, dtype, launcher, stream)
                else:
                    output, slots[position] = args[donor], slots[source]
                outputs.append(output)
            if plan.workspace_bytes:
                _block, workspace = library.empty(like, (plan.workspace_bytes,), "uint8", launcher, stream)
            program.enqueue(plan, slots, workspace, stream)
        for index in self._written:
            note_written(args[index])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
