"""What a traced function changes is either changed once for each call, or refused."""

import collections
import types

import numpy as np
import pytest

import tedsl as te
from tedsl import ops

X = np.ones(4, "float32")


def assign(p, g):
    p["layers"][0] = p["layers"][0] - g
    return g.sum()


@pytest.mark.parametrize("transform", [te.jit, lambda function: te.jit(te.grad(function))])
@pytest.mark.parametrize(
    "function",
    [
        assign,
        lambda p, g: (p["layers"].append(g), g.sum())[1],
        lambda p, g: p.pop("layers")[0].sum(),
        lambda p, g: p.setdefault("extra", g).sum(),
    ],
)
def test_changing_a_list_or_a_dict_among_the_arguments_is_refused(transform, function):
    with pytest.raises(te.DTypeError, match=r"changes .*, but gets a copy"):
        transform(function)({"layers": [X]}, X)


def test_a_copy_of_an_argument_may_be_changed():
    def update(p, g, **options):
        p = dict(p)
        p["w"] = p["w"] - options.pop("rate") * g
        return p

    assert te.jit(update)({"w": X}, X, rate=0.25)["w"].tolist() == [0.75] * 4


def test_storing_a_traced_value_in_state_is_refused_and_the_state_is_kept():
    table, holder, average = {"m": X}, types.SimpleNamespace(m=X), X

    def in_dict(g):
        table["m"] = 0.9 * table["m"] + g
        return g

    def in_argument(g, holder):
        holder.m = holder.m - g
        return g

    def in_closure(g):
        nonlocal average
        average = average + g
        return g

    for function, *others in (in_dict,), (in_argument, holder), (in_closure,):
        with pytest.raises(te.DTypeError, match="return the new value"):
            te.jit(function)(X, *others)
    assert table["m"] is holder.m is average is X


def test_a_tensor_left_over_from_an_earlier_call_is_refused():
    queue = []

    def contrast(x):
        queue.append(2 * x)
        return ops.sum(ops.stack(queue))

    jitted = te.jit(contrast)
    assert jitted(X) == 8
    with pytest.raises(te.DTypeError, match="earlier call stored it"):
        jitted(X)


def test_a_constant_tensor_may_be_cached():
    cache = {"ramp": None}

    def weighted(x):
        if cache["ramp"] is None:
            cache["ramp"] = ops.arange(4)
        return ops.sum(x * cache["ramp"])

    jitted = te.jit(weighted)
    assert [jitted(X), jitted(2 * X)] == [6, 12]


class Counter:
    steps = 0

    def __call__(self):
        self.steps += 1
        return self.steps


def of_iterator():
    numbers = iter(range(1, 99))
    return lambda: next(numbers)


def of_queue():
    numbers = collections.deque(range(1, 99))
    return lambda: numbers.popleft()


@pytest.mark.parametrize("make", [Counter, of_iterator, of_queue])
def test_a_function_that_changes_what_it_reads_runs_once_for_each_call(make):
    advance = make()
    jitted = te.jit(lambda x, scale: advance() * ops.mean(x) * (scale if scale > 0 else 0))
    assert [jitted(np.ones(n), 1.0) for n in range(2, 30)] == list(range(1, 29))
    assert jitted.compile_count <= 7


def test_a_comparison_of_a_float_is_true_itself():
    jitted = te.jit(lambda x, epoch: x * (2 if (epoch > 30) is True else 1))
    assert [jitted(X, each)[0] for each in (10.0, 70.0)] == [1, 2]
