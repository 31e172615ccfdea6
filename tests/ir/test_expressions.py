import math
import sys
import threading

import numpy as np
import pytest

import tedsl as te
from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, promote
from tedsl.ir.expr import Var
from tedsl.ir.names import Names
from tedsl.ir.paths import ALWAYS, path_condition, paths_to
from tedsl.ir.walk import post_order, substitute

a, b, i = Var("a", "float32"), Var("b", "float32"), Var("i")


def test_equal_nodes_are_one_object_and_constants_differ_by_their_bits():
    assert a * b + 1 is a * b + 1
    assert te.const(0.0) is not te.const(-0.0)
    assert te.const(1) is not te.const(True)
    assert te.const(math.nan) is te.const(math.nan)
    assert Var("i") is not i


def test_threads_that_build_the_same_node_get_the_same_object():
    results, before = [], sys.getswitchinterval()
    threads = [
        threading.Thread(target=lambda: results.append([i + step for step in range(1000, 3000)]))
        for _ in range(4)
    ]
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(before)
    assert [len(set(nodes)) for nodes in zip(*results, strict=True)] == [1] * 2000


@pytest.mark.parametrize(
    ("value", "text"), [(a - a, "a - a"), (a * 0, "a * 0.0"), (a + 0, "a + 0.0")], ids=str
)
def test_no_fold_changes_what_nan_or_a_signed_zero_would_give(value, text):
    assert str(value) == text


@pytest.mark.parametrize("symbol", ["+", "-", "*", "//", "%", "<<", ">>", "&", "<"])
def test_constants_fold_as_numpy_computes(symbol):
    for left in -128, -9, 0, 7, 127:
        for right in -4, -1, 0, 3, 100:
            with np.errstate(all="ignore"):
                expected = eval(f"x {symbol} y", {"x": np.int8(left), "y": np.int8(right)})
            assert int(fold.binary(symbol, te.const(left, "int8"), te.const(right, "int8"))) == expected


def test_promotion_is_pytorchs():
    torch = pytest.importorskip("torch")
    names = [name for name in BITS if name not in ("uint16", "uint32", "uint64")]
    for left in names:
        for right in names:
            expected = torch.promote_types(getattr(torch, left), getattr(torch, right))
            assert f"torch.{promote(left, right)}" == str(expected)


def test_python_cannot_branch_on_a_run_time_value():
    with pytest.raises(te.DTypeError, match="if_then_else"):
        bool(a > 0)


def test_the_printer_keeps_just_the_parentheses_that_matter():
    assert str((a + b) * a - (b - a) / (a * b)) == "(a + b) * a - (b - a) / (a * b)"
    assert (
        str(te.if_then_else((i > 0) & ((i < 4) | (a < b)), a, -b))
        == "a if 0 < i and (i < 4 or a < b) else -b"
    )


def test_a_value_shared_through_100_levels_is_walked_and_printed_once():
    value = a
    for _ in range(100):
        value = value * value
    assert len(post_order([substitute(value, {a: b})])) == 101
    assert len(str(value)) <= 400


def test_a_path_holds_exactly_when_its_node_is_evaluated():
    value = b
    for step in range(40):
        value = te.if_then_else(i == step, a if step % 3 else te.const(1.0), value)
    paths = paths_to([value])
    for point in range(42):
        assert bool(substitute(path_condition(paths[a]), {i: te.const(point)})) == (
            point < 40 and point % 3 > 0
        )
        assert bool(substitute(path_condition(paths[b]), {i: te.const(point)})) == (point >= 40)
    assert paths_to([te.if_then_else(i > 0, a + 1, a * 2)])[a] == [ALWAYS]


def test_any_text_becomes_a_distinct_identifier():
    names = Names()
    made = [names.fresh(text) for text in ("for", "", "", "é", "a.b", "a_b", "a_b_1", "9", '"\n', "x" * 999)]
    assert len(set(made)) == len(made)
    assert all(name.isidentifier() and name.isascii() and name != "for" and len(name) < 60 for name in made)
