"""The records file and its exported form: what they keep, and what they refuse."""

import contextlib
import json
import os
import random
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tedsl.runtime.records.exchange import decode, encode
from tedsl.runtime.records.store import Store
from tedsl.runtime.records.values import Key, Record, RecordsError, Trial, Winner
from tests.runtime.processes import output_of, start_python

KEY = Key("a" * 64, "x86_64 znver4", "A CPU", 8)
FIRST = Trial("b" * 64, {"tile": (4, 8), "order": "ij", "wide": True, "big": 2**70, "é\n'": None}, "ok", 2e-3)
SECOND = Trial("c" * 64, {"tile": (1, (2, 0.5))}, "timeout", None, "it took too long")
RECORD = Record(
    KEY, "'); DROP TABLE trials; -- é", "f32[4]", Winner({}, 1e-3, 2e-3, "d" * 64, 9.0), (FIRST, SECOND)
)
TEXT = encode([RECORD])


def stored(path, *additions, **options):
    with Store(str(path)) as store:
        if additions:
            store.add(additions, **options)
        return store.records()


@pytest.fixture
def path(tmp_path):
    stored(tmp_path / "a ?#% file", RECORD)
    return tmp_path / "a ?#% file"


def test_a_record_comes_back_as_it_was_from_both_forms(path):
    assert stored(path) == decode(TEXT.encode(), "it") == [RECORD]


def test_a_missing_or_empty_file_has_no_records(tmp_path):
    assert stored(tmp_path / "new") == []
    assert not list(tmp_path.iterdir())
    (tmp_path / "new").touch()
    assert stored(tmp_path / "new") == []
    assert stored(tmp_path / "new", RECORD) == [RECORD]


def test_a_merge_keeps_known_trials_and_the_later_winner(path):
    third = FIRST._replace(schedule="e" * 64)
    older = RECORD._replace(
        winner=RECORD.winner._replace(time=1.0), trials=(FIRST._replace(seconds=9.0), third)
    )
    assert stored(path, older, overrule=False) == [RECORD._replace(trials=(FIRST, SECOND, third))]
    later = RECORD._replace(winner=RECORD.winner._replace(time=10.0))
    assert stored(path, later, overrule=False)[0].winner == later.winner


def test_times_from_unlike_machines_are_kept_apart(path):
    others = [RECORD._replace(key=KEY._replace(**change)) for change in ({"threads": 4}, {"processor": "B"})]
    assert stored(path, *others) == [RECORD, *others]


def test_processes_that_create_and_write_one_file_at_once_lose_nothing(tmp_path):
    code = """
        import os
        from tedsl.runtime.records.store import Store
        from tedsl.runtime.records.values import Key, Record, Trial
        with Store(os.environ["FILE"]) as store:
            for _ in range(30):
                trial = Trial(os.urandom(32).hex(), {}, "ok", 1.0)
                store.add([Record(Key("a" * 64, "", "", 1), "f", "", None, (trial,))])
    """
    for writer in [start_python(code, FILE=str(tmp_path / "shared")) for _ in range(3)]:
        output_of(writer)
    assert [len(record.trials) for record in stored(tmp_path / "shared")] == [90]


def test_a_writer_killed_in_mid_transaction_leaves_the_file_as_it_was(path):
    code = """
        import os, sqlite3
        connection = sqlite3.connect(os.environ["FILE"])
        connection.execute("PRAGMA cache_size = 1")
        connection.execute("UPDATE trials SET choices = zeroblob(1000000)")
        os._exit(0)
    """
    output_of(start_python(code, FILE=str(path)))
    assert os.path.exists(f"{path}-journal")
    assert stored(path) == [RECORD]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("PRAGMA user_version = 2", "has version 2, and this tedsl reads version 1"),
        ("PRAGMA application_id = 0", "another program's"),
        ("CREATE TRIGGER t AFTER INSERT ON trials BEGIN DELETE FROM records; END", "altered"),
        ("DROP TABLE winners", "altered"),
        ("UPDATE winners SET choices = 'print(1)'", "is damaged"),
        ("UPDATE winners SET seconds = 0", "positive"),
        ("UPDATE trials SET choices = x'00ff'", "choices"),
        ("UPDATE records SET name = CAST(x'ff' AS TEXT)", "is damaged"),
    ],
)
def test_a_file_that_is_not_as_we_wrote_it_is_refused_and_left_untouched(path, change, words):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(change)
    before = path.read_bytes()
    with pytest.raises(RecordsError, match=words):
        stored(path, RECORD)
    assert path.read_bytes() == before


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path, tmp_path / "pipe", tmp_path / "pipe/below":
        with pytest.raises(RecordsError, match="cannot use"):
            stored(path, RECORD)


def mangled(data, generator):
    data = bytearray(data)
    used = [position for position, byte in enumerate(data) if byte]
    for position in generator.sample(used, generator.choice((1, 1, 4))):
        data[position] = generator.choice((0, 255, data[position] ^ 1, generator.randrange(256)))
    return bytes(data[: generator.choice((None, None, None, generator.randrange(1, len(data))))])


@pytest.mark.parametrize("count", [200, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_mangled_file_is_read_or_refused_in_one_line_and_never_changed(path, count):
    original, generator, refusals = path.read_bytes(), random.Random(count), 0
    for _ in range(count):
        path.write_bytes(data := mangled(original, generator))
        for read in (
            lambda store: store.winners(*KEY[:2]),
            lambda store: encode(store.records()),
            lambda _: encode(decode(mangled(TEXT.encode(), generator), "it")),
        ):
            try:
                with Store(str(path)) as store:
                    read(store)
            except RecordsError as error:
                refusals += 1
                assert str(error).isprintable()
        assert path.read_bytes() == data
    assert refusals > count


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=())),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@given(VALUES)
def test_any_value_in_any_field_is_refused_or_can_be_stored_and_exported(value):
    document, accepted = json.loads(TEXT), []
    for holder, key in list(places(document)):
        kept, holder[key] = holder[key], value
        with contextlib.suppress(RecordsError):
            accepted += decode(json.dumps(document).encode(), "it")
        holder[key] = kept
    assert decode(encode(accepted).encode(), "it") == accepted
    for record in accepted:
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("SELECT ?, ?, ?, ?, ?, ?", (*record.key, record.name, record.shapes))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace('"threads": 8', '"threads": 8.0, "from a later release": [1]').encode(),
    ],
)
def test_an_export_survives_editors_and_later_fields(data):
    assert decode(data, "it") == [RECORD]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", 'lacks "format"'),
        (TEXT.replace('"version": 1', '"version": 2'), "has version 2"),
        (TEXT.replace('"threads": 8', '"threads": 8, "threads": 4'), '"threads" stands twice'),
        (
            TEXT.replace('"threads": 8', '"threads": "8"'),
            '"threads" of record 1 must be a whole number, not "8"',
        ),
        (TEXT.replace('"seconds": 0.002', '"seconds": NaN'), '"seconds" of trial 1 of record 1'),
        (TEXT.replace('"processor"', '"cpu"'), 'record 1 lacks "processor"'),
    ],
    ids=range(8),
)
def test_a_bad_export_is_refused_with_the_place_and_the_value(text, words):
    with pytest.raises(RecordsError, match=words):
        decode(text.encode(), "it")
