"""The ``tedsl`` command.

Each command is a module of this package with ``add_arguments(parser)`` and ``run(options)``, which
returns the exit code. Whatever it raises becomes one line on standard error.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from tedsl._version import VERSION
from tedsl.cli.output import BAD_INPUT, FAILED, INTERRUPTED, UsageError, complain, one_line, print_json
from tedsl.errors import TedslError, VerificationError

__all__ = ["main"]

COMMANDS = {
    "show": "print what the compiler makes of a kernel, or write it all to one page",
    "check": "run the verifier and the gradient checker",
    "bench": "time a kernel against the memory floor",
    "tune": "search for a faster schedule, and record it",
    "records": "list, export and import the tuning records",
    "doctor": "say what this machine can compile and run",
}
_PIPE_CLOSED = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(f"warning: {one_line(str(message))}")
            code = _run(words)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        complain("interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would report this again as it exits.
        with contextlib.suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        if "--traceback" in words:
            raise
        complain(f"error: {_cause(error)}")
        if "--json" in words:
            with contextlib.suppress(OSError):
                print_json({"error": _cause(error)})
        return FAILED if isinstance(error, VerificationError) else BAD_INPUT


def _run(words: list[str]) -> int:
    listed = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
    parser = _Parser(
        "tedsl",
        usage="tedsl COMMAND ...",
        description=f"commands:\n{listed}",
        epilog="for example:\n  tedsl bench softmax_cross_entropy f32:4096,1000 i64:4096 --grad",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"tedsl {VERSION}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    try:
        name = parser.parse_args(words[:1]).command
        command = importlib.import_module(f"tedsl.cli.{name}")
        parser = _Parser(
            f"tedsl {name}",
            description=command.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_arguments(parser)
        parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
        parser.add_argument("--traceback", action="store_true", help="show where an error arose")
        options = parser.parse_intermixed_args(words[1:])
    except SystemExit:  # After --help or --version.
        return 0
    return int(command.run(options))


def _cause(error: Exception) -> str:
    if isinstance(error, VerificationError) and error.findings:
        return f"{one_line(str(error.findings[0]))}; tedsl check gives each finding and its fix"
    if isinstance(error, TedslError):
        return one_line(str(error))
    if isinstance(error, OSError) and error.strerror:
        return one_line(f"{error.strerror}: {error.filename!r}" if error.filename else error.strerror)
    if isinstance(error, MemoryError):
        return "out of memory; try smaller arrays"
    return f"{type(error).__name__}: {one_line(str(error))}; --traceback shows where"
