"""Faults that the primitives refuse, planted in the loop IR itself: the verifier must not rely on them."""

import itertools
import random
from dataclasses import replace

import pytest

import tedsl as te
from tedsl.codegen.pipeline import build_loops
from tedsl.codegen.verify import search, verify_barriers, verify_loops
from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, ZERO, Load, Var
from tedsl.ir.stmt import (
    Allocate,
    Barrier,
    Buffer,
    Combine,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Store,
    map_statements,
)
from tedsl.ir.walk import substitute
from tedsl.lang import reducers
from tedsl.target import parse_target

CPU, GPU = parse_target("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"), parse_target("cuda")
PARALLEL, VECTOR = LoopKind.PARALLEL, LoopKind.VECTOR
i, j, n = Var("i"), Var("j"), te.var("n")
out = Buffer("out", "float32", (fold.index(4096),))
labels = Buffer("labels", "int64", (fold.index(64),))
one = fold.const(1, "float32")


def loop(variable, end, *body, kind=LoopKind.SERIAL):
    thread = kind if isinstance(kind, str) else None
    return For(variable, ZERO, fold.index(end), body, LoopKind.THREAD if thread else kind, thread)


def launch(*body):
    return For(Var("kernel"), ZERO, ONE, body, LoopKind.KERNEL)


def put(index, value=one, buffer=out, **options):
    return Store(buffer, (fold.index(index),), value, **options)


def get(index, buffer=out, mask=TRUE):
    return Load(buffer, (fold.index(index),), mask)


def function(*body, parameters=()):
    return Function("f", (out, labels, *parameters), frozenset({out}), body)


def messages(*body, target=CPU, parameters=()):
    return [
        f"{each.kind}: {each.message}"
        for each in verify_loops(function(*body, parameters=parameters), target)
    ]


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ([put(0, get(0) + 1)], PARALLEL, "1 writes element [0] of 'out', and 0 reads it"),
        ([put(i // 2)], PARALLEL, "0 and 1 both write element [0]"),
        ([loop(j, 9, put(i * 8 + j))], PARALLEL, "0 and 1 both write element [8]"),
        ([put(i, get(i + 1))], PARALLEL, "1 writes element [1] of 'out', and 0 reads it"),
        ([put(get(i, labels) % 64, mode="add")], PARALLEL, "both write"),
        ([put(i + 1, get(i))], VECTOR, "62 writes element [63] of 'out', and 63 reads it"),
        ([put(i % 4, get(i % 4) + 1)], VECTOR, "lanes of i"),
    ],
)
def test_a_race_is_reported_once_with_two_iterations_that_collide(body, kind, words):
    (message,) = messages(loop(i, 64, *body, kind=kind))
    assert message.startswith("race") and words in message


scratch = Buffer("scratch", "float32", (ONE,))


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ([loop(j, 8, put(i * 8 + j))], PARALLEL),
        ([loop(j, 9, If(j < 8, (put(i * 8 + j),)))], PARALLEL),
        ([put(i * 37 % 64)], PARALLEL),
        ([put(2 * i, get(2 * i + 1))], PARALLEL),
        ([If(i == 5, (put(0),))], PARALLEL),
        ([Allocate(scratch), put(0, buffer=scratch), put(i, get(0, scratch))], PARALLEL),
        ([put(i, fold.select(i < 0, get(0), one))], PARALLEL),
        ([If(get(i + 64) < 0, (put(0),))], PARALLEL),
        ([put(i, get(i + 1))], VECTOR),
        ([put(get(i, labels) % 64, mode="add")], VECTOR),
    ],
)
def test_iterations_that_never_meet_or_may_not_are_no_race(body, kind):
    assert messages(loop(i, 64, *body, kind=kind)) == []


def test_a_vector_loop_may_reuse_an_element_a_whole_vector_later():
    assert messages(loop(i, 1000, put(i % 8, get(i % 8) + 1), kind=VECTOR)) == []
    assert len(messages(loop(i, 1000, put(i % 4, get(i % 4) + 1), kind=VECTOR))) == 1


