"""Multiply arrays in place by a number that lies in GPU memory, at the cost of a launch if it is 1."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from tedsl.codegen.cuda.prelude import MEMORY_TYPES, VALUE_TYPES, prelude
from tedsl.codegen.cuda.program import SizedLaunch
from tedsl.ir.dtypes import BITS, HALVES
from tedsl.runtime.cuda.arrays import library_of
from tedsl.runtime.cuda.bindings import bindings_launcher
from tedsl.runtime.cuda.launcher import Launcher
from tedsl.runtime.cuda.store import cached_cubin
from tedsl.runtime.cuda.streams import relaxed_capture

_VECTOR_BYTES = 16
# An SM then has 64 KB of loads in flight, which covers the latency of HBM.
_THREADS, _BLOCKS_PER_SM, _LOADS_IN_FLIGHT = 256, 4, 4


def scale_in_place(arrays: Iterable[Any], factor: Any) -> None:
    """Multiply contiguous float ``arrays`` by the 0-d ``factor``, on their library's current stream.

    A product is formed in the array's dtype, or in float32 for a half type, and is rounded once.
    """
    library = library_of(factor)
    launcher = bindings_launcher(library.device(factor))
    stream = launcher.adopt_stream(library.stream(factor))
    number = library.view(factor, stream)
    with launcher.activate():
        for array in arrays:
            view = library.view(array, stream)
            if count := math.prod(view.shape):
                step = _THREADS * _LOADS_IN_FLIGHT * _VECTOR_BYTES * 8 // BITS[view.dtype]
                blocks = min(-(-count // step), _BLOCKS_PER_SM * launcher.multiprocessors)
                launch = SizedLaunch("scale", (blocks, 1, 1), (_THREADS, 1, 1), (), 0, (1, 1, 1))
                function = _function(launcher, view.dtype, number.dtype)
                launcher.launch(function, launch, (view.address, count, number.address), stream)


@functools.cache
def _function(launcher: Launcher, dtype: str, factor_dtype: str) -> Any:
    cubin = cached_cubin(_source(dtype, factor_dtype), launcher.arch)
    with relaxed_capture():
        return launcher.load(cubin, ["scale"])["scale"]


def _converted(direction: str, dtype: str, text: str) -> str:
    return f"{direction}_{dtype}({text})" if dtype in HALVES else text


def _source(dtype: str, factor_dtype: str) -> str:
    conversions = "\n".join(prelude({f"from_{dtype}", f"to_{dtype}", f"from_{factor_dtype}"}))
    return f"""\
{conversions}
typedef {MEMORY_TYPES[dtype]} Element;
typedef {VALUE_TYPES[dtype]} Value;
constexpr int threads = {_THREADS}, loads = {_LOADS_IN_FLIGHT}, lanes = {_VECTOR_BYTES} / sizeof(Element);
struct __align__({_VECTOR_BYTES}) Vector {{ Element lane[lanes]; }};

__device__ __forceinline__ Element times(Element element, Value factor) {{
  return {_converted("to", dtype, _converted("from", dtype, "element") + " * factor")};
}}

extern "C" __global__ void __launch_bounds__({_THREADS})
scale(Element* data, long long count, const {MEMORY_TYPES[factor_dtype]}* number) {{
  const Value factor = {_converted("from", factor_dtype, "*number")};
  if (factor == 1) return;

  // The elements before the first whole vector, and after the last.
  const long long gap = -(unsigned long long)data % sizeof(Vector) / sizeof(Element), head = min(count, gap);
  const long long whole = (count - head) / lanes, tail = head + whole * lanes + threadIdx.x;
  if (blockIdx.x == 0) {{
    if (threadIdx.x < head) data[threadIdx.x] = times(data[threadIdx.x], factor);
    if (tail < count) data[tail] = times(data[tail], factor);
  }}

  Vector* vectors = (Vector*)(data + head);
  const long long step = threads * loads;
  for (long long first = blockIdx.x * step + threadIdx.x; first < whole; first += gridDim.x * step) {{
    Vector held[loads];
    #pragma unroll
    for (int k = 0; k < loads; ++k)
      if (first + k * threads < whole) held[k] = vectors[first + k * threads];
    #pragma unroll
    for (int k = 0; k < loads; ++k) {{
      if (first + k * threads >= whole) break;
      #pragma unroll
      for (int j = 0; j < lanes; ++j) held[k].lane[j] = times(held[k].lane[j], factor);
      vectors[first + k * threads] = held[k];
    }}
  }}
}}
"""
