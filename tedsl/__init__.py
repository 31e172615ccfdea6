"""Write the math of a loss once; get fused, verified CPU and GPU kernels with its gradient."""

from __future__ import annotations

import importlib
from typing import Any

from tedsl import ops
from tedsl._version import VERSION as __version__
from tedsl.autodiff import checkpoint, custom_gradient, grad, gradient, stop_gradient, value_and_grad
from tedsl.errors import (
    BoundsError,
    DTypeError,
    ScheduleError,
    ShapeError,
    TargetError,
    TedslError,
    VerificationError,
)
from tedsl.ir.expr import Expr
from tedsl.lang import tag
from tedsl.lang.compute import compute
from tedsl.lang.declare import const, max_value, min_value, placeholder, reduce_axis, size_var, var
from tedsl.lang.extern import call_extern, extern
from tedsl.lang.functions import (
    abs,
    acos,
    acosh,
    all,
    any,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    copysign,
    cos,
    cosh,
    digamma,
    erf,
    erfc,
    erfcx,
    erfinv,
    exp,
    exp2,
    expm1,
    floor,
    floordiv,
    floormod,
    fmod,
    i0e,
    i1e,
    if_then_else,
    indexdiv,
    indexmod,
    isfinite,
    isinf,
    isnan,
    lgamma,
    log,
    log1p,
    log2,
    log10,
    log_ndtr,
    maximum,
    minimum,
    ndtr,
    nearbyint,
    popcount,
    power,
    round,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)  # fmt: skip
from tedsl.lang.graph import dataflow_graph
from tedsl.lang.recurrence import recurrence
from tedsl.lang.reducers import comm_reducer, max, min, prod, sum
from tedsl.lang.scan import scan
from tedsl.lang.tag import tag_scope
from tedsl.lang.tensor import Tensor

# Loaded on first use, so that a program whose kernels are cached never imports the compiler.
_LAZY = {
    "auto_schedule": "tedsl.driver.scheduling",
    "build": "tedsl.driver.build",
    "lower": "tedsl.driver.build",
    "verify": "tedsl.driver.build",
    "Finding": "tedsl.codegen.verify",
    "jit": "tedsl.driver.jit",
    "Kernel": "tedsl.runtime.kernel",
    "load": "tedsl.runtime.loading",
    "get_num_threads": "tedsl.runtime.cpu.threads",
    "set_num_threads": "tedsl.runtime.cpu.threads",
    "synchronize": "tedsl.runtime.cuda",
    "use_stream": "tedsl.runtime.cuda",
    "create_schedule": "tedsl.schedules.schedule",
    "Schedule": "tedsl.schedules.schedule",
    "Stage": "tedsl.schedules.stage",
    "Target": "tedsl.target",
    "parse_target": "tedsl.target",
    "Trace": "tedsl.schedules.schedule",
    "PlacementWarning": "tedsl.codegen.lower.freeze",
    "register_template": "tedsl.schedules.templates.registry",
    "decl_tensor_intrin": "tedsl.schedules.declared",
    "thread_axis": "tedsl.schedules.threads",
    "tune": "tedsl.tuning.tuner",
    "Tuning": "tedsl.tuning.result",
    "template": "tedsl.tuning.templates",
    "Knobs": "tedsl.tuning.templates",
}
_SUBMODULES = ("nn", "onnx", "report", "testing", "torch")

__all__ = [
    "__version__", "nn", "ops",
    "BoundsError", "DTypeError", "ScheduleError", "ShapeError", "TargetError", "TedslError",
    "VerificationError",
    "Expr", "Tensor", "compute", "const", "dataflow_graph", "max_value", "min_value", "placeholder",
    "recurrence", "reduce_axis", "scan", "size_var", "tag", "tag_scope", "var",
    "call_extern", "extern",
    "checkpoint", "custom_gradient", "grad", "gradient", "stop_gradient", "value_and_grad",
    "comm_reducer", "max", "min", "prod", "sum",
    "abs", "acos", "acosh", "all", "any", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "copysign",
    "cos", "cosh", "erf", "exp", "exp2", "expm1", "floor", "floordiv", "floormod", "fmod", "if_then_else",
    "isfinite", "isinf", "isnan", "log", "log1p", "log2", "log10", "maximum", "minimum", "power", "round",
    "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
    "digamma", "erfc", "erfcx", "erfinv", "i0e", "i1e", "lgamma", "log_ndtr", "ndtr",
    "indexdiv", "indexmod", "nearbyint", "popcount", "truncdiv", "truncmod",
]  # fmt: skip
__all__ += _LAZY


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"tedsl.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'tedsl' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    # help() and inspect fetch every listed name, and the bridges need packages that may be missing.
    return [*__all__, *(name for name in _SUBMODULES if name not in ("nn", "onnx", "torch"))]
