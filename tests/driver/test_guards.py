"""Whatever a function reads counts: a call gives what Python would."""

import collections
import concurrent.futures
import contextvars
import dataclasses
import functools
import itertools
import operator
import os
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.driver.state import state_of

X = np.ones(2)
SCALE = 0.0
TABLE = {"inner": [{"scale": 0.0}]}
MODULE = types.ModuleType("settings")
exec("def scale(): return SCALE", vars(MODULE))


class Base:
    shared = 0.0

    def get(self):
        return self.value

    @classmethod
    def of_class(cls):
        return cls.shared


class Derived(Base):
    def get(self):
        return super().get()

    @property
    def through_property(self):
        return self.value

    def __call__(self):
        return self.value

    def __float__(self):
        return self.value

    def __getitem__(self, key):
        return self.value


class Delegating:
    def __init__(self):
        self.entries = {}

    def __getattr__(self, name):
        try:
            return self.entries[name]
        except KeyError:
            raise AttributeError(name) from None


class Descriptor:
    def __get__(self, instance, owner):
        return instance.value


class Described:
    seen = Descriptor()


class Built:
    def __init__(self):
        self.value = SCALE


@dataclasses.dataclass
class Settings:
    value: float = 0.0


FIRST, SECOND = Derived(), Derived()


def set_global(value):
    global SCALE
    SCALE = value


def identity(value):
    return value


def attribute(holder, read):
    return functools.partial(read, holder), lambda value: setattr(holder, "value", value)


def item(container, key, read):
    return lambda: read(container), lambda value: operator.setitem(container, key, value)


def closure():
    scale = 0.0

    def write(value):
        nonlocal scale
        scale = value

    return lambda: scale, write


def default():
    def read(scale=0.0):
        return scale

    return read, lambda value: setattr(read, "__defaults__", (value,))


def keyword_default():
    def read(*, scale=0.0):
        return scale

    return read, lambda value: read.__kwdefaults__.update(scale=value)


def function_attribute():
    def read():
        return read.value

    return read, lambda value: setattr(read, "value", value)


def replaced_method():
    holder = Derived()
    return lambda: holder.get(), lambda value: setattr(holder, "get", lambda: value)


def delegated(read):
    holder = Delegating()
    return lambda: read(holder), lambda value: holder.entries.update(value=value)


def matched(holder):
    match holder:
        case Settings(value):
            return value


def partial_keyword():
    read = functools.partial(identity, value=0.0)
    return read, lambda value: read.keywords.update(value=value)


def imported():
    from tests.driver import test_guards

    return test_guards.SCALE


def view_of_array():
    whole = np.zeros(4)
    part = whole[2:]
    return lambda: float(part[0]), whole.fill


def weakly_held():
    holder = Derived()
    reference = weakref.ref(holder)
    return lambda: reference().value, lambda value: setattr(holder, "value", value)


def context_variable():
    variable = contextvars.ContextVar("scale")
    return lambda: variable.get(), variable.set


def behind_a_cache():
    cached = functools.cache(Settings)
    return lambda: cached().value, lambda value: setattr(cached(), "value", value)


