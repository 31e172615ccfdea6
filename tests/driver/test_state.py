"""A constant that is changed between calls gets a new trace."""

import collections
import dataclasses
import enum
import functools
import gc
import logging
import operator
import weakref

import numpy as np
import pytest

import tedsl as te
from tests.runtime.cpu.test_plans import python_frames

X = np.ones(2)


class Plain:
    def __init__(self, value):
        self.value, self.itself, self.log = value, self, logging.getLogger("model")

    def get(self):
        return self.value

    @te.jit
    def apply(self, x):
        return x * self.value


class Slotted:
    __slots__ = ("value",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@dataclasses.dataclass(unsafe_hash=True)
class Hashed:
    value: object


class Equal:
    def __eq__(self, other):
        return isinstance(other, Equal)

    def __hash__(self):
        return 0


def assign(holder, value):
    holder.value = value


@pytest.mark.parametrize(
    ("make", "read", "write"),
    [
        (lambda: Plain(0), Plain.get, assign),
        (Slotted, Plain.get, assign),
        (Equal, Plain.get, assign),
        (lambda: Hashed(0), Plain.get, assign),
        (lambda: (Plain(0),), lambda c: c[0].value, lambda c, v: assign(c[0], v)),
        (lambda: Frozen(Plain(0)), lambda c: c.value.value, lambda c, v: assign(c.value, v)),
        (lambda: Plain(0).get, operator.call, lambda c, v: assign(c.__self__, v)),
        (lambda: functools.partial(Plain.get, Plain(0)), operator.call, lambda c, v: assign(c.args[0], v)),
        (lambda: Plain({"a": [0]}), lambda c: c.value["a"][-1], lambda c, v: c.value["a"].append(v)),
        (lambda: Plain(np.zeros(2)), Plain.get, lambda c, v: c.value.fill(v)),
    ],
)
def test_a_change_anywhere_inside_a_constant_is_seen(make, read, write):
    f, constant = te.jit(lambda x, constant: x * read(constant)), make()
    for value in 2.0, 3.0, 2.0:
        write(constant, value)
        assert f(X, constant).tolist() == f(X, constant).tolist() == [value] * 2


def test_a_method_sees_its_object_change_and_needs_no_kernel_for_an_old_state():
    model, before = Plain(2.0), Plain.apply.compile_count
    for model.value in 2.0, 3.0, 2.0, 3.0:
        assert model.apply(X)[0] == model.value
    assert Plain.apply.compile_count == before + 2
    assert python_frames(lambda: model.apply(X)) == ["__get__", "with_tokens", "guards_hold"]
    assert [Plain(value).apply(X)[0] for value in (4.0, 5.0, 6.0)] == [4, 5, 6]


def test_a_pytorch_operator_sees_a_change_too():
    torch = pytest.importorskip("torch")
    scaled, constant = te.torch.op(lambda x, constant: x * constant.value), Plain(0)
    for constant.value in 2.0, 3.0, 2.0:
        assert scaled(torch.ones(2), constant)[0] == constant.value


def test_inside_another_trace_a_constant_may_hold_a_run_time_scalar():
    inner = te.jit(lambda x, constant: x * constant.value)
    assert te.jit(lambda x, k: inner(x, Frozen(k)))(X, 3.0)[0] == 3


def test_fields_that_compare_equal_are_still_different_programs():
    f = te.jit(lambda x, c: repr(c.value))
    for value in [1, True, 1.0, 0.0, -0.0, frozenset([1]), frozenset([True])] * 2:
        assert f(X, Frozen(value)) == repr(value)


def test_a_constant_that_cannot_change_keeps_the_call_that_runs_only_guards():
    f = te.jit(lambda x, c: x * 2)
    constant = Frozen((1.0, "mean", enum.Enum("Mode", "A").A, np.dtype("float32"), np.int64(3), assign, abs))
    f(X, constant)
    assert python_frames(lambda: f(X, constant)) == ["guarded", "guards_hold"]
    f(X, dataclasses.replace(constant))
    assert f.compile_count == 1


def test_only_what_is_read_of_an_object_counts():
    model, traces = Plain(2.0), []
    f = te.jit(lambda x, model: traces.append(1) or x * model.value)
    for model.history in [0] * 20_000, [1]:
        assert f(X, model)[0] == 2
    assert len(traces) == 1


def test_an_object_that_was_passed_is_not_kept_alive():
    model = Slotted.__new__(type("Model", (Slotted,), {}))
    model.value, reference = 2.0, weakref.ref(model)
    f = te.jit(lambda x, model: x * model.value)
    assert f(X, model)[0] == f(X, model)[0] == 2
    del model
    gc.collect()
    assert reference() is None


def test_a_function_that_reads_a_named_tuple_is_not_traced_at_every_call():
    settings, traces = collections.namedtuple("Settings", "scale")(3.0), []

    def scale_of(given):
        return given.scale

    @te.jit
    def scaled(x):
        traces.append(None)
        return x * scale_of(settings)

    scaled(X)
    count = len(traces)
    assert scaled(X).tolist() == [3, 3] and len(traces) == count
