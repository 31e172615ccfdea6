"""Kinds of fault that the fuzzer, or a reading of the lowering, has found."""

import pytest

import tedsl as te
from tedsl import build
from tests.devices import CUDA
from tests.fuzz.campaign import EMULATED
from tests.fuzz.check import arguments, check
from tests.fuzz.isolation import in_child
from tests.fuzz.script import Script

CASES = {
    "a mask depends only on an array's address": """
        at_end, x = True, array("x", (17,), "int32")
        a = te.compute((17,), lambda i: x[(i + 3) % 17] // 2)
        b = te.compute((17,), lambda i: te.if_then_else(a[i] > 0, a[i], x[0]))
        outputs = [a, b]
        s = te.create_schedule(outputs)
        s[b].vectorize(s[b].align(b.op.axis[0], 3, a))
    """,
    "a stage needs more of a row than the one whose loop it shares": """
        n, k = size("n", 5), te.reduce_axis((0, 2))
        x = array("x", (size("m", 2), 2, n), "float32")
        term = lambda i, j: te.if_then_else(te.all(2 * j - 1 >= 0, 2 * j - 1 < n), x[i, k, 2 * j - 1], 1.0)
        clip = lambda value: te.minimum(te.maximum(value, -9), 9)
        y = te.compute((x.shape[0], n), lambda i, j: clip(te.min(term(i, j), axis=k)))
        outputs = [y, *te.gradient(y, [x], array("head", y.shape, "float32"))]
        s = automatic(outputs, memory_budget=2048)
    """,
    "a scan's first value is placed further out than the scan": """
        step = lambda c, x: (x - c, 2 * c - x)
        outputs = [ops.scan(step, array("c", (2, 1), "int64"), array("x", (1, 2, 1), "int64"))[1]]
        s = te.create_schedule(outputs)
        s["scan"].compute_at(s[outputs[0]], outputs[0].op.axis[2])
        s["full"].compute_at(s[outputs[0]], outputs[0].op.axis[0])
    """,
    "a count of rows is left only in a test": """
        x, mask, k = array("x", (2, 2), "float32"), array("mask", (1,), "int32"), te.reduce_axis((0, 2))
        sums = te.compute((2, 1), lambda i, j: te.sum(x[i, (k - 1) % 2], axis=k))
        kept = te.compute((2, 1), lambda i, j: te.if_then_else(mask[j] > 0, 1.0, sums[i, j]))
        w = array("w", (2,), "float32")
        outputs = [te.compute((1, 2), lambda i, j: kept[j, i] * w[j])]
        s = te.create_schedule(outputs)
        s.rewrite("compact_rows")
        s.rewrite("sum_gathers")
    """,
    "an output is placed in the keys of a sort that is itself placed": """
        t = array("x", (1, 2), "int64") * 2
        outputs = [t, ops.top_k(t, 1, 0)[1]]
        s = te.create_schedule(outputs)
        s[t].compute_at(s["top_k_order_keys"], s["top_k_order_keys"].op.axis[1])
        s["top_k_order"].compute_at(s["transpose"], s["transpose"].op.axis[0])
    """,
    "a chunk's rows are fused with an axis of symbolic length": """
        a, b, c = size("a", 1), size("b", 1), size("c", 1)
        x, w, k = array("x", (a, b, c), "float16"), array("w", (b, b), "float16"), te.reduce_axis((0, b))
        peak = lambda i, j, l: te.max(x[i, l, j] * w[l, k], axis=k)
        y = te.compute((a, c, b), lambda i, j, l: te.minimum(te.maximum(peak(i, j, l), -9), 9))
        outputs = te.gradient(y, [x], array("head", (a, c, b), "float16"))
        s = automatic(outputs)
    """,
    "a rewrite copies a loop inside a loop, which reads the outer one's input": """
        x, k = array("x", (2, 3), "float64"), te.reduce_axis((0, 2))
        xs = te.compute((3,), lambda i: te.sum(x[k, i], axis=k, init=1))
        inner = lambda c, x: ops.fori_loop(0, 2, lambda i, y: x - 2 * y, c)
        outputs = [ops.scan(lambda c, x: (inner(c, x), c), array("c", (), "float64"), xs)[1]]
        s = automatic(outputs)
    """,
    "the only read of a placed stage is never made": """
        top = ops.top_k(array("x", (2, 1), "int32"), 2, 0)[0]
        k, j = te.reduce_axis((0, 2)), te.reduce_axis((0, 1))
        term = te.if_then_else(te.all(2 * j - 1 >= 0, 2 * j - 1 < 1), top[k, 2 * j - 1], te.const(1, "int32"))
        outputs = [te.compute((), lambda: te.max(term, axis=[k, j]))]
        s = automatic(outputs, choices=2, rewrites=False, tiny_caches=True, memory_budget=64)
    """,
    "an index is rounded from a float of the sizes": """
        x = array("x", (1, 1, size("n", 3), 2), "float32")
        outputs = [te.nn.interpolate(x, (1, 1), mode="nearest-exact")]
        s = te.create_schedule(outputs)
    """,
    "a sort that is an output is cut into chunks": """
        x = array("x", (size("n", 1), 1), "float32")
        outputs = [ops.top_k(x, 1, 1, False)[1]]
        s = automatic(outputs, choices=71, memory_budget=256)
    """,
    "a scan runs inside the thread of its reader": """
        target, x = "cuda -emulate", array("x", (7, 5), "float32")
        outputs = [y := ops.max(running := ops.cumsum(x, 1), 1)]
        s = te.create_schedule(outputs)
        s[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
        s[running].compute_at(s[y], y.op.axis[0])
    """,
    "a step of a scan does not run ahead when its update is split": """
        x, state = array("x", (5,), "float32"), te.placeholder((5,))
        carry = te.compute((5,), lambda t: 1 - state[t - 1])
        update = te.compute((5,), lambda t: carry[t] + x[t])
        outputs, at_end = [te.scan(te.compute((1,), lambda t: x[t]), update, state)], False
        s = te.create_schedule(outputs)
        s[update].split(update.op.axis[0], factor=16)
    """,
    "outputs share fused loops of symbolic extent": """
        x = array("x", (2, size("n", 5), 3), "int16")
        outputs = [(y := x + 1), y * x]
        s = automatic(outputs, choices=48)
    """,
    "a task size that depends on a size keeps its form inside the loops": """
        x = array("x", (size("n", 3), 2), "float32")
        outputs = [ops.log_softmax(x, 0)]
        s = automatic(outputs, choices=39)
    """,
    "a peeled first iteration does not lend its values to the others": """
        x = array("x", (18,), "float32")
        edge = lambda i: te.if_then_else(te.all(i >= 1, i < 19), x[i - 1], 0)
        outputs = list(te.compute((20,), lambda i: ((edge(i) + 1).astype("float16"), edge(i) * 2)))
        s = te.create_schedule(outputs)
        s[outputs[0]].vectorize(s[outputs[0]].split(outputs[0].op.axis[0], 4)[1])
    """,
    "iterations past the end do not run the stages computed in them": """
        x, k = array("x", (3, size("n", 9)), "float32"), te.reduce_axis((0, 9))
        sums = te.compute((3,), lambda i: te.sum(x[i, k], axis=k))
        outputs = [sums + 1]
        s = te.create_schedule(outputs)
        s[sums].compute_at(s[outputs[0]], s[outputs[0]].split(outputs[0].op.axis[0], 2**20)[1])
        s[sums].prefetch(x, k, 1)
        assert str(2**20) not in str(te.lower(s, [x, *outputs]))
    """,
    "nor do those that rfactor has turned into a condition": """
        x, k = array("x", (9, size("n", 3)), "float32"), te.reduce_axis((0, 9))
        sums = ops.sum(x, 1)
        outputs = [te.compute((), lambda: te.sum(sums[k], axis=k))]
        s = te.create_schedule(outputs)
        partial = s.rfactor(outputs[0], s[outputs[0]].split(k, 2**20)[0])
        s[sums].compute_at(s[partial], partial.op.reduce_axis[0])
        s[sums].prefetch(x, sums.op.reduce_axis[0], 1)
        assert str(2**20) not in str(te.lower(s, [x, *outputs]))
    """,
    "an output computed in a reduction is whole even where the reduction's condition fails": """
        y, k = array("x", (9,), "float32") + 1, te.reduce_axis((0, 9))
        outputs = [y, te.compute((), lambda: te.sum(y[k], axis=k, where=k < 3))]
        s = te.create_schedule(outputs)
        s[y].compute_at(s[outputs[1]], k)
    """,
    "idle lanes leave alone a buffer that GPU threads share": """
        target, x, k = "cuda -emulate", array("x", (2,), "int64"), te.reduce_axis((0, 2))
        total = te.compute((3,), lambda i: te.sum(x[k] * i, axis=k))
        outputs = [total + 1]
        s = te.create_schedule(outputs)
        s[outputs[0]].vectorize(outputs[0].op.axis[0])
        s[total].compute_at(s[outputs[0]], outputs[0].op.axis[0])
        s[total].bind(k, te.thread_axis("threadIdx.x"))
    """,
    "a stage that only an unused output of an inlined stage needs is scheduled": """
        x, k = array("x", (3,), "int64"), te.reduce_axis((0, 3))
        total = te.compute((), lambda: te.sum(x[k], axis=k))
        outputs = [te.compute((3,), lambda i: (x[i] + total[()], x[i] * 2))[1] + 1]
        s = automatic(outputs, choices=None, rewrites=False)
    """,
    "an empty map and its sum are scheduled": """
        x = array("x", (size("n", 2), 0), "int64")
        outputs = [(y := x + 1), te.ops.sum(y)]
        s = automatic(outputs, choices=None, rewrites=False)
    """,
    "a donation that leaves the stages no order is declined": """
        x, y = array("x", (5,), "float32"), array("y", (2,), "float32")
        picked = te.compute((2,), lambda i: x[3 * i])
        outputs, donate = [picked, te.ops.sum(te.minimum(picked, y))], True
        s = automatic(outputs, choices=None, rewrites=False)
    """,
    "the idle lanes of a scan do not repeat a step": """
        x, state = array("x", (3, 1), "float32"), te.placeholder((3, 1))
        update = te.compute((3, 1), lambda t, j: state[t - 1, j] + x[t, j])
        outputs = [y := te.scan(te.compute((1, 1), lambda t, j: x[t, j]), update, state)]
        s = te.create_schedule(outputs)
        s[y].vectorize(s[y].tile(y.op.axis[1], y.op.axis[0], 4, 2)[2])
    """,
    "a flattened map of symbolic width shares its loops with a partial sum": """
        x = array("x", (2, size("n", 3)), "int16")
        y, i, j = x * 3, te.reduce_axis((0, 2)), te.reduce_axis((0, x.shape[1]))
        outputs = [y, te.compute((), lambda: te.sum(y[i, j], axis=[i, j], where=i % 3 != 0))]
        s = automatic(outputs, choices=94, rewrites=True)
    """,
    "a prefetch whose length differs between the lanes is left out": """
        x = array("x", (1, 2), "float32")
        flat = te.compute((2,), lambda i: x[i // 2, i % 2])
        outputs = [flat * flat]
        s = te.create_schedule(outputs)
        s[flat].compute_at(s[outputs[0]], outputs[0].op.axis[0])
        s[flat].prefetch(x, s[flat].split(flat.op.axis[0], 8)[0], 3)
        s[outputs[0]].vectorize(outputs[0].op.axis[0])
    """,
    "a masked load keeps its mask beside arithmetic with the same one": """
        x, w = array("x", (2, 3), "float32"), array("w", (1,), "float32")
        k = te.reduce_axis((0, 3))
        outputs = [y := te.compute((2,), lambda i: te.sum(x[i, k] * w[0], axis=k, where=x[i, k] > 0))]
        s = te.create_schedule(outputs)
        s[y].vectorize(k)
    """,
    "a copy of a scan's state leaves out the steps that are yet to come": """
        target, k = "cuda -emulate", te.reduce_axis((0, 2))
        x, state = array("x", (1, 5), "float32"), te.placeholder((1, 5))
        init = te.compute((1, 1), lambda i, t: x[i, t])
        update = te.compute((1, 5), lambda i, t: te.sum(state[i, t - 1] + x[i, t], k, k > 0))
        outputs = [y := te.scan(init, update, state, axis=1)]
        s = te.create_schedule(outputs)
        s.cache_read(state, "shared", [update])
        s[y].split(y.op.axis[0], 3)
        s[y].bind(y.op.axis[1], te.thread_axis("blockIdx.x"))
        s[init].bind(init.op.axis[0], te.thread_axis("threadIdx.x"))
    """,
    "a step that reads the other threads' state waits for them": """
        target, n = "cuda -emulate", size("n", 2)
        x, state = array("x", (n, 3, 2), "float32"), te.placeholder((n, 3, 2))
        init = te.compute((n, 1, 2), lambda i, t, j: x[i, t, j])
        carry = te.compute(x.shape, lambda i, t, j: 1 - state[i, t - 1, j])
        wide = te.compute(x.shape, lambda i, t, j: carry[i, t, j] + x[i, t, j])
        update = te.compute(x.shape, lambda i, t, j: wide[i, t, j] * 2)
        outputs = [y := te.scan(init, update, state, axis=1)]
        s, thread = te.create_schedule(outputs), te.thread_axis("threadIdx.x")
        s[y].reorder(y.op.axis[2], y.op.axis[1], y.op.axis[0])
        s[y].bind(y.op.axis[1], thread)
        s[wide].bind(wide.op.axis[2], thread)
        s[init].bind(init.op.axis[0], thread)
    """,
    "shared memory whose size varies within one unit of padding is dynamic": """
        target, n = "cuda -emulate", size("n", 3)
        x, head = array("x", (n,), "float32"), array("head", (n,), "float32")
        outputs = te.gradient(te.compute((n,), lambda i: x[(i + 1) % n] / 4), [x], head)
        s = te.create_schedule(outputs)
        s["d_x"].bind(s["d_x"].op.axis[0], te.thread_axis("blockIdx.x"))
        s["d_x_sum"].bind(s["d_x_sum"].op.reduce_axis[0], te.thread_axis("threadIdx.x"))
    """,
    "a single element that is picked by data can share its producer's launch": """
        target, x, t = "cuda -emulate", array("x", (1,), "float32"), labels("t", (1,), 1)
        y = x * 3
        outputs = [y, te.compute((1,), lambda i: y[t[i]]) + 1]
        s = automatic(outputs)
    """,
    "an empty reduction is written whichever thread the predicate names": """
        target, x, k = "cuda -emulate", array("x", (0,), "float32"), te.reduce_axis((0, 0))
        outputs = [y := te.compute((), lambda: te.sum(x[k], axis=k))]
        s, thread = te.create_schedule(outputs), te.thread_axis("threadIdx.x")
        s[y].bind(s[y].split(k, 4)[1], thread)
        s[y].set_store_predicate(thread.var.equal(1))
    """,
    "no thread reads a donated input that another has replaced": """
        target, donate = "cuda -emulate", True
        x, w = array("x", (3,), "float32"), array("w", (3, 3), "float32")
        y, k = x * x, te.reduce_axis((0, 3))
        z, t = te.compute((3,), lambda i: te.sum(y[i] * w[i, k], axis=k)), labels("t", (1,), 3)
        outputs = [y, te.compute((1,), lambda i: z[t[i]])]
        s = automatic(outputs, choices=10)
    """,
    "lanes that compute one element twice do not keep it in an output": """
        x = array("x", (1,), "float32")
        inner = x + 1
        both = te.compute((1,), lambda i: inner[i] + te.if_then_else(2 * i >= 1, inner[2 * i - 1], 1))
        outputs = [both, te.compute((1,), lambda i: both[(i + 3) % 1])]
        s = te.create_schedule(outputs)
        s[inner].store_in(outputs[1])
        s[inner].compute_at(s[both], both.op.axis[0])
        s[both].vectorize(s[both].split(both.op.axis[0], 16)[1])
    """,
    "a store predicate gives way where the loop is shorter than its axis": """
        target, x, k = "cuda -emulate", array("x", (3,), "float32"), te.reduce_axis((0, 3))
        outputs = [y := te.compute((), lambda: te.sum(x[k], axis=k))]
        s, thread = te.create_schedule(outputs), te.thread_axis("threadIdx.x")
        s[y].bind(s[y].split(s[y].align(k, 8), 8)[0], thread)
        s[y].set_store_predicate(thread.var.equal(1))
    """,
    "a test in a launch is not hoisted to an unrolled loop on the host": """
        target, n = "cuda -emulate", size("n", 2)
        x, state = array("x", (4, 3), "float32"), te.placeholder((4, 3))
        init = te.compute((1, 3), lambda t, j: x[t, j])
        update = te.compute((4, 3), lambda t, j: state[t - 1, j] + te.if_then_else(t.equal(n), x[t, j], 1))
        outputs = [y := te.scan(init, update, state)]
        s, block = te.create_schedule(outputs), te.thread_axis("blockIdx.x")
        s[y].unroll(y.op.axis[0])
        s[update].bind(update.op.axis[1], block)
        s[init].bind(init.op.axis[1], block)
    """,
    "a reduction across chunks may have a half type in its second result": """
        target, n = "cuda -emulate", size("n", 24)
        x, w = array("x", (n, 32), "bfloat16"), array("w", (32, size("m", 9)), "bfloat16")
        y, k = ops.matmul(x, w), te.reduce_axis((0, n))
        outputs = [te.compute((w.shape[1],), lambda j: argmax((k, y[k, j]), axis=k))[1]]
        s = automatic(outputs, choices=49, rewrites=False)
    """,
    "a row of two vectors can be held in shared memory": """
        target, m = "cuda -emulate", size("m", 2)
        x, head = array("x", (m, 16), "float16"), array("head", (m, 16), "float16")
        outputs = [y := ops.softmax(x, 1), *te.gradient(y, [x], head)]
        s = automatic(outputs, choices=515, rewrites=False)
    """,
    "an operand to pack lies within one that is packed": """
        x, k = array("x", (35, 6), "float32"), te.reduce_axis((0, 6))
        ids, one = labels("ids", (35,), 35, "int32"), te.const(1, "float32")
        at = 2 * k - 1
        edge = lambda i: te.if_then_else(te.all(at >= 0, at < 6), x[(i + 1) % 35, at], one)
        y = te.compute((35,), lambda i: te.sum(x[ids[i], k] + edge(i), axis=[k]) + 1)
        outputs = te.gradient(y, [x], array("head", (35,), "float32"))
        s = automatic(outputs, choices=70, memory_budget=256)
    """,
    "a difference reads tensors whose shapes do not broadcast": """
        x, k = array("x", (5, 2), "float32"), te.reduce_axis((0, 2))
        sums = te.compute((5,), lambda i: te.sum(x[i, k] - x[i, k], axis=[k]))
        mean = te.compute((5,), lambda i: sums[i] / 3)
        step = lambda c, x: (n := ops.tanh(c + x), n * 2 - x)
        xs = te.compute((2,), lambda i: mean[3 * i])
        outputs = [ops.scan(step, array("start", (), "float32"), xs, reverse=True)[0]]
        s = automatic(outputs, choices=74, memory_budget=64)
    """,
    "an unrolled index and a sum's first value are both the literal 0": """
        x, k = array("x", (4, 2), "int16"), te.reduce_axis((0, 2))
        y = te.compute((4,), lambda j: sum_and_min((x[te.maximum(j - 2, 0), k],) * 2, axis=[k]))
        outputs = list(y)
        s = te.create_schedule(outputs)
        s[y[0]].reorder(k, y[0].op.axis[0])
        s[y[0]].vectorize(y[0].op.axis[0])
        s[y[0]].unroll(k)
    """,
    "a short chunk launches only the blocks that it fills": """
        target, n = "cuda -emulate", size("n", 3)
        x, k = array("x", (n, m := size("m", 4), 33), "float32"), te.reduce_axis((0, m))
        w, keep = array("w", (33, m), "float32"), array("keep", (n,), "int32")
        y = te.compute((n, 33, 33), lambda i, j, l: te.sum(x[n - 1 - i, k, j] + w[j, k], axis=[k]))
        outputs = [te.compute(y.shape, lambda i, j, l: te.if_then_else(keep[i] > 0, y[i, j, l], 0.0))]
        s = automatic(outputs, choices=None)
    """,
}

