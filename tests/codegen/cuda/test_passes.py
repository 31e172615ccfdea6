"""Each of the GPU's passes on a small program: the loops before, and the loops after."""

import tedsl as te
from tedsl.codegen.cuda.passes.allocations import sink_allocations
from tedsl.codegen.cuda.passes.barriers import insert_barriers
from tedsl.codegen.cuda.passes.combine import expand_combines
from tedsl.codegen.cuda.passes.forward_stores import forward_stores
from tedsl.codegen.cuda.passes.gather_threads import gather_threads
from tedsl.codegen.cuda.passes.hoist_loads import hoist_loads
from tedsl.codegen.cuda.passes.lanes import expand_lanes
from tedsl.codegen.cuda.passes.pad_banks import pad_banks
from tedsl.codegen.cuda.passes.poison import poison_results
from tedsl.codegen.cuda.passes.single_writer import choose_writers
from tedsl.codegen.cuda.passes.slices import slice_scratch
from tedsl.ir.expr import ONE, ZERO, Lanes, Var
from tedsl.ir.fold import index
from tedsl.ir.stmt import Allocate, Buffer, Combine, For, LoopKind, Store
from tedsl.target import parse_target
from tests.codegen import loops
from tests.codegen.loops import X, Y, at, bad_label, i, j, loop, n, program, put

HOPPER = parse_target("cuda -arch=sm_90")
TILE = Buffer("tile", "float32", (index(32),), "shared")


def launch(*body):
    return For(Var("kernel"), ZERO, ONE, body, LoopKind.KERNEL)


def threads(variable, end, *body, tag="threadIdx.x"):
    return For(variable, ZERO, index(end), body, LoopKind.THREAD, tag)


def blocks(variable, end, *body):
    return threads(variable, end, *body, tag="blockIdx.x")


def check(change, function, before, after):
    loops.check(change, function, before, after, HOPPER)


def test_a_shared_buffer_is_allocated_in_the_launch_that_uses_it():
    before = """
        tile = allocate(float32[32], "shared")
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                tile[i] = x[i]
    """
    after = """
        for kernel in launch(1):
            tile = allocate(float32[32], "shared")
            for i in threads(32, "threadIdx.x"):
                tile[i] = x[i]
    """
    function = program(Allocate(TILE), launch(threads(i, 32, Store(TILE, (i,), at(X, i)))))
    check(sink_allocations, function, before, after)


def test_a_value_that_was_just_stored_is_read_back_from_a_register():
    before = """
        for kernel in launch(1):
            for i in threads(4, "blockIdx.x"):
                total[i] = x[i]
                y[i] = total[i] * 2.0
    """
    after = """
        for kernel in launch(1):
            for i in threads(4, "blockIdx.x"):
                total_copy = x[i]
                total[i] = total_copy
                y[i] = total_copy * 2.0
    """
    total = Buffer("total", "float32", (index(4),))
    function = program(launch(blocks(i, 4, Store(total, (i,), at(X, i)), put(i, at(total, i) * 2))))
    check(forward_stores, function, before, after)


def test_one_thread_makes_the_store_that_all_would_repeat():
    before = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                y[i] = 1.0
            y[32] = 2.0
    """
    after = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                y[i] = 1.0
            if threadIdx.x == 0:
                y[32] = 2.0
    """
    function = program(launch(threads(i, 32, put(i)), put(index(32), 2.0)))
    check(choose_writers, function, before, after)


def test_a_barrier_parts_a_write_from_another_threads_read():
    before = """
        for kernel in launch(1):
            tile = allocate(float32[32], "shared")
            for i in threads(32, "threadIdx.x"):
                tile[i] = x[i]
            for j in threads(32, "threadIdx.x"):
                y[j] = tile[31 - j]
    """
    after = """
        for kernel in launch(1):
            tile = allocate(float32[32], "shared")
            for i in threads(32, "threadIdx.x"):
                tile[i] = x[i]
            barrier("block")
            for j in threads(32, "threadIdx.x"):
                y[j] = tile[31 - j]
    """
    fill, mirror = threads(i, 32, Store(TILE, (i,), at(X, i))), threads(j, 32, put(j, at(TILE, 31 - j)))
    check(insert_barriers, program(launch(Allocate(TILE), fill, mirror)), before, after)


