"""A trace as text: reading its JSON, which may come from anywhere, and writing it as Python."""

from __future__ import annotations

import json
import keyword
from collections.abc import Sequence
from typing import Any, NoReturn

from tedsl.errors import ScheduleError
from tedsl.ir.names import Names

FORMAT = "tedsl-trace"
VERSION = 1
MOST_BYTES = 16 * 2**20

_OF_SCHEDULES = frozenset({"cache_read", "cache_write", "pack", "rfactor", "rematerialize", "rewrite"})
_OF_STAGES = frozenset(
    {"split", "fuse", "reorder", "align", "parallel", "vectorize", "unroll", "bind", "prefetch", "stream"}
    | {"serial", "pragma", "tensorize", "compute_at", "compute_with", "compute_inline", "compute_root"}
    | {"set_scope", "set_store_predicate", "reorder_storage", "store_in", "storage_align", "double_buffer"}
)
_INFIX = frozenset({"+", "-", "*", "//", "%", "<", "<=", "==", "!=", "&", "|", "^", "<<", ">>"})
_FUNCTIONS = {"min": "te.minimum", "max": "te.maximum", "select": "te.if_then_else"}
_DEEPEST = 32


def _refuse(reason: str) -> NoReturn:
    raise ScheduleError(f"cannot read this trace: {reason}")


def parse(text: str | bytes) -> tuple[int, tuple[dict[str, Any], ...]]:
    """Return the stage count and the steps, having checked that they are nothing but primitive calls."""
    if len(text) > MOST_BYTES:
        _refuse(f"it is longer than the limit of {MOST_BYTES // 2**20} MiB")
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, parse_float=_number)
    except (ValueError, RecursionError) as error:
        _refuse(f"it is not JSON ({error}); save it again with trace.save")
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        _refuse(f'it lacks "format": "{FORMAT}"; save it again with trace.save')
    if not _is_count(data.get("version")):
        _refuse('it needs a whole number "version"')
    if data["version"] != VERSION:
        _refuse(f"it has version {data['version']}, and this tedsl reads version {VERSION}; upgrade tedsl")
    if not _is_count(data.get("stages")) or not isinstance(data.get("steps"), list):
        _refuse('it needs a number "stages" and a list "steps"')
    steps = data["steps"]
    for number, step in enumerate(steps):
        if not _is_step(step, steps, number):
            _refuse(f"step {number} is not a call of a primitive: {json.dumps(step)[:200]}")
    return data["stages"], tuple(steps)


def _number(text: str) -> int | float:
    """Some tools write every number with a point."""
    return int(value) if (value := float(text)).is_integer() else value


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_step(step: Any, steps: list[Any], number: int) -> bool:
    def is_argument(value: Any, depth: int = 0) -> bool:
        match value:
            case _ if depth > _DEEPEST:
                return False
            case list():
                return all(is_argument(each, depth + 1) for each in value)
            case {"step": earlier, "result": position}:
                known = _is_count(earlier) and earlier < number and _is_count(position)
                return known and position < len(steps[earlier].get("results", ()))
            case {"thread": tag}:
                return isinstance(tag, str)
            case {"size": position}:
                return _is_count(position)
            case {"operator": str(symbol), "operands": list(operands)}:
                known = symbol in _INFIX or symbol in _FUNCTIONS
                return known and len(operands) == 2 + (symbol == "select") and is_argument(operands, depth)
            case {"stage": _, "name": str(), **rest}:
                fields = {"output", "axis", "reduce_axis"}
                return (
                    _is_count(value["stage"]) and set(rest) <= fields and all(map(_is_count, rest.values()))
                )
        return value is None or isinstance(value, int | str)

    match step:
        case {"primitive": str(primitive), "stage": stage, "args": list(args), "kwargs": dict(kwargs)}:
            results = step.get("results", [])
            is_stage = isinstance(stage, dict) and set(stage) == {"stage", "name"} and is_argument(stage)
            return (
                (primitive in _OF_SCHEDULES if stage is None else is_stage and primitive in _OF_STAGES)
                and all(key.isascii() and key.isidentifier() and not keyword.iskeyword(key) for key in kwargs)
                and is_argument([*args, *kwargs.values()])
                and isinstance(results, list)
                and all(isinstance(name, str) for name in results)
            )
    return False


def as_python(steps: Sequence[dict[str, Any]]) -> str:
    """Return a script that makes the schedule ``s`` from ``outputs``, given ``import tedsl as te``."""
    names = Names((*keyword.kwlist, "s", "te", "outputs"))

    def text(value: Any, nested: bool = False) -> str:
        match value:
            case list():
                return f"[{', '.join(map(text, value))}]"
            case {"step": step, "result": position}:
                return names.of((step, position), steps[step]["results"][position])
            case {"thread": tag}:
                return f"te.thread_axis({json.dumps(tag)})"
            case {"size": position}:
                return f"s.sizes[{position}]"
            case {"operator": symbol, "operands": operands} if symbol in _INFIX:
                infix = f" {symbol} ".join(text(operand, nested=True) for operand in operands)
                return f"({infix})" if nested else infix
            case {"operator": symbol, "operands": operands}:
                return f"{_FUNCTIONS[symbol]}({', '.join(map(text, operands))})"
            case {"name": name}:
                stage = f"s[{json.dumps(name)}]"
                for attribute in "axis", "reduce_axis":
                    if attribute in value:
                        return f"{stage}.op.{attribute}[{value[attribute]}]"
                return f"{stage}.output({value['output'] or ''})" if "output" in value else stage
        return json.dumps(value) if isinstance(value, str) else repr(value)

    lines = ["s = te.create_schedule(outputs)"]
    for number, step in enumerate(steps):
        arguments = [
            *map(text, step["args"]),
            *(f"{key}={text(value)}" for key, value in step["kwargs"].items()),
        ]
        results = [
            names.of((number, position), name) for position, name in enumerate(step.get("results", ()))
        ]
        subject = "s" if step["stage"] is None else text(step["stage"])
        call = f"{subject}.{step['primitive']}({', '.join(arguments)})"
        lines.append(f"{', '.join(results)} = {call}" if results else call)
    return "\n".join(lines)
