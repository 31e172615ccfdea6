"""Computations whose speed, or whose way of failing, a knob decides."""

import time

import numpy as np
import psutil

import tedsl as te
from tedsl.runtime.records import records_path
from tedsl.runtime.records.store import Store

X = np.random.default_rng(0).standard_normal(61).astype("float32")
FOR_EVER = 2**40


def peaks(x, laps, offset=0.0):
    """Schedule ``max(x)`` for each element, found by going round ``x`` ``laps`` times."""
    (n,) = x.shape
    k = te.reduce_axis((0, n * laps), "k")
    y = te.compute((n,), lambda i: te.max(x[(i + k) % n] + offset, axis=k), "y")
    return te.create_schedule(y), y


@te.template
def laps(knobs, x):
    return peaks(x, knobs.pick("laps", (200, 100, 50, 1)))[0]


@te.template
def many_laps(knobs, x):
    return peaks(x, knobs.pick("laps", range(400, 0, -1)))[0]


def stored():
    with Store(records_path()) as store:
        return store.records()


def stored_trials():
    return [trial for record in stored() for trial in record.trials]


def workers_of(pid=None):
    """Return the tuning workers that a process, by default this one, has started."""
    found = []
    for child in psutil.Process(pid).children():
        try:
            found += [child] if "tedsl.tuning.worker" in child.cmdline() else []
        except psutil.Error:
            continue
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