def test_a_thread_that_reads_only_its_own_element_needs_no_barrier():
    unchanged = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                y[i] = 1.0
                y[i] = y[i] * 2.0
    """
    function = program(launch(threads(i, 32, put(i), put(i, at(Y, i) * 2))))
    check(insert_barriers, function, unchanged, unchanged)


def test_a_local_buffer_of_unknown_size_becomes_a_slice_of_global_memory():
    before = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                row = allocate(float32[n], "local")
                for j in range(n):
                    row[j] = x[j]
    """
    after = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                row = allocate(float32[32, n])
                for j in range(n):
                    row[threadIdx.x, j] = x[j]
    """
    row = Buffer("row", "float32", (n,), "local")
    function = program(launch(threads(i, 32, Allocate(row), loop(j, n, Store(row, (j,), at(X, j))))))
    check(slice_scratch, function, before, after)


def test_loops_bound_to_one_index_become_one_and_the_shorter_a_guard():
    before = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                y[i] = 1.0
            for j in threads(8, "threadIdx.x"):
                y[j + 32] = 1.0
    """
    after = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                y[i] = 1.0
                if i < 8:
                    y[i + 32] = 1.0
    """
    function = program(launch(threads(i, 32, put(i)), threads(j, 8, put(j + 32))))
    check(gather_threads, function, before, after)


def test_a_tile_that_a_warp_walks_down_gets_a_column_of_padding():
    before = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                tile = allocate(float32[32, 32], "shared")
                for j in range(32):
                    tile[i, j] = x[j]
    """
    after = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                tile = allocate(float32[32, 33], "shared")
                for j in range(32):
                    tile[i, j] = x[j]
    """
    tile = Buffer("tile", "float32", (index(32), index(32)), "shared")
    function = program(launch(threads(i, 32, Allocate(tile), loop(j, 32, Store(tile, (i, j), at(X, j))))))
    check(pad_banks, function, before, after)


def test_an_element_that_a_loop_keeps_reading_is_fetched_once_within_its_bounds():
    before = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                for j in range(8):
                    y[i * 8 + j] = x[i]
    """
    after = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                x_value = load(x[i], where=i < n)
                for j in range(8):
                    y[i * 8 + j] = x_value
    """
    function = program(launch(threads(i, 32, loop(j, 8, put(i * 8 + j, at(X, i))))))
    check(hoist_loads, function, before, after)


def test_a_thread_that_met_a_bad_index_stores_nan():
    before = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                if t[i] < 0: report_bad_index(t[i], n)
                y[i] = 1.0
    """
    after = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                met_bad_index = False
                if t[i] < 0:
                    if True: report_bad_index(t[i], n)
                    met_bad_index = True
                y[i] = nan if met_bad_index else 1.0
    """
    function = program(launch(threads(i, 32, bad_label(i), put(i))))
    check(poison_results, function, before, after)


def test_a_vector_moves_whole_and_is_computed_lane_by_lane():
    before = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                y[i * 4 + lanes(4)] = x[i * 4 + lanes(4)] * 2.0
    """
    after = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                x_lanes = allocate(float32[4], "local")
                x_lanes[lanes(4)] = x[i * 4 + lanes(4)]
                y_lanes = allocate(float32[4], "local")
                for lane in unrolled(4):
                    y_lanes[lane] = x_lanes[lane] * 2.0
                y[i * 4 + lanes(4)] = y_lanes[lanes(4)]
    """
    place = i * 4 + Lanes(4)
    function = program(launch(threads(i, 32, put(place, at(X, place) * 2))))
    check(expand_lanes, function, before, after)


def test_a_warp_combines_by_shuffles_alone():
    before = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                total = reduce_sum(x[i], across=[threadIdx.x])
                y[i] = total
    """
    after = """
        for kernel in launch(1):
            for i in threads(32, "threadIdx.x"):
                total_partial = x[i]
                for level in unrolled(5):
                    other = shuffle_xor(total_partial, 1 << level, 4294967295)
                    total_partial = total_partial + other
                total = total_partial
                y[i] = total
    """
    total = Var("total", "float32")
    combine = Combine(te.sum.typed(("float32",)), (total,), (at(X, i),), ("threadIdx.x",))
    check(expand_combines, program(launch(threads(i, 32, combine, put(i, total)))), before, after)
