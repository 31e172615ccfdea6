"""The scopes of warps and of fragments."""

import ml_dtypes
import numpy as np
import pytest

import tedsl as te
from tedsl.ir.stmt import Allocate, statements
from tests.codegen.cuda.building import bind, build, whole_numbers
from tests.devices import CUDA

pytestmark = pytest.mark.cuda


def mirrored(rows=7, tag="threadIdx_x", lanes_first=False):
    """Each lane reads what another has fetched."""
    x = te.placeholder((rows, 2, 64), name="x")
    y = te.compute(x.shape, lambda i, step, j: x[i, step, 63 - j] * 2 + x[i, step, j], name="y")
    s = te.create_schedule(y)
    copy = s[s.cache_read(x, "warp", [y])]
    i, step, j = y.op.axis
    (block, warp), (rest, lane) = s[y].split(i, 3), s[y].split(j, 32)
    s[y].reorder(block, *((lane, warp) if lanes_first else (warp, lane)), step, rest)
    bind(s[y], blockIdx_x=block, threadIdx_y=warp, threadIdx_x=lane)
    copy.compute_at(s[y], step)
    if tag:
        bind(copy, **{tag: copy.split(copy.op.axis[2], 32)[1]})
    return s, [x, y], copy


@pytest.mark.parametrize(
    ("options", "stages"), [({}, 1), ({"tag": None}, 1), ({"lanes_first": True}, 1), ({"rows": te.var()}, 2)]
)
def test_each_warp_shares_a_copy_of_its_own_row(options, stages):
    s, args, copy = mirrored(**options)
    copy.double_buffer(stages)
    s = te.Trace.from_json(s.trace.to_json()).replay(args[1:])
    (held,) = (each.buffer for each in statements(te.lower(s, args).body) if isinstance(each, Allocate))
    assert (held.scope, np.prod([int(each) for each in held.shape])) == ("shared", stages * 3 * 64)
    a = whole_numbers(7, 2, 64)
    np.testing.assert_array_equal(build(s, args)(a), a[:, :, ::-1] * 2 + a)


def test_a_warp_scope_keeps_its_parts_where_all_accesses_walk_it_alike():
    x = te.placeholder((4, 64))
    y = te.compute(x.shape, lambda i, j: x[i, j] + 1)
    s = te.create_schedule(y)
    copy = s[s.cache_read(x, "warp", [y])]
    bind(s[y], threadIdx_y=y.op.axis[0])
    for stage in s[y], copy:
        bind(stage, threadIdx_x=stage.split(stage.op.axis[1], 32)[1])
    copy.compute_at(s[y], y.op.axis[0])
    np.testing.assert_array_equal(build(s, [x, y])(whole_numbers(4, 64)), whole_numbers(4, 64) + 1)


def test_other_warps_cannot_fill_it():
    s, args, _ = mirrored(tag="threadIdx_z")
    with pytest.raises(te.ScheduleError, match=r"only the threads along threadIdx\.x share"):
        build(s, args)


def lay_out(stage):
    """Deal 16 by 16 results to a warp's lanes, and return the loops that are left to each."""
    *_, i, j = (each for each in stage.leaf_iter_vars if each.kind == "spatial")
    (half, group), (tile, j) = stage.split(i, 8), stage.split(j, 8)
    in_group, pair = stage.split(j, 2)
    stage.reorder(group, in_group, tile, half, pair)
    bind(stage, threadIdx_y=group, threadIdx_x=in_group)
    return tile, half, pair


@pytest.mark.parametrize("tensorized", [True, False])
def test_a_product_may_name_its_fragments(tensorized):
    a, b = te.placeholder((20, 40), "bfloat16", name="a"), te.placeholder((24, 40), "bfloat16", name="b")
    k = te.reduce_axis((0, 40))
    c = te.compute((20, 24), lambda i, j: te.sum(a[i, k] * b[j, k], axis=k))
    s = te.create_schedule(c)
    total = s[s.cache_write(c, "wmma.accumulator")]
    slabs = [s.cache_read(each, "shared", [total]) for each in (a, b)]
    fragments = [s.cache_read(x, f"wmma.matrix_{side}", [total]) for x, side in zip(slabs, "ab", strict=True)]
    rows, columns, _, _ = s[c].tile(*s[c].op.axis, 16, 16)
    bind(s[c], blockIdx_y=rows, blockIdx_x=columns)
    lay_out(s[c])
    total.compute_at(s[c], columns)
    own = lay_out(total)
    step, term = total.split(total.op.reduce_axis[0], 16)
    total.reorder(step, *own, term)
    if tensorized:
        total.tensorize(own[0], "mma.m16n8k16")
    for each in *slabs, *fragments:
        s[each].compute_at(total, step)

    kernel = build(te.Trace.from_json(s.trace.to_json()).replay([c]), [a, b, c], CUDA)
    assert ("ldmatrix" in kernel.get_source()) == tensorized
    x, y = np.split(whole_numbers(44, 40), [20])
    result = kernel(x.astype(ml_dtypes.bfloat16), y.astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(result, (x @ y.T).astype(ml_dtypes.bfloat16))
