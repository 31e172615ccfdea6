"""Stages that call outside code."""

import ctypes
import ctypes.util
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.lang.evaluate import evaluate
from tests.devices import CUDA

FLOATS = ctypes.POINTER(ctypes.c_float)
LIBC = ctypes.CDLL(ctypes.util.find_library("c"))
ON_BOTH = pytest.mark.parametrize("target", ["llvm", pytest.param(CUDA, marks=pytest.mark.cuda)])
REVERSE = """
#define WIDTH 32
extern "C" __global__ void __launch_bounds__(WIDTH)
reverse(const float* x, float* y, long long n, float scale) {
  __shared__ float tile[WIDTH];
  const long long i = blockIdx.x * WIDTH + threadIdx.x, mirror = blockIdx.x * WIDTH + WIDTH - 1 - threadIdx.x;
  if (i < n) tile[threadIdx.x] = x[i];
  __syncthreads();
  if (mirror < n) y[n - 1 - mirror] = scale * tile[WIDTH - 1 - threadIdx.x];
}"""


@ctypes.CFUNCTYPE(None, FLOATS, FLOATS, ctypes.c_int, ctypes.c_float)
def reverse_on_host(x, y, n, scale):
    for i in range(n):
        y[n - 1 - i] = scale * x[i]


def reverse(x, scale=1.0):
    def calls(ins, outs):
        arguments, blocks = (ins[0], outs[0].data, ins[0].size, scale), (ins[0].size + 31) // 32
        return [
            te.call_extern(reverse_on_host, *arguments),
            te.call_extern("reverse", *arguments, source=REVERSE, grid=blocks, block=32),
        ]

    return te.extern(x.shape, [x], calls, name="reversed")


def copied(x, function="memcpy"):
    size = x.size * np.dtype(getattr(ml_dtypes, x.dtype, x.dtype)).itemsize
    return te.extern(x.shape, [x], lambda ins, outs: te.call_extern(function, outs[0], ins[0], size))


def numbers(*shape):
    return np.random.default_rng(0).integers(-9, 9, shape).astype("float32")


@ON_BOTH
def test_an_extern_runs_between_scheduled_stages_at_any_size(target):
    x, scale = te.placeholder((te.var("n"), 5), name="x"), te.var("scale", "float32")
    y = ops.sum(reverse(reverse(x, scale) + x) * x, axis=1)
    schedule = te.Trace.from_json(te.auto_schedule(y, target).trace.to_json()).replay([y])
    kernel = te.build(schedule, [x, scale, y], target)
    for rows in 0, 1, 15:
        a = numbers(rows, 5)
        np.testing.assert_array_equal(kernel(a, 2.0), ((2 * a + a[::-1, ::-1]) * a).sum(1))


@pytest.mark.cuda
def test_inputs_and_results_of_externs_are_not_copied():
    x = te.placeholder((70,), name="x")
    y = reverse(reverse(x, 3.0))
    kernel = te.build(te.auto_schedule(y, CUDA), [x, y], CUDA)
    assert kernel.get_source().count("__global__") == 2
    assert kernel.get_source().count("namespace") == 1
    np.testing.assert_array_equal(kernel(numbers(70)), 3 * numbers(70))


@ON_BOTH
def test_results_may_differ_in_shape_and_type(target):
    source = """__device__ void positives(const float* x, int* places, long long* count, int n) {
      *count = 0;
      for (int i = 0; i < n; ++i) if (x[i] > 0) places[(*count)++] = i;
      for (int i = *count; i < n; ++i) places[i] = -1;
    }"""

    @ctypes.CFUNCTYPE(
        None, FLOATS, ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_int64), ctypes.c_int
    )
    def positives(x, places, count, n):
        found = [i for i in range(n) if x[i] > 0]
        count[0] = len(found)
        np.ctypeslib.as_array(places, (n,))[:] = found + [-1] * (n - len(found))

    def function(x):
        places, count = te.extern(
            [x.shape, ()],
            [x - 1],
            lambda ins, outs: [
                te.call_extern(positives, *ins, *outs, x.size),
                te.call_extern("positives", *ins, *outs, x.size, source=source, grid=1, block=1),
            ],
            dtype=["int32", "int64"],
        )
        return places, count * 2, places

    places, count, again = te.jit(function, target=target)(np.float32([3, 1, -2, 5]))
    assert (places.tolist(), count, again.tolist()) == ([0, 3, -1, -1], 4, [0, 3, -1, -1])


