"""``tune``: search for the fastest schedule of a function or a template, and record it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tedsl.driver.calls import Symbol
from tedsl.driver.jit import Jitted, jit
from tedsl.errors import DTypeError, ShapeError
from tedsl.runtime.kernel import Kernel
from tedsl.runtime.records import records_path
from tedsl.runtime.records.store import Store
from tedsl.target import Target, parse_target
from tedsl.tuning.executors import make_executor
from tedsl.tuning.memory import on_host
from tedsl.tuning.progress import Progress
from tedsl.tuning.result import Tuning
from tedsl.tuning.session import Budget, Session
from tedsl.tuning.space import program_space
from tedsl.tuning.templates import Template

_USUAL_SECONDS = 30.0


def tune(
    fn: Callable[..., Any],
    /,
    *example_arrays: Any,
    target: str | Target | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    executor: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    fresh: bool = False,
    seed: int | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Find the fastest schedule for ``fn(*example_arrays, **kwargs)``, and record it for ``jit`` to use.

    ``fn`` is a function that ``jit`` takes, a jitted function, or a ``template``. The search ends when
    ``trials`` are on record or ``seconds`` have passed; with neither, after 30 seconds. It goes on from
    earlier runs unless ``fresh``. ``executor`` is a Dask client, or its scheduler's address.
    ``timeout`` is the seconds that a candidate may take to compile or to run.
    """
    start = time.monotonic()
    _check_options(fn, trials, seconds, timeout, seed, kwargs)
    budget = Budget(
        trials or math.inf, float(seconds or (math.inf if trials else _USUAL_SECONDS)), timeout, start
    )
    subject = fn if isinstance(fn, Jitted | Template) else jit(fn)
    call = subject._convention.sort(example_arrays, kwargs or {})
    if any(type(kind) is Symbol for kind in call.kinds):
        raise DTypeError("tune measures on real values; pass arrays like those you will use, not tensors")
    wanted = parse_target(target or subject._target or call.default_target)
    # A plain string means each worker's own hardware.
    asked = wanted.text if wanted == parse_target(wanted.text) else wanted

    with Store(records_path()) as store:
        store.add([])  # A file that is damaged or cannot be written is refused before any work is done.
        with contextlib.closing(make_executor(executor, asked)) as workers:
            if isinstance(subject, Template):
                space = subject._space(call, workers.machine.target)
            else:
                program = subject.program(*example_arrays, **kwargs or {})
                if not program.outputs:
                    raise DTypeError(f"{program.name} returns no tensor, so there is nothing to tune")
                space = program_space(dataclasses.replace(program, target=workers.machine.target))
            inputs = [
                float(each) if isinstance(each, float | np.floating) else on_host(each)
                for each in subject.kernel_inputs(*example_arrays, **kwargs or {})
            ]
            with Progress(space.name, budget.trials, budget.seconds, progress) as bar:
                session = Session(space, workers, store, budget, bar, None if seed is None else int(seed))
                winner = session.run(inputs, fresh)
    subject.clear()
    return Tuning(space, workers.machine, winner, list(session.trials.values()), session.measured)


def _check_options(fn: Any, trials: Any, seconds: Any, timeout: Any, seed: Any, kwargs: Any) -> None:
    if not callable(fn) or isinstance(fn, Kernel):
        raise DTypeError(f"tune takes a Python function on tensors, or a template, not {type(fn).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise DTypeError(f"kwargs takes a dict of the function's keywords, not {type(kwargs).__name__}")
    for name, value, kind, lowest, highest, expected in (
        ("trials", trials, numbers.Integral, 0, 2**53, "a positive whole number"),
        ("seconds", seconds, numbers.Real, 0, 1e12, "a positive, finite number"),
        ("timeout", timeout, numbers.Real, 0, 1e12, "a positive, finite number of seconds"),
        ("seed", seed, numbers.Integral, -1, 2**32, "a whole number from 0 to 2**32 - 1"),
    ):
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if value is not None and not (is_number and lowest < value < highest):
            raise (ShapeError if is_number else DTypeError)(f"{name} must be {expected}, not {value!r}")
