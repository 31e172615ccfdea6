"""Both real launchers against the fake driver. test_launchers.py runs this file in a process of its own."""

import ctypes
import functools
import gc
import importlib.util
import pickle
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl as te
from tedsl.codegen.cuda.program import Launch
from tedsl.driver.packaging import package
from tedsl.errors import BoundsError, DTypeError, ShapeError, TargetError
from tedsl.runtime.cuda import call, synchronize, use_stream
from tedsl.runtime.cuda.bindings import bindings_launcher
from tedsl.runtime.cuda.kernel import CudaKernel, describe, device_arch
from tedsl.runtime.cuda.launcher import LAUNCHERS
from tedsl.runtime.cuda.scale import scale_in_place
from tedsl.runtime.cuda.timer import DeviceTimer
from tedsl.runtime.dlpack import open_capsule
from tedsl.target import parse_target
from tests.runtime.cuda.fake_arrays import (
    DRIVER,
    Exporter,
    Interface,
    install_cupy,
    install_torch,
    on_device,
    read,
)
from tests.runtime.cuda.fake_driver import CAPACITY
from tests.runtime.cuda.programs import (
    DONATING_LOSS,
    LOSS,
    REVERSE,
    SCAN,
    expected_loss,
    loss_inputs,
    parameter,
)

LOGITS, LABELS = loss_inputs()


@functools.cache
def build(program, options=""):
    return CudaKernel(package(program, parse_target(f"cuda {options}")))


def check_loss(results, logits=LOGITS, labels=LABELS, scale=2.0, read=read):
    for result, expected in zip(results, expected_loss(logits, labels, scale), strict=True):
        assert_allclose(read(result), expected, rtol=1e-5, atol=1e-7)


def given(*arrays):
    return [Interface(on_device(array)) for array in arrays]


@pytest.fixture(autouse=True)
def tidy_driver():
    DRIVER.launches.clear()
    yield
    DRIVER.drain_all()
    problems, DRIVER.problems = DRIVER.problems, []
    assert not problems, "\n".join(problems)
    assert DRIVER.stack == []


@pytest.fixture(params=["cuda-bindings", "pycuda"])
def option(request):
    return f"-launcher={request.param}"


def test_the_device_is_found():
    assert device_arch() == 90
    assert describe(given(LOGITS)[0]) == describe(Exporter(LOGITS)) == ("float32", (5, 70))
    assert describe(LOGITS) is None


def test_numpy_arrays_are_copied_in_and_out(option):
    kernel = build(LOSS, option)
    check_loss(kernel(LOGITS, LABELS, 2.0), read=np.asarray)
    loss, gradient = np.empty((), np.float32), np.empty((70, 5), np.float32).T
    kernel(np.asfortranarray(LOGITS), LABELS, 2.0, loss, gradient)
    check_loss((loss, gradient), read=np.asarray)
    check_loss(build(DONATING_LOSS, option)(LOGITS.copy(), LABELS, 2.0), read=np.asarray)


def test_a_generated_loss_and_gradient_run_and_a_bad_label_poisons_them(option, tmp_path, monkeypatch):
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path))  # The fake knows only what this process compiled.
    step = te.jit(te.value_and_grad(te.nn.softmax_cross_entropy), target=f"cuda {option}")
    check_loss(step(LOGITS, LABELS), scale=1.0, read=np.asarray)
    results = step(*given(LOGITS, LABELS))
    te.synchronize()
    check_loss(results, scale=1.0)
    loss, gradient = step(*given(LOGITS, np.array([0, 1, 70, 3, 4])))
    with pytest.raises(BoundsError, match="70"):
        te.synchronize()
    assert np.isnan(read(loss))
    assert np.isnan(read(gradient)).all(1).tolist() == [False, False, True, False, False]


def test_a_call_on_device_arrays_neither_copies_nor_waits(option):
    kernel, (logits, labels, *outputs) = build(LOSS, option), given(LOGITS, LABELS, LOGITS[0, 0, ...], LOGITS)
    kernel(logits, labels, 1.0, *outputs)
    gc.collect()
    waits = DRIVER.waits
    assert list(kernel(logits, labels, 2.0, *outputs)) == outputs
    assert DRIVER.waits == waits
    assert [launch.kernel for launch in DRIVER.launches] == ["rows", "total"] * 2
    assert DRIVER.launches[2].slots[0] == logits.array.ctypes.data
    kernel.synchronize()
    check_loss(outputs)


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: on_device(x.T.copy()).T,
        lambda x: on_device(x[::-1, ::-1].copy())[::-1, ::-1],
        lambda x: on_device(np.pad(x, ((0, 0), (0, 2))))[:, :70],
        lambda x: on_device(x, offset=4),
        lambda x: on_device(x, offset=1),
    ],
    ids=["transposed", "reversed", "padded", "offset", "unaligned"],
)
def test_inputs_and_outputs_of_any_layout_are_right(option, layout):
    labels = Interface(on_device(np.repeat(LABELS, 2))[::2])
    gradient = Interface(layout(np.zeros_like(LOGITS)))
    results = build(LOSS, option)(Interface(layout(LOGITS)), labels, 2.0, None, gradient)
    synchronize()
    check_loss(results)
    assert all(launch.slots[0] % 16 == 0 for launch in DRIVER.launches if launch.kernel == "rows")


