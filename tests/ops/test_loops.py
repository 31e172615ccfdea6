"""``ops.scan`` and ``ops.fori_loop``, against Python's loops over PyTorch."""

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tests.autodiff.reference import assert_matches_differences, operations
from tests.devices import CUDA
from tests.ops.harness import Case, compare, integers, run, uniform


class Eager:
    """The names that the programs below use, for PyTorch's tensors."""

    tanh, sigmoid, exp, where, maximum = torch.tanh, torch.sigmoid, torch.exp, torch.where, torch.maximum
    logsumexp, sum, cumsum, zeros_like = torch.logsumexp, torch.sum, torch.cumsum, torch.zeros_like
    max = staticmethod(torch.amax)

    @staticmethod
    def scan(step, carry, xs, reverse=False):
        rows = list(zip(*xs, strict=True)) if isinstance(xs, tuple) else list(xs)
        ys = []
        for x in reversed(rows) if reverse else rows:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, None if ys[0] is None else torch.stack(ys[::-1] if reverse else ys)

    @staticmethod
    def fori_loop(lower, upper, body, carry):
        for i in range(lower, upper):
            carry = body(torch.tensor(i), carry)
        return carry


def network(m, xs, w, h):
    def step(h, x):
        h = m.tanh(h @ w + x @ w.T)
        return h, h

    return m.scan(step, h, xs)[1]


def gated(m, xs, w, h):
    def step(state, x):
        gates = state["h"] @ w + x
        c = m.sigmoid(gates) * state["c"] + m.tanh(gates)
        return {"c": c, "h": m.tanh(c) * m.sigmoid(-gates)}, m.sum(c * x, 1)

    last, ys = m.scan(step, {"h": h, "c": m.zeros_like(h)}, xs, reverse=True)
    return ys + m.sum(last["h"], 1)


def sinkhorn(m, cost):
    def body(_, g):
        f = -m.logsumexp(g[None] - cost, 1)
        return -m.logsumexp(f[:, None] - cost, 0)

    return m.fori_loop(0, 4, body, m.zeros_like(cost[0]))


def attention(m, q, keys, values):
    def step(state, block):
        peak, total, result = state
        scores = q @ block[0].T
        higher = m.maximum(peak, m.max(scores, 1))
        weights, scale = m.exp(scores - higher[:, None]), m.exp(peak - higher)
        return (higher, total * scale + m.sum(weights, 1), result * scale[:, None] + weights @ block[1]), None

    zeros = m.zeros_like(q)
    (_, total, result), _ = m.scan(step, (zeros[:, 0] - 1e3, zeros[:, 0], zeros), (keys, values))
    return result / total[:, None]


def counted(m, xs):
    return m.fori_loop(1, 4, lambda i, total: total * xs[i] + i, xs[0])


def swapped(m, xs):
    return m.scan(lambda pair, x: ((pair[1] * x, pair[0]), pair[0]), (xs[0], xs[1]), xs)[1]


def from_a_number(m, xs):
    return m.scan(lambda total, x: (total * 0.5 + m.sum(x), x * 2), 0.1, xs)[0]


def shuffled(m, xs, order):
    return m.scan(lambda h, x: (m.tanh(h[x[1]]) * x[0], h), xs[0], (xs, order))[1]


def no_feedback(m, xs):
    last, ys = m.scan(lambda _, x: (x * x, m.exp(x)), xs[0], xs)
    return ys + last


def nested(m, xs, w):
    def step(h, x):
        inner = m.fori_loop(0, 3, lambda _, y: m.tanh(y @ w + x), h)
        return m.cumsum(inner, 1) * 0.5, inner

    return m.scan(step, xs[0], xs)[1]


def case(program, *inputs):
    return Case(program.__name__, lambda *xs: program(ops, *xs), lambda *xs: program(Eager, *xs), inputs)


NETWORK = uniform(4, 2, 9), uniform(9, 9) / 3, uniform(2, 9)
CASES = [
    case(network, *NETWORK),
    case(gated, *NETWORK),
    case(sinkhorn, uniform(9, 10)),
    case(attention, uniform(5, 8), uniform(3, 9, 8), uniform(3, 9, 8)),
    case(counted, uniform(5, 3)),
    case(swapped, uniform(5, 3)),
    case(from_a_number, uniform(5, 3)),
    case(shuffled, uniform(4, 5), integers(4, 5, high=5)),
    case(nested, *NETWORK[:2]),
    case(no_feedback, uniform(4, 3)),
    case(network, uniform(1, 1, 9), uniform(9, 9), uniform(1, 9))._replace(name="one step"),
]
by_name = {"ids": lambda case: case.name}


@pytest.mark.parametrize("case", CASES, **by_name)
def test_a_loop_has_the_value_and_the_gradient_of_pythons(case):
    compare([case], "float64")
    compare([case], "float64", symbolic=True)


