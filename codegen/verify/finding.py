"""Findings: defects put into words for the person who wrote the schedule."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tedsl.codegen.verify.defect import Defect, Kind
from tedsl.errors import Location, VerificationError
from tedsl.ir.stmt import Function, Stmt

_MOST_SHOWN = 8
_LONGEST_LINE, _MARKER_COLUMN = 96, 56
_MOST_HEADERS = 4

_OUR_FAULT = "No schedule should lead to this: it is a fault of tedsl's, so please report it."
_OWN_FAULT = "No schedule can mend this. Correct the index, or guard the read with te.if_then_else."


class Fix(NamedTuple):
    advice: str
    lines: Sequence[str] = ()


@dataclass(frozen=True, repr=False)
class Finding:
    """One reason why a program cannot be built. ``str`` gives all of it, as an error shows it."""

    kind: Kind
    tensor: str
    message: str
    location: Location | None
    """The user's line that defines ``tensor``."""
    excerpt: str
    """The lines of the loop IR that are concerned, with markers."""
    advice: str
    fix: str
    """Python that mends the schedule ``s``, to run before ``build``; empty if no schedule can."""
    marks: dict[int, str] = field(default_factory=dict, compare=False)
    """The note for each marked line of the loop IR, by its number from 0."""

    def __str__(self) -> str:
        advice = "\n".join(filter(None, (self.advice, textwrap.indent(self.fix, "    "))))
        line = f"  {self.location}" if self.location else ""
        return "\n\n".join(filter(None, (self.message, line, textwrap.indent(self.excerpt, "    "), advice)))

    def __repr__(self) -> str:
        return f"<Finding {self.kind}: {self.message}>"

    def as_dict(self) -> dict[str, Any]:
        """Return the finding as data that JSON can hold."""
        location = self.location and {"file": self.location.file, "line": self.location.line}
        texts = {
            name: getattr(self, name) for name in ("kind", "tensor", "message", "excerpt", "advice", "fix")
        }
        return texts | {"location": location}


def refusal(findings: Sequence[Finding]) -> VerificationError:
    """Return the error that stops a build."""
    parts = [str(finding) for finding in findings[:_MOST_SHOWN]]
    if len(findings) > 1:
        parts = [f"({number} of {len(findings)}) {part}" for number, part in enumerate(parts, 1)]
    if len(findings) > _MOST_SHOWN:
        parts.append(f"The other {len(findings) - _MOST_SHOWN} are in this error's `findings`.")
    return VerificationError("\n\n".join(parts), findings)


def findings_for(function: Function, defects: Sequence[Defect], fixes: Sequence[Fix] = ()) -> list[Finding]:
    if not defects:
        return []
    from tedsl.ir.listing import listing

    lines = listing(function)
    numbers: dict[Stmt | None, int] = {}
    for number, line in enumerate(lines):
        # A statement's last line is its own; those before it name its long parts.
        if line.text.strip() != "else:":
            numbers[line.statement] = number
    findings = []
    for position, defect in enumerate(defects):
        marks = {numbers[spot.statement]: note for spot, note in defect.marks if spot.statement in numbers}
        around = (each for spot, _ in defect.marks for each in spot.place.headers()[-_MOST_HEADERS:])
        shown = {
            number: lines[number].text for number in sorted({*marks, *(numbers[each] for each in around)})
        }
        fix = fixes[position] if fixes else Fix("")
        if defect.kind == "out-of-bounds" and not fix.lines:
            fix = Fix(_OUR_FAULT if defect.marks else _OWN_FAULT)
        origin = defect.origin
        findings.append(
            Finding(
                defect.kind,
                origin.name if origin else function.name,
                defect.message,
                origin.location if origin else None,
                _excerpt(shown, marks),
                fix.advice,
                "\n".join(fix.lines),
                {number: note for number, note in marks.items() if note},
            )
        )
    return findings


def _excerpt(shown: dict[int, str], marks: dict[int, str]) -> str:
    texts = textwrap.dedent("\n".join(shown.values())).splitlines()
    texts = [text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 3] + "..." for text in texts]
    notes = [marks.get(number) for number in shown]
    widths = [len(text) for text, note in zip(texts, notes, strict=True) if note]
    column = max((width for width in widths if width <= _MARKER_COLUMN), default=0)
    result, previous = [], None
    for number, text, note in zip(shown, texts, notes, strict=True):
        if previous is not None and number > previous + 1:
            result.append(" " * (len(text) - len(text.lstrip())) + "...")
        result.append(f"{text:{column}}    <- {note}" if note else text)
        previous = number
    return "\n".join(result)
