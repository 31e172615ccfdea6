"""Copies between a strided or misaligned array in GPU memory and a packed one, on the device."""

from __future__ import annotations

import math
from typing import Any

from tedsl.codegen.cuda.program import SizedLaunch
from tedsl.runtime.cuda.arrays import DeviceView, item_bytes, total_bytes
from tedsl.runtime.cuda.launcher import Launcher
from tedsl.runtime.cuda.store import cached_cubin

_THREADS, _MAX_BLOCKS = 256, 65536
_UNITS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long", 16: "uint4"}


def copy_strided(launcher: Launcher, view: DeviceView, packed: int, stream: Any, *, gather: bool) -> None:
    """Copy ``view`` to the aligned address ``packed`` if ``gather``, and otherwise the other way."""
    if not total_bytes(view):
        return
    *outer, (run, _) = _merged_axes(view)
    unit = math.gcd(16, view.address, run, *(stride for _, stride in outer))
    axes = outer if outer and run == unit else [*outer, (run // unit, unit)]
    source = _source(len(axes), unit, gather)
    if source not in launcher.staging_kernels:
        launcher.staging_kernels[source] = launcher.load(cached_cubin(source, launcher.arch), ["restride"])
    count = total_bytes(view) // unit
    grid = (min(-(-count // _THREADS), _MAX_BLOCKS), 1, 1)
    launch = SizedLaunch("restride", grid, (_THREADS, 1, 1), (), 0, (1, 1, 1))
    slots = [view.address, packed, count, *(number for axis in axes for number in axis)]
    launcher.launch(launcher.staging_kernels[source]["restride"], launch, slots, stream)


def _merged_axes(view: DeviceView) -> list[tuple[int, int]]:
    """Return as few ``(extent, stride)`` pairs as describe the array's bytes. The last has stride 1."""
    if view.strides is None:
        return [(total_bytes(view), 1)]
    axes = [(item_bytes(view), 1)]
    for extent, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        inner_extent, inner_stride = axes[0]
        if stride == inner_extent * inner_stride:
            axes[0] = (extent * inner_extent, inner_stride)
        elif extent > 1:
            axes.insert(0, (extent, stride))
    return axes


def _source(rank: int, unit: int, gather: bool) -> str:
    axes = "".join(f", long long extent{k}, long long stride{k}" for k in range(rank))
    steps = "".join(
        f"    offset += rest % extent{k} * stride{k};\n    rest /= extent{k};\n"
        for k in range(rank - 1, 0, -1)
    )
    element = f"*({_UNITS[unit]}*)(strided + offset + rest * stride0)"
    return f"""\
extern "C" __global__ void restride(char* strided, {_UNITS[unit]}* packed, long long count{axes}) {{
  for (long long i = blockIdx.x * {_THREADS}LL + threadIdx.x; i < count; i += gridDim.x * {_THREADS}LL) {{
    long long offset = 0, rest = i;
{steps}    {f"packed[i] = {element}" if gather else f"{element} = packed[i]"};
  }}
}}
"""
