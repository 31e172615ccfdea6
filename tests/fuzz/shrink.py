"""Make a failing script smaller while it fails in the same way."""

import re

from tests.fuzz.check import Verdict, check, internal_error
from tests.fuzz.isolation import Death, in_child
from tests.fuzz.script import Script

_COMPUTE = re.compile(r"(t\d+) = te.compute\((\(.*?\)), lambda")
_EXTENT = re.compile(r'(n\d+ = )(?:size\("\w+", (\d+)\)|(\d+))')


def verdict_of(lines):
    try:
        return check(Script(lines))
    except Exception as error:
        return internal_error(error)


def shrink(lines, verdict, attempts=300):
    """Return a shorter script, with its verdict. Each kind of change goes once from the last line up."""
    attempts = 0 if verdict.kind == "hang" else attempts  # Each attempt could take as long.
    for change in _without, _as_input, _without, _smaller, _smaller, _without:
        position = len(lines)
        while position and attempts:
            candidates = [(k, each) for k in reversed(range(position)) for each in change(lines, k)]
            position = 0
            results = in_child(lambda todo=candidates: (verdict_of(each) for _, each in todo))
            for (k, candidate), result in zip(candidates[:attempts], results, strict=False):
                attempts -= 1
                died = isinstance(result, Death)
                result = Verdict(result.cause) if died else result
                if result.kind == verdict.kind:
                    lines, verdict = candidate, result
                if result.kind == verdict.kind or died:
                    position = k
                    break
            results.close()
    return lines, verdict


def _replaced(lines, k, *new):
    return [*lines[:k], *new, *lines[k + 1 :]]


def _without(lines, k):
    names, assigns, value = lines[k].partition(" = ")
    if names == "outputs":
        listed = value[1:-1].split(", ")
        for dropped in listed if len(listed) > 1 else ():
            yield _replaced(lines, k, f"outputs = [{', '.join(each for each in listed if each != dropped)}]")
    later = set(re.findall(r"\w+", " ".join(lines[k + 1 :]))) | {"s", "outputs", "special"}
    if not assigns or later.isdisjoint(re.findall(r"\w+", names)):
        yield _replaced(lines, k)


def _as_input(lines, k):
    """Replace a computed tensor by an input."""
    found, text = _COMPUTE.match(lines[k]), "\n".join(lines)
    if found and not re.search(rf"outputs = .*\b{found[1]}\b", text):
        for dtype in dict.fromkeys(re.findall(r'= array\(.*("\w+")\)', text)):
            yield _replaced(lines, k, f'{found[1]} = array("{found[1]}", {found[2]}, {dtype})')


def _smaller(lines, k):
    if found := _EXTENT.fullmatch(lines[k]):
        head, symbolic, constant = found.groups()
        length = int(symbolic or constant)
        if symbolic:
            yield _replaced(lines, k, f"{head}{length}")
        for shorter in sorted({2, 3, length // 2}):
            if 0 < shorter < length:
                yield _replaced(lines, k, re.sub(r"\d+(?=\)?$)", str(shorter), lines[k]))
