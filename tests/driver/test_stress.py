import concurrent.futures
import gc
import multiprocessing
import operator
import sys
import threading

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.ir.cached import cached_property
from tests.runtime.processes import resident_bytes, run_python


def row_sums():
    x = te.placeholder((te.var("n"), 300), name="x")
    k = te.reduce_axis((0, 300))
    y = te.compute(x.shape[:1], lambda i: te.sum(x[i, k], axis=k), name="y")
    schedule = te.create_schedule(y.op)
    schedule[y].parallel(y.op.axis[0])
    return te.build(schedule, [x, y])


def test_32_threads_compile_and_call_at_once():
    shared = te.jit(lambda x, k: x + k)
    barrier = threading.Barrier(32)

    def work(number):
        x, own = np.full(50, number, np.int32), te.jit(lambda x: x * (number % 4 + 2))
        barrier.wait()
        return {(int(shared(x, number % 3)[7]), int(own(x)[7])) for _ in range(20)}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            results = list(pool.map(work, range(32)))
    finally:
        sys.setswitchinterval(interval)
    assert results == [{(k + k % 3, k * (k % 4 + 2))} for k in range(32)]
    assert shared.compile_count <= 3


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_kernel_runs_in_child_processes_after_the_pool_has_run(method):
    kernel, ones = row_sums(), np.ones((257, 300), np.float32)
    assert kernel(ones).tolist() == [300] * 257
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(operator.call, (kernel, ones)).get(60).tolist() == [300] * 257


def test_a_child_can_compile_what_its_parent_was_compiling_when_it_forked():
    code = """
    import itertools, os, signal, threading, time, warnings
    import numpy as np
    import tedsl as te
    warnings.simplefilter("ignore")
    f, x = te.jit(lambda x, k: x + k), np.zeros(3, np.int32)
    f(x, 0)
    threading.Thread(target=lambda: [f(x, k) for k in itertools.count(1)], daemon=True).start()
    for k in range(1, 5):
        time.sleep(0.007)
        if not os.fork():
            signal.alarm(60)
            os._exit(int(f(x, -k)[0] != -k))
        print(os.wait()[1], flush=True)
    os._exit(0)
    """
    assert run_python(code).split() == ["0"] * 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_fills_a_cached_property_blocks_no_child():
    entered, leave = threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            return entered.is_set() or entered.set() or leave.wait()

    threading.Thread(target=lambda: Slow().value).start()
    entered.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: Slow().value, daemon=True)
    child.start()
    leave.set()
    child.join(30)
    assert child.exitcode == 0


def test_ctrl_c_at_any_stage_of_compiling_leaves_the_function_usable(tmp_path, monkeypatch):
    def attempt(number, stop_at):
        """Interrupt at a Python call, as the signal would, and return the calls that were made."""
        f, x, calls = te.jit(lambda x: x + number), np.zeros(3, np.int32), 0

        def interrupt(frame, event, _):
            nonlocal calls
            if frame.f_globals["__name__"].startswith("tedsl") and not frame.f_code.co_flags & 0x20:
                calls += 1
                if calls == stop_at:
                    raise KeyboardInterrupt

        previous = sys.gettrace()
        sys.settrace(interrupt)
        try:
            f(x)
        except KeyboardInterrupt:
            stopped.append(number)
        finally:
            sys.settrace(previous)
        # From another thread, which a lock that was left held would block.
        assert pool.submit(f, x).result(60).tolist() == [number] * 3
        return calls

    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path))
    stopped = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        total = [attempt(number, None) for number in (1, 2)][-1]
        for number in range(3, 15):
            attempt(number, total * (number - 2) // 13)
    assert stopped == list(range(3, 15)) and not list(tmp_path.rglob("*.partial"))


def test_a_workspace_that_cannot_be_had_is_an_error_and_the_kernel_still_works():
    x = te.placeholder((te.var("n"),), name="x")
    cube = te.compute(x.shape * 3, lambda i, j, k: x[i] * x[j] * x[k], name="cube")
    y = te.compute(x.shape, lambda i: cube[i, i, i], name="y")
    kernel = te.build(te.create_schedule(y.op), [x, y])
    for n in 50_000, 2**21, 2**22:  # The last two overflow 64 bits.
        with pytest.raises(te.TedslError, match="workspace"):
            kernel(np.ones(n, np.float32))
    assert kernel(np.array([2, 3], np.float32)).tolist() == [8, 27]


@pytest.mark.slow
def test_a_thousand_builds_leave_memory_flat():
    def build_some(numbers):
        for number in numbers:
            assert te.jit(lambda x, k=number: x + k)(np.zeros(3, np.int32))[0] == number
        gc.collect()
        return resident_bytes()

    before = build_some(range(100))
    assert build_some(range(100, 1100)) - before < 10 << 20


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    x = np.zeros((2**16 + 1, 2**15), np.int8)
    x[-1, -1] = 5
    shifted, total = te.jit(lambda x: (x + 1, ops.sum(x.astype("int64") + 1)))(x)
    assert (shifted[0, 0], shifted[-1, -2], shifted[-1, -1], total) == (1, 1, 6, x.size + 5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_pytorch_data_loader_calls_kernels_in_its_workers():
    torch = pytest.importorskip("torch")
    kernel, ones = row_sums(), torch.ones(257, 300)
    kernel(ones.exp())
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, timeout=60, collate_fn=lambda items: kernel(ones * items[0])
    )
    assert [batch[-1].item() for batch in loader] == [0, 300, 600, 900]
