"""The page's three panes: source, loop IR and generated code, with each line tied to its stages."""

from __future__ import annotations

import difflib
import linecache
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from tedsl.codegen.pipeline import FIRST_PASS
from tedsl.errors import TargetError
from tedsl.ir.listing import listing
from tedsl.ir.stmt import Function, statements
from tedsl.report.markup import Markup, escaped, tag
from tedsl.report.terminal import LEXERS

if TYPE_CHECKING:
    from tedsl.report.inspection import Inspection
from tedsl.text import printable

_MOST_LINES = 4000
_MOST_EXACT = 1000
"""Past this many lines, matching skips the commonest ones, or it would take quadratic time."""
_CONTEXT_BEFORE, _CONTEXT_AFTER = 2, 1
_STAGE_COMMENT = re.compile(r"\s*(?:;|//) stage (\d+): ")
_CLASSES = (
    (Token.Comment, "c"),
    (Token.Keyword.Type, "t"),
    (Token.Keyword, "k"),
    (Token.Operator.Word, "k"),
    (Token.Literal.Number, "n"),
    (Token.Literal.String, "s"),
    (Token.Name.Builtin, "t"),
    (Token.Name.Function, "f"),
    (Token.Name.Label, "f"),
)
_LOOP_WORDS = {"parallel", "vectorized", "unrolled", "threads", "launch", "barrier", "allocate", "lanes"}
_TITLES = {"llvm": "optimised", "asm": "assembly", "cuda": "CUDA C", "ptx": "PTX"}


def _coloured(lines: Sequence[str], language: str) -> list[Markup]:
    result = [""]
    text = "\n".join(printable(line.expandtabs()) for line in lines)
    for kind, value in get_lexer_by_name(language, stripnl=False).get_tokens(text):
        name = next((name for parent, name in _CLASSES if kind in parent), "")
        name = name or ("f" if language == "python" and value in _LOOP_WORDS else "")
        for position, part in enumerate(value.split("\n")):
            result += [""] * bool(position)
            result[-1] += f"<i class={name}>{escaped(part)}</i>" if name and part.strip() else escaped(part)
    return [Markup(line) for line in result]


def _code(
    lines: Sequence[str],
    language: str,
    stages: Sequence[Any] = (),
    changed: frozenset[int] = frozenset(),
    notes: Mapping[int, Any] | None = None,
    numbers: Sequence[Any] = (),
) -> list[Any]:
    rows: list[Any] = []
    for position, line in enumerate(_coloured(lines[:_MOST_LINES], language)[: min(len(lines), _MOST_LINES)]):
        note = (notes or {}).get(position)
        selector = f"div.line.{'changed' * (position in changed)}.{'marked' * bool(note)}"
        number = numbers[position] if numbers else position + 1
        rows += [tag(selector, line, data_n=number, data_stage=stages[position] if stages else None), note]
    if len(lines) > _MOST_LINES:
        rows.append(
            tag("div.aside", f"{len(lines) - _MOST_LINES:,} more lines are left out; tedsl show prints all.")
        )
    return rows


def _pane(name: str, title: str, controls: Any, views: Sequence[Any]) -> Markup:
    return tag("section.pane", tag("header", tag("h2", title), controls), tag("div.scroll", views), id=name)


def _tabbed(name: str, title: str, views: Mapping[str, Any]) -> Markup:
    tabs = [
        tag("button", label, type="button", aria_pressed=str(not k).lower()) for k, label in enumerate(views)
    ]
    bodies = [tag("div.view", body, hidden="" if k else None) for k, body in enumerate(views.values())]
    return _pane(name, title, tag("div.tabs", tabs), bodies)


def source_pane(inspection: Inspection) -> Markup:
    nodes = [node for node in inspection.nodes if node.role != "input"]
    formulas = _code(
        [node.formula.replace("\n", " ") for node in nodes], "python", [node.number for node in nodes]
    )
    own = list(_users_lines(inspection))
    trace = str(inspection.schedule.trace).splitlines()
    numbers = {node.stage: node.number for node in nodes}
    named = (re.findall(r's\["(\w+)"\]', line)[:1] for line in trace)
    schedule = _code(trace, "python", [numbers.get(found[0]) if found else None for found in named])
    program = [own, own and tag("div.aside", "as stages"), formulas]
    return _tabbed("source", "Source", {"program": program, "schedule": schedule})


