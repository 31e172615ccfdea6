import tracemalloc

import numpy as np
import pytest

from tedsl.runtime import allocate
from tests.runtime.probes import flip_signs


@pytest.mark.parametrize("rows", [1, 7, 100_000])
def test_outputs_are_aligned_and_distinct_while_they_live(rows):
    flip = flip_signs()
    results = [flip(np.full((rows, 3), k, np.float32)) for k in range(12)]
    assert all(result.ctypes.data % 64 == 0 and result.flags.writeable for result in results)
    assert [result[-1, -1] for result in results] == [-k for k in range(12)]


def test_a_large_output_is_recycled_only_after_its_last_view_is_gone():
    flip, x = flip_signs(), np.ones((700_001, 3), np.float32)
    for _ in range(2):
        result = flip(x)
        address, view = result.ctypes.data, result[5:][:, 1].T
        del result
        other = flip(-x)
        assert other.ctypes.data != address and view[0] == -1
        del view
        assert flip(x).ctypes.data == address


def test_freed_outputs_hold_at_most_a_gibibyte():
    tracemalloc.start()
    try:
        arrays = [allocate.empty((size << 20,), np.dtype("uint8")) for size in (400, 400, 400, 1500, 300, 90)]
        del arrays
        assert 0 < tracemalloc.get_traced_memory()[0] < 1.01 * 2**30
    finally:
        tracemalloc.stop()


def test_an_output_that_no_memory_can_hold_is_a_memory_error():
    with pytest.raises(MemoryError):
        allocate.empty((2**40, 2**40), np.dtype("float32"))
