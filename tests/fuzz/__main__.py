"""``python -m tests.fuzz``: run the fuzzer, print each failure as a small script, and then a report."""

import argparse
import collections
import functools
import itertools
import math
import multiprocessing
import os
import pathlib
import sys
import tempfile
import time

from tedsl import lower
from tests.fuzz.campaign import EMULATED, Report, describe, outcomes
from tests.fuzz.check import arguments, check
from tests.fuzz.script import Script

_BATCH = 100


def run_batch(seeds, cuda, device):
    return list(outcomes(seeds, cuda, device))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first case's seed; the others follow it")
    parser.add_argument("--cuda", type=float, default=0.03, help="the share of cases that are for CUDA")
    parser.add_argument("--device", default=EMULATED, help="their target: 'cuda -arch=sm_90' runs on a GPU")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop and report after this long")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shrink", type=int, default=2, help="how many failures of each kind to shrink")
    parser.add_argument("--script", type=pathlib.Path, help="run one saved case, and print its loops")
    options = parser.parse_args()
    if options.script:
        script = Script(options.script.read_text().splitlines())
        print(lower(script["s"], arguments(script), target=script["target"]), flush=True)
        verdict = check(script)
        print(verdict.kind, verdict.detail, sep="\n")
        return verdict.failed
    report, seen = Report(), collections.Counter()
    seeds = range(options.seed, options.seed + options.cases)
    deadline = time.monotonic() + options.seconds
    size = min(_BATCH, len(seeds) // options.jobs + 1)
    batches = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    run = functools.partial(run_batch, cuda=options.cuda, device=options.device)
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for case, verdict in itertools.chain.from_iterable(pool.imap_unordered(run, batches)):
            if time.monotonic() > deadline:
                break
            report.add(case, verdict)
            if verdict.failed:
                seen[verdict.kind] += 1
                brief = seen[verdict.kind] > options.shrink
                print(
                    f"# seed {case.seed}: {verdict.kind}\n" if brief else describe(case, verdict), flush=True
                )
            if not report.verdicts.total() % 1000:
                print(f"# {report.verdicts.total()} cases so far\n", file=sys.stderr, flush=True)
    print(report)
    return bool(report.failures)


with tempfile.TemporaryDirectory(prefix="tedsl-fuzz-", ignore_cleanup_errors=True) as cache:
    os.environ.setdefault("TEDSL_CACHE_DIR", cache)
    os.environ.setdefault("TEDSL_RECORDS", os.path.join(cache, "records.sqlite"))
    os.environ.setdefault("TEDSL_NUM_THREADS", "2")
    sys.exit(main())
