"""Run the checks, and keep each defect once."""

from __future__ import annotations

from collections.abc import Iterable

from tedsl.codegen.verify.bounds import check_bounds, check_preconditions
from tedsl.codegen.verify.defect import Defect
from tedsl.codegen.verify.races import check_cpu_races
from tedsl.codegen.verify.search import sample_calls
from tedsl.codegen.verify.survey import Survey
from tedsl.ir.stmt import Function
from tedsl.target import Target


def find_defects(function: Function, target: Target) -> list[Defect]:
    survey = Survey(function)
    searches = sample_calls(survey)
    found = [*check_preconditions(survey)]
    if target.kind == "cuda" or survey.bound:
        from tedsl.codegen.verify.gpu import check_gpu

        found += check_gpu(survey, searches, target)
    if target.kind == "cuda" or not survey.bound:
        found += check_cpu_races(survey, searches, target)
    return _once([*found, *check_bounds(survey, searches)])


def divergence_defects(function: Function) -> list[Defect]:
    from tedsl.codegen.verify.barriers import check_barriers

    survey = Survey(function, with_accesses=False)
    return _once(check_barriers(survey, sample_calls(survey))) if survey.meetings else []


def _once(defects: Iterable[Defect]) -> list[Defect]:
    kept: dict[object, Defect] = {}
    for defect in defects:
        kept.setdefault(defect.key, defect)
    return list(kept.values())
