"""Records live in the user's data folder, and those in the cache folder move there."""

import shutil

import platformdirs
import pytest

from tedsl.runtime.records import records_path
from tedsl.runtime.records.exchange import read_records
from tedsl.runtime.records.store import Store
from tests.runtime.processes import ROOT

SAMPLE = ROOT / "tests/compatibility/samples/records-v1.sqlite"
FIRST, SECOND = read_records(str(SAMPLE.with_suffix(".json")))


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """A released version's records, in the cache folder."""
    monkeypatch.delenv("TEDSL_RECORDS")
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(platformdirs, "user_data_dir", lambda name: str(tmp_path / "data" / name))
    (tmp_path / "cache").mkdir()
    return shutil.copyfile(SAMPLE, tmp_path / "cache" / "records.sqlite")


def stored():
    with Store(records_path()) as store:
        return store.records()


def test_records_outlive_the_cache_folder(earlier, tmp_path):
    assert records_path() == str(tmp_path / "data/tedsl/records.sqlite")
    assert earlier.read_bytes() == SAMPLE.read_bytes()
    shutil.rmtree(earlier.parent)
    assert stored() == [FIRST, SECOND]


def test_records_that_are_in_the_data_folder_stay_and_the_later_winner_holds(earlier, tmp_path):
    later = SECOND._replace(winner=SECOND.winner._replace(choices={}, time=SECOND.winner.time + 1))
    with Store(str(tmp_path / "data/tedsl/records.sqlite")) as store:
        store.add([later])
    assert stored() == [later, FIRST]


def test_a_record_that_is_forgotten_does_not_come_back(earlier):
    with Store(records_path()) as store:
        store.forget([FIRST.key])
    assert stored() == [SECOND]


def test_what_the_earlier_release_tunes_afterwards_is_taken_too(earlier):
    stored()
    third = FIRST._replace(key=FIRST.key._replace(threads=77))
    with Store(str(earlier)) as store:
        store.add([third])
    assert stored() == [FIRST, SECOND, third]


def test_without_a_data_folder_the_records_are_used_where_they_are(earlier, tmp_path, caplog):
    (tmp_path / "data").touch()
    assert stored() == [FIRST, SECOND]
    assert "keep that file" in caplog.text


def test_a_damaged_earlier_file_is_named_and_left(earlier, caplog):
    earlier.write_bytes(damaged := SAMPLE.read_bytes()[:9000])
    assert stored() == []
    assert f"{str(earlier)!r} is damaged" in caplog.text
    assert earlier.read_bytes() == damaged


def test_a_file_that_the_user_names_takes_in_nothing(earlier, tmp_path, monkeypatch):
    monkeypatch.setenv("TEDSL_RECORDS", str(tmp_path / "mine.sqlite"))
    assert stored() == []
