"""Small device programs, written by hand so that these tests do not depend on the emitter."""

import numpy as np

from tedsl.codegen.cuda.program import Argument, DeviceProgram, Launch, Loop, Workspace
from tedsl.ir.signature import CheckSite, Parameter, Signature

N, C = ("size", 0), ("size", 1)
ERROR = Argument("error")


def parameter(position):
    return Argument("parameter", position)


def size(tree):
    return Argument("size", tree)


def blocks(extent, threads):
    return ("//", ("+", extent, threads - 1), threads)


# Mean cross-entropy times `scale`, and its gradient: a warp for each row, then a sum of the rows.
LOSS = DeviceProgram(
    Signature(
        "loss",
        (
            Parameter("logits", "input", "float32", (N, C)),
            Parameter("labels", "input", "int64", (N,)),
            Parameter("scale", "scalar", "float32"),
            Parameter("loss", "output", "float32", ()),
            Parameter("gradient", "output", "float32", (N, C)),
        ),
        sizes=("n", "c"),
        sites=(CheckSite("logits", 1, "labels", 1, ""),),
    ),
    r"""
extern "C" __global__ void __launch_bounds__(32) rows(const float* logits, const long long* labels,
    double scale, float* losses, float* gradient, long long n, long long c, long long* error) {
  const float* row = logits + blockIdx.x * c;
  float top = __int_as_float(0xff800000), total = 0.0f;
  for (int j = threadIdx.x; j < c; j += 32) top = fmaxf(top, row[j]);
  for (int by = 16; by; by /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, by));
  for (int j = threadIdx.x; j < c; j += 32) total += expf(row[j] - top);
  for (int by = 16; by; by /= 2) total += __shfl_xor_sync(0xffffffffu, total, by);
  long long label = labels[blockIdx.x];
  bool valid = label >= 0 && label < c;
  if (!valid && atomicCAS((unsigned long long*)error, 0ULL, 1ULL) == 0ULL) {
    error[1] = label;
    error[2] = c;
    error[3] = blockIdx.x;
  }
  float weight = valid ? (float)scale / n : __int_as_float(0x7fc00000);
  if (threadIdx.x == 0) losses[blockIdx.x] = (logf(total) + top - row[valid ? label : 0]) * weight;
  __syncwarp();
  for (int j = threadIdx.x; j < c; j += 32)
    gradient[blockIdx.x * c + j] = (expf(row[j] - top) / total - (j == label)) * weight;
}

extern "C" __global__ void total(const float* losses, float* loss, long long n) {
  float sum = 0.0f;
  for (long long i = 0; i < n; i++) sum += losses[i];
  *loss = sum;
}
""",
    (
        Launch(
            "rows",
            (N, 1, 1),
            (32, 1, 1),
            (*map(parameter, range(3)), Argument("workspace", 0), parameter(4), size(N), size(C), ERROR),
        ),
        Launch("total", (1, 1, 1), (1, 1, 1), (Argument("workspace", 0), parameter(3), size(N))),
    ),
    (Workspace("losses", "float32", ("*", N, 4)),),
)

DONATING_LOSS = LOSS._replace(
    signature=LOSS.signature._replace(
        parameters=(*LOSS.signature.parameters[:4], LOSS.signature.parameters[4]._replace(overwrites=0))
    )
)


def loss_inputs(n=5, c=70):
    generator = np.random.default_rng(n * c)
    return generator.normal(size=(n, c)).astype(np.float32), generator.integers(0, c, n)


def expected_loss(logits, labels, scale):
    probabilities = np.exp(logits.astype(np.float64))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    picked = np.arange(logits.shape[1]) == labels[:, None]
    weight = scale / len(labels)
    return -np.log(probabilities[picked]).sum() * weight, (probabilities - picked) * weight


# A running sum down the rows, with one launch for each row.
SCAN = DeviceProgram(
    Signature(
        "scan",
        (Parameter("x", "input", "float32", (N, C)), Parameter("y", "output", "float32", (N, C))),
        sizes=("n", "c"),
    ),
    r"""
extern "C" __global__ void step(const float* x, float* y, long long t, long long c) {
  long long j = blockIdx.x * 8LL + threadIdx.x;
  if (j < c) y[t * c + j] = x[t * c + j] + (t ? y[(t - 1) * c + j] : 0.0f);
}
""",
    (
        Loop(
            N,
            (
                Launch(
                    "step",
                    (blocks(C, 8), 1, 1),
                    (8, 1, 1),
                    (parameter(0), parameter(1), size(("size", 2)), size(C)),
                ),
            ),
        ),
    ),
)

# Reverses groups of four through dynamic shared memory, with 128-bit loads.
REVERSE = DeviceProgram(
    Signature(
        "reverse",
        (Parameter("x", "input", "float32", (N, 4)), Parameter("y", "output", "float32", (N, 4))),
        sizes=("n",),
    ),
    r"""
extern "C" __global__ void reverse(const float4* x, float4* y, long long n) {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  float4* held = (float4*)dynamic_shared;
  for (int i = threadIdx.x; i < n; i += 64) held[i] = x[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += 64) y[i] = held[n - 1 - i];
}
""",
    (Launch("reverse", (1, 1, 1), (64, 1, 1), (parameter(0), parameter(1), size(N)), ("*", N, 16)),),
)
