"""Time a kernel against the roof that binds it: moving its bytes, or doing its arithmetic.

  tedsl bench softmax_cross_entropy f32:4096,1000 i64:4096 --grad

The emulator's times mean nothing, so for "cuda -emulate" this counts the global traffic instead.
"""

from __future__ import annotations

import argparse
from typing import Any

from tedsl.cli.output import FAILED, OK, UsageError, complain, print_json
from tedsl.cli.workload import Workload, add_kernel_arguments
from tedsl.report import Inspection, terminal
from tedsl.runtime.cpu.threads import get_num_threads, set_num_threads
from tedsl.text import format_amount, format_seconds

_Pairs = list[tuple[str, str]]
_LONGEST_RUN = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_kernel_arguments(parser)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to measure (default: 1)")
    parser.add_argument("--threads", type=int, help="how many CPU threads to use")
    parser.add_argument(
        "--at-most", type=float, metavar="RATIO", help="exit with 1 if it is further over its roof"
    )


def run(options: argparse.Namespace) -> int:
    if not 0 < options.seconds <= _LONGEST_RUN:
        raise UsageError(f"--seconds must be above 0 and at most {_LONGEST_RUN}, not {options.seconds}")
    if options.at_most is not None and not options.at_most > 0:
        raise UsageError(f"--at-most must be above 0, not {options.at_most}")
    if options.threads is not None:
        set_num_threads(options.threads)
    workload = Workload(options)
    inspection = workload.inspection()
    data, pairs = (
        _traffic(inspection, workload) if workload.target.emulate else _times(inspection, options.seconds)
    )
    sizes = {str(size): value for size, value in workload.sizes.items()}
    if options.json:
        print_json({"kernel": workload.name, "target": str(workload.target), "sizes": sizes, **data})
    else:
        chosen = [("sizes", " ".join(f"{name}={value}" for name, value in sizes.items()))] if sizes else []
        terminal.print_pairs(
            [("kernel", repr(inspection.kernel).removeprefix("<Kernel ")[:-1]), *chosen, *pairs]
        )
    if options.at_most is not None and data["over_roof"] > options.at_most:
        roof = f"{data['over_roof']:.2f} times the {data['roof']} roof"
        complain(f"{roof} is more than --at-most {options.at_most:g}")
        return FAILED
    return OK


def _times(inspection: Inspection, seconds: float) -> tuple[dict[str, Any], _Pairs]:
    measured = inspection.measure(seconds)
    work, threads = measured.work, get_num_threads() if inspection.target.kind == "llvm" else None
    moved = f"read {format_amount(work.bytes_read, 'B')} and write {format_amount(work.bytes_written, 'B')}"
    rates = (
        format_amount(measured.bytes_per_second, "B/s"),
        format_amount(work.flops / measured.seconds, "flop/s"),
    )
    on_threads = f", on {threads} thread{'s' * (threads > 1)}" if threads else ""
    flops, peak = format_amount(work.flops, "flop"), format_amount(measured.peak_flops or 0, "flop/s")
    pairs = [
        ("time", f"{format_seconds(measured.seconds)} a call{on_threads}"),
        ("memory", f"{format_seconds(measured.floor_seconds)} to {moved}"),
        ("arithmetic", f"{format_seconds(measured.arithmetic_seconds)} for {flops} at {peak}"),
        ("ratio", f"{measured.over_roof:.2f} times the {measured.roof} roof"),
        ("rate", ", ".join(rates)),
    ]
    return measured.as_dict() | {"threads": threads}, pairs


def _of(moved: int, needed: int) -> str:
    return f"{format_amount(moved, 'B')}, of {format_amount(needed, 'B')} needed"


def _traffic(inspection: Inspection, workload: Workload) -> tuple[dict[str, Any], _Pairs]:
    traffic = inspection.kernel.traffic(*workload.kernel_inputs())  # type: ignore[attr-defined]
    work = inspection.work()
    assert work
    ratio = (traffic.bytes_read + traffic.bytes_written) / max(work.bytes, 1)
    counted = {"global_bytes_read": traffic.bytes_read, "global_bytes_written": traffic.bytes_written}
    pairs = [
        ("time", "not measured: the emulator's says nothing of a GPU's"),
        ("launches", str(len(traffic.launches))),
        ("read", _of(traffic.bytes_read, work.bytes_read)),
        ("written", _of(traffic.bytes_written, work.bytes_written)),
        ("ratio", f"{ratio:.2f} times the floor's bytes"),
    ]
    verdict: dict[str, Any] = {"seconds": None, "launches": len(traffic.launches), "over_floor": ratio}
    verdict |= {"roof": "memory", "over_roof": ratio}
    return work._asdict() | counted | verdict, pairs
