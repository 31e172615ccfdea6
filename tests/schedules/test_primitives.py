"""What each primitive does to the loops, and that the result stays."""

import re

import numpy as np
import pytest

import tedsl as te
from tests.programs import loops, run, whole_numbers

pytestmark = pytest.mark.filterwarnings("error::tedsl.PlacementWarning")

X = te.placeholder((12, 20), name="x")
k = te.reduce_axis((0, 20), "k")
DOUBLE = te.compute((12, 20), lambda i, j: X[i, j] * 2, name="double")
PLUS = te.compute((12, 20), lambda i, j: DOUBLE[i, j] + 1, name="plus")
SUMS = te.compute((12,), lambda i: te.sum(DOUBLE[i, k], axis=k), name="sums")
x = whole_numbers((12, 20))
EXPECTED = {DOUBLE: x * 2, PLUS: x * 2 + 1, SUMS: (x * 2).sum(1)}
i, j = PLUS.op.axis


def checked(s):
    """Return the loops of ``s``, having seen that it computes what it should."""
    outputs = [op.output(0) for op in s.outputs]
    results = run(outputs, {X: x}, s)
    for output, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
        np.testing.assert_array_equal(result, EXPECTED[output])
    return loops(s)


def headers(text):
    return re.findall(r"for (\w+) in (.*):", text)


@pytest.fixture
def s():
    schedule = te.create_schedule(PLUS)
    schedule[DOUBLE].compute_inline()
    return schedule


def test_split_by_factor_and_by_parts(s):
    s[PLUS].split(i, factor=4)
    s[PLUS].split(j, nparts=4)
    assert [bounds for _, bounds in headers(checked(s))] == ["range(3)", "range(4)", "range(4)", "range(5)"]


def test_a_factor_that_does_not_divide_shortens_the_last_run(s):
    s[PLUS].split(j, factor=8)
    text = checked(s)
    assert "if " not in text
    assert "min(" in text


def test_fuse_gives_a_flat_loop(s):
    s[PLUS].fuse(i, j)
    assert headers(checked(s)) == [("i_j", "range(240)")]


def test_tile_is_two_splits_and_a_reorder(s):
    s[PLUS].tile(i, j, 3, 5)
    assert [name for name, _ in headers(checked(s))] == ["i_outer", "j_outer", "i_inner", "j_inner"]


def test_marks_show_in_the_loops_and_serial_takes_one_back(s):
    outer, lane = s[PLUS].split(j, 4)
    s[PLUS].parallel(i)
    s[PLUS].unroll(outer)
    s[PLUS].vectorize(lane)
    text = checked(s)
    assert [bounds for _, bounds in headers(text)] == ["parallel(12)", "unrolled(5)"]
    assert "lanes(4)" in text
    s[PLUS].serial(i)
    assert "parallel" not in checked(s)


def test_a_virtual_thread_is_an_unrolled_loop(s):
    s[PLUS].bind(s[PLUS].split(j, nparts=2)[0], te.thread_axis("vthread"))
    assert ("j_outer", "unrolled(2)") in headers(checked(s))


def test_compute_root_undoes_inlining(s):
    assert "double" not in checked(s)
    s[DOUBLE].compute_root()
    assert "double = allocate(float32[12, 20])" in checked(s)


def test_compute_at_follows_its_loop_through_a_split(s):
    s[DOUBLE].compute_at(s[PLUS], i)
    s[PLUS].split(i, 4)
    assert "double = allocate(float32[20])" in checked(s)


def test_compute_with_gives_two_outputs_one_loop():
    s = te.create_schedule([PLUS, SUMS])
    s[SUMS].compute_with(s[PLUS], i)
    s[DOUBLE].compute_at(s[PLUS], i)
    text = checked(s)
    assert text.count("range(12)") == 1
    assert "double = allocate(float32[20])" in text


def test_cache_read_copies_a_tile_in_the_layout_asked_for():
    s = te.create_schedule(PLUS)
    copy = s.cache_read(DOUBLE, "local", [PLUS])
    s[copy].compute_at(s[PLUS], s[PLUS].tile(i, j, 3, 5)[1])
    s[copy].reorder_storage(*copy.op.axis[::-1])
    assert 'double_local = allocate(float32[5, 3], "local")' in checked(s)


