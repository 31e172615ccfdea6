"""Write expressions as C, in the nested scopes of one function."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence

from tedsl.codegen.cuda.operators import Operators
from tedsl.codegen.cuda.prelude import VALUE_TYPES, CudaNames
from tedsl.codegen.cuda.shared_memory import Peers
from tedsl.codegen.cuda.terms import CHOICE, LONG, PREFIX, Term, literal, unknown
from tedsl.codegen.passes.buffers import flat_offset
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, HALVES, INDEX
from tedsl.ir.expr import TRUE, Call, Const, Expr, Has, Load, Role, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Buffer
from tedsl.ir.walk import post_order, rewrite_all

_LONGEST_TERM = 72
_SHORTEST_NAMED_TERM = 16
_LARGEST_SIZE = 2**62


class ExpressionText:
    """``needed`` collects the buffers and variables that the text takes from outside."""

    def __init__(self, operators: Operators) -> None:
        self.operators = operators
        self.names = CudaNames()
        self.lines: list[str] = []
        self.needed: dict[Buffer | Var, None] = {}
        self.facts = Facts()
        self.known: dict[Expr, Term] = {}
        self._in_scope: collections.Counter[str | Buffer] = collections.Counter()
        self._depth = 1
        self._moved: set[Buffer] = set()
        """The buffers that vectors move to or from, which are aligned for that."""

    def name(self, item: Buffer | Var) -> str:
        return self.names.of(item, item.name)

    def scoped_name(self, wanted: str) -> str:
        """Return a name that is free until the block ends. Blocks that follow one another can all use it."""
        self._in_scope[wanted] += 1
        return self.names.of((wanted, self._in_scope[wanted]), wanted)

    def first_in_scope(self, buffer: Buffer) -> bool:
        """Whether ``buffer`` is still to be declared. Each part of a partitioned loop allocates it."""
        self._in_scope[buffer] += 1
        return self._in_scope[buffer] == 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def define(self, node: Expr, wanted: str, value: Term) -> Term:
        name = self.scoped_name(wanted)
        self.line(f"const {value.ctype} {name} = {value.text};")
        if isinstance(node, Var) and node in self.known:
            # A peeled step names the values of its loop's body once more.
            self.known = {each: term for each, term in self.known.items() if node not in each.free}
        self.known[node] = Term(name, value.ctype, low=value.low, high=value.high, wild=value.wild)
        return self.known[node]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outside = self.known.copy(), self.facts, self._in_scope.copy()
        yield
        self.known, self.facts, self._in_scope = outside

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self._depth += 1
        with self.scope():
            yield
        self._depth -= 1
        self.line("}")

    def offset(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        return flat_offset(buffer, indices, self.facts)

    def element(self, buffer: Buffer, offset: Term) -> str:
        if buffer.scope == "global":
            self.needed[buffer] = None
        return self.name(buffer) if is_scalar(buffer) else f"{self.name(buffer)}[{offset.text}]"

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
            in_registers = isinstance(node, Load) and node.buffer.scope == "local" and node.mask is TRUE
            is_short = len(term.text) < _SHORTEST_NAMED_TERM and not node.has & (Has.READ | Has.CALL)
            repeats = uses[node] > 1 and bool(node.operands) and not (is_short or in_registers)
            if repeats or (len(term.text) > _LONGEST_TERM and all(node is not root for root in roots)):
                term = self.define(node, _suggested_name(node), term)
                if node.has & Has.READ:
                    del self.known[node]  # The next store may change it.
            written[node] = term
        return [written.get(root) or self.known[root] for root in roots]

    def _flattened(self, node: Expr) -> Expr | None:
        """Give a load one index, after the block's rank if it is in another block."""
        match node:
            case Load(Peers(own=own) as buffer, (rank, *indices), mask):
                return Load(buffer, (simplify(rank, self.facts), self.offset(own, indices)), mask)
            case Load(buffer, indices, mask):
                return Load(buffer, (self.offset(buffer, indices),), mask)
        return None

    def _write(self, node: Expr, operands: Sequence[Term]) -> Term:
        match node:
            case Const():
                return literal(node)
            case Var():
                return self._parameter(node)
            case Load():
                return self._load(node, operands)
        return self.operators.apply(node, operands)

    def _load(self, load: Load, operands: Sequence[Term]) -> Term:
        buffer, call = load.buffer, self.operators.call
        if isinstance(buffer, Peers):
            text = f"{call('in_block', self.name(buffer.own), operands[0])}[{operands[1].text}]"
        else:
            text = self.element(buffer, operands[0])
        if buffer in self._moved and _holds_pairs(buffer):
            text = call("bfloat16_at", self.name(buffer), operands[0])
        elif load.dtype in HALVES:
            text = call(f"from_{load.dtype}", text)
        if load.mask is TRUE:
            return unknown(text, load.dtype)
        nothing = literal(fold.const(0, load.dtype)).text
        return unknown(f"{operands[-1].within(CHOICE + 1)} ? {text} : {nothing}", load.dtype, CHOICE)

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


def is_scalar(buffer: Buffer) -> bool:
    return buffer.scope == "local" and not buffer.shape


def _holds_pairs(buffer: Buffer) -> bool:
    packed = buffer.scope == "local" and buffer.dtype == "bfloat16"
    return packed and int(simplify(fold.product(buffer.shape))) % 2 == 0


def _suggested_name(node: Expr) -> str:
    match node:
        case Load(buffer):
            return f"{buffer.name}.value"
        case Call(function) if node.dtype in FLOATS and function != "fma":
            return f"{function}.value"
    return "test" if node.dtype == BOOL else "index" if node.dtype == INDEX else "term"
