"""Programs in the idiom of TVM's classic tensor expressions, with only the imports changed."""

import numpy as np
import pytest

import tedsl as te
import tedsl as tvm
from tests.devices import CUDA
from tests.programs import run, whole_numbers

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error::tedsl.PlacementWarning")]


def test_vector_addition_with_a_scalar_and_a_size_among_the_arguments():
    n, alpha = te.var("n"), te.var("alpha", dtype="float32")
    A, B = te.placeholder((n,), name="A"), te.placeholder(n, name="B", dtype="float32")
    C = te.compute(A.shape, lambda *i: alpha * A(*i) + B[i], name="C")
    s = te.create_schedule(C.op)
    bx, tx = s[C].split(C.op.axis[0], factor=64)
    s[C].bind(bx, te.thread_axis("blockIdx.x"))
    s[C].bind(tx, te.thread_axis("threadIdx.x"))
    assert "def add" in str(tvm.lower(s, [n, alpha, A, B, C], simple_mode=True, name="add"))
    a, b, c = whole_numbers(100), whole_numbers(100, seed=1), np.zeros(100, C.dtype)
    tvm.build(s, [n, alpha, A, B, C], CUDA, name="add")(100, 2.0, a, b, c)
    np.testing.assert_array_equal(c, 2 * a + b)
    assert list(C.op.input_tensors) == [A, B]


def test_a_reduction_across_threads_by_rfactor_and_a_store_predicate():
    n, m = te.size_var("n"), te.size_var("m")
    A, k = te.placeholder((n, m), name="A"), te.reduce_axis((0, m), "k")
    B = te.compute((n,), lambda i: te.sum(A[i][k], k), name="B")
    s = te.create_schedule(B.op)
    BF = s.rfactor(B, s[B].split(B.op.reduce_axis[0], factor=16)[1])
    xo, xi = s[B].split(s[B].op.axis[0], factor=8)
    s[B].bind(xo, te.thread_axis("blockIdx.x"))
    s[B].bind(xi, te.thread_axis("threadIdx.y"))
    tx = te.thread_axis("threadIdx.x")
    s[B].bind(s[B].op.reduce_axis[0], tx)
    s[BF].compute_at(s[B], s[B].op.reduce_axis[0])
    s[B].set_store_predicate(tx.var.equal(0))
    a = whole_numbers((19, 45))
    np.testing.assert_array_equal(run(B, {A: a}, s, CUDA), a.sum(1))


def test_an_argmax_from_a_reducer_of_pairs():
    argmax = te.comm_reducer(
        lambda x, y: tuple(te.if_then_else(x[1] >= y[1], a, b) for a, b in zip(x, y, strict=True)),
        lambda t0, t1: (te.const(-1, t0), te.min_value(t1)),
        name="argmax",
    )
    A, k = te.placeholder((6, 30), "int32"), te.reduce_axis((0, 30), "k")
    where, value = te.compute((6,), lambda i: argmax((k.var, A[i, k]), axis=k), name="T")
    s = te.create_schedule(where.op)
    partial, _ = s.rfactor(where, s[where].split(k, factor=4)[0])
    s[partial].parallel(partial.op.axis[0])
    a = np.random.default_rng(0).permutation(180).reshape(6, 30)
    np.testing.assert_array_equal(run([where, value], {A: a}, s), [a.argmax(1), a.max(1)])


