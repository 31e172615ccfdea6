"""Products on a CPU's matrix units. Where the processor lacks a unit, its code is still compiled."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tedsl as te
from tedsl.codegen.llvm.compile import assembly
from tedsl.codegen.pipeline import emit_llvm
from tedsl.driver.verification import lower_verified
from tedsl.schedules.intrinsics import INTRINSICS
from tedsl.schedules.templates import apply_template
from tedsl.target import parse_target
from tests.guard_pages import Guarded

HOST, XEON = parse_target("llvm"), parse_target("llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids")
HALVES, BYTES = ("bfloat16", "bfloat16"), ("int8", "int8")


def whole_numbers(shape, dtype, seed=0):
    """Their products add up exactly in any order."""
    numbers = np.random.default_rng(seed)
    if dtype == "bfloat16":
        return numbers.integers(-8, 9, shape).astype(ml_dtypes.bfloat16)
    return numbers.integers(0, 256, shape).astype(dtype)


def built(unit, schedule_for, args):
    """Return a kernel that uses ``unit``. Without that unit here, compile one and skip the rest."""
    target = HOST if INTRINSICS[unit].runs_on(HOST) else XEON
    schedule = schedule_for(target)
    assert unit in str(schedule.trace)
    if target is XEON:
        assert assembly(emit_llvm(lower_verified(schedule, args, XEON), XEON).source, XEON)
        pytest.skip(f"compiled, but this processor cannot run {unit}")
    return te.build(schedule, args)


def by_default(unit, inputs, outputs, choices=None, **options):
    picks = {f"{unit.partition('.')[2]}_unit": unit, **(choices or {})}
    return built(
        unit, lambda target: apply_template(outputs, target, choices=picks, **options), [*inputs, *outputs]
    )


def einsum(formula, sizes, dtypes, result):
    terms = formula.partition("->")[0].split(",")
    inputs = [
        te.placeholder([sizes[axis] for axis in term], dtype)
        for term, dtype in zip(terms, dtypes, strict=True)
    ]
    return inputs, te.ops.einsum(formula, *(each.astype(result) for each in inputs))


def check(kernel, formula, sizes, dtypes):
    terms = formula.partition("->")[0].split(",")
    arrays = [whole_numbers([sizes[axis] for axis in terms[k]], dtypes[k], k) for k in range(2)]
    guarded = [Guarded(each, at_end=True) if each.size else None for each in arrays]
    result = kernel(*(own.array if own else each for own, each in zip(guarded, arrays, strict=True)))
    expected = np.einsum(formula, *(each.astype(float) for each in arrays), optimize=True).astype(np.int64)
    np.testing.assert_array_equal(
        result, expected.astype(np.float32 if dtypes == HALVES else np.int64).astype(result.dtype)
    )


slow = pytest.mark.slow
PRODUCTS = [
    ("amx.bfloat16", "ik,kj->ij", HALVES, "float32"),
    ("amx.bfloat16", "ki,jk->ij", HALVES, "bfloat16"),
    ("amx.int8", "ik,jk->ij", BYTES, "int32"),
    ("amx.int8", "ki,kj->ij", ("uint8", "int8"), "int32"),
    ("avx512.bfloat16", "ik,jk->ij", HALVES, "float32"),
    ("avx512.int8", "ik,kj->ij", BYTES, "int32"),
    ("avx.int8", "ik,kj->ij", ("int8", "uint8"), "int32"),
    pytest.param("amx.bfloat16", "bik,bjk->bij", HALVES, "float32", marks=slow),
    pytest.param("amx.bfloat16", "bki,bkj->ij", HALVES, "bfloat16", marks=slow),
    pytest.param("amx.bfloat16", "ibk,jk->bji", HALVES, "float32", marks=slow),
    pytest.param("amx.int8", "ik,kj->ij", ("int8", "uint8"), "int32", marks=slow),
    pytest.param("amx.int8", "ik,kj->ij", ("uint8", "uint8"), "int16", marks=slow),
    pytest.param("avx512.int8", "bki,jk->bij", ("uint8", "uint8"), "int32", marks=slow),
    pytest.param("avx512.int8", "ik,kj->ij", ("uint8", "int8"), "int32", marks=slow),
    pytest.param("avx.int8", "ik,jk->ij", BYTES, "int16", marks=slow),
]


@pytest.mark.parametrize(("unit", "formula", "dtypes", "result"), PRODUCTS)
def test_a_product_of_odd_sizes_is_exact_and_reads_only_its_arrays(unit, formula, dtypes, result):
    sizes = {"b": 3, "i": 91, "j": 57, "k": 123}
    inputs, product = einsum(formula, sizes, dtypes, result)
    check(by_default(unit, inputs, [product]), formula, sizes, dtypes)


@pytest.mark.parametrize("once", [False, True])
def test_a_long_sum_is_added_up_in_passes_and_rounded_once(once):
    sizes = {"i": 70, "j": 130, "k": 601}
    inputs, product = einsum("ik,kj->ij", sizes, HALVES, "bfloat16")
    knobs = {"squares_deep": 8, "pack_left_once": once, "pack_right_once": once}
    choices = {f"stage2.{name}": value for name, value in knobs.items()}
    assert (
        '"local", 0' not in str(apply_template([product], XEON, choices=choices).trace).replace("read=", "")
    ) == once
    kernel = by_default("amx.bfloat16", inputs, [product], choices)
    check(kernel, "ik,kj->ij", sizes, HALVES)


def test_one_kernel_serves_every_size_and_an_empty_sum():
    inputs, product = einsum("ik,jk->ij", {axis: te.var(axis) for axis in "ijk"}, HALVES, "float32")
    kernel = by_default("amx.bfloat16", inputs, [product])
    for sizes in (1, 1, 1), (33, 65, 2100), (5, 40, 0), (0, 3, 3), (300, 17, 32):
        check(kernel, "ik,jk->ij", dict(zip("ijk", sizes, strict=True)), HALVES)


def test_what_lies_past_a_slice_does_not_reach_the_result():
    a, b = te.placeholder((64, 64), "bfloat16"), te.placeholder((64, 64), "bfloat16")
    kernel = by_default(
        "amx.bfloat16", [a, b], [a[:40, :37].astype("float32") @ b[:37, :50].astype("float32")]
    )
    x, y = (np.full((64, 64), np.nan, ml_dtypes.bfloat16) for _ in range(2))
    x[:40, :37], y[:37, :50] = 2, 3
    assert (kernel(x, y) == 6 * 37).all()


def test_subnormal_factors_count_as_zero_and_infinities_stay_in_their_row():
    inputs, product = einsum("ik,kj->ij", dict.fromkeys("ijk", 40), HALVES, "float32")
    x, y = np.ones((40, 40), ml_dtypes.bfloat16), np.ones((40, 40), ml_dtypes.bfloat16)
    x[0], x[1, 39] = 1e-39, np.inf
    result = by_default("amx.bfloat16", inputs, [product])(x, y)
    assert (result[0] == 0).all() and (result[1] == np.inf).all() and (result[2:] == 40).all()


def test_the_result_does_not_depend_on_the_number_of_threads():
    inputs, product = einsum("ik,kj->ij", {"i": 300, "j": 400, "k": 700}, HALVES, "float32")
    kernel = by_default("amx.bfloat16", inputs, [product])
    arrays = [np.random.default_rng(0).normal(size=x.shape).astype(ml_dtypes.bfloat16) for x in inputs]
    before, results = te.get_num_threads(), []
    try:
        for count in 1, 3:
            te.set_num_threads(count)
            results.append(kernel(*arrays))
    finally:
        te.set_num_threads(before)
    np.testing.assert_array_equal(*results)


@slow
def test_a_loss_in_chunks_has_all_three_products_on_the_unit():
    tokens, width, classes = 300, 72, 1000
    x, w = te.placeholder((tokens, width), "bfloat16"), te.placeholder((classes, width), "bfloat16")
    labels = te.placeholder((tokens,), "int64")
    loss = te.nn.linear_cross_entropy(x, w, labels)
    outputs = [loss, *te.gradient(loss, [x, w])]
    trace = str(apply_template(outputs, XEON, memory_budget=2**20).trace)
    assert trace.count("amx.bfloat16") >= 3
    kernel = by_default("amx.bfloat16", [x, w, labels], outputs, memory_budget=2**20)

    numbers = np.random.default_rng(0)
    xs, ws = ((numbers.normal(size=each.shape) / 2).astype(ml_dtypes.bfloat16) for each in (x, w))
    ys = np.where(np.arange(tokens) % 7, numbers.integers(0, classes, tokens), -100)
    kept, logits = ys >= 0, xs.astype(float) @ ws.astype(float).T
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    slope = (chances - (ys[:, None] == np.arange(classes))) * kept[:, None] / kept.sum()
    expected = -np.log(chances[kept, ys[kept]]).mean(), slope @ ws.astype(float), slope.T @ xs.astype(float)
    for result, wanted in zip(kernel(xs, ws, ys), expected, strict=True):
        np.testing.assert_allclose(np.asarray(result, float), wanted, atol=2**-7 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("cpu", "dtype", "mnemonic"),
    [
        ("sapphirerapids", "bfloat16", "tdpbf16ps"),
        ("sapphirerapids", "int8", "tdpbssd"),
        ("znver4", "bfloat16", "vdpbf16ps"),
        ("cascadelake", "int8", "vpdpbusd"),
        ("alderlake", "int8", "vpdpbusd"),
    ],
)
def test_the_default_schedule_takes_the_best_unit_of_its_target(cpu, dtype, mnemonic):
    target = parse_target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}")
    inputs, product = einsum(
        "ik,kj->ij", dict.fromkeys("ijk", 64), [dtype] * 2, "int32" if dtype == "int8" else dtype
    )
    function = lower_verified(te.auto_schedule(product, target), [*inputs, product], target)
    assert mnemonic in assembly(emit_llvm(function, target).source, target)


@pytest.mark.parametrize(
    ("dtype", "result"), [("float32", "float32"), ("float16", "float32"), ("int8", "int64")]
)
def test_no_unit_takes_bits_from_a_factor_or_a_sum(dtype, result):
    _, product = einsum("ik,kj->ij", dict.fromkeys("ijk", 64), [dtype] * 2, result)
    assert "tensorize" not in str(te.auto_schedule(product, XEON).trace)


def by_hand(depth=70, packs=True, rows=16, side=32, term_last=True, dtype="bfloat16"):
    a, b = te.placeholder((64, depth), dtype, name="a"), te.placeholder((depth, 64), dtype, name="b")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute(
        (64, 64), lambda i, j: te.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), axis=k)
    )
    s = te.create_schedule(c)
    panel, block, i, j = s[c].tile(*c.op.axis, side, side)
    slab, inner = s[c].split(k, 32)
    step, term = s[c].split(inner, 2)
    (down, row), (across, column) = s[c].split(i, rows), s[c].split(j, 16)
    s[c].reorder(slab, down, across, row, column, step, term)
    if packs:
        s.pack(c, [panel, slab, i, inner], "global", read=0)
        s.pack(c, [block, slab, step, *((j, term) if term_last else (term, j))], "global", read=1)
    s[c].tensorize(slab, "amx.bfloat16")
    return s, [a, b, c]


def test_a_schedule_by_hand_runs_on_the_unit():
    schedule, args = by_hand()
    check(built("amx.bfloat16", lambda _: schedule, args), "ik,kj->ij", {"i": 64, "j": 64, "k": 70}, HALVES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"packs": False}, "may reach past the end of 'a'"),
        ({"packs": False, "depth": 64}, "must step through 'b' by 1"),
        ({"term_last": False}, "must step through 'b.packed' by 1"),
        ({"rows": 8}, "row of 16, column of 16, step of 16, term of 2"),
        ({"side": 64}, "at most 2 by 2 tiles"),
        ({"dtype": "float32"}, "convert them to bfloat16 by bfloat16"),
    ],
)
def test_loops_that_are_not_the_instructions_are_refused(options, message):
    with pytest.raises(te.ScheduleError, match=message):
        emit_llvm(lower_verified(*by_hand(**options), XEON), XEON)


def test_a_factor_that_goes_on_past_the_sum_is_refused():
    a, b = te.placeholder((16, 8), "uint8", name="a"), te.placeholder((2, 16, 4), "int8", name="b")
    k = te.reduce_axis((0, 7), "k")
    c = te.compute(
        (16, 16), lambda i, j: te.sum(a[i, k].astype("int32") * b[k // 4, j, k % 4].astype("int32"), axis=k)
    )
    s = te.create_schedule(c)
    step, term = s[c].split(k, 4)
    s[c].reorder(step, c.op.axis[1], term)
    s[c].tensorize(step, "avx512.int8")
    with pytest.raises(te.ScheduleError, match="'a' is not 0 past the end of the sum"):
        lower_verified(s, [a, b, c], XEON)


def test_a_target_without_the_unit_is_refused():
    with pytest.raises(te.ScheduleError, match=r"needs a CPU with .-mattr=\+amx-bf16"):
        te.lower(*by_hand(), target="llvm -mtriple=x86_64-linux-gnu -mcpu=znver4")


needs_amx = pytest.mark.skipif("amx-bf16" not in HOST.features, reason="this processor has no AMX")
WITH_A_SMALL_SIGNAL_STACK = """
import ctypes, ml_dtypes, numpy as np, tedsl as te
room = ctypes.create_string_buffer(4096)  # Linux refuses AMX if its registers would not fit.
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(room), 0, 4096), None) == 0
x = np.ones((64, 64), ml_dtypes.bfloat16)
assert (te.jit(lambda a: a @ a)(x) == 64).all()
assert "amx-tile" not in te.target.parse_target("llvm").features
"""


@needs_amx
@slow
def test_a_process_that_is_refused_amx_does_without():
    subprocess.run([sys.executable, "-c", WITH_A_SMALL_SIGNAL_STACK], check=True)


C_CALLER = """
#include <signal.h>
#include "product.h"
static uint16_t ones[512 * 512];
static float result[512 * 512];
static char room[4096];
int main(int count, char **words) {
    stack_t small = {.ss_sp = room, .ss_size = sizeof room};
    if (count > 1 && sigaltstack(&small, 0)) return 100;
    for (int k = 0; k < 512 * 512; k++) ones[k] = 0x3F80;
    tedsl_set_num_threads(3);
    int status = product_run((void *)ones, (void *)ones, result, 0);
    for (int k = 0; k < 512 * 512; k++) if (result[k] != (status ? 0 : 512)) return 101;
    return status == TEDSL_NO_AMX ? 50 : status;
}
"""


@needs_amx
@slow
def test_an_exported_kernel_asks_for_amx_and_reports_a_refusal(tmp_path):
    inputs, product = einsum("ik,kj->ij", dict.fromkeys("ijk", 512), HALVES, "float32")
    by_default("amx.bfloat16", inputs, [product]).export(tmp_path / "product.o")
    (tmp_path / "main.c").write_text(C_CALLER)
    subprocess.run(["cc", "main.c", "product.o", "-pthread", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0
    assert subprocess.run([tmp_path / "a.out", "refused"]).returncode == 50
