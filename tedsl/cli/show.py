"""Print what the compiler makes of a kernel. By default: the graph, the plan, the schedule and the loops.

tedsl show softmax_cross_entropy f32:n,c i64:n --grad
tedsl show losses.py:focal f32:4096,1000 i64:4096 --diff vectorize
tedsl show softmax f32:512,1000 --target cuda --html report.html
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from typing import Any

from tedsl.cli.output import OK, UsageError, complain, print_json
from tedsl.cli.workload import Workload, add_kernel_arguments
from tedsl.codegen.pipeline import FIRST_PASS
from tedsl.report import terminal
from tedsl.report.inspection import Inspection

_VIEWS = {
    "graph": "the dataflow graph, with tags and fused groups",
    "plan": "what is stored and why, what is computed again, and the peak workspace",
    "schedule": "the schedule, as Python to paste",
    "ir": "the loop IR, as scheduled",
    "passes": "the names of the passes, and how much each changed",
    "llvm": "LLVM IR",
    "asm": "assembly",
    "cuda": "CUDA C (implies --target cuda)",
    "ptx": "PTX (implies --target cuda)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_kernel_arguments(parser)
    parser.set_defaults(target=None)
    views = parser.add_argument_group("views")
    for name, summary in _VIEWS.items():
        views.add_argument(f"--{name}", action="store_true", help=summary)
    views.add_argument(
        "--after", metavar="PASS", action="append", default=[], help="the loop IR after a pass, or last"
    )
    views.add_argument("--diff", metavar="PASS", action="append", default=[], help="what a pass changed")
    views.add_argument("--html", metavar="FILE", help="write all of it, and a roofline, to one page")
    views.add_argument("--no-timing", action="store_true", help="do not run the kernel for the page")


def run(options: argparse.Namespace) -> int:
    if options.target is None:
        options.target = "cuda" if options.cuda or options.ptx else "llvm"
    if not any(getattr(options, name) for name in (*_VIEWS, "after", "diff")) and options.html is None:
        options.graph = options.plan = options.schedule = options.ir = True
    if options.html is not None:
        _check_page_path(options.html)
    inspection = Workload(options).inspection()
    views = list(_views(inspection, options))
    if options.html:
        inspection.save(options.html, timed=not options.no_timing)
    if options.json:
        data = {title: content for title, _, content in views}
        data |= {"graph": [node.as_dict() for node in inspection.nodes]} if options.graph else {}
        data |= {"plan": data["plan"].as_dict()} if "plan" in data else {}
        findings = [finding.as_dict() for finding in inspection.findings]
        print_json(
            {
                "kernel": inspection.name,
                "target": str(inspection.target),
                **data,
                "findings": findings,
                "html": options.html,
            }
        )
        return OK
    for position, (title, language, content) in enumerate(views):
        if len(views) > 1:
            print(end="\n" * bool(position))
            terminal.print_heading(title)
        if title == "graph":
            terminal.print_graph(inspection.nodes)
        elif title == "plan":
            print(content)
        elif title == "passes":
            terminal.print_pairs(
                [(name, f"+{a} -{r}" if a or r else "no change") for name, (a, r) in content.items()]
            )
        else:
            terminal.print_code(content or "# no change", language)
    if options.html:
        complain(f"wrote {options.html!r}")
    if inspection.findings:
        complain("warning: the verifier refuses this program; tedsl check says why")
    return OK


def _check_page_path(path: str) -> None:
    if not path.lower().endswith((".html", ".htm")):
        # `--html x.npy` with the page's name forgotten would otherwise write over an input.
        raise UsageError(f"--html needs a file name that ends in .html, not {path!r}")
    if not os.path.isdir(os.path.dirname(path) or ".") or os.path.isdir(path):
        raise UsageError(
            f"cannot write {path!r}: "
            + ("it is a folder" if os.path.isdir(path) else "its folder does not exist")
        )


def _views(inspection: Inspection, options: argparse.Namespace) -> Iterator[tuple[str, str, Any]]:
    """Yield each view's title, its language and its content."""
    if options.graph:
        yield "graph", "", None
    if options.plan and not inspection.findings:
        yield "plan", "", inspection.plan()
    if options.schedule:
        yield "schedule", "python", str(inspection.schedule.trace)
    if options.ir:
        yield "ir", "python", inspection.ir(FIRST_PASS)
    if options.passes:
        signs = {
            name: [line[0] for line in inspection.diff(name).splitlines()[2:]] for name in inspection.passes
        }
        yield "passes", "", {name: (each.count("+"), each.count("-")) for name, each in signs.items()}
    for name in options.after:
        yield f"after {name}", "python", inspection.ir(name)
    for name in options.diff:
        yield f"diff {name}", "diff", inspection.diff(name)
    for kind, lexer in terminal.LEXERS.items():
        if getattr(options, kind):
            yield kind, lexer, inspection.source(kind)
