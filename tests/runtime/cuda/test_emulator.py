"""The emulator gives a GPU's results, counts its traffic, and catches each planted fault."""

import functools
import signal
import time

import numpy as np
import pytest

from tedsl.codegen.cuda.nvrtc import compile_cuda
from tedsl.codegen.cuda.program import DeviceProgram, Launch
from tedsl.errors import TargetError
from tedsl.ir.signature import Parameter, Signature
from tedsl.runtime.arguments import Binding
from tedsl.runtime.cuda.emulator.module import EmulatorFault, Module
from tedsl.runtime.cuda.emulator.run import emulate
from tests.runtime.cuda.programs import SCAN, parameter

# Each is the body of `(const float* x, float* y)`, where t is threadIdx.x and b is blockIdx.x.
CLUSTER_SYNC = "__cluster_barrier_arrive(); __cluster_barrier_wait();"
PEER = "((float*)__cluster_map_shared_rank(s, (__clusterRelativeBlockRank() + 1) % __clusterSizeInBlocks()))"
SHARED = "__shared__ __align__(16) float s[64];"
DYNAMIC = "extern __shared__ __align__(16) unsigned char dynamic_shared[]; float* s = (float*)dynamic_shared;"
BODIES = {
    "reverse": f"{SHARED} s[t] = x[t]; __syncthreads(); y[t] = s[63 - t];",
    "swap_lanes": f"{SHARED} s[t] = x[t]; __syncwarp(); y[t] = s[t ^ 1];",
    "swap_in_half_warps": f"{SHARED} s[t] = x[t]; __syncwarp(0xffffu << (t & 16)); y[t] = s[t ^ 1];",
    "bytes": """__shared__ unsigned char s[64]; s[t] = t; __syncthreads();
        y[t] = ((unsigned short*)s)[t / 2];""",
    "shuffles": """float v = x[t]; y[t] = __shfl_sync(~0u, v, 11, 8); y[64 + t] = __shfl_xor_sync(~0u, v, 5);
        y[128 + t] = __shfl_down_sync(~0u, (double)v, 3, 16); y[192 + t] = __shfl_up_sync(~0u, v, 2);""",
    "partial_warp": "y[t] = __shfl_sync(0x1fu, x[t], 4 - t); __syncwarp();",
    "votes": """y[t] = __popc(__ballot_sync(~0u, t % 3 == 0));
        y[64 + t] = __any_sync(~0u, t == 40); y[128 + t] = __all_sync(~0u, t != 40);""",
    "indices": """y[((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + b) * 24 + (threadIdx.z * blockDim.y
        + threadIdx.y) * blockDim.x + t] = __shfl_sync(0xffffffu, threadIdx.z * 10 + threadIdx.y, 21) + b;""",
    "cluster_ring": f"""{SHARED} s[t] = x[b * 64 + t];
        for (int k = 0; k < 5; k++) {{ {CLUSTER_SYNC} float v = {PEER}[t]; {CLUSTER_SYNC} s[t] = v; }}
        y[b * 64 + t] = s[t];""",
    "cluster_push": f"""{SHARED} {CLUSTER_SYNC} {PEER}[t] = x[b * 64 + t]; {CLUSTER_SYNC}
        y[b * 64 + t] = s[t];""",
    "histogram": """__shared__ int s[4]; if (t < 4) s[t] = 0; __syncthreads();
        atomicAdd(&s[t % 3], 1); __syncthreads(); if (t < 4) y[t] = s[t];""",
    "halves": "for (int i = t; i < 1 << 17; i += 64) y[i] = __nv_half2float(__nv_float2half_rn(x[i]));",
    "unset_locals": "float r[32]; if (b == 0) r[t % 4] = 1; y[b * 64 + t] = r[t % 4];",
    "copy": "y[b * 64 + t] = x[b * 64 + t];",
    "copy_vectors": """float4 v = __ldg((const float4*)x + t);
        ((float4*)y)[t] = make_float4(v.x, v.y, v.z, v.w);""",
    "copy_vectors_directly": "((float4*)y)[t] = ((const float4*)x)[t];",
    "transpose": "for (int k = 0; k < 4; k++) y[k * 64 + t] = x[t * 4 + k];",
    "shifted": "y[t] = x[t + 1];",
    "read_before_barrier": f"{SHARED} s[t] = 0; __syncthreads(); s[t] = x[t]; y[t] = s[63 - t];",
    "overwrite_before_barrier": f"{SHARED} s[t] = x[t]; __syncthreads(); y[t] = s[0]; if (t == 63) s[0] = 0;",
    "warp_barrier_for_block": f"""{SHARED} s[t] = x[t]; __syncthreads(); y[t] = s[0]; __syncwarp();
        if (t == 63) s[0] = 0;""",
    "shuffle_for_barrier": f"{SHARED} s[t] = x[t]; y[t] = __shfl_xor_sync(~0u, t, 1); y[t] = s[t ^ 1];",
    "half_warp_barrier": f"{SHARED} s[t] = x[t]; __syncwarp(0xffffu << (t & 16)); y[t] = s[t ^ 16];",
    "lost_update": "if (t == 0) y[0] = 0; __syncthreads(); y[0] += x[t];",
    "blocks_share_output": "y[t] = x[t];",
    "block_reads_block": "if (b == 0) y[t] = 1; __syncthreads(); if (b == 1) y[64 + t] = y[t];",
    "read_among_atomics": """if (t == 0) y[0] = 0; __syncthreads(); atomicAdd(y, 1.0f);
        if (t == 63) y[1] = y[0];""",
    "overlapping_vectors": """*(float4*)(y + 4 * t) = make_float4(0, 0, 0, 0);
        if (t == 9) y[2] = 1;""",
    "block_barrier_for_cluster": f"""{SHARED} {CLUSTER_SYNC} s[t] = x[t]; __syncthreads();
        if (b == 0) y[t] = {PEER}[t]; {CLUSTER_SYNC}""",
    "write_after_arriving": f"""{SHARED} s[t] = 0; __cluster_barrier_arrive(); s[t] = x[t];
        __cluster_barrier_wait(); y[b * 64 + t] = {PEER}[t]; {CLUSTER_SYNC}""",
    "read_past_end": "y[t] = x[t + 193];",
    "write_before_start": "y[t - 1] = 0;",
    "vector_past_end": "y[t] = first(((const float4*)x)[t + 1]);",
    "wild_pointer": "y[t] = x[1LL << 40];",
    "shared_index": f"{SHARED} s[t + 1] = 0;",
    "shared_vector": f"""{SHARED} __shared__ float next[64]; next[t] = 0;
        ((float4*)s)[t] = float4{{0, 0, 0, 0}};""",
    "dynamic_past_end": f"{DYNAMIC} s[t] = 0;",
    "local_index": "float r[4] = {}; y[t] = r[t - 1];",
    "misaligned_global": "y[t] = first(*(const float4*)(x + 2));",
    "misaligned_shared": f"{SHARED} if (t == 0) *(float2*)(s + 1) = make_float2(0, 0);",
    "unwritten_shared": f"{SHARED} if (t < 63) s[t] = 0; __syncthreads(); y[t] = s[t];",
    "stale_shared": f"{SHARED} if (b == 0) s[t] = 0; y[b * 64 + t] = s[t];",
    "unwritten_output": "y[t] += x[t];",
    "write_to_input": "((float*)x)[t] = 0;",
    "early_return": "if (t >= 60) return; __syncthreads();",
    "two_barriers": "if (t < 32) __syncthreads(); else __syncthreads();",
    "lane_skips_shuffle": "if (t != 7) y[t] = __shfl_xor_sync(~0u, x[t], 1); __syncthreads();",
    "mask_past_block": "y[t] = __shfl_xor_sync(~0u, x[t], 1);",
    "source_outside_mask": "if (t < 16) y[t] = __shfl_down_sync(0xffffu, x[t], 8);",
    "block_skips_cluster_barrier": f"if (b == 0) {{ {CLUSTER_SYNC} }}",
    "peer_not_started": f"{SHARED} {PEER}[t] = 0; {CLUSTER_SYNC}",
    "peer_exited": f"{SHARED} s[t] = 0; {CLUSTER_SYNC} y[b * 64 + t] = {PEER}[t];",
    "no_such_rank": f"{SHARED} y[t] = *(float*)__cluster_map_shared_rank(s, 2);",
    "division": "y[t] = 7 / (t - 5);",
    "endless": "while (t == 3) {}",
}
CLUSTERS = {name: 2 for name, body in BODIES.items() if "__cluster" in body} | {"cluster_ring": 4}
SOURCE = """
extern "C" __device__ float __nv_half2float(unsigned short);
extern "C" __device__ unsigned short __nv_float2half_rn(float);
__device__ float first(float4 v) { return v.x; }
""" + "".join(
    f"""extern "C" __global__ void {f"__cluster_dims__({CLUSTERS[name]}) " if name in CLUSTERS else ""}
    {name}(const float* x, float* y) {{
  int t = threadIdx.x, b = blockIdx.x;
  {body}
}}
"""
    for name, body in BODIES.items()
)
X = np.arange(256, dtype=np.float32)