def test_a_broadcast_input_and_host_labels_are_right(option):
    logits = np.broadcast_to(on_device(LOGITS[0]), LOGITS.shape)
    results = build(LOSS, option)(Interface(logits), LABELS, 2.0)
    synchronize()
    check_loss(results, logits)


def test_a_donated_input_is_overwritten_unless_it_cannot_be(option):
    kernel, (logits, labels) = build(DONATING_LOSS, option), given(LOGITS, LABELS)
    frozen = on_device(LOGITS)
    frozen.flags.writeable = False
    in_place, copied = kernel(logits, labels, 2.0), kernel(Interface(frozen), labels, 2.0)
    synchronize()
    assert in_place[1] is logits
    check_loss(in_place)
    check_loss(copied)
    assert_array_equal(frozen, LOGITS)


def test_a_bad_label_poisons_the_result_and_raises_once_at_the_next_wait(option):
    kernel, bad = build(LOSS, option), np.array([0, 1, 2, 70, 4])
    loss, _ = kernel(*given(LOGITS, bad), 2.0)
    with pytest.raises(BoundsError, match=r"index 70, from 'labels'\[3\]"):
        synchronize()
    assert np.isnan(read(loss))
    synchronize()

    kernel(*given(LOGITS, bad), 2.0)
    DRIVER.drain_all()
    with pytest.raises(BoundsError, match="An earlier call"):
        kernel(*given(LOGITS, LABELS), 2.0)
    with pytest.raises(BoundsError, match="index 70"):
        kernel(LOGITS, bad, 2.0)
    check_loss(kernel(LOGITS, LABELS, 2.0), read=np.asarray)


def test_host_loops_launch_in_order_and_empty_grids_not_at_all(option):
    kernel = build(SCAN, option)
    assert kernel(LOGITS[:, :0]).shape == (5, 0)
    assert read(kernel(*given(LOGITS[:0]))).shape == (0, 70)
    assert not DRIVER.launches
    assert_allclose(kernel(LOGITS), LOGITS.cumsum(axis=0), rtol=1e-6)
    assert len(DRIVER.launches) == 5


def test_large_shared_memory_is_asked_for_and_too_much_is_refused(option):
    x = np.arange(16000, dtype=np.float32).reshape(-1, 4)
    assert_array_equal(build(REVERSE, option)(x), x[::-1])
    with pytest.raises(ShapeError, match=r"n = 20000.* 320000 bytes of dynamic shared memory"):
        build(REVERSE, option)(np.zeros((20000, 4), np.float32))


CLUSTERED = REVERSE._replace(
    source="""extern "C" __global__ void __cluster_dims__(16, 1, 1) ranks(float* y) {
  y[blockIdx.x] = __clusterRelativeBlockRank();
}""",
    steps=(Launch("ranks", (32, 1, 1), (1, 1, 1), (parameter(1),), cluster=(16, 1, 1)),),
)


def test_large_clusters_are_asked_for(option):
    assert_array_equal(build(CLUSTERED, option)(np.zeros((8, 4), np.float32)).ravel(), np.arange(32) % 16)


def test_a_call_runs_where_its_arrays_are_and_is_recompiled_for_that_gpu(option):
    logits, labels = (Interface(on_device(array, device=1)) for array in (LOGITS, LABELS))
    results = build(LOSS, option)(logits, labels, 2.0)
    synchronize()
    check_loss(results)
    assert results[0].__dlpack_device__() == (2, 1)
    with pytest.raises(TargetError, match="'logits' is on GPU 1, but argument 'labels' is on GPU 0"):
        build(LOSS, option)(logits, *given(LABELS), 2.0)
    with pytest.raises(TargetError, match=r"clusters.*-arch=sm_80"):
        build(CLUSTERED, option)(Interface(on_device(np.zeros((8, 4), np.float32), device=1)))


def test_driver_errors_become_ours(option):
    with pytest.raises(TargetError, match=r"cuMemAlloc.*out of memory.*smaller batch"):
        build(SCAN, option)(np.zeros((1, 1 << 23), np.float32))
    stray = SCAN._replace(source=SCAN.source.replace("if (j < c)", ""))
    build(stray, option)(*given(LOGITS[:1]), *given(LOGITS[:1]))
    with pytest.raises(TargetError, match=r"illegal memory access.*restart"):
        synchronize()
    DRIVER.problems.clear()


