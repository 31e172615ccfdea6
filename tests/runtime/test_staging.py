import numpy as np
import pytest

from tedsl import ShapeError
from tests.runtime.probes import flip_signs

VALUES = np.arange(1, 13, dtype=np.float32).reshape(4, 3)


def unaligned(values):
    array = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


LAYOUTS = {
    "plain": np.copy,
    "transposed": np.asfortranarray,
    "reversed": lambda values: values[::-1].copy()[::-1],
    "strided": lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    "unaligned": unaligned,
    "byte-swapped": lambda values: values.astype(">f4"),
    "subclass": lambda values: values.copy().view(type("Subclass", (np.ndarray,), {})),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_can_be_read_and_written(layout):
    flip = flip_signs()
    flip(VALUES), flip(VALUES, np.empty_like(VALUES))
    for _ in range(2):
        np.testing.assert_array_equal(flip(layout(VALUES)), -VALUES)
        output = layout(np.zeros_like(VALUES))
        assert flip(VALUES, output) is output
        np.testing.assert_array_equal(output, -VALUES)


def test_empty_arrays_give_empty_results():
    flip = flip_signs()
    assert flip(VALUES[:0]).shape == (0, 3)
    assert flip(VALUES[:0], VALUES[:0]).shape == (0, 3)


def test_interleaved_arrays_do_not_count_as_overlapping():
    both = np.repeat(VALUES, 2, axis=1)
    flip_signs()(both[:, ::2], both[:, 1::2])
    assert both[0].tolist() == [1, -1, 2, -2, 3, -3]


def test_an_overwriting_kernel_returns_its_input():
    flip = flip_signs(overwrites=0)
    for _ in range(2):
        x = VALUES.copy()
        assert flip(x) is x
        np.testing.assert_array_equal(x, -VALUES)
        assert flip(x, x) is x
        np.testing.assert_array_equal(x, VALUES)


def test_an_overwriting_kernel_spares_an_input_that_it_may_not_or_need_not_write():
    flip = flip_signs(overwrites=0)
    flip(VALUES.copy())
    frozen, x, output = np.frombuffer(VALUES.tobytes(), "float32").reshape(4, 3), VALUES.copy(), VALUES * 0
    np.testing.assert_array_equal(flip(frozen), -VALUES)
    flip(x, output)
    np.testing.assert_array_equal([frozen, x, output], [VALUES, VALUES, -VALUES])
    with pytest.raises(ShapeError, match="overlaps"):
        flip(x[:3], x[1:])
