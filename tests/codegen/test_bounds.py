"""A stage computed in a loop gets the smallest box around what an iteration reads."""

import re

import numpy as np
import pytest

import tedsl as te
from tedsl.lang.evaluate import evaluate
from tests.programs import loops, run, whole_numbers

X = te.placeholder((34, 66), name="x")
A = te.compute(X.shape, lambda i, j: X[i, j] * 2, name="a")


def tiles(stage, i, j):
    return stage.tile(i, j, 4, 8)[1]


def fused_by(factor):
    return lambda stage, i, j: stage.split(stage.fuse(i, j), factor)[0]


def split_twice(stage, i, j):
    outer, inner = stage.split(j, 10)
    stage.split(inner, 4)
    return outer


def rows_with_ragged_columns(stage, i, j):
    stage.split(j, 7)
    return i


@pytest.mark.parametrize(
    ("formula", "place", "box"),
    [
        (lambda i, j: A[i, j], tiles, "4, 8"),
        (lambda i, j: A[i, j] + A[i + 2, j + 1], tiles, "6, 9"),
        (lambda i, j: A[33 - i, 2 * j], tiles, "4, 15"),
        (lambda i, j: A[j, i], tiles, "8, 4"),
        (lambda i, j: A[i // 2, j // 4], tiles, "2, 2"),
        (lambda i, j: A[te.maximum(i - 1, 0), j] + A[i, j], tiles, "5, 8"),
        (lambda i, j: A[i, j], fused_by(8), "8"),
        (lambda i, j: A[i, j], fused_by(64), "2, 32"),
        (lambda i, j: A[i, j], fused_by(12), "2, 32"),
        (lambda i, j: A[i, j], split_twice, "10"),
        (lambda i, j: A[i, j], rows_with_ragged_columns, "32"),
    ],
)
def test_the_box_is_tight(formula, place, box):
    out = te.compute((32, 32), formula, name="out")
    s, x = te.create_schedule(out), whole_numbers(X.shape)
    s[A].compute_at(s[out], place(s[out], *out.op.axis))
    assert f"a = allocate(float32[{box}])" in loops(s)
    np.testing.assert_array_equal(run(out, {X: x}, s), evaluate(out, {X: x}))


def test_a_tile_of_symbolic_arrays_has_a_constant_box():
    x = te.placeholder((te.var("n"),), name="x")
    a = x * 2
    out = te.compute((te.maximum(x.shape[0] - 2, 0),), lambda i: a[i] + a[i + 2])
    s = te.create_schedule(out)
    s[a].compute_at(s[out], s[out].split(out.op.axis[0], 16)[0])
    assert "allocate(float32[18])" in loops(s)


def test_a_chain_of_whole_tensors_takes_turns_in_two_slots():
    x = value = te.placeholder((100_000,), name="x")
    for _ in range(6):
        value = value + 1
    source = te.build(te.create_schedule(value), [x, value]).get_source("llvm")
    asked = int(re.search(r"call ptr %\S+\(ptr [^,]*, i64 (\d+)\)", source)[1])
    assert 2 * 400_000 <= asked < 3 * 400_000


def test_the_accumulators_of_a_register_tile_never_touch_memory():
    a, b, k = te.placeholder((60, 50)), te.placeholder((50, 64)), te.reduce_axis((0, 50))
    c = te.compute((60, 64), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))
    s = te.create_schedule(c)
    _, _, row, lane = s[c].tile(*c.op.axis, 6, 16)
    s[c].reorder(k, row, lane)
    s[c].unroll(row)
    s[c].vectorize(lane)
    assembly = te.build(s, [a, b, c], "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell").get_source("asm")
    (hot,) = [block.partition("\tj")[0] for block in assembly.split("\n.LBB") if "vfmadd" in block]
    assert hot.count("vfmadd") == 12
    assert "rsp" not in hot


@pytest.mark.parametrize(
    ("before", "after", "factor", "box"),
    [
        ((4, 65), (260,), 8, "8"),
        ((4, 65), (260,), 100, "100"),
        ((3, 65, 8), (195, 8), 2, "2, 8"),
        ((3, 5, 13), (195,), 4, "4"),
        ((6, 65), (65, 6), 1, "6"),
        ((3, 5, 13), (13, 15), 1, "15"),
        ((te.var("n"), te.var("m")), (-1,), 8, "8"),
    ],
)
def test_through_a_reshape_producers_compute_only_the_run_that_is_read(before, after, factor, box):
    x = te.placeholder(before, name="x")
    a = te.compute(before, lambda *i: x(*i) + i[0], name="a")
    b = te.compute(before, lambda *i: a(*i) * i[-1], name="b")
    out = te.ops.reshape(b, after)
    s = te.create_schedule(out)
    outer, _ = s[out].split(out.op.axis[0], factor)
    for stage in s[b], s[a]:
        stage.compute_at(s[out], outer)
    s[b].vectorize(b.op.axis[-1])
    assert set(re.findall(r"\b[ab] = allocate\(float32\[(.*)\]\)", loops(s))) == {box}
    data = whole_numbers([extent if isinstance(extent, int) else 7 for extent in before])
    position = np.indices(data.shape)
    np.testing.assert_array_equal(
        run(out, {x: data}, s), ((data + position[0]) * position[-1]).reshape(after)
    )