def test_bad_arguments_are_refused_before_any_launch(option):
    kernel, (x,) = build(SCAN, option), given(LOGITS)
    with pytest.raises(DTypeError, match="must be float32"):
        kernel(*given(LOGITS.astype(np.float64)))
    with pytest.raises(ShapeError, match="overlaps argument 'x'"):
        kernel(x, Interface(x.array[::-1]))
    with pytest.raises(TargetError, match="output 'y' is in host memory"):
        kernel(x, np.empty_like(LOGITS))
    with pytest.raises(DTypeError, match="use_stream takes"), use_stream("default"):
        kernel(x)
    assert not DRIVER.launches
    both = on_device(np.repeat(LOGITS, 2, axis=1))
    kernel(Interface(both[:, ::2]), Interface(both[:, 1::2]))  # Interleaved, but not overlapping.
    synchronize()
    assert_allclose(both[:, 1::2], LOGITS.cumsum(axis=0), rtol=1e-6)


def test_benchmark_times_with_events(option):
    before = DRIVER.calls["cuEventElapsedTime"]
    assert build(SCAN, option).benchmark(*given(LOGITS[:1]), seconds=0.01).best > 0
    assert DRIVER.calls["cuEventElapsedTime"] >= before + 3


def test_the_timer_keeps_the_gate_closed_while_it_queues_and_opens_it_even_after_an_error():
    def is_closed():
        address, closed, _ = DRIVER.launches[-1].slots
        return ctypes.c_int64.from_address(address).value == closed

    seen = []
    DeviceTimer(bindings_launcher(0), 1, lambda: seen.append(is_closed()))(1)
    assert seen == [True] and not is_closed()
    with pytest.raises(ZeroDivisionError):
        DeviceTimer(bindings_launcher(0), 1, lambda: 1 / 0)(1)
    assert len(DRIVER.launches) == 2 and not is_closed()


def test_the_timer_samples_calls_that_take_longer_to_queue_than_to_run(monkeypatch):
    launcher, calls = bindings_launcher(0), []
    monkeypatch.setattr(launcher, "seconds_between", lambda start, end: 2e-6)
    timer = DeviceTimer(launcher, 1, lambda: calls.append(time.sleep(0.003)))  # So a batch is one call.
    assert timer(1000) == pytest.approx(2e-3)
    assert len(calls) == 1


def test_a_call_that_waits_gets_past_the_gate_which_is_then_left_out():
    timer = build(SCAN)._timer([LOGITS[:1]])
    for _ in range(5):
        timer(1)
    assert [launch.kernel for launch in DRIVER.launches] == ["gate", "step"] * 3 + ["step"] * 2


def new_copy(kernel):
    return pickle.loads(pickle.dumps(kernel))


def test_a_dropped_kernel_is_unloaded_after_its_work_by_the_next_load_or_wait(option):
    gc.collect()
    synchronize()
    before, results = DRIVER.calls["cuModuleUnload"], []
    for count in range(2):
        results.append(new_copy(build(LOSS, option))(*given(LOGITS, LABELS), 2.0))
        gc.collect()
        assert DRIVER.calls["cuModuleUnload"] == before + count
    synchronize()
    assert DRIVER.calls["cuModuleUnload"] == before + 2
    for each in results:
        check_loss(each)


