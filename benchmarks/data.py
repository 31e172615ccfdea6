"""Inputs that every implementation gets alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def aligned(shape: Sequence[int], dtype: Any = "float32") -> np.ndarray:
    """Return zeros that start on a cache line, and whose pages exist."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    raw[:] = 0
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def logits(shape: Sequence[int], seed: int = 0, dtype: Any = "float32") -> np.ndarray:
    """Return normal values of deviation 3. A block of prime length repeats, as drawing all takes seconds."""
    values = aligned(shape, dtype)
    flat = values.reshape(-1)
    block = (3 * np.random.default_rng(seed).standard_normal(1_000_003, dtype="float32")).astype(dtype)
    for start in range(0, flat.size, block.size):
        flat[start : start + block.size] = block[: flat.size - start]
    return values


def labels(shape: Sequence[int]) -> np.ndarray:
    """Return a label for each row of logits of ``shape``."""
    values = aligned((shape[0], *shape[2:]), "int64")
    values[:] = np.random.default_rng(1).integers(0, shape[1], values.shape)
    return values


def named(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def parse_shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))
