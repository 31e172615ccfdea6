"""A case is a short Python script, so that a failure can be read, shrunk by lines, and kept as a test.

Besides ``te`` and ``ops``, a script may use the methods that ``Script.WORDS`` lists. It must set
``outputs`` and ``s``, and may set any of ``SETTINGS``.
"""

import dataclasses
import random
import zlib

import numpy as np

import tedsl as te
from tedsl.ir.dtypes import FLOATS, UNSIGNED, numpy_dtype
from tedsl.ir.expr import TRUE, Count
from tedsl.ir.fold import index
from tedsl.ir.walk import substitute
from tedsl.lang.compute import spatial_axes
from tedsl.lang.scatter import scatter_add
from tedsl.schedules.templates import apply_template
from tedsl.schedules.templates.choices import Choices
from tedsl.target import parse_target

SETTINGS = {
    "target": "llvm",
    "exact": False,  # Whether no float is ever rounded, so that the results must be equal.
    "replay": None,  # "json" or "python": build what the trace gives back.
    "donate": False,
    "at_end": True,  # Which end of each array touches a guard page.
    "special": False,  # Whether the float inputs hold a NaN or an infinity.
}
LARGEST_INPUT = 3


def _first_greatest(a, b):
    keep = (a[1] > b[1]) | ((a[1] == b[1]) & (a[0] < b[0]))
    return te.if_then_else(keep, a[0], b[0]), te.if_then_else(keep, a[1], b[1])


REDUCERS = {
    "argmax": te.comm_reducer(_first_greatest, lambda a, b: (te.max_value(a), te.min_value(b)), "argmax"),
    "sum_and_min": te.comm_reducer(
        lambda a, b: (a[0] + b[0], te.minimum(a[1], b[1])), lambda a, b: (0, te.max_value(b)), "sum_and_min"
    ),
    "parity": te.comm_reducer(lambda a, b: a ^ b, lambda dtype: 0, "parity"),
}


class RandomChoices(Choices):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def pick(self, name, options, default):
        self.values.setdefault(name, random.Random(f"{self.seed} {name}").choice([*options, default]))
        return super().pick(name, options, default)


class Script:
    """Runs lines one at a time, so that a generator can look at what it has made so far."""

    WORDS = ("size", "array", "labels", "automatic", "by_hand", "scatter")

    def __init__(self, lines=()):
        self.lines, self.refused = [], []
        self.sizes, self.arrays = {}, {}
        self.from_template = False
        words = {word: getattr(self, word) for word in self.WORDS}
        self.names = {"te": te, "ops": te.ops, **SETTINGS, **REDUCERS, **words}
        for line in lines:
            self.run(line)

    def __getitem__(self, name):
        return self.names[name]

    def run(self, line):
        """Return whether the line was accepted. A refused primitive must leave the schedule as it was."""
        self.lines.append(line)
        try:
            exec(line, self.names)
        except te.ScheduleError:
            if "s" not in self.names:
                raise
            self.refused.append(line)
            return False
        return True

    def number(self, extent):
        most = {each: each.axis.extent for each in index(extent).free if isinstance(each, Count)}
        extent = substitute(index(extent), most)
        return int(substitute(extent, {size: index(value) for size, value in self.sizes.items()}))

    def shape(self, extents):
        return tuple(map(self.number, extents))

    def size(self, name, value):
        """A symbolic extent, and the value that the call gives it."""
        variable = te.var(name)
        self.sizes[variable] = value
        return variable

    def array(self, name, shape, dtype):
        """An input of small whole numbers, on which most arithmetic is exact in any order."""
        numbers = np.random.default_rng(zlib.crc32(name.encode()))
        low = 0 if dtype in UNSIGNED else -LARGEST_INPUT
        values = numbers.integers(low, LARGEST_INPUT + 1, self.shape(shape)).astype(numpy_dtype(dtype))
        if self["special"] and dtype in FLOATS and values.size:
            values.flat[numbers.integers(values.size)] = numbers.choice([np.nan, np.inf, -np.inf])
        return self._input(name, shape, dtype, values)

    def labels(self, name, shape, below, dtype="int64", bad=None):
        """An input of indices in ``range(below)``, but for one that is ``bad`` outside it."""
        numbers, count = np.random.default_rng(zlib.crc32(name.encode())), self.number(below)
        values = numbers.integers(0, max(count, 1), self.shape(shape)).astype(dtype)
        if bad is not None and values.size:
            values.flat[numbers.integers(values.size)] = bad if bad < 0 else count + bad
        return self._input(name, shape, dtype, values)

    def _input(self, name, shape, dtype, values):
        tensor = te.placeholder(shape, dtype, name)
        self.arrays[tensor] = np.asarray(values)
        return tensor

    def automatic(self, outputs, choices=None, rewrites=True, tiny_caches=False, memory_budget=None):
        """With ``tiny_caches``, these small arrays take the paths meant for huge ones."""
        self.from_template = True
        target = parse_target(self["target"])
        return apply_template(
            outputs,
            dataclasses.replace(target, l2_bytes=64, l3_bytes=512) if tiny_caches else target,
            choices=None if choices is None else RandomChoices(choices),
            rewrites=rewrites,
            memory_budget=memory_budget,
            donated=tuple(self.donations().values()),
        )

    def by_hand(self):
        """The template's schedule is edited from here on, so lowering may refuse it."""
        self.from_template = False

    def scatter(self, name, shape, source, place, where=lambda *axes: TRUE):
        axes = spatial_axes(source.shape)
        return scatter_add(shape, axes, [index(i) for i in place(*axes)], source(*axes), where(*axes), name)

    def donations(self):
        """Pair the last output that fits in an input with that input."""
        for output in reversed(self["outputs"]) if self["donate"] else ():
            for source in self.arrays:
                if source.dtype == output.dtype and str(source.shape) == str(output.shape):
                    return {output: source}
        return {}
