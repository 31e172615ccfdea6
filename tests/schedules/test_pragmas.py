"""``pragma``, which unrolls short loops by TVM's rule."""

import numpy as np
import pytest

import tedsl as te
from tedsl.ir.stmt import For, LoopKind, statements
from tests.codegen.cuda.building import bind, whole_numbers
from tests.devices import CUDA


def sums(rows=6, columns=4, terms=3):
    x, k = te.placeholder((rows, columns, terms), name="x"), te.reduce_axis((0, terms), "k")
    y = te.compute((rows, columns), lambda i, j: te.sum(x[i, j, k], axis=k), name="y")
    return te.create_schedule(y), x, y


def unrolled(schedule, args, target="llvm"):
    loops = (
        each for each in statements(te.lower(schedule, args, target=target).body) if isinstance(each, For)
    )
    return {each.variable.name for each in loops if each.kind is LoopKind.UNROLLED}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"auto_unroll_max_step": 2}, ""),
        ({"auto_unroll_max_step": 11}, "k"),
        ({"auto_unroll_max_step": 12, "unroll_explicit": False}, "jk"),
        ({"auto_unroll_max_step": 1500}, "ijk"),
        ({"auto_unroll_max_step": 1500, "auto_unroll_max_depth": 1}, "jk"),
        ({"auto_unroll_max_extent": 4}, "jk"),
    ],
)
def test_short_loops_are_unrolled_from_the_inside_out(settings, expected):
    s, x, y = sums()
    for name, value in settings.items():
        s[y].pragma(y.op.axis[0], name, value)
    s = te.Trace.from_json(s.trace.to_json()).replay([y])
    assert unrolled(s, [x, y]) == set(expected)
    np.testing.assert_array_equal(te.build(s, [x, y])(whole_numbers(6, 4, 3)), whole_numbers(6, 4, 3).sum(2))


def test_a_pragma_covers_only_its_own_loop_and_follows_it():
    s, x, y = sums()
    s[y].pragma(y.op.axis[1], "auto_unroll_max_step", 1500)
    s[y].split(y.op.axis[1], 2)
    assert unrolled(s, [x, y]) == {"j.outer", "j.inner", "k"}


def test_a_loop_that_stays_keeps_those_around_it():
    s, x, y = sums(terms=te.var("n"))
    s[y].pragma(y.op.axis[0], "auto_unroll_max_step", 1500)
    assert not unrolled(s, [x, y])


def test_loops_unrolled_by_hand_count_against_the_limit():
    s, x, y = sums(64, 16, 4)
    s[y].unroll(y.op.axis[0])
    s[y].pragma(y.op.axis[0], "auto_unroll_max_extent", 64)
    assert unrolled(s, [x, y]) == {"i", "k"}


@pytest.mark.cuda
def test_a_pragma_reaches_the_stages_inside_a_launch():
    s, x, y = sums()
    local = s.cache_write(y, "local")
    kernel_scope, i = s[y].split(s[y].op.axis[0], nparts=1)
    thread, _ = s[y].split(s[y].op.axis[1], 2)
    bind(s[y], blockIdx_x=i, threadIdx_x=thread)
    s[local].compute_at(s[y], thread)
    s[y].pragma(kernel_scope, "auto_unroll_max_step", 512)
    assert unrolled(s, [x, y], CUDA) == {"j", "k", "j.inner"}
    a = whole_numbers(6, 4, 3)
    np.testing.assert_array_equal(te.build(s, [x, y], CUDA)(a), a.sum(2))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("debug_skip_region",), "unknown pragma 'debug_skip_region'; use one of auto_unroll_max_step"),
        (("import_llvm", "text"), "use te.decl_tensor_intrin"),
        (("auto_unroll_max_step",), "takes a whole number from 0 up, not None"),
        (("auto_unroll_max_step", -1), "not -1"),
    ],
)
def test_a_wrong_pragma_is_refused(arguments, reason):
    s, _, y = sums()
    with pytest.raises(te.ScheduleError, match=reason):
        s[y].pragma(y.op.axis[0], *arguments)
    assert not s.trace.steps
