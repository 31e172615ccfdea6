"""Inspections, work counts and notebook views."""

import html.parser

import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops, report

HOSTILE = "<script>alert(1)</script>"


def test_a_matrix_product_counts_two_operations_for_each_term_and_each_array_once():
    a, b = te.placeholder((6, 10)), te.placeholder((10, 4), "float32")
    assert report.inspect(ops.matmul, a, b).work() == ((60 + 40) * 4, 24 * 4, 2 * 6 * 10 * 4)


def test_a_gather_counts_only_the_elements_that_it_picks():
    x, t = te.placeholder((8, 1000)), te.placeholder((8,), "int32")
    assert report.inspect(nn.nll_loss, x, t, reduction="none").work().bytes_read == 8 * 4 + 8 * 4


def test_symbolic_sizes_take_their_values_from_arrays_and_without_arrays_nothing_is_timed():
    x = te.placeholder((te.var("n"),), "float64")
    y = ops.exp(x)
    s = te.auto_schedule(y)
    assert report.inspect(s, [x, y], np.ones(5)).work() == (40, 40, 5)
    without = report.inspect(s, [x, y])
    assert without.work() is None and "Not timed" in without.html()
    with pytest.raises(te.TargetError, match="needs arrays"):
        without.measure()


def test_the_diffs_of_the_passes_lead_from_the_first_loops_to_the_last():
    seen = report.inspect(ops.softmax, te.placeholder((3, 100)))
    signs = [line[0] for name in seen.passes for line in seen.diff(name).splitlines()[2:]]
    assert signs.count("+") - signs.count("-") == len(seen.ir("last").splitlines())
    assert "exp(" in seen.ir() and "exp(" not in seen.ir("last")


def test_a_formula_tells_apart_axes_of_one_name():
    x, across = te.placeholder((3, 4), name="x"), te.reduce_axis((0, 3), name="i")
    y = te.compute((4,), lambda i: te.sum(x[across, i], axis=across), name="y")
    assert (
        report.inspect(te.create_schedule(y.op), [x, y]).nodes[-1].formula
        == "y[i] = sum(x[i_1, i], axis=[i_1])"
    )


def test_a_refused_schedule_shows_its_loops_and_findings_but_no_code():
    x = te.placeholder((4,))
    y = x + 1
    seen = report.inspect(te.create_schedule(y.op), [x, y], target="cuda")
    assert list(seen.passes) == ["build_loops"] and len(seen.findings) == 1
    with pytest.raises(te.VerificationError):
        seen.source("cuda")


def test_notebook_views_keep_names_as_text():
    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)

        def handle_data(self, data):
            texts.append(data)

    x = te.placeholder((te.var(HOSTILE),), name=HOSTILE)
    y = te.compute(x.shape, lambda i: x[i] * 2, name=HOSTILE)
    s = te.create_schedule(y.op)
    views = [
        (y, "* 2"),
        (s, "create_schedule"),
        (te.lower(s, [x, y]), "range("),
        (te.build(s, [x, y]), "define"),
    ]
    for shown, words in [*views, (report.inspect(s, [x, y]), "")]:
        tags, texts = [], []
        Reader().feed(shown._repr_html_())
        assert tags and "script" not in tags and words in "".join(texts)


def test_a_jitted_function_keeps_its_options_on_another_target():
    def scaled(x, factor):
        return x * factor if factor > 1 else x

    jitted = te.jit(scaled, static_argnames="factor", rewrites=False)
    seen = report.inspect(jitted, te.placeholder((8,)), 3.0, target="cuda -arch=sm_80")
    assert seen.target.arch == 80 and seen.program.rewrites is False and "* 3.0" in seen.ir()
