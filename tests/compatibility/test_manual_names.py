"""A program that follows the released manual keeps working.

``manual_names.txt`` lists the names that a release's manual shows, each with the keywords that it shows.
Add to it at a release. Take a line out only together with an upgrade step in CHANGELOG.md.
"""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import tedsl as te
import tedsl.onnx
import tedsl.report
import tedsl.testing
import tedsl.torch


def has_member(owner, name):
    fields = [inspect.get_annotations(base) for base in getattr(owner, "__mro__", ())]
    return hasattr(owner, name) or any(name in each for each in fields)


def broken_promises(lines):
    # Users meet these as objects, and never name their classes.
    tensor, jitted = te.placeholder((2,)), te.jit(te.ops.sum)
    roots = {"tedsl": tedsl, "tensor": tensor, "jitted": jitted, "program": jitted.program(tensor)}
    for line in lines:
        path, _, keywords = line.partition("(")
        root, *between, name = path.split(".")
        owner = roots[root]
        for each in between:
            owner = getattr(owner, each)
        if not has_member(owner, name):
            yield path
        elif keywords:
            try:
                wanted = dict.fromkeys(re.findall(r"\w+", keywords))
                inspect.signature(getattr(owner, name)).bind_partial(**wanted)
            except TypeError:
                yield line


def test_the_names_and_keywords_that_the_manual_shows_exist():
    lines = Path(__file__).with_name("manual_names.txt").read_text().splitlines()
    lost = ["tedsl.ops.no_such_name", "tedsl.ops.sum(no_such_keyword)"]
    assert list(broken_promises([*lines, *lost])) == lost


def test_the_package_can_be_inspected_without_its_extras():
    code = "import sys; sys.modules.update(torch=None, onnx=None); import inspect, tedsl; "
    code += "assert 'jit' in dict(inspect.getmembers(tedsl))"
    subprocess.run([sys.executable, "-c", code], check=True)