@pytest.mark.parametrize(
    "case", [*CASES[:1], *(pytest.param(each, marks=pytest.mark.slow) for each in CASES[1:])], **by_name
)
def test_a_loop_has_a_second_derivative(case):
    assert_matches_differences(te.grad(lambda *xs: ops.sum(case.ours(*xs) ** 2)), *case.inputs)


@pytest.mark.parametrize("target", ["llvm", pytest.param(CUDA, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case", [*CASES[:1], *(pytest.param(each, marks=pytest.mark.slow) for each in CASES[1:])], **by_name
)
def test_a_loop_runs_on_each_target(case, target):
    compare([case], "float64", target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", CUDA])
@pytest.mark.parametrize("case", CASES, **by_name)
def test_a_loop_takes_symbolic_sizes(case, target):
    compare([case], "float64", target, symbolic=True)


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_loop_of_no_steps_returns_its_init(symbolic):
    def loop(h, xs):
        last, ys = ops.scan(lambda h, x: (h * x, h), h, xs)
        return last + ops.sum(ys)

    value, gradient = run(loop, [2.0, 3.0], np.ones((0, 2)), target="llvm", grad=True, symbolic=symbolic)
    assert value.tolist() == [2, 3] and gradient.tolist() == [1, 1]


def test_the_graph_does_not_grow_with_the_steps():
    x = te.placeholder((3,))
    counts = {
        len(operations([te.grad(lambda x, n=n: ops.sum(ops.fori_loop(0, n, lambda _, y: ops.sin(y), x)))(x)]))
        for n in (5, 5000)
    }
    assert len(counts) == 1


@pytest.mark.parametrize(
    "loop, message",
    [
        (lambda x: ops.scan(lambda c, x: c + x, x[0], x), r"return a pair \(carry, y\)"),
        (
            lambda x: ops.scan(lambda c, x: (c + x, None), 0.0, x),
            r"starts as \(\), and the step makes it \(3,\)",
        ),
        (
            lambda x: ops.scan(lambda c, x: (c > x, None), x[0], x),
            "starts as float32, and the step makes it bool",
        ),
        (lambda x: ops.scan(lambda c, x: ((c, c), None), x[0], x), "keep its structure"),
        (lambda x: ops.scan(lambda c, x: (c, None), x[0], (x, x[0])), r"has shape \(4, 3\), but .* \(3,\)"),
        (lambda x: ops.scan(lambda c, x: (c, None), x[0]), "give length="),
        (lambda x: ops.fori_loop(0, ops.argmax(x), lambda i, c: c, x), "ops.where"),
    ],
)
def test_a_malformed_loop_is_refused_with_the_cause(loop, message):
    with pytest.raises(te.TedslError, match=message):
        loop(te.placeholder((4, 3)))


@pytest.mark.parametrize("target", ["llvm", pytest.param(CUDA, marks=pytest.mark.slow)])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_constant_mask_may_discard_stages_of_a_step(steps, target):
    def body(i, c):
        unused = ops.cumsum(ops.segment_sum(ops.softmax(c), [0, 1, 1], 3), 1)
        return ops.where(ops.zeros_like(c) > 5, unused, c + 1)

    x = uniform(3, 4)
    np.testing.assert_allclose(
        te.jit(lambda x: ops.fori_loop(0, steps, body, x), target=target)(x), x + steps
    )


def test_a_step_may_scatter_its_carry():
    def shuffled(xs, ids):
        return ops.scan(lambda c, x: (x.at[ids].add(c), None), xs[0], xs)[0]

    last = te.jit(shuffled)(np.ones((3, 4)), np.array([0, 0, 1, 1]))
    assert last.tolist() == [11, 3, 1, 1]


@pytest.mark.parametrize("zero", [0, 0.0])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_plain_number_takes_its_dtype_from_a_loop_inside_the_loop(zero, dtype):
    def total(x):
        def add_row(i, so_far):
            return ops.fori_loop(0, 3, lambda j, each: each + x[i, j], so_far * 2)

        return ops.fori_loop(0, 2, add_row, zero)

    result = te.jit(total)(np.arange(6, dtype=dtype).reshape(2, 3))
    assert result == 2 * 3 + 12 and result.dtype == dtype


def test_an_inner_loop_must_still_keep_the_dtype_of_a_tensor():
    def step(i, total):
        return total + ops.fori_loop(0, 2, lambda j, each: each + ops.ones((), "float64"), ops.zeros(()))

    with pytest.raises(te.DTypeError, match="must keep its dtype"):
        ops.fori_loop(0, 2, step, 0.0)


def test_a_step_that_updates_a_variable_outside_it_is_refused():
    x, discount, state = te.placeholder((3,)), 1.0, {"total": ops.zeros(())}

    def discounted(i, total):
        nonlocal discount
        discount *= 0.5
        return total + discount * x[i]

    def counted(carry, element):
        state["total"] += 1
        return carry, element

    with pytest.raises(te.DTypeError, match=r"changes `discount`.*put that value in the carry"):
        ops.fori_loop(0, 3, discounted, 0.0)
    with pytest.raises(te.DTypeError, match=r"changes `state\['total'\]`"):
        ops.scan(counted, None, x)