ONE_THREAD_FILLS_A_LOCAL = """
    target, x = "cuda -emulate", array("x", (size("n", 3), 2), "float32")
    first = x + 1
    second = first * 2
    outputs = [y := second - 3]
    s, thread = te.create_schedule(outputs), te.thread_axis("threadIdx.x")
    s[y].reorder(y.op.axis[1], y.op.axis[0])
    s[y].bind(y.op.axis[0], thread)
    s[second].compute_at(s[y], y.op.axis[1])
    s[first].compute_at(s[second], second.op.axis[0])
    s[first].bind(first.op.axis[0], thread)
    s[first].set_scope("local")
    s[second].set_scope("local")
"""

UNLIKE_SHIFTS = """
    target, x = "cuda -emulate", array("x", ({rows}, size("n", 50)), "float32")
    row, k = x + 1, te.reduce_axis((0, x.shape[1]))
    outputs = [y := te.compute(x.shape[:1], lambda i: te.sum(row[i, k], axis=k, where=k >= {first}))]
    s, thread = te.create_schedule(outputs), te.thread_axis("threadIdx.x")
    s[y].bind(y.op.axis[0], te.thread_axis("blockIdx.x"))
    s[row].compute_at(s[y], y.op.axis[0])
    s[row].set_scope("local")
    s[row].bind(s[row].split(s[row].split(s[row].align(row.op.axis[1], {run}), {run})[0], 33)[1], thread)
    s[y].bind(s[y].split(s[y].split(s[y].align(k, {run}), {run})[0], 33)[1], thread)
"""

