import gc
import sys
import threading
import time

import numpy as np
import pytest

from tedsl import BoundsError, ShapeError
from tests.runtime.probes import flip_signs, scaled_gather, visit
from tests.runtime.processes import resident_bytes

X, T = np.array([10, 20, 30], np.float32), np.array([2])


def python_frames(call):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(frame.f_code.co_name) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return events[1:]


def test_a_repeated_call_runs_no_python():
    kernel = scaled_gather()
    outputs = kernel(X, T, 1.0)
    kernel(X, T, 1.0, *outputs)
    assert (
        python_frames(lambda: kernel(X, T, 2.0)) == python_frames(lambda: kernel(X, T, 3.0, *outputs)) == []
    )
    assert outputs[0].tolist() == [90]


def test_calls_stay_right_when_there_are_more_shapes_than_plans():
    kernel = scaled_gather()
    for n in [*range(1, 40), *range(40, 0, -1)]:
        assert kernel(X, np.ones(n, np.int64), float(n))[0].tolist() == [20 * n] * n


def test_one_plan_serves_all_sizes_and_still_checks_them():
    kernel, x = flip_signs(), np.arange(300_000 * 3, dtype=np.float32).reshape(-1, 3)
    kernel(x[:2]), kernel(x[:2], np.empty((2, 3), np.float32))
    assert python_frames(lambda: [kernel(x[:5]), kernel(x[:9], x[:9] * 0)]) == []
    for n in 0, 1, 3, 1000, 300_000:
        np.testing.assert_array_equal(kernel(x[:n]), -x[:n])
    with pytest.raises(ShapeError, match="must have shape"):
        kernel(x[:5], np.empty((4, 3), np.float32))
    with pytest.raises(ShapeError, match="overlaps"):
        kernel(x[:5], x[4:9])
    np.testing.assert_array_equal(kernel(x[:5], x[5:10]), -x[:5])


def test_other_python_threads_run_during_a_kernel():
    kernel, (visits, worker) = visit(), np.zeros((2, 200), np.int32)
    kernel(50_000, visits, worker)
    caller = threading.Thread(target=lambda: [kernel(50_000, visits, worker) for _ in range(10)])
    caller.start()
    saw_a_call_half_done = False
    while caller.is_alive():
        saw_a_call_half_done |= len(set(visits.tolist())) > 1
        time.sleep(0)
    assert saw_a_call_half_done


def test_a_million_calls_and_their_errors_leak_nothing():
    kernel, bad = scaled_gather(), T + 1
    outputs = kernel(X, T, 1.0)
    kernel(X, T, 1.0, *outputs)
    watched = [X, T, bad, *outputs, X.dtype, np.dtype("uint8")]
    gc.collect()
    references, before = [sys.getrefcount(each) for each in watched], resident_bytes()
    for _ in range(500):
        for _ in range(1000):
            kernel(X, T, 1.0)
            kernel(X, T, 1.0, *outputs)
        with pytest.raises(BoundsError):
            kernel(X, bad, 1.0)
    gc.collect()
    assert [sys.getrefcount(each) for each in watched] == references
    assert resident_bytes() - before < 4 << 20
