"""A device program that has been loaded into one context."""

from __future__ import annotations

import array
import functools
import math
import struct
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from tedsl.codegen.cuda.program import (
    Argument,
    DeviceProgram,
    Product,
    SizedLaunch,
    launches_of,
    sized_steps,
    workspace_layout,
)
from tedsl.errors import TargetError
from tedsl.runtime.cuda import cublas
from tedsl.runtime.cuda import launcher as driver
from tedsl.runtime.cuda.store import cached_cubin

_REMEMBERED_PLANS = 64
_FIRST_WITH_CLUSTERS = 90


class _PackedSteps(NamedTuple):
    """A plan's steps, which read their arguments from one table. A call writes only the table's start."""

    words: driver.Words
    steps: list[driver.Step]


class Plan(NamedTuple):
    """All of a call that depends only on its sizes."""

    steps: list[SizedLaunch | Product]
    offsets: list[int]
    workspace_bytes: int
    idle: list[_PackedSteps]
    """A call takes one out while it launches, so threads that call at once never share a table."""


class LoadedProgram:
    """Make and use it while ``launcher`` is active. ``cubin``, if there is one, is for ``arch``."""

    def __init__(
        self,
        program: DeviceProgram,
        cubin: bytes | None,
        arch: int,
        launcher: driver.Launcher,
        tf32: bool = False,
    ) -> None:
        self.launcher, self._tf32 = launcher, tf32
        launches = list(launches_of(program.steps))
        if launcher.arch < _FIRST_WITH_CLUSTERS and any(math.prod(each.cluster) > 1 for each in launches):
            raise TargetError(
                f"kernel {program.signature.name!r} uses clusters, which this GPU lacks; "
                f'build it for "cuda -arch=sm_{launcher.arch}"'
            )
        # A cubin runs on later GPUs of its own generation only.
        if cubin is None or launcher.arch // 10 != arch // 10 or launcher.arch < arch:
            cubin = cached_cubin(program.source, launcher.arch)
        self._functions = launcher.load(cubin, list(dict.fromkeys(launch.kernel for launch in launches)))
        weakref.finalize(self, launcher.retired.append, self._functions).atexit = False

        limit = launcher.max_shared_bytes
        for launch in launches:
            function = self._functions[launch.kernel]
            if launch.shared_bytes != 0:
                room = launcher.max_shared_bytes - launcher.function_attribute(
                    function, driver.STATIC_SHARED_BYTES
                )
                launcher.set_function_attribute(function, driver.MAX_DYNAMIC_SHARED_BYTES, room)
                limit = min(limit, room)
            if math.prod(launch.cluster) > driver.PORTABLE_CLUSTER_SIZE:
                launcher.set_function_attribute(function, driver.NON_PORTABLE_CLUSTER_SIZE, 1)

        @functools.lru_cache(_REMEMBERED_PLANS)
        def plan(*sizes: int) -> Plan:
            return Plan(sized_steps(program, sizes, limit), *workspace_layout(program, sizes), [])

        self.plan = plan
        reports = any(argument.kind == "error" for launch in launches for argument in launch.arguments)
        self.error_slot = launcher.error_slot(program.signature) if reports else None

        self._in_outputs = [(k, each.inside[0]) for k, each in enumerate(program.workspace) if each.inside]
        self._slot_count = len(program.signature.parameters) + len(program.signature.sizes)
        self._write_start = struct.Struct(f"{self._slot_count + len(program.workspace)}q").pack_into

    def has_report(self) -> bool:
        """Tell whether the GPU has reported a bad index that is yet to be raised."""
        return self.error_slot is not None and bool(self.error_slot.words[0])

    def enqueue(self, plan: Plan, slots: Sequence[int], workspace: int, stream: Any) -> None:
        try:
            packed = plan.idle.pop()
        except IndexError:
            packed = self._pack(plan)
        addresses = [workspace + offset for offset in plan.offsets]
        for number, position in self._in_outputs:
            addresses[number] += slots[position] - workspace
        self._write_start(packed.words, 0, *slots, *addresses)
        for step in packed.steps:
            step(stream)
        plan.idle.append(packed)

    def _pack(self, plan: Plan) -> _PackedSteps:
        """Lay out the slots, the workspace's addresses, and then the words that no call changes."""
        start = [Argument("parameter", position) for position in range(self._slot_count)]
        start += [Argument("workspace", number) for number in range(len(plan.offsets))]
        table = dict.fromkeys([*start, *(each for step in plan.steps for each in step.arguments)])
        error = self.error_slot.address if self.error_slot else 0
        words = array.array("q", [error if kind == "error" else value for kind, value in table])
        indices = {argument: index for index, argument in enumerate(table)}
        return _PackedSteps(words, [self._step(step, words, indices) for step in plan.steps])

    def _step(
        self, step: SizedLaunch | Product, words: driver.Words, indices: dict[Argument, int]
    ) -> driver.Step:
        own = [indices[argument] for argument in step.arguments]
        if isinstance(step, Product):
            return cublas.prepare_product(self.launcher, step, words, own, self._tf32)
        return self.launcher.prepare_launch(self._functions[step.kernel], step, words, own)
