"""The device functions that issue matrix instructions and asynchronous copies."""

from __future__ import annotations

COMMIT, WAIT, COPY = "commit_copies", "wait_copies", "copy_async"
LOAD_WORD = "load_fragment_word"
LEAST_ASYNC_ARCH = 80
ROW_BYTES = 16
"""Of the matrices that ``ldmatrix`` loads. Each has eight rows, which are aligned."""

_INLINE = "__device__ __forceinline__"


def load_function(count: int, transposed: bool) -> str:
    """Return the name of the function that loads ``count`` matrices of 8 by 8 into a warp's registers."""
    return f"load_matrices_x{count}{'_transposed' * transposed}"


LOADS = {load_function(count, flag): (count, flag) for count in (2, 4) for flag in (False, True)}


def _load(count: int, transposed: bool) -> str:
    places = ", ".join(f"%{k}" for k in range(count))
    results = ", ".join(f'"=r"(fragment[{k}])' for k in range(count))
    form = f"x{count}{'.trans' * transposed}"
    return f"""{_INLINE} void {load_function(count, transposed)}(unsigned* fragment, const void* row) {{
  asm volatile("ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {{{places}}}, [%{count}];"
               : {results}
               : "r"((unsigned)__cvta_generic_to_shared(row))
               : "memory");
}}"""


def _multiply(dtype: str, suffix: str, depth: int = 16) -> str:
    return f"""{_INLINE} void mma_{dtype}(
    float* c0, float* c1, float* c2, float* c3, const unsigned* a, const unsigned* b) {{
  asm volatile("mma.sync.aligned.m16n8k{depth}.row.col.f32.{suffix}.{suffix}.f32 "
               "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
               : "+f"(*c0), "+f"(*c1), "+f"(*c2), "+f"(*c3)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}"""


_DEFINITIONS = {
    **{name: _load(*form) for name, form in LOADS.items()},
    "mma_bfloat16": _multiply("bfloat16", "bf16"),
    "mma_float16": _multiply("float16", "f16"),
    "mma_tfloat32": _multiply("tfloat32", "tf32", 8),
    "round_to_tfloat32": f"""// The product itself would drop the low bits, which biases a sum.
{_INLINE} void round_to_tfloat32(unsigned* word) {{
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(*word) : "f"(__uint_as_float(*word)));
}}""",
    COPY: f"""// Reads `present` bytes, and fills up with zeros. Only 16 bytes can bypass the L1 cache.
template <int Bytes>
{_INLINE} void {COPY}(void* to, const void* from, int present = Bytes) {{
  const unsigned place = __cvta_generic_to_shared(to);
  if (Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(place), "l"(from), "r"(present) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(place), "l"(from), "n"(Bytes), "r"(present) : "memory");
}}""",
    COMMIT: f"""{_INLINE} void {COMMIT}() {{ asm volatile("cp.async.commit_group;" ::: "memory"); }}""",
    WAIT: f"""// Waits for all of the thread's groups of copies but the latest `Pending`.
template <int Pending> {_INLINE} void {WAIT}() {{
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}}""",
}

INSTRUCTIONS = {name: f"#ifndef TEDSL_EMULATOR\n{text}\n#endif" for name, text in _DEFINITIONS.items()}
"""The emulator, which cannot run PTX, brings functions of the same names."""
INSTRUCTIONS[LOAD_WORD] = f"""{_INLINE} void {LOAD_WORD}(unsigned* fragment, const float* element) {{
  *fragment = __float_as_uint(*element);
}}"""
