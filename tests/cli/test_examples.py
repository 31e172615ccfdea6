"""The arrays that the command line makes up are valid."""

import argparse

import numpy as np
import pytest

from tedsl.cli.workload import Workload, add_kernel_arguments

pytestmark = pytest.mark.usefixtures("folder")


def arrays(line):
    parser = argparse.ArgumentParser()
    add_kernel_arguments(parser)
    return Workload(parser.parse_args(line.split())).example_call()[0]


@pytest.mark.parametrize(
    ("line", "low", "high"),
    [
        ("nll_loss f32:500,3 i64:500", 0, 2),
        ("softmax_cross_entropy f32:500,20 i32:500 --grad", 0, 19),
        ("take f32:300,4 i64:500 axis=1", 0, 3),
        ("take f32:1000 i8:5000", 0, 127),
        ("gather_nd f32:9,5 i64:2,500", 0, 4),
        ("kernels.py:shifted f32:12,20 i64:500", 1, 5),
        ("add f32:500 i64:500@-3..3", -3, 2),
    ],
)
def test_integers_cover_the_range_in_which_they_are_valid_indices(line, low, high):
    indices = arrays(line)[1]
    assert (indices.min(), indices.max()) == (low, high)


@pytest.mark.parametrize(
    ("line", "low", "high"),
    [("exp bf16:99", -2, 2), ("binary_cross_entropy f32:99 f32:99", 0, 1), ("acosh f64:99", 1, 3)],
)
def test_floats_lie_where_the_function_is_finite_and_are_the_same_each_time(line, low, high):
    values = arrays(line)[0].astype(np.float64)
    assert low <= values.min() < low + 0.5 and high - 0.5 < values.max() <= high
    np.testing.assert_array_equal(values, arrays(line)[0].astype(np.float64))
