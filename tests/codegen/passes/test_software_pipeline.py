"""Streaming one row out during the arithmetic of the next."""

import dataclasses

import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops
from tedsl.codegen.passes.software_pipeline import software_pipeline
from tedsl.ir.dtypes import numpy_dtype
from tedsl.ir.fold import index
from tedsl.ir.stmt import Allocate, Buffer, Function, Store
from tedsl.lang.evaluate import evaluate
from tedsl.schedules.templates import apply_template
from tedsl.target import parse_target
from tests.codegen.loops import HASWELL, at, check, i, j, k, loop, n, vector
from tests.fuzz.campaign import cpu_targets
from tests.guard_pages import Guarded

X, Y = (Buffer(name, "float32", (n, index(32))) for name in "xy")
ROW, SCALE = Buffer("row", "float32", (index(32),)), Buffer("scale", "float32", ())
HERE = j * 8 + k


def rows(source=HERE, result=Y, after=(), overwrites=()):
    body = (
        Allocate(ROW),
        loop(j, 4, vector(k, 8, Store(ROW, (HERE,), te.exp(at(X, i, HERE))))),
        Allocate(SCALE),
        Store(SCALE, (), at(ROW, 0)),
        loop(j, 4, vector(k, 8, Store(result, (i, HERE), at(ROW, source) * at(SCALE), mode="stream"))),
        *after,
    )
    return Function("f", (X, Y), frozenset([Y]), (loop(i, n, *body),), overwrites=overwrites)


def test_a_streaming_sweep_moves_into_the_next_row_and_stays_for_the_last():
    before = """
        for i in range(n):
            row = allocate(float32[32])
            for j in range(4):
                for k in vectorized(8):
                    row[j * 8 + k] = exp(x[i, j * 8 + k])
            scale = row[0]
            for j in range(4):
                for k in vectorized(8):
                    y[i, j * 8 + k] = streaming(row[j * 8 + k] * scale)
    """
    after = """
        row = allocate(float32[32])
        for i in range(n):
            for j in range(4):
                if 0 < i and j < 4:
                    for k in vectorized(8):
                        y[i - 1, j * 8 + k] = streaming(row[j * 8 + k] * held)
                for k in vectorized(8):
                    row[j * 8 + k] = exp(x[i, j * 8 + k])
            scale = row[0]
            held = scale
            for j in range(4 if i + 1 < n else 0, 4):
                for k in vectorized(8):
                    y[i, j * 8 + k] = streaming(row[j * 8 + k] * scale)
    """
    check(software_pipeline, rows(), before, after)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(rows(source=31 - HERE), id="the next row would replace what it reads"),
        pytest.param(rows(after=[Store(SCALE, (), at(Y, i, 0))]), id="the row reads its result"),
        pytest.param(rows(after=[Store(Y, (i, index(0)), at(SCALE))]), id="the row writes over its result"),
        pytest.param(rows(after=[Store(ROW, (index(9),), at(SCALE))]), id="its source changes afterwards"),
        pytest.param(rows(result=X), id="the next row may read its result"),
        pytest.param(rows(overwrites=((Y, X),)), id="its result shares an input's memory"),
    ],
)
def test_a_sweep_that_cannot_wait_stays(function):
    assert str(software_pipeline(function, HASWELL)) == str(function)


def capped(x, t):
    return nn.softmax_cross_entropy(x, t, softcap=5.0, label_smoothing=0.1)


def squares(x, t):
    """The last sweep reads the input again, and a value that the next row has already replaced."""
    return ops.sum(ops.log(ops.sum((x - ops.max(x, 1, keepdims=True)) ** 2, 1)) * t.astype(x.dtype))


@pytest.mark.parametrize(
    ("cpu", "loss", "dtype", "classes"),
    [
        *((cpu, nn.softmax_cross_entropy, "float32", 2111) for cpu in cpu_targets()),
        ("llvm", nn.softmax_cross_entropy, "bfloat16", 2111),
        ("llvm", nn.softmax_cross_entropy, "float64", 96),
        ("llvm", capped, "float32", 301),
        ("llvm", squares, "float32", 301),
    ],
)
def test_overlapped_rows_are_right_for_any_count_and_alignment(cpu, loss, dtype, classes):
    target = dataclasses.replace(parse_target(cpu), l2_bytes=2**12, l3_bytes=2**15)
    x, t = te.placeholder((n, classes), dtype, "x"), te.placeholder((n,), "int64", "t")
    value = loss(x, t)
    outputs = [value, *te.gradient(value, [x])]
    schedule = apply_template(outputs, target)
    assert "held" in str(te.lower(schedule, [x, t, *outputs], target=target))
    kernel, draw = te.build(schedule, [x, t, *outputs], target), np.random.default_rng(0)
    for count in 1, 2, 131, 1029:
        logits = draw.standard_normal((count, classes)).astype(numpy_dtype(dtype))
        labels = draw.integers(0, classes, count)
        labels[1::7] = -100
        expected = evaluate(outputs, {x: logits, t: labels}, float64=True)[1]
        for at_end in False, True:
            given, gradient = Guarded(logits, at_end), Guarded(np.full_like(logits, np.nan), at_end)
            kernel(given.array, labels, np.empty((), logits.dtype), gradient.array)
            tolerance = 1e-2 if dtype == "bfloat16" else 1e-4
            np.testing.assert_allclose(
                gradient.array.astype("float64"), expected, tolerance, 1e-6 * abs(expected).max()
            )
            assert gradient.is_intact()


def test_a_half_value_that_waits_for_the_next_row_is_not_rounded():
    x = te.placeholder((128, 256), "bfloat16", "x")
    k = te.reduce_axis((0, 256))
    total = te.compute((128,), lambda i: te.sum(te.exp(x[i, k]), axis=k))
    y = te.compute(x.shape, lambda i, j: total[i] * 0.003 - x[i, j])
    schedule = apply_template([y], dataclasses.replace(parse_target("llvm"), l2_bytes=2**12, l3_bytes=2**15))
    assert "held" in str(te.lower(schedule, [x, y]))
    row = np.random.default_rng(0).standard_normal(256).astype(numpy_dtype("bfloat16"))
    result = te.build(schedule, [x, y])(np.tile(row, (128, 1)))
    np.testing.assert_array_equal(result[0], result[-1])