def test_threads_that_call_at_once_do_not_share_a_workspace(option):
    kernel, cases = build(LOSS, option), [loss_inputs(n, 9) for n in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        for case, results in zip(cases, pool.map(lambda case: kernel(*case, 2.0), cases), strict=True):
            check_loss(results, *case, read=np.asarray)


@pytest.mark.parametrize("eager", [0, 1])
def test_work_follows_every_arrays_stream_and_is_followed_by_it(eager):
    first, second = DRIVER.new_stream(), DRIVER.new_stream()
    logits, labels = on_device(LOGITS), on_device(LABELS * 0)
    DRIVER.enqueue(second, lambda: np.copyto(labels, LABELS))
    results = build(LOSS)(Interface(logits, first), Interface(labels, second), 2.0)
    DRIVER.enqueue(second, lambda: labels.fill(0))
    DRIVER.drain((first, second)[eager])
    check_loss(results)
    assert {launch.stream for launch in DRIVER.launches} == {first}


def test_dlpack_arrays_are_held_until_the_gpu_is_done_and_outputs_export_themselves():
    stream, consumer = DRIVER.new_stream(), DRIVER.new_stream()
    x = Exporter(on_device(LOGITS.T.copy()).T)
    with use_stream(stream):
        y = build(SCAN)(x)
    assert x.streams == [stream]
    x = weakref.ref(x)
    assert x() is not None
    capsule = y.__dlpack__(stream=consumer, max_version=(1, 0))
    tensor, writable = open_capsule(capsule)
    assert (tensor.device_type, tensor.dtype, tensor.shape[:2], writable) == (2, "float32", [5, 70], True)
    del y
    DRIVER.drain(consumer)
    synchronize()
    assert x() is None
    values = np.ctypeslib.as_array((ctypes.c_float * 350).from_address(tensor.data))
    assert_allclose(values.reshape(5, 70), LOGITS.cumsum(axis=0), rtol=1e-6)
    address = tensor.data
    assert address in DRIVER.memory
    del capsule
    synchronize()
    assert address not in DRIVER.memory


def test_the_default_stream_is_named_so_that_no_setting_makes_it_the_threads_own():
    build(SCAN)(LOGITS[:1])
    assert [launch.stream for launch in DRIVER.launches] == [1]


def test_an_output_names_a_stream_that_outlives_the_calls_and_goes_with_it():
    stream = DRIVER.new_stream()
    y = build(SCAN)(Interface(on_device(LOGITS), stream))
    DRIVER.cuStreamDestroy(stream)
    named = y.__cuda_array_interface__["stream"]
    assert named in DRIVER.objects
    DRIVER.drain(named)
    assert_allclose(read(y), LOGITS.cumsum(axis=0), rtol=1e-6)
    z = build(SCAN)(y)
    assert_allclose(np.from_dlpack(z, device="cpu"), LOGITS.cumsum(axis=0).cumsum(axis=0), rtol=1e-6)
    del y
    synchronize()
    assert named not in DRIVER.objects


def test_an_output_is_copied_to_the_host_on_request_and_if_empty_has_no_address(option):
    y = build(SCAN, option)(*given(LOGITS))
    assert_allclose(np.from_dlpack(y, device="cpu"), LOGITS.cumsum(axis=0), rtol=1e-6)
    capsule = y.__dlpack__(dl_device=(1, 0), max_version=(1, 0))
    assert not open_capsule(capsule)[1]  # It is marked as a copy.
    with pytest.raises(BufferError, match="shared where it is"):
        np.from_dlpack(y, device="cpu", copy=False)
    empty = build(SCAN, option)(*given(LOGITS[:0]))
    assert np.from_dlpack(empty, device="cpu").shape == (0, 70)
    capsule = empty.__dlpack__()
    assert open_capsule(capsule)[0].data == 0


@pytest.mark.parametrize("own_stream", [False, True])
def test_an_output_is_freed_after_another_librarys_work_without_a_wait(own_stream):
    (x,), consumer, alive = given(LOGITS), DRIVER.new_stream(), []
    y = build(SCAN)(Interface(x.array, DRIVER.new_stream()) if own_stream else x)
    address, stream = y.__cuda_array_interface__["data"][0], y.stream
    synchronize()
    DRIVER.enqueue(consumer, lambda: alive.append(address in DRIVER.memory))
    waits = DRIVER.waits
    del y
    assert DRIVER.waits == waits and not alive
    DRIVER.drain(stream)
    assert alive == [True] and address not in DRIVER.memory


def test_outputs_and_workspaces_come_from_a_pool_that_keeps_a_part_of_the_memory():
    _, gradient = build(LOSS)(*given(LOGITS, LABELS), 2.0)
    addresses = gradient.__cuda_array_interface__["data"][0], DRIVER.launches[0].slots[3]
    assert [DRIVER.memory[address].pool.threshold for address in addresses] == [CAPACITY // 16] * 2


def test_managed_memory_goes_to_the_gpu_of_the_other_arrays():
    labels = Exporter(on_device(LABELS, device=None), device=(13, 0))
    results = build(LOSS)(Interface(on_device(LOGITS, device=1)), labels, 2.0)
    synchronize()
    check_loss(results)


def test_an_array_without_memory_is_refused(monkeypatch):
    null = Interface(on_device(LOGITS))
    null.__cuda_array_interface__["data"] = (0, False)
    freed = install_torch(monkeypatch, 0)(LOGITS).clone()[1:]
    freed.untyped_storage().resize_(0)
    for x in null, freed:
        with pytest.raises(DTypeError, match=r"'x' cannot be read.* no memory"):
            build(SCAN)(x)


def test_a_captured_call_neither_waits_nor_asks_and_its_graph_outlives_the_kernel(monkeypatch):
    stream = DRIVER.new_stream()
    tensor = install_torch(monkeypatch, stream)
    logits, labels = tensor(np.zeros((70, 5), np.float32)).T, tensor(LABELS)
    dropped = new_copy(build(SCAN))
    gc.collect()
    dropped(*given(LOGITS, LOGITS))  # Its arrays are held until an event.
    # With checks of its own, so that its first call needs a new error slot.
    sites = tuple(site._replace(location="captured.py:1") for site in LOSS.signature.sites)
    kernel = new_copy(build(LOSS._replace(signature=LOSS.signature._replace(sites=sites))))
    with DRIVER.capture(stream) as graph:
        results = kernel(logits, labels, 2.0)
        with pytest.raises(TargetError, match="captured into a graph, so argument 'labels' must be"):
            kernel(logits, LABELS, 2.0)
        del dropped, kernel
        gc.collect()
    assert DRIVER.capture_mode == 0
    synchronize()
    for values in LOGITS, 2 * LOGITS:
        logits.numpy()[...] = values
        for work in graph:
            work()
        check_loss(results, values, read=lambda result: result.numpy())


def test_a_gpu_without_memory_pools_still_gets_a_workspace_and_frees_after_all_work(monkeypatch):
    monkeypatch.setattr(DRIVER, "freeing_waits", False)
    monkeypatch.setattr(DRIVER, "has_pools", False)
    monkeypatch.setitem(LAUNCHERS, ("cuda-bindings", 0), None)
    del LAUNCHERS["cuda-bindings", 0]
    results = build(LOSS)(*given(LOGITS, LABELS), 2.0)
    synchronize()
    check_loss(results)
    address, alive = results[1].__cuda_array_interface__["data"][0], []
    DRIVER.enqueue(DRIVER.new_stream(), lambda: alive.append(address in DRIVER.memory))
    del results
    assert alive == [True] and address not in DRIVER.memory


def test_torch_tensors_stay_on_their_stream_and_in_their_allocator(monkeypatch):
    stream = DRIVER.new_stream()
    tensor = install_torch(monkeypatch, stream)
    kernel, logits, labels = build(LOSS), tensor(LOGITS.T.copy()).T, tensor(LABELS)
    kernel(logits, labels, 1.0)
    gc.collect()
    before = DRIVER.waits, DRIVER.calls["cuMemAlloc"], DRIVER.calls["cuMemAllocFromPoolAsync"]
    results = kernel(logits, labels, 2.0)
    assert (DRIVER.waits, DRIVER.calls["cuMemAlloc"], DRIVER.calls["cuMemAllocFromPoolAsync"]) == before
    DRIVER.drain(stream)
    check_loss(results, read=lambda result: result.numpy())
    assert {launch.stream for launch in DRIVER.launches} == {stream}

    donated = tensor(LOGITS)
    assert build(DONATING_LOSS)(donated, labels, 2.0)[1] is donated
    assert donated._version == 1
    with pytest.raises(TargetError, match="make that stream current in PyTorch"), use_stream(0):
        kernel(logits, labels, 2.0)


@pytest.fixture
def stream():
    return DRIVER.new_stream()


@pytest.fixture(params=["torch", "cupy"])
def array(request, monkeypatch, stream):
    """Copies a NumPy array to the device, as one of a library that has a current stream."""
    if request.param == "torch":
        return install_torch(monkeypatch, stream)
    kind = install_cupy(monkeypatch, stream)
    return lambda values, offset=0: kind(on_device(values, offset=offset))


@pytest.fixture
def tensor(monkeypatch, stream, tmp_path):
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path))  # The fake knows only what this process compiled.
    return install_torch(monkeypatch, stream)


