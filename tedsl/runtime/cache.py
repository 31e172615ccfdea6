"""The disk cache. It only ever saves time: whatever goes wrong with it counts as a miss.

Its entries are machine code that will be run, so it is used only while no other user can write to it.
"""

from __future__ import annotations

import contextlib
import functools
import grp
import hashlib
import os
import pwd
import stat
from collections.abc import Iterator

import llvmlite
import platformdirs

from tedsl._version import VERSION
from tedsl.files import replacing
from tedsl.runtime.log import complain

_FOLDER = "kernels-v1"
_MAX_BYTES = 512 * 1024**2
_DIGEST_BYTES = 32
# These parts of the package only use the compiler, so they cannot change what it makes.
_NOT_THE_COMPILER = ("cli", "report", "tuning", "testing", "torch", "onnx")


class ExposedCacheError(PermissionError):
    """Another user could put code into the cache."""


def cache_directory() -> str:
    """Return the folder that holds all of tedsl's caches. It may not exist yet."""
    return os.path.expanduser(os.environ.get("TEDSL_CACHE_DIR") or platformdirs.user_cache_dir("tedsl"))


def make_directory() -> None:
    """Make the cache's folders if they are missing. Raise an ``OSError`` if they cannot be used."""
    os.makedirs(cache_directory(), mode=0o700, exist_ok=True)
    os.makedirs(os.path.join(cache_directory(), _FOLDER), mode=0o700, exist_ok=True)
    os.close(_open_folder())


def make_key(*parts: str) -> str:
    """Return a key that differs whenever one of ``parts`` does."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@functools.cache
def compiler_version() -> str:
    """Return a key for this compiler, which changes with any edit of its source files."""
    package = os.path.dirname(os.path.dirname(__file__))
    return make_key(VERSION, llvmlite.__version__, *sorted(_file_stamps(package)))


def read(key: str) -> bytes | None:
    try:
        with open(key, "rb", opener=_open_entry) as file:
            status = os.fstat(file.fileno())
            if _is_foreign(status) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            digest, data = file.read(_DIGEST_BYTES), file.read()
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # Pruning goes by last use.
    except ExposedCacheError as error:
        complain(f"tedsl is compiling without its cache: {error}")
        return None
    except OSError:
        return None
    return data if digest == _digest(key, data) else None


def write(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        make_directory()
        with replacing(os.path.join(cache_directory(), _FOLDER, key), 0o644) as file:
            file.write(_digest(key, data) + data)
        if key.startswith("00"):  # One write in 256 pays for listing the folder.
            prune(_MAX_BYTES)


def prune(max_bytes: int) -> None:
    """Delete the entries that were used longest ago, until the rest fit in ``max_bytes``."""
    entries = []
    with os.scandir(os.path.join(cache_directory(), _FOLDER)) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        max_bytes -= size
        if max_bytes < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _open_entry(key: str, flags: int) -> int:
    """Open through the descriptor that was checked, so that the folder cannot be exchanged meanwhile."""
    folder = _open_folder()
    try:
        return os.open(key, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    finally:
        os.close(folder)


def _open_folder() -> int:
    """Return a descriptor of the entries' folder, if only this user and root can change what is in it."""
    top = cache_directory()
    status = os.stat(top)
    # In a sticky folder, such as /tmp, others can only add things, which are then theirs.
    writers = 0 if status.st_mode & stat.S_ISVTX else status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if _is_foreign(status) or (writers and not (writers == stat.S_IWGRP and _is_own_group(status.st_gid))):
        raise _exposed(top)
    path = os.path.join(top, _FOLDER)
    link = os.lstat(path)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    status = os.fstat(folder)
    if _is_foreign(link) or _is_foreign(status) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        os.close(folder)
        raise _exposed(path)
    return folder


def _is_foreign(status: os.stat_result) -> bool:
    return status.st_uid not in (os.geteuid(), 0)


def _is_own_group(number: int) -> bool:
    """Tell whether this is the user's private group, which the default umask of many systems lets write."""
    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return (number, group.gr_name) == (user.pw_gid, user.pw_name) and set(group.gr_mem) <= {user.pw_name}


def _exposed(path: str) -> ExposedCacheError:
    return ExposedCacheError(
        f"another user can write to {path!r}, and could put code there; "
        "set TEDSL_CACHE_DIR to a folder that is yours alone, or run chmod go-w on this one"
    )


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _file_stamps(folder: str, prefix: str = "") -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            if entry.is_file():
                yield f"{prefix}{entry.name} {entry.stat().st_size} {entry.stat().st_mtime_ns}"
            elif entry.name != "__pycache__" and prefix + entry.name not in _NOT_THE_COMPILER:
                yield from _file_stamps(entry.path, f"{prefix}{entry.name}/")