@pytest.mark.parametrize("target", ["llvm", CUDA])
def test_a_scan_whose_step_has_two_stages(target):
    m, n = te.var("m"), te.var("n")
    X, state = te.placeholder((m, n), name="X"), te.placeholder((m, n))
    init = te.compute((1, n), lambda _, i: X[0, i])
    doubled = te.compute((m, n), lambda t, i: state[t - 1, i] * 2, name="doubled")
    update = te.compute((m, n), lambda t, i: doubled[t, i] + X[t, i], name="update")
    result = te.scan(init, update, state, inputs=[X])
    s = te.create_schedule(result.op)
    for stage in init, update:
        xo, xi = s[stage].split(stage.op.axis[1], factor=32)
        if target == CUDA:
            s[stage].bind(xo, te.thread_axis("blockIdx.x"))
            s[stage].bind(xi, te.thread_axis("threadIdx.x"))
    s[doubled].compute_at(s[update], xi if target == CUDA else xo)
    x = whole_numbers((5, 70))
    expected = [sum(x[u] * 2 ** (t - u) for u in range(t + 1)) for t in range(5)]
    np.testing.assert_array_equal(run(result, {X: x}, s, target), expected)


def test_a_product_with_an_explicit_packing_stage_and_a_write_cache():
    A, B, k = te.placeholder((40, 24)), te.placeholder((24, 48)), te.reduce_axis((0, 24), "k")
    packed = te.compute((3, 24, 16), lambda big, k, little: B[k, big * 16 + little], name="packed")
    C = te.compute(
        (40, 48), lambda i, j: te.sum(A[i, k] * packed[te.indexdiv(j, 16), k, te.indexmod(j, 16)], axis=k)
    )
    s = te.create_schedule(C.op)
    CC = s.cache_write(C, "global")
    mo, no, _, ni = s[C].tile(C.op.axis[0], C.op.axis[1], x_factor=16, y_factor=16)
    s[CC].compute_at(s[C], no)
    mc, nc = s[CC].op.axis
    ko, ki = s[CC].split(s[CC].op.reduce_axis[0], factor=4)
    s[CC].reorder(ko, mc, ki, nc)
    s[CC].vectorize(nc)
    s[CC].unroll(ki)
    s[C].vectorize(ni)
    s[C].parallel(mo)
    s[packed].vectorize(s[packed].op.axis[2])
    a, b = whole_numbers((40, 24)), whole_numbers((24, 48), seed=1)
    np.testing.assert_array_equal(run(C, {A: a, B: b}, s), a @ b)


def test_a_product_through_shared_memory_with_virtual_threads():
    A, B, k = te.placeholder((20, 40), name="A"), te.placeholder((20, 40), name="B"), te.reduce_axis((0, 20))
    C = te.compute((40, 40), lambda i, j: te.sum(A[k, i] * B[k, j], axis=k), name="C")
    s = te.create_schedule(C.op)
    shared = [s.cache_read(each, "shared", [C]) for each in (A, B)]
    local = [s.cache_read(each, "local", [C]) for each in shared]
    CC = s.cache_write(C, "local")
    threads = [te.thread_axis((0, 4), f"threadIdx.{name}") for name in "yx"]
    levels = []
    for axis, name, thread in zip(C.op.axis, "yx", threads, strict=True):
        block, rest = s[C].split(axis, factor=32)
        virtual, rest = s[C].split(rest, nparts=2)
        own, inner = s[C].split(rest, nparts=4)
        s[C].bind(block, te.thread_axis(f"blockIdx.{name}"))
        s[C].bind(virtual, te.thread_axis((0, 2), "vthread", name=f"v{name}"))
        s[C].bind(own, thread)
        levels.append((block, virtual, own, inner))
    s[C].reorder(*(axis for pair in zip(*levels, strict=True) for axis in pair))
    s[CC].compute_at(s[C], levels[1][2])
    ko, ki = s[CC].split(s[CC].op.reduce_axis[0], factor=8)
    s[CC].reorder(ko, ki, *s[CC].op.axis)
    for tile, fragment in zip(shared, local, strict=True):
        s[tile].compute_at(s[CC], ko)
        s[fragment].compute_at(s[CC], ki)
        for axis, thread in zip(s[tile].op.axis, threads, strict=True):
            s[tile].bind(s[tile].split(axis, nparts=4)[0], thread)
    a, b = whole_numbers((20, 40)), whole_numbers((20, 40), seed=1)
    np.testing.assert_array_equal(run(C, {A: a, B: b}, s, CUDA), a.T @ b)


