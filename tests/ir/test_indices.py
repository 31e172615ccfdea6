"""Index arithmetic against brute force: every claim is tried at every point of a small domain."""

import itertools
import operator
import random

import numpy as np
import pytest

import tedsl as te
from tedsl.ir import fold
from tedsl.ir.expr import Binary, Call, Const, Select, Var
from tedsl.ir.facts import Facts
from tedsl.ir.interval import constant_upper_bound, interval
from tedsl.ir.polynomial import linear_in, to_expr, to_polynomial
from tedsl.ir.simplify import simplify

n, i, j, k = te.var("n"), Var("i"), Var("j"), Var("k")
RANGES = {i: (0, n), j: (-2, 3), k: (0, 4)}
POINTS = [(a, b, c, d) for a in range(7) for b, c, d in itertools.product(range(a), range(-2, 3), range(4))]
GRID = dict(zip((n, i, j, k), np.array(POINTS).T, strict=True))
OPERATORS = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "//": np.floor_divide, "%": np.remainder,
    "min": np.minimum, "max": np.maximum, "<": np.less, "<=": np.less_equal, "==": np.equal,
    "!=": np.not_equal, "&": operator.and_, "|": operator.or_,
}  # fmt: skip
SEEDS = pytest.mark.parametrize("seed", range(3))


def facts():
    known = Facts()
    for variable, (begin, end) in RANGES.items():
        known = known.within(variable, fold.index(begin), fold.index(end))
    return known


def values(node):
    match node:
        case Const(value):
            return np.full(len(POINTS), value)
        case Binary(symbol, left, right):
            with np.errstate(divide="ignore"):
                return OPERATORS[symbol](values(left), values(right))
        case Call(function, (operand,)):
            return {"negate": np.negative, "not": np.invert}[function](values(operand))
        case Select():
            return np.where(*map(values, node.operands))
    return GRID[node]


def random_index(numbers, depth=3):
    if not depth:
        return numbers.choice((n, i, i, j, k, k, fold.index(numbers.randint(-3, 9))))
    left, right = random_index(numbers, depth - 1), random_index(numbers, numbers.randrange(depth))
    symbol = numbers.choice(("+", "+", "+", "-", "*", "*", "//", "//", "%", "%", "min", "max", "select"))
    if symbol == "select":
        return fold.select(random_condition(numbers, 1), left, right)
    if symbol in ("*", "//", "%") and numbers.random() < 0.8:
        right = numbers.choice((2, 3, 4, 4, 8, 12, -4, n, n + 1))
    return fold.binary(symbol, left, right)


def random_condition(numbers, depth=2):
    symbol = numbers.choice(("<", "<", "<=", "<=", "==", "!="))
    return fold.binary(symbol, random_index(numbers, depth), random_index(numbers, depth - 1))


@SEEDS
def test_simplifying_keeps_the_value_wherever_the_facts_hold(seed):
    numbers, changed = random.Random(seed), 0
    for _ in range(150):
        index, condition = random_index(numbers), random_condition(numbers, 1)
        simple, holds = simplify(index, facts().assuming(condition)), values(condition)
        assert (values(simple) == values(index))[holds].all(), f"{index} became {simple} given {condition}"
        assert (values(to_expr(to_polynomial(index))) == values(index)).all()
        changed += simple is not index
    assert changed > 75


@SEEDS
def test_what_is_proved_is_true(seed):
    numbers, decided = random.Random(seed), 0
    for _ in range(200):
        claim, given = random_condition(numbers), random_condition(numbers, 1)
        verdict = facts().assuming(given).decide(claim)
        assert (values(verdict) == values(claim))[values(given)].all(), f"{claim} given {given}"
        decided += verdict is not claim
    assert decided > 30


@SEEDS
def test_an_interval_holds_every_value(seed):
    numbers, bounded = random.Random(seed), 0
    for _ in range(150):
        index, running = random_index(numbers), numbers.sample((i, j, k), 2)
        low, high = facts().span(index)
        assert low <= values(index).min() and values(index).max() <= high, index
        if covered := interval(index, running, facts()):
            assert (covered.first.free | covered.last.free).isdisjoint(running)
            assert (values(covered.first) <= values(index)).all(), f"{index} in {covered}"
            assert (values(index) <= values(covered.last)).all(), f"{index} in {covered}"
            bounded += 1
    assert bounded > 75


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ((i * 4 + k) // 4, "i"),
        ((i * 4 + k) % 4, "k"),
        ((i * 4 + k) // 8, "i // 2"),
        ((k * n + i) // n, "k"),
        ((j // 3) * 3 + j % 3, "j"),
        (i // 2 // 3, "i // 6"),
        (fold.minimum(i + 1, n), "i + 1"),
        (i * n + j - n * i, "j"),
        ((i + 3) % 4 < 4, "True"),
        (i // 4 < (n + 3) // 4, "True"),
    ],
    ids=str,
)
def test_the_forms_that_splitting_and_fusing_make_are_undone(index, expected):
    assert str(simplify(index, facts())) == expected


def test_a_hash_that_wraps_is_not_taken_for_an_index():
    mixed = (i + 1) * 6364136223846793005
    for index in mixed < 0, fold.maximum(mixed, 0), mixed * 4 // 4, mixed % 5:
        assert (values(simplify(index, facts())) == values(index)).all()


def test_the_least_constant_bound_is_found():
    assert constant_upper_bound(fold.minimum(n - i, 5) + k, facts()) == 8
    assert constant_upper_bound(n - i, facts()) is None


def test_a_linear_form_has_no_hidden_use_of_its_variable():
    assert list(map(str, linear_in((i + 2) * n + k // 2, i))) == ["n", "k // 2 + n * 2"]
    assert linear_in(i + i // 2, i) is None
    assert linear_in(i * i, i) is None


def test_three_fused_axes_index_a_flat_buffer_again():
    outer, lane = Var("outer"), Var("lane")
    facts = Facts().within(lane, fold.index(0), fold.index(32))
    flat = outer * 32 + lane
    i, j, k = (simplify(each, facts) for each in (flat // 7 // 512, flat // 7 % 512, flat % 7))
    assert simplify(i, facts) is i
    assert simplify((i * 512 + j) * 7 + k, facts) is simplify(flat)
