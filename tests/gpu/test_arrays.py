"""CuPy's, JAX's and NumPy's arrays on a GPU, ``DeviceArray``, and ``benchmark``."""

import functools
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tedsl as te
from tedsl.runtime.cuda.arrays import DeviceArray
from tedsl.tuning.memory import device_copy
from tests.runtime.cuda.programs import expected_loss, loss_inputs

pytestmark = pytest.mark.gpu

LOGITS, LABELS = loss_inputs(37, 1003)


@pytest.fixture(autouse=True)
def no_deferred_error():
    yield
    te.synchronize()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Other tests share the GPU.
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    return module


@functools.cache
def step(**options):
    return te.jit(te.value_and_grad(te.nn.softmax_cross_entropy), target="cuda", **options)


@functools.cache
def double():
    x = te.placeholder((te.var("n"), te.var("c")), name="x")
    y = te.compute(x.shape, lambda i, j: 2 * x[i, j], name="y")
    return te.build(te.auto_schedule(y, target="cuda"), [x, y], target="cuda")


def download(array):
    return np.from_dlpack(array, device="cpu")


def check(results, read, logits=LOGITS):
    for result, expected in zip(results, expected_loss(logits, LABELS, 1.0), strict=True):
        assert_allclose(read(result), expected, rtol=1e-4, atol=1e-9)


def test_numpy_arrays_are_copied_and_a_bad_label_is_raised_at_once():
    for logits in LOGITS, np.asfortranarray(2 * LOGITS):
        results = step()(logits, LABELS)
        assert all(type(each) is np.ndarray for each in results)
        check(results, np.asarray, logits)
    with pytest.raises(te.BoundsError, match="index -7"):
        step()(LOGITS, np.full_like(LABELS, -7))


def test_cupy_arrays_give_cupy_results_on_its_current_stream(cupy):
    for scale, stream in enumerate((cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)) * 2, 1):
        with stream:
            results = step()(cupy.asarray(scale * LOGITS), cupy.asarray(LABELS))
            assert all(type(each) is cupy.ndarray for each in results)
            check(results, cupy.asnumpy, scale * LOGITS)


def test_cupy_arrays_may_have_any_layout_and_stand_beside_host_arrays(cupy):
    shifted = cupy.asarray(np.pad(LOGITS.ravel(), (1, 0)))[1:].reshape(LOGITS.shape)
    for logits in cupy.asarray(LOGITS.T.copy()).T, cupy.asarray(LOGITS[::-1].copy())[::-1], shifted:
        check(step()(logits, cupy.asarray(LABELS)), cupy.asnumpy)
        check(step()(logits, LABELS), cupy.asnumpy)
    assert double()(cupy.empty((0, 3), "float32")).shape == (0, 3)


def test_a_donated_cupy_array_holds_the_gradient(cupy):
    for _ in range(2):
        results = step(donate_argnums=0)(logits := cupy.asarray(LOGITS), cupy.asarray(LABELS))
        assert results[1] is logits
        check(results, cupy.asnumpy)


def test_jax_arrays_give_jax_results_and_are_never_overwritten(jax):
    logits, labels = jax.numpy.asarray(LOGITS), jax.numpy.asarray(LABELS.astype("int32"))
    for _ in range(2):
        results = step(donate_argnums=0)(logits, labels)
        assert all(isinstance(each, jax.Array) for each in results)
        check(results, np.asarray)
    assert_allclose(np.asarray(logits + 0), LOGITS)


def test_jax_computes_on_results_that_are_then_dropped(jax):
    x = jax.numpy.asarray(LOGITS)
    for _ in range(30):
        x = double()(x) / 2 + 1
    assert_allclose(np.asarray(x), LOGITS + 30, rtol=1e-5)


def test_device_arrays_go_in_and_come_out():
    results = step()(device_copy(LOGITS), device_copy(LABELS))
    assert all(type(each) is DeviceArray for each in results)
    check(results, download)
    x = device_copy(LOGITS)
    for _ in range(20):
        x = double()(x)
    assert_allclose(download(x), LOGITS * 2**20)
    assert download(double()(device_copy(LOGITS[:0]))).shape == (0, 1003)


def test_cupy_takes_a_device_array_by_either_protocol(cupy):
    for convert in cupy.asarray, cupy.from_dlpack:
        assert_allclose(convert(double()(device_copy(LOGITS))).get(), 2 * LOGITS)


def test_dropped_device_arrays_are_reused():
    x = device_copy(np.ones((1024, 1024), "float32"))
    addresses = set()
    for _ in range(40):
        addresses.add(double()(x).__cuda_array_interface__["data"][0])
        te.synchronize()
    assert len(addresses) < 10


@pytest.mark.parametrize("place", [np.asarray, device_copy], ids=["host", "device"])
def test_benchmark_runs_the_kernel(place):
    y = place(np.zeros_like(LOGITS))
    timing = double().benchmark(place(LOGITS), y, seconds=0.02)
    assert len(timing.rounds) >= 3 and np.isfinite(timing.rounds).all()
    assert_allclose(download(y), 2 * LOGITS)


def test_benchmark_ends_when_the_launches_outnumber_the_drivers_queue(cupy):
    x = te.placeholder((3000, 8), name="x")
    state = te.placeholder(x.shape, name="state")
    first = te.compute((1, 8), lambda _, j: x[0, j], name="first")
    update = te.compute(x.shape, lambda t, j: state[t - 1, j] + x[t, j], name="update")
    y = te.scan(first, update, state, inputs=[x])
    schedule = te.create_schedule(y)
    for stage in first, update:
        schedule[stage].bind(stage.op.axis[1], te.thread_axis("threadIdx.x"))
    kernel, sums = te.build(schedule, [x, y], target="cuda"), cupy.empty(x.shape, "float32")
    kernel.benchmark(cupy.asarray(np.ones(x.shape, "float32")), sums, seconds=0.02)
    assert_allclose(sums.get(), np.ones(x.shape).cumsum(0))
