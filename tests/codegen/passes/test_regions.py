"""Concatenations, slices' gradients and clamped reads cost what their elements do."""

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.analysis.regions import boundary
from tedsl.codegen.passes.branch_on_regions import branch_on_regions
from tedsl.codegen.passes.partition import partition_loops
from tedsl.codegen.passes.unclamp_loads import unclamp_loads
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, ZERO, Has
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import If, Store, expressions, statements
from tedsl.ir.walk import loads, substitute
from tests.codegen.loops import T, X, at, check, i, j, loop, program, put, vector
from tests.devices import CUDA

TARGETS = ["llvm", pytest.param(CUDA, marks=pytest.mark.cuda)]


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("operator", ["<", "<=", "==", "!="])
def test_a_boundary_tells_the_outcome_in_every_lane(operator, lanes):
    facts = Facts().within(i, fold.index(-9), fold.index(9)).within(j, ZERO, fold.index(lanes))
    for step, slope, offset in np.ndindex(9, 2, 5):
        test = fold.binary(operator, i * (step - 4 or 8) + j * (2 * slope - 1), offset * 3 - 5)
        edge = boundary(test, [j], facts)
        assert edge.position is i
        for position in range(-9, 9):
            outcomes = {
                bool(substitute(test, {i: fold.index(position), j: fold.index(k)})) for k in range(lanes)
            }
            assert edge.outcome(position, position) == (outcomes.pop() if len(outcomes) == 1 else None)


def test_only_the_vector_that_straddles_two_pieces_chooses_between_them():
    at_lane = i * 4 + j
    value = fold.select(at_lane < 10, at(X, at_lane), at(X, at_lane - 10))
    check(
        branch_on_regions,
        program(loop(i, 8, vector(j, 4, put(at_lane, value)))),
        """
        for i in range(8):
            for j in vectorized(4):
                y[i * 4 + j] = x[i * 4 + j] if i * 4 + j < 10 else x[i * 4 + j - 10]
        """,
        """
        for i in range(8):
            if i < 2:
                for j in vectorized(4):
                    y[i * 4 + j] = x[i * 4 + j]
            else:
                if i < 3:
                    for j in vectorized(4):
                        y[i * 4 + j] = x[8 + j] if 8 + j < 10 else x[8 + j - 10]
                else:
                    for j in vectorized(4):
                        y[i * 4 + j] = x[i * 4 + j - 10]
        """,
    )


def test_a_loop_that_only_branches_becomes_a_loop_for_each_region():
    check(
        partition_loops,
        program(loop(i, 8, If(i < 3, (put(i, 1.0),), (put(i, 2.0),)))),
        """
        for i in range(8):
            if i < 3:
                y[i] = 1.0
            else:
                y[i] = 2.0
        """,
        """
        for i in range(3):
            y[i] = 1.0
        for i in range(3, 8):
            y[i] = 2.0
        """,
    )


def test_a_choice_on_data_stays_a_choice():
    function = program(loop(i, 8, put(i, fold.select(at(T, i) < 3, at(X, i), at(X, i + 1)))))
    assert str(branch_on_regions(function, None)) == str(function)


def test_a_clamped_load_becomes_a_run_and_one_element():
    check(
        unclamp_loads,
        program(vector(j, 4, put(j, at(X, fold.maximum(j - 1, 0))))),
        """
        for j in vectorized(4):
            y[j] = x[max(j - 1, 0)]
        """,
        """
        for j in vectorized(4):
            y[j] = load(x[j - 1], where=0 <= j - 1) if 0 <= j - 1 else load(x[0], where=0 < n)
        """,
    )


def lowered(function, *arrays, target="llvm"):
    return te.jit(function, target=target).program(*arrays).lower()


def loads_for_each_store(function):
    return [len(loads(expressions(each))) for each in statements(function.body) if isinstance(each, Store)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("axis", [0, 1])
def test_no_store_of_a_long_concatenation_reads_more_than_a_few_pieces(axis, target):
    shapes = [(70, 33 + k % 3) if axis else (33 + k % 3, 70) for k in range(24)]
    pieces = [np.random.default_rng(k).standard_normal(shape, "float32") for k, shape in enumerate(shapes)]

    def joined(*parts):
        return ops.concatenate(parts, axis) * 2

    assert max(loads_for_each_store(lowered(joined, *pieces, target=target))) <= 4
    np.testing.assert_array_equal(te.jit(joined, target=target)(*pieces), np.concatenate(pieces, axis) * 2)


@pytest.mark.parametrize("target", TARGETS)
def test_the_gradient_of_many_slices_adds_only_those_that_hold_an_element(target):
    x = np.arange(5 * 24 * 64, dtype="float32").reshape(5, 24, 64) % 7
    gradient = te.grad(lambda x: sum(ops.sum(x[:, t] * x[:, t]) * t for t in range(24)))
    assert max(loads_for_each_store(lowered(gradient, x, target=target))) <= 2
    np.testing.assert_array_equal(te.jit(gradient, target=target)(x), 2 * x * np.arange(24)[:, None])


def test_what_all_pieces_share_is_written_once():
    x = te.placeholder((12, 5), name="x")
    w = te.placeholder((5,), name="w")
    scale = te.compute((5,), lambda k: te.exp(w[k]), name="scale")
    y = ops.stack([x[k] * scale for k in range(12)], 1)
    s = te.create_schedule(y)
    for stage in s.stages[:-1]:
        if stage.op.input_tensors:
            stage.compute_inline()
    assert str(te.lower(s, [x, w, y])).count("exp(") == 1
    data = np.arange(60, dtype="float32").reshape(12, 5)
    np.testing.assert_array_equal(te.build(s, [x, w, y])(data, np.zeros(5, "float32")), data.T)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap", "constant"])
def test_a_padded_stencil_has_no_gather_and_a_steady_state_without_masks(mode):
    def blurred(x):
        wide = ops.pad(x, ((0, 0), (1, 1)), mode)
        return wide[:, :-2] + wide[:, 1:-1] + wide[:, 2:]

    x = np.arange(3 * 300, dtype="float32").reshape(3, 300)
    wide = np.pad(x, ((0, 0), (1, 1)), mode)
    jitted = te.jit(blurred)
    np.testing.assert_array_equal(jitted(x), wide[:, :-2] + wide[:, 1:-1] + wide[:, 2:])
    stores = [each for each in statements(jitted.program(x).lower().body) if isinstance(each, Store)]
    assert any(each.mask is TRUE and not each.value.has & Has.SELECT for each in stores)
    assert "masked.gather" not in jitted.program(x).build().get_source("llvm")
