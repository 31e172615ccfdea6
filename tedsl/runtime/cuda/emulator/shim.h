// What g++ needs to compile CUDA C text unchanged. It is parsed once for every kernel, so it
// includes nothing and keeps to declarations and templates, which cost nothing until they are used.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition)
// thread_local is the one storage class that is legal both with and without `extern`. No static
// array is as long as this alignment, so a gap follows each, and an overrun cannot land in the next.
#define __shared__ thread_local __attribute__((aligned(65536)))

// Inlined, so that a hook's return address is the line of the kernel that caused it.
#define TEDSL_INLINE inline __attribute__((always_inline))

struct uint3 { unsigned x, y, z; };
extern "C" {
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp(unsigned mask = 0xffffffffu);
unsigned __ballot_sync(unsigned mask, int predicate);
void __cluster_barrier_arrive();
void __cluster_barrier_wait();
unsigned __clusterRelativeBlockRank();
unsigned __clusterSizeInBlocks();
void *__cluster_map_shared_rank(const void *address, unsigned rank);
float __nv_half2float(unsigned short);
unsigned short __nv_float2half_rn(float);
int __popc(unsigned), __ffs(int), __clz(int);
unsigned __byte_perm(unsigned, unsigned, unsigned);
void tedsl_shuffle(unsigned mask, void *value, int bytes, int source, int width);
void tedsl_copy(void *to, const void *from, int bytes, void *site);
void tedsl_atomic(void *address, int bytes);
void tedsl_load_matrices(unsigned *registers, const void *row, int count, bool transposed);
void tedsl_mma(float *d0, float *d1, float *d2, float *d3, const unsigned *a, const unsigned *b, int factors);
void tedsl_copy_async(void *to, const void *from, int bytes, int present);
void tedsl_commit_copies();
void tedsl_wait_copies(int pending);
}
constexpr int warpSize = 32;

// Vectors copy themselves through the core: the compiler's instrumentation misses a structure that
// is passed to or returned from a call, and splits one that is built in place.
#define TEDSL_COPIES(Vector)                                                       \
  Vector() = default;                                                              \
  __attribute__((noinline)) Vector(const Vector &from) {                           \
    tedsl_copy(this, &from, sizeof from, __builtin_return_address(0));             \
  }                                                                                \
  __attribute__((noinline)) Vector &operator=(const Vector &from) {                \
    tedsl_copy(this, &from, sizeof from, __builtin_return_address(0));             \
    return *this;                                                                  \
  }
