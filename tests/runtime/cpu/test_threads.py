import concurrent.futures

import numpy as np
import pytest

import tedsl as te
from tests.runtime.probes import visit, workspace_address
from tests.runtime.processes import run_python

# Other tests import PyTorch, which moves this process to its threads; a new process has our own.
PRELUDE = """
import os, sys, threading, time, warnings
import numpy as np
import tedsl as te
from tedsl.runtime.cpu.threads import pool_name
from tests.runtime.probes import visit
warnings.simplefilter("ignore")
kernel = visit()

def workers(n=64, delay=0):
    visits, worker = np.zeros((2, n), np.int32)
    kernel(delay, visits, worker)
    assert (visits == 1).all()
    return set(worker.tolist())

def shares_work():
    return any(len(workers(64, 200_000)) > 1 for _ in range(500))

def in_child(test):
    child = os.fork()
    if not child:
        os._exit(0 if test() else 1)
    return os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture(autouse=True)
def default_threads():
    yield
    te.set_num_threads(None)


def test_our_pool_covers_each_iteration_once_sleeps_forks_and_lets_the_process_end():
    code = """
for count in 1, 2, 3, 7:
    te.set_num_threads(count)
    for n in 1, 2, 5, 64, 1001:
        assert all(workers(n) <= set(range(min(count, n))) for _ in range(20))
te.set_num_threads(3)
assert pool_name() == "tedsl" and shares_work()

time.sleep(0.05)
before = time.process_time()
time.sleep(0.1)
assert time.process_time() - before < 0.02, "idle threads must sleep"
assert shares_work()

def call_for_ever():
    while True:
        workers(64, 1000)

for _ in range(4):
    threading.Thread(target=call_for_ever, daemon=True).start()
assert all(in_child(lambda: shares_work() and in_child(shares_work)) for _ in range(3))
print("done")
"""
    assert run_python(PRELUDE + code) == "done"


def test_with_pytorch_kernels_use_its_threads_and_children_of_forks_do_not():
    pytest.importorskip("torch")
    code = """
import torch
torch.set_num_threads(2)
torch.ones(10**6).exp()
if not in_child(lambda: shares_work() and pool_name() == "tedsl"):
    sys.exit("a child that first meets the runtime after the fork")
threads = len(os.listdir("/proc/self/task"))
assert shares_work() and pool_name() == "openmp" and len(os.listdir("/proc/self/task")) == threads
assert in_child(lambda: shares_work() and pool_name() == "tedsl")
del os.environ["TEDSL_NUM_THREADS"]
te.set_num_threads(None)
torch.set_num_threads(1)
print(te.get_num_threads(), workers(64, 100_000))
"""
    assert run_python(PRELUDE + code, TEDSL_NUM_THREADS="2") == "1 {0}"


def test_a_fork_that_came_before_the_import_is_noticed():
    code = """
    import os
    child = os.fork()
    if child:
        os.waitpid(child, 0)
    from tedsl.runtime.cpu.threads import _was_forked
    print(_was_forked(), flush=True)
    """
    assert run_python(code).split() == ["True", "False"]


def test_32_threads_call_one_kernel_at_once():
    kernel = visit()

    def call(n):
        visits, worker = np.zeros((2, n), np.int32)
        for _ in range(20):
            kernel(100, visits, worker)
        return set(visits.tolist())

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        assert list(pool.map(call, range(100, 164))) == [{20}] * 64


def test_the_thread_count_comes_from_the_call_then_the_environment_then_the_cores(monkeypatch):
    monkeypatch.setenv("TEDSL_NUM_THREADS", "5")
    te.set_num_threads(3)
    assert te.get_num_threads() == 3
    te.set_num_threads(None)
    assert te.get_num_threads() == 5
    monkeypatch.setenv("TEDSL_NUM_THREADS", "many")
    with pytest.raises(te.ShapeError, match=r"TEDSL_NUM_THREADS must be .* not 'many'"):
        te.set_num_threads(None)
    monkeypatch.delenv("TEDSL_NUM_THREADS")
    monkeypatch.setattr("tedsl.runtime.cpu.cores.cpu_quota", lambda: 1.2)
    assert te.get_num_threads() == 1
    monkeypatch.undo()


@pytest.mark.parametrize("count", [0, -1, 10**6, 2.0, "2", True])
def test_a_bad_thread_count_changes_nothing(count):
    te.set_num_threads(3)
    with pytest.raises(te.TedslError, match="threads"):
        te.set_num_threads(count)
    assert te.get_num_threads() == 3


def test_workspace_is_aligned_and_is_reused_without_page_faults():
    resource = pytest.importorskip("resource")
    kernel, address = workspace_address(), np.zeros(1, np.int64)
    first = kernel(40 << 20, address)[0]
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert first % 64 == 0 and all(kernel(40 << 20, address)[0] == first for _ in range(10))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 100


@pytest.mark.parametrize("size", [2**47, 2**62, -1])
def test_a_failed_workspace_allocation_is_an_error_and_writes_nothing(size):
    kernel, address = workspace_address(), np.zeros(1, np.int64)
    with pytest.raises(MemoryError, match="bytes of workspace") as caught:
        kernel(size, address)
    assert isinstance(caught.value, te.TedslError) and address[0] == 0
    assert kernel(64, address)[0] != 0