NESTED_MAXIMA = """
    target, x = "cuda -arch=sm_90", array("x", (7, 3), "int32")
    y, j, k = x.astype("float32"), te.reduce_axis((0, 7)), te.reduce_axis((1, 3))
    padded = lambda i: te.if_then_else(te.all(i >= 0, i < 7), y[i, k], 1)
    outputs = [z := te.compute((5,), lambda i: te.min(padded(i + j - 1), axis=[j, k]))]
    s = te.create_schedule(outputs)
    s[y].compute_at(s[z], k)
    s[z].unroll(z.op.axis[0])
    s[z].split(s[z].align(j, 8), 8)
    s[z].bind(k, te.thread_axis("threadIdx.x"))
"""


def script_of(text):
    return Script(line.strip() for line in text.replace(EMULATED, CUDA).splitlines())


@pytest.mark.parametrize(
    "behaviour",
    [pytest.param(name, marks=[pytest.mark.cuda] * (EMULATED in text)) for name, text in CASES.items()],
)
def test_a_fault_stays_fixed(behaviour):
    script = script_of(CASES[behaviour])
    verdict = check(script)
    assert (verdict.kind, script.refused) == ("agreed", []), verdict.detail


@pytest.mark.cuda
def test_a_local_buffer_that_only_the_first_of_n_threads_fills_is_refused_with_a_fix():
    script = script_of(ONE_THREAD_FILLS_A_LOCAL)
    verdict = check(script)
    assert verdict.kind == "refused by the verifier"
    assert "only 1 along threadIdx.x would write it, and the launch has n" in verdict.detail
    script.run(verdict.detail.splitlines()[-1].strip())
    assert check(script).kind == "agreed"


