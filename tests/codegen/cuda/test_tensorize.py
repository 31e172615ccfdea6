"""Hand schedules with ``tensorize``, ``double_buffer`` and ``storage_align``."""

import re

import ml_dtypes
import numpy as np
import pytest

import tedsl as te
from tedsl.codegen.cuda.launches import kernels, thread_nest
from tedsl.codegen.pipeline import emit_cuda
from tedsl.ir import fold
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Allocate, Barrier, Instruction, LoopKind, statements
from tedsl.ir.walk import substitute
from tedsl.runtime.cuda.emulator.module import EmulatorFault
from tedsl.target import parse_target
from tests.codegen.cuda.building import EMULATED, bind, build, whole_numbers, with_source
from tests.devices import CUDA

pytestmark = pytest.mark.cuda
MMA = "mma.m16n8k16"


class Product:
    """One warp for each 32 by 24 results, from slabs that are ``slab`` deep."""

    def __init__(self, dtype="bfloat16", slab=32, cached=2, lanes=(8, 4), term=None, where=None):
        a, b = te.placeholder((40, 112), dtype, name="a"), te.placeholder((30, 112), dtype, name="b")
        k = te.reduce_axis((0, 112), "k")
        term = term or (lambda x, y: x * y)
        c = te.compute(
            (40, 30),
            lambda i, j: te.sum(term(a[i, k], b[j, k]), axis=k, where=where and where(i, k)),
            name="c",
        )
        self.args, self.s = [a, b, c], te.create_schedule(c)
        self.tiles = [self.s[self.s.cache_read(each, "shared", [c])] for each in (a, b)[:cached]]
        stage = self.stage = self.s[c]
        row_block, column_block, i, j = stage.tile(*c.op.axis, 32, 24)
        self.repeat, i = stage.split(i, 16)
        self.half, group = stage.split(i, lanes[0])
        column_tile, j = stage.split(j, 8)
        in_group, pair = stage.split(j, 8 // lanes[1])
        self.step, k = stage.split(k, slab)
        part, k = stage.split(k, 16)
        stage.reorder(group, in_group, self.step, part, self.repeat, column_tile, self.half, pair, k)
        bind(stage, blockIdx_y=row_block, blockIdx_x=column_block, threadIdx_y=group, threadIdx_x=in_group)
        for tile in self.tiles:
            tile.compute_at(stage, self.step)
            run, vector = tile.split(tile.op.axis[1], 8)
            rest, x = tile.split(tile.fuse(tile.op.axis[0], run), lanes[1])
            bind(tile, threadIdx_y=tile.split(rest, lanes[0])[1], threadIdx_x=x)
            tile.vectorize(vector)

    def tensorized(self, stages=1):
        self.stage.tensorize(self.repeat, MMA)
        for tile in self.tiles:
            tile.double_buffer(stages)
        return self

    def build(self, *target):
        return build(self.s, self.args, *target)


A, B = (whole_numbers(70, 112)[rows].astype(ml_dtypes.bfloat16) for rows in (slice(40), slice(40, 70)))


def assert_multiplies(kernel, depth=112):
    exact = A[:, :depth].astype("float32") @ B[:, :depth].astype("float32").T
    np.testing.assert_array_equal(kernel(A, B), exact.astype(A.dtype))


@pytest.mark.parametrize("stages", [1, 2, 3, 8])
def test_a_tensorized_product_is_right_with_any_number_of_stages(stages):
    kernel = Product().tensorized(stages).build()
    assert ("cp.async" in kernel.get_source()) == (stages > 1)
    assert_multiplies(kernel)


def test_the_mark_may_hold_a_single_instruction():
    product = Product()
    product.stage.tensorize(product.half, MMA)
    assert_multiplies(product.build())


def test_the_loops_are_the_same_product_without_the_mark():
    product = Product().tensorized(3)
    assert f'with intrinsic("{MMA}"):' in str(te.lower(product.s, product.args, target=EMULATED))
    product.stage.serial(product.repeat)
    kernel = product.build()
    assert "mma" not in kernel.get_source()
    assert_multiplies(kernel)


def test_a_condition_may_end_the_sum_early():
    assert_multiplies(Product(where=lambda i, k: k < 43).tensorized(2).build(), depth=43)


def test_a_condition_that_always_holds_is_no_obstacle():
    product = Product(where=lambda i, k: (i != -100) | (k != -100))
    a, b, c = product.args
    kernel = build(te.auto_schedule(c, CUDA), [a, b, c])
    assert "mma.sync" in kernel.get_source()
    assert_multiplies(kernel)


def test_a_trace_replays_the_new_primitives():
    product = Product().tensorized(3)
    product.tiles[0].storage_align(product.tiles[0].op.axis[0], 16, 8)
    again = te.Trace.from_json(product.s.trace.to_json()).replay(product.args[-1])
    assert build(again, product.args).get_source() == product.build().get_source()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "float32"}, "stores 'a.shared' in float32 and 'b.shared' in float32"),
        ({"cached": 1}, "'b' is not a copy in shared memory"),
        ({"lanes": (4, 8)}, "bind 4 iterations to threadIdx.x and 8 iterations to threadIdx.y"),
        ({"term": lambda x, y: x - y}, "must only add a product of two elements"),
        ({"term": lambda x, y: x * y * 2}, "must only add a product of two elements"),
        ({"where": lambda i, k: k <= i}, "its terms count only where"),
    ],
)
def test_loops_that_are_not_the_instruction_are_refused(options, reason):
    with pytest.raises(te.ScheduleError, match=f"cannot tensorize 'c' with {MMA}: .*{re.escape(reason)}"):
        Product(**options).tensorized().build()


