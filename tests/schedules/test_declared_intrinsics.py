import numpy as np
import pytest

import tedsl as te

# Each function differs from its formula on purpose, so that a result shows which of the two ran.
GEMV = """
define void @gemv(ptr %a, i64 %pitch, ptr %x, ptr %y) {
  %v = load <4 x float>, ptr %x, align 4
  call void @row(ptr %a, <4 x float> %v, ptr %y)
  %a1 = getelementptr float, ptr %a, i64 %pitch
  %y1 = getelementptr float, ptr %y, i64 1
  call void @row(ptr %a1, <4 x float> %v, ptr %y1)
  ret void
}
define void @row(ptr %a, <4 x float> %v, ptr %y) {
  %r = load <4 x float>, ptr %a, align 4
  %p = fmul <4 x float> %r, %v
  %old = load float, ptr %y
  %sum = call float @llvm.vector.reduce.fadd.v4f32(float %old, <4 x float> %p)
  %marked = fadd float %sum, 1000.0
  store float %marked, ptr %y
  ret void
}
"""


def gemv(source=GEMV, **options):
    a, x, k = te.placeholder((2, 4), name="a"), te.placeholder((4,), name="x"), te.reduce_axis((0, 4))
    y = te.compute((2,), lambda i: te.sum(a[i, k] * x[k], axis=k), name="y")
    return te.decl_tensor_intrin(y, [a, x], "gemv", source=source, **options)


def scheduled(intrinsic, term=lambda m, v, i, k: v[k] * m[i, k], reduce=te.sum, rows=2):
    n, depth = te.var("n"), 10
    m, v, k = (
        te.placeholder((n, depth), name="m"),
        te.placeholder((depth,), name="v"),
        te.reduce_axis((0, depth)),
    )
    out = te.compute((n,), lambda i: reduce(term(m, v, i, k), axis=k))
    s = te.create_schedule(out)
    (block, row), (step, inner) = s[out].split(out.op.axis[0], rows), s[out].split(k, 4)
    s[out].reorder(block, step, row, inner)
    s[out].parallel(block)
    s[out].tensorize(row, intrinsic)
    return s, [m, v, out]


@pytest.mark.parametrize("mark", [1000, 2000])
def test_whole_tiles_call_the_function_of_their_declaration_and_edges_run_the_formula(mark):
    m, v = np.arange(50, dtype=np.float32).reshape(5, 10), np.arange(10, dtype=np.float32)
    kernel = te.build(*scheduled(gemv(GEMV.replace("1000", str(mark)))))
    np.testing.assert_array_equal(kernel(m, v), m @ v + np.array([2, 2, 2, 2, 0]) * mark)


def test_a_stencil_gets_the_corner_of_its_window():
    source = """define void @body(ptr %x, ptr %y) {
      %a = load <4 x i32>, ptr %x, align 4
      %next = getelementptr i32, ptr %x, i64 1
      %b = load <4 x i32>, ptr %next, align 4
      %d = sub <4 x i32> %a, %b
      store <4 x i32> %d, ptr %y, align 4
      ret void }"""
    tile, x = te.placeholder((5,), "int32"), te.placeholder((2, 12), "int32")
    formula = te.compute((4,), lambda i: tile[i + 1] - tile[i])
    y = te.compute((2, 9), lambda r, i: x[r, i + 3] - x[r, i + 2])
    s = te.create_schedule(y)
    s[y].tensorize(
        s[y].split(y.op.axis[1], 4)[1], te.decl_tensor_intrin(formula, [tile], "body", source=source)
    )
    values = (np.arange(24, dtype=np.int32) ** 2).reshape(2, 12)
    np.testing.assert_array_equal(te.build(s, [x, y])(values), np.diff(values)[:, 2:] * ([-1] * 8 + [1]))


def test_a_function_that_the_process_lacks_is_reported():
    with pytest.raises(te.TargetError, match="this process has no function gemv"):
        te.build(*scheduled(gemv(None)))(np.ones((2, 10), np.float32), np.ones(10, np.float32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"term": lambda m, v, i, k: m[i, k] + v[k]}, "where 'y' has"),
        ({"term": lambda m, v, i, k: m[i, k] * v[9 - k]}, "'v' does not lie as 'x' does"),
        ({"reduce": te.max}, "reduces in another way"),
        ({"rows": 3}, r"extents \[3\], and those of 'y' \[2\]"),
    ],
)
def test_loops_that_differ_from_the_formula_are_refused(options, message):
    with pytest.raises(te.ScheduleError, match=message):
        te.lower(*scheduled(gemv(), **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "void gemv() {}"}, "is no LLVM IR"),
        ({"source": "define void @gemv(ptr %a) { ret void }"}, r"of type void \(ptr, i64, ptr, ptr\)"),
        ({"features": ["neon", "sse2"]}, r"needs a CPU, with \+neon"),
        ({"features": "avx2"}, "takes a list"),
    ],
)
def test_a_declaration_that_cannot_run_is_refused(options, message):
    with pytest.raises(te.ScheduleError, match=message):
        te.build(*scheduled(gemv(**options)))
