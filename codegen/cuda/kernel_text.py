"""Write the statements of one ``__global__`` function."""

from __future__ import annotations

import collections

from tedsl.codegen.cuda.expression_text import ExpressionText, is_scalar
from tedsl.codegen.cuda.foreign_text import definition, namespace_of
from tedsl.codegen.cuda.operators import Operators
from tedsl.codegen.cuda.prelude import MEMORY_TYPES, VALUE_TYPES
from tedsl.codegen.cuda.program import ALIGNMENT
from tedsl.codegen.cuda.terms import CHOICE, Term, index_type
from tedsl.codegen.lower.signature import Interface
from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.dtypes import FLOATS, HALVES, INDEX, byte_size
from tedsl.ir.expr import TRUE, Binary, Expr, Has, Lanes, Load, Role, Var
from tedsl.ir.names import Names
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Barrier,
    Body,
    Buffer,
    For,
    If,
    Instruction,
    Let,
    LoopKind,
    Origin,
    Prefetch,
    Report,
    Stmt,
    Store,
    expressions,
    guarded,
    statements,
)
from tedsl.ir.walk import post_order, rewrite

_MOVERS = {16: "uint4", 8: "uint2", 4: "unsigned", 2: "unsigned short"}
_FLOAT_MOVERS = {16: "float4", 8: "float2"}


