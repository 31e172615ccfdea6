import contextlib
import json
import pathlib
import random
import subprocess
import sys

import numpy as np
import pytest

import tedsl as te
from tests.programs import loops, run, whole_numbers

PROGRAM = """
import tedsl as te
n, m = te.var("n"), te.var("m")
x, k = te.placeholder((n, m), name='x "1"'), te.reduce_axis((0, m), "k")
square = te.compute((n, m), lambda i, j: x[i, j] * x[i, j], name="for")
norm = te.compute((n,), lambda i: te.sum(square[i, k], axis=k), name="for")
outputs = [norm]
"""
SAMPLE = pathlib.Path(__file__).parents[1] / "compatibility/samples/trace-v1.json"


def program():
    names = {}
    exec(PROGRAM, names)
    return names


def scheduled():
    names = program()
    x, square, norm = names["x"], names["square"], names["norm"]
    s = te.create_schedule(norm)
    s[square].compute_inline()
    partial = s.rfactor(norm, s[norm].split(names["k"], nparts=3)[0], factor_axis=-1)
    task, row = s[norm].split(norm.op.axis[0], te.maximum(64 // names["m"], 2))
    s[norm].parallel(task)
    s[norm].bind(s[norm].op.reduce_axis[0], te.thread_axis("vthread"))
    s[partial].compute_at(s[norm], row)
    s[partial].vectorize(s[partial].op.reduce_axis[0])
    s[s.cache_read(x, "local", [partial])].compute_at(s[norm], task)
    return s


def test_the_printed_trace_is_python_that_makes_the_same_loops():
    s, names = scheduled(), program()
    exec(str(s.trace), names)
    assert loops(names["s"]) == loops(s)
    assert names["s"].trace == s.trace


def test_a_saved_trace_replays_in_another_process(tmp_path):
    s = scheduled()
    s.trace.save(tmp_path / "trace.json")
    script = (
        PROGRAM + f"print(te.lower(te.Trace.load({str(tmp_path / 'trace.json')!r}).replay(norm), [x, norm]))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == loops(s)


def test_the_first_version_of_the_format_still_replays():
    names, values = program(), whole_numbers((9, 31))
    s = te.Trace.load(SAMPLE).replay(names["norm"])
    assert loops(s) == loops(scheduled())
    np.testing.assert_array_equal(run(names["norm"], {names["x"]: values}, s), (values**2).sum(1))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_that_an_editor_saved_again_is_the_same_trace(encoding, tmp_path):
    data = json.loads(SAMPLE.read_text(), parse_int=float)
    text = json.dumps(data, indent="\t", sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "edited.json").write_bytes(text.encode(encoding))
    assert te.Trace.load(tmp_path / "edited.json") == te.Trace.load(SAMPLE)


def test_a_trace_of_another_computation_is_refused():
    trace, names = scheduled().trace, program()
    with pytest.raises(te.ScheduleError, match="3 stages, but these outputs have 2"):
        trace.replay(names["square"])
    with pytest.raises(te.ScheduleError, match=r"step 1 \(split\)"):
        trace.replay(names["square"] + 1)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "upgrade tedsl"),
        ("tedsl-trace", "other", "lacks"),
        ("]}\n", "", "not JSON"),
        ('"parallel"', '"__init__"', "not a call of a primitive"),
        ('"nparts"', '"x=exit(), y"', "not a call of a primitive"),
        ('"local"', "[" * 10**5, "not JSON"),
        ('"local"', " " * 2**24, "limit of 16 MiB"),
    ],
    ids=range(7),
)
def test_a_damaged_trace_is_refused_with_the_reason(old, new, words):
    with pytest.raises(te.ScheduleError, match=words):
        te.Trace.from_json(SAMPLE.read_text().replace(old, new))


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.filterwarnings("ignore::tedsl.PlacementWarning")
def test_a_mutated_trace_is_refused_or_gives_the_right_result():
    numbers, names, values = random.Random(0), program(), whole_numbers((9, 31))
    junk = (
        None,
        True,
        -1,
        0,
        1,
        2,
        3,
        10**30,
        0.5,
        "",
        "local",
        "fuse",
        [],
        {},
        {"size": 0},
        {"thread": "x"},
    )
    accepted = {}
    for _ in range(700):
        data = json.loads(SAMPLE.read_text())
        everywhere = list(places(data))
        holder, key = numbers.choice(everywhere)
        other, other_key = numbers.choice(everywhere)
        if numbers.random() < 0.2:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(numbers.choice((numbers.choice(junk), other[other_key]))))
        with contextlib.suppress(te.ScheduleError):
            trace = te.Trace.from_json(json.dumps(data))
            compile(str(trace), "trace", "exec")
            s = trace.replay(names["norm"])
            accepted[repr(s)] = s
    assert len(accepted) > 8
    for s in list(accepted.values())[:8]:
        np.testing.assert_array_equal(run(names["norm"], {names["x"]: values}, s), (values**2).sum(1))
