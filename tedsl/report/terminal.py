"""Print with colour on a terminal, and as plain text anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

from tedsl.codegen.verify import Finding
from tedsl.report.graph import Node, graph_rows
from tedsl.text import printable_lines

LEXERS = {"llvm": "llvm", "asm": "gas", "cuda": "cuda", "ptx": "ptx"}
_GROUP_COLOURS = ("blue", "magenta", "cyan", "yellow", "green")
_VERDICTS = {True: ("ok", "green"), False: ("FAILED", "bold red"), None: ("-", "yellow")}


def console() -> Console:
    """Return a console that neither wraps lines nor reads markup in users' names."""
    return Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _show(text: Text) -> None:
    screen = console()
    if screen.is_terminal:
        screen.print(text)
    else:
        print(text.plain)


def print_heading(title: str) -> None:
    _show(Text(f"== {printable_lines(title)}", "bold"))


def print_code(code: str, lexer: str) -> None:
    code = printable_lines(code.rstrip("\n"))
    if console().is_terminal:
        text = Syntax(code, lexer, theme="ansi_dark", background_color="default").highlight(code)
        text.rstrip()
        console().print(text)
    else:
        print(code)


def print_graph(nodes: Sequence[Node]) -> None:
    rows = graph_rows(nodes)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for position, row in enumerate(rows):
        colour = _GROUP_COLOURS[int(row[0]) % len(_GROUP_COLOURS)] if row[0].isdigit() else ""
        styles = (colour, f"bold {colour}", "", "green", "", "dim") if position else ("underline",) * len(row)
        cells = zip(row, widths, styles, strict=True)
        line = Text("  ").join(Text(cell.ljust(width), style) for cell, width, style in cells)
        line.rstrip()
        _show(line)


def print_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        text = Text.assemble((f"{finding.kind}: ", "bold red"), printable_lines(str(finding)), "\n")
        text.highlight_regex(r"    <- .*", "bold yellow")
        text.highlight_words(filter(None, finding.fix.splitlines()), "green")
        _show(text)


def print_checklist(rows: Iterable[tuple[str, bool | None, str]]) -> None:
    """Print a name, whether it passed (None: it was not tried, or is absent), and the details."""
    listed = list(rows)
    width = max(len(name) for name, _, _ in listed)
    for name, passed, detail in listed:
        word, style = _VERDICTS[passed]
        indented = printable_lines(detail).replace("\n", "\n" + " " * (width + 10))
        _show(Text.assemble((name.ljust(width + 2), "bold"), (word.ljust(8), style), indented))


def print_pairs(pairs: Sequence[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in pairs)
    for name, value in pairs:
        _show(Text.assemble((printable_lines(name).ljust(width + 2), "bold"), printable_lines(value)))
