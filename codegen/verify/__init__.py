"""The verifier: what would make a lowered program wrong on its target, and how to mend it.

It reads only the loop IR, and shares no reasoning with the code that made it. Races and bad
accesses are reported only with a witness, a concrete iteration that commits them, so what cannot
be decided is never a finding. The schedule serves only to word the fixes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tedsl.codegen.verify.checks import divergence_defects, find_defects
from tedsl.codegen.verify.finding import Finding, findings_for, refusal
from tedsl.ir.stmt import Function
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.schedules.schedule import Schedule

__all__ = ["Finding", "refusal", "verify_barriers", "verify_loops"]


def verify_loops(
    function: Function,
    target: Target,
    schedule: Schedule | None = None,
    lower_again: Callable[[Schedule], Function] | None = None,
) -> list[Finding]:
    """Return every finding in the loops as scheduled, before any pass.

    With the ``schedule``, each finding gets lines that fix it. With ``lower_again``, which gives the
    loops of an edited copy, those lines are tried first.
    """
    defects = find_defects(function, target)
    if not defects or schedule is None:
        return findings_for(function, defects)
    from tedsl.codegen.verify.fixes import suggest_fixes

    return findings_for(function, *suggest_fixes(defects, schedule, target, lower_again))


def verify_barriers(function: Function) -> list[Finding]:
    """Return the barriers that the passes have left where only some threads arrive."""
    return findings_for(function, divergence_defects(function))
