"""A kernel's signature in C, for the headers and launchers that ``export`` writes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tedsl.ir.signature import ERROR_WORDS, Parameter, Signature, Size
from tedsl.runtime.arguments import format_size, is_array_parameter

_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}
_OPERATORS = {"and": "&&", "or": "||"}
_FUNCTIONS = {"//": "tedsl_divide", "%": "tedsl_modulo", "min": "tedsl_min", "max": "tedsl_max"}

COMMON_DECLARATIONS = f"""\
#ifndef TEDSL_COMMON_V1
#define TEDSL_COMMON_V1
/* After a bad index: the index, the extent it missed, and its position in its own array. */
typedef struct {{ int64_t site, index, extent, position[{ERROR_WORDS - 3}]; }} tedsl_error;

static inline int64_t tedsl_min(int64_t a, int64_t b) {{ return a < b ? a : b; }}
static inline int64_t tedsl_max(int64_t a, int64_t b) {{ return a > b ? a : b; }}
static inline int64_t tedsl_divide(int64_t a, int64_t b) {{
    return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}}
static inline int64_t tedsl_modulo(int64_t a, int64_t b) {{ return b ? a - tedsl_divide(a, b) * b : 0; }}
static inline int64_t tedsl_bits(double value) {{
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}}
#endif"""
"""It needs ``stdint.h`` and ``string.h``."""


class CInterface(NamedTuple):
    names: list[str]
    """One for each parameter."""
    sizes: list[str]
    """One for each size variable."""
    declarations: list[str]
    """The parameters, then the sizes that no parameter gives."""
    slots: list[str]
    """An ``int64_t`` expression for each parameter, then for each size."""
    conditions: list[str]
    """What must hold before the kernel may run."""
    descriptions: list[str]
    """A line of a comment for each array."""


def c_interface(signature: Signature) -> CInterface:
    parameters = signature.parameters
    # The numbers keep names apart from each other, and from every keyword and macro.
    names = [f"{c_identifier(parameter.name)}_{k}" for k, parameter in enumerate(parameters)]
    given = {p.shape[0]: name for p, name in zip(parameters, names, strict=True) if p.role == "size"}
    sizes = [
        given.get(("size", k), f"{c_identifier(name)}_{len(names) + k}")
        for k, name in enumerate(signature.sizes)
    ]
    declarations = [_declaration(*each) for each in zip(parameters, names, strict=True)]
    declarations += [f"int64_t {name}" for name in sizes if name not in names]
    slots = [_slot(*each) for each in zip(parameters, names, strict=True)] + sizes

    descriptions = []
    conditions = [f"{name} >= 0" for name in sizes]
    conditions += [c_expression(requirement.condition, sizes) for requirement in signature.requirements]
    for parameter, name in zip(parameters, names, strict=True):
        if is_array_parameter(parameter):
            extents = ", ".join(format_size(size, sizes) for size in parameter.shape)
            descriptions.append(f"   {name}: {parameter.role}, {parameter.dtype}[{extents}]")
        if parameter.overwrites is not None:
            descriptions[-1] += f"; must be {names[parameter.overwrites]}, which it overwrites"
            conditions.append(f"(const void *){name} == (const void *){names[parameter.overwrites]}")
    return CInterface(names, sizes, declarations, slots, conditions, descriptions)


def c_identifier(text: str) -> str:
    word = "_".join(re.findall("[A-Za-z0-9]+", text))
    return word if word[:1].isalpha() else f"v{word}"


def c_expression(size: Size, sizes: Sequence[str]) -> str:
    if isinstance(size, int):
        return f"INT64_C({int(size)})"
    if size[0] == "size":
        return sizes[size[1]]
    operands = [c_expression(operand, sizes) for operand in size[1:]]
    if size[0] == "not":
        return f"(!{operands[0]})"
    if size[0] == "select":
        return "({} ? {} : {})".format(*operands)
    if size[0] in _FUNCTIONS:
        return f"{_FUNCTIONS[size[0]]}({', '.join(operands)})"
    return f"({f' {_OPERATORS.get(size[0], size[0])} '.join(operands)})"


def _declaration(parameter: Parameter, name: str) -> str:
    if not is_array_parameter(parameter):
        return f"{'double' if 'float' in parameter.dtype else 'int64_t'} {name}"
    element = _TYPES.get(parameter.dtype, f"{parameter.dtype.replace('bool', 'uint8')}_t")
    return f"{'const ' if parameter.role == 'input' else ''}{element} *{name}"


def _slot(parameter: Parameter, name: str) -> str:
    if is_array_parameter(parameter):
        return f"(int64_t)(intptr_t){name}"
    return f"tedsl_bits({name})" if "float" in parameter.dtype else name
