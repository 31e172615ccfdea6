"""The passes that tighten a thread's walk along a row: the loops before, and the loops after."""

import math

import pytest

import tedsl as te
from tedsl.codegen.cuda.passes.approximate import approximate_functions
from tedsl.codegen.cuda.passes.hoist_tests import hoist_tests
from tedsl.codegen.cuda.passes.merge_combines import merge_combines
from tedsl.codegen.cuda.passes.peel_edges import peel_edges
from tedsl.codegen.cuda.passes.version_vectors import version_vectors
from tedsl.codegen.pipeline import emit_cuda
from tedsl.ir import fold
from tedsl.ir.expr import Lanes, Var
from tedsl.ir.stmt import Buffer, Combine, Function, Let, LoopKind, Store
from tedsl.lang import reducers
from tests.codegen.cuda.test_passes import HOPPER, blocks, check, launch, threads
from tests.codegen.loops import T, X, Y, at, i, j, k, loop, n, program, put, when

LABEL, VALUE = Var("label"), Var("value", "float32")
TOTAL, LARGEST = Var("total", "float32"), Var("largest", "float32")


def unrolled(variable, end, *body):
    return loop(variable, end, *body, kind=LoopKind.UNROLLED)


def unchanged(change, function):
    assert str(change(function, HOPPER)) == str(function)


def test_only_the_last_step_of_a_row_keeps_its_guard():
    before = """
        for i in threads(32, "threadIdx.x"):
            for j in unrolled(4):
                if j * 32 + i < 100:
                    y[j * 32 + i] = 1.0
    """
    after = """
        for i in threads(32, "threadIdx.x"):
            for j in unrolled(3):
                y[j * 32 + i] = 1.0
            if i + 96 < 100:
                y[i + 96] = 1.0
    """
    function = program(threads(i, 32, unrolled(j, 4, when(j * 32 + i < 100, put(j * 32 + i)))))
    check(peel_edges, function, before, after)