@pytest.mark.parametrize("function", ["memcpy", LIBC.memcpy], ids=["name", "pointer"])
def test_outside_code_sees_half_types_rounded(function):
    x = te.placeholder((6,), "bfloat16")
    y = copied(x / 3, function).astype("float32")
    a = np.arange(6).astype(ml_dtypes.bfloat16)
    expected = (a.astype("float32") / 3).astype(a.dtype).astype("float32")
    np.testing.assert_array_equal(te.build(te.create_schedule(y), [x, y])(a), expected)
    np.testing.assert_array_equal(evaluate([y], {x: a})[0], expected)


def test_a_source_in_llvm_ir_is_linked_in_and_exported(tmp_path):
    source = "define void @fill(ptr %y, double %value) {\n store double %value, ptr %y\n ret void\n}"
    y = te.extern(
        (), [], lambda _, outs: te.call_extern("int32", "fill", outs[0], 0.1, source=source), dtype="float64"
    )
    te.build(te.create_schedule(y), [y]).export(tmp_path / "fill.tedsl")
    assert te.load(tmp_path / "fill.tedsl")() == 0.1
    wrong = te.extern(
        (), [], lambda _, outs: te.call_extern("fill", outs[0], 1, source=source), dtype="float64"
    )
    with pytest.raises(te.ScheduleError, match=r"must define @fill, of type void \(ptr, i64\)"):
        te.build(te.create_schedule(wrong), [wrong])


@ON_BOTH
def test_jit_serves_many_shapes_and_numbers(target):
    function = te.jit(lambda x, scale: reverse(ops.abs(x), scale) + 1, target=target)
    for size, scale in (3, 2.0), (40, 2.0), (41, 4.0), (42, 0.5):
        np.testing.assert_array_equal(function(numbers(size), scale), abs(numbers(size))[::-1] * scale + 1)


def test_a_view_reaches_outside_code_in_c_order():
    a = numbers(300, 300)
    np.testing.assert_array_equal(te.jit(copied)(a.T), a.T)
    np.testing.assert_array_equal(te.jit(lambda x: copied(x.T))(a), a.T)


@ON_BOTH
def test_a_donated_input_is_overwritten_only_after_the_extern_has_read_it(target):
    function = te.jit(lambda x: (x + 1, ops.sum(reverse(x)[:3])), donate_argnums=0, target=target)
    result, total = function(numbers(40))
    np.testing.assert_array_equal(result, numbers(40) + 1)
    assert total == numbers(40)[-3:].sum()


def test_the_cache_tells_two_functions_apart():
    def filled(value):
        function = ctypes.CFUNCTYPE(None, FLOATS)(lambda y: y.__setitem__(0, value))
        y = te.extern((1,), [], lambda _, outs: te.call_extern(function, outs[0]), dtype="float32")
        return te.build(te.create_schedule(y), [y])

    assert [each()[0] for each in [filled(value) for value in (1, 2)]] == [1, 2]


def test_a_kernel_with_a_pointer_stays_in_its_process(tmp_path):
    x = te.placeholder((3,))
    y = reverse(x)
    kernel = te.build(te.create_schedule(y), [x, y])
    assert pickle.loads(pickle.dumps(kernel))(np.float32([1, 2, 3])).tolist() == [3, 2, 1]
    for name in "kernel.tedsl", "kernel.o":
        with pytest.raises(te.TargetError, match="calls a ctypes function"):
            kernel.export(tmp_path / name)


@pytest.mark.slow
def test_another_process_refuses_a_pickled_pointer():
    x = te.placeholder((3,))
    y = reverse(x)
    script = "import sys, pickle, numpy; pickle.load(sys.stdin.buffer)(numpy.ones(3, 'float32'))"
    data = pickle.dumps(te.build(te.create_schedule(y), [x, y]))
    run = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True, check=False)
    assert b"calls a ctypes function of another process" in run.stderr


@ON_BOTH
def test_a_custom_gradient_may_call_outside_code_too(target):
    flip = te.custom_gradient(lambda x: (reverse(x, 2.0), lambda head: reverse(head, 2.0)))
    x, w = numbers(2, 7)

    def loss(x, w):
        return ops.sum(ops.log(ops.softmax(flip(x * x) / 64)) * w)

    def reference(x, w):
        return ops.sum(ops.log_softmax(2 * (x * x)[::-1] / 64) * w)

    found, wanted = te.jit(te.grad(loss), target=target)(x, w), te.jit(te.grad(reference))(x, w)
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_there_is_no_gradient_without_a_custom_one():
    x, w = te.placeholder((4,)), te.placeholder((4,))
    loss = ops.sum(reverse(x) * w)
    with pytest.raises(te.DTypeError, match=r"'reversed' calls outside code, and so has no gradient.*custom"):
        te.gradient(loss, [x])
    (slope,) = te.gradient(loss, [w])
    assert evaluate([slope], {x: np.float32([1, 2, 3, 4])})[0].tolist() == [4, 3, 2, 1]


