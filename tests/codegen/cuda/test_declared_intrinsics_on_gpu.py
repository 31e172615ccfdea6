"""Users' intrinsics in CUDA C. Each differs from its formula, so that a result shows which of the two ran."""

import numpy as np
import pytest

import tedsl as te
from tests.codegen.cuda.building import bind, build, whole_numbers

pytestmark = pytest.mark.cuda
DOT = """
__device__ __forceinline__ void dot4(const signed char* a, const signed char* b, int* total) {
#ifdef __CUDA_ARCH__
  auto word = [](const signed char* x) {
    return (x[0] & 255) | (x[1] & 255) << 8 | (x[2] & 255) << 16 | (unsigned)x[3] << 24;
  };
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(*total) : "r"(word(a)), "r"(word(b)));
#else
  for (int k = 0; k < 4; ++k) *total += a[k] * b[k];
#endif
  *total += 1000;
}"""
DOUBLE = """__device__ void twice(const float* x, long long from, float* y, long long to) {
  for (int i = 0; i < 2; ++i) for (int j = 0; j < 4; ++j) y[i * to + j] = 2 * x[i * from + j] + 1000;
}"""


def dot4(**options):
    a, b, k = te.placeholder((4,), "int8"), te.placeholder((4,), "int8"), te.reduce_axis((0, 4))
    total = te.compute((), lambda: te.sum(a[k].astype("int32") * b[k].astype("int32"), axis=k))
    return te.decl_tensor_intrin(total, [a, b], "dot4", **{"source": DOT, "target": "cuda", **options})


def twice():
    x = te.placeholder((2, 4))
    return te.decl_tensor_intrin(
        te.compute(x.shape, lambda i, j: 2 * x[i, j]), [x], "twice", source=DOUBLE, target="cuda"
    )


def product(cached, stages=1):
    a, b, k = te.placeholder((10, 34), "int8"), te.placeholder((12, 34), "int8"), te.reduce_axis((0, 34))
    c = te.compute((10, 12), lambda i, j: te.sum(a[i, k].astype("int32") * b[j, k].astype("int32"), axis=k))
    s = te.create_schedule(c)
    stage = s[s.cache_write(c, "local")] if cached else s[c]
    rows, columns, i, j = s[c].tile(*c.op.axis, 8, 8)
    bind(s[c], blockIdx_y=rows, blockIdx_x=columns, threadIdx_y=i, threadIdx_x=j)
    step, rest = stage.split(stage.op.reduce_axis[0], 8)
    stage.tensorize(stage.split(rest, 4)[1], dot4())
    for factor in (a, b) if cached else ():
        stage.compute_at(s[c], j)
        tile = s[s.cache_read(factor, "shared", [stage])]
        tile.compute_at(stage, step)
        bind(tile, threadIdx_y=tile.op.axis[0], threadIdx_x=tile.op.axis[1])
        tile.double_buffer(stages)
    return s, [a, b, c]


@pytest.mark.parametrize(("cached", "stages"), [(False, 1), (True, 1), (True, 3)])
def test_each_thread_calls_for_its_whole_tiles_and_runs_the_formula_at_the_edge(cached, stages):
    a, b = np.split(whole_numbers(22, 34, dtype="int8"), [10])
    schedule, args = product(cached, stages)
    kernel = build(te.Trace.from_json(schedule.trace.to_json()).replay(args[-1:]), args)
    np.testing.assert_array_equal(kernel(a, b), a.astype("int32") @ b.T + 8 * 1000)


def test_the_call_compiles_to_its_instruction():
    pytest.importorskip("cuda.bindings")
    assert "dp4a.s32.s32" in build(*product(True), "cuda -arch=sm_90").get_source("ptx")


@pytest.mark.parametrize("scope", ["shared", "global", "local"])
@pytest.mark.parametrize("together", [False, True])
def test_other_threads_wait_for_a_tile_that_calls_wrote(scope, together):
    x = te.placeholder((32, 32))
    doubled = te.compute(x.shape, lambda i, j: 2 * x[i, j])
    y = te.compute((4, 32, 8), lambda block, j, i: doubled[block * 8 + i, j])
    s = te.create_schedule(y)
    block, j, _ = y.op.axis
    bind(s[y], blockIdx_x=block, threadIdx_x=j)
    s[doubled].compute_at(s[y], block)
    s[doubled].set_scope(scope)
    rows, columns, row, _ = s[doubled].tile(*doubled.op.axis, 2, 4)
    s[doubled].tensorize(row, twice())
    if together:
        bind(s[doubled], threadIdx_x=s[doubled].fuse(rows, columns))
    if together and scope == "local":
        with pytest.raises(te.VerificationError, match="each thread has its own"):
            build(s, [x, y])
        return
    a = whole_numbers(32, 32)
    np.testing.assert_array_equal(build(s, [x, y])(a), (2 * a + 1000).reshape(4, 8, 32).transpose(0, 2, 1))


def test_virtual_threads_call_for_their_own_tiles():
    x = te.placeholder((9, 32))
    y = te.compute(x.shape, lambda i, j: 2 * x[i, j])
    s = te.create_schedule(y)
    rows, columns, row, _ = s[y].tile(*y.op.axis, 2, 4)
    virtual, thread = s[y].split(columns, 4)
    bind(s[y], blockIdx_x=rows, vthread=virtual, threadIdx_x=thread)
    s[y].tensorize(row, twice())
    a = whole_numbers(9, 32)
    np.testing.assert_array_equal(build(s, [x, y])(a), 2 * a + 1000 * (np.arange(9) < 8)[:, None])


def test_a_marked_loop_cannot_be_bound():
    x = te.placeholder((2, 4))
    y = te.compute(x.shape, lambda i, j: 2 * x[i, j])
    s = te.create_schedule(y)
    s[y].tensorize(y.op.axis[0], twice())
    with pytest.raises(te.ScheduleError, match="it needs a GPU, and the target is llvm"):
        te.build(s, [x, y])
    bind(s[y], threadIdx_x=y.op.axis[1])
    with pytest.raises(te.ScheduleError, match="one thread makes the call"):
        build(s, [x, y])


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"source": None}, "must be CUDA C"), ({"features": ["avx2"]}, "for CPUs"), ({"target": "gpu"}, "kind")],
)
def test_a_wrong_declaration_is_refused(options, reason):
    with pytest.raises(te.ScheduleError, match=reason):
        dot4(**options)
