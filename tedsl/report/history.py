"""The trials that tuning made for a program."""

from __future__ import annotations

from tedsl.driver.program import Program
from tedsl.runtime.records import records_path
from tedsl.runtime.records.lookup import find_winner
from tedsl.runtime.records.store import Store
from tedsl.runtime.records.values import Trial

__all__ = ["Trial", "tuning_history"]


def tuning_history(program: Program | None) -> list[Trial]:
    """Return the trials behind its schedule in their order, the default first. A damaged file is an error."""
    if program is None:
        return []
    with Store(records_path()) as store:
        found = find_winner(store, program.computation, program.target)
        return [trial for _, trial in store.trials(found[0])] if found else []