@pytest.mark.parametrize(
    ("rows", "run", "first"), [(2, 2, 0), ('size("m", 4)', 4, 7)], ids=["an even size", "an inner element"]
)
def test_a_read_of_another_threads_register_is_found_if_it_needs(rows, run, first):
    script = script_of(UNLIKE_SHIFTS.format(rows=rows, run=run, first=first))
    verdict = check(script)
    assert (verdict.kind, script.refused) == ("refused by the verifier", [])
    assert "of which each thread has its own" in verdict.detail


def test_nvrtc_finishes_loops_whose_bounds_are_nested_maxima():
    pytest.importorskip("cuda.bindings.nvrtc")
    script = script_of(NESTED_MAXIMA)

    def compiled():
        yield "opaque(" in build(script["s"], arguments(script), script["target"]).get_source()

    assert list(in_child(compiled)) == [True]


def test_a_scatter_into_a_register_that_another_block_cleared_is_found():
    script = script_of("""
        target, x, ids = "cuda -emulate", array("x", (4,), "float32"), labels("ids", (4,), 2)
        sums = scatter("sums", (2,), x, lambda i: (ids[i],))
        outputs = [y := sums * 2]
        s = te.create_schedule(outputs)
        s[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
        s[sums].compute_at(s[y], y.op.axis[0])
        s["sums_zeros"].bind(s["sums_zeros"].op.axis[0], te.thread_axis("blockIdx.x"))
    """)
    verdict = check(script)
    assert (verdict.kind, script.refused) == ("refused by the verifier", [])
    assert "of which each thread has its own" in verdict.detail


