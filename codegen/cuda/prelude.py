"""CUDA C's types and reserved words, and the few functions that generated kernels call."""

from __future__ import annotations

import re
from collections.abc import Collection

from tedsl.codegen.cuda.program import DYNAMIC_SHARED
from tedsl.codegen.intrinsics.ptx import INSTRUCTIONS
from tedsl.ir import fold
from tedsl.ir.names import Names

VALUE_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float16": "float",
    "bfloat16": "float",
    "float32": "float",
    "float64": "double",
}
MEMORY_TYPES = VALUE_TYPES | {"float16": "unsigned short", "bfloat16": "unsigned short"}

INLINE = "__device__ __forceinline__"
_TEMPLATE = f"template <class T> {INLINE}"
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shift": "<<"}

FUNCTIONS = {
    "from_float16": f"""extern "C" __device__ float __nv_half2float(unsigned short);
{INLINE} float from_float16(unsigned short bits) {{ return __nv_half2float(bits); }}""",
    "to_float16": f"""extern "C" __device__ unsigned short __nv_float2half_rn(float);
{INLINE} unsigned short to_float16(float value) {{ return __nv_float2half_rn(value); }}""",
    "from_bfloat16": f"""{INLINE} float from_bfloat16(unsigned short bits) {{
  return __uint_as_float((unsigned)bits << 16);
}}""",
    "bfloat16_at": f"""// Taken from its register as a whole, each of a pair costs one instruction.
{INLINE} float bfloat16_at(const unsigned short* array, int index) {{
  const unsigned pair = ((const unsigned*)array)[index / 2];
  return __uint_as_float(index % 2 ? pair & 0xffff0000 : pair << 16);
}}""",
    "to_bfloat16": f"""{INLINE} unsigned short to_bfloat16(float value) {{
#if __CUDA_ARCH__ >= 800
  unsigned short rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  return rounded;
#else
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}}""",
    "maximum": f"""// Unlike fmax, this keeps a NaN.
{_TEMPLATE} T maximum(T a, T b) {{ return a > b || a != a ? a : b; }}
#if __CUDA_ARCH__ >= 800
{INLINE} float maximum(float a, float b) {{
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}}
#endif""",
    "minimum": f"""// Unlike fmin, this keeps a NaN.
{_TEMPLATE} T minimum(T a, T b) {{ return a < b || a != a ? a : b; }}
#if __CUDA_ARCH__ >= 800
{INLINE} float minimum(float a, float b) {{
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}}
#endif""",
    **{
        f"wrapping_{name}": f"""{_TEMPLATE} T wrapping_{name}(T a, T b) {{
  return (unsigned long long)a {sign} b;
}}"""
        for name, sign in _WRAPPING.items()
    },
    **{
        f"atomic_{name}imum": "// Floats are ordered as integers, the negative ones in reverse. NaN wins."
        + "".join(
            f"""
{INLINE} void atomic_{name}imum({real}* element, {real} value) {{
  const {whole} bits = value != value ? {nan} : {bits_of}(value);
  if (bits >= 0) atomic{name.title()}(({whole}*)element, bits);
  else atomic{other}((unsigned {whole}*)element, (unsigned {whole})bits);
}}"""
            for real, whole, bits_of, nan in (
                ("float", "int", "__float_as_int", "0x7fffffff" if name == "max" else "-1"),
                (
                    "double",
                    "long long",
                    "__double_as_longlong",
                    "0x7fffffffffffffffLL" if name == "max" else "-1LL",
                ),
            )
        )
        for name, other in (("max", "Min"), ("min", "Max"))
    },
    "opaque": f"""// NVRTC can regroup a chain of integer minima or maxima for ever. This cuts the chain.
{_TEMPLATE} T opaque(T value) {{
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) asm("" : "+l"(value)); else asm("" : "+r"(value));
#endif
  return value;
}}""",
    "magnitude": f"{_TEMPLATE} T magnitude(T a) {{ return a < 0 ? 0ULL - a : a; }}",
    "floor_divide": f"""{_TEMPLATE} T floor_divide(T a, T b) {{
  if (b == 0) return 0;
  if (b < 1 && b == T(-1)) return 0ULL - a;
  return a / b - (a % b != 0 && (a < 1) != (b < 1));
}}""",
    "floor_modulo": f"""{_TEMPLATE} T floor_modulo(T a, T b) {{
  if (b == 0 || (b < 1 && b == T(-1))) return 0;
  const T rest = a % b;
  return rest != 0 && (rest < 1) != (b < 1) ? rest + b : rest;
}}""",
    "saturate_to": f"""template <class T, class F> {INLINE} T saturate_to(F value, T low, T high) {{
  return value != value ? T(0) : value <= F(low) ? low : value >= F(high) ? high : T(value);
}}""",
    "bits_as": f"""template <class T, class F> {INLINE} T bits_as(F value) {{
  union {{ F from; T to; }} both = {{value}};
  return both.to;
}}""",
    "sigmoid": f"""{INLINE} float sigmoid(float x) {{
  const float small = expf(-fabsf(x));
  return (x < 0 ? small : 1.0f) / (1.0f + small);
}}
{INLINE} double sigmoid(double x) {{
  const double small = exp(-fabs(x));
  return (x < 0 ? small : 1.0) / (1.0 + small);
}}""",
    "fast_exp": f"""// The unit flushes subnormal results. Taking the root first, and squaring it, keeps them.
{INLINE} float fast_exp(float x) {{
  float root = x * 0.72134752f;
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(root));
#else
  root = exp2f(root);
#endif
  return root * root;
}}""",
    "in_block": f"""// A shared array as another block of the cluster has it.
{_TEMPLATE} const T* in_block(const T* own, unsigned rank) {{
  return (const T*)__cluster_map_shared_rank(own, rank);
}}""",
    "cluster_sync": f"""{INLINE} void cluster_sync() {{
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}}""",
    "cluster_share": f"""// Orders only shared memory. The plain barrier would fence the whole GPU.
{INLINE} void cluster_share() {{
#ifdef __CUDA_ARCH__
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  __cluster_barrier_arrive();
#endif
  __cluster_barrier_wait();
}}""",
    "prefetch": f"""{INLINE} void prefetch(const void* address) {{
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
#endif
}}""",
    "claim_error": f"""// The first thread to find a bad index fills in the error slot.
{INLINE} bool claim_error(long long* slot, unsigned long long site) {{
  return atomicCAS((unsigned long long*)slot, 0ULL, site + 1) == 0;
}}""",
    **INSTRUCTIONS,
}

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
volatile wchar_t while xor xor_eq linux unix i386 assert offsetof va_arg va_start va_end va_copy unroll
threadIdx blockIdx blockDim gridDim warpSize atomicAdd atomicCAS atomicMax atomicMin min max
float2 float4 uint2 uint4 double2
"""
_MATH = [name + suffix for name in (*fold.FUNCTIONS, "fabs", "rint") for suffix in ("", "f")]
_LIKE_A_MACRO = re.compile(r"[A-Z][A-Z0-9_]{2,}|(?i:cuda|tedsl).*")


class CudaNames(Names):
    """Identifiers that no keyword, built-in or predefined macro of CUDA C can capture."""

    def __init__(self) -> None:
        super().__init__((*_KEYWORDS.split(), *_MATH, *FUNCTIONS, DYNAMIC_SHARED))

    def fresh(self, wanted: str) -> str:
        plain = Names(()).fresh(wanted)
        return super().fresh(f"t_{plain}" if _LIKE_A_MACRO.fullmatch(plain) else plain)


def prelude(used: Collection[str]) -> list[str]:
    """Return the definitions of the functions that are ``used``."""
    return [text for name, text in FUNCTIONS.items() if name in used]