@functools.cache
def module():
    return Module(SOURCE)


def run(name, grid=1, block=64, x=X, y=None, **launch):
    y = np.zeros_like(x) if y is None else y
    grid, block = ((extent, 1, 1) if isinstance(extent, int) else extent for extent in (grid, block))
    launch = {"cluster": (CLUSTERS.get(name, 1), 1, 1), "arguments": (parameter(0), parameter(1))} | launch
    arrays = (Parameter("x", "input", "float32", x.shape), Parameter("y", "output", "float32", y.shape))
    program = DeviceProgram(Signature(name, arrays), SOURCE, (Launch(name, grid, block, **launch),))
    return y, emulate(program, module(), [x, y], Binding([], [], [0, 0]), 48 * 1024)[0]


def test_nvrtc_accepts_the_text_that_the_emulator_runs():
    assert set(compile_cuda(SOURCE, 90).resources) == set(BODIES)


LANES = np.arange(64)


@pytest.mark.parametrize(
    ("name", "launch", "expected"),
    [
        ("reverse", {}, LANES[::-1]),
        ("swap_lanes", {}, LANES ^ 1),
        ("swap_in_half_warps", {}, LANES ^ 1),
        ("bytes", {}, np.repeat(LANES.astype(np.uint8).view(np.uint16), 2)),
        (
            "shuffles",
            {},
            [
                *(LANES // 8 * 8 + 3),
                *(LANES ^ 5),
                *np.where(LANES % 16 < 13, LANES + 3, LANES),
                *np.where(LANES % 32 >= 2, LANES - 2, LANES),
            ],
        ),
        ("partial_warp", {"block": 5}, [4, 3, 2, 1, 0]),
        ("votes", {}, np.repeat([11, 11, 0, 1, 1, 0], 32)),
        ("indices", {"grid": (2, 2, 2), "block": (2, 3, 4)}, np.repeat([31, 32] * 4, 24)),
        ("cluster_ring", {"grid": 4}, np.roll(X, -64)),
        ("cluster_push", {"grid": 4}, X.reshape(2, 2, 64)[:, ::-1].ravel()),
        ("histogram", {}, [22, 21, 21, 0]),
    ],
)
def test_kernels_give_what_the_programming_guide_says(name, launch, expected):
    y, _ = run(name, **launch)
    np.testing.assert_array_equal(y[: len(expected)], expected)


def test_every_half_and_every_midpoint_between_halves_rounds_as_in_numpy():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate([halves, (halves + np.roll(halves, 1)) / 2])
        x[-4:] = 65519.99, 65520, 1e-9, 1e30
        expected = x.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(run("halves", x=x)[0], expected)


@pytest.mark.parametrize(
    ("name", "grid", "width", "count", "requests", "read_sectors", "write_sectors"),
    [
        ("copy", 4, 4, 256, 8, 32, 32),
        ("copy_vectors", 1, 16, 64, 2, 32, 32),
        ("copy_vectors_directly", 1, 16, 64, 2, 32, 32),
        ("transpose", 1, 4, 256, 8, 128, 32),
        ("shifted", 1, 4, 64, 2, 10, 8),
    ],
)
def test_traffic_is_counted_by_warp_request(name, grid, width, count, requests, read_sectors, write_sectors):
    _, traffic = run(name, grid)
    reads, writes = traffic["x"].reads, traffic["y"].writes
    assert reads.widths == writes.widths == {width: count}
    assert (reads.requests, writes.requests) == (requests, requests)
    assert (reads.sectors, writes.sectors) == (read_sectors, write_sectors)
    assert reads.coalescing == width * count / (32 * read_sectors)
    assert traffic.bytes_read == traffic.bytes_written == width * count
    assert f"{name}: grid ({grid}, 1, 1), block (64, 1, 1)" in str(traffic)


FAULTS = [
    ("read_before_barrier", {}, "race", "of the shared array s, .* no __syncthreads"),
    (
        "overwrite_before_barrier",
        {},
        "race",
        "thread 63 of block 0 writes byte 0 .* thread 0 of block 0 read",
    ),
    ("warp_barrier_for_block", {}, "race", "no __syncthreads"),
    ("shuffle_for_barrier", {}, "race", "no __syncwarp"),
    ("half_warp_barrier", {}, "race", "no __syncwarp"),
    ("lost_update", {}, "race", r"thread 1 of block 0 reads y\[0\], which thread 0 of block 0 wrote"),
    ("blocks_share_output", {"grid": 2}, "race", r"block 1 writes y\[0\], which thread 0 of block 0 wrote"),
    ("block_reads_block", {"grid": 2}, "race", "nothing orders those blocks"),
    ("read_among_atomics", {}, "race", "atomically updated"),
    ("overlapping_vectors", {}, "race", r"writes y\[2\]"),
    ("block_barrier_for_cluster", {"grid": 2}, "race", "no cluster barrier"),
    ("write_after_arriving", {"grid": 2}, "race", "no cluster barrier"),
    ("read_past_end", {}, "bounds", r"thread 63 of block 0 reads 4 bytes at x\[256\], but its size is 256"),
    ("write_before_start", {}, "bounds", r"writes 4 bytes at y\[-1\]"),
    ("vector_past_end", {}, "bounds", r"reads 16 bytes at x\[256\]"),
    ("wild_pointer", {}, "bounds", "thread 0 of block 0 reads"),
    ("shared_index", {}, "bounds", r"index 64 .*float \[64\]"),
    ("shared_vector", {}, "bounds", "thread 16 .* byte 256 of the shared array s"),
    ("dynamic_past_end", {"shared_bytes": 252}, "bounds", "thread 63 .* dynamic_shared"),
    ("local_index", {}, "bounds", r"index -1 .*float \[4\]"),
    ("misaligned_global", {}, "alignment", r"16 bytes at x\[2\]"),
    ("misaligned_shared", {}, "alignment", "8 bytes at byte 4"),
    ("unwritten_shared", {}, "unwritten", "thread 63"),
    ("stale_shared", {"grid": 2}, "unwritten", "block 1"),
    ("unwritten_output", {}, "unwritten", r"y\[0\]"),
    ("write_to_input", {}, "read-only", r"x\[0\], which is an input"),
    ("early_return", {}, "barrier", "thread 60 of block 0, which has exited"),
    ("two_barriers", {}, "barrier", "at another"),
    ("lane_skips_shuffle", {}, "shuffle", "thread 7 of block 0, which waits at __syncthreads"),
    ("mask_past_block", {"block": 37}, "shuffle", "only the lanes 0x0000001f"),
    ("source_outside_mask", {}, "shuffle", "thread 8 of block 0 reads lane 16"),
    ("block_skips_cluster_barrier", {"grid": 2}, "barrier", "thread 0 of block 1, which has exited"),
    ("peer_not_started", {"grid": 2}, "cluster", "may not have started"),
    ("peer_exited", {"grid": 2}, "cluster", "may have exited"),
    ("no_such_rank", {"grid": 2}, "cluster", "rank 2 in a cluster of 2"),
    ("endless", {}, "hang", "TEDSL_EMULATOR_STEPS"),
    ("cluster_push", {"grid": 2, "cluster": (1, 1, 1)}, "launch", "declared with clusters"),
    ("copy", {"arguments": (parameter(0),)}, "launch", "2 parameters, and is given 1"),
    ("absent", {}, "launch", "does not define"),
]


@pytest.mark.parametrize(("name", "launch", "kind", "message"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_planted_fault_is_caught_and_harms_nothing(name, launch, kind, message, monkeypatch):
    monkeypatch.setenv("TEDSL_EMULATOR_STEPS", "1000000")
    monkeypatch.setattr(Module, "quote", lambda *_: [])  # It would compile all these kernels again.
    y = np.full(256, 7, np.float32)
    with pytest.raises(EmulatorFault, match=message) as caught:
        run(name, y=y, **launch)
    assert caught.value.kind == kind
    assert (y == 7).all()
    np.testing.assert_array_equal(run("reverse")[0][:64], LANES[::-1])


def test_a_race_quotes_both_lines():
    with pytest.raises(EmulatorFault) as caught:
        run("overlapping_vectors")
    _, _, later, earlier = str(caught.value).splitlines()
    assert later.endswith("if (t == 9) y[2] = 1;")
    assert earlier.endswith("= make_float4(0, 0, 0, 0);")


def test_a_fault_in_the_first_function_of_a_text_is_quoted():
    program = SCAN._replace(source=SCAN.source.replace("if (j < c) ", ""))
    arrays = [X[None, :5], np.zeros((1, 5), np.float32)]
    with pytest.raises(EmulatorFault, match=r"x\[5\].*\n\n  line 4:   y\[t \* c \+ j\] ="):
        emulate(program, Module(program.source), arrays, Binding([1, 5], [], [0, 0]), 0)


def test_division_by_zero_does_not_kill_the_process():
    for _ in range(2):
        try:
            y, _ = run("division")
        except EmulatorFault as fault:
            assert "thread 5 of block 0 divides an integer by zero" in str(fault)
        else:  # Arm does not trap, and neither does a GPU.
            assert y[6] == 7


def test_an_endless_kernel_can_be_interrupted(monkeypatch):
    monkeypatch.setenv("TEDSL_EMULATOR_STEPS", str(2**33))
    module()
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    started = time.process_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            run("endless")
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert time.process_time() - started < 3
    assert run("copy")[0][63] == 63


def test_a_local_that_was_never_set_does_not_keep_an_earlier_blocks_value():
    y, _ = run("unset_locals", grid=4)
    np.testing.assert_array_equal(y, np.where(X < 64, 1, np.nan))


def test_outputs_keep_what_no_thread_stored():
    y, _ = run("copy", y=np.full(256, -1, np.float32))
    np.testing.assert_array_equal(y, np.where(X < 64, X, -1))


def test_text_that_does_not_compile_gives_the_compilers_message():
    with pytest.raises(TargetError, match=r"kernel.cu:1:.*undeclared_name"):
        Module('extern "C" __global__ void k(float* y) { *y = undeclared_name; }')


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TargetError, match=r"install g\+\+"):
        Module("// never compiled before")
