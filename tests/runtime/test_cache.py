import os
import threading

import platformdirs
import pytest

from tedsl.runtime import cache

KEY = cache.make_key("program", "target")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path))
    return tmp_path


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("base", ["", "/var/cache/me"])
def test_the_default_folder_is_the_platforms(monkeypatch, base):
    monkeypatch.delenv("TEDSL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", base)
    assert cache.cache_directory() == platformdirs.user_cache_dir("tedsl")


def test_keys_tell_apart_parts_that_would_join_to_one_text():
    assert len({cache.make_key("ab", "c"), cache.make_key("a", "bc"), cache.make_key("ab\ud800c")}) == 3


def test_every_truncated_or_altered_entry_is_a_miss(folder):
    cache.write(KEY, b"code")
    (path,) = entries(folder)
    whole = path.read_bytes()
    assert cache.read(KEY) == b"code"
    for position in range(len(whole)):
        for damaged in (
            whole[:position],
            whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :],
        ):
            path.write_bytes(damaged)
            assert cache.read(KEY) is None


def test_a_cache_folder_that_cannot_exist_is_an_empty_cache(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(folder / "file" / "cache"))
    cache.write(KEY, b"code")
    assert cache.read(KEY) is None


def test_a_reader_always_sees_a_whole_entry_while_others_write():
    values = [bytes([k]) * 200_000 for k in range(4)]
    cache.write(KEY, values[0])
    writers = [
        threading.Thread(target=lambda value=value: [cache.write(KEY, value) for _ in range(20)])
        for value in values
    ]
    for writer in writers:
        writer.start()
    seen = {cache.read(KEY) for _ in range(200)}
    for writer in writers:
        writer.join()
    assert seen <= set(values)


def test_pruning_drops_the_entries_that_were_used_longest_ago(folder):
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(entries(folder)[-1], (1000 - age, 1000 - age))
    cache.read("c")
    cache.prune(2500)
    assert [path.name for path in entries(folder)] == ["a", "c"]


def test_the_compilers_version_changes_with_its_source(folder, monkeypatch):
    source = folder / "tedsl" / "runtime" / "cache.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(source))
    versions = set()
    for text in "x = 1", "x = 22":
        source.write_text(text)
        versions.add(cache.compiler_version.__wrapped__())
    assert len(versions) == 2


PLACES = {
    "top": lambda entry: entry.parents[1],
    "folder": lambda entry: entry.parent,
    "entry": lambda entry: entry,
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("exposure", ["anyone", "group", "owner"])
def test_nothing_is_read_that_another_user_could_have_written(folder, place, exposure, caplog):
    cache.write(KEY, b"code")
    path = PLACES[place](*entries(folder))
    assert cache.read(KEY) == b"code"
    if exposure != "anyone":
        try:
            os.chown(path, *((54321, -1) if exposure == "owner" else (-1, 54321)))
        except OSError:
            pytest.skip("only root can give a file away")
    path.chmod({"anyone": 0o757, "group": 0o770, "owner": 0o755}[exposure])
    assert cache.read(KEY) is None
    assert (f"another user can write to {str(path)!r}" in caplog.text) == (place != "entry")
    cache.write(KEY, b"new code")
    assert cache.read(KEY) == (b"new code" if place == "entry" else None)


@pytest.mark.parametrize("umask", [0, 0o002, 0o077])
def test_a_cache_that_tedsl_makes_is_usable_under_any_umask(folder, monkeypatch, umask):
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(folder / "new" / "cache"))
    usual = os.umask(umask)
    try:
        cache.write(KEY, b"code")
    finally:
        os.umask(usual)
    assert cache.read(KEY) == b"code"


def test_a_sticky_folder_can_hold_the_cache(folder):
    folder.chmod(0o1777)
    cache.write(KEY, b"code")
    assert cache.read(KEY) == b"code"
