"""A quick slice of the fuzzer, and proof that it can fail. ``python -m tests.fuzz`` runs more."""

import os
import signal

import pytest

from tedsl.codegen.lower import dependences
from tedsl.schedules import legality
from tests.fuzz import campaign
from tests.fuzz.campaign import Report, describe, outcomes
from tests.fuzz.shrink import shrink


@pytest.mark.parametrize(("seeds", "cuda"), [(range(100), 0), (range(100, 108), 1)], ids=["cpu", "cuda"])
def test_random_schedules_agree_with_the_evaluator(seeds, cuda):
    report = Report()
    for case, verdict in outcomes(seeds, cuda):
        assert not verdict.failed, describe(case, verdict)
        report.add(case, verdict)
    assert report.three_or_more >= len(seeds) / 2, report


def first_failure(seeds):
    return next((case, verdict) for case, verdict in outcomes(seeds, 0) if verdict.failed)


def test_a_broken_legality_check_is_caught(monkeypatch):
    monkeypatch.setattr(legality, "objection", lambda *_: None)
    case, _ = first_failure(range(300))
    assert {"vectorize", "parallel"} & set(case.applied)


@pytest.mark.slow
def test_a_broken_dependence_check_is_caught_and_the_case_is_shrunk(monkeypatch):
    monkeypatch.setattr(dependences, "_same_iteration", lambda *_: True)
    case, verdict = first_failure(range(3000))
    lines, shrunk = shrink(case.lines, verdict)
    assert shrunk.kind == verdict.kind
    assert len(lines) < len(case.lines)


def test_a_crash_is_pinned_on_its_case_and_the_run_goes_on(monkeypatch):
    check, calls = campaign.check, iter(range(9))

    def dies_second(script):
        if next(calls) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return check(script)

    monkeypatch.setattr(campaign, "check", dies_second)
    results = [(case.seed, verdict.kind, bool(case.lines)) for case, verdict in outcomes(range(3), 0)]
    assert results == [(0, "agreed", True), (1, "crash by SIGKILL", True), (2, "agreed", True)]
