"""Write a lowered function as Python-like text in which every name is unique."""

from __future__ import annotations

import collections
import keyword
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tedsl.ir.dtypes import BOOL, INDEX
from tedsl.ir.expr import TRUE, ZERO, Binary, Call, Cast, Const, Expr, Has, Load, Select
from tedsl.ir.fold import FUNCTIONS
from tedsl.ir.names import Names
from tedsl.ir.printer import Printer
from tedsl.ir.stmt import (
    THREAD_INDICES,
    Allocate,
    Barrier,
    Body,
    Buffer,
    Combine,
    For,
    Function,
    If,
    Instruction,
    Let,
    LoopKind,
    Prefetch,
    Report,
    Stmt,
    Store,
    expressions,
    statements,
)
from tedsl.ir.walk import loads, post_order

_RESERVED = (*keyword.kwlist, *(kind.value for kind in LoopKind), "allocate", "lanes", "load", "min", "max")
_MODES = {"stream": "streaming", "async": "asynchronous"}
_RESULTS = {"+": "added", "-": "difference", "*": "product", "/": "quotient"}
_RESULTS |= {"min": "least", "max": "greatest"}
_LONGEST_SHARED, _LONGEST = 24, 90
_LEAST_USES, _MOST_ALIASES = 3, 32


class Line(NamedTuple):
    text: str
    statement: Stmt | None


def listing(function: Function) -> list[Line]:
    """Return the lines of ``function``, each with the statement that it shows."""
    return _Lister().function(function)


