"""The SQLite file of records. Any number of processes may share one."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, Self

from tedsl.runtime.records.values import Fields, Key, Record, RecordsError, Trial, Winner, parse_json

SQLITE_MAGIC = b"SQLite format 3\0"
FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"teds")
_SMALLEST_PAGE = 512
_TABLES = (
    "CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, computation TEXT, hardware TEXT, "
    "processor TEXT, threads INTEGER, name TEXT, shapes TEXT, "
    "UNIQUE (computation, hardware, processor, threads))",
    "CREATE TABLE winners (record INTEGER PRIMARY KEY, choices TEXT, seconds REAL, default_seconds REAL, "
    "among TEXT, time REAL)",
    "CREATE TABLE trials (id INTEGER PRIMARY KEY AUTOINCREMENT, record INTEGER, schedule TEXT, choices TEXT, "
    "status TEXT, seconds REAL, detail TEXT, UNIQUE (record, schedule))",
)
_KEY_IS = "computation = ? AND hardware = ? AND processor = ? AND threads = ?"
_RECORD_IS = f"record = (SELECT id FROM records WHERE {_KEY_IS})"


class Store:
    """An open records file. A missing file reads as empty, and is made by the first write.

    Nothing is written to a file before all of it has been found sound.
    """

    def __init__(self, path: str, patience: float = 60.0) -> None:
        """``patience`` is how many seconds to wait for another process's write."""
        self.path, self._patience = path, patience
        self._connection: sqlite3.Connection | None = None
        self._has_tables = self._is_sound = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._connection is not None:
            self._connection.close()

    def check(self) -> None:
        """Raise a ``RecordsError`` unless every page and every field of the file can be read."""
        if not self._is_sound:
            self.records()

    def records(self) -> list[Record]:
        with self._transaction():
            for row in self._rows("PRAGMA integrity_check(1)"):
                if (report := next(iter(row.values()))) != "ok":
                    raise ValueError(" ".join(str(report).removeprefix("*** in database main ***").split()))
            trials: dict[Any, list[Trial]] = {}
            for row in self._rows("SELECT * FROM trials ORDER BY id"):
                trials.setdefault(row["record"], []).append(_fields(row, "a trial").trial())
            winners = {row["record"]: _winner(row) for row in self._rows("SELECT * FROM winners")}
            found = []
            for row in self._rows("SELECT * FROM records ORDER BY id"):
                fields, own = Fields(row, "a record"), tuple(trials.get(row["id"], ()))
                names = fields.text("name"), fields.text("shapes")
                found.append(Record(fields.key(), *names, winners.get(row["id"]), own))
        self._is_sound = True
        return found

    def winners(self, computation: str, hardware: str) -> list[tuple[Key, Winner]]:
        """Return the verdicts that apply to a computation on some hardware, the latest first."""
        query = (
            "SELECT * FROM records JOIN winners ON record = id WHERE computation = ? AND hardware = ? "
            "ORDER BY time DESC"
        )
        with self._transaction():
            rows = self._rows(query, computation, hardware)
            return [(Fields(row, "a record").key(), _winner(row)) for row in rows]

    def trials(self, key: Key, after: int = 0) -> list[tuple[int, Trial]]:
        """Return the trials that came after the one numbered ``after``, each with its number."""
        with self._transaction():
            rows = self._rows(f"SELECT * FROM trials WHERE id > ? AND {_RECORD_IS} ORDER BY id", after, *key)
            return [(row["id"], _fields(row, "a trial").trial()) for row in rows]

    def add(self, records: Iterable[Record], overrule: bool = True) -> None:
        """Merge ``records`` in, all or none.

        With ``overrule`` they replace what they meet. Without, known trials and a later winner stay.
        """
        self.check()
        with self._transaction(write=True):
            for key, name, shapes, winner, trials in records:
                found = self._rows(f"SELECT id FROM records WHERE {_KEY_IS}", *key)
                if not found:
                    self._rows("INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?)", *key, name, shapes)
                    found = self._rows("SELECT last_insert_rowid() AS id")
                number, conflict = found[0]["id"], "REPLACE" if overrule else "IGNORE"
                for trial in trials:
                    values = number, trial.schedule, json.dumps(trial.choices), *trial[2:]
                    self._rows(f"INSERT OR {conflict} INTO trials VALUES (NULL, ?, ?, ?, ?, ?, ?)", *values)
                later = "SELECT 1 FROM winners WHERE record = ? AND time >= ?"
                if winner and (overrule or not self._rows(later, number, winner.time)):
                    verdict = number, json.dumps(winner.choices), *winner[1:]
                    self._rows("INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?, ?, ?)", *verdict)

    def forget(self, keys: Iterable[Key]) -> None:
        self.check()
        with self._transaction(write=True):
            for key in keys:
                self._rows(f"DELETE FROM trials WHERE {_RECORD_IS}", *key)
                self._rows(f"DELETE FROM winners WHERE {_RECORD_IS}", *key)
                self._rows(f"DELETE FROM records WHERE {_KEY_IS}", *key)

    def _rows(self, query: str, *values: Any) -> list[dict[str, Any]]:
        if self._connection is None or not self._has_tables:
            return []
        cursor = self._connection.execute(query, values)
        return [dict(zip((column[0] for column in cursor.description), row, strict=True)) for row in cursor]

    @contextlib.contextmanager
    def _transaction(self, write: bool = False) -> Iterator[None]:
        try:
            connection = self._connection = self._connection or self._connect(create=write)
            if connection is None:
                yield
                return
            with connection:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                self._has_tables = self._recognise(connection)
                if write and not self._has_tables:
                    marks = (
                        f"PRAGMA application_id = {_APPLICATION_ID}",
                        f"PRAGMA user_version = {FORMAT_VERSION}",
                    )
                    for statement in (*marks, *_TABLES):
                        connection.execute(statement)
                    self._has_tables = True
                yield
        except (sqlite3.Error, ValueError, OSError) as error:
            raise self._explain(error) from None

    def _connect(self, create: bool) -> sqlite3.Connection | None:
        if not os.path.exists(self.path):
            if not create:
                return None
            os.makedirs(os.path.dirname(os.path.abspath(self.path)), exist_ok=True)
        elif not os.path.isfile(self.path):
            raise OSError("it is not a file")
        elif 0 < os.path.getsize(self.path) < _SMALLEST_PAGE:  # SQLite would take one byte for a new file.
            raise ValueError("it is too short")
        # Even a reader may write: it undoes the unfinished transaction of a tuner that was killed.
        connection = sqlite3.connect(os.path.abspath(self.path), timeout=self._patience, isolation_level=None)
        connection.text_factory = bytes.decode
        return connection

    def _recognise(self, connection: sqlite3.Connection) -> bool:
        """Tell whether the file has our tables. It must have exactly those, or be new."""
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        own = "SELECT sql FROM sqlite_master WHERE sql NOT NULL AND name != 'sqlite_sequence'"
        tables = {sql for (sql,) in connection.execute(own)}
        if not (application or version or tables):
            return False
        if application != _APPLICATION_ID:
            raise ValueError("it is another program's database")
        if version > FORMAT_VERSION:
            raise RecordsError(
                f"the records file {self.path!r} has version {version}, and this tedsl reads version "
                f"{FORMAT_VERSION}; upgrade tedsl, or name another file in TEDSL_RECORDS"
            )
        # A view or a trigger would be code.
        if tables != set(_TABLES):
            raise ValueError("its tables have been altered")
        return True

    def _explain(self, error: Exception) -> RecordsError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        sound = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_FULL)
        if isinstance(error, OSError) or code in (*sound, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PERM):
            cause = getattr(error, "strerror", None) or error
            return RecordsError(
                f"cannot use the records file {self.path!r} ({cause}); TEDSL_RECORDS can name another"
            )
        return RecordsError(
            f"the records file {self.path!r} is damaged ({ascii(str(error))[1:-1][:200]}); "
            "it has been left as it is, so move it away to start a new one"
        )


def _fields(row: dict[str, Any], place: str) -> Fields:
    text = row["choices"]
    return Fields(row | {"choices": parse_json(text) if isinstance(text, str) else None}, place)


def _winner(row: dict[str, Any]) -> Winner:
    return _fields(row, "a winner").winner()