def values_of(array):
    return array.array if isinstance(array, Interface) else array.detach().numpy()


def test_a_repeated_call_is_not_checked_again_and_has_its_own_arguments(array, stream, monkeypatch):
    kernel = new_copy(build(LOSS))
    cases = [(LOGITS * k, np.roll(LABELS, k), 0.5 * k) for k in (1, 2, 3)]
    inputs = [(array(logits), array(labels), scale) for logits, labels, scale in cases]
    outputs = [(array(LOGITS[0, 0, ...]), array(LOGITS)) for _ in cases]
    allocated = [kernel(*inputs[0])]
    kernel(*inputs[0], *outputs[0])
    monkeypatch.setattr(call, "place", None)
    for each, given_outputs in zip(inputs[1:], outputs[1:], strict=True):
        allocated.append(kernel(*each))
        assert kernel(*each, *given_outputs)[1] is given_outputs[1]
    DRIVER.drain(stream)
    for results, case in zip(allocated + outputs, cases * 2, strict=True):
        check_loss(results, *case, read=values_of)


def test_a_repeated_call_notices_every_change(array, stream):
    kernel, logits, labels = new_copy(build(LOSS)), array(LOGITS), array(LABELS)
    loss, gradient = kernel(logits, labels, 2.0)
    kernel(logits, labels, 2.0, loss, gradient)
    shifted, other = array(LOGITS, offset=4), loss_inputs(3, 9)
    moved, resized = kernel(shifted, labels, 2.0), kernel(*(kept := [*map(array, other)]), 2.0)
    whole = [kernel(logits, labels, scale) for scale in (3, 4, 3)]
    DRIVER.drain(stream)
    check_loss(moved, read=values_of)
    check_loss(resized, *map(values_of, kept), read=values_of)
    for results, scale in zip(whole, (3, 4, 3), strict=True):
        check_loss(results, scale=scale, read=values_of)
    assert all(launch.slots[0] % 16 == 0 for launch in DRIVER.launches if launch.kernel == "rows")
    with pytest.raises(ShapeError, match="overlaps argument 'logits'"):
        kernel(logits, labels, 2.0, loss, logits)
    with pytest.raises(DTypeError, match="must be float32"):
        kernel(array(LOGITS.astype(np.float64)), labels, 2.0)
    with pytest.raises(TargetError, match="make that stream current"), use_stream(0):
        kernel(logits, labels, 2.0)
    kernel(logits, array(LABELS + 70), 2.0)
    DRIVER.drain(stream)
    with pytest.raises(BoundsError, match="An earlier call"):
        kernel(logits, labels, 2.0)