def test_a_loop_cannot_carry_a_value_through_outside_code():
    with pytest.raises(te.ShapeError, match="calls outside code"):
        ops.scan(lambda carry, x: (reverse(carry) + x, None), te.placeholder((4,)), te.placeholder((3, 4)))


@pytest.mark.parametrize(
    ("primitive", "reason"),
    [
        (lambda s, y, z: s[y].fuse(), "it calls outside code, and has no loops"),
        (lambda s, y, z: s[y].set_scope("local"), "it calls outside code"),
        (lambda s, y, z: s.cache_write(y, "local"), "it calls outside code"),
        (lambda s, y, z: s[y].compute_inline(), "outside code writes it whole"),
        (lambda s, y, z: s[y].compute_at(s[z], z.op.axis[0]), "outside code writes it whole"),
        (lambda s, y, z: s[y.op.input_tensors[0]].compute_inline(), "reads it whole"),
        (lambda s, y, z: s[y.op.input_tensors[0]].reorder_storage(), "reads it whole"),
    ],
)
def test_neither_an_extern_nor_its_operands_can_be_moved(primitive, reason):
    y = reverse(te.placeholder((4,)) + 1)
    z = y * 2
    with pytest.raises(te.ScheduleError, match=reason):
        primitive(te.create_schedule(z), y, z)


def test_a_target_needs_a_call_of_its_kind_and_a_kernel_every_input():
    x = te.placeholder((4,), name="x")
    y = copied(x)
    with pytest.raises(te.ScheduleError, match="calls memcpy, which needs a CPU, and the target is cuda"):
        te.build(te.create_schedule(y), [x, y], "cuda -emulate")
    with pytest.raises(te.ScheduleError, match="reads 'x'; add it"):
        te.build(te.create_schedule(y), [y])
    missing = copied(x, "no_such_function")
    with pytest.raises(te.TargetError, match="no_such_function"):
        te.build(te.create_schedule(missing), [x, missing])(numbers(4))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x, y: None, "must return te.call_extern"),
        (lambda x, y: te.call_extern("f", x), r"nothing would write result 0.*outs\[0\]"),
        (lambda x, y: te.call_extern(print, x, y), "CFUNCTYPE"),
        (lambda x, y: te.call_extern("f g", x, y), "must be a C name"),
        (lambda x, y: te.call_extern("f", y, "text"), "must be a buffer or a number"),
        (lambda x, y: te.call_extern("f", y, te.placeholder((1,))), "among the inputs"),
        (lambda x, y: te.call_extern("f", y, te.placeholder((1,))[0]), "no element or axis"),
        (lambda x, y: te.call_extern(reverse_on_host, x, y), "takes 4 arguments, not 2"),
        (lambda x, y: te.call_extern(reverse_on_host, x, y, 4, 1), "points to float32.*is float64"),
        (lambda x, y: te.call_extern(reverse_on_host, x, 0, 4, 1), "takes a buffer"),
        (lambda x, y: te.call_extern(reverse_on_host, x, x, y, 1), "needs POINTER"),
        (lambda x, y: te.call_extern(reverse_on_host, x, x, 2**31, 1), "cannot hold 2147483648"),
        (lambda x, y: te.call_extern(ctypes.CFUNCTYPE(None)(), y), "null pointer"),
        (lambda x, y: te.call_extern("f", y, grid=1, block=1), "must be CUDA C that defines f"),
        (lambda x, y: te.call_extern("f", y, source="f", block=1), "grid="),
        (lambda x, y: te.call_extern("f", y, source="f extern __shared__", block=1), "no dynamic shared"),
        (lambda x, y: te.call_extern("f", y, source="f", grid=1, block=(64, 32)), "at most 1024"),
    ],
)
def test_a_wrong_call_is_refused_where_it_is_written(call, reason):
    with pytest.raises(te.TedslError, match=reason):
        te.extern((4,), [te.placeholder((4,))], lambda ins, outs: call(*ins, *outs), dtype="float64")


@pytest.mark.cuda
def test_a_kernel_compiles_with_nvrtc():
    pytest.importorskip("cuda.bindings")
    x = te.placeholder((te.var("n"),))
    y = reverse(x + 1)
    kernel = te.build(te.auto_schedule(y, "cuda -arch=sm_90"), [x, y], "cuda -arch=sm_90")
    assert "bar.sync" in kernel.get_source("ptx")