def test_cache_write_moves_the_reduction_to_the_new_stage():
    s = te.create_schedule(SUMS)
    cache = s.cache_write(SUMS, "local")
    assert (len(s[SUMS].op.reduce_axis), len(s[cache].op.reduce_axis)) == (0, 1)
    assert list(s[SUMS].op.input_tensors) == [cache]
    s[cache].compute_at(s[SUMS], s[SUMS].split(SUMS.op.axis[0], 4)[0])
    assert 'sums_local = allocate(float32[4], "local")' in checked(s)


@pytest.mark.parametrize(("factor_axis", "shape"), [(0, (3, 12)), (1, (12, 3)), (-1, (12, 3))])
def test_rfactor_puts_the_new_axis_where_asked_and_frees_it_for_threads(factor_axis, shape):
    s = te.create_schedule(SUMS)
    partial = s.rfactor(SUMS, s[SUMS].split(k, 7)[0], factor_axis)
    assert partial.shape == shape
    s[partial].parallel(partial.op.axis[factor_axis])
    assert "parallel(3)" in checked(s)


def test_prefetch_names_the_row_that_a_later_iteration_reads(s):
    s[PLUS].prefetch(X, i, 2)
    assert "prefetch(x[i + 2, " in checked(s)


def test_aligned_streaming_stores_write_every_element_at_any_address(s):
    s[PLUS].vectorize(s[PLUS].split(s[PLUS].align(j, 8), 8)[1])
    s[PLUS].stream()
    assert "streaming(" in checked(s)
    kernel, memory = te.build(s, [X, PLUS]), np.zeros(260, "float32")
    for start in range(8):
        memory[:] = 0
        kernel(x, memory[start : start + 240].reshape(12, 20))
        np.testing.assert_array_equal(memory, np.pad(EXPECTED[PLUS].ravel(), (start, 20 - start)))


def test_store_in_saves_the_allocation():
    s = te.create_schedule(PLUS)
    s[DOUBLE].compute_at(s[PLUS], i)
    s[DOUBLE].store_in(PLUS)
    assert "allocate" not in checked(s)


def test_store_in_is_passed_over_where_the_value_would_be_lost():
    mirrored = te.compute((12, 20), lambda i, j: DOUBLE[i, 19 - j], name="mirrored")
    s = te.create_schedule(mirrored)
    s[DOUBLE].store_in(mirrored)
    np.testing.assert_array_equal(run(mirrored, {X: x}, s), x[:, ::-1] * 2)


def test_a_placement_that_the_finished_schedule_cannot_honour_is_undone_with_a_warning():
    last = te.compute((12, 20), lambda i, j: PLUS[i, j], name="last")
    s = te.create_schedule(last)
    s[DOUBLE].compute_at(s[last], last.op.axis[0])
    with pytest.warns(te.PlacementWarning, match="'plus' reads it outside that loop"):
        np.testing.assert_array_equal(run(last, {X: x}, s), EXPECTED[PLUS])


def test_a_template_of_the_users_schedules_its_tag_and_the_rest_is_automatic(monkeypatch):
    from tedsl.schedules.templates.registry import TEMPLATES

    monkeypatch.setitem(TEMPLATES, ("sevens", "llvm"), None)

    @te.register_template("sevens", "llvm")
    def by_sevens(s, tensor, target):
        s[tensor].split(tensor.op.axis[1], 7)

    tagged = te.compute((12, 20), lambda i, j: DOUBLE[i, j] + 1, name="tagged", tag="sevens")
    s = te.auto_schedule(tagged)
    assert [int(axis.extent) for axis in s[tagged].leaf_iter_vars] == [12, 3, 7]
    assert "double" not in loops(s)
    np.testing.assert_array_equal(run(tagged, {X: x}, s), EXPECTED[PLUS])
    with pytest.raises(te.ScheduleError, match="a tag of your own"):
        te.register_template(te.tag.ELEMWISE)
