"""Run the command line in this process."""

import contextlib
import io
import json
import shlex
from typing import NamedTuple

from tedsl.cli import main

KERNELS = """
import tedsl as te
from tedsl import ops

print("loading")

def scaled(x, factor=1.0, flip=False):
    return ops.sum(-x * factor if flip else x * x * factor)

def branching(x, power):
    return x * x if power > 1.5 else x

def wrong_gradient(x):
    return ops.sum(x * te.stop_gradient(x))

def unbound(x, t):
    loss = te.nn.nll_loss(x, t, reduction="sum")
    return te.create_schedule(loss.op), [x, t, loss]

def by_hand():
    x = te.placeholder((te.var("n"),), name="x")
    y = te.compute(x.shape, lambda i: te.log(x[i]), name="y")
    s = te.create_schedule(y.op)
    s[y].vectorize(y.op.axis[0])
    return s, [x, y]

def shifted(x, t):
    doubled = t * 2
    return te.compute(t.shape, lambda i: x[doubled[i] + 1, t[i] - 1])

def failing(x):
    return 1 / 0

def leaving(x):
    raise SystemExit(0)

def nothing(x):
    return None
"""


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def tedsl(line):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(shlex.split(line) if isinstance(line, str) else line)
    return Outcome(code, out.getvalue(), err.getvalue().replace("loading\n", ""))