def _users_lines(inspection: Inspection) -> Iterator[Any]:
    files: dict[str, dict[int, list[str]]] = {}
    for node in inspection.nodes:
        location = node.location
        if (
            location
            and location.text
            and location.file not in inspection.foreign_files
            and node.role != "input"
        ):
            files.setdefault(location.file, {}).setdefault(location.line, []).append(str(node.number))
    for file, stages in files.items():
        text = linecache.getlines(file)
        near = (range(line - _CONTEXT_BEFORE, line + _CONTEXT_AFTER + 1) for line in stages)
        shown = sorted({number for span in near for number in span if 0 < number <= len(text)})
        yield tag("div.aside", os.path.basename(file))
        lines = [text[number - 1].rstrip() for number in shown]
        yield _code(
            lines, "python", [" ".join(stages.get(number, ())) or None for number in shown], numbers=shown
        )


def _stages_of(function: Function) -> dict[Any, int]:
    """A statement with no origin belongs to the first within it that has one, or else to the next."""
    found, following = {}, None
    for statement in reversed(list(statements(function.body))):
        following = getattr(statement, "origin", None) or following
        if following:
            found[statement] = following.stage
    return found


def ir_pane(inspection: Inspection) -> Markup:
    views: list[Markup] = []
    options = []
    before: list[str] = []
    for name, function in inspection.passes.items():
        listed = listing(function)
        lines, stages = [line.text for line in listed], _stages_of(function)
        if lines == before:
            options.append(tag("option", f"{name} (no change)", value=len(views) - 1, disabled=""))
            continue
        blocks = difflib.SequenceMatcher(
            None, _bare(before), _bare(lines), len(lines) > _MOST_EXACT
        ).get_matching_blocks()
        kept = {block.b + k for block in blocks for k in range(block.size)}
        changed = frozenset(range(min(len(lines), _MOST_LINES))) - kept if before else frozenset()
        notes = _finding_notes(inspection) if name == list(inspection.passes)[-1] else None
        options.append(tag("option", name, value=len(views)))
        body = _code(lines, "python", [stages.get(line.statement) for line in listed], changed, notes)
        views.append(tag("div.view", body, hidden=None if name == FIRST_PASS else ""))
        before = lines
    back, on = (
        tag("button", Markup(sign), type="button", data_step=step, aria_label=f"{word} pass")
        for sign, step, word in (("&lsaquo;", -1, "previous"), ("&rsaquo;", 1, "next"))
    )
    stepper = tag("div.stepper", back, tag("select", options, aria_label="pass"), on)
    return _pane("ir", "Loop IR", stepper, views)


def _bare(lines: Sequence[str]) -> list[str]:
    """Leave out what shifts when a line is added elsewhere: the indentation, and the numbers in names."""
    return [re.sub(r"_\d+\b", "", line.strip()) for line in lines[:_MOST_LINES]]


def _finding_notes(inspection: Inspection) -> dict[int, list[Markup]]:
    notes: dict[int, list[Markup]] = {}
    for position, finding in enumerate(inspection.findings):
        for line, note in finding.marks.items():
            notes.setdefault(line, []).append(
                tag("a.note", f"{finding.kind}: {note}", href=f"#finding-{position}")
            )
    return notes


def code_pane(inspection: Inspection) -> Markup:
    if inspection.findings:
        refused = tag("p.empty", "No code is generated while the verifier has findings.")
        return _pane("code", "Generated code", None, [refused])
    lines, stages, stage = inspection.emitted.splitlines(), [], None
    for line in lines:
        comment = _STAGE_COMMENT.match(line)
        stage = comment[1] if comment else None if line == "}" else stage
        stages.append(stage)
    first = inspection.source_kinds[0]
    views: dict[str, Any] = {
        "LLVM IR" if first == "llvm" else _TITLES[first]: _code(lines, LEXERS[first], stages)
    }
    for kind in inspection.source_kinds[first == "cuda" :]:
        try:
            views[_TITLES[kind]] = _code(inspection.source(kind).splitlines(), LEXERS[kind])
        except TargetError as error:
            views[_TITLES[kind]] = tag("p.empty", str(error))
    return _tabbed("code", "Generated code", views)
