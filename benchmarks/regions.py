"""Whether concatenations, the gradients of slices and padded stencils cost what their elements do.

python -m benchmarks.regions
"""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tedsl as te
from benchmarks.harness import duration, median_seconds, table
from tedsl import ops

_COUNTS = (10, 100)
_SIDE = 1000
_RANDOM = np.random.default_rng(0)


def _normal(*shape: int) -> np.ndarray:
    return _RANDOM.standard_normal(shape, dtype="float32")


def _timed(function: Callable[..., Any], *arrays: np.ndarray) -> tuple[float, float]:
    """Return the seconds that the first call takes, and a later one."""
    call, start = functools.partial(te.jit(function), *arrays), time.perf_counter()
    call()
    return time.perf_counter() - start, median_seconds(call, 0.3)


def _slices(x: te.Tensor) -> Any:
    return sum(ops.sum(x[:, t] * x[:, t]) * (t + 1) for t in range(int(x.shape[1])))


def pieces() -> str:
    cases: dict[str, Callable[[list[np.ndarray]], tuple[float, float]]] = {
        "Concatenate rows": lambda parts: _timed(lambda *xs: ops.concatenate(xs, 0), *parts),
        "Concatenate columns": lambda parts: _timed(lambda *xs: ops.concatenate(xs, 1), *parts),
        "Stack on the last axis": lambda parts: _timed(lambda *xs: ops.stack(xs, 2), *parts),
        "Gradient of slices `x[:, t]`": lambda parts: _timed(te.grad(_slices), np.stack(parts, 1)),
    }
    rows = []
    for name, case in cases.items():
        for count in _COUNTS:
            parts = [_normal(256, 64) for _ in range(count)]
            first, later = case(parts)
            whole = np.stack(parts)
            copy = median_seconds(functools.partial(np.copyto, np.empty_like(whole), whole), 0.3)
            rows.append([name, count, duration(first), duration(later), f"{later / copy:.2f}"])
    return table(["Pieces of (256, 64)", "Count", "Compiling", "A call", "Over a copy"], rows)


def _blurred(x: te.Tensor) -> te.Tensor:
    shape = [extent - 2 for extent in x.shape]
    return te.compute(shape, lambda i, j: sum(x[i + a, j + b] for a in range(3) for b in range(3)))


def stencils() -> str:
    _, plain = _timed(_blurred, _normal(_SIDE + 2, _SIDE + 2))
    rows = []
    for mode in "edge", "constant", "reflect", "wrap":
        _, padded = _timed(lambda x, mode=mode: _blurred(ops.pad(x, 1, mode)), _normal(_SIDE, _SIDE))
        rows.append([mode, duration(padded), f"{padded / plain:.2f}"])
    return table([f"3x3 sum of {_SIDE}x{_SIDE}, padded by", "A call", "Over no padding"], rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TEDSL_CACHE_DIR"] = cache
        te.set_num_threads(1)
        _timed(lambda x: x + 1, _normal(8))  # The first kernel also loads the compiler.
        print(pieces(), stencils(), sep="\n\n")


if __name__ == "__main__":
    main()
