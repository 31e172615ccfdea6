"""Each pass on a small program: the loops before, and the loops after."""

from dataclasses import replace

import tedsl as te
from tedsl.codegen.passes.check_first import check_first
from tedsl.codegen.passes.drop_repeated_checks import drop_repeated_checks
from tedsl.codegen.passes.expand_math import expand_math
from tedsl.codegen.passes.fuse_multiply_adds import fuse_multiply_adds
from tedsl.codegen.passes.hoist_guards import hoist_guards
from tedsl.codegen.passes.partition import partition_loops
from tedsl.codegen.passes.simplify import simplify_loops
from tedsl.codegen.passes.strip_mine import strip_mine
from tedsl.codegen.passes.unroll_limit import limit_unrolling
from tedsl.codegen.passes.vectorize import vectorize
from tedsl.codegen.passes.version_loops import version_loops
from tedsl.ir.expr import ZERO
from tedsl.ir.fold import as_expr
from tedsl.ir.stmt import Allocate, Buffer, If, LoopKind, Store
from tedsl.target import parse_target
from tests.codegen.loops import (
    HASWELL,
    T,
    X,
    Y,
    at,
    bad_label,
    check,
    i,
    j,
    k,
    loop,
    n,
    program,
    put,
    vector,
    when,
)


def test_strip_mining_fits_a_long_loop_to_the_registers():
    before = """
        for i in vectorized(n):
            y[i] = 1.0
    """
    after = """
        for i_strip in range((n + 7) // 8):
            for i_lane in vectorized(8):
                if i_strip * 8 + i_lane < n:
                    y[i_strip * 8 + i_lane] = 1.0
    """
    check(strip_mine, program(vector(i, n, put(i))), before, after)


def test_a_loop_of_symbolic_extent_is_not_unrolled():
    function = program(loop(i, n, put(i), kind=LoopKind.UNROLLED))
    check(
        limit_unrolling,
        function,
        "for i in unrolled(n):\n    y[i] = 1.0",
        "for i in range(n):\n    y[i] = 1.0",
    )


def test_unrolling_is_limited_on_both_sides_of_a_branch():
    before = """
        if n < 4:
            y[0] = 1.0
        else:
            for i in unrolled(n):
                y[i] = 1.0
    """
    function = program(If(n < 4, (put(ZERO),), (loop(i, n, put(i), kind=LoopKind.UNROLLED),)))
    check(limit_unrolling, function, before, before.replace("unrolled", "range"))


def test_a_guard_rises_until_it_can_shorten_a_loop():
    before = """
        for i in range(9):
            for j in range(4):
                if i < n and 2 < n:
                    y[i] = 1.0
    """
    after = """
        if 2 < n:
            for i in range(min(9, n)):
                for j in range(4):
                    y[i] = 1.0
    """
    check(hoist_guards, program(loop(i, 9, loop(j, 4, when((i < n) & (n > 2), put(i))))), before, after)


def test_partitioning_leaves_the_guard_in_the_tail_alone():
    before = """
        for i in range(10):
            for j in vectorized(4):
                if i * 4 + j < 38:
                    y[i * 4 + j] = 1.0
    """
    after = """
        for i in range(9):
            for j in vectorized(4):
                y[i * 4 + j] = 1.0
        for i in range(9, 10):
            for j in vectorized(4):
                if i * 4 + j < 38:
                    y[i * 4 + j] = 1.0
    """
    function = program(loop(i, 10, vector(j, 4, when(i * 4 + j < 38, put(i * 4 + j)))))
    check(partition_loops, function, before, after)


def test_only_the_vector_that_holds_the_label_looks_for_it():
    before = """
        for i in range(n):
            for j in vectorized(8):
                y[i * 8 + j] = 1.0 if i * 8 + j == t[0] else 2.0
    """
    after = """
        for i in range(n):
            for j in vectorized(8):
                if uint64(t[0] - i * 8) < 8:
                    y[i * 8 + j] = 1.0 if int32(j) == int32(t[0] - i * 8) else 2.0
                else:
                    y[i * 8 + j] = 2.0
    """
    store = put(i * 8 + j, te.if_then_else(i * 8 + j == at(T, 0), 1.0, 2.0))
    check(version_loops, program(loop(i, n, vector(j, 8, store))), before, after)


def test_vectorising_turns_guards_into_masks_and_widens_what_a_lane_allocates():
    own = Buffer("own", "float32", ())
    before = """
        for j in vectorized(4):
            own = 2.0
            if j < n:
                y[j] = x[j] * own
    """
    after = """
        own = allocate(float32[4])
        own[lanes(4)] = 2.0
        where lanes(4) < n: y[lanes(4)] = load(x[lanes(4)], where=lanes(4) < n) * own[lanes(4)]
    """
    body = Allocate(own), Store(own, (), as_expr(2.0)), when(j < n, put(j, at(X, j) * at(own)))
    check(vectorize, program(vector(j, 4, *body)), before, after)


def test_simplifying_drops_what_the_loops_decide():
    before = """
        for i in range(n):
            for j in range(1):
                if i + j < n:
                    y[(i * 4 + j) // 4] = 1.0
            for k in range(0):
                y[k] = 1.0
    """
    function = program(loop(i, n, loop(j, 1, when(i + j < n, put((i * 4 + j) // 4))), loop(k, 0, put(k))))
    check(simplify_loops, function, before, "for i in range(n):\n    y[i] = 1.0")


def test_a_check_that_has_certainly_run_is_not_repeated():
    before = """
        for i in range(n):
            if t[0] < 0: report_bad_index(t[0], n)
            if t[0] < 0: report_bad_index(t[0], n)
        if t[0] < 0: report_bad_index(t[0], n)
    """
    after = """
        for i in range(n):
            if t[0] < 0: report_bad_index(t[0], n)
        if t[0] < 0: report_bad_index(t[0], n)
    """
    check(drop_repeated_checks, program(loop(i, n, bad_label(0), bad_label(0)), bad_label(0)), before, after)


def test_a_kernel_that_overwrites_its_input_checks_first():
    before = """
        assert y is x
        for i in range(n):
            if t[i] < 0: report_bad_index(t[i], n)
            y[i] = 1.0
    """
    after = """
        assert y is x
        for i in range(n):
            if t[i] < 0: report_bad_index(t[i], n)
        for i in range(n):
            if t[i] < 0: report_bad_index(t[i], n)
            y[i] = 1.0
    """
    function = replace(program(loop(i, n, bad_label(i), put(i))), overwrites=((Y, X),))
    check(check_first, function, before, after)
    assert check_first(function, HASWELL).body[0].body[0].stops


def test_a_product_fuses_with_an_addition_and_not_with_a_subtraction():
    a = at(X, 0)
    function, before = program(put(ZERO, (a * a + a) * a - a)), "y[0] = (x[0] * x[0] + x[0]) * x[0] - x[0]"
    check(fuse_multiply_adds, function, before, "y[0] = fma(x[0], x[0], x[0]) * x[0] - x[0]")
    baseline = parse_target("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64")
    check(fuse_multiply_adds, function, before, before, baseline)


def test_only_a_function_that_the_cpu_lacks_is_written_out():
    function, before = program(put(ZERO, te.rsqrt(te.round(at(X, 0))))), "y[0] = rsqrt(round(x[0]))"
    check(expand_math, function, before, "y[0] = 1.0 / sqrt(round(x[0]))")


def test_math_functions_become_arithmetic():
    function = program(put(ZERO, te.exp(at(X, 0))))
    assert "exp(" in str(function)
    assert "exp(" not in str(expand_math(function, HASWELL))
