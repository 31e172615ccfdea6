"""What the language means, and what it refuses."""

import numpy as np
import pytest

import tedsl as te
from tedsl.lang.fingerprint import fingerprint
from tests.programs import run, whole_numbers

n, m = te.var("n"), te.var("m")
X = te.placeholder((n, m), name="x")
V = te.placeholder((n,), name="v")
T = te.placeholder((n,), "int64", "t")
k = te.reduce_axis((0, m), "k")
x = whole_numbers((4, 5))


def test_a_reduction_may_stand_anywhere_and_inside_another():
    inner = te.reduce_axis((0, m), "inner")
    y = te.compute((n,), lambda i: 1 + te.sum(X[i, k] * te.max(X[i, inner] - X[i, k], axis=inner), axis=k))
    np.testing.assert_array_equal(run(y, {X: x}), 1 + (x * (x.max(1, keepdims=True) - x)).sum(1))


def test_the_range_of_a_reduction_may_depend_on_an_axis():
    y = te.compute((n, m), lambda i, j: te.sum(X[i, (r := te.reduce_axis((0, j + 1)))], axis=r))
    np.testing.assert_array_equal(run(y, {X: x}), x.cumsum(1))


def test_where_keeps_a_reduction_from_reading_outside():
    y = te.compute((n,), lambda i: te.sum(X[i, k + 1], axis=k, where=k + 1 < m))
    np.testing.assert_array_equal(run(y, {X: x}), x[:, 1:].sum(1))


def test_empty_reductions_give_their_identities():
    ys = [te.compute((n,), lambda i, f=f: f(X[i, k], axis=k)) for f in (te.sum, te.prod, te.max, te.min)]
    assert [y[0] for y in run(ys, {X: np.zeros((1, 0))})] == [0, 1, -np.inf, np.inf]


def test_the_side_not_taken_reports_no_bad_index():
    y = te.compute((n,), lambda i: te.if_then_else(T[i] != -100, X[i, T[i]], 0))
    np.testing.assert_array_equal(run(y, {X: x, T: [1, -100, 4, 0]}), [x[0, 1], 0, x[2, 4], x[3, 0]])
    with pytest.raises(te.BoundsError, match=r"index 5, from 't'\[2\]"):
        run(y, {X: x, T: [1, -100, 5, 0]})


def test_an_index_is_checked_even_where_its_value_is_not_needed():
    ones = te.compute((3,), lambda i: 1.0, name="ones")
    y = te.compute((n,), lambda i: ones[T[i]] * 2)
    s = te.create_schedule(y)
    s[ones].compute_inline()
    with pytest.raises(te.BoundsError):
        run(y, {T: [0, 3]}, s)


def test_a_negative_extent_is_refused_at_the_call():
    inner = te.compute((n - 2, m - 2), lambda i, j: X[i + 1, j + 1], name="inner")
    rows, columns = te.reduce_axis((0, n - 2)), te.reduce_axis((0, m - 2))
    y = te.compute((), lambda: te.sum(inner[rows, columns], axis=[rows, columns]))
    s = te.create_schedule(y)
    s[inner].fuse(*inner.op.axis)
    assert run(y, {X: x}, s) == x[1:-1, 1:-1].sum()
    with pytest.raises(te.ShapeError, match=r"n - 2 of 'inner'"):
        run(y, {X: np.ones((1, 1))}, s)


def test_a_reshape_that_does_not_fit_is_a_shape_error():
    with pytest.raises(te.ShapeError):
        run(te.ops.reshape(V, (2, 3)), {V: np.ones(7)})


def test_half_types_are_rounded_only_by_astype_and_when_stored():
    h = te.placeholder((1,), "float16", "h")
    kept = (h + 1) - h
    rounded = (h.astype("float32") + 1).astype("float16") - h
    assert [each[0] for each in run([kept, rounded], {h: [2048]})] == [1, 0]


def test_a_scan_with_two_states_and_a_look_back_of_two_steps():
    states = [te.placeholder((9,), "int64", name) for name in "ab"]
    inits = [te.compute((2,), lambda t, scale=scale: t * scale) for scale in (1, 0)]
    a, b = states
    updates = te.compute((9,), lambda t: a[t - 1] + a[t - 2]), te.compute((9,), lambda t: b[t - 1] + a[t - 1])
    fibonacci, sums = run(te.scan(inits, updates, states), {})
    assert fibonacci.tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21]
    assert sums.tolist() == [0, 0, 1, 2, 4, 7, 12, 20, 33]


