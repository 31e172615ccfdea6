"""Search for the fastest schedule of a kernel, and record it for jit and auto_schedule to use.

  tedsl tune softmax_cross_entropy f32:4096,1000 i64:4096 --grad --seconds 60

KERNEL may also be a te.template in a file. Every finished trial is kept, so the same command goes on
from where it was stopped. A record is for the sizes that it was measured at.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import sys

from tedsl.cli.output import INTERRUPTED, OK, UsageError, complain, print_json
from tedsl.cli.workload import Workload, add_kernel_arguments
from tedsl.driver.jit import Jitted
from tedsl.report import terminal
from tedsl.runtime.cpu.threads import set_num_threads
from tedsl.runtime.records import records_path
from tedsl.tuning.result import Tuning, check_plot_path
from tedsl.tuning.templates import Template
from tedsl.tuning.tuner import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_kernel_arguments(parser)
    parser.add_argument("--trials", type=int, help="stop when so many are on record, earlier runs' included")
    parser.add_argument("--seconds", type=float, help="stop after so long (default: 30, without --trials)")
    parser.add_argument("--timeout", type=float, help="seconds that a candidate may take to compile or run")
    parser.add_argument("--threads", type=int, help="how many CPU threads to use on this machine")
    parser.add_argument("--dask", metavar="ADDRESS", help="measure on the workers of this Dask scheduler")
    parser.add_argument("--fresh", action="store_true", help="forget this kernel's record first")
    parser.add_argument("--seed", type=int, help="for the search's random choices")
    parser.add_argument("--plot", metavar="FILE", help="also plot the trials in a .png, .svg or .pdf file")


def run(options: argparse.Namespace) -> int:
    if options.plot is not None:
        check_plot_path(options.plot)
    if options.threads is not None:
        if options.dask is not None:
            raise UsageError("--threads is for this machine; set TEDSL_NUM_THREADS on the Dask workers")
        set_num_threads(options.threads)
    if options.dask is not None:
        # Dask sets its own level on import, and logs tracebacks. If it is missing, `tune` says so.
        with contextlib.suppress(ImportError):
            import distributed  # noqa: F401
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
    workload = Workload(options)
    # What the user's file made with jit or template keeps its own options, such as a donation.
    subject = workload.function if isinstance(workload.function, Jitted | Template) else workload.jitted
    if subject is None:
        raise UsageError(f"{workload.name} returns a finished schedule; give it knobs with te.template")
    args, keywords = workload.example_call()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = tune(
                subject,
                *args,
                kwargs=keywords,
                target=None if options.target == "llvm" else options.target,
                trials=options.trials,
                seconds=options.seconds,
                executor=options.dask,
                timeout=options.timeout,
                fresh=options.fresh,
                seed=options.seed,
            )
    except KeyboardInterrupt:
        complain("interrupted; the finished trials are recorded, so run the command again to go on")
        return INTERRUPTED
    if options.json:
        _print_as_json(workload, result)
    else:
        _print(result)
    if options.plot is not None:
        result.plot(options.plot)
    return OK


def _print(result: Tuning) -> None:
    print(result.summary())
    sections = ("trials", result.table(), "text"), ("schedule", result.source, "python")
    for title, text, language in (*sections, ("plot", result.text_plot(), "text")):
        if text:
            print()
            terminal.print_heading(title)
            terminal.print_code(text, language)


def _print_as_json(workload: Workload, result: Tuning) -> None:
    print_json(
        {
            "kernel": workload.name,
            "sizes": {str(size): value for size, value in workload.sizes.items()},
            "records": records_path(),
            "seconds": result.seconds,
            "default_seconds": result.default_seconds,
            "speedup": result.speedup,
            "choices": result.choices,
            "schedule": result.source,
            "resumed": result.resumed,
            "trials": [trial._asdict() for trial in result.trials],
        }
    )
