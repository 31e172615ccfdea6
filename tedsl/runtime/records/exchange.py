"""Records as a JSON file, to carry to another machine or to keep beside a program."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any

from tedsl.files import save
from tedsl.runtime.records.store import SQLITE_MAGIC, Store
from tedsl.runtime.records.values import Fields, Record, RecordsError, parse_json

FORMAT = "tedsl-records"
FORMAT_VERSION = 1
_MOST_BYTES = 256 * 2**20


def as_data(record: Record) -> dict[str, Any]:
    return {
        "name": record.name,
        "shapes": record.shapes,
        **record.key._asdict(),
        "winner": record.winner and record.winner._asdict(),
        "trials": [trial._asdict() for trial in record.trials],
    }


def encode(records: Iterable[Record]) -> str:
    return _as_text({"format": FORMAT, "version": FORMAT_VERSION, "records": [*map(as_data, records)]})


def write_records(path: str, records: Iterable[Record]) -> None:
    """Merge ``records`` into an exported file, or make one. All else that the file holds stays."""
    if not os.path.exists(path) or not os.path.getsize(path):
        save(path, encode(records).encode())
        return
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    remedy = "it has been left as it is, so export to another file"
    document, kept = _parse(data, repr(path), remedy)
    entries = document["records"] = list(document["records"])
    known = {record.key: (record, entry) for record, entry in zip(kept, entries, strict=True)}
    changed = False
    for record in records:
        if record.key in known:
            changed |= _merge(record, *known[record.key])
        else:
            entries.append(as_data(record))
            changed = True
    if changed:
        save(path, _as_text(document).encode())


def _merge(record: Record, kept: Record, entry: dict[str, Any]) -> bool:
    """Do to the ``entry`` of ``kept`` what an import does to the store, and tell whether that changed it."""
    schedules = {trial.schedule for trial in kept.trials}
    trials = [trial._asdict() for trial in record.trials if trial.schedule not in schedules]
    entry["trials"] = [*entry["trials"], *trials]
    if record.winner and (kept.winner is None or record.winner.time > kept.winner.time):
        entry["winner"] = record.winner._asdict()
        return True
    return bool(trials)


def _as_text(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=1) + "\n"


def read_records(path: str) -> list[Record]:
    """Read an exported file, or another machine's records file as it is."""
    with open(path, "rb") as file:
        data = file.read(len(SQLITE_MAGIC))
        if data != SQLITE_MAGIC:
            return decode(data + file.read(_MOST_BYTES), repr(path))
    with Store(path) as store:
        return store.records()


def decode(data: bytes, origin: str) -> list[Record]:
    """Read what ``encode`` wrote. Fields that it does not know are passed over."""
    return _parse(data, origin, "write a new file with `tedsl records export`")[1]


def _parse(data: bytes, origin: str, remedy: str) -> tuple[dict[str, Any], list[Record]]:
    try:
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it is longer than the limit of {_MOST_BYTES // 2**20} MiB")
        try:
            document = parse_json(data)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"it is not JSON ({error})") from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}"')
        fields = Fields(document, "the file")
        if (version := fields.count("version")) != FORMAT_VERSION:
            raise RecordsError(
                f"{origin} has version {version}, and this tedsl reads version {FORMAT_VERSION}; "
                "upgrade tedsl"
            )
        return document, [_record(each, number) for number, each in enumerate(fields.items("records"), 1)]
    except ValueError as error:
        raise RecordsError(f"cannot read the records in {origin}: {error}; {remedy}") from None


def _record(data: Any, number: int) -> Record:
    fields = Fields(data, f"record {number}")
    trials = [
        Fields(each, f"trial {position} of record {number}").trial()
        for position, each in enumerate(fields.items("trials"), 1)
    ]
    winner = fields.part("winner").winner() if fields.has("winner") else None
    return Record(fields.key(), fields.text("name"), fields.text("shapes"), winner, tuple(trials))