template <class T> struct alignas(2 * sizeof(T)) tedsl_pair {
  T x, y;
  tedsl_pair(T x, T y) : x(x), y(y) {}
  TEDSL_COPIES(tedsl_pair)
};
template <class T> struct alignas(4 * sizeof(T)) tedsl_quad {
  T x, y, z, w;
  tedsl_quad(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  TEDSL_COPIES(tedsl_quad)
};
#define TEDSL_PAIR(name, T) typedef tedsl_pair<T> name##2, make_##name##2;
#define TEDSL_VECTORS(name, T) TEDSL_PAIR(name, T) typedef tedsl_quad<T> name##4, make_##name##4;
TEDSL_VECTORS(float, float) TEDSL_VECTORS(int, int) TEDSL_VECTORS(uint, unsigned)
TEDSL_VECTORS(short, short) TEDSL_VECTORS(ushort, unsigned short)
TEDSL_VECTORS(char, signed char) TEDSL_VECTORS(uchar, unsigned char)
TEDSL_PAIR(double, double) TEDSL_PAIR(longlong, long long) TEDSL_PAIR(ulonglong, unsigned long long)

template <class T> struct tedsl_same { typedef T type; };
#define TEDSL_LOAD(name) template <class T> TEDSL_INLINE T name(const T *address) { return *address; }
TEDSL_LOAD(__ldg) TEDSL_LOAD(__ldcs) TEDSL_LOAD(__ldcg)
template <class T> TEDSL_INLINE void __stcs(T *address, typename tedsl_same<T>::type value) { *address = value; }

// A source lane past the end of the caller's group of `width` lanes gives the caller its own value.
#define TEDSL_SHUFFLE(name, source)                                                        \
  template <class T> TEDSL_INLINE T name(unsigned mask, T value, int by, int width = 32) { \
    static_assert(sizeof(T) <= 8, "a shuffle moves at most 64 bits");                      \
    int lane = (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) & 31; \
    int first = lane & -width;                                                             \
    tedsl_shuffle(mask, &value, sizeof value, source, width);                              \
    return value;                                                                          \
  }
TEDSL_SHUFFLE(__shfl_sync, first + (by & (width - 1)))
TEDSL_SHUFFLE(__shfl_xor_sync, (lane ^ (by & 31)) < first + width ? lane ^ (by & 31) : lane)
TEDSL_SHUFFLE(__shfl_down_sync, lane + (by & 31) < first + width ? lane + (by & 31) : lane)
TEDSL_SHUFFLE(__shfl_up_sync, lane - (by & 31) >= first ? lane - (by & 31) : lane)
#define __any_sync(mask, predicate) (__ballot_sync(mask, predicate) != 0)
#define __all_sync(mask, predicate) (__ballot_sync(mask, !(predicate)) == 0)

// Threads never run at the same time, so these are atomic as they stand. They are kept from the
// instrumentation, which would take them for a plain load and store.
#define TEDSL_ATOMIC(name, update, ...)                                                  \
  template <class T> __attribute__((no_sanitize_thread)) T tedsl_##name(T *address, ##__VA_ARGS__, T value) { \
    T old = *address;                                                                    \
    *address = update;                                                                   \
    return old;                                                                          \
  }                                                                                      \
  template <class T, class... Values> TEDSL_INLINE T name(T *address, Values... values) { \
    tedsl_atomic(address, sizeof(T));                                                    \
    return tedsl_##name<T>(address, values...);                                          \
  }
TEDSL_ATOMIC(atomicAdd, old + value) TEDSL_ATOMIC(atomicExch, value)
TEDSL_ATOMIC(atomicMin, value < old ? value : old) TEDSL_ATOMIC(atomicMax, value > old ? value : old)
TEDSL_ATOMIC(atomicOr, old | value) TEDSL_ATOMIC(atomicAnd, old & value)
TEDSL_ATOMIC(atomicCAS, old == expected ? value : old, T expected)