def test_a_sort_is_not_moved_into_a_stage_that_shares_its_keys_loops():
    script = script_of("""
        outputs = [ops.sort(array("x", (2, 8), "float32")) + 1]
        s = te.create_schedule(outputs)
        s["sort"].compute_with(s["sort_order_keys"], s["sort_order_keys"].op.axis[0])
        s["sort_order"].compute_at(s["sort"], s["sort"].op.axis[0])
    """)
    assert script.refused
    assert check(script).kind == "agreed"


@pytest.mark.cuda
def test_a_sort_in_a_loop_that_is_left_on_the_host_is_refused_with_a_fix():
    script = script_of("""
        target, x = "cuda -emulate", array("x", (2, 2), "int64")
        outputs = [ops.top_k(x, 2, 0)[0]]
        s = te.create_schedule(outputs)
        s["top_k_order"].compute_at(s["transpose"], s["transpose"].op.axis[0])
        s["top_k_order_keys"].bind(s["top_k_order_keys"].op.axis[1], te.thread_axis("threadIdx.x"))
    """)
    verdict = check(script)
    assert verdict.kind == "refused by the verifier"
    assert "'transpose' would run on the host" in verdict.detail


def test_a_product_that_stays_in_registers_is_not_cut_into_chunks():
    n, k = te.var("n"), te.reduce_axis((0, 300))
    x = te.placeholder((te.var("b"), 300, n), "float16")
    y = te.compute((x.shape[0], n, n), lambda i, j, m: te.sum(x[i, k, j] * x[i, k, m], axis=k))
    z = te.compute(y.shape, lambda i, j, m: te.maximum(y[i, j, m], x[i, 0, j]))
    schedule = te.auto_schedule(z, "cuda -arch=sm_90")
    loops = str(te.lower(schedule, [x, z], target="cuda -arch=sm_90"))
    (blocks,) = [line for line in loops.splitlines() if "blockIdx.x" in line]
    assert "intrinsic" in loops and " b" in blocks.replace("(", " ").partition("threads")[2]


def test_an_index_that_an_inlined_stage_ignores_is_no_operand_to_pack():
    script = script_of("""
        x, y = array("x", (8,), "float32"), labels("y", (4,), 3, bad=7)
        rows = te.compute((8, 3), lambda i, j: 2 * x[i], name="rows")
        outputs = [te.compute((8, 4), lambda i, j: rows[i, y[j]], name="picked")]
        s = te.create_schedule(outputs)
        s["rows"].compute_inline()
        s.pack(outputs[0], [outputs[0].op.axis[1]], "local")
    """)
    assert script.refused and check(script).kind == "reported the bad index"