def scan_reading(step):
    state = te.placeholder((n,), name="state")
    return te.scan(te.compute((1,), lambda t: V[t]), te.compute((n,), lambda t: state[step(t)]), state)


def other_axis():
    return te.compute((n,), lambda i: V[i]).op.axis[0]


REFUSALS = {
    "takes 2 indices, not 1": (te.ShapeError, lambda: te.compute((n,), lambda i: X[i] + 1)),
    "must take 2 indices": (te.ShapeError, lambda: te.compute((n, m), lambda i: V[i])),
    "reduce over it": (te.ShapeError, lambda: te.compute((n,), lambda i: X[i, k])),
    "not one of its own": (te.ShapeError, lambda: te.compute((n,), lambda i: V[other_axis()])),
    "use // for division": (te.DTypeError, lambda: te.compute((n,), lambda i: V[i / 2])),
    "distinct te.reduce_axis": (te.ShapeError, lambda: te.compute((n,), lambda i: te.sum(V[i], axis=i))),
    "depends on data": (te.ShapeError, lambda: te.compute((T[0],), lambda i: 1)),
    "with where=": (
        te.ShapeError,
        lambda: te.compute((n,), lambda i: te.sum(V[(r := te.reduce_axis((0, T[i])))], axis=r)),
    ),
    "use tedsl.ops": (te.DTypeError, lambda: te.sum(X, axis=0)),
    "do not broadcast": (te.ShapeError, lambda: X + V),
    "at least 0": (te.ShapeError, lambda: te.placeholder((-1,))),
    "limit is 16": (te.ShapeError, lambda: te.placeholder((1,) * 17)),
    "no memory can hold": (te.ShapeError, lambda: te.placeholder((2**40, 2**40))),
    "unknown dtype": (te.DTypeError, lambda: te.placeholder((1,), "complex64")),
    "must be a string": (te.DTypeError, lambda: te.placeholder((1,), name=3)),
    "300 does not fit int8": (te.DTypeError, lambda: te.placeholder((1,), "int8") + 300),
    "returned no values": (te.ShapeError, lambda: te.compute((1,), lambda i: ())),
    "not NoneType": (te.DTypeError, lambda: te.compute((1,), lambda i: None)),
    "only before step": (te.ShapeError, lambda: scan_reading(lambda t: t)),
    "must return 1 values": (
        te.ShapeError,
        lambda: te.comm_reducer(lambda a, b: (a, b), lambda t: 0)(X[0, k], axis=k),
    ),
    "it holds a reduction": (
        te.ShapeError,
        lambda: te.compute((n,), lambda i: te.sum(X[i, k], axis=k), tag=te.tag.INJECTIVE),
    ),
    "it reduces nothing": (te.ShapeError, lambda: te.compute((n,), lambda i: V[i], tag=te.tag.COMM_REDUCE)),
    "tagged 'elemwise'": (te.ShapeError, lambda: te.compute((n, m), lambda i, j: V[i], tag=te.tag.ELEMWISE)),
    "tagged 'broadcast'": (
        te.ShapeError,
        lambda: te.compute((m, n), lambda j, i: X[i, j], tag=te.tag.BROADCAST),
    ),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_mistake_is_named_with_the_users_line(words):
    kind, mistake = REFUSALS[words]
    with pytest.raises(kind, match=words) as caught:
        mistake()
    assert "test_compute.py:" in str(caught.value)


def test_the_dataflow_graph_has_an_edge_for_each_producer():
    y = te.compute((n,), lambda i: V[i] * te.sum(X[i, k], axis=k), name="y")
    edges = {(a.name, b.name) for a, b in te.dataflow_graph(y).edges}
    assert edges == {("x", "y_sum"), ("y_sum", "y"), ("v", "y")}


def test_fingerprints_differ_exactly_when_the_programs_do():
    formulas = [
        lambda i: V[i] + 0.0,
        lambda i: V[i] + -0.0,
        lambda i: V[n - 1 - i] + 0.0,
        lambda i: V[i] * 0.0,
    ]
    first, second = ([fingerprint(te.compute((n,), each)) for each in formulas] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(formulas)
