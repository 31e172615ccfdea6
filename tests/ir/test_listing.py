"""The loop IR reads like code that a person wrote."""

import re
import textwrap

import pytest

import tedsl as te
from tedsl.ir import fold
from tedsl.ir.expr import ZERO
from tedsl.ir.names import Names
from tedsl.ir.stmt import Allocate, Buffer, Store
from tests.codegen.loops import T, X, Y, at, i, loop, n, program, put


def text(*body):
    return textwrap.dedent(str(program(*body)).partition("\n")[2]).splitlines()


def test_a_value_that_several_statements_use_is_named_once_and_a_scalar_has_no_index():
    label = fold.select((at(T, i) >= 0) & (at(T, i) < n), at(T, i), ZERO)
    picked = Buffer("picked", "float32", ())
    assert text(loop(i, n, Allocate(picked), Store(picked, (), at(X, label)), put(label, at(picked)))) == [
        "for i in range(n):",
        "    t_index = t[i] if 0 <= t[i] < n else 0",
        "    picked = x[t_index]",
        "    y[t_index] = picked",
    ]


def test_a_name_does_not_outlive_a_store_to_what_it_read():
    value = at(Y, 0) * at(Y, 1) + at(Y, 2) * at(Y, 3)
    assert text(put(ZERO, value * 2), put(ZERO, value * 3))[1:] == [
        "y[0] = added * 2.0",
        "added_1 = y[0] * y[1] + y[2] * y[3]",
        "y[0] = added_1 * 3.0",
    ]


def test_a_short_value_that_is_used_three_times_is_named_after_what_computes_it():
    gap = 1 - at(X, i)
    assert text(loop(i, n, put(i, fold.call("exp", gap) * gap + fold.call("log", gap))))[1:] == [
        "    difference = 1.0 - x[i]",
        "    y[i] = exp(difference) * difference + log(difference)",
    ]


def test_the_loops_of_a_loss_check_a_label_once_and_copy_no_total():
    logits, labels = te.placeholder((8, 1024), name="logits"), te.placeholder((8,), "int64", "labels")
    step = te.jit(te.value_and_grad(te.nn.softmax_cross_entropy), target="llvm -mcpu=haswell")
    loops = te.report.inspect(step, logits, labels).ir("build_loops")
    assert loops.count("report_bad_index") == 1
    assert "= reduce_max(" in loops and not re.search(r"\w = \w+_total$", loops, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("i.outer", "i_outer"),
        ("i.j.inner", "ij_inner"),
        ("b.y.f.outer.outer.z.outer.outer", "byfz_ooo"),
        ("row.column.outer.inner", "row_column_oi"),
        ("block.inner.weight", "block_inner_weight"),
    ],
)
def test_a_loop_of_many_splits_has_a_short_name(name, short):
    assert Names().fresh(name) == short


def test_a_store_that_keeps_an_extreme_says_so():
    store = Store(Y, (at(T, i),), at(X, i), mode="max")
    assert text(loop(i, n, store))[1:] == ["    y[t[i]] = max(y[t[i]], x[i])"]
