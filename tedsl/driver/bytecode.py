"""Find, in a function's bytecode, the access paths by which it reads what lies outside it.

An instruction that is not recognised ends a path, and the whole value at its end then counts as read. So
a new version of Python can make the answer coarser, but not wrong.
"""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOCALS = ("LOAD_FAST", "STORE_FAST_LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")
_IMPLIED = {
    "STORE_ATTR": "__setattr__",
    "DELETE_ATTR": "__delattr__",
    "STORE_SUBSCR": "__setitem__",
    "STORE_SLICE": "__setitem__",
    "DELETE_SUBSCR": "__delitem__",
}
CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
IN_PLACE = {
    "+=": "__iadd__", "-=": "__isub__", "*=": "__imul__", "/=": "__itruediv__",
    "|=": "__ior__", "&=": "__iand__",
}  # fmt: skip
_INSPECTING = ("MATCH_CLASS", "BUILD_SET", "SET_ADD", "FORMAT_", "CONVERT_VALUE", "CHECK_EXC_MATCH")


class Step(NamedTuple):
    kind: Literal["attribute", "item"]
    key: Any


class Path(NamedTuple):
    """Such as ``self.config["scale"]``. For an import, ``name`` is the module's, with any leading dots."""

    scope: Literal["global", "local", "import"]
    name: str
    steps: tuple[Step, ...] = ()


class Reads(NamedTuple):
    paths: tuple[Path, ...]
    attributes: frozenset[str]
    """The names that may be looked up on an object that no path is known to lead to."""
    inspects: bool
    """Whether the code may hash, format or classify a value, or catch an error, and carry on."""
    has_effects: bool
    """Whether it may assign to something that outlives the call."""


@functools.lru_cache(maxsize=4096)
def reads_of(code: types.CodeType) -> Reads:
    """Return what ``code``, and the functions that are defined inside it, may read."""
    instructions = [
        each for each in dis.get_instructions(code) if each.is_jump_target or each.opname not in _PADDING
    ]
    paths: list[Path] = []
    attributes: set[str] = set()
    inspects = False
    has_effects = any(_stores_outside(code, instructions, each) for each in instructions)
    position = 0
    while position < len(instructions):
        inspects = inspects or _inspects(instructions, position)
        found, end = _paths_at(instructions, position)
        paths += found
        attributes.update(_attributes_at(instructions, position))
        for path in found:
            if path.scope == "local":  # The variable may hold another object than it seems to.
                attributes.update(step.key for step in path.steps if step.kind == "attribute")
        inspects = inspects or any(_inspects(instructions, each) for each in range(position + 1, end))
        position = end
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = reads_of(constant)
            paths += inner.paths
            attributes |= inner.attributes
            inspects |= inner.inspects
    return Reads(tuple(dict.fromkeys(paths)), frozenset(attributes), inspects, has_effects)


def _stores_outside(
    code: types.CodeType, instructions: Sequence[dis.Instruction], store: dis.Instruction
) -> bool:
    if store.opname in ("STORE_GLOBAL", "STORE_DEREF"):
        return store.opname == "STORE_GLOBAL" or store.argval in code.co_freevars
    if store.opname not in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE") or code.co_name in CONSTRUCTORS:
        return False
    # The variable at the root of the target begins where the target does.
    for root, following in itertools.pairwise(instructions):
        if root.opname.startswith((*_GLOBALS, *_LOCALS)) and _start(root) == _start(store):
            is_attribute = store.opname == "STORE_ATTR" or following.opname in _ATTRIBUTES
            parameters = code.co_varnames[: code.co_argcount] if is_attribute else ()
            return root.opname in _GLOBALS or root.argval in (*code.co_freevars, *parameters)
    return store.opname == "STORE_ATTR"


def _start(instruction: dis.Instruction) -> Any:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


