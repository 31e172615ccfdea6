import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tedsl as te
from tedsl import nn, ops
from tedsl.lang.evaluate import evaluate
from tedsl.schedules.templates import apply_template
from tedsl.target import parse_target

ROWS, WIDTH, CLASSES = 66, 5, 37


def compacted(outputs):
    """With caches this small, any product counts as large."""
    target = dataclasses.replace(parse_target("llvm"), l3_bytes=512)
    return apply_template(outputs, target, choices={"compact_rows": True})


def ignored_labels(h, w, y):
    return nn.linear_cross_entropy(h, w, y, reduction="sum")


def sequences(h, w, y):
    log_p = ops.log_softmax((h @ w.T)[:-2], -1)
    picked = ops.take_along_axis(log_p, ops.maximum(y[2:, None], 0), -1)[:, 0]
    return ops.sin(ops.cumsum(ops.where(y[2:] >= 0, picked, 0))).sum()


def dropped_where_true(h, w, y):
    return ops.where(y < 0, 2.0, ops.logsumexp(h @ w.T, 1) * ops.arange(h.shape[0])).sum()


def pairs(h, w, y):
    return ops.where(y >= 0, ops.logsumexp(h @ h.T, 1), 0).sum() + w.sum()


def arrays(kept, rows=ROWS):
    random = np.random.default_rng(0)
    labels = np.where(random.random(rows) < kept, random.integers(0, CLASSES, rows), -100)
    return random.normal(size=(rows, WIDTH)), random.normal(size=(CLASSES, WIDTH)), labels


def graph(loss, rows):
    h, w = te.placeholder((rows, WIDTH), "float64"), te.placeholder((CLASSES, WIDTH), "float64")
    y = te.placeholder((rows,), "int64", "labels")
    value, gradients = te.value_and_grad(loss, (0, 1))(h, w, y)
    return [h, w, y], [value, *gradients]


@pytest.mark.parametrize(
    ("loss", "rows"),
    [(ignored_labels, te.var("n")), (sequences, ROWS), (dropped_where_true, ROWS), (pairs, ROWS)],
)
def test_only_the_kept_rows_are_computed_and_no_result_changes(loss, rows):
    inputs, outputs = graph(loss, rows)
    schedule = compacted(outputs)
    assert "kept_rows = sum(" in str(te.lower(schedule, [*inputs, *outputs]))
    kernel = te.build(schedule, [*inputs, *outputs])
    for given in arrays(0.3), arrays(0), arrays(1), *([] if rows is ROWS else [arrays(1, 0), arrays(0.5, 3)]):
        expected = evaluate(outputs, dict(zip(inputs, given, strict=True)))
        for found, right in zip(kernel(*given), expected, strict=True):
            assert_allclose(found, right, rtol=1e-9, atol=1e-12)


def test_a_bad_label_is_reported_at_its_own_row():
    (inputs, outputs), (h, w, y) = graph(ignored_labels, ROWS), arrays(0.3)
    y[50] = CLASSES
    with pytest.raises(te.BoundsError, match=r"\[50\]"):
        te.build(compacted(outputs), [*inputs, *outputs])(h, w, y)


def test_the_trace_replays():
    inputs, outputs = graph(ignored_labels, ROWS)
    schedule = compacted(outputs)
    again = te.Trace.from_json(schedule.trace.to_json()).replay(outputs)
    assert str(te.lower(again, [*inputs, *outputs])) == str(te.lower(schedule, [*inputs, *outputs]))


def test_rows_are_gathered_for_a_large_product_but_not_for_logits_that_exist():
    def steps(loss, *inputs):
        return str(te.auto_schedule(te.grad(loss)(*inputs, te.placeholder((8192,), "int64"))).trace)

    h, w, logits = (te.placeholder(shape) for shape in ((8192, 256), (65536, 256), (8192, 65536)))
    assert "compact_rows" in steps(nn.linear_cross_entropy, h, w)
    assert "compact_rows" not in steps(nn.softmax_cross_entropy, logits)