def test_a_mark_that_lacks_one_of_the_instructions_loops_is_refused():
    product = Product()
    product.stage.tensorize(product.stage.leaf_iter_vars[-2], MMA)
    with pytest.raises(te.ScheduleError, match="not the instruction's layout"):
        product.build()


def test_a_mark_around_a_copy_is_refused():
    product = Product()
    product.stage.tensorize(product.step, MMA)
    with pytest.raises(te.ScheduleError, match=r"'a_shared' is computed in the loops that it replaces"):
        product.build()


def test_rows_that_ldmatrix_cannot_load_are_refused():
    product = Product().tensorized()
    product.tiles[1].storage_align(product.tiles[1].op.axis[0], 8, 4)
    with pytest.raises(te.ScheduleError, match=r"the rows of 'b\.shared' are not contiguous runs"):
        product.build()


@pytest.mark.parametrize("machine", ["llvm", "cuda -emulate -arch=sm_75"])
def test_a_target_without_the_instruction_is_refused(machine):
    with pytest.raises(te.ScheduleError, match="needs a GPU from sm_80 on"):
        Product().tensorized().build(machine)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda p: p.stage.tensorize(p.half, "wgmma"), f"unknown intrinsic 'wgmma'; use one of {MMA}"),
        (lambda p: p.stage.tensorize(p.half, MMA), "already tensorized"),
        (lambda p: p.stage.split(p.repeat, 2), "split before tensorize"),
        (lambda p: p.tiles[0].tensorize(p.tiles[0].leaf_iter_vars[0], MMA), "this stage is no sum"),
        (lambda p: p.tiles[0].double_buffer(0), "from 1 to 8 stages, not 0"),
        (lambda p: p.stage.double_buffer(), "it is an output"),
        (lambda p: p.tiles[0].storage_align(p.tiles[0].op.axis[1], 8, 0), "but the last"),
        (lambda p: p.tiles[0].storage_align(p.tiles[0].op.axis[0], 8, 8), "0 <= offset < factor"),
        (lambda p: p.s.cache_read(p.tiles[0].output(), "local", [p.stage], read=1), "read= is from 0 to 0"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(call, reason):
    product = Product().tensorized()
    before = repr(product.s), len(product.s.trace)
    with pytest.raises(te.ScheduleError, match=reason):
        call(product)
    assert (repr(product.s), len(product.s.trace)) == before


def test_the_verifier_counts_every_stage_of_a_pipeline():
    Product(slab=512).tensorized(4).build(EMULATED)
    with pytest.raises(te.VerificationError, match="shared memory of a block to 286,720 bytes"):
        Product(slab=512).tensorized(5).build(EMULATED)


@pytest.mark.parametrize("slab", [16, 32, 48, 64, 128])
def test_the_eight_rows_of_a_matrix_lie_in_different_banks(slab):
    product, seen = Product(slab=slab).tensorized(2), []
    emit_cuda(
        te.lower(product.s, product.args, target=EMULATED),
        parse_target(EMULATED),
        lambda _, f: seen.append(f),
    )
    threads, body = thread_nest(next(kernels(seen[-1].body)))
    x, y = (threads[f"threadIdx.{axis}"].variable for axis in "xy")
    rows = [each.operands[1] for each in statements(body) if "load_matrices" in getattr(each, "function", "")]
    assert rows
    for row in rows:
        offset = row.buffer.offset(row.indices)
        for others, matrix in np.ndindex(2, 4):
            values = dict.fromkeys(offset.free, fold.index(others))
            lanes = [
                {x: fold.index(lane % 4), y: fold.index(lane // 4)}
                for lane in range(8 * matrix, 8 * matrix + 8)
            ]
            places = [2 * int(simplify(substitute(offset, values | lane))) for lane in lanes]
            assert sorted(place % 128 for place in places) == list(range(0, 128, 16))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    wait_copies<1>();\n", "", "has not waited for its group"),
        ("    wait_copies<1>();\n", "    wait_copies<2>();\n", "has not waited for its group"),
        ("    commit_copies();\n", "", "has not waited for its group"),
        ("__syncthreads();", "__ballot_sync(~0u, 0);", "no __syncwarp or __syncthreads lies between"),
        (
            "wait_copies<1>();\n    __syncthreads();",
            "__syncthreads();\n    wait_copies<1>();",
            "has not waited",
        ),
        ("(k_outer + 2) % 3", "k_outer % 3", "has not waited for its group|lies between"),
    ],
)
def test_the_emulator_catches_a_tile_that_is_used_before_its_copy_is_complete(old, new, message):
    kernel = Product().tensorized(3).build(EMULATED)
    with pytest.raises(EmulatorFault, match=message) as caught:
        with_source(kernel, kernel.get_source().replace(old, new))(A, B)
    assert caught.value.kind == "race"


def test_the_emulator_catches_a_matrix_instruction_that_some_lanes_skip():
    kernel = Product().tensorized().build(EMULATED)
    source = kernel.get_source().replace("mma_bfloat16(&", "if (threadIdx.x) mma_bfloat16(&")
    with pytest.raises(EmulatorFault, match="matrix instruction"):
        with_source(kernel, source)(A, B)


def weighted_rows(stages, length, lanes, repeats=False):
    """Each thread sums a row of ``x`` times ``w``, of which the block stages 64 elements at a time."""
    x, w = te.placeholder((64, length), name="x"), te.placeholder((length,), name="w")
    k = te.reduce_axis((0, length), "k")
    y = te.compute((64,), lambda i: te.sum(x[i, k] * w[k], axis=k), name="y")
    s = te.create_schedule(y)
    tile = s[s.cache_read(w, "shared", [y])]
    outer, thread = s[y].split(y.op.axis[0], 16)
    block = s[y].split(outer, 2)[0] if repeats else outer
    bind(s[y], blockIdx_x=block, threadIdx_x=thread)
    tile.compute_at(s[y], s[y].split(k, 64)[0])
    rest, vector = tile.split(tile.op.axis[0], lanes)
    bind(tile, threadIdx_x=tile.split(rest, 16)[1])
    tile.vectorize(vector)
    tile.double_buffer(stages)
    return s, [x, w, y]


@pytest.mark.parametrize(("stages", "lanes", "repeats"), [(2, 4, False), (3, 1, True), (4, 2, True)])
def test_double_buffer_pipelines_any_copy_to_shared_memory(stages, lanes, repeats):
    kernel = build(*weighted_rows(stages, te.var("n"), lanes, repeats))
    assert f"copy_async<{4 * lanes}>(" in kernel.get_source()
    for length in 0, 5, 64, 131, 400:
        x, w = whole_numbers(64, length), whole_numbers(length)
        np.testing.assert_array_equal(kernel(x, w), x @ w)


def test_a_pipeline_needs_one_barrier_a_step_and_no_cp_async_before_sm_80():
    s, args = weighted_rows(2, 640, 4)
    kernel = build(s, args, "cuda -emulate -arch=sm_75")
    x, w = whole_numbers(64, 640), whole_numbers(640)
    np.testing.assert_array_equal(kernel(x, w), x @ w)
    assert not any(
        isinstance(each, Instruction) for each in statements(te.lower(s, args, target=kernel.target).body)
    )
    for stages, barriers in (1, 2), (2, 1):
        function = te.lower(*weighted_rows(stages, 640, 4), target=EMULATED)
        loop = next(
            each for each in statements(function.body) if getattr(each, "kind", None) is LoopKind.SERIAL
        )
        assert sum(isinstance(each, Barrier) for each in loop.body) == barriers


def test_storage_align_sets_the_stride_of_each_axis_that_it_is_given():
    x = te.placeholder((3, 5, 6), name="x")
    doubled = te.compute(x.shape, lambda i, j, k: x[i, j, k] * 2, name="doubled")
    y = te.compute(x.shape, lambda i, j, k: doubled[2 - i, 4 - j, k] + 1, name="y")
    s = te.create_schedule(y)
    s[doubled].storage_align(doubled.op.axis[1], 4, 1)
    s[doubled].storage_align(doubled.op.axis[0], 16, 0)
    (buffer,) = (each.buffer for each in statements(te.lower(s, [x, y]).body) if isinstance(each, Allocate))
    assert [int(extent) for extent in buffer.shape] == [3, 48]  # Five rows of 9, in a multiple of 16.
    values = whole_numbers(3, 5, 6)
    np.testing.assert_array_equal(te.build(s, [x, y])(values), values[::-1, ::-1] * 2 + 1)
