"""The ``Target`` value."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

LINE_BYTES = 64
"""The size of a CPU's cache line."""


@dataclass(frozen=True, repr=False)
class Target:
    """A CPU or a GPU, as schedules and back ends see it. Make one with ``parse_target``.

    It holds no thread count: a result must not depend on one. The fields of the other kind of
    target are zero or empty.
    """

    kind: Literal["llvm", "cuda"]
    text: str = field(compare=False)
    """The canonical string, which holds only the options that were given."""

    triple: str = ""
    cpu: str = ""
    features: frozenset[str] = frozenset()
    """Every instruction-set extension that generated code may use, by LLVM's names.

    For a GPU, the libraries that it may call, and "tf32" if products may round float32 factors to that.
    """
    vector_bytes: int = 0
    vector_registers: int = 0
    l1_bytes: int = 0
    l2_bytes: int = 0
    l3_bytes: int = 0

    arch: int = 0
    """The compute capability: 90 for sm_90."""
    emulate: bool = False
    launcher: str = ""
    """``"cuda-bindings"`` or ``"pycuda"``; empty lets the arrays of each call decide."""
    warp_size: int = 0
    max_threads_per_block: int = 0
    max_threads_per_sm: int = 0
    max_block_dims: tuple[int, int, int] = (0, 0, 0)
    max_grid_dims: tuple[int, int, int] = (0, 0, 0)
    max_static_shared_bytes: int = 0
    max_shared_bytes: int = 0
    """For one block, once the kernel has opted in to more than the static limit."""
    max_registers_per_thread: int = 0
    registers_per_sm: int = 0
    max_cluster_size: int = 0
    """The portable limit; 1 where there are no clusters."""
    sm_count: int = 0
    """That of a typical card, to size grids by. Nothing may rely on it."""

    @property
    def machine(self) -> str:
        """``"x86_64"`` or ``"aarch64"``, for a CPU target."""
        return self.triple.partition("-")[0]

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Target({self.text!r})"
