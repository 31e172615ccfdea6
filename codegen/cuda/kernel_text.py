"""Write the body of one ``__global__`` function."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence

from tedsl.codegen.cuda.operators import Operators
from tedsl.codegen.cuda.prelude import MEMORY_TYPES, VALUE_TYPES, CudaNames
from tedsl.codegen.cuda.program import ALIGNMENT
from tedsl.codegen.cuda.shared_memory import Peers
from tedsl.codegen.cuda.terms import CHOICE, LONG, PREFIX, Term, index_type, literal, unknown
from tedsl.codegen.signature import Interface
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, HALVES, INDEX, byte_size
from tedsl.ir.expr import ONE, TRUE, ZERO, Call, Const, Expr, Has, Lanes, Load, Role, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Barrier,
    Body,
    Buffer,
    For,
    If,
    Let,
    LoopKind,
    Report,
    Stmt,
    Store,
    statements,
)
from tedsl.ir.walk import post_order, rewrite, rewrite_all

_LONGEST_TERM = 72
_LARGEST_SIZE = 2**62
_MOVERS = {16: "uint4", 8: "uint2", 4: "unsigned", 2: "unsigned short"}
_FLOAT_MOVERS = {16: "float4", 8: "float2"}


class KernelText:
    """``needed`` collects the buffers and variables that the text takes from outside."""

    def __init__(self, body: Body, interface: Interface, operators: Operators) -> None:
        self.interface, self.operators = interface, operators
        self.names = CudaNames()
        self.lines: list[str] = []
        self.needed: dict[Buffer | Var, None] = {}
        self.error_slot = ""
        self.facts = Facts()
        self.known: dict[Expr, Term] = {}
        self.depth = 1
        self.declared: set[Buffer] = set()
        self.moved = {
            buffer
            for each in statements(body)
            if isinstance(each, Store) and isinstance(each.value, Load) and each.value.lanes > 1
            for buffer in (each.buffer, each.value.buffer)
        }

    def name(self, item: Buffer | Var) -> str:
        return self.names.of(item, item.name)

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def define(self, variable: Expr, name: str, value: Term) -> Term:
        self.line(f"const {value.ctype} {name} = {value.text};")
        self.known[variable] = Term(name, value.ctype, low=value.low, high=value.high, wild=value.wild)
        return self.known[variable]

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        outer = self.known, self.facts, self.declared
        self.known, self.declared = dict(self.known), set(self.declared)
        self.line(f"{opening} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")
        self.known, self.facts, self.declared = outer

    def body(self, body: Sequence[Stmt]) -> None:
        for statement in body:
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
                    self.define(variable, self.names.fresh(variable.name), self.term(value))
                case Allocate(buffer) if buffer.scope == "local" and buffer not in self.declared:
                    self.declared.add(buffer)
                    self.line(self.declaration(buffer))
                case Report():
                    self._report(statement)
                case Barrier(level):
                    self.line(
                        f"{self.operators.call('__syncthreads' if level == 'block' else 'cluster_sync')};"
                    )

    def declaration(self, buffer: Buffer) -> str:
        count = simplify(fold.product(buffer.shape))
        alignment = f"__align__({ALIGNMENT}) " if buffer in self.moved or buffer.scope == "shared" else ""
        length = "" if _is_scalar(buffer) else f"[{max(int(count), 1)}]"
        return f"{alignment}{MEMORY_TYPES[buffer.dtype]} {self.name(buffer)}{length};"

    def _loop(self, loop: For) -> None:
        begin, end = self.terms((loop.begin, loop.end))
        if simplify(loop.end - loop.begin) is ONE:
            self.known[loop.variable] = begin
            return self.body(loop.body)
        if not end.text.isdigit() and not end.text.isidentifier():
            end = self.define(Var("end"), self.names.fresh(f"{loop.variable.name}.end"), end)
        # Loops that follow one another can all have the name that the user gave.
        name = self._free_name(loop.variable.name)
        ctype = index_type(begin.low, max(begin.high, end.high))
        if loop.kind is LoopKind.UNROLLED:
            self.line("#pragma unroll")
        with self.block(f"for ({ctype} {name} = {begin.text}; {name} < {end.text}; ++{name})"):
            self.known[loop.variable] = Term(name, ctype, low=begin.low, high=max(end.high - 1, begin.low))
            self.facts = self.facts.within(loop.variable, loop.begin, loop.end)
            self.body(loop.body)

    def _free_name(self, wanted: str) -> str:
        visible = {term.text for term in self.known.values()}
        names = (self.names.of((wanted, number), wanted) for number in range(len(visible) + 1))
        return next(name for name in names if name not in visible)

    def _store(self, store: Store) -> None:
        buffer, value = store.buffer, store.value
        if isinstance(value, Load) and value.lanes > 1:
            return self._move(store, value)
        copies_bits = isinstance(value, Load) and value.dtype == buffer.dtype and value.mask is TRUE
        if isinstance(value, Load) and copies_bits and value.dtype in HALVES:
            to, origin = self.terms(
                (self._offset(buffer, store.indices), self._offset(value.buffer, value.indices))
            )
            return self.line(f"{self._element(buffer, to)} = {self._element(value.buffer, origin)};")
        offset, term = self.terms((self._offset(buffer, store.indices), value))
        element, call = self._element(buffer, offset), self.operators.call
        if store.mode != "add":
            self.line(
                f"{element} = {call(f'to_{buffer.dtype}', term) if buffer.dtype in HALVES else term.text};"
            )
        elif buffer.dtype == INDEX:
            self.line(f"atomicAdd((unsigned long long*)&{element}, {term.to('unsigned long long').text});")
        else:
            self.line(f"atomicAdd(&{element}, {term.text});")

    def _move(self, store: Store, source: Load) -> None:
        """Copy consecutive elements in the widest pieces there are."""
        size = byte_size(source.dtype)
        width = min(source.lanes * size, ALIGNMENT)
        mover = (_FLOAT_MOVERS if source.dtype == "float32" else _MOVERS)[width]
        offsets = self._offset(store.buffer, store.indices), self._offset(source.buffer, source.indices)
        for lane in range(0, source.lanes, width // size):
            first = {Lanes(source.lanes): fold.index(lane)}
            to, origin = self.terms(
                [simplify(rewrite(each, done=dict(first)), self.facts) for each in offsets]
            )
            address = f"({mover}*)&{self._element(store.buffer, to)}"
            value = f"*(const {mover}*)&{self._element(source.buffer, origin)}"
            streams = store.mode == "stream" and store.buffer.scope == "global"
            self.line(f"__stcs({address}, {value});" if streams else f"*{address} = {value};")

    def _report(self, report: Report) -> None:
        slot = self.error_slot = self.error_slot or self.names.fresh("error")
        failed = self.term(report.failed).within(2)
        claim = self.operators.call("claim_error", slot, str(self.interface.site_number(report)))
        with self.block(f"if ({failed} && {claim})"):
            for word, term in enumerate(self.terms((report.index, report.extent, *report.position)), 1):
                self.line(f"{slot}[{word}] = {term.text};")

    def _offset(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        return simplify(buffer.offset(indices), self.facts)

    def _element(self, buffer: Buffer, offset: Term) -> str:
        if buffer.scope == "global":
            self.needed[buffer] = None
        return self.name(buffer) if _is_scalar(buffer) else f"{self.name(buffer)}[{offset.text}]"

    def term(self, root: Expr) -> Term:
        return self.terms((root,))[0]

    def terms(self, roots: Sequence[Expr]) -> list[Term]:
        """Write ``roots``. What is long, or used twice, first gets a line and a name of its own."""
        roots = rewrite_all(roots, self._flattened, lambda node: node.has & Has.READ)
        nodes = post_order(roots, lambda node: node not in self.known)
        uses = collections.Counter((*roots, *(operand for node in nodes for operand in node.operands)))
        written: dict[Expr, Term] = {}
        for node in nodes:
            term = self._write(node, [written.get(each) or self.known[each] for each in node.operands])
            trivial = not node.operands or (len(term.text) < 16 and not node.has & (Has.READ | Has.CALL))
            trivial = trivial or term.text.isidentifier()
            is_long = len(term.text) > _LONGEST_TERM and all(node is not root for root in roots)
            if (uses[node] > 1 or is_long) and not trivial:
                term = self.define(node, self.names.fresh(_suggested_name(node)), term)
                if node.has & Has.READ:
                    del self.known[node]  # The next store may change it.
            written[node] = term
        return [written.get(root) or self.known[root] for root in roots]

    def _flattened(self, node: Expr) -> Expr | None:
        """Give a load one index, after the block's rank if it is in another block."""
        match node:
            case Load(Peers(own=own) as buffer, (rank, *indices), mask):
                return Load(buffer, (simplify(rank, self.facts), self._offset(own, indices)), mask)
            case Load(buffer, indices, mask):
                return Load(buffer, (self._offset(buffer, indices),), mask)
        return None

    def _write(self, node: Expr, operands: Sequence[Term]) -> Term:
        match node:
            case Const():
                return literal(node)
            case Var():
                return self._parameter(node)
            case Load(buffer, _, mask):
                if isinstance(buffer, Peers):
                    text = f"{self.operators.call('in_block', self.name(buffer.own), operands[0])}[{operands[1].text}]"
                else:
                    text = self._element(buffer, operands[0])
                text = self.operators.call(f"from_{node.dtype}", text) if node.dtype in HALVES else text
                if mask is TRUE:
                    return unknown(text, node.dtype)
                nothing = literal(fold.const(0, node.dtype)).text
                return unknown(f"{operands[-1].within(CHOICE + 1)} ? {text} : {nothing}", node.dtype, CHOICE)
        return self.operators.apply(node, operands)

    def _parameter(self, variable: Var) -> Term:
        """Return a size, the counter of a loop on the host, or a scalar, each of which arrives in 8 bytes."""
        self.needed[variable] = None
        name = self.name(variable)
        if variable.role is not Role.SCALAR:
            return Term(name, LONG, low=0, high=_LARGEST_SIZE)
        if VALUE_TYPES[variable.dtype] == parameter_type(variable):
            return unknown(name, variable.dtype)
        return unknown(f"({VALUE_TYPES[variable.dtype]}){name}", variable.dtype, PREFIX)


def parameter_type(variable: Var) -> str:
    return "double" if variable.dtype in FLOATS else LONG


def _is_scalar(buffer: Buffer) -> bool:
    return buffer.scope == "local" and not buffer.shape


def _suggested_name(node: Expr) -> str:
    match node:
        case Load(buffer):
            return f"{buffer.name}.value"
        case Call(function) if node.dtype in FLOATS:
            return f"{function}.value"
    return "test" if node.dtype == BOOL else "index" if node.dtype == INDEX and node is not ZERO else "term"
