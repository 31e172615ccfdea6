"""Programs that are very long, arrays that end at a guard page, other CPUs, and hostile names."""

import cProfile
import platform
import shutil
import subprocess

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tests.fuzz.campaign import cpu_targets
from tests.guard_pages import Guarded
from tests.programs import run, whole_numbers

SCALE = 1 + 2.0**-10


def chain(x, count):
    for _ in range(count // 2):
        x = x * SCALE + 0.0
    return x


def deep(x, count):
    return te.compute(x.shape, lambda i: chain(x[i], count))


def choices(x, count):
    def formula(i):
        value = x[i]
        for step in range(count // 2):
            value = te.if_then_else(x[i] > -1 - step, value * SCALE, x[i] * step)
        return value

    return te.compute(x.shape, formula)


def reuse(x, count):
    for _ in range(count // 2):
        x = x * (SCALE / 2) + x * (SCALE / 2)
    return x


def calls_to_compile_and_check(program, count, schedule=te.auto_schedule):
    """Each program multiplies by ``SCALE``, ``count // 2`` times. Calls are counted since time is noisy."""
    with cProfile.Profile(builtins=False, subcalls=False) as profile:
        x = te.placeholder((5,), "float64", f"x{count}")
        y = ops.sum(program(x, count))
        outputs = [y, *te.gradient(y, [x])]
        total, slope = run(outputs, {x: np.arange(5)}, schedule(outputs))
    np.testing.assert_allclose([total / 10, *slope], SCALE ** (count // 2), rtol=1e-9)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    ("program", "count", "schedule"),
    [
        (chain, 2000, te.auto_schedule),
        (deep, 5000, te.auto_schedule),
        (reuse, 200, te.auto_schedule),
        (choices, 400, te.auto_schedule),
        (chain, 200, te.create_schedule),
        pytest.param(chain, 2000, te.create_schedule, marks=pytest.mark.slow),
        pytest.param(choices, 5000, te.auto_schedule, marks=pytest.mark.slow),
    ],
)
def test_the_compilers_work_grows_linearly(program, count, schedule):
    calls_to_compile_and_check(program, 2, schedule)
    quarter, whole = (calls_to_compile_and_check(program, each, schedule) for each in (count // 4, count))
    assert whole < 5 * quarter


def tail_program(dtype):
    """Contiguous, reversed, strided, padded and gathered accesses, a reduction, and a narrow store."""
    n = te.var("n")
    x, pairs = te.placeholder((n,), dtype, "x"), te.placeholder((n, 2), dtype, "pairs")
    t = te.placeholder((n,), "int32", "t")
    mixed = te.compute(
        (n,),
        lambda i: x[n - 1 - i] + pairs[i, 1] + x[t[i]] + te.if_then_else(i + 1 < n, x[i + 1], 0),
        name="mixed",
    )
    return [x, pairs, t], [mixed, ops.max(x), x > 0, pairs * 2]


def tail_data(length, dtype):
    x, pairs = whole_numbers(length, dtype), whole_numbers((length, 2), dtype, seed=1)
    t = np.random.default_rng(0).integers(0, length, length, "int32")
    mixed = x[::-1] + pairs[:, 1] + x[t] + np.pad(x[1:], (0, 1))
    return [x, pairs, t], [mixed, np.array(x.max()), x > 0, pairs + pairs]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8"])
@pytest.mark.parametrize("cpu", cpu_targets())
def test_no_tail_touches_the_page_before_or_after_any_array(cpu, dtype):
    inputs, outputs = tail_program(dtype)
    kernel = te.build(te.auto_schedule(outputs, cpu), [*inputs, *outputs], cpu)
    for length in range(1, 131):
        given, expected = tail_data(length, dtype)
        for at_end in False, True:
            held = [Guarded(each, at_end) for each in (*given, *map(np.zeros_like, expected))]
            kernel(*(each.array for each in held))
            assert [each.array.tobytes() for each in held] == [each.tobytes() for each in (*given, *expected)]
            assert all(each.is_intact() for each in held)


def aarch64_kernel():
    cpu, (inputs, outputs) = "llvm -mtriple=aarch64-linux-gnu", tail_program("float32")
    outputs.append(ops.softmax(inputs[0]))
    return te.build(te.auto_schedule(outputs, cpu), [*inputs, *outputs], cpu)


def test_code_for_aarch64_compiles_to_vector_instructions():
    assert ".4s" in aarch64_kernel().get_source("asm")


_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "tails.h"
int main(int count, char **words) {
    long n = atol(words[1]);
    float x[n], pairs[2 * n], mixed[n], peak, twice[2 * n], softmax[n];
    int32_t t[n];
    uint8_t positive[n];
    if (!fread(x, sizeof x, 1, stdin) || !fread(pairs, sizeof pairs, 1, stdin)) return 9;
    if (!fread(t, sizeof t, 1, stdin)) return 9;
    int status = tails_run(x, pairs, t, mixed, &peak, positive, twice, softmax, n, NULL);
    fwrite(softmax, sizeof softmax, 1, stdout), fwrite(mixed, sizeof mixed, 1, stdout);
    fwrite(&peak, sizeof peak, 1, stdout), fwrite(positive, n, 1, stdout);
    fwrite(twice, sizeof twice, 1, stdout);
    return status;
}
"""


@pytest.mark.slow
def test_code_for_aarch64_gives_the_right_results_under_qemu(tmp_path):
    compiler, emulator = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    if platform.system() != "Linux" or not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip(f"needs {compiler} and {emulator}")
    aarch64_kernel().export(tmp_path / "tails.o")
    (tmp_path / "main.c").write_text(_MAIN)
    subprocess.run(
        [compiler, "-static", "main.c", "tails.o", "-o", "main", "-pthread"], cwd=tmp_path, check=True
    )
    for length in (*range(1, 35), 1000):
        given, expected = tail_data(length, "float32")
        data = b"".join(each.tobytes() for each in given)
        command = [emulator, tmp_path / "main", str(length)]
        written = subprocess.run(command, input=data, capture_output=True, check=True).stdout
        weights = np.exp(given[0].astype("float64"))
        np.testing.assert_allclose(
            np.frombuffer(written, "float32", length), weights / weights.sum(), rtol=1e-5
        )
        assert written[4 * length :] == b"".join(each.tobytes() for each in expected)


NAMES = [
    "",
    "",
    "for",
    "int",
    "error",
    "entry",
    "begin",
    "v",
    "0",
    "é∑",
    "a b",
    '"; */ \\',
    "a\nb\0",
    "%x",
    "{0}",
]


def test_any_text_may_name_a_tensor_an_axis_a_size_or_a_kernel(target):
    sizes = [te.var(name) for name in NAMES]
    inputs = [te.placeholder((size,), name=name) for name, size in zip(NAMES, sizes, strict=True)]
    t = te.placeholder((3,), "int64", NAMES[-3])
    value = te.compute((3,), lambda i: inputs[-4][t[i]], name=NAMES[-4])
    for name, x in zip(NAMES, inputs, strict=True):
        k = te.reduce_axis((0, x.shape[0]), name)
        value = te.compute((3,), lambda i, a=value, x=x, k=k: a[i] + te.sum(x[k], axis=k), name=name)
    s = te.auto_schedule(value, target)
    names = {"te": te, "outputs": [value]}
    exec(str(s.trace), names)
    listing = str(te.lower(names["s"], [*inputs, t, value], name=NAMES[-3]))
    assert listing.isascii() and "*/" not in listing and "\0" not in listing
    kernel = te.build(names["s"], [*inputs, t, value], target, name=NAMES[-4])
    arrays = [np.ones(2, "float32")] * len(NAMES)
    assert kernel(*arrays, np.array([0, 1, 0])).tolist() == [2 * len(NAMES) + 1] * 3
    with pytest.raises(te.BoundsError) as caught:
        kernel(*arrays, np.array([0, 2, 0]))
    assert repr(NAMES[-4]) in str(caught.value)
