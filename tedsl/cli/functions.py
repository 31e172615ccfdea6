"""Find the function that a command's KERNEL names."""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tedsl import nn, ops
from tedsl.cli.output import UsageError, one_line

_MODULE = "tedsl_kernel_file"


def find_function(name: str) -> Callable[..., Any]:
    """``name`` is one of ``nn`` or ``ops``, with or without that prefix, or ``file.py:function``."""
    path, colon, attribute = name.rpartition(":")
    if colon and (path.endswith(".py") or os.path.isfile(path)):
        return _from_file(path, attribute)
    if name.endswith(".py"):
        missing = "" if os.path.exists(name) else f"there is no file {name!r}; "
        raise UsageError(f"{missing}name a function of the file, as in {name}:loss")
    known = {}
    for prefix, module in ("ops.", ops), ("nn.", nn):
        for each in module.__all__:
            known[each] = known[prefix + each] = getattr(module, each)
    if name not in known:
        raise UsageError(
            f"unknown kernel {name!r}; {_suggestion(name, known)}"
            "KERNEL is a name from nn or ops, or file.py:function"
        )
    return known[name]


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name[:100], known, 1)
    return f"did you mean {close[0]}? " if close else ""


def _from_file(path: str, attribute: str) -> Callable[..., Any]:
    if not os.path.isfile(path):
        raise UsageError(f"{path!r} is not a file" if os.path.exists(path) else f"there is no file {path!r}")
    with open(path, "rb") as file:
        source = file.read()
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = os.path.abspath(path)
    # As for `python file.py`, the file may import its neighbours.
    sys.path.insert(0, os.path.dirname(module.__file__))
    with users_code(f"cannot load {path!r}"):
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    function = vars(module).get(attribute)
    if not callable(function):
        own = [name for name, each in vars(module).items() if getattr(each, "__module__", "") == _MODULE]
        raise UsageError(f"{path!r} has no function {attribute!r}; it defines {', '.join(own) or 'none'}")
    return function


@contextlib.contextmanager
def users_code(context: str) -> Iterator[None]:
    """Turn what the user's code raises into one line. What it prints goes to standard error."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = [
            f" ({os.path.basename(frame.f_code.co_filename)}:{line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") == _MODULE
        ]
        cause = f"{type(error).__name__}: {one_line(str(error))}"
        raise UsageError(f"{context}: {cause}{''.join(frames[-1:])}") from error
