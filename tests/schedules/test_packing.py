"""The primitive ``pack``."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl as te
from tedsl.schedules.schedule import Trace

A, B = te.placeholder((5, 7), name="a"), te.placeholder((7, 10), name="b")
K = te.reduce_axis((0, 7), "k")
VALUES = [np.arange(np.prod(each.shape), dtype="float32").reshape(each.shape) - 9 for each in (A, B)]


def product(term):
    result = te.compute((5, 10), lambda i, j: te.sum(term(i, j), axis=K), name="c")
    return result, te.create_schedule(result)


def test_a_computed_operand_is_stored_in_padded_panels_and_the_trace_replays():
    c, s = product(lambda i, j: A[i, K] * abs(B[K, j]))
    panel, lane = s[c].split(c.op.axis[1], 4)
    packed = s.pack(c, [panel, K, lane])
    assert packed.shape == (3, 7, 4)
    assert "abs" not in str(s[c].op.body[0])
    for schedule in s, Trace.from_json(s.trace.to_json()).replay([c]):
        assert_array_equal(te.build(schedule, [A, B, c])(*VALUES), VALUES[0] @ abs(VALUES[1]))


def test_a_read_that_a_condition_guards_is_not_made_outside_its_tensor():
    c, s = product(lambda i, j: te.if_then_else(K >= 2, A[i, K] * B[K - 2, j], 0.0))
    s.pack(c, [c.op.axis[1], K])
    assert not te.verify(s, [A, B, c])
    assert_array_equal(te.build(s, [A, B, c])(*VALUES), VALUES[0][:, 2:] @ VALUES[1][:-2])


def test_axes_that_no_operand_has_or_half_a_split_are_refused():
    c, s = product(lambda i, j: A[i, K] * B[K, j])
    with pytest.raises(te.ScheduleError, match=r"nothing that it reads depends on just \[i, j\]"):
        s.pack(c, c.op.axis)
    with pytest.raises(te.ScheduleError, match="both halves of a split"):
        s.pack(c, [K, s[c].split(c.op.axis[1], 4)[1]])