def test_a_repeated_call_follows_pytorchs_stream_strides_and_storage(tensor, monkeypatch):
    kernel, square = new_copy(build(SCAN)), LOGITS[:4, :4].copy()
    kernel(x := tensor(square))
    monkeypatch.setattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", lambda device: 0)
    DRIVER.launches.clear()
    results = kernel(x), kernel(x.T)
    assert {launch.stream for launch in DRIVER.launches} == {1}
    synchronize()
    assert_allclose([*map(values_of, results)], [square.cumsum(0), square.T.cumsum(0)], rtol=1e-6)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(DTypeError, match="no memory"):
        kernel(freed)


def test_a_tensor_that_stands_for_a_number_is_read_at_each_call(tensor):
    kernel, logits, labels = new_copy(build(LOSS)), tensor(LOGITS), tensor(LABELS)
    for scale in 2.0, 3.0:
        results = kernel(logits, labels, tensor(np.array(scale)))
        synchronize()
        check_loss(results, scale=scale, read=values_of)


def test_a_repeated_call_donates_and_counts_its_writes(tensor):
    kernel, labels = new_copy(build(DONATING_LOSS)), tensor(LABELS)
    for _ in range(2):
        in_place = kernel(logits := tensor(LOGITS), labels, 2.0)
        elsewhere = kernel(kept := tensor(LOGITS), labels, 2.0, None, tensor(0 * LOGITS))
        synchronize()
        assert in_place[1] is logits
        assert (logits._version, elsewhere[1]._version, kept._version) == (1, 1, 0)
        check_loss(in_place, read=values_of)
        check_loss(elsewhere, read=values_of)


def test_a_repeated_call_that_is_captured_keeps_its_code_loaded(tensor, stream):
    kernel, x = new_copy(build(SCAN)), tensor(LOGITS)
    kernel(x)
    with DRIVER.capture(stream) as graph:
        y = kernel(x)
    del kernel
    gc.collect()
    synchronize()
    for work in graph:
        work()
    assert_allclose(values_of(y), LOGITS.cumsum(axis=0), rtol=1e-6)


def test_threads_that_repeat_a_call_do_not_share_its_arguments(tensor):
    kernel, inputs = build(SCAN), [tensor(LOGITS[:, :8] + k) for k in range(24)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(kernel, inputs))
    finally:
        sys.setswitchinterval(interval)
    synchronize()
    for x, y in zip(inputs, results, strict=True):
        assert_allclose(values_of(y), values_of(x).cumsum(axis=0), rtol=1e-6)


def test_a_repeated_jitted_call_tells_its_options_apart_and_checks_their_limits(tensor, monkeypatch):
    def function(x, times=1, *, delta=1.0, sign=1.0):
        return {"loss": te.nn.huber_loss(x * times, 0 * x, "sum", delta), "sign": "-" if sign < 0 else "+"}

    step, x = te.jit(function, static_argnames="sign"), tensor(np.full(8, 4, np.float32))
    cases = [
        ({"times": 1}, 28, "+"),
        ({"times": 2}, 60, "+"),
        ({"delta": 2.0}, 48, "+"),
        ({"delta": 3.0}, 60, "+"),
        ({"sign": 3.0}, 28, "+"),
        ({"sign": -1.0}, 28, "-"),
    ]
    for _ in range(2):
        for options, loss, sign in cases:
            result = step(x, **options)
            synchronize()
            assert (result["loss"].item(), result["sign"]) == (loss, sign)
        monkeypatch.setattr(step._convention, "sort", None)
    for _ in range(2):
        with pytest.raises(ShapeError, match="delta must be"):
            step(x, delta=-1.0)


def typed(tensor, values, dtype, offset=0):
    """Return a PyTorch tensor on the device that starts ``offset`` elements past an aligned address."""
    result = tensor(np.zeros(values.numel() * dtype.itemsize or 8, np.uint8), offset * dtype.itemsize)
    return result.view(dtype)[: values.numel()].view(values.shape).copy_(values)


