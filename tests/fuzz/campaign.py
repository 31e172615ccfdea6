"""Run a range of seeds, and count what happened."""

import collections
import functools
import random
import re
from typing import NamedTuple

from tedsl.target import parse_target
from tests.fuzz.check import FINE, Verdict, check, internal_error
from tests.fuzz.isolation import Death, in_child
from tests.fuzz.programs import ProgramWriter
from tests.fuzz.schedules import PRIMITIVES, ScheduleWriter
from tests.fuzz.script import Script
from tests.fuzz.shrink import shrink, verdict_of

EMULATED = "cuda -emulate"
_CALL = re.compile(rf"\.({'|'.join(PRIMITIVES)})\(")


class Case(NamedTuple):
    seed: int
    lines: list
    features: frozenset = frozenset()
    applied: tuple = ()
    refused: tuple = ()


def cpu_targets():
    """This CPU, and the older x86-64 ones whose code it can run."""
    host = parse_target("llvm")
    older = ["llvm -mcpu=haswell", "llvm -mcpu=x86-64"] if host.machine == "x86_64" else []
    return ["llvm", *(each for each in older if parse_target(each).features <= host.features)]


def write_case(seed, script, cuda, device=EMULATED):
    """Fill ``script``, and return its program's features. A share ``cuda`` of cases is for ``device``."""
    numbers = random.Random(seed)
    on_gpu, older = numbers.random() < cuda, numbers.random()
    targets = [device] if on_gpu else cpu_targets()
    target = targets[-1 if older < 0.1 else len(targets) // 2 if older < 0.25 else 0]
    script.run(f'target = "{target}"')
    script.run(f"at_end = {numbers.random() < 0.6}")
    writer = ProgramWriter(script, numbers)
    writer.write()
    features = {*writer.features, "cuda" if on_gpu else target}
    if numbers.random() < 0.15:
        script.run("donate = True")
    ScheduleWriter(script, numbers).write("half product" in features)
    if numbers.random() < 0.15:
        script.run(f'replay = "{numbers.choice(("json", "python"))}"')
        features.add(f"replay from {script['replay']}")
    return features | ({"auto_schedule"} if script.from_template else set())


def _cases(seeds, cuda, device):
    """Yield each case before it runs, so that a crash can be pinned on it, and then its verdict."""
    for seed in seeds:
        script = Script()
        yield Case(seed, [])
        try:
            features = write_case(seed, script, cuda, device)
            applied = [step["primitive"] for step in script["s"].trace.steps]
            applied += ["tile" for line in set(script.lines) - set(script.refused) if ".tile(" in line]
            refused = tuple(_CALL.search(line)[1] for line in script.refused)
            case = Case(seed, script.lines, frozenset(features), tuple(applied), refused)
            yield case
            verdict = check(script)
            yield case._replace(features=case.features | ({"donation"} if script.donations() else set()))
            yield verdict
        except Exception as error:
            yield Case(seed, script.lines)
            yield internal_error(error)


@functools.cache
def _warm_up(cuda):
    """Import the compiler once, and not in every child. Only a child may touch a GPU."""
    for target in ["llvm"] * (cuda < 1) + [EMULATED] * (cuda > 0):
        lines = ['x = array("x", (2,), "bfloat16")', "outputs = [te.exp(x)]", "s = automatic(outputs)"]
        verdict_of([f'target = "{target}"', *lines])


def outcomes(seeds, cuda, device=EMULATED):
    """Yield a case and a verdict for each seed."""
    _warm_up(cuda)
    while seeds:
        for message in in_child(lambda todo=seeds: _cases(todo, cuda, device)):
            if isinstance(message, Case):
                case = message
            else:
                seeds = seeds[1:]
                yield case, Verdict(message.cause) if isinstance(message, Death) else message


class Report:
    def __init__(self):
        self.verdicts, self.features = collections.Counter(), collections.Counter()
        self.applied, self.refused = collections.Counter(), collections.Counter()
        self.on_cuda = collections.Counter()
        self.three_or_more = self.undone = 0
        self.failures = []

    def add(self, case, verdict):
        self.verdicts[verdict.kind] += 1
        self.refused.update(case.refused)
        if "cuda" in case.features:
            self.on_cuda[verdict.kind] += 1
        if verdict.failed:
            self.failures.append((case, verdict))
        elif verdict.kind in FINE[:2]:
            self.features.update(case.features)
            self.applied.update(case.applied)
            self.three_or_more += sum(each != "tile" for each in case.applied) >= 3
            self.undone += verdict.undone

    def __str__(self):
        lines = [f"{self.verdicts.total()} cases, {len(self.failures)} failures", ""]
        lines += [f"{'verdict':40} {'all':>7} {'CUDA':>9}"]
        lines += [
            f"{kind:40} {count:7} {self.on_cuda[kind]:9}" for kind, count in self.verdicts.most_common()
        ]
        lines += [f"{'ran with three or more primitives':40} {self.three_or_more:7}"]
        lines += [f"{'ran with a placement undone':40} {self.undone:7}", ""]
        lines += [f"{'primitive':40} {'ran':>7} {'refused':>9}"]
        lines += [f"{name:40} {self.applied[name]:7} {self.refused[name]:9}" for name in PRIMITIVES]
        lines += ["", "ran with: " + ", ".join(f"{name} {n}" for name, n in self.features.most_common())]
        return "\n".join(lines)


def describe(case, verdict):
    """Return a failure as a script that ``python -m tests.fuzz --script`` runs."""
    lines, verdict = shrink(case.lines, verdict)
    notes = [f"seed {case.seed}: {verdict.kind}", *verdict.detail.splitlines()[-24:]]
    return "\n".join([*(f"# {note}" for note in notes), *lines, ""])
