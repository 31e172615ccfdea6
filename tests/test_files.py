"""Whatever tedsl writes, nothing of the user's is lost."""

import errno
import os
import stat

import pytest

import tedsl as te
from tedsl.files import save

X = te.placeholder((4,), name="x")
Y = X + 1


def kernel(target):
    return te.build(te.auto_schedule([Y], target=target), [X, Y], target=target)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "target, name, users",
    [("llvm", "model.o", "model.h"), *(("cuda", "model.cu", f"model.{end}") for end in ("h", "c", "cu"))],
)
def test_an_export_replaces_its_own_sources_and_never_the_users(tmp_path, target, name, users):
    if target == "cuda":
        pytest.importorskip("cuda.bindings")
    (tmp_path / users).write_bytes(b"/* Mine. */\n")
    with pytest.raises(FileExistsError, match=f"{users}', which tedsl did not write") as refusal:
        kernel(target).export(tmp_path / name)
    assert isinstance(refusal.value, te.TargetError)
    assert contents(tmp_path) == {users: b"/* Mine. */\n"}

    (tmp_path / users).unlink()
    kernel(target).export(tmp_path / name)
    first = contents(tmp_path)
    (tmp_path / users).write_bytes(first[users][:100])
    kernel(target).export(tmp_path / name)
    assert contents(tmp_path) == first


WRITERS = {
    "kernel.tedsl": lambda path: kernel("llvm").export(path),
    "trace.json": lambda path: te.auto_schedule([Y]).trace.save(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_saving_again_keeps_a_link_and_the_permissions(tmp_path, name):
    real, link = tmp_path / "real", tmp_path / name
    real.touch(0o640)
    link.symlink_to(real)
    WRITERS[name](link)
    assert link.is_symlink()
    assert b"tedsl" in real.read_bytes()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch, name):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / name).write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=name):
        WRITERS[name](tmp_path / name)
    assert contents(tmp_path) == {name: b"earlier"}


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (path := tmp_path / "kept").write_bytes(b"earlier")
    path.chmod(0o444)
    if os.geteuid() == 0:  # Root may write anything.
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError, match="kept"):
        save(path, b"later")
    assert contents(tmp_path) == {"kept": b"earlier"}


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save(path, b"data")
        assert reader.read() == b"data"
    assert path.is_fifo()