def _paths_at(instructions: Sequence[dis.Instruction], start: int) -> tuple[list[Path], int]:
    """Return the paths that begin at ``start``, and where the next may begin."""
    first = instructions[start]
    if first.opname == "IMPORT_NAME":
        level = instructions[start - 2].argval  # The names to import come between.
        return [Path("import", "." * level + first.argval)], start + 1
    if not first.opname.startswith((*_GLOBALS, *_LOCALS)):
        return [], start + 1
    if first.opname in _GLOBALS and first.argval in ("getattr", "hasattr"):
        paths, end = _paths_at(instructions, start + 1)
        match [each.opname for each in instructions[end : end + 3]]:
            case ["LOAD_CONST", "CALL", *_] | [
                "LOAD_CONST",
                "LOAD_CONST" | "LOAD_SMALL_INT" | "LOAD_COMMON_CONSTANT",
                "CALL",
            ]:
                if len(paths) == 1 and type(name := instructions[end].argval) is str:
                    return [paths[0]._replace(steps=(*paths[0].steps, Step("attribute", name)))], end + 1
    steps, end = [], start + 1
    while end + 1 < len(instructions):
        this, following = instructions[end : end + 2]
        if this.is_jump_target:
            break  # As in `(a or b).scale`, the step may be taken from another value.
        if this.opname in _ATTRIBUTES:
            steps.append(Step("attribute", this.argval))
            end += 1
        elif this.opname in _CONSTANTS and type(this.argval) in (str, int) and _is_subscript(following):
            steps.append(Step("item", this.argval))
            end += 2
        else:
            break
    # One instruction may load two variables.
    *others, name = first.argval if isinstance(first.argval, tuple) else (first.argval,)
    own = Path("global" if first.opname in _GLOBALS else "local", name, tuple(steps))
    return [*(Path("local", each) for each in others), own], end


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (
        instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"
    )


def _attributes_at(instructions: Sequence[dis.Instruction], position: int) -> Iterator[str]:
    instruction = instructions[position]
    if instruction.opname in (*_ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
        yield instruction.argval
    elif instruction.opname in _IMPLIED:
        yield _IMPLIED[instruction.opname]
    elif instruction.opname == "BINARY_OP" and instruction.argrepr in IN_PLACE:
        yield IN_PLACE[instruction.argrepr]
    elif instruction.opname == "MATCH_CLASS":
        yield from ("__match_args__", *instructions[position - 1].argval)
    elif instruction.opname == "LOAD_CONST" and type(text := instruction.argval) is str and "{" in text:
        # `str.format` reads the attributes that its fields name.
        for field in text.split("{")[1:]:
            yield from field.partition("}")[0].partition(":")[0].partition("!")[0].split(".")[1:]


def _inspects(instructions: Sequence[dis.Instruction], position: int) -> bool:
    this = instructions[position]
    if this.opname == "IS_OP":
        return any(type(each.argval) is bool for each in instructions[max(position - 2, 0) : position])
    if this.opname == "CONTAINS_OP":  # A tuple compares, which a symbol notices. A set only hashes.
        return type(instructions[position - 1].argval) is not tuple
    if this.opname in _ATTRIBUTES and this.argval in ("get", "pop", "setdefault"):
        return instructions[position + 1].opname not in _CONSTANTS
    if this.opname in _ATTRIBUTES:
        return this.argval in ("format", "__class__", "__hash__", "__repr__", "__str__")
    if this.opname in _GLOBALS:
        return this.argval in ("getattr", "hasattr")
    if this.opname == "PUSH_EXC_INFO":  # Unless it is for a `with`, this is the start of an `except`.
        return instructions[position + 1].opname != "WITH_EXCEPT_START"
    return this.opname.startswith(_INSPECTING) and not _leads_to_raise(instructions, position)


def _leads_to_raise(instructions: Sequence[dis.Instruction], position: int) -> bool:
    """Whether the value is only for the message of an error."""
    for each in instructions[position:]:
        if "JUMP" in each.opname or each.opname.startswith(("RETURN", "RAISE", "YIELD")):
            return each.opname == "RAISE_VARARGS"
    return False
