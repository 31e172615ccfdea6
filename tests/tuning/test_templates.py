import numpy as np
import pytest

import tedsl as te
from tests.tuning.subjects import X, laps, peaks


def test_a_template_takes_floats_constants_and_keywords_as_jit_does():
    @te.template
    def affine(knobs, x, scale, power=1):
        y = te.compute(x.shape, lambda i: x[i] ** power * scale, "y")
        z = te.compute(x.shape, lambda i: y[i] + 1, "z")
        s = te.create_schedule([y, z])
        s[y].vectorize(s[y].split(y.op.axis[0], knobs.pick("lanes", np.array([4, 8])))[1])
        return s

    for scale, power in (2.0, 1), (3.0, 1), (3.0, 2):
        y, z = affine(X, scale, power=power)
        np.testing.assert_allclose([y, z], [X**power * scale, X**power * scale + 1], atol=1e-5)


def test_knobs_can_be_set_by_hand_and_a_slip_is_named():
    np.testing.assert_array_equal(laps.build({"laps": 1}, X)(X), np.full(61, X.max()))
    with pytest.raises(te.ScheduleError, match="no knob 'lap' here; it has 'laps'"):
        laps.build({"lap": 1}, X)
    with pytest.raises(te.ScheduleError, match=r"one of \(200, 100, 50, 1\), not 7"):
        laps.build({"laps": 7}, X)


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda knobs: knobs.pick("a", []), "has no options"),
        (lambda knobs: knobs.pick("a", 4), "must be a list"),
        (lambda knobs: knobs.pick("a", {1, 2}), "must be a list"),
        (lambda knobs: knobs.pick("a", [len]), "a record cannot hold"),
        (lambda knobs: knobs.pick("a", [float("nan")]), "a record cannot hold"),
        (lambda knobs: knobs.pick(1, [1]), "must be a string"),
        (lambda knobs: [knobs.pick("a", [1]), knobs.pick("a", [2])], "two different knobs"),
        (lambda knobs: knobs.require(False, "too big"), "too big"),
    ],
)
def test_a_bad_knob_is_named(ask, words):
    @te.template
    def subject(knobs, x):
        ask(knobs)
        return peaks(x, 1)[0]

    with pytest.raises(te.TedslError, match=words):
        te.tune(subject, X)


def test_a_template_needs_knobs_and_must_return_a_schedule():
    with pytest.raises(te.DTypeError, match="first parameter is the knobs"):
        te.template(lambda: None)
    with pytest.raises(te.DTypeError, match="must return its schedule"):
        te.template(lambda knobs, x: x + 1)(X)
