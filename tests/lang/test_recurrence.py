"""``te.recurrence``, against the same formulas in Python's loops."""

import functools
import math

import numpy as np
import pytest

import tedsl as te
from tedsl.lang.tensor import ScanOp
from tests.autodiff.reference import assert_matches_differences, normal, operations
from tests.devices import CUDA
from tests.ops.harness import run

OFFSETS = {
    "up and left": [(-1, 0), (0, -1)],
    "diagonal too": [(-1, 0), (0, -1), (-1, -1)],
    "backwards": [(1, 0), (0, 1)],
    "error diffusion": [(0, -1), (-1, 1), (-1, 0)],
    "rows only": [(-1, 2), (-2, -1)],
    "columns only": [(0, 1)],
    "three axes": [(-1, 0, 0), (0, -1, 0), (0, 0, 1)],
}


def stencil(offsets, x):
    def element(a, *i):
        return x[i] + sum(te.sin(a[tuple(map(sum, zip(i, each, strict=True)))]) for each in offsets)

    return te.recurrence(x.shape, element, outside=0.5)


def in_python(offsets, x):
    @functools.cache
    def element(*i):
        if not all(0 <= index < extent for index, extent in zip(i, x.shape, strict=True)):
            return 0.5
        return x[i] + sum(math.sin(element(*map(sum, zip(i, each, strict=True)))) for each in offsets)

    return np.reshape([element(*i) for i in np.ndindex(x.shape)], x.shape)


@pytest.mark.parametrize("name", OFFSETS)
def test_the_wavefront_follows_from_the_reads(name):
    offsets = OFFSETS[name]
    table, rank = functools.partial(stencil, offsets), len(offsets[0])
    for shape in (3, 5, 2), (4, 1, 1), (0, 3, 2), (2, 0, 2):
        x = normal(*shape[:rank])
        for symbolic in False, True:
            np.testing.assert_allclose(run(table, x, symbolic=symbolic), in_python(offsets, x), atol=1e-12)
    assert_matches_differences(table, normal(*(3, 4, 2)[:rank]))


@pytest.mark.parametrize("target", ["llvm", pytest.param(CUDA, marks=pytest.mark.slow)])
def test_a_wavefront_runs_on_each_target(target):
    offsets, x = OFFSETS["error diffusion"], normal(19, 37)
    got = run(functools.partial(stencil, offsets), x, target=target, symbolic=target == "llvm")
    np.testing.assert_allclose(got, in_python(offsets, x), atol=1e-11)


def test_a_wavefront_is_as_long_as_the_shorter_side():
    table = stencil(OFFSETS["up and left"], te.placeholder((5, 100)))
    assert [op.shape for op in operations([table]) if isinstance(op, ScanOp)] == [(105, 5)]


def test_edit_distance_is_a_table_of_integers():
    def distance(a, b):
        def element(d, i, j):
            edits = te.minimum(
                te.minimum(d[i - 1, j], d[i, j - 1]) + 1, d[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            )
            return te.if_then_else((i > 0) & (j > 0), edits, i + j)

        return te.recurrence((len(a) + 1, len(b) + 1), element, "int64")[-1, -1, ...]

    assert run(distance, list(b"kitten"), list(b"sitting"), target="llvm") == 3


def test_a_reduction_may_read_any_number_of_wavefronts_back():
    def matrix_chain(sizes):
        def element(cost, i, j):
            k = te.reduce_axis((i, j))
            best = te.min(cost[i, k] + cost[k + 1, j] + sizes[i] * sizes[k + 1] * sizes[j + 1], axis=k)
            return te.if_then_else(i < j, best, 0)

        return te.recurrence((6, 6), element, "int64")[0, 5, ...]

    # The example of Cormen, Leiserson, Rivest and Stein.
    for target in None, "llvm":
        assert run(matrix_chain, [30, 35, 15, 5, 10, 20, 25], target=target) == 15125


def test_data_may_choose_the_place_within_an_earlier_wavefront():
    def knapsack(weights, values):
        def best(a, i, room):
            return te.maximum(
                a[i - 1, room],
                te.if_then_else(weights[i] <= room, a[i - 1, room - weights[i]] + values[i], 0),
            )

        return te.recurrence((4, 11), best, outside=0)[3, 10, ...]

    value, gradient = run(
        lambda v, w: knapsack(w, v), [10.0, 40, 30, 50], [5, 4, 6, 3], target="llvm", grad=True
    )
    assert value == 90 and gradient.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "element, outside, message",
    [
        (lambda a, i, j: a[i - 1, j] + a[i + 1, j], 0, r"no order in which a\[i - 1, j\], a\[i \+ 1, j\]"),
        (lambda a, i, j: a[i, j], 0, "no order"),
        (lambda a, i, j: a[i - 1, j] + a[i, j - 1], None, "past the edge of its axis 0; .* outside="),
        (lambda a, i, j: te.exp(a)[i - 1, j], 0, "takes the whole of 'a'"),
        (lambda a, i, j: (a[i - 1, j], 1.0), 0, "returns 2 values"),
    ],
)
def test_a_table_that_cannot_be_filled_is_refused_with_the_cause(element, outside, message):
    with pytest.raises(te.ShapeError, match=message):
        te.recurrence((3, 4), element, name="a", outside=outside)
