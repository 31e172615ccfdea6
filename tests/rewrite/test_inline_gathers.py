"""A gathered element of an elementwise tensor is computed where it is picked."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tedsl as te
from tedsl import ops
from tedsl.lang.evaluate import evaluate
from tedsl.rewrite.inline_gathers import inline_gathers
from tests.rewrite.rewriting import calls, pick

X, LABELS = te.placeholder((3, 5), name="x"), te.placeholder((3,), "int64", "labels")
VALUES = np.arange(15, dtype="float32").reshape(3, 5)


def test_a_picked_element_is_computed_from_the_input():
    outputs = inline_gathers([pick(30 * ops.tanh(X / 30), LABELS)])
    assert calls(outputs, "tanh") == 0
    (picked,) = evaluate(outputs, {X: VALUES, LABELS: np.array([4, 0, 2])})
    assert_allclose(picked, 30 * np.tanh(np.array([4, 5, 12]) / 30), rtol=1e-6)


@pytest.mark.parametrize("formula", [lambda i, j: te.exp(X[i, j]), lambda i, j: te.exp(X[i, 0])])
def test_a_bad_label_is_still_reported(formula):
    outputs = inline_gathers([pick(te.compute(X.shape, formula), LABELS)])
    with pytest.raises(te.BoundsError):
        evaluate(outputs, {X: VALUES, LABELS: np.array([4, 5, 2])})


def test_a_lookup_of_whole_rows_still_reads_its_table():
    table = ops.exp(X)
    rows = te.compute((3, 5), lambda i, j: table[LABELS[i], j])
    assert inline_gathers([rows])[0] is rows
