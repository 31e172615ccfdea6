"""The disk cache. It only ever saves time: whatever goes wrong with it counts as a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Iterator

import llvmlite

from tedsl._version import VERSION
from tedsl.runtime.files import write_atomically

_FOLDER = "kernels-v1"
_MAX_BYTES = 512 * 1024**2
_DIGEST_BYTES = 32
# These parts of the package only use the compiler, so they cannot change what it makes.
_NOT_THE_COMPILER = ("cli", "report", "tuning", "testing", "torch", "onnx")


def cache_directory() -> str:
    """Return the folder that holds all of tedsl's caches. It may not exist yet."""
    chosen = os.environ.get("TEDSL_CACHE_DIR")
    if chosen:
        return os.path.expanduser(chosen)
    if sys.platform == "linux":  # platformdirs would say the same, and take a quarter of a warm start.
        base = os.environ.get("XDG_CACHE_HOME", "").strip()
        return os.path.join(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "tedsl")
    import platformdirs

    return platformdirs.user_cache_dir("tedsl")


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
        with open(_path(key), "rb") as file:
            digest, data = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if digest != _digest(key, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(_path(key))  # Pruning goes by last use.
    return data


def write(key: str, data: bytes) -> None:
    folder = os.path.dirname(_path(key))
    with contextlib.suppress(OSError):
        # The entries are machine code that will be run, so other users must not write here.
        os.makedirs(folder, mode=0o700, exist_ok=True)
        write_atomically(_path(key), _digest(key, data) + data)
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


def _path(key: str) -> str:
    return os.path.join(cache_directory(), _FOLDER, key)


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _file_stamps(folder: str, prefix: str = "") -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            if entry.is_file():
                yield f"{prefix}{entry.name} {entry.stat().st_size} {entry.stat().st_mtime_ns}"
            elif entry.name != "__pycache__" and prefix + entry.name not in _NOT_THE_COMPILER:
                yield from _file_stamps(entry.path, f"{prefix}{entry.name}/")
