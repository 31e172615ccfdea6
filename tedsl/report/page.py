"""Put everything about one kernel on a single HTML page, which loads nothing from anywhere."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
from typing import TYPE_CHECKING, Any

from tedsl._version import VERSION
from tedsl.codegen.verify import Finding
from tedsl.errors import TargetError, TedslError
from tedsl.lang.tensor import LoopOp, Tensor
from tedsl.report.charts import history_chart, roofline_chart
from tedsl.report.history import tuning_history
from tedsl.report.markup import Markup, joined, tag
from tedsl.report.panes import code_pane, ir_pane, source_pane
from tedsl.report.picture import graph_picture
from tedsl.report.roofline import Measurement
from tedsl.runtime.cpu.threads import get_num_threads
from tedsl.text import format_amount, format_seconds

if TYPE_CHECKING:
    from tedsl.report.inspection import Inspection


def page(inspection: Inspection, timed: bool) -> str:
    files = importlib.resources.files("tedsl.report")
    style, script = ((files / name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Should a name ever escape its quoting, the browser still runs no script but ours.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    measured, excuse = _measured(inspection, timed)
    faulty = {finding.tensor for finding in inspection.findings}
    head = (
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        tag("title", f"{inspection.name} · tedsl"),
        tag("style", Markup(style)),
    )
    body = (
        _header(inspection),
        _figures(inspection, measured),
        [_finding(finding, position, inspection) for position, finding in enumerate(inspection.findings)],
        _card("graph", "Dataflow graph", _LEGEND, tag("div.scroll", graph_picture(inspection.nodes, faulty))),
        () if inspection.findings else _card("plan", "Plan", "", tag("pre.scroll", str(inspection.plan()))),
        tag("div.panes", source_pane(inspection), ir_pane(inspection), code_pane(inspection)),
        tag("div.charts", _roofline(measured, excuse), _history(inspection)),
        tag(
            "footer",
            f"tedsl {VERSION}. Hover over a stage or a line to see it everywhere, and click to keep it.",
        ),
        tag("script", Markup(script)),
    )
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en") + "\n"


_LEGEND = tag(
    "div.legend",
    [tag("span", tag(f"b.{role}"), role) for role in ("input", "stored", "inlined", "output")],
    tag("span", tag("b.nest"), "one loop nest"),
)


def _card(name: str, title: str, aside: Any, *content: Any) -> Markup:
    return tag("section.card", tag("header", tag("h2", title), aside), content, id=name)


def _measured(inspection: Inspection, timed: bool) -> tuple[Measurement | None, str]:
    if inspection.findings or not timed:
        return (
            None,
            "the verifier refuses this program" if inspection.findings else "timing was not asked for",
        )
    try:
        return inspection.measure(), ""
    except TargetError as error:
        return None, str(error)


def _header(inspection: Inspection) -> Markup:
    def argument(each: Any) -> Markup:
        shape = f"[{', '.join(map(str, each.shape))}]" if isinstance(each, Tensor) else ""
        return tag("span.argument", tag("b", each.name), f" {each.dtype}{shape}")

    outputs = [each for each in inspection.args if isinstance(each, Tensor) and isinstance(each.op, LoopOp)]
    inputs = [each for each in inspection.args if each not in set(outputs)]
    count, target = len(inspection.findings), inspection.target
    verdict = (
        tag("span.chip.bad", f"{count} finding{'s' * (count > 1)}")
        if count
        else tag("span.chip.good", "verified")
    )
    sizes = ", ".join(f"{size} = {value}" for size, value in inspection.sizes.items())
    machine = f"sm_{target.arch}" if target.kind == "cuda" else target.cpu
    return tag(
        "header.top",
        tag("div.title", tag("h1", inspection.name), verdict, tag("span.chip", f"{target} · {machine}")),
        tag(
            "div.signature",
            map(argument, inputs),
            tag("span.arrow", "→"),
            map(argument, outputs),
            sizes and tag("span", f"(figures for {sizes})"),
        ),
    )


def _figures(inspection: Inspection, measured: Measurement | None) -> Markup:
    nodes, work = [node for node in inspection.nodes if node.role != "input"], inspection.work()
    groups = len({node.group for node in nodes} - {None})
    unit = (
        ("launch", "launches")
        if inspection.target.kind == "cuda" and not inspection.findings
        else ("loop nest", "loop nests")
    )
    figures = [(f"{len(nodes)} → {groups}", f"stages, in {groups} {unit[groups != 1]}")]
    if work:
        moved = f"{format_amount(work.bytes_read, 'B')} in, {format_amount(work.bytes_written, 'B')} out"
        figures += [
            (format_amount(work.bytes, "B"), moved),
            (format_amount(work.flops, "flop"), "in the formulas"),
        ]
    if measured:
        threads = get_num_threads()
        where = (
            "on this GPU" if inspection.target.kind == "cuda" else f"on {threads} thread{'s' * (threads > 1)}"
        )
        figures += [
            (format_seconds(measured.seconds), f"a call, {where}"),
            (format_amount(measured.bytes_per_second, "B/s"), "of arguments"),
            (
                f"{measured.over_roof:.2f}\N{MULTIPLICATION SIGN}",
                f"the {measured.roof} roof of {format_seconds(measured.seconds / measured.over_roof)}",
            ),
        ]
    return tag(
        "div.figures", [tag("div.figure", tag("b", value), tag("span", words)) for value, words in figures]
    )


def _finding(finding: Finding, position: int, inspection: Inspection) -> Markup:
    location = (
        finding.location
        if finding.location and finding.location.file not in inspection.foreign_files
        else None
    )
    return tag(
        "section.finding",
        tag("h2", tag("span.chip.bad", finding.kind), finding.message),
        location and tag("p.where", str(location)),
        tag(
            "div.halves",
            finding.excerpt and tag("pre", finding.excerpt),
            tag("div", tag("p", finding.advice), finding.fix and tag("pre.fix", finding.fix)),
        ),
        id=f"finding-{position}",
    )


def _roofline(measured: Measurement | None, excuse: str) -> Markup:
    if measured is None:
        return _card("roofline", "Roofline", None, tag("p.empty", f"Not timed: {excuse}."))
    chart = roofline_chart(measured) or tag("p.empty", "This kernel does no floating arithmetic on memory.")
    return _card(
        "roofline",
        "Roofline",
        tag("span.hint", "both roofs measured here; exp counts as one operation"),
        chart,
    )


def _history(inspection: Inspection) -> Markup:
    try:
        trials = tuning_history(inspection.program)
    except TedslError as error:
        return _card("history", "Tuning", None, tag("p.empty", str(error)))
    chart = history_chart(trials)
    if chart is None:
        advice = joined(
            ("No trials are recorded. ", tag("code", "tedsl tune"), " searches for a faster schedule.")
        )
        return _card("history", "Tuning", None, tag("p.empty", advice))
    best = min(trial.seconds for trial in trials if trial.seconds)
    return _card(
        "history",
        "Tuning",
        tag("span.hint", f"{len(trials)} trials; the best took {format_seconds(best)}"),
        chart,
    )
