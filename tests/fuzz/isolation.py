"""Run work in a forked child, so that a crash or a hang is a result like any other."""

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import traceback
from typing import NamedTuple

_MOST_CPU_SECONDS = 60
"""The gradient of several parallel scans of symbolic length takes over 20 to compile for SSE2."""


class Death(NamedTuple):
    cause: str


def in_child(generate):
    """Yield what ``generate()`` yields in a child, and then a ``Death`` if it did not end well."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        os.close(reading)
        _serve(generate, writing)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            while pipe.peek(1):
                yield pickle.load(pipe)
    except GeneratorExit:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        yield Death("hang" if status == -signal.SIGPROF else f"crash by {cause}")


@contextlib.contextmanager
def extra_time(seconds):
    """In a child, allow one slow step ``seconds`` more of the processor."""
    left, _ = signal.getitimer(signal.ITIMER_PROF)
    signal.setitimer(signal.ITIMER_PROF, left and left + seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, left)


def _serve(generate, writing):
    status = 1
    try:
        faulthandler.disable()
        gc.disable()  # A child is short-lived, and a collection would copy every page of its parent.
        with open(writing, "wb") as pipe:
            signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
            for item in generate():
                pickle.dump(item, pipe)
                pipe.flush()
                signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
        status = 0
    except BrokenPipeError:
        pass  # The parent has stopped listening.
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
