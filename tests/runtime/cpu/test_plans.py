import gc
import sys

import numpy as np
import pytest

from tedsl import BoundsError
from tests.runtime.probes import scaled_gather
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