class _Lister:
    def __init__(self) -> None:
        self.names = Names((*_RESERVED, *(name for name in FUNCTIONS if name != "negate")))
        self.lines: list[Line] = []
        self.aliases: dict[Expr, str] = {}
        """Names given on earlier lines, for values that have not changed since."""
        self.sources: dict[Expr, frozenset[Buffer]] = {}
        """The buffers that each of those values reads."""
        self.written: set[Buffer] = set()
        self.scalars: set[Buffer] = set()
        """Buffers of one element, which read as plain variables."""
        self.holders: dict[Expr, Buffer] = {}
        """For a reduction's result that is only copied into a scalar: that scalar, whose name it takes."""

    def name(self, named: Any) -> str:
        named = self.holders.get(named, named)
        wanted: str = named.name
        return wanted if THREAD_INDICES.get(wanted) is named else self.names.of(named, wanted)

    def function(self, function: Function) -> list[Line]:
        printer = self.printer()
        self.written = {each.buffer for each in statements(function.body) if isinstance(each, Store)}
        allocated = (each.buffer for each in statements(function.body) if isinstance(each, Allocate))
        self.scalars.update(buffer for buffer in allocated if not buffer.shape and buffer.scope != "shared")
        self.find_holders(list(statements(function.body)))
        for parameter in function.parameters:
            self.name(parameter)
        parameters = ", ".join(
            f"{self.name(each)}: {_type(each, printer) if isinstance(each, Buffer) else each.dtype}"
            for each in function.parameters
        )
        self.lines.append(Line(f"def {Names().fresh(function.name)}({parameters}):", None))
        for output, donor in function.overwrites:
            self.lines.append(Line(f"    assert {self.name(output)} is {self.name(donor)}", None))
        for condition in dict.fromkeys(each.condition for each in function.preconditions):
            self.lines.append(Line(f"    assert {printer.text(condition)}", None))
        for count, test in function.counts:
            axis = f"{self.name(count.axis)} in range({printer.text(count.axis.extent)})"
            self.lines.append(Line(f"    {self.name(count)} = sum({printer.text(test)} for {axis})", None))
        self.body(function.body, "    ")
        return self.lines

    def find_holders(self, run: Sequence[Stmt]) -> None:
        """Find each ``scalar = result`` that is the only assignment to one, and the only use of the other."""
        results = {result for each in run if isinstance(each, Combine) for result in each.results}
        free = (value.free for each in run for value in expressions(each))
        uses: collections.Counter[Expr] = collections.Counter(x for each in free for x in each)
        stores = [each for each in run if isinstance(each, Store) and each.buffer in self.scalars]
        writes = collections.Counter(each.buffer for each in stores)
        for each in stores:
            is_plain = each.mask is TRUE and each.mode != "add" and each.value in results
            if is_plain and uses[each.value] == writes[each.buffer] == 1:
                self.holders[each.value] = each.buffer

    def body(self, body: Body, indent: str, loop: For | None = None) -> None:
        if not body:
            self.lines.append(Line(indent + "pass", None))
        outer, self.aliases = self.aliases, dict(self.aliases)
        if loop:
            self.name_common_indices(loop, indent)
        inside = {statement: list(statements((statement,))) for statement in body}
        ahead = collections.Counter(node for each in inside.values() for node in _reading(each))
        nodes = post_order(value for statement in body for value in expressions(statement))
        users = collections.Counter(operand for node in nodes for operand in node.operands)
        for statement in body:
            printer = self.name_long_parts(statement, indent, ahead, users)
            ahead.subtract(_reading(inside[statement]))
            if isinstance(statement, Allocate) and statement.buffer in self.scalars:
                continue
            if isinstance(statement, Store) and statement.value in self.holders:
                continue
            self.lines.append(Line(indent + self.header(statement, printer), statement))
            self.forget_changed(inside[statement])
            if isinstance(statement, For | If):
                self.body(statement.body, indent + "    ", statement if isinstance(statement, For) else None)
            if isinstance(statement, If) and statement.otherwise:
                self.lines.append(Line(indent + "else:", statement))
                self.body(statement.otherwise, indent + "    ")
        self.aliases = outer

    def forget_changed(self, run: Sequence[Stmt]) -> None:
        """Drop the names of values that read what ``run`` may write."""
        changed = {each.buffer for each in run if isinstance(each, Store)}
        if any(isinstance(each, Barrier | Instruction) for each in run):
            changed = self.written
        for node in [node for node in self.aliases if not changed.isdisjoint(self.sources.get(node, ()))]:
            del self.aliases[node]

    def printer(self) -> Printer:
        printer = Printer(self.name, self.scalars)
        for node, name in self.aliases.items():
            printer.rename(node, name)
        return printer

    def name_common_indices(self, loop: For, indent: str) -> None:
        """Write ``i = i_outer * 8 + i_inner`` once, at the top of the loop that completes it."""
        inside = list(statements(loop.body))
        later = {each.variable for each in inside if isinstance(each, For | Let)}
        uses: collections.Counter[Expr] = collections.Counter()
        for statement in inside:
            accesses: list[Load | Store] = [statement] if isinstance(statement, Store) else []
            accesses += loads(expressions(statement))
            uses.update(index for access in accesses for index in access.indices)
            tests = (node for node in post_order(expressions(statement)) if node.dtype == BOOL)
            uses.update(side for test in tests for side in test.operands if side.dtype == INDEX)
        for index, count in uses.items():
            ready = loop.variable in index.free and later.isdisjoint(index.free)
            if count < 2 or not ready or not index.operands or index.has & Has.READ:
                continue
            text = self.printer().text(index)
            if count > _LEAST_USES or len(text) * (count - 1) > _LONGEST_SHARED * 3 // 2:
                name = self.names.fresh(loop.variable.name.partition(".")[0])
                self.lines.append(Line(f"{indent}{name} = {text}", None))
                self.aliases[index] = name

    def name_long_parts(
        self, statement: Stmt, indent: str, ahead: Mapping[Expr, int], users: Mapping[Expr, int]
    ) -> Printer:
        """Give repeated and long subexpressions lines of their own, so the text stays linear in size.

        ``ahead`` counts the statements that use each value, from this one to the end of its body.
        ``users`` counts the different expressions of that body that use it.
        """
        printer = self.printer()
        order = post_order(expressions(statement), lambda node: node not in self.aliases)
        # What later statements need only as part of something larger is named with that.
        with_user: dict[Expr, int] = {}
        for node in order:
            for operand in node.operands:
                with_user[operand] = max(with_user.get(operand, 1), ahead.get(node, 0))
        read: dict[Expr, frozenset[Buffer]] = {}
        for node in order:
            own = frozenset((node.buffer,) if isinstance(node, Load) else ())
            read[node] = own.union(*(read.get(each) or self.sources.get(each, ()) for each in node.operands))
            text = printer.text(node)
            again = users.get(node, 0) > 1 or ahead.get(node, 0) > with_user.get(node, 1)
            repeated = again and (node.has & Has.READ or len(text) > 2 * _LONGEST_SHARED)
            is_common = users.get(node, 0) >= _LEAST_USES and node.has & Has.READ and type(node) is not Load
            longest = 0 if is_common else _LONGEST_SHARED if repeated else _LONGEST
            if node in with_user and len(text) > longest and node.operands:
                sources = read[node]
                name = self.names.fresh(_suggested_name(node, sources))
                self.lines.append(Line(f"{indent}{name} = {text}", statement))
                printer.rename(node, name)
                if len(self.aliases) < _MOST_ALIASES:
                    self.aliases[node], self.sources[node] = name, sources
        return printer

    def header(self, statement: Stmt, printer: Printer) -> str:
        text = printer.text
        match statement:
            case For(intrinsic=str(intrinsic)):
                return f'with intrinsic("{intrinsic}"):'
            case For(variable, begin, end, _, kind, thread):
                bounds = printer.listed((end,) if begin is ZERO else (begin, end))
                binding = f', "{thread}"' if thread else ""
                return f"for {self.name(variable)} in {kind.value}({bounds}{binding}):"
            case If(condition):
                return f"if {text(condition)}:"
            case Store(buffer, indices, value, mask, mode):
                right = f"{_MODES[mode]}({text(value)})" if mode in _MODES else text(value)
                left = printer.element(buffer, indices)
                if mode in ("max", "min"):
                    right = f"{mode}({left}, {right})"
                elif buffer in self.scalars and isinstance(value, Const) and buffer.dtype == "float64":
                    right = f"float64({right})"
                line = f"{left} {'+=' if mode == 'add' else '='} {right}"
                return line if mask is TRUE else f"where {text(mask)}: {line}"
            case Let(variable, value):
                return f"{self.name(variable)} = {text(value)}"
            case Allocate(buffer, _, stages):
                scope = "" if buffer.scope == "global" else f', "{buffer.scope}"'
                copies = f", stages={stages}" if stages > 1 else ""
                return f"{self.name(buffer)} = allocate({_type(buffer, printer)}{scope}{copies})"
            case Combine(reducer, results, values, threads):
                across = ", ".join((["lanes"] if values[0].lanes > results[0].lanes else []) + list(threads))
                call = f"reduce_{Names().fresh(reducer.name)}({printer.listed(values)}, across=[{across}])"
                return f"{printer.listed(results)} = {call}"
            case Report(failed, _, index, extent):
                return f"if {text(failed)}: report_bad_index({printer.listed((index, extent))})"
            case Prefetch(buffer, indices):
                return f"prefetch({printer.element(buffer, indices)})"
            case Instruction(function, operands):
                return f"{function}({printer.listed(operands)})"
            case Barrier(level):
                return f'barrier("{level}")'


def _reading(run: Sequence[Stmt]) -> Iterator[Expr]:
    """Yield each value that reads memory, once for every statement that evaluates it."""
    for statement in run:
        yield from post_order(expressions(statement), lambda node: node.has & Has.READ)


def _suggested_name(node: Expr, sources: frozenset[Buffer]) -> str:
    """Name an element or an index after its tensor, and any other value after what computes it."""
    if node.dtype == BOOL:
        return "mask" if node.lanes > 1 else "test"
    if node.dtype == INDEX:
        arrays = [buffer for buffer in sources if buffer.shape]
        return f"{arrays[0].name}.index" if len(arrays) == 1 else "index"
    match node:
        case Load(buffer):
            return f"{buffer.name}.value"
        case Cast(_, operand) | Call("negate", (operand,)):
            return _suggested_name(operand, sources)
        case Binary(operator) if operator in _RESULTS:
            return _RESULTS[operator]
        case Call(function):
            return f"{function}.value"
    return "chosen" if isinstance(node, Select) else "term"


def _type(buffer: Buffer, printer: Printer) -> str:
    shape: Sequence[Expr] = buffer.shape
    return f"{buffer.dtype}[{printer.listed(shape) or '()'}]"
