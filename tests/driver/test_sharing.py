"""Python sees true numbers, and kernels are shared between the traces that allow it."""

import contextlib
import numbers

import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops
from tedsl.driver.program import Program
from tedsl.ir.expr import Var
from tests.nn import catalogue as losses
from tests.runtime.cpu.test_plans import python_frames


def caught(attempt, otherwise):
    try:
        return attempt()
    except Exception:
        return otherwise


def matched(n):
    match n:
        case int() if n > 8:
            return 2
    return 1


# Most agree with what a variable would give at the first sizes, and differ only later.
FACTORS = {
    "isinstance": lambda n: 2 if isinstance(n, int) else 1,
    "isinstance and value": lambda n: 2 if isinstance(n, int) and n > 8 else 1,
    "abstract class": lambda n: 2 if isinstance(n, numbers.Integral) and n > 8 else 1,
    "numpy": lambda n: 2 if np.isscalar(n) and n > 8 else 1,
    "type": lambda n: 2 if type(n) is int else 1,
    "match": matched,
    "dict": lambda n: {48: 2}.get(n, 1),
    "set of a derived size": lambda n: 2 if n // 2 in {24} else 1,
    "tuple as a key": lambda n: {(48, 3): 2}.get((n, 3), 1),
    "str": lambda n: 2 if str(n) == "48" else 1,
    "formatted shape": lambda n: 2 if "48" in f"{(n, 3)}" else 1,
    "format spec": lambda n: caught(lambda: len(f"{n:d}"), 0),
    "caught int": lambda n: caught(lambda: 1 + int(n) // 48, 1),
    "caught branch": lambda n: caught(lambda: 2 if n > 8 else 1, 1),
    "attribute": lambda n: 2 if hasattr(n, "bit_length") and n.bit_length() > 4 else 1,
    "negative power": lambda n: n**-1,
    "type and value": lambda n: 2 if type(n) is int and n > 8 else 1,
    "sum of comparisons": lambda n: (n > 5) + (n > 8),
}


@pytest.mark.parametrize("factor", FACTORS.values(), ids=list(FACTORS))
def test_a_function_that_inspects_the_batch_size_does_what_python_would(factor):
    f = te.jit(lambda x: x * factor(x.shape[0]))
    for n in 4, 5, 48:
        np.testing.assert_allclose(f(np.ones(n)), np.full(n, factor(n)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * (1 + ("48" in repr(x))), lambda x: x * (1 + (len(x) == 48))),
        (lambda x: caught(lambda: x + np.ones(48), x), lambda x: caught(lambda: x + np.ones(48), x)),
        (lambda x: caught(lambda: x.reshape(-1, 2), x), lambda x: caught(lambda: x.reshape(-1, 2), x)),
        (lambda x: x[::4].squeeze(), lambda x: x[::4].squeeze()),
        (
            lambda x: (x.astype("int8") * 50 * x.shape[0]).astype("float64"),
            lambda x: (x.astype("int8") * 50 * len(x)).astype("float64"),
        ),
        (
            te.grad(lambda x: ops.sum(te.stop_gradient(x) if type(x.shape[0]) is int else x)),
            np.zeros_like,
        ),
        (
            te.grad(te.custom_gradient(lambda x: (ops.sum(x), lambda g: x * (type(x.shape[0]) is int)))),
            np.ones_like,
        ),
    ],
    ids=["repr", "broadcast", "reshape", "squeeze", "wrapping", "stop_gradient", "custom_gradient"],
)
def test_a_function_whose_meaning_changes_with_the_batch_size_keeps_it(function, expected):
    f = te.jit(function)
    for n in 6, 8, 48, 3:
        np.testing.assert_array_equal(f(np.ones(n)), expected(np.ones(n)), strict=True)


def test_sizes_and_floats_may_vary_together():
    f = te.jit(lambda x, k: x * (k / x.shape[0] if isinstance(k, float) else 0))
    assert [f(np.ones(n), 2.0)[0] for n in (2, 4, 8)] == [1, 0.5, 0.25] and f.compile_count <= 3


def test_arithmetic_on_a_size_does_not_wrap():
    f = te.jit(lambda x: ops.sum(x) / x.shape[0] ** 4)
    for n in 50_000, 50_001, 60_000:
        assert f(np.ones(n)) == pytest.approx(n**-3.0, rel=1e-9, abs=0)


def test_a_size_that_was_seen_is_not_traced_again():
    step, x = te.jit(te.grad(lambda x: ops.sum(x * x) / x.shape[0])), np.ones(40)
    step(x[:4]), step(x[:5]), step(x)
    assert python_frames(lambda: step(x)) == ["guarded", "guards_hold"]
    assert [step(x[:n])[0] for n in (40, 20)] == pytest.approx([2 / 40, 2 / 20]) and step.compile_count == 2


