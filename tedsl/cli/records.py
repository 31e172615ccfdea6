"""List the tuning records, or carry them between machines.

  tedsl records
  tedsl records export tuned.json --name softmax_cross_entropy
  tedsl records import tuned.json
  tedsl records forget --name softmax_cross_entropy

An import or an export merges: it keeps what is there, and the later of two winners. An import also takes
another machine's records.sqlite as it is. An export without FILE goes to standard output.
"""

from __future__ import annotations

import argparse
import os
import time

from tedsl.cli.output import OK, UsageError, print_json
from tedsl.runtime.records import records_path
from tedsl.runtime.records.exchange import as_data, encode, read_records, write_records
from tedsl.runtime.records.store import Store
from tedsl.runtime.records.values import Record
from tedsl.text import columns
from tedsl.tuning.text import duration, machine_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="list", choices=("list", "export", "import", "forget"))
    parser.add_argument("file", nargs="?", metavar="FILE", help="to export to, to import, or to list")
    parser.add_argument("--name", help="only the records of the kernels with this name")


def run(options: argparse.Namespace) -> int:
    action, path = options.action, options.file
    if action == "import" and path is None:
        raise UsageError("name the file to import, as in: tedsl records import tuned.json")
    if action == "forget" and (path is not None or options.name is None):
        raise UsageError("name the kernel to forget, as in: tedsl records forget --name softmax")
    with Store(records_path()) as store:
        source = path if action in ("list", "import") else None
        records = store.records() if source is None else read_records(source)
        if options.name is not None:
            records = _named(records, options.name)
        if action == "list":
            _list(records, store.path if source is None else source, options.json)
        elif action == "export" and path is None:
            print(encode(records), end="")
        else:
            if action == "import":
                store.add(records, overrule=False)
            elif action == "forget":
                store.forget(record.key for record in records)
            else:
                _export(path, records, store.path)
            _report(action, records, options.json)
    return OK


def _named(records: list[Record], name: str) -> list[Record]:
    chosen = [record for record in records if record.name == name]
    if not chosen:
        known = ", ".join(sorted({record.name for record in records})) or "none"
        raise UsageError(f"no record is named {name!r}; the names are: {known}")
    return chosen


def _export(path: str, records: list[Record], own_path: str) -> None:
    if os.path.realpath(path) == os.path.realpath(own_path):
        raise UsageError(f"{path!r} is the records file itself; export to another, such as tuned.json")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path!r} is not a plain file; name one, or leave it out for standard output")
    write_records(path, records)


def _report(action: str, records: list[Record], as_json: bool) -> None:
    count, trials = len(records), sum(len(record.trials) for record in records)
    if as_json:
        print_json({"action": action, "records": count, "trials": trials})
    else:
        done = "forgot" if action == "forget" else f"{action}ed"
        print(f"{done} {count} record{'s' * (count != 1)}, with {trials} trial{'s' * (trials != 1)}")


def _list(records: list[Record], path: str, as_json: bool) -> None:
    if as_json:
        print_json(
            {"path": path, "records": [as_data(each) | {"trials": len(each.trials)} for each in records]}
        )
    elif not records:
        print(f"no records in {path}; tedsl tune makes them")
    else:
        header = ["kernel", "arrays", "trials", "time", "speed-up", "tuned", "machine"]
        print(columns([header, *map(_row, records)], "<<>>><<"))


def _row(record: Record) -> list[str]:
    winner, key = record.winner, record.key
    verdict = ["-", "-", "unfinished"]
    if winner:
        day = time.strftime("%Y-%m-%d", time.localtime(winner.time))
        verdict = [duration(winner.seconds), f"{winner.default_seconds / winner.seconds:.2f}x", day]
    machine = machine_name(key.processor, key.threads)
    return [record.name, record.shapes, str(len(record.trials)), *verdict, machine]