@pytest.mark.parametrize(
    ("name", "factor_name"),
    [
        *((name, name) for name in ("float16", "bfloat16", "float32", "float64")),
        ("bfloat16", "float32"),
        ("float32", "float64"),
        ("float64", "float16"),
    ],
)
def test_scaling_rounds_as_pytorch_does_at_any_length_and_alignment(tensor, stream, name, factor_name):
    import torch

    dtype, factor = getattr(torch, name), torch.tensor(-0.3, dtype=getattr(torch, factor_name))
    past_the_grid = 2 * 4 * 256 * 4 * 16 // dtype.itemsize + 1003
    cases = [(0, 0), (1, 0), (1, 1), (3, 1), (8, 0), (21, 3), (past_the_grid, 1)]
    values = [torch.randn(length).to(dtype) for length, _ in cases]
    arrays = [typed(tensor, each, dtype, offset) for each, (_, offset) in zip(values, cases, strict=True)]
    scale_in_place(arrays, typed(tensor, factor, factor.dtype))
    DRIVER.drain(stream)
    for array, each in zip(arrays, values, strict=True):
        assert torch.equal(array, each.mul_(factor))


def test_scaling_is_captured_and_touches_nothing_when_the_factor_is_one(tensor, stream):
    array, factor = tensor(np.ones(100, np.float16)), tensor(np.array(1.0))
    with DRIVER.capture(stream) as graph:
        scale_in_place([array], factor)
    allocation = DRIVER.memory.pop(array.data_ptr())  # Any access is now a fault.
    graph[0]()
    DRIVER.memory[array.data_ptr()] = allocation
    factor.fill_(3)
    graph[0]()
    assert (values_of(array) == 3).all()


def test_backward_scales_on_the_device_without_a_wait(tensor, stream, monkeypatch):
    import torch

    import tedsl.torch as T
    from tedsl.torch import _dispatch

    logits, labels = tensor(LOGITS).requires_grad_(), tensor(LABELS)
    monkeypatch.setattr(_dispatch, "PLAIN", (type(logits),))
    loss = T.cross_entropy(logits, labels)
    waits = DRIVER.waits
    (gradient,) = torch.autograd.grad(loss, logits, tensor(np.array(3, np.float32)))
    assert DRIVER.waits == waits and DRIVER.launches[-1].kernel == "scale"
    DRIVER.drain(stream)
    assert_allclose(values_of(gradient), expected_loss(LOGITS, LABELS, 3.0)[1], rtol=1e-5, atol=1e-7)


def test_cupy_arrays_stay_on_their_stream(monkeypatch):
    stream = DRIVER.new_stream()
    array = install_cupy(monkeypatch, stream)
    results = build(LOSS)(array(on_device(LOGITS)), array(on_device(LABELS)), 2.0)
    DRIVER.drain(stream)
    check_loss(results)
    assert isinstance(results[1], array)


def test_pycuda_refuses_a_foreign_stream():
    with pytest.raises(TargetError, match="another library's stream"), use_stream(DRIVER.new_stream()):
        build(SCAN, "-launcher=pycuda")(LOGITS)


def test_pycuda_follows_a_foreign_stream_without_blocking():
    kernel, stream, x = build(SCAN, "-launcher=pycuda"), DRIVER.new_stream(), on_device(LOGITS * 0)
    (y,) = given(LOGITS)
    kernel(Interface(x), y)
    gc.collect()
    DRIVER.enqueue(stream, lambda: np.copyto(x, LOGITS))
    waits = DRIVER.waits
    with use_stream(0):
        kernel(Interface(x, stream), y)
    assert DRIVER.waits == waits
    DRIVER.drain(stream)
    assert_allclose(y.array, LOGITS.cumsum(axis=0), rtol=1e-6)


def test_pycuda_leaves_another_librarys_choice_of_device_as_it_was():
    from pycuda import driver

    context = driver.Device(0).make_context()
    try:
        DRIVER.cuCtxSetCurrent(DRIVER.primaries[1])  # As torch.cuda.set_device(1) does.
        y = build(SCAN, "-launcher=pycuda")(LOGITS)
        assert DRIVER.stack == [DRIVER.primaries[1]]
        assert_allclose(y, LOGITS.cumsum(axis=0), rtol=1e-6)
    finally:
        context.detach()


def test_a_generated_loss_and_gradient_run_on_pycuda_arrays(tmp_path, monkeypatch):
    from pycuda import driver, gpuarray

    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path))
    step = te.jit(te.value_and_grad(te.nn.softmax_cross_entropy), target="cuda")
    context = driver.Device(0).make_context()
    try:
        results = step(gpuarray.to_gpu(LOGITS), gpuarray.to_gpu(LABELS))
        check_loss(results, scale=1.0, read=gpuarray.GPUArray.get)
        del results, step
    finally:
        context.pop()
        context.detach()