def test_the_peeled_step_of_a_symbolic_row_does_not_run_if_the_row_is_empty():
    before = """
        for i in threads(32, "threadIdx.x"):
            for j in range((n + 31) // 32):
                if j * 32 + i < n:
                    y[j * 32 + i] = 1.0
    """
    after = """
        for i in threads(32, "threadIdx.x"):
            for j in range((n + 31) // 32 - 1):
                y[j * 32 + i] = 1.0
            for j in range(max((n + 31) // 32 - 1, 0), (n + 31) // 32):
                if j * 32 + i < n:
                    y[j * 32 + i] = 1.0
    """
    function = program(threads(i, 32, loop(j, (n + 31) // 32, when(j * 32 + i < n, put(j * 32 + i)))))
    check(peel_edges, function, before, after)


def test_a_guard_that_may_fail_in_any_step_peels_nothing():
    unchanged(peel_edges, program(threads(i, 32, unrolled(j, 4, when(j * 32 + i < n, put(j * 32 + i))))))


def test_a_value_that_each_peeled_step_names_is_computed_for_each():
    def step(position):
        return Let(VALUE, at(X, position)), put(fold.index(position), te.exp(VALUE) * te.exp(VALUE))

    source = emit_cuda(program(launch(blocks(i, 1, *step(0), *step(1)))), HOPPER).source
    assert "expf(value)" in source
    assert "expf(value_1)" in source


def masked_store(limit):
    position = i * 4 + Lanes(4)
    return Store(Y, (position,), fold.const(1, "float32"), position < limit)


def test_a_complete_vector_needs_no_mask_and_one_past_the_end_does_nothing():
    before = """
        for i in threads(32, "threadIdx.x"):
            where i * 4 + lanes(4) < n: y[i * 4 + lanes(4)] = 1.0
    """
    after = """
        for i in threads(32, "threadIdx.x"):
            if i * 4 + 3 < n:
                y[i * 4 + lanes(4)] = 1.0
            else:
                if i * 4 < n:
                    where i * 4 + lanes(4) < n: y[i * 4 + lanes(4)] = 1.0
    """
    check(version_vectors, program(threads(i, 32, masked_store(n))), before, after)


def test_a_row_of_whole_vectors_keeps_no_masked_version():
    after = str(version_vectors(program(threads(i, 32, masked_store(100))), HOPPER))
    assert "if i * 4 + 3 < 100:" in after
    assert "where" not in after


def test_a_value_that_is_used_later_is_not_shut_into_a_version():
    position = i * 4 + Lanes(4)
    masked = Store(Y, (position,), VALUE, position < n)
    unchanged(version_vectors, program(threads(i, 32, Let(VALUE, at(X, 0)), masked, put(i, VALUE))))


def across(reducer, result, value, tag="threadIdx.x"):
    return Combine(reducer.typed(("float32",)), (result,), (value,), (tag,))


def two_reductions(value, tag="threadIdx.x"):
    first, second = across(reducers.sum, TOTAL, at(X, i)), across(reducers.max, LARGEST, value, tag)
    return program(threads(i, 32, first, put(i, TOTAL), second, put(i + 32, LARGEST)))


def test_independent_reductions_cross_the_threads_together():
    before = """
        for i in threads(32, "threadIdx.x"):
            total = reduce_sum(x[i], across=[threadIdx.x])
            y[i] = total
            largest = reduce_max(x[i + 1], across=[threadIdx.x])
            y[i + 32] = largest
    """
    after = """
        for i in threads(32, "threadIdx.x"):
            total, largest = reduce_sum_max(x[i], x[i + 1], across=[threadIdx.x])
            y[i] = total
            y[i + 32] = largest
    """
    check(merge_combines, two_reductions(at(X, i + 1)), before, after)


@pytest.mark.parametrize(
    "function",
    [two_reductions(at(X, i) - TOTAL), two_reductions(at(Y, i)), two_reductions(at(X, i), "threadIdx.y")],
    ids=["needs the first result", "reads its store", "has other threads"],
)
def test_a_second_reduction_stays_apart_if_it(function):
    unchanged(merge_combines, function)


def test_a_label_is_compared_with_each_element_in_32_bits():
    before = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                label = t[0]
                for j in unrolled(4):
                    y[i * 4 + j] = 1.0 if i * 4 + j == label else 0.0
    """
    after = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                label = t[0]
                offset = int32(label - i * 4) if uint64(label - i * 4) <= 3 else -1
                for j in unrolled(4):
                    y[i * 4 + j] = 1.0 if int32(j) == offset else 0.0
    """
    one_hot = put(i * 4 + j, fold.select(i * 4 + j == LABEL, 1.0, 0.0))
    function = program(launch(threads(i, 32, Let(LABEL, at(T, 0)), unrolled(j, 4, one_hot))))
    check(hoist_tests, function, before, after)


def test_the_choices_for_a_bad_label_and_an_ignored_one_become_one():
    before = """
        for kernel in launch(1):
            label = t[0]
            for j in unrolled(4):
                y[j] = nan if n <= label else 0.0 if label < 0 else x[j]
    """
    after = """
        for kernel in launch(1):
            label = t[0]
            overridden = n <= label or label < 0
            override = nan if n <= label else 0.0
            for j in unrolled(4):
                y[j] = override if overridden else x[j]
    """
    value = fold.select(n <= LABEL, math.nan, fold.select(LABEL < 0, 0.0, at(X, j)))
    check(hoist_tests, program(launch(Let(LABEL, at(T, 0)), unrolled(j, 4, put(j, value)))), before, after)


@pytest.mark.parametrize(
    "body",
    [
        [when(n > 0, put(j, fold.select(j == at(T, 0), 1.0, 0.0)))],
        [Let(LABEL, at(T, j)), put(j, fold.select(j == LABEL, 1.0, 0.0))],
        [loop(k, n, put(j, fold.select(j + k == n, 1.0, 0.0)))],
        [put(j, fold.select(j == 2, 1.0, 0.0))],
    ],
    ids=["reads memory under a guard", "changes in the loop", "moves with an inner loop", "is a constant"],
)
def test_a_test_stays_in_the_loop_if_its_other_side(body):
    unchanged(hoist_tests, program(launch(unrolled(j, 4, *body))))


def exponentials(*outputs):
    buffers = [Buffer(f"y{number}", dtype, shape) for number, (dtype, shape) in enumerate(outputs)]
    stores = (
        Store(each, (i,) * len(each.shape), fold.cast(te.exp(at(X, i)), each.dtype)) for each in buffers
    )
    return Function("f", (X, *buffers), frozenset(buffers), (loop(i, n, *stores),))


def test_exp_is_approximated_for_half_results_and_their_scalar_loss():
    before = """
        for i in range(n):
            y0[i] = bfloat16(exp(x[i]))
            y1[()] = exp(x[i])
    """
    after = """
        for i in range(n):
            y0[i] = bfloat16(fast_exp(x[i]))
            y1[()] = fast_exp(x[i])
    """
    check(approximate_functions, exponentials(("bfloat16", (n,)), ("float32", ())), before, after)


@pytest.mark.parametrize(
    "outputs",
    [
        [("float32", ())],
        [("int32", (n,))],
        [("float16", (n,)), ("float32", (n,))],
        [("float16", (n,)), ("float64", ())],
    ],
    ids=str,
)
def test_exp_stays_exact_for_other_results(outputs):
    unchanged(approximate_functions, exponentials(*outputs))