def test_threads_race_within_a_statement_but_atomic_adds_and_later_statements_are_safe():
    def on_gpu(*body):
        return messages(launch(*(loop(i, 64, each, kind="threadIdx.x") for each in body)), target=GPU)

    assert "threads along threadIdx.x: 0 and 1 both write" in on_gpu(put(i // 2))[0]
    assert "and 0 reads it" in on_gpu(put(i, get(63 - i)))[0]
    assert on_gpu(put(i // 2, mode="add")) == []
    assert on_gpu(put(i), put(i + 64, get(63 - i))) == []


@pytest.mark.parametrize(("scope", "tag"), [("local", "threadIdx.x"), ("shared", "blockIdx.y")])
def test_a_private_buffer_that_is_filled_in_parts_cannot_be_read_whole(scope, tag):
    part = Buffer("part", "float32", (fold.index(2),), scope)
    body = Allocate(part), loop(i, 2, put(i, buffer=part), kind=tag), loop(j, 2, put(j, get(j, part)))
    (message,) = messages(launch(*body), target=GPU)
    assert message.startswith("scope") and f"element [1] of 'part', which {tag} = 1 wrote" in message


def test_blocks_race_with_the_first_even_if_only_some_data_makes_them_read():
    chosen = fold.select(get(i, labels) > 5, get(i), one)
    body = loop(j, 2, put(j)), loop(i, 2, put(i + 2, chosen), kind="blockIdx.x")
    assert "0 writes element [1] of 'out', and 1 reads it" in messages(launch(*body), target=GPU)[0]


def test_a_nested_binding_may_not_use_what_each_thread_computed_for_itself():
    own, slot = (Buffer(name, "float32", (ONE,), name) for name in ("local", "global"))

    def nested(value):
        inner = loop(j, 1, put(0, get(0, own), slot), kind="threadIdx.x")
        body = Allocate(own), Allocate(slot), put(0, value, own), inner, put(i, get(0, slot))
        return messages(launch(loop(i, n, *body, kind="threadIdx.x")), target=GPU)

    assert nested(get(i))[0].startswith("bound-twice")
    assert nested(one) == []


def test_races_agree_with_trying_every_pair_of_iterations():
    numbers, found = random.Random(0), 0
    for _ in range(300):
        outer, inner = numbers.randint(2, 6), numbers.randint(1, 5)
        stride, step, divisor, period = (numbers.randint(1, top) for top in (7, 3, 3, 40))
        index = (i * stride + j * step) // divisor % period
        elements = [{(a * stride + b * step) // divisor % period for b in range(inner)} for a in range(outer)]
        races = any(a & b for a, b in itertools.combinations(elements, 2))
        assert bool(messages(loop(i, outer, loop(j, inner, put(index)), kind=PARALLEL))) == races, index
        found += races
    assert 50 < found < 250


def test_an_overrun_is_reported_with_the_iteration_and_the_sizes():
    row = Buffer("row", "float32", (n,))
    tiles = loop(i, (n + 7) // 8, loop(j, 8, put(0, get(i * 8 + j, row))))
    (message,) = messages(tiles, parameters=[row])
    assert (
        "reads index 1103 on axis 0 of 'row', whose extent is 1103, when i = 137, j = 7, n = 1103" in message
    )
    assert "index -1 " in messages(loop(i, 8, put(i - 1)))[0]
    assert messages(loop(i, 8, put(i, get(i - 1, mask=i > 0)))) == []


def test_an_index_from_data_must_be_checked():
    label = get(i, labels)
    assert "the data is -1" in messages(loop(i, 64, put(label)))[0]
    assert "index 1073741824" in messages(loop(i, 64, put(fold.maximum(label, 0))))[0]
    assert messages(loop(i, 64, put(fold.select((label >= 0) & (label < 4096), label, 0)))) == []


@pytest.mark.parametrize("shape", [(te.var("n"), te.var("c")), (37, 1001)], ids=["symbolic", "constant"])
@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_a_fused_loss_passes_and_fails_once_its_tail_guards_are_removed(shape, target):
    x, t = te.placeholder(shape, name="x"), te.placeholder(shape[:1], "int64", "t")
    loss = te.nn.softmax_cross_entropy(x, t)
    outputs = [loss, *te.gradient(loss, [x])]
    loops = build_loops(te.auto_schedule(outputs, target=target), [x, t, *outputs], target)
    assert verify_loops(loops, target) == []
    unguarded = map_statements(loops.body, lambda each: each.body if isinstance(each, If) else None)
    assert "out-of-bounds" in {each.kind for each in verify_loops(loops.with_body(unguarded), target)}


def test_a_reduction_loop_that_is_made_parallel_behind_the_schedules_back_is_found():
    x, k = te.placeholder((te.var("n"),), name="x"), te.reduce_axis((0, 100), name="k")
    total = te.compute((), lambda: te.max(x[k], axis=k), name="total")
    loops = build_loops(te.create_schedule(total.op), [x, total], CPU)
    body = map_statements(
        loops.body, lambda each: [replace(each, kind=PARALLEL)] if isinstance(each, For) else None
    )
    (finding,) = verify_loops(loops.with_body(body), CPU)
    assert (finding.kind, finding.tensor) == ("race", "total")


def meeting(condition, statement):
    inside = loop(j, 32, If(condition, (statement,)), kind="threadIdx.x")
    return function(launch(loop(i, 4, inside, kind="blockIdx.x")))


@pytest.mark.parametrize(
    "statement",
    [
        Barrier(),
        Combine(reducers.sum.typed(("float32",)), (Var("sum", "float32"),), (one,), ("threadIdx.x",)),
    ],
    ids=["barrier", "reduction"],
)
def test_a_meeting_of_threads_under_a_tail_guard_is_found_and_under_a_blocks_guard_is_not(statement):
    (finding,) = verify_loops(meeting(i * 32 + j < 100, statement), GPU)
    assert finding.kind == "divergent-barrier"
    assert "threadIdx.x = 4 never arrives" in finding.message
    assert verify_barriers(meeting(i * 32 + j < 96, statement)) == []
    assert verify_barriers(meeting(i < 3, statement)) == []


def test_a_barrier_in_a_loop_whose_length_differs_by_thread_is_found():
    steps = Var("steps")
    body = loop(j, 32, Let(steps, j // 16 + 1), If(steps > 1, (Barrier(),)), kind="threadIdx.x")
    assert len(verify_barriers(function(launch(body)))) == 1
    assert len(verify_barriers(function(launch(loop(j, 32, loop(i, j, Barrier()), kind="threadIdx.x"))))) == 1


def test_the_work_grows_in_proportion_to_the_graph(monkeypatch):
    def evaluations(length):
        y = x = te.placeholder((te.var("n"), 37), name="x")
        for _ in range(length):
            y = te.ops.softmax(y.T).T
        loops, calls = build_loops(te.auto_schedule(y), [x, y], CPU), itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(
                search.Search, "span", lambda *args, span=search.Search.span: (next(calls), span(*args))[1]
            )
            assert verify_loops(loops, CPU) == []
        return next(calls)

    assert evaluations(24) <= 4.5 * evaluations(6)


def test_the_search_finds_a_point_exactly_when_there_is_one():
    numbers = random.Random(1)
    solver_of = lambda: search.sample_calls(search.Survey(function()))[0]  # noqa: E731

    def expression(depth):
        if not depth:
            return numbers.choice([i, j, fold.index(numbers.randint(-4, 6))])
        a, b = expression(depth - 1), expression(numbers.randrange(depth))
        operator = numbers.choice(["+", "-", "*", "//", "%", "min", "max", "&", "select", "abs"])
        if operator == "select":
            return fold.select(numbers.choice([a < b, b <= a, a == b]), a, b + 1)
        return abs(a) if operator == "abs" else fold.binary(operator, a, b)

    for _ in range(250):
        value, guard, wanted = expression(3), expression(2) < expression(1), numbers.randint(-3, 5)

        def holds(a, b, condition=guard & (value == wanted)):
            return substitute(condition, {i: fold.index(a), j: fold.index(b)}).value

        goals = (guard, (1, 1)), (value, (wanted, wanted))
        point = solver_of().solve(search.Region({i: (-3, 3), j: (0, 4)}, goals))
        if point is None:
            assert not any(holds(a, b) for a in range(-3, 4) for b in range(5)), (guard, value)
        else:
            assert holds(point[i], point[j]), (guard, value)
