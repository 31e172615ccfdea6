"""Schedules that users write for a GPU compute what the plain program does."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl as te
from tedsl.ir.dtypes import numpy_dtype
from tedsl.runtime.cuda.emulator.module import EmulatorFault
from tests.codegen.cuda.building import automatic, bind, build, spread, whole_numbers, with_source

pytestmark = pytest.mark.cuda


def row_sums(shape):
    x = te.placeholder(shape, name="x")
    k = te.reduce_axis((0, shape[1]), "k")
    y = te.compute(shape[:1], lambda i: te.sum(x[i, k], axis=k), name="y")
    return x, y, te.create_schedule(y)


def test_rfactor_and_a_store_predicate_reduce_across_threads():
    x, y, s = row_sums((te.var("n"), te.var("m")))
    partial = s.rfactor(y, s[y].split(y.op.reduce_axis[0], 16)[1])
    block, row = s[y].split(s[y].op.axis[0], 32)
    bind(s[y], blockIdx_x=block, threadIdx_y=row, threadIdx_x=s[y].op.reduce_axis[0])
    s[partial].compute_at(s[y], s[y].op.reduce_axis[0])
    s[y].set_store_predicate(te.thread_axis("threadIdx.x").var.equal(5))
    kernel = build(s, [x, y])
    for shape in (45, 77), (1, 3), (3, 0), (0, 3):
        assert_array_equal(kernel(whole_numbers(*shape)), whole_numbers(*shape).sum(1))


def test_a_store_predicate_goes_with_the_binding_that_it_tested():
    x, y, s = row_sums((4, 32))
    (k,) = y.op.reduce_axis
    bind(s[y], blockIdx_x=y.op.axis[0], threadIdx_x=k)
    s[y].set_store_predicate(te.thread_axis("threadIdx.x").var.equal(31))
    s[y].serial(k)
    bind(s[y], threadIdx_x=s[y].split(k, 16)[1])
    values, result = whole_numbers(4, 32), np.full(4, np.nan, "float32")
    build(s, [x, y])(values, result)
    assert_array_equal(result, values.sum(1))


def test_every_thread_of_a_partial_warp_gets_the_maximum():
    counts = 5, 31, 33, 48, 77

    def centred(count):
        x, k = te.placeholder((count,), name="x"), te.reduce_axis((0, count), "k")
        peak = te.compute((), lambda: te.max(x[k], axis=k), name="peak")
        return x, peak, te.compute((count,), lambda j: x[j] - peak(), name="y")

    inputs, peaks, outputs = zip(*map(centred, counts), strict=True)
    s = te.create_schedule(outputs)
    for peak, y in zip(peaks, outputs, strict=True):
        block, thread = s[y].split(y.op.axis[0], nparts=1)
        bind(s[y], blockIdx_x=block, threadIdx_x=thread)
        s[peak].compute_at(s[y], block)
        bind(s[peak], threadIdx_x=peak.op.reduce_axis[0])
    results = build(s, [*inputs, *outputs])(*(-3 - np.arange(count, dtype="float32") for count in counts))
    for count, result in zip(counts, results, strict=True):
        assert_array_equal(result, -np.arange(count))


LAYOUTS = [
    ({"threadIdx_x": 24}, {"threadIdx_y": 3}),
    ({"threadIdx_y": 5}, {"threadIdx_x": 7}),
    ({"threadIdx_z": 2, "threadIdx_x": 8}, {"threadIdx_y": 3}),
    ({"threadIdx_y": 6, "threadIdx_x": 16}, {"threadIdx_z": 2}),
    ({"clusterIdx_x": 3, "threadIdx_x": 40}, {"threadIdx_y": 2}),
    ({"clusterIdx_x": 2}, {}),
]


def test_a_tuple_reducer_combines_across_any_layout_of_threads():
    def better(a, b):
        wins = (a[1] > b[1]) | ((a[1] == b[1]) & (a[0] < b[0]))
        return te.if_then_else(wins, a[0], b[0]), te.if_then_else(wins, a[1], b[1])

    argmax = te.comm_reducer(better, lambda i, v: (te.const(0, i), te.min_value(v)))
    x = te.placeholder((13, 301), "int8", "x")

    def best():
        k = te.reduce_axis((0, 301), "k")
        return te.compute((13,), lambda i: argmax((k, x[i, k]), axis=k), name="best")

    pairs = [best() for _ in LAYOUTS]
    s = te.create_schedule([index for index, _ in pairs])
    for (index, _), (reducing, rows) in zip(pairs, LAYOUTS, strict=True):
        stage = s[index]
        # Two rows in turn, so that the combination also repeats within a loop.
        block, _ = stage.split(index.op.axis[0], 2)
        for loop, extents in (index.op.reduce_axis[0], reducing), (block, rows):
            for tag, extent in extents.items():
                loop, inner = stage.split(loop, extent)
                bind(stage, **{tag: inner})
        bind(stage, blockIdx_x=loop)
    values = np.random.default_rng(0).integers(-100, 100, x.shape, dtype="int8")
    results = build(s, [x, *(tensor for pair in pairs for tensor in pair)])(values)
    assert_array_equal(results[::2], [values.argmax(1)] * len(LAYOUTS))
    assert_array_equal(results[1::2], [values.max(1)] * len(LAYOUTS))


def test_a_symbolic_number_of_threads_may_be_zero():
    x, y, s = row_sums((3, te.var("m")))
    bind(s[y], blockIdx_x=y.op.axis[0], threadIdx_x=y.op.reduce_axis[0])
    kernel = build(s, [x, y])
    for length in 0, 1, 45:
        assert_array_equal(kernel(whole_numbers(3, length)), whole_numbers(3, length).sum(1))


@pytest.fixture(scope="module")
def tiled_product():
    a, b = te.placeholder((37, 29), name="a"), te.placeholder((29, 43), name="b")
    k = te.reduce_axis((0, 29), "k")
    c = te.compute((37, 43), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    s = te.create_schedule(c)
    shared = [s.cache_read(each, "shared", [c]) for each in (a, b)]
    local = [s.cache_read(each, "local", [c]) for each in shared]
    total = s.cache_write(c, "local")
    levels = []
    for axis in c.op.axis:
        block, rest = s[c].split(axis, 16)
        virtual, rest = s[c].split(rest, nparts=2)
        levels.append((block, virtual, *s[c].split(rest, nparts=4)))
    (by, vy, ty, y), (bx, vx, tx, x) = levels
    s[c].reorder(by, bx, vy, vx, ty, tx, y, x)
    bind(s[c], blockIdx_y=by, blockIdx_x=bx, vthread_y=vy, vthread_x=vx, threadIdx_y=ty, threadIdx_x=tx)
    s[total].compute_at(s[c], tx)
    step, term = s[total].split(k, 8)
    s[total].reorder(step, term, *s[total].op.axis)
    for slab, column in zip(shared, local, strict=True):
        s[column].compute_at(s[total], term)
        s[slab].compute_at(s[total], step)
        row, _ = s[slab].split(slab.op.axis[0], nparts=4)
        run, lanes = s[slab].split(slab.op.axis[1], nparts=4)
        bind(s[slab], threadIdx_y=row, threadIdx_x=run)
        s[slab].vectorize(lanes)
    return build(s, [a, b, c]), (whole_numbers(37, 29), whole_numbers(29, 43))


def test_a_product_through_shared_and_local_caches_with_virtual_threads(tiled_product):
    kernel, (a, b) = tiled_product
    assert_array_equal(kernel(a, b), a @ b)
    assert kernel.resources["c_kernel"].static_shared_bytes > 0


def test_virtual_threads_share_the_fetch_of_a_tile(tiled_product):
    kernel, (a, b) = tiled_product
    traffic = kernel.traffic(a, b)
    assert traffic["a"].reads.bytes == 3 * a.nbytes  # Once for each of the three columns of blocks.
    assert traffic["b"].reads.bytes == 3 * b.nbytes


@pytest.mark.parametrize("position", [0, 1], ids=["before the fetch", "after the fetch"])
def test_the_emulator_misses_either_barrier_of_a_tiled_product(tiled_product, position):
    kernel, arrays = tiled_product
    pieces = kernel.get_source().split("__syncthreads();")
    assert len(pieces) == 3
    pieces[position : position + 2] = [pieces[position] + pieces[position + 1]]
    with pytest.raises(EmulatorFault) as fault:
        with_source(kernel, "__syncthreads();".join(pieces))(*arrays)
    assert fault.value.kind in ("race", "unwritten")


def test_the_emulator_misses_the_guard_of_a_tail():
    x = te.placeholder((100,), name="x")
    y = te.compute((100,), lambda i: x[i] + 1, name="y")
    s = te.create_schedule(y)
    spread(s[y])
    kernel = build(s, [x, y])
    assert_array_equal(kernel(whole_numbers(100)), whole_numbers(100) + 1)
    with pytest.raises(EmulatorFault) as fault:
        with_source(kernel, kernel.get_source().replace("< 100", "< 128"))(whole_numbers(100))
    assert fault.value.kind == "bounds"


def test_an_output_computed_in_a_ragged_loop_writes_nothing_past_its_end():
    a, b, _ = row_sums((7, 5))
    c = te.compute((7,), lambda i: 2 * b[i], name="c")
    s = te.create_schedule([b, c])
    block, thread = s[c].split(c.op.axis[0], 4)
    bind(s[c], blockIdx_x=block, threadIdx_x=thread)
    s[b].compute_at(s[c], thread)
    sums, doubled = build(s, [a, b, c])(np.arange(1, 36, dtype="float32").reshape(7, 5))
    assert sums.tolist() == [15, 40, 65, 90, 115, 140, 165]
    assert_array_equal(doubled, 2 * sums)


def test_rfactor_twice_and_a_vectorised_reduction_keep_their_tails():
    (x, y, _), (u, v, _) = row_sums((1, 37)), row_sums((1, 19))
    s = te.create_schedule([y, v])
    first = s.rfactor(y, s[y].split(y.op.reduce_axis[0], 5)[0])
    second = s.rfactor(y, s[y].split(s[y].op.reduce_axis[0], 3)[1])
    s[v].vectorize(s[v].split(v.op.reduce_axis[0], 4)[1])
    for tensor in first, second, y, v:
        spread(s[tensor])
    results = build(s, [x, u, y, v])(*(np.arange(1, n + 1, dtype="float32")[None] for n in (37, 19)))
    assert [each.item() for each in results] == [703, 190]


@pytest.mark.parametrize("launches", [1 + 4, 1 + 1], ids=["a launch a step", "one launch"])
def test_a_scan_runs_step_by_step(launches):
    m, n = te.var("m"), te.var("n")
    x, state = te.placeholder((m, n), name="x"), te.placeholder((m, n), name="state")
    first = te.compute((1, n), lambda _, i: x[0, i], name="first")
    update = te.compute((m, n), lambda t, i: state[t - 1, i] + x[t, i], name="update")
    scan = te.scan(first, update, state, inputs=[x])
    s = te.create_schedule(scan)
    stage = s[update] if launches > 2 else s[scan]
    for each in s[first], stage:
        block, thread = each.split(each.op.axis[1], 32)
        each.reorder(block, thread, each.op.axis[0])
        bind(each, blockIdx_x=block, threadIdx_x=thread)
    kernel, values = build(s, [x, scan]), whole_numbers(5, 70)
    assert_array_equal(kernel(values), values.cumsum(0))
    assert len(kernel.traffic(values).launches) == launches


def test_a_scan_whose_steps_read_their_neighbours_waits_for_them():
    x, state = te.placeholder((6, 70), name="x"), te.placeholder((6, 70), name="state")
    first = te.compute((1, 70), lambda _, i: x[0, i], name="first")
    update = te.compute(x.shape, lambda t, i: state[t - 1, (i + 1) % 70] + x[t, i], name="update")
    scan = te.scan(first, update, state)
    s = te.create_schedule(scan)
    spread(s[first])
    bind(s[scan], blockIdx_x=s[scan].fuse())
    bind(s[update], threadIdx_x=update.op.axis[1])
    expected = whole_numbers(6, 70)
    for t in range(1, 6):
        expected[t] += np.roll(expected[t - 1], -1)
    assert_array_equal(build(s, [x, scan])(whole_numbers(6, 70)), expected)


def test_one_thread_alone_builds_up_a_tuple_in_shared_memory():
    x, k = te.placeholder((3, 600), name="x"), te.reduce_axis((0, 3), "k")
    both = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda a, b: (te.const(0, a), te.const(0, b))
    )
    sums, squares = te.compute((600,), lambda i: both((x[k, i], x[k, i] * x[k, i]), axis=k), name="moments")
    y = te.compute((600,), lambda i: sums[i] + squares[i], name="y")
    s = te.create_schedule(y)
    block, thread = s[y].split(y.op.axis[0], nparts=1)
    bind(s[y], blockIdx_x=block, threadIdx_x=thread)
    s[sums].compute_at(s[y], block)
    s[sums].set_scope("shared")
    s[sums].reorder(k, sums.op.axis[0])
    values = whole_numbers(3, 600)
    assert_array_equal(build(s, [x, y])(values), (values + values**2).sum(0))


@pytest.mark.parametrize("scope", ["shared", "global", "local"])
def test_a_row_of_symbolic_length_passes_between_threads(scope):
    n = te.var("n")
    x = te.placeholder((3, n), name="x")
    doubled = te.compute(x.shape, lambda i, j: 2 * x[i, j], name="doubled")
    y = te.compute(x.shape, lambda i, j: doubled[i, n - 1 - j] + doubled[i, j], name="y")
    s = te.create_schedule(y)
    block, row = s[y].split(y.op.axis[0], 2)
    bind(s[y], blockIdx_x=block, threadIdx_x=s[y].split(y.op.axis[1], 8)[1])
    s[doubled].compute_at(s[y], row)
    s[doubled].set_scope(scope)
    if scope != "local":
        bind(s[doubled], threadIdx_x=s[doubled].split(doubled.op.axis[1], 8)[1])
    values = whole_numbers(3, 21)
    assert_array_equal(build(s, [x, y])(values), 2 * values + 2 * values[:, ::-1])


def test_a_local_row_is_spread_over_the_registers_of_the_threads_that_read_it():
    x = te.placeholder((3, 1000), name="x")
    k = te.reduce_axis((0, 1000), "k")
    total = te.compute((3,), lambda i: te.sum(x[i, k], axis=k), name="total")
    y = te.compute(x.shape, lambda i, j: x[i, j] - total[i], name="y")
    s = te.create_schedule(y)
    row = s.cache_read(x, "local", [total, y])
    bind(s[y], blockIdx_x=y.op.axis[0])
    for tensor, axis in (y, y.op.axis[1]), (total, k), (row, row.op.axis[1]):
        step, thread = s[tensor].split(axis, 128)
        s[tensor].unroll(step)
        bind(s[tensor], threadIdx_x=thread)
    for tensor in total, row:
        s[tensor].compute_at(s[y], y.op.axis[0])
    kernel, values = build(s, [x, y]), whole_numbers(3, 1000)
    assert_array_equal(kernel(values), values - values.sum(1, keepdims=True))
    assert "float x_local[8];" in kernel.get_source()
    assert kernel.traffic(values)["x"].reads.bytes == values.nbytes


def test_a_unit_loop_of_a_private_stage_runs_in_every_thread():
    x, scale = te.placeholder((40,), name="x"), te.placeholder((1,), name="scale")
    y = te.compute((40,), lambda i: x[i] * scale[0], name="y")
    s = te.create_schedule(y)
    copy = s.cache_read(scale, "local", [y])
    bind(s[y], threadIdx_x=y.op.axis[0])
    s[copy].compute_at(s[y], y.op.axis[0])
    bind(s[copy], threadIdx_x=copy.op.axis[0])
    assert_array_equal(build(s, [x, scale, y])(whole_numbers(40), np.float32([3])), 3 * whole_numbers(40))


def test_empty_launches_are_skipped_and_later_ones_run():
    x = te.placeholder((te.var("n"), te.var("m")), name="x")
    kernel = automatic([x], [-x, te.ops.sum(x, 1), te.ops.sum(x, 0)])
    for shape in (0, 3), (3, 0), (2, 3):
        values = whole_numbers(*shape)
        for result, expected in zip(kernel(values), (-values, values.sum(1), values.sum(0)), strict=True):
            assert_array_equal(result, expected, strict=True)


def test_a_size_that_is_too_small_is_refused_before_any_launch():
    x = te.placeholder((te.var("n"),), name="x")
    kernel = automatic([x], [te.compute((6,), lambda i: x[i], name="y")])
    with pytest.raises(te.BoundsError, match="'x'"):
        kernel(np.zeros(4, "float32"))


@pytest.mark.parametrize("classes", [4096, 4099])
def test_a_label_is_found_in_any_lane_of_any_vector_and_a_row_may_be_ignored(classes):
    labels = np.array([*range(9), 2047, 2048, classes - 9, classes - 1, -100])
    logits = whole_numbers(len(labels), classes, dtype=numpy_dtype("bfloat16"))
    x, t = te.placeholder(logits.shape, "bfloat16"), te.placeholder(labels.shape, "int64")
    loss = te.nn.softmax_cross_entropy(x, t, reduction="sum")
    (_, gradient) = automatic([x, t], [loss, *te.gradient(loss, [x])])(logits, labels)
    expected = np.exp(logits.astype("float64"))
    expected = expected / expected.sum(1, keepdims=True) - (np.arange(classes) == labels[:, None])
    np.testing.assert_allclose(gradient.astype("float64"), expected * (labels >= 0)[:, None], rtol=2**-8)


def test_a_prefetch_reaches_the_code_and_stays_inside_its_tensor():
    x = te.placeholder((6, 64), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j] + 1, name="y")
    s = te.create_schedule(y)
    bind(s[y], blockIdx_x=y.op.axis[0], threadIdx_x=y.op.axis[1])
    s[y].prefetch(x, y.op.axis[1], 2, along=0)
    kernel, values = build(s, [x, y]), whole_numbers(6, 64)
    assert re.search(r"if \(i_block \+ 2 < 6\) \{\s*(//.*\s*)?prefetch\(&x\[", kernel.get_source())
    assert_array_equal(kernel(values), values + 1)
