"""Write a file so that a reader sees all of it or none, and a failure leaves the old one whole."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO


def save(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a file that the user named, as ``open(path, "wb")`` would, but all or nothing.

    So a link is followed, the permissions stay, a read-only file is refused, and a pipe is written to.
    """
    path = os.fspath(path)
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        with open(path, "wb") as stream:
            stream.write(data)
        return
    try:
        if mode is not None and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with replacing(os.path.realpath(path), 0o666 if mode is None else 0o600) as file:
            file.write(data)
            file.flush()
            if mode is not None:
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


@contextlib.contextmanager
def replacing(path: str, permissions: int) -> Iterator[BinaryIO]:
    """Give a new file, which takes the place of ``path`` if the block ends well, and else is deleted."""
    partial = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
            yield file
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
