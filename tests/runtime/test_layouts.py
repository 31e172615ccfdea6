import numpy as np
import pytest

from tedsl.runtime.layouts import storage_of


def random_view(numbers):
    whole = np.arange(np.prod(shape := numbers.integers(1, 9, numbers.integers(1, 5)))).reshape(shape)
    view = whole.transpose(numbers.permutation(whole.ndim))
    cuts = [sorted(numbers.integers(0, n, 2)) for n in view.shape]
    view = view[tuple(slice(low, high + 1, numbers.choice([1, 1, 2, 3])) for low, high in cuts)]
    view = np.flip(view, [k for k in range(view.ndim) if numbers.random() < 0.2])
    view = np.expand_dims(view, axis := numbers.integers(view.ndim + 1))
    return whole, np.broadcast_to(view, [3 if k == axis else n for k, n in enumerate(view.shape)])


def read(storage, axes, shape):
    indices = np.indices(shape)
    positions = [
        offset if axis is None else offset + abs(step) * np.flip(indices[axis], [axis] * (step < 0))
        for axis, step, _, offset in axes
    ]
    return np.broadcast_to(storage[tuple(positions)], shape)


def test_a_view_is_a_slice_of_a_contiguous_array_inside_its_allocation():
    numbers = np.random.default_rng(0)
    for _ in range(1000):
        whole, view = random_view(numbers)
        storage, axes = storage_of(view)
        assert storage.flags.c_contiguous
        assert whole.ctypes.data <= storage.ctypes.data <= whole.ctypes.data + whole.nbytes - storage.nbytes
        assert np.array_equal(read(storage, axes, view.shape), view)


@pytest.mark.parametrize(
    "view",
    [
        np.lib.stride_tricks.sliding_window_view(np.arange(9.0), 3),
        np.zeros(8, [("a", "f4"), ("b", "u1")])["a"],
        np.zeros((4, 4), ">f4")[:, :2],
    ],
    ids=["overlapping", "unaligned", "byte-swapped"],
)
def test_what_is_no_such_slice_is_left_to_be_copied(view):
    assert storage_of(view) is None