GUARDED = {
    "either of two": lambda: (lambda: (FIRST or SECOND).value, lambda v: setattr(FIRST, "value", v)),
    "global": lambda: (lambda: SCALE, set_global),
    "nested containers": lambda: (
        lambda: TABLE["inner"][-1]["scale"],
        lambda v: TABLE["inner"].append({"scale": v}),
    ),
    "global of another module": lambda: (lambda: MODULE.scale(), lambda v: setattr(MODULE, "SCALE", v)),
    "import inside": lambda: (
        imported,
        lambda v: setattr(__import__("tests.driver.test_guards").driver.test_guards, "SCALE", v),
    ),
    "closure": closure,
    "default": default,
    "keyword default": keyword_default,
    "function attribute": function_attribute,
    "partial": partial_keyword,
    "constructor": lambda: (lambda: Built().value, set_global),
    "class attribute": lambda: (Derived().of_class, lambda v: setattr(Base, "shared", v)),
    "shadowed class attribute": lambda: (
        lambda: identity(Derived).shared,
        lambda v: setattr(Derived, "shared", v),
    ),
    "replaced method": replaced_method,
    "super": lambda: attribute(Derived(), lambda h: h.get()),
    "property": lambda: attribute(Derived(), lambda h: h.through_property),
    "property of an alias": lambda: attribute(Derived(), lambda h: identity(h).through_property),
    "call": lambda: attribute(Derived(), lambda h: h()),
    "conversion": lambda: attribute(Derived(), float),
    "subscript": lambda: attribute(Derived(), lambda h: h["any"]),
    "descriptor": lambda: attribute(Described(), lambda h: identity(h).seen),
    "getattr": lambda: attribute(Derived(), lambda h: getattr(h, "value", 0.0)),
    "__dict__": lambda: attribute(Derived(), lambda h: identity(h).__dict__["value"]),
    "format": lambda: attribute(Derived(), lambda h: float("{0.value}".format(h))),  # noqa: UP030, UP032
    "asdict": lambda: attribute(Settings(), lambda h: dataclasses.asdict(h)["value"]),
    "match": lambda: attribute(Settings(), matched),
    "namespace": lambda: attribute(types.SimpleNamespace(), lambda h: identity(h).value),
    "thread-local": lambda: attribute(threading.local(), lambda h: h.value),
    "__getattr__": lambda: delegated(lambda h: h.value),
    "__getattr__ of an alias": lambda: delegated(lambda h: identity(h).value),
    "dict": lambda: item({}, "a", lambda c: sum(c.values())),
    "ordered dict": lambda: item(collections.OrderedDict(), "a", lambda c: c.get("a")),
    "deque": lambda: item(collections.deque([0]), 0, max),
    "array as a number": lambda: item(np.zeros(3), 1, lambda w: float(w.sum())),
    "array in NumPy's hands": lambda: item(np.zeros(2), slice(None), lambda w: w * 2 / 2),
    "array": lambda: item(np.zeros(2), slice(None), identity),
    "view of an array": view_of_array,
    "environment": lambda: (
        lambda: float(os.getenv("TEDSL_TEST_SCALE")),
        lambda v: os.environ.update(TEDSL_TEST_SCALE=str(v)),
    ),
}
UNGUARDED = {
    "computed name": lambda: attribute(Derived(), lambda h: getattr(h, "VALUE".lower())),
    "vars": lambda: attribute(Derived(), lambda h: vars(h)["value"]),
    "attrgetter": lambda: attribute(Derived(), operator.attrgetter("value")),
    "globals": lambda: (lambda: globals()["SCALE"], set_global),
    "large array": lambda: item(np.zeros(600_000), -1, lambda w: w[-2:].sum()),
    "record": lambda: item(np.zeros(1, [("a", "f8")])[0], "a", lambda r: float(r["a"])),
    "weak reference": weakly_held,
    "context variable": context_variable,
    "cache": behind_a_cache,
}


def scaled_by(read):
    return lambda x: x * read()


@pytest.mark.parametrize("name", GUARDED | UNGUARDED)
def test_a_change_to_anything_that_is_read_is_seen(name, monkeypatch):
    monkeypatch.setenv("TEDSL_TEST_SCALE", "0")
    read, write = (GUARDED | UNGUARDED)[name]()
    f = te.jit(scaled_by(read))
    for value in 2.0, 3.0, 2.0:
        write(value)
        assert f(X).tolist() == f(X).tolist() == [value] * 2
    unchanged = state_of(scaled_by(read)).unchanged
    assert unchanged() if name in GUARDED else unchanged is None


def test_a_change_is_seen_at_old_and_new_shapes():
    cfg = {"T": 1.0}
    f = te.jit(lambda x: ops.mean(x / cfg["T"]))
    assert f(np.ones(4)) == 1
    cfg["T"] = 2.0
    assert [f(np.ones(4)), f(np.ones(5))] == [0.5, 0.5]


