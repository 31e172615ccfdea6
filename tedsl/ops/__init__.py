"""Operators on whole tensors, with NumPy's names and broadcasting and PyTorch's promotion."""

# ruff: noqa: I001  (the long lists of names are packed)
from tedsl.lang.functions import (
    abs, acos, acosh, asin, asinh, atan, atan2, atanh, ceil, copysign, cos, cosh, erf, exp, exp2, expm1,
    floor, fmod, isfinite, isinf, isnan, log, log1p, log2, log10, maximum, minimum, power, round, rsqrt,
    sigmoid, sin, sinh, sqrt, tan, tanh, trunc,
    digamma, erfc, erfcx, erfinv, i0e, i1e, lgamma, log_ndtr, ndtr, popcount,
)  # fmt: skip
from tedsl.lang.tensor import ARRAY_METHODS as _ARRAY_METHODS
from tedsl.ops._associative import associative_scan
from tedsl.ops._contractions import dot, einsum, matmul, outer
from tedsl.ops._creation import arange, array, eye, full, full_like, ones, ones_like, zeros, zeros_like
from tedsl.ops._cumulative import cummax, cumprod, cumsum, logcumsumexp
from tedsl.ops._differences import cdist, diff
from tedsl.ops._elementwise import (
    add, astype, bitwise_and, bitwise_or, bitwise_xor, clip, divide, equal, floor_divide, greater,
    greater_equal, invert, left_shift, less, less_equal, log_sigmoid, logaddexp, logical_and, logical_not,
    logical_or, logical_xor, multiply, negative, not_equal, reciprocal, relu, remainder, right_shift, sign,
    softplus, square, subtract, where, xlogy, gelu, logit, nan_to_num, polygamma, silu,
)  # fmt: skip
from tedsl.ops._gathers import diagonal, gather_nd, one_hot, sequence_mask, take, take_along_axis, tril, triu
from tedsl.ops._joining import concatenate, flip, pad, repeat, roll, split, stack, tile
from tedsl.ops._loops import fori_loop, scan
from tedsl.ops._methods import METHODS as _METHODS
from tedsl.ops._order import argsort, median, searchsorted, sort, top_k
from tedsl.ops._reductions import all, any, argmax, argmin, max, mean, min, norm, prod, std, sum, var
from tedsl.ops._scatters import (
    add_along_axis,
    bincount,
    put_along_axis,
    segment_max,
    segment_min,
    segment_sum,
)
from tedsl.ops._shapes import (
    broadcast_to, broadcast_to_like, collapse_sum_like, collapse_sum_to, copy, expand_dims, moveaxis,
    ravel, reshape, squeeze, swapaxes, transpose,
)  # fmt: skip
from tedsl.ops._softmax import log_softmax, logsumexp, softmax

_ARRAY_METHODS.update(_METHODS)

# NumPy's older spellings.
absolute, mod, rint = abs, remainder, round
arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh = acos, acosh, asin, asinh, atan, atan2, atanh

__all__ = [
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "mod", "fmod", "power", "negative",
    "square", "reciprocal", "abs", "absolute", "sign", "copysign", "maximum", "minimum", "clip", "where",
    "floor", "ceil", "trunc", "round", "rint", "astype",
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isfinite", "isinf", "isnan",
    "logical_and", "logical_or", "logical_xor", "logical_not",
    "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift",
    "exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "logaddexp", "xlogy", "sqrt", "rsqrt", "erf",
    "sigmoid", "log_sigmoid", "softplus", "relu", "gelu", "silu", "logit", "nan_to_num", "popcount",
    "erfc", "erfcx", "erfinv", "ndtr", "log_ndtr", "lgamma", "digamma", "polygamma", "i0e", "i1e",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh",
    "sum", "prod", "mean", "var", "std", "norm", "max", "min", "argmax", "argmin", "any", "all",
    "logsumexp", "softmax", "log_softmax", "cumsum", "cumprod",
    "broadcast_to", "broadcast_to_like", "collapse_sum_to", "collapse_sum_like", "reshape", "ravel",
    "transpose", "swapaxes", "moveaxis", "expand_dims", "squeeze", "copy",
    "concatenate", "stack", "split", "pad", "tile", "repeat", "flip", "roll",
    "array", "full", "zeros", "ones", "full_like", "zeros_like", "ones_like", "arange", "eye",
    "take", "take_along_axis", "gather_nd", "one_hot", "sequence_mask", "tril", "triu",
    "diagonal", "diff", "cdist", "sort", "argsort", "top_k", "median", "searchsorted",
    "segment_sum", "segment_max", "segment_min", "bincount", "put_along_axis", "add_along_axis",
    "matmul", "dot", "outer", "einsum",
    "scan", "fori_loop", "associative_scan", "cummax", "logcumsumexp",
]  # fmt: skip
