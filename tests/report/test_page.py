"""The page, in a real browser."""

import os
import shutil

import numpy as np
import pytest

import tedsl as te
from tedsl import ops, report
from tedsl.report.history import Trial

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)
BREAKOUT = '"></title></svg></style><img src=x onerror="window.pwned=1">\n\ud800'

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert CHROMIUM, "CI needs Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*FLAGS.split(), "--disable-sync"])


@pytest.fixture(scope="module")
def visit(browser, tmp_path_factory):
    """Open a page, which must log no error and fetch nothing."""
    tab, problems = browser.new_page(viewport={"width": 1400, "height": 900}), []
    tab.on("pageerror", problems.append)
    tab.on("console", lambda message: problems.append(message.text))
    tab.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def visit(text):
        path = tmp_path_factory.mktemp("page") / "page.html"
        path.write_text(text, "utf-8")
        tab.goto(path.as_uri())
        assert problems == []
        return tab

    yield visit
    assert problems == []


def rows(name):
    x = te.placeholder((64, 300), name=BREAKOUT)
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")
    peak = ops.max(doubled, axis=1)
    result = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - peak[i]), name=name)
    return x, result


@pytest.fixture(scope="module")
def loss_page():
    x, y = rows("<script>")
    return report.inspect(te.auto_schedule(y), [x, y], np.ones((64, 300), np.float32)).html()


def node(tab, name):
    return tab.locator(".node", has=tab.locator(f'text.name:text-is("{name}")'))


def lit(tab, pane):
    return "\n".join(tab.locator(f"#{pane} .view:not([hidden]) .lit").all_text_contents())


def test_a_tensor_named_script_stays_text(visit, loss_page):
    tab = visit(loss_page)
    assert node(tab, "<script>").is_visible()
    assert "<script> float32[64, 300]" in tab.inner_text(".signature")
    assert tab.locator("script").count() == 1 and tab.locator("img").count() == 0
    assert tab.evaluate("window.pwned") is None


def test_the_graph_boxes_the_fused_stages_and_no_two_nodes_overlap(visit, loss_page):
    tab = visit(loss_page)

    def corners(selector):
        boxes = (each.bounding_box() for each in tab.locator(selector).all())
        return [np.array([[b["x"], b["y"]], [b["x"] + b["width"], b["y"] + b["height"]]]) for b in boxes]

    (group,), nodes = corners(".group rect"), corners(".node rect")
    assert sum((group[0] < each[0]).all() and (each[1] < group[1]).all() for each in nodes) == len(nodes) - 1
    assert not any(
        (a[0] < b[1]).all() and (b[0] < a[1]).all() for k, a in enumerate(nodes) for b in nodes[:k]
    )


def test_hovering_links_the_graph_the_source_the_loops_and_the_code(visit, loss_page):
    tab = visit(loss_page)
    node(tab, "<script>").hover()
    assert "result = te.compute(" in lit(tab, "source") and "ops.max" not in lit(tab, "source")
    assert "exp(" in lit(tab, "ir") and "reduce_max" not in lit(tab, "ir")
    assert "store " in lit(tab, "code")
    tab.locator("#source .line", has_text="doubled = te.compute(").hover()
    assert "* 2.0" in lit(tab, "ir") and "exp(" not in lit(tab, "ir")
    node(tab, "doubled").click()
    node(tab, "<script>").hover()
    assert "exp(" not in lit(tab, "ir")


def test_the_stepper_walks_the_passes_and_the_tabs_change_the_code(visit, loss_page):
    tab = visit(loss_page)
    shown, forward = tab.locator("#ir .view:not([hidden])"), tab.get_by_label("next pass")
    texts = [shown.text_content()]
    while forward.is_enabled():
        forward.click()
        texts.append(shown.text_content())
    assert (
        len(set(texts)) == len(texts) > 2
        and "in vectorized(" in texts[0]
        and "in vectorized(" not in texts[-1]
    )
    assert shown.locator(".changed").count() > 0
    tab.get_by_role("button", name="assembly").click()
    assert ".globl" in tab.locator("#code .view:not([hidden])").text_content()


def test_the_kernel_stands_on_the_roofline_with_its_bytes(visit, loss_page):
    tab = visit(loss_page)
    chart, dot = (tab.locator(f"#roofline {each}").bounding_box() for each in ("svg", ".here"))
    assert (
        chart["x"] < dot["x"] < chart["x"] + chart["width"]
        and chart["y"] < dot["y"] < chart["y"] + chart["height"]
    )
    assert "76.8 kB in, 76.8 kB out" in tab.inner_text(".figures")


def test_a_narrow_window_needs_no_sideways_scrolling(visit, loss_page):
    tab = visit(loss_page)
    tab.set_viewport_size({"width": 400, "height": 800})
    width = tab.evaluate("document.documentElement.scrollWidth")
    tab.set_viewport_size({"width": 1400, "height": 900})
    assert width <= 400


def test_findings_stand_at_their_lines_with_their_fixes(visit):
    x, y = rows("<script>")
    tab = visit(report.inspect(te.create_schedule(y.op), [x, y], target="cuda").html())
    assert [text.strip()[:5] for text in tab.locator("#ir .marked").all_text_contents()] == ["for i"] * 3
    assert tab.locator("#ir .marked + .note").count() == tab.locator(".node.faulty").count() == 3
    assert "'<script>' would run on the host" in tab.inner_text("#finding-2")
    assert 's["script"].bind(' in tab.inner_text("#finding-2 .fix")


def test_a_gpu_page_links_its_cuda_and_claims_no_time(visit):
    x, y = rows("result")
    s = te.auto_schedule(y, target="cuda -emulate")
    tab = visit(report.inspect(s, [x, y], np.ones((64, 300), np.float32), target="cuda -emulate").html())
    node(tab, "result").hover()
    assert "exp" in lit(tab, "code") and "__global__" in tab.inner_text("#code")
    assert "Not timed" in tab.inner_text("#roofline")


def test_the_tuning_history_has_a_mark_for_each_trial(visit, monkeypatch):
    times = [4e-3, None, 5e-3, 2e-3]
    trials = [Trial(str(k), {"<b>": k}, "ok" if each else "crashed", each) for k, each in enumerate(times)]
    monkeypatch.setattr("tedsl.report.page.tuning_history", lambda _: trials)
    tab = visit(report.inspect(ops.exp, te.placeholder((9,))).html())
    heights = [each.bounding_box()["y"] for each in tab.locator("#history .trial").all()]
    assert heights[1] < heights[0] < heights[2] and tab.locator("#history .failed").count() == 1
    assert "the best took 2.00 ms" in tab.inner_text("#history")
