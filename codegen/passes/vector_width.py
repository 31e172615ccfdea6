"""How many lanes a vectorised loop gets."""

from __future__ import annotations

from tedsl.ir.expr import Const, Expr
from tedsl.target import Target

MOST_LANES = 64
_GPU_LANES, _MOST_GPU_LANES = 4, 16


def lane_count(extent: Expr, target: Target) -> int:
    """Return a power of two: enough for a short loop, and for any other one register of float32."""
    native, most = (
        (_GPU_LANES, _MOST_GPU_LANES) if target.kind == "cuda" else (target.vector_bytes // 4, MOST_LANES)
    )
    if isinstance(extent, Const) and extent.value <= most:
        return 1 << max(extent.value - 1, 0).bit_length()
    return native
