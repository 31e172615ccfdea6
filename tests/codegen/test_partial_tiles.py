import numpy as np
import pytest

import tedsl as te


def test_a_region_in_a_loop_fused_from_one_row_is_one_tile_although_the_last_is_partial():
    x = te.placeholder((3, 10), name="x")
    flat = te.compute((30,), lambda i: x[i // 10, i % 10] * 2, "flat")
    rows = te.compute((3, 10), lambda i, j: flat[i * 10 + j] + 1, "rows")
    y = te.compute((3, 10), lambda i, j: rows[i, j] * 3, "y")
    s = te.create_schedule(y)
    s[rows].compute_at(s[y], y.op.axis[0])
    s[flat].compute_at(s[rows], s[rows].split(s[rows].fuse(*rows.op.axis), 4)[0])
    assert "flat = allocate(float32[4]" in str(te.lower(s, [x, y]))
    values = np.arange(30, dtype="float32").reshape(3, 10)
    np.testing.assert_array_equal(te.build(s, [x, y])(values), 6 * values + 3)


@pytest.mark.parametrize(("cpu", "is_masked"), [("haswell", False), ("skylake-avx512", True)])
def test_the_idle_lanes_of_a_sum_are_masked_only_where_that_is_free(cpu, is_masked):
    x, k = te.placeholder((20, 5), name="x"), te.reduce_axis((0, 20), "k")
    y = te.compute((5,), lambda j: te.sum(x[k, j], axis=k), "y")
    s = te.create_schedule(y)
    outer, lanes = s[y].split(y.op.axis[0], 8)
    s[y].reorder(outer, k, lanes)
    s[y].vectorize(lanes)
    lines = str(te.lower(s, [x, y], target=f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}")).splitlines()
    (step,) = (line for line in lines if line.lstrip().startswith("y_acc[") and " + " in line)
    assert (" else " in step) == is_masked
    values = np.arange(100, dtype="float32").reshape(20, 5)
    np.testing.assert_array_equal(te.build(s, [x, y])(values), values.sum(0))