def test_a_padded_convolution_with_the_padding_inlined():
    image, weights = te.placeholder((7, 9)), te.placeholder((3, 3))
    padded = te.compute(
        (9, 11),
        lambda y, x: te.if_then_else(
            te.all(y >= 1, y - 1 < 7, x >= 1, x - 1 < 9), image[y - 1, x - 1], te.const(0.0, "float32")
        ),
    )
    dy, dx = te.reduce_axis((0, 3), name="dy"), te.reduce_axis((0, 3), name="dx")
    out = te.compute((7, 9), lambda y, x: te.sum(padded[y + dy, x + dx] * weights[dy, dx], axis=[dy, dx]))
    s = te.create_schedule([out.op])
    s[padded].compute_inline()
    s[out].vectorize(s[out].split(s[out].fuse(*s[out].op.axis), 8)[1])
    a, w = whole_numbers((7, 9)), whole_numbers((3, 3), seed=1)
    expected = (np.lib.stride_tricks.sliding_window_view(np.pad(a, 1), (3, 3)) * w).sum((2, 3))
    np.testing.assert_array_equal(run(out, {image: a, weights: w}, s), expected)


def test_division_that_truncates():
    a, b = te.placeholder((6,), "int32"), te.placeholder((6,), "int32")
    x, y = np.array([-9, -8, 9, 9, -9, 0]), np.array([4, 4, -4, 4, -4, -4])
    results = run([te.truncdiv(a, b), te.truncmod(a, b)], {a: x, b: y})
    np.testing.assert_array_equal(results, [np.trunc(x / y), np.fmod(x, y)])


def test_axes_and_tensors_are_found_in_their_lists():
    A, other = te.placeholder((4, 8)), te.placeholder((4, 8))
    k = te.reduce_axis((0, 8))
    B = te.compute((4,), lambda i: te.sum(A[i, k], axis=k))
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(k, 2)
    loops = s[B].leaf_iter_vars
    assert inner in loops and k not in loops and loops.index(outer) == 1 and loops.count(inner) == 1
    assert A in B.op.input_tensors and other not in B.op.input_tensors
    assert k in B.op.reduce_axis and k not in B.op.axis
    with pytest.raises(ValueError, match="'k' is not among"):
        loops.index(k)


def test_a_size_is_worked_out_from_a_multiple_of_it(target):
    m = te.var("m")
    A = te.placeholder((8 * m + 1,), name="A")
    B = te.compute((m,), lambda i: A[8 * i + 8], name="B")
    kernel = tvm.build(te.auto_schedule(B, target=target), [A, B], target)
    for count in 3, 5, 0:
        a = whole_numbers(8 * count + 1)
        np.testing.assert_array_equal(kernel(a), a[8::8])
    with pytest.raises(te.ShapeError, match=r"'A' must have shape \(17,\), but has shape \(20,\)"):
        kernel(whole_numbers(20))


@pytest.mark.parametrize("n", [64, te.var("n")], ids=["known", "symbolic"])
def test_an_exact_quotient_is_an_extent(n):
    A = te.placeholder((n,), name="A")
    packed = te.compute((n / 32, 32), lambda i, j: A[i * 32 + j], name="packed")
    kernel, a = tvm.build(te.create_schedule(packed.op), [A, packed]), whole_numbers(64)
    np.testing.assert_array_equal(kernel(a), a.reshape(2, 32))
    with pytest.raises(
        te.ShapeError, match="must be an integer" if type(n) is int else "n / 32 .* must be whole"
    ):
        te.placeholder((n / 48,)) if type(n) is int else kernel(whole_numbers(70))


