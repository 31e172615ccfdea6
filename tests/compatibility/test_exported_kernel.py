import pathlib

import numpy as np
import pytest

import tedsl as te
from tedsl.target.host import why_not_runnable
from tests.schedules.templates.test_cublas import assert_loss_and_gradients, output_layer

SAMPLE = pathlib.Path(__file__).parent / "samples" / "kernel-v1.tedsl"


def test_a_version_1_kernel_still_loads_and_runs():
    kernel = te.load(SAMPLE)
    assert [parameter.name for parameter in kernel.signature.parameters] == ["x", "t", "scale", "y", "u"]
    if why_not_runnable(kernel.target):
        pytest.skip("the sample holds code for x86-64 Linux")
    x = np.array([10, 20, 30], np.float32)
    assert kernel(x, np.array([2, 0]), 0.5)[0].tolist() == [15, 5]
    with pytest.raises(te.BoundsError, match=r"index 3, from 't'\[1\]"):
        kernel(x, np.array([2, 3]), 0.5)


def test_a_version_2_kernel_that_calls_cublas_and_works_in_an_output_still_runs():
    kernel, arrays = te.load(SAMPLE.with_name("cuda-kernel-v2.tedsl")), output_layer(330, 300, 320)
    assert_loss_and_gradients(kernel(*arrays), *arrays)
