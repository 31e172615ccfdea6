"""Keep the tuners and the Dask workers of one machine from disturbing each other's timings."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from tedsl.runtime.cache import cache_directory, make_key

PATIENCE = 60.0
"""Seconds after which the wait is given up: the holder may have been suspended."""


@contextlib.contextmanager
def turn(alone: bool) -> Iterator[None]:
    """Wait until nothing is being timed on these cores and this GPU. With ``alone``, nor being compiled."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    place = make_key(os.uname().nodename, str(cores), os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    path = os.path.join(cache_directory(), f"tuning-{place[:16]}")
    with contextlib.ExitStack() as held:
        # With a folder that cannot be written, tuning is only noisier.
        with contextlib.suppress(OSError):
            os.makedirs(cache_directory(), mode=0o700, exist_ok=True)
            deadline = time.monotonic() + PATIENCE
            # Whoever is next holds the door, or a stream of compilers could keep a timer out for ever.
            with open(f"{path}.door", "ab") as door:
                _lock(door.fileno(), fcntl.LOCK_EX, deadline)
                room = held.enter_context(open(f"{path}.lock", "a+b"))
                _lock(room.fileno(), fcntl.LOCK_EX if alone else fcntl.LOCK_SH, deadline)
        yield


def _lock(descriptor: int, mode: int, deadline: float) -> None:
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.005)