def test_pycuda_arrays_run_in_their_context_and_on_their_streams():
    from pycuda import driver, gpuarray

    for _ in range(2):  # The second context gets the handle of the first.
        context = driver.Device(0).make_context()
        try:
            logits, labels = gpuarray.to_gpu(LOGITS), gpuarray.to_gpu(LABELS)
            results = build(LOSS)(logits, labels, 2.0)
            assert all(isinstance(result, gpuarray.GPUArray) for result in results)
            check_loss(results, read=lambda result: result.get())

            streams, pending = [driver.Stream(), driver.Stream()], []
            for stream in streams:
                with use_stream(stream):
                    pending.append(build(LOSS)(logits, labels, 2.0))
            first, _, second, _ = DRIVER.launches[-4:]
            assert [first.stream, second.stream] == [stream.handle for stream in streams]
            assert first.slots[3] != second.slots[3]  # Their workspaces.
            streams[1].synchronize()
            check_loss(pending[1])
            with pytest.raises(TargetError, match="primary"):
                build(LOSS, "-launcher=cuda-bindings")(logits, labels, 2.0)
            synchronize()
            del logits, labels, results, pending, streams, stream
        finally:
            context.detach()
    synchronize()


MAIN = r"""
#include "my-loss.h"
#include "scan.h"
#include "reverse.h"
#define TRY(call) do { CUresult status = (call); if (status) return status; } while (0)
int run(float *x, int64_t *labels, float *loss, float *gradient, float *sums, float *reversed,
        tedsl_error *error) {
    CUcontext context;
    CUdeviceptr workspace;
    my_loss_kernel a;
    scan_kernel b;
    reverse_kernel c;
    TRY(cuDevicePrimaryCtxRetain(&context, 0));
    TRY(cuCtxPushCurrent(context));
    TRY(my_loss_load(&a));
    TRY(scan_load(&b));
    TRY(reverse_load(&c));
    TRY(cuMemAlloc(&workspace, my_loss_workspace_bytes(5, 3200)));
    TRY(my_loss_launch(&a, 0, x, labels, 2.0, loss, gradient, 5, 3200, (void *)workspace, error));
    TRY(scan_launch(&b, 0, x, sums, 5, 3200, NULL, NULL));
    TRY(scan_launch(&b, 0, x, sums, 5, 0, NULL, NULL));
    TRY(reverse_launch(&c, 0, x, reversed, 4000, NULL, NULL));
    if (scan_launch(&b, 0, x + 1, sums, 5, 3200, NULL, NULL) != CUDA_ERROR_INVALID_VALUE) return -1;
    TRY(cuCtxSynchronize());
    return cuCtxPopCurrent(&context);
}
"""


def test_a_c_program_runs_exported_kernels(tmp_path):
    for program, name in ((LOSS, "my-loss"), (SCAN, "scan"), (REVERSE, "reverse")):
        paths = build(program).export(tmp_path / f"{name}.cu")
        assert Path(paths[0]).read_text() == program.source
    (tmp_path / "main.c").write_text(MAIN)
    headers = next(
        Path(importlib.util.find_spec("nvidia").submodule_search_locations[0]).glob("*/include/cuda.h")
    ).parent
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-isystem", headers]
    subprocess.run(["gcc", *flags, *tmp_path.glob("*.c"), "-o", tmp_path / "main.so"], check=True)

    logits, labels = loss_inputs(5, 3200)
    made = SimpleNamespace(loss=np.float32(0), gradient=logits * 0, sums=logits * 0, reversed=logits * 0)
    arrays = [
        on_device(np.asarray(each)) for each in (logits, labels, *vars(made).values(), np.zeros(19, int))
    ]
    status = ctypes.CDLL(tmp_path / "main.so").run(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
    assert status == 0
    check_loss(arrays[2:4], logits, labels, read=np.asarray)
    assert_allclose(arrays[4], logits.cumsum(axis=0), rtol=1e-6)
    assert_array_equal(arrays[5].reshape(-1, 4), logits.reshape(-1, 4)[::-1])
    assert not arrays[6].any()


def test_a_slice_on_the_gpu_is_read_with_no_copy(monkeypatch):
    whole = np.arange(40 * 600, dtype=np.float32).reshape(40, 600)
    tensor, step = install_torch(monkeypatch, DRIVER.new_stream())(whole), te.jit(lambda x: -x)
    for rows, columns in (slice(None), slice(1, None)), (slice(2, None), slice(-1)):
        result = step(tensor[rows, columns])
        synchronize()
        assert_array_equal(result.numpy(), -whole[rows, columns])
    assert len(DRIVER.launches) == 2
