"""Find the record that applies to a computation on this machine."""

from __future__ import annotations

from typing import Any

from tedsl.runtime.log import complain
from tedsl.runtime.records import records_path
from tedsl.runtime.records.hardware import hardware_name, processor_name
from tedsl.runtime.records.store import Store
from tedsl.runtime.records.values import Key, RecordsError, Winner
from tedsl.target import Target

_PATIENCE = 2.0


def find_winner(store: Store, computation: str, target: Target) -> tuple[Key, Winner] | None:
    """Return the latest verdict from this model of processor, or else from any that looks the same.

    The thread count plays no part: a kernel's result must not depend on it.
    """
    found = store.winners(computation, hardware_name(target))
    if len({key.processor for key, _ in found}) > 1:
        here = processor_name(target)
        found.sort(key=lambda pair: pair[0].processor != here)
    return found[0] if found else None


def winning_choices(computation: str, target: Target) -> dict[str, Any] | None:
    """Return the recorded choices, if there are any. A file that cannot be read has none."""
    try:
        with Store(records_path(), _PATIENCE) as store:
            found = find_winner(store, computation, target)
    except RecordsError as error:
        complain(f"tedsl is using default schedules: {error}")
        return None
    return found and found[1].choices
