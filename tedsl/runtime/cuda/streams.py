"""Streams by their handles, whoever made them: ordering two, and capture into a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tedsl.runtime.cuda.bindings import LEGACY_STREAM, NO_TIMING, call, load_driver


def order(first: int, then: int) -> None:
    """Make later work on ``then`` wait, on the device, for the work that is now on ``first``."""
    driver = load_driver()
    event = call(driver.cuEventCreate, NO_TIMING)
    try:
        call(driver.cuEventRecord, event, first or LEGACY_STREAM)
        call(driver.cuStreamWaitEvent, then or LEGACY_STREAM, event, 0)
    finally:
        driver.cuEventDestroy(event)


def is_capturing(stream: int) -> bool:
    """Tell whether work on ``stream`` goes into a graph. That on the default stream never does."""
    return bool(stream and call(load_driver().cuStreamIsCapturing, stream))


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate during a capture, which is safe for what outlives the graph."""
    driver = load_driver()
    exchange = driver.cuThreadExchangeStreamCaptureMode
    previous = call(exchange, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        exchange(previous)
