"""Measure a kernel against this machine's two roofs: moving its bytes, and multiply-adds alone."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl import ops
from tedsl.driver.jit import jit
from tedsl.errors import TargetError
from tedsl.lang.compute import compute
from tedsl.lang.tensor import Tensor
from tedsl.report.work import Work
from tedsl.runtime.kernel import Kernel
from tedsl.target import Target

_TURNS = 3
_CHAINS, _STEPS = 10, 24
"""Enough independent multiply-adds to hide their latency, and to dwarf the load and the store."""


class Measurement(NamedTuple):
    """Times are medians, in seconds a call."""

    work: Work
    seconds: float
    floor_seconds: float
    """For a kernel that reads and writes as many bytes and does nothing else, in the same caches."""
    peak_flops: float | None
    """Float32 operations a second, from a kernel of multiply-adds."""

    @property
    def over_floor(self) -> float:
        return self.seconds / self.floor_seconds

    @property
    def bytes_per_second(self) -> float:
        return self.work.bytes / self.seconds

    def as_dict(self) -> dict[str, Any]:
        derived = {"over_floor": self.over_floor, "bytes_per_second": self.bytes_per_second}
        times = {"seconds": self.seconds, "floor_seconds": self.floor_seconds, "peak_flops": self.peak_flops}
        return self.work._asdict() | times | derived


def measure(
    kernel: Kernel, inputs: Callable[[], Sequence[Any]], work: Work, seconds: float, with_peak: bool
) -> Measurement:
    target = kernel.target
    _check_timable(target)
    contenders = [(kernel, _placed(inputs(), target)), _floor(work, target)]
    share = seconds / _TURNS / len(contenders)
    turns = [
        [each.benchmark(*args, seconds=share).median for each, args in contenders] for _ in range(_TURNS)
    ]
    own, floor = map(statistics.median, zip(*turns, strict=True))
    return Measurement(work, own, floor, _peak_flops(target, share) if with_peak else None)


def _check_timable(target: Target) -> None:
    if target.kind == "cuda":
        from tedsl.runtime.cuda.kernel import device_arch

        if target.emulate:
            raise TargetError("times in the emulator say nothing of a GPU's")
        if device_arch() is None:
            raise TargetError(
                'this machine has no usable GPU; "cuda -emulate" counts the traffic without one'
            )


def _placed(values: Sequence[Any], target: Target) -> list[Any]:
    """Put NumPy arrays on the GPU, or each call would be timed with their copying."""
    if target.kind != "cuda" or not any(isinstance(each, np.ndarray) for each in values):
        return list(values)
    try:
        import torch
    except ImportError:
        torch = None
    if torch is None or not torch.cuda.is_available():
        raise TargetError(
            "timing on a GPU needs arrays there: pass such arrays, or install PyTorch with CUDA"
        )

    def moved(array: np.ndarray) -> Any:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).cuda().view(torch.bfloat16)
        return torch.from_numpy(array).cuda()

    return [moved(each) if isinstance(each, np.ndarray) else each for each in values]


def _compiled(
    function: Callable[..., Any], lengths: Sequence[int], target: Target
) -> tuple[Kernel, list[Any]]:
    arrays = [np.full(length, 0.5, np.float32) for length in lengths]
    return jit(function, target).program(*arrays).build(), _placed(arrays, target)


def _floor(work: Work, target: Target) -> tuple[Kernel, list[Any]]:
    """Copy as much as is both read and written; sum what is only read, and fill what is only written."""
    read, written = max(work.bytes_read // 4, 1), work.bytes_written // 4
    copied = min(read, written)

    def memory_floor(both: Tensor, only_read: Tensor) -> list[Tensor]:
        parts = [both, ops.sum(only_read), ops.ones((written - copied,))]
        return [
            part
            for part, count in zip(parts, (copied, read - copied, written - copied), strict=True)
            if count
        ]

    return _compiled(memory_floor, (copied, read - copied), target)


def _peak_flops(target: Target, seconds: float) -> float:
    def polynomials(value: Any) -> Any:
        chains = [value + chain for chain in range(1, _CHAINS + 1)]
        for _ in range(_STEPS):
            chains = [chain * value + 0.25 for chain in chains]
        return sum(chains[1:], chains[0])

    def multiply_adds(x: Tensor) -> Tensor:
        return compute(x.shape, lambda i: polynomials(x[i]))

    length = 2**24 if target.kind == "cuda" else 2**17
    kernel, args = _compiled(multiply_adds, (length,), target)
    return 2 * _CHAINS * _STEPS * length / kernel.benchmark(*args, seconds=seconds).best
