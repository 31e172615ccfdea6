"""What a worker is given, how it judges results, and how workers take turns."""

import threading

import ml_dtypes
import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.lang.fingerprint import fingerprint
from tedsl.target import parse_target
from tedsl.tuning.agreement import Reference, poisoned
from tedsl.tuning.benchmark_lock import turn
from tedsl.tuning.memory import host_copy, page_offset
from tedsl.tuning.messages import Candidate, Job
from tedsl.tuning.space import Plan
from tedsl.tuning.transport import pack, unpack
from tedsl.tuning.worker import Stand
from tests.runtime.processes import run_python


def deep_chain(x):
    for _ in range(600):
        x = te.compute(x.shape, lambda i, j, x=x: x[i, j] + 1)
    return x


def deep_formula(x):
    def formula(i, j):
        value = x[i, j]
        for _ in range(2000):
            value = value * value + 1
        return value

    return te.compute(x.shape, formula)


def gathered(x):
    return te.gradient(ops.sum(ops.take(x, te.placeholder((9,), "int64"), 0) ** 2), [x])


@pytest.mark.parametrize(
    "function",
    [deep_chain, deep_formula, gathered, lambda x: ops.cumsum(x, 1), lambda x: ops.argmax(x, 1), ops.softmax],
)
def test_a_graph_reaches_a_worker_unchanged(function):
    outputs = function(te.placeholder((te.var("n"), 5), name="x"))
    outputs = outputs if isinstance(outputs, list) else [outputs]
    copies = unpack(pack(outputs, [each.op for each in outputs]))
    assert copies[0] is not outputs[0]
    assert fingerprint(copies) == fingerprint(outputs)


@pytest.mark.parametrize(
    ("expected", "actual", "agrees"),
    [
        ([1000.0, 0.0], [1000.05, 0.01], True),
        ([1000.0, 0.0], [1001.0, 0.0], False),
        ([1e-12, 2e-12], [1e-12, 3e-12], False),
        ([np.nan, np.inf, -np.inf, 1.0], [np.nan, np.inf, -np.inf, 1.00001], True),
        ([np.inf, 1.0], [np.inf, 2.0], False),
        ([np.inf], [3e38], False),
        ([1.0], [np.nan], False),
        ([], [], True),
    ],
)
def test_results_agree_up_to_the_rounding_of_another_order(expected, actual, agrees):
    reference = Reference([np.array(expected, "float32")], ["float32"])
    assert (reference.difference([np.array(actual, "float32")]) is None) == agrees


def test_a_float64_result_is_trusted_only_as_far_as_the_types_that_it_came_from():
    expected, actual = np.array([1.0]), np.array([1 + 1e-6])
    assert Reference([expected], ["float64", "int64"]).difference([actual])
    assert Reference([expected], ["float64", "float16"]).difference([actual]) is None


def test_a_difference_is_placed():
    expected = np.zeros((300, 300), "int64")
    actual = expected.copy()
    actual[299, 7] = 1
    assert Reference([expected], []).difference([actual]).startswith("result 0[299, 7] is 1,")


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16, "int64", "uint8", "bool"])
def test_an_element_that_is_never_written_shows(dtype):
    for value in 0, 1:
        expected = np.array(value, dtype)
        assert Reference([expected], []).difference([poisoned(expected)])


def test_the_workers_copy_is_aligned_as_the_users_array_is():
    array = np.arange(100, dtype="float32")[3:]
    copy = host_copy(array, page_offset(array))
    assert copy.ctypes.data % 4096 == array.ctypes.data % 4096
    np.testing.assert_array_equal(copy, array)


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True), (False, False)])
def test_only_compilers_share_the_machine(first, second):
    entered = threading.Event()

    def enter():
        with turn(alone=second):
            entered.set()

    with turn(alone=first):
        threading.Thread(target=enter).start()
        shares = not (first or second)
        assert entered.wait(30 if shares else 0.1) == shares
    assert entered.wait(30)


def test_a_plan_that_the_verifier_refuses_gives_way_to_the_next():
    x = te.placeholder((8,), name="x")
    y = x * 2
    refused = te.create_schedule(y)
    refused[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
    plans = [Plan.of(each, [x, y], {}) for each in (refused, te.create_schedule(y))]
    alone, with_fallback = (Candidate(str(count), pack(plans[:count], [y.op])) for count in (1, 2))
    stand = Stand()
    stand.open(Job("double", parse_target("llvm"), None, [np.ones(8, "float32")], [0], with_fallback))
    with pytest.raises(te.VerificationError):
        stand.build(alone)
    stand.build(with_fallback)
    assert stand.time(with_fallback.schedule, 0.0) > 0


@pytest.mark.slow
def test_cuda_candidates_go_through_the_driver_on_device_arrays(tmp_path):
    """The driver is the tests' own, whose launches run in the emulator. Its times mean nothing."""
    (tmp_path / "sitecustomize.py").write_text("import tests.runtime.cuda.fake_arrays")
    code = """
        import numpy as np, tedsl as te
        from tedsl.tuning.memory import on_host
        from tests.runtime.cuda.fake_arrays import Interface, on_device

        @te.template
        def double(knobs, x):
            threads = knobs.pick("threads", (32, 64, 2048, 128))
            y = te.compute(x.shape, lambda i: x[i] * (3 if threads == 128 else 2), "y")
            s = te.create_schedule(y)
            for axis, tag in zip(s[y].split(y.op.axis[0], threads), ("blockIdx.x", "threadIdx.x")):
                s[y].bind(axis, te.thread_axis(tag))
            return s

        values = np.arange(8000, dtype="float32")
        x = Interface(on_device(values)[::-2])
        assert (on_host(x) == values[::-2]).all()
        result = te.tune(double, x, trials=4)
        print(sorted((trial.choices["threads"], trial.status) for trial in result.trials))
    """
    assert run_python(code, PYTHONPATH=f"{tmp_path}:.").endswith(
        "[(32, 'ok'), (64, 'ok'), (128, 'wrong'), (2048, 'refused')]"
    )
