"""Build a script's schedule, run it between guard pages, and compare it with the evaluator."""

import functools
import re
import traceback
import warnings
from typing import NamedTuple

import numpy as np

import tedsl as te
from tedsl.codegen.cuda.nvrtc import compile_cuda, nvrtc_version
from tedsl.driver.kernels import compile_function
from tedsl.driver.targets import resolve_target
from tedsl.driver.verification import lower_verified
from tedsl.ir.dtypes import FLOATS, numpy_dtype
from tedsl.lang.evaluate import evaluate
from tedsl.runtime.cuda.store import SOURCE
from tedsl.runtime.loading import kernel_from
from tests.fuzz.isolation import extra_time
from tests.guard_pages import Guarded

_TOLERANCE = {"float64": 2e-5, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
"""Relative to the largest element. A float64 result may have passed through float32."""
_NVRTC_SECONDS = 60
"""Two products on tensor cores, with symbolic sizes, can take NVRTC 25 seconds."""


class Verdict(NamedTuple):
    """``kind`` is one of ``FINE``, or else names a failure."""

    kind: str
    detail: str = ""
    undone: bool = False
    """Whether lowering undid a placement."""

    @property
    def failed(self):
        return self.kind not in FINE


FINE = (
    "agreed",
    "reported the bad index",
    "refused by lowering",
    "refused by the verifier",
    "too large to launch",
)


class Disagreement(Exception):
    pass


def internal_error(error):
    last = traceback.extract_tb(error.__traceback__)[-1]
    kind = f"{type(error).__name__} in {last.name}"
    return Verdict(kind, "".join(traceback.format_exception(error, limit=-3)))


def check(script):
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", te.PlacementWarning)
            kernel = build(script)
    except (te.ScheduleError, te.VerificationError) as error:
        if script.from_template:
            return Verdict("a template's schedule was refused", str(error))
        if isinstance(error, te.VerificationError) and script["target"].startswith("llvm"):
            return Verdict("the primitives accepted what the verifier refused", str(error))
        return Verdict(FINE[2] if isinstance(error, te.ScheduleError) else FINE[3], str(error))
    except Disagreement as error:
        return Verdict(*error.args)
    undone = [str(each.message) for each in caught if each.category is te.PlacementWarning]
    if undone and script.from_template:
        return Verdict("a template's placement was undone", undone[0])
    try:
        return Verdict(_run(script, kernel), undone=bool(undone))
    except Disagreement as error:
        return Verdict(*error.args)


def arguments(script):
    return [*script.sizes, *script.arrays, *script["outputs"]]


def build(script):
    schedule, target = _replayed(script), resolve_target(script["target"])
    if donations := script.donations():
        try:
            return _kernel(lower_verified(schedule, arguments(script), target, overwrites=donations), target)
        except te.ScheduleError:
            script.names["donate"] = False
    return _kernel(lower_verified(schedule, arguments(script), target), target)


def _kernel(function, target):
    with extra_time(_NVRTC_SECONDS if target.kind == "cuda" else 0):
        artifact = compile_function(function, target)
        if target.emulate and _has_nvrtc():
            # The emulator's compiler is another, and shows neither NVRTC's errors nor its hangs.
            compile_cuda(artifact.files[SOURCE].decode(), target.arch)
    return kernel_from(artifact)


@functools.cache
def _has_nvrtc():
    try:
        return bool(nvrtc_version())
    except te.TargetError:
        return False


def _replayed(script):
    schedule = script["s"]
    if script["replay"] is None:
        return schedule
    try:
        if script["replay"] == "json":
            again = te.Trace.from_json(schedule.trace.to_json()).replay(script["outputs"])
        else:
            names = {"te": te, "outputs": script["outputs"]}
            exec(str(schedule.trace), names)
            again = names["s"]
    except te.ScheduleError as error:
        raise Disagreement("the trace did not replay", str(error)) from None
    if repr(again) != repr(schedule) or again.trace != schedule.trace:
        raise Disagreement("the trace gave another schedule", f"{schedule}\n{again}")
    return again


def _run(script, kernel):
    outputs, given = script["outputs"], script.sizes | script.arrays
    held = {tensor: Guarded(values, script["at_end"]) for tensor, values in script.arrays.items()}
    donations = script.donations()
    for tensor in outputs:
        stale = np.full(script.shape(tensor.shape), 77, numpy_dtype(tensor.dtype))
        held[tensor] = held[donations[tensor]] if tensor in donations else Guarded(stale, script["at_end"])
    try:
        expected = evaluate(outputs, given)
    except te.BoundsError:
        expected = None
    try:
        kernel(*script.sizes.values(), *(held[tensor].array for tensor in (*script.arrays, *outputs)))
    except te.BoundsError as error:
        if expected is not None:
            raise Disagreement("a good index was reported", str(error)) from None
    except te.ShapeError as error:
        if script.from_template or not re.search("cannot run with .* the limit is", str(error)):
            raise
        return FINE[4]
    else:
        if expected is None:
            raise Disagreement("a bad index was not reported")
    for tensor, guarded in held.items():
        kept = tensor in script.arrays and tensor not in set(donations.values())
        if not guarded.is_intact() or (kept and guarded.array.tobytes() != script.arrays[tensor].tobytes()):
            raise Disagreement("stray write", f"in or around {tensor.name}")
    if expected is None:
        return FINE[1]
    for tensor, wanted in zip(outputs, expected, strict=True):
        if not _agrees(script, tensor, held[tensor].array, wanted):
            raise Disagreement("wrong result", f"{tensor.name} is\n{held[tensor].array}\nand not\n{wanted}")
    return FINE[0]


def _agrees(script, tensor, found, wanted):
    if tensor.dtype not in FLOATS:
        return np.array_equal(found, wanted)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    if np.array_equal(found, wanted, equal_nan=True) or script["exact"]:
        return np.array_equal(found, wanted, equal_nan=True)
    tolerance = _TOLERANCE[tensor.dtype] * max(_largest(wanted), 1)
    if np.allclose(found, wanted, rtol=0, atol=tolerance, equal_nan=True):
        return True
    # Where terms cancel, the reference's own rounding error shows how much to allow.
    with np.errstate(invalid="ignore"):
        own_error = _largest(evaluate(tensor, script.sizes | script.arrays, float64=True) - wanted)
    return np.allclose(found, wanted, rtol=0, atol=tolerance + 32 * own_error, equal_nan=True)


def _largest(values):
    return np.max(np.abs(values), initial=0, where=np.isfinite(values))