SETTINGS = {"scale": 1.0}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, k: x * k, lambda x, k: x * k),
        (lambda x, k: x * 0.9**k, lambda x, k: x * 0.9**k),
        (lambda x, k: x.astype("int32") * -k, lambda x, k: x.astype("int32") * -k),
        (lambda x, k: x / SETTINGS["scale"], lambda x, k: x / k),
        (lambda x, k: x[:k], lambda x, k: x[:k]),
        (lambda x, k: x[k], lambda x, k: x[k]),
    ],
    ids=["factor", "exponent", "integers", "captured", "extent", "index"],
)
def test_a_changing_number_needs_a_few_kernels(function, expected):
    f, x = te.jit(function), np.arange(50.0)
    for k in range(3, 20):
        SETTINGS["scale"] = float(k)
        np.testing.assert_allclose(f(x, k), expected(x, k), strict=True)
    assert f.compile_count <= 4


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.mean(x, (0, 2)), lambda x: x.mean((0, 2))),
        (lambda x: x[:, 1:] / len(x.T), lambda x: x[:, 1:] / len(x.T)),
        (lambda x: x * np.linspace(0, 1, x.shape[2]), lambda x: x * np.linspace(0, 1, x.shape[2])),
    ],
    ids=["mean", "len", "captured"],
)
def test_a_changing_last_extent_needs_a_few_kernels(function, expected):
    f = te.jit(function)
    for n in range(10, 20):
        x = np.arange(6.0 * n).reshape(2, 3, n)
        np.testing.assert_allclose(f(x), expected(x), strict=True)
    assert f.compile_count <= 4


def test_a_kernel_for_all_sizes_is_scheduled_with_one_that_was_seen(monkeypatch):
    hints, build = [], Program.build
    monkeypatch.setattr(
        Program, "build", lambda p: hints.append(getattr(p.inputs[0].shape[0], "hint", 0)) or build(p)
    )
    f = te.jit(lambda x: x + 1)
    for n in 4, 5, 6, 7000, 7001, 7:
        assert f(np.ones(n)).sum() == 2 * n
    assert hints == [0, 5, 7000]


def generalises(function, arrays, monkeypatch):
    """Whether the second batch size gets a kernel with a size variable. Nothing is compiled."""
    programs = []
    monkeypatch.setattr(Program, "build", lambda program: programs.append(program))
    f = te.jit(function)
    for more in 0, 2:
        rows = len(arrays[0])
        grown = [np.resize(x, (rows + more, *x.shape[1:])) if x.shape[:1] == (rows,) else x for x in arrays]
        with contextlib.suppress(TypeError):  # There is no kernel to call.
            f(*grown)
    assert len(programs) == 2
    return isinstance(programs[1].inputs[0].shape[0], Var)


def with_gradient(function, positions=(0,)):
    return te.value_and_grad(lambda *x: ops.sum(function(*x).astype("float32")), tuple(positions))


@pytest.mark.parametrize("case", losses.CASES + losses.OTHER_OPTIONS, ids=lambda case: case.name)
def test_each_loss_needs_one_kernel_for_all_batch_sizes(case, monkeypatch):
    assert generalises(with_gradient(case.ours, case.varied), case.arrays("float32"), monkeypatch)


USERS = {
    "mean by hand": lambda x, t: ops.sum(x) * (1 / x.shape[0]) + ops.sum(x) / x.size,
    "functions of the size": lambda x, t: x / x.shape[0] ** 0.5 / te.sqrt(x.shape[0]) + x ** x.shape[0],
    "numpy scalar": lambda x, t: x * (np.float32(2) * x.shape[0]),
    "equal shapes": lambda x, t: x if x.shape[:1] == t.shape and isinstance(x.shape[1], int) else None,
    "picked": lambda x, t: te.compute(t.shape, lambda i: -ops.log_softmax(x)[i, t[i]] / x.shape[0]),
    "contrastive": lambda x, t: nn.softmax_cross_entropy(x @ x.T, ops.arange(x.shape[0])),
    "pairs": lambda x, t: (x @ x.T) * (1 - ops.eye(x.shape[0])) / (x.shape[0] * (x.shape[0] - 1)),
    "differences": lambda x, t: (x[1:] - x[:-1]) ** 2 + x[-1] * x[0],
    "halves": lambda x, t: ops.multiply(*ops.split(x, 2)).sum() + x[: x.shape[0] // 2].sum() + x[::2].sum(),
    "rearranged": lambda x, t: ops.pad(ops.concatenate([x, ops.roll(x, 1, 0)]), 1).reshape(-1, 2) ** 2,
    "running": lambda x, t: ops.cumsum(x, 0) ** 2 + ops.prod(x, 0) + ops.var(x, 0, ddof=1),
    "three factors": lambda x, t: ops.einsum("ij,kj,kl->il", x, x, x),
    "checkpoint": te.checkpoint(lambda x, t: ops.tanh(x[t]) / x.shape[0]),
    "custom": te.custom_gradient(lambda x, t: (ops.round(x), lambda g: (g / x.shape[0], None))),
}


@pytest.mark.parametrize("rows", [2, 4, 64])
@pytest.mark.parametrize("function", USERS.values(), ids=list(USERS))
def test_arithmetic_on_the_batch_size_needs_one_kernel_too(function, rows, monkeypatch):
    arrays = np.ones((rows, 4), "float32"), np.zeros(rows, "int64")
    assert generalises(with_gradient(function), arrays, monkeypatch)


def test_calls_with_one_graph_and_other_inputs_keep_their_own_kernels():
    f = te.jit(lambda x, unused: x + 1)
    for unused in None, 2.0, np.ones(2):
        assert [f(np.ones(n), unused).sum() for n in (2, 3, 4)] == [4, 6, 8]