def test_a_reduction_with_an_initial_value_is_factored_and_counts_it_once():
    A, start = te.placeholder((3, 50), name="A"), te.placeholder((3,), name="start")
    k = te.reduce_axis((0, 50))
    B = te.compute((3,), lambda i: te.sum(A[i, k], axis=k, where=k > 4, init=start[i]), name="B")
    s = te.create_schedule(B.op)
    partial = s.rfactor(B, s[B].split(k, nparts=4)[0])
    s[partial].parallel(partial.op.axis[0])
    a, first = whole_numbers((3, 50)), whole_numbers(3, seed=1)
    automatic = te.auto_schedule(B)
    assert "hoist_initial_values" in str(automatic.trace)
    for schedule in s, automatic:
        np.testing.assert_array_equal(tvm.build(schedule, [A, start, B])(a, first), a[:, 5:].sum(1) + first)
    slopes = te.gradient(te.ops.sum(B), [start])
    assert tvm.build(te.auto_schedule(slopes), [A, start, *slopes])(a, first).tolist() == [1, 1, 1]


def test_the_initial_value_is_the_result_of_an_empty_reduction():
    A = te.placeholder((te.var("n"),), name="A")
    k = te.reduce_axis((0, A.shape[0]))
    B = te.compute((), lambda: te.max(A[k], axis=k, init=2.5))
    kernel = tvm.build(te.create_schedule(B.op), [A, B])
    assert [kernel(np.float32(each)) for each in ([], [1], [1, 7])] == [2.5, 2.5, 7]
    with pytest.raises(te.ShapeError, match="cannot use an axis that it reduces"):
        te.compute((), lambda: te.max(A[k], axis=k, init=A[k]))


def test_a_scope_tags_what_has_no_tag():
    A = te.placeholder((2,))

    @te.tag_scope(tag="conv")
    def layer(**options):
        return te.compute((2,), lambda i: A[i], **options)

    with te.tag_scope("outer"):
        tags = [layer().op.tag, layer(tag="own").op.tag, te.compute((2,), lambda i: A[i]).op.tag]
    assert tags == ["conv", "own", "outer"] and te.compute((2,), lambda i: A[i]).op.tag == ""


def test_the_consumer_of_a_reduction_across_threads_takes_a_store_predicate():
    A, k = te.placeholder((10, 70), name="A"), te.reduce_axis((0, 70))
    B = te.compute((10,), lambda i: te.sum(A[i, k], axis=k), name="B")
    C = te.compute((10,), lambda i: B[i] + 1, name="C")
    s, lane, row = te.create_schedule(C.op), te.thread_axis("threadIdx.x"), te.thread_axis("threadIdx.y")
    block, inner = s[C].split(C.op.axis[0], factor=4)
    partial = s.rfactor(B, s[B].split(k, factor=16)[1])
    s[B].compute_at(s[C], inner)
    s[C].bind(block, te.thread_axis("blockIdx.x"))
    s[C].bind(inner, row)
    s[B].bind(s[B].op.reduce_axis[0], lane)
    s[partial].compute_at(s[B], s[B].op.reduce_axis[0])
    s[C].set_store_predicate(lane.var.equal(0))
    a = whole_numbers((10, 70))
    np.testing.assert_array_equal(tvm.build(s, [A, C], CUDA)(a), a.sum(1) + 1)
    with pytest.raises(te.ScheduleError, match="never be written"):
        s[C].set_store_predicate(row.var.equal(0))


def test_an_inlined_tensor_among_the_arguments_is_written_too():
    A = te.placeholder((5,), name="A")
    B = te.compute((5,), lambda i: A[i] + 1, name="B")
    C = te.compute((5,), lambda i: B[i] * 2, name="C")
    s = te.create_schedule(C.op)
    s[B].compute_inline()
    assert "(A[i_1] + 1.0) * 2.0" in str(tvm.lower(s, [A, B, C]))
    a = whole_numbers(5)
    np.testing.assert_array_equal(tvm.build(s, [A, B, C])(a), [a + 1, 2 * a + 2])