// These stand in for the functions that a kernel defines in PTX, unless it sees this macro.
#define TEDSL_EMULATOR
#define load_matrices_x2(...) tedsl_load_matrices(__VA_ARGS__, 2, false)
#define load_matrices_x4(...) tedsl_load_matrices(__VA_ARGS__, 4, false)
#define load_matrices_x2_transposed(...) tedsl_load_matrices(__VA_ARGS__, 2, true)
#define load_matrices_x4_transposed(...) tedsl_load_matrices(__VA_ARGS__, 4, true)
#define mma_bfloat16(...) tedsl_mma(__VA_ARGS__, 1)
#define mma_float16(...) tedsl_mma(__VA_ARGS__, 0)
#define mma_tfloat32(...) tedsl_mma(__VA_ARGS__, 2)
// To the nearest, with ties away from zero.
TEDSL_INLINE void round_to_tfloat32(unsigned *word) {
  *word = (*word & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (*word + 0x1000) & ~0x1fffu;
}
#define commit_copies tedsl_commit_copies
template <int Bytes> TEDSL_INLINE void copy_async(void *to, const void *from, int present = Bytes) {
  tedsl_copy_async(to, from, Bytes, present);
}
template <int Pending> TEDSL_INLINE void wait_copies() { tedsl_wait_copies(Pending); }

#define TEDSL_UNARY(name) float name##f(float) noexcept; double name(double) noexcept;
#define TEDSL_BINARY(name) float name##f(float, float) noexcept; double name(double, double) noexcept;
extern "C" {
TEDSL_UNARY(exp) TEDSL_UNARY(exp2) TEDSL_UNARY(exp10) TEDSL_UNARY(expm1) TEDSL_UNARY(log) TEDSL_UNARY(log2)
TEDSL_UNARY(log10) TEDSL_UNARY(log1p) TEDSL_UNARY(sqrt) TEDSL_UNARY(cbrt) TEDSL_UNARY(sin) TEDSL_UNARY(cos)
TEDSL_UNARY(tan) TEDSL_UNARY(asin) TEDSL_UNARY(acos) TEDSL_UNARY(atan) TEDSL_UNARY(sinh) TEDSL_UNARY(cosh)
TEDSL_UNARY(tanh) TEDSL_UNARY(asinh) TEDSL_UNARY(acosh) TEDSL_UNARY(atanh) TEDSL_UNARY(erf) TEDSL_UNARY(erfc)
TEDSL_UNARY(lgamma) TEDSL_UNARY(tgamma) TEDSL_UNARY(floor) TEDSL_UNARY(ceil) TEDSL_UNARY(trunc)
TEDSL_UNARY(rint) TEDSL_UNARY(nearbyint) TEDSL_UNARY(round) TEDSL_UNARY(fabs)
TEDSL_BINARY(atan2) TEDSL_BINARY(fmin) TEDSL_BINARY(fmax) TEDSL_BINARY(fmod) TEDSL_BINARY(pow)
TEDSL_BINARY(hypot) TEDSL_BINARY(copysign) TEDSL_BINARY(nextafter)
float fmaf(float, float, float) noexcept, ldexpf(float, int) noexcept;
double fma(double, double, double) noexcept, ldexp(double, int) noexcept;
}
#define TEDSL_EXTREME(name, beats)                                                            \
  template <class A, class B> auto name(A a, B b) {                                           \
    static_assert(sizeof +a == sizeof +b, "CUDA finds this call ambiguous: cast an operand"); \
    return b beats a || a != a ? +b : +a;                                                     \
  }
TEDSL_EXTREME(min, <) TEDSL_EXTREME(max, >)
template <class T> T abs(T a) { return a <= 0 ? 0 - a : a; }
#define __popcll __builtin_popcountll
#define llabs(a) abs<long long>(a)
#define isnan(a) (__builtin_isnan(a) != 0)
#define isinf(a) (__builtin_isinf(a) != 0)
#define isfinite(a) (__builtin_isfinite(a) != 0)
#define signbit(a) (__builtin_signbit(a) != 0)
#define rsqrtf(a) (1.0f / sqrtf(a))
#define rsqrt(a) (1.0 / sqrt(a))
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __fmaf_rn fmaf
#define __fdividef(a, b) (float(a) / float(b))
#define __frcp_rn(a) (1.0f / float(a))
#define __fadd_rn(a, b) (float(a) + float(b))
#define __fsub_rn(a, b) (float(a) - float(b))
#define __fmul_rn(a, b) (float(a) * float(b))
#define __umulhi(a, b) unsigned((unsigned long long)unsigned(a) * unsigned(b) >> 32)

template <class To, class From> TEDSL_INLINE To tedsl_bits(From value) {
  union { From from; To to; } both = {value};
  return both.to;
}
#define __float_as_int tedsl_bits<int, float>
#define __float_as_uint tedsl_bits<unsigned, float>
#define __int_as_float tedsl_bits<float, int>
#define __uint_as_float tedsl_bits<float, unsigned>
#define __double_as_longlong tedsl_bits<long long, double>
#define __longlong_as_double tedsl_bits<double, long long>

// With no slots, tedsl_call only counts the kernel's parameters.
template <unsigned... Positions> struct tedsl_positions {};
template <class... Parameters, unsigned... Positions>
__attribute__((no_sanitize_thread)) void tedsl_apply(void (*kernel)(Parameters...), const long long *slots,
                                                     tedsl_positions<Positions...>) {
  kernel(*(const Parameters *)(slots + Positions)...);
}
template <class... Parameters> int tedsl_call(void (*kernel)(Parameters...), const long long *slots) {
  static_assert(((sizeof(Parameters) == 8) && ...), "a parameter must be a pointer, long long or double");
  if (slots) tedsl_apply(kernel, slots, tedsl_positions<__integer_pack(sizeof...(Parameters))...>());
  return sizeof...(Parameters);
}
