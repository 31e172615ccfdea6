import contextlib
import functools

import numpy as np
import pytest

import tedsl as te
from tedsl.codegen.cuda.passes import matrix_instructions
from tedsl.codegen.intrinsics.ptx import load_function
from tedsl.driver import self_check
from tedsl.driver.targets import resolve_target
from tedsl.runtime.cuda import streams
from tests.codegen.cuda.test_tensorize import Product, assert_multiplies
from tests.devices import CUDA

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error")]
check_again = self_check.matrix_instructions_work.__wrapped__


@pytest.mark.parametrize("option", ["", pytest.param("-tf32", marks=pytest.mark.slow)])
def test_the_matrix_instructions_agree_with_their_scalar_loops(option):
    assert check_again(resolve_target(f"{CUDA} {option}"))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_misread_layout_is_noticed(transposed, monkeypatch, tmp_path):
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        matrix_instructions, "load_function", lambda count, _: load_function(count, transposed)
    )
    with pytest.warns(RuntimeWarning, match="tensor cores gave a wrong"):
        assert not check_again(resolve_target(CUDA))


@pytest.fixture
def misread(monkeypatch, tmp_path):
    """The compiler never transposes a fragment, and the emulator stands for the device."""
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(matrix_instructions, "load_function", lambda count, _: load_function(count, False))
    monkeypatch.setattr(self_check, "matrix_instructions_work", functools.cache(check_again))
    monkeypatch.setattr(self_check, "_has_device", lambda _: True)
    monkeypatch.setattr(streams, "relaxed_capture", contextlib.nullcontext)


@pytest.mark.slow
def test_every_way_to_a_kernel_does_without_instructions_that_fail(misread):
    a, b = te.placeholder((24, 40), "float16"), te.placeholder((40, 32), "float16")
    c = a @ b
    with pytest.warns(RuntimeWarning, match="tensor cores gave a wrong"):
        schedule = te.auto_schedule(c, CUDA)
    assert "tensorize" not in str(schedule.trace)
    x, y = (np.random.default_rng(0).integers(-3, 4, each.shape).astype("float16") for each in (a, b))
    for kernel in te.build(schedule, [a, b, c], CUDA), te.jit(lambda a, b: a @ b, target=CUDA):
        np.testing.assert_array_equal(kernel(x, y), x @ y)

    by_hand = Product().tensorized(3)
    kernel = te.build(by_hand.s, by_hand.args, CUDA)
    assert "mma" not in kernel.get_source()
    assert "cp.async" not in kernel.get_source()
    assert "tensorize" in str(by_hand.s.trace)
    assert_multiplies(kernel)


def test_nothing_is_tried_without_a_device(monkeypatch):
    monkeypatch.setattr("tedsl.runtime.cuda.kernel.device_arch", lambda: None)
    a = te.placeholder((32, 32), "float16")
    assert "mma.m16n8k16" in str(te.auto_schedule(a @ a, "cuda -arch=sm_90").trace)
