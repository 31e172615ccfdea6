"""A CUDA kernel, as far as it can be used without a driver."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tedsl.driver.packaging import package
from tedsl.errors import BoundsError, ShapeError, TargetError
from tedsl.runtime.cuda.emulator import core
from tedsl.runtime.cuda.kernel import CudaKernel, device_arch
from tedsl.runtime.loading import load
from tedsl.target import parse_target
from tests.runtime.cuda.programs import DONATING_LOSS, LOSS, REVERSE, SCAN, expected_loss, loss_inputs

LOGITS, LABELS = loss_inputs()
SAMPLES = Path(__file__).parents[2] / "compatibility" / "samples"


def build(program, target="cuda -emulate"):
    return CudaKernel(package(program, parse_target(target)))


def check_loss(kernel, logits=LOGITS, labels=LABELS):
    expected = expected_loss(logits, labels, 3.0)
    results = kernel(logits, labels, 3.0)
    for result, value in zip(results, expected, strict=True):
        assert_allclose(result, value, rtol=1e-5, atol=1e-7)
    return results


def test_launches_pass_scalars_sizes_and_a_workspace():
    check_loss(build(LOSS))
    check_loss(build(LOSS), np.asfortranarray(LOGITS), np.repeat(LABELS, 2)[::2])


def test_a_donated_input_holds_the_gradient():
    logits = LOGITS.copy()
    assert check_loss(build(DONATING_LOSS), logits)[1] is logits


def test_a_bad_label_poisons_the_loss_and_raises():
    loss = np.zeros((), np.float32)
    with pytest.raises(BoundsError, match=r"index -2, from 'labels'\[1\].* extent is 70"):
        build(LOSS)(LOGITS, np.array([0, -2, 0, 0, 0]), 1.0, loss, None)
    assert np.isnan(loss)


def test_a_host_loop_launches_once_a_step_and_never_with_an_empty_grid():
    kernel = build(SCAN)
    assert_allclose(kernel(LOGITS), LOGITS.cumsum(axis=0), rtol=1e-6)
    traffic = kernel.traffic(LOGITS)
    assert [launch.grid for launch in traffic.launches] == [(9, 1, 1)] * 5
    assert traffic["y"].reads.bytes == LOGITS[1:].nbytes
    assert kernel.traffic(LOGITS[:, :0]).launches == []


def test_the_shared_memory_limit_is_the_targets():
    x = np.arange(4 * 11000, dtype=np.float32).reshape(-1, 4)
    assert_array_equal(build(REVERSE, "cuda -emulate -arch=sm_90")(x), x[::-1])
    with pytest.raises(ShapeError, match="176000 bytes of dynamic shared memory"):
        build(REVERSE, "cuda -emulate -arch=sm_80")(x)


def test_buffers_with_one_name_are_counted_apart():
    twins = tuple(parameter._replace(name='é"\n%s') for parameter in SCAN.signature.parameters)
    traffic = build(SCAN._replace(signature=SCAN.signature._replace(parameters=twins))).traffic(LOGITS)
    assert traffic['é"\n%s'].writes.bytes == 0
    assert traffic['é"\n%s#2'].writes.bytes == LOGITS.nbytes


def test_a_second_kernel_with_the_same_text_compiles_nothing(monkeypatch):
    check_loss(build(LOSS))
    monkeypatch.setattr(core, "compile_library", None)
    check_loss(build(LOSS))


def test_threads_and_a_forked_child_can_all_emulate():
    kernel = build(LOSS)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check_loss(kernel, *loss_inputs(n, 40)), range(1, 17)))
    if (child := os.fork()) == 0:
        status = 1
        try:
            check_loss(kernel)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_pickling_and_exporting_keep_the_program(tmp_path):
    for program in (LOSS, SCAN):
        build(program).export(tmp_path / "kernel.tedsl")
        assert load(tmp_path / "kernel.tedsl").program == program
    check_loss(pickle.loads(pickle.dumps(build(LOSS))))


def test_a_kernel_exported_by_the_first_release_still_runs():
    check_loss(load(SAMPLES / "cuda-kernel-v1.tedsl"))


@pytest.mark.parametrize(
    "damage",
    [
        {"grid": [1, 1]},
        {"arguments": [["parameter", 9]]},
        {"shared_bytes": ["size", 7]},
        {"kernel": 3},
        {"x": 0},
    ],
)
def test_malformed_launches_are_refused_when_loaded(damage):
    artifact = package(LOSS, parse_target("cuda -emulate"))
    artifact.details["steps"][0].update(damage)
    with pytest.raises(TargetError, match="damaged"):
        CudaKernel(artifact)


def test_the_emulator_is_not_timed():
    with pytest.raises(TargetError, match="traffic"):
        build(SCAN).benchmark(LOGITS)


def test_building_for_a_gpu_needs_none():
    kernel = build(LOSS, "cuda -arch=sm_80")
    assert kernel.get_source() == LOSS.source
    assert ".target sm_80" in kernel.get_source("ptx")
    assert kernel.resources["rows"].spill_bytes == 0
    assert kernel.traffic(LOGITS, LABELS, 1.0)["gradient"].writes.bytes == LOGITS.nbytes
    if device_arch() is None:
        with pytest.raises(TargetError, match='Use the target "cuda -emulate"'):
            kernel(LOGITS, LABELS, 1.0)
    else:
        check_loss(kernel)


def test_without_the_extra_the_source_is_still_there(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    kernel = build(SCAN._replace(source=SCAN.source + "// never compiled before"), "cuda")
    assert "__global__" in kernel.get_source("cuda")
    with pytest.raises(TargetError, match="pip install"):
        kernel.get_source("ptx")
