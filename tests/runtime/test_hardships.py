"""Real signals, permissions and limits, each in a process of the test's own."""

import sys
import tempfile
import textwrap

import pytest

from tests.runtime.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and limits")

PRELUDE = """
import os, signal, sys, time, warnings
import numpy as np
import tedsl as te

warnings.filterwarnings("ignore", ".*fork")
cache = os.environ["TEDSL_CACHE_DIR"]
# A shell leaves SIGINT ignored in what it runs in the background.
signal.signal(signal.SIGINT, signal.default_int_handler)

def compile_and_check(k):
    x = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
    expected = np.exp(k * x) / np.exp(k * x).sum(1, keepdims=True)
    np.testing.assert_allclose(te.jit(lambda x: te.ops.softmax(k * x))(x), expected, rtol=1e-5)

def entries():
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(cache) for name in names]
    return {path: os.stat(path).st_ino for path in paths}
"""


def run(code, folder):
    return run_python(PRELUDE + textwrap.dedent(code), TEDSL_CACHE_DIR=str(folder))


def test_a_cache_that_cannot_be_written_or_even_read_costs_only_a_compilation():
    code = """
    compile_and_check(2)  # This also imports the compiler, which another user may be unable to read.
    before, folders = entries(), [folder for folder, _, _ in os.walk(cache)]
    for mode in 0o555, 0:
        for folder in reversed(folders):
            os.chmod(folder, mode)
        if not os.fork():
            if os.getuid() == 0:
                try:
                    os.setuid(65534)
                except OSError:
                    os._exit(77)
            if os.access(cache, os.W_OK):
                os._exit(77)
            compile_and_check(2)
            compile_and_check(3)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        for folder in folders:
            os.chmod(folder, 0o700)
    assert entries() == before
    """
    with tempfile.TemporaryDirectory() as folder:  # Only its owner can reach pytest's own folder.
        statuses = run(code, folder).split()
    if "77" in statuses:
        pytest.skip("this process cannot give up its right to write")
    assert statuses == ["0", "0"]


def test_writes_that_fail_part_way_leave_the_cache_and_an_earlier_export_whole(tmp_path):
    code = """
    import errno, resource
    compile_and_check(2)
    x = te.placeholder((5,), name="x")
    kernel, path = te.jit(lambda x: x + 1).program(x).build(), os.path.join(cache, "kernel.tedsl")
    kernel.export(path)
    before, (usual, most) = entries(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in 0, 20, 500:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most))
        compile_and_check(3)
        try:
            kernel.export(path)
        except OSError as error:
            print(errno.errorcode[error.errno], error.filename == path)
        assert entries() == before
    resource.setrlimit(resource.RLIMIT_FSIZE, (usual, most))
    assert te.load(path)(np.ones(5, np.float32)).tolist() == [2] * 5
    compile_and_check(3)
    print(len(entries()) - len(before))
    """
    assert run(code, tmp_path).split() == ["EFBIG", "True"] * 3 + ["1"]


@pytest.mark.parametrize("moments", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_ctrl_c_during_the_first_compilation_leaves_the_process_able_to_compile(tmp_path, moments):
    code = """
    def attempt(name, delay):
        '''In a process that has yet to import the compiler. Exit with 1 if the signal came in time.'''
        (ready, set_ready), (sent, set_sent) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            os.environ["TEDSL_CACHE_DIR"], in_time = os.path.join(cache, name), True
            try:
                os.write(set_ready, b".")
                compile_and_check(2)
                in_time = False
                os.read(sent, 1)
            except KeyboardInterrupt:
                pass
            try:
                compile_and_check(2)
                compile_and_check(3)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(2)
            os._exit(in_time)
        os.read(ready, 1)
        if delay is not None:
            time.sleep(delay)
            os.kill(child, signal.SIGINT)
        os.write(set_sent, b".")
        status = os.waitstatus_to_exitcode(os.wait()[1])
        assert status in (0, 1), status
        return status

    start = time.perf_counter()
    attempt("whole", None)
    span = time.perf_counter() - start
    print(sum(attempt(str(k), span * (k / MOMENTS) ** 2) for k in range(MOMENTS)))
    assert not [path for path in entries() if path.endswith(".partial")]
    """
    assert int(run(code.replace("MOMENTS", str(moments)), tmp_path)) > 0


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_line_of_llvmlite_is_raised_and_leaves_no_lock_or_freed_object(tmp_path, stride):
    code = """
    import concurrent.futures, gc
    from tedsl.codegen.llvm.abi import HostProgram
    from tedsl.driver.packaging import package

    program, target = HostProgram(None, "define void @f() { ret void }"), te.parse_target("llvm")
    expected, pool = package(program, target).files, concurrent.futures.ThreadPoolExecutor(1)

    def lines_run(stop_at):
        lines = 0
        def count(frame, event, _):
            nonlocal lines
            if frame.f_globals["__name__"].startswith("llvmlite"):
                lines += 1
                if lines == stop_at:
                    signal.raise_signal(signal.SIGINT)
                return count
        sys.settrace(count)
        try:
            package(program, target)
        finally:
            sys.settrace(None)
        return lines

    for line in range(1, total := lines_run(None), STRIDE):
        try:
            lines_run(line)
            sys.exit(f"the signal at line {line} was lost")
        except KeyboardInterrupt:
            pass
        # From another thread, which a lock that was left held would block.
        if not concurrent.futures.wait([again := pool.submit(package, program, target)], 60).done:
            os._exit(1)
        assert again.result().files == expected
    gc.collect()
    compile_and_check(2)
    print(total)
    """
    assert int(run(code.replace("STRIDE", str(stride)), tmp_path)) > 100
