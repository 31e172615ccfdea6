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
    """Operations a second, from a kernel of multiply-adds: in float64 if all the floats are, else float32."""

    @property
    def arithmetic_seconds(self) -> float:
        return self.work.flops / self.peak_flops if self.peak_flops else 0.0

    @property
    def roof(self) -> str:
        """What limits the kernel's speed: "memory" or "arithmetic"."""
        return "arithmetic" if self.arithmetic_seconds > self.floor_seconds else "memory"

    @property
    def over_roof(self) -> float:
        return self.seconds / max(self.floor_seconds, self.arithmetic_seconds)

    @property
    def over_floor(self) -> float:
        return self.seconds / self.floor_seconds

    @property
    def bytes_per_second(self) -> float:
        return self.work.bytes / self.seconds

    def as_dict(self) -> dict[str, Any]:
        derived = {"over_floor": self.over_floor, "bytes_per_second": self.bytes_per_second}
        times = {"seconds": self.seconds, "floor_seconds": self.floor_seconds, "peak_flops": self.peak_flops}
        return self.work._asdict() | times | derived | {"roof": self.roof, "over_roof": self.over_roof}


def measure(
    kernel: Kernel, inputs: Callable[[], Sequence[Any]], work: Work, seconds: float, with_peak: bool
) -> Measurement:
    target = kernel.target
    _check_timable(target)
    arrays = inputs()
    contenders = [(kernel, _placed(arrays, target)), _floor(work, target)]
    length = 2**24 if target.kind == "cuda" else 2**17
    if with_peak:
        floats = {str(each.dtype) for each in arrays if "float" in str(getattr(each, "dtype", ""))}
        is_double = bool(floats) and all(each.endswith("float64") for each in floats)
        contenders.append(_compiled(_multiply_adds, (length,), target, "float64" if is_double else "float32"))
    share = seconds / _TURNS / len(contenders)
    turns = [
        [each.benchmark(*args, seconds=share).median for each, args in contenders] for _ in range(_TURNS)
    ]
    own, floor, *peak = map(statistics.median, zip(*turns, strict=True))
    return Measurement(work, own, floor, 2 * _CHAINS * _STEPS * length / peak[0] if peak else None)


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
    function: Callable[..., Any], lengths: Sequence[int], target: Target, dtype: str = "float32"
) -> tuple[Kernel, list[Any]]:
    arrays = [np.full(length, 0.5, dtype) for length in lengths]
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


def _multiply_adds(x: Tensor) -> Tensor:
    def polynomials(value: Any) -> Any:
        chains = [value + chain for chain in range(1, _CHAINS + 1)]
        for _ in range(_STEPS):
            chains = [chain * value + 0.25 for chain in chains]
        return sum(chains[1:], chains[0])

    return compute(x.shape, lambda i: polynomials(x[i]))