class KernelText(ExpressionText):
    """The body that the late passes leave, line by line. ``error_slot`` is a name once a line uses it."""

    def __init__(self, body: Body, interface: Interface, operators: Operators) -> None:
        super().__init__(operators)
        self.interface = interface
        self.error_slot = ""
        self._origin: Origin | None = None
        self._unrolled: set[Expr] = set()
        self._moved = {
            buffer
            for each in statements(body)
            if isinstance(each, Store) and isinstance(each.value, Load) and each.value.lanes > 1
            for buffer in (each.buffer, each.value.buffer)
        }

    def name_invariants(self, body: Body) -> None:
        """Name the quotients and remainders of a thread's indices that several statements use."""
        counts = collections.Counter(
            node
            for statement in statements(body)
            for node in post_order(expressions(statement))
            if isinstance(node, Binary) and node.operator in ("//", "%") and not node.has & Has.READ
        )
        for node, count in counts.items():
            fixed = all(each in self.known or each.role is Role.SIZE for each in node.free)
            if count > 2 and fixed and node.lanes == 1 and node not in self.known:
                self.define(node, "quotient" if node.operator == "//" else "remainder", self.term(node))

    def body(self, body: Body) -> None:
        for statement in body:
            self._announce(statement)
            match statement:
                case For():
                    self._loop(statement)
                case If(condition, inner, otherwise):
                    with self.block(f"if ({self.term(condition).text})"):
                        self.body(inner)
                    if otherwise:
                        self.lines.pop()
                        with self.block("} else"):
                            self.body(otherwise)
                case Store(mask=mask) if mask is not TRUE:
                    with self.block(f"if ({self.term(mask).text})"):
                        self._store(statement)
                case Store():
                    self._store(statement)
                case Let(variable, value):
                    self.define(variable, variable.name, self.term(value))
                case Allocate(buffer) if buffer.scope == "local" and self.first_in_scope(buffer):
                    self.line(f"{self.declaration(buffer)};")
                case Report():
                    self._report(statement)
                case Instruction():
                    self._instruction(statement)
                case Prefetch(buffer, indices) if buffer.scope == "global":
                    pairs = zip(indices, buffer.shape, strict=True)
                    inside = fold.conjunction((index >= 0) & (index < extent) for index, extent in pairs)
                    hint = Instruction("prefetch", (Load(buffer, indices, TRUE),))
                    self.body(guarded(simplify(inside, self.facts), (hint,)))
                case Barrier(level):
                    wait = self.operators.call("__syncthreads" if level == "block" else "cluster_sync")
                    self.line(f"{wait};")

    def declaration(self, buffer: Buffer) -> str:
        aligned = buffer in self._moved or buffer.scope == "shared"
        length = "" if is_scalar(buffer) else f"[{max(int(simplify(fold.product(buffer.shape))), 1)}]"
        return (
            f"{f'__align__({ALIGNMENT}) ' * aligned}{MEMORY_TYPES[buffer.dtype]} {self.name(buffer)}{length}"
        )

    def _announce(self, statement: Stmt) -> None:
        origin = getattr(statement, "origin", None)
        if origin and origin != self._origin and not isinstance(statement, Allocate):
            self._origin = origin
            self.line(f"// stage {origin.stage}: {Names().fresh(origin.name)}")

    def _loop(self, loop: For) -> None:
        begin, end = self.terms((loop.begin, loop.end))
        axis, *parts = loop.variable.name.split(".")
        wanted = f"{axis}.{parts[-1]}" if parts else axis
        if not end.text.isdigit() and not end.text.isidentifier():
            end = self.define(Var("end"), f"{wanted}.end", end)
        ctype = index_type(begin.low, max(begin.high, end.high))
        if loop.kind is LoopKind.UNROLLED:
            self.line("#pragma unroll")
            self._unrolled.add(loop.variable)
        with self.scope():
            name = self.scoped_name(wanted)
            with self.block(f"for ({ctype} {name} = {begin.text}; {name} < {end.text}; ++{name})"):
                self.known[loop.variable] = Term(
                    name, ctype, low=begin.low, high=max(end.high - 1, begin.low)
                )
                self.facts = self.facts.within(loop.variable, loop.begin, loop.end)
                self.body(loop.body)

    def _store(self, store: Store) -> None:
        buffer, value = store.buffer, store.value
        if isinstance(value, Load) and value.lanes > 1:
            return self._move(store, value)
        place = self.offset(buffer, store.indices)
        if isinstance(value, Load) and value.dtype == buffer.dtype in HALVES:
            to, origin, mask = self.terms((place, self.offset(value.buffer, value.indices), value.mask))
            bits = self.element(value.buffer, origin)
            bits = bits if value.mask is TRUE else f"{mask.within(CHOICE + 1)} ? {bits} : 0"
            return self.line(f"{self.element(buffer, to)} = {bits};")
        offset, term = self.terms((place, value))
        element = self.element(buffer, offset)
        text = self.operators.call(f"to_{buffer.dtype}", term) if buffer.dtype in HALVES else term.text
        if store.mode == "add" and buffer.dtype == INDEX:
            self.line(f"atomicAdd((unsigned long long*)&{element}, {term.to('unsigned long long').text});")
        elif store.mode == "add":
            self.line(f"atomicAdd(&{element}, {text});")
        elif store.operator:
            name = f"atomic_{store.mode}imum" if buffer.dtype in FLOATS else f"atomic{store.mode.title()}"
            self.line(f"{self.operators.call(name, f'&{element}', term.to(MEMORY_TYPES[buffer.dtype]))};")
        elif is_scalar(buffer) and self.lines and self.lines[-1].strip() == f"{self.declaration(buffer)};":
            self.lines[-1] = f"{self.lines[-1][:-1]} = {text};"
        else:
            self.line(f"{element} = {text};")

    def _move(self, store: Store, source: Load) -> None:
        """Copy consecutive elements in the widest pieces there are."""
        size = byte_size(source.dtype)
        width = min(source.lanes * size, ALIGNMENT)
        mover = (_FLOAT_MOVERS if source.dtype == "float32" else _MOVERS)[width]
        offsets = self.offset(store.buffer, store.indices), self.offset(source.buffer, source.indices)
        for lane in range(0, source.lanes, width // size):
            first: dict[Expr, Expr] = {Lanes(source.lanes): fold.index(lane)}
            to, origin = self.terms([simplify(rewrite(each, done=first), self.facts) for each in offsets])
            address = f"({mover}*)&{self.element(store.buffer, to)}"
            value = f"*(const {mover}*)&{self.element(source.buffer, origin)}"
            streams = store.mode == "stream" and store.buffer.scope == "global"
            self.line(f"__stcs({address}, {value});" if streams else f"*{address} = {value};")

    def _instruction(self, instruction: Instruction) -> None:
        arguments = [
            self._address(each) if isinstance(each, Load) else self.term(each)
            for each in instruction.operands
        ]
        function = instruction.function
        if callee := instruction.callee:
            function, self.operators.generated[namespace_of(callee)] = callee.symbol, definition(callee)
            # A literal's own type may be narrower, and choose another overload or instance.
            arguments = [
                each if isinstance(each, str) else f"({VALUE_TYPES[operand.dtype]})({each.text})"
                for each, operand in zip(arguments, instruction.operands, strict=True)
            ]
        self.line(f"{self.operators.call(function, *arguments)};")

    def _address(self, element: Load) -> str:
        """Add to a global pointer what unrolling makes constant, so that the copies share its registers."""
        offset = self.offset(element.buffer, element.indices)
        terms = poly.to_polynomial(offset) if element.buffer.scope == "global" else {}
        steps: poly.Polynomial = {
            atoms: scale for atoms, scale in terms.items() if len(atoms) == 1 and atoms[0] in self._unrolled
        }
        if not steps:
            return f"&{self.element(element.buffer, self.term(offset))}"
        start, step = self.terms((poly.to_expr(poly.add(terms, steps, -1)), poly.to_expr(steps)))
        return f"&{self.element(element.buffer, start)} + {step.text}"

    def _report(self, report: Report) -> None:
        slot = self.error_slot = self.error_slot or self.names.fresh("error")
        claim = self.operators.call("claim_error", slot, str(self.interface.site_number(report)))
        failed = "" if report.failed is TRUE else f"{self.term(report.failed).within(2)} && "
        with self.block(f"if ({failed}{claim})"):
            for word, term in enumerate(self.terms((report.index, report.extent, *report.position)), 1):
                self.line(f"{slot}[{word}] = {term.text};")