def test_a_file_a_clock_and_a_counter_are_read_at_each_call(tmp_path):
    path, counter = tmp_path / "scale", itertools.count(2)
    from_file, counted = (
        te.jit(scaled_by(lambda: float(path.read_text()))),
        te.jit(scaled_by(lambda: next(counter))),
    )
    clock = te.jit(scaled_by(lambda: time.perf_counter()))
    for value in 2, 3, 4:
        path.write_text(str(value))
        assert from_file(X)[0] == counted(X)[0] == value
        assert time.perf_counter() < clock(X)[0] < time.perf_counter()


def test_a_function_that_changes_what_it_reads_runs_at_each_call():
    holder = Settings(1.0)

    def halved(x):
        holder.value /= 2
        return x * holder.value

    f = te.jit(halved)
    assert [f(X)[0] for _ in range(3)] == [0.5, 0.25, 0.125]


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw", [lambda: random.random(), lambda: np.random.rand(2), lambda: GENERATOR.normal()]
)
def test_a_random_number_is_refused_with_the_fix(draw):
    with pytest.raises(te.DTypeError, match=r"random number.*pass it as an argument"):
        te.jit(scaled_by(draw))(X)


def test_a_generator_with_its_own_seed_or_one_that_is_not_used_is_accepted():
    expected = np.random.default_rng(1).normal()
    assert te.jit(scaled_by(lambda: np.random.default_rng(1).normal()))(X)[0] == expected
    assert te.jit(lambda x, noisy: x * (random.random() if noisy else 2.0))(X, False)[0] == 2


def test_each_thread_sees_its_own_state():
    local, barrier = threading.local(), threading.Barrier(4)
    f = te.jit(lambda x: x * local.scale)

    def work(scale):
        local.scale = scale
        barrier.wait()
        return {float(f(X)[0]) for _ in range(20)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [2.0, 3.0, 4.0, 5.0])) == [{2}, {3}, {4}, {5}]


def test_an_array_counts_as_it_was_when_it_was_used():
    def shifted(x):
        offset = np.zeros(2)
        first = x + offset
        offset[0] = 5
        return first, x + offset

    assert [each.tolist() for each in te.jit(shifted)(X)] == [[1, 1], [6, 1]]


def test_editing_a_captured_array_compiles_nothing():
    weights = np.zeros(5000)
    f = te.jit(lambda x: ops.sum(x * weights))
    for value in 1, 2, 3:
        weights[-1] = value
        assert f(np.ones(5000)) == f(np.ones(5000)) == value
    assert f.compile_count == 1
    assert f.program(weights).build()(*f.kernel_inputs(np.ones(5000))) == 3


def test_a_template_sees_a_change_too():
    holder = Settings()

    @te.template
    def scaled(knobs, x):
        return te.create_schedule((x * holder.value * X).op)

    for holder.value in 2.0, 3.0:
        assert scaled(X)[0] == scaled(X)[0] == holder.value


def test_a_module_that_the_function_imports_is_followed(monkeypatch):
    def scaled(x):
        import settings_of_a_test

        return x * getattr(settings_of_a_test, "SCALE", None) * settings_of_a_test.HISTORY[-1]

    monkeypatch.setitem(sys.modules, "settings_of_a_test", module := types.ModuleType("settings_of_a_test"))
    step, module.HISTORY = te.jit(scaled), [1.0]
    for module.SCALE, module.HISTORY[-1] in (2.0, 1.0), (3.0, 1.0), (3.0, 5.0):
        assert step(X).tolist() == [module.SCALE * module.HISTORY[-1]] * 2


@pytest.mark.skipif(sys.version_info < (3, 14), reason="this Python lacks it")
def test_a_partial_may_have_a_placeholder():
    scales = [2.0]
    scaled = functools.partial(lambda x, scales: x * scales[0], functools.Placeholder, scales)
    step = te.jit(lambda x: scaled(x))
    for scales[0] in 2.0, 3.0:
        assert step(X).tolist() == [scales[0]] * 2
