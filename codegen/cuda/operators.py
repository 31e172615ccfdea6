"""Write each operator of the IR in C, with its exact meaning and the narrowest safe type."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from tedsl.codegen.cuda.passes.combine import SHUFFLE
from tedsl.codegen.cuda.prelude import FUNCTIONS, INLINE, VALUE_TYPES
from tedsl.codegen.cuda.terms import (
    ATOM,
    CHOICE,
    INT,
    LONG,
    PREFIX,
    Term,
    index_type,
    infix,
    literal,
    unknown,
)
from tedsl.codegen.math import definition
from tedsl.codegen.math.machine import Machine
from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, BOOL, FLOATS, HALVES, INDEX, integer_range, working_dtype
from tedsl.ir.expr import COMPARISONS, ZERO, Binary, Bitcast, Call, Cast, Const, Expr, Select
from tedsl.ir.polynomial import atoms, to_polynomial
from tedsl.ir.spans import EVERYTHING, binary_span
from tedsl.ir.walk import post_order

_LONGEST_TERM = 64
_LOGICAL = {"&": "&&", "|": "||", "^": "!="}
_EXACT = {
    "+": "wrapping_add",
    "-": "wrapping_subtract",
    "*": "wrapping_multiply",
    "<<": "wrapping_shift",
    "//": "floor_divide",
    "%": "floor_modulo",
}


class Operators:
    """``used`` collects the prelude's functions that the text calls, and ``generated`` the text of others."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self.generated: dict[str, str] = {}

    def call(self, function: str, *arguments: Term | str) -> str:
        if (name := function.partition("<")[0]) in FUNCTIONS:
            self.used.add(name)
        return f"{function}({', '.join(each if isinstance(each, str) else each.text for each in arguments)})"

    def apply(self, node: Expr, operands: Sequence[Term]) -> Term:
        match node:
            case Binary(operator, left):
                a, b = (self._unchained(node, *pair) for pair in zip(node.operands, operands, strict=True))
                return self._binary(
                    operator, left.dtype, a._replace(wild=True) if _is_hash(node, a, b) else a, b
                )
            case Select():
                return _select(node, *operands)
            case Cast(dtype, value):
                return self._cast(operands[0], value.dtype, dtype)
            case Bitcast(dtype, value):
                exact = operands[0].to(VALUE_TYPES[value.dtype])
                return unknown(self.call(f"bits_as<{VALUE_TYPES[dtype]}>", exact), dtype)
            case Call(function) if function == SHUFFLE:
                return self._shuffle(node.dtype, *operands)
            case Call(function) if function in fold.FUNCTIONS and fold.FUNCTIONS[function].cuda is None:
                return self._defined_here(node, operands)
            case Call(function):
                return self._function(function, node.dtype, operands)
        raise TypeError(f"{type(node).__name__} has no meaning in a CUDA kernel")

    def _unchained(self, node: Binary, operand: Expr, term: Term) -> Term:
        """Keep NVRTC from seeing an index minimum of a minimum, or a maximum of a maximum: it may hang."""
        chained = isinstance(operand, Binary) and operand.operator == node.operator
        if chained and node.operator in ("min", "max") and node.dtype == INDEX:
            return term._replace(text=self.call("opaque", term), level=ATOM)
        return term

    def _shuffle(self, dtype: str, value: Term, bits: Term, mask: Term) -> Term:
        lanes = f"{mask.low:#x}" if mask.low == mask.high else mask.text
        narrow = dtype not in FLOATS and BITS[dtype] < 32
        moved = self.call("__shfl_xor_sync", lanes, value.to(INT) if narrow else value, bits)
        return unknown(f"({value.ctype}){moved}" if narrow else moved, dtype, PREFIX)

    def _binary(self, operator: str, dtype: str, a: Term, b: Term) -> Term:
        if operator in COMPARISONS or dtype == BOOL:
            text, level = infix(a, _LOGICAL.get(operator, operator), b)
            return Term(text, "bool", level, 0, 1)
        if dtype not in FLOATS:
            return self._integer(operator, dtype, a, b)
        if operator in ("min", "max"):
            return Term(self.call(f"{operator}imum", a, b), a.ctype)
        text, level = infix(a, operator, b)
        return Term(text, a.ctype, level)

    def _integer(self, operator: str, dtype: str, a: Term, b: Term) -> Term:
        ctype, (least, most) = VALUE_TYPES[dtype], integer_range(dtype)
        if operator in ("//", "%") and a.low < 0 < b.low == b.high and b.low & (b.low - 1) == 0:
            # On negative numbers, shifts and masks floor where C's division truncates.
            operator, amount = (">>", b.low.bit_length() - 1) if operator == "//" else ("&", b.low - 1)
            b = literal(Const(amount, dtype))
        bounds = _bounds(operator, a, b)
        wild = a.wild or b.wild or dtype != INDEX or operator == "<<"
        overflows = bounds is None or bounds[0] < least or bounds[1] > most
        if operator in _EXACT and overflows and (wild or bounds is None):
            return self._exact(operator, dtype, a, b)._replace(wild=wild)
        low, high = (least, most) if bounds is None else (max(bounds[0], least), min(bounds[1], most))
        narrowest = index_type(low, high) if dtype == INDEX else ctype
        far = operator in ("<<", ">>") and b.high >= 32  # C leaves a shift past an int's width undefined.
        working = LONG if dtype == INDEX and (far or LONG in (narrowest, a.ctype, b.ctype)) else narrowest
        if operator in ("min", "max"):
            promoted = INT if BITS[dtype] < 32 else working
            text, level = self.call(operator, a.to(promoted), b.to(promoted)), ATOM
        else:
            if working == LONG and (b.ctype != LONG or operator in ("<<", ">>")):
                a, b = (a, b.to(LONG)) if b.text.isdigit() and operator in "+-*" else (a.to(LONG), b)
            text, level = infix(a, "/" if operator == "//" else operator, b)
        return Term(text, INT if BITS[dtype] < 32 else working, level, low, high, wild).to(narrowest)

    def _exact(self, operator: str, dtype: str, a: Term, b: Term) -> Term:
        """Leave to the prelude what C leaves undefined, or rounds otherwise."""
        ctype = VALUE_TYPES[dtype]
        divides = operator in ("//", "%") and dtype == INDEX
        if divides and a.ctype == b.ctype == INT:
            ctype = INT
        term = unknown(self.call(_EXACT[operator], a.to(ctype), b.to(ctype)), dtype)._replace(ctype=ctype)
        if divides and operator == "%":
            return term._replace(low=min(b.low + 1, 0), high=max(b.high - 1, 0))
        if divides and a.low > term.low:
            largest = max(-a.low, a.high)
            return term._replace(low=0 if a.low >= 0 and b.low >= 0 else -largest, high=largest)
        return term

    def _cast(self, value: Term, source: str, dtype: str) -> Term:
        ctype = VALUE_TYPES[dtype]
        if dtype == BOOL:
            return Term(f"{value.within(PREFIX)} != 0", ctype, 4, 0, 1)
        if dtype in FLOATS:
            return value.to(ctype)
        least, most = integer_range(dtype)
        if source in FLOATS:
            limits = (literal(fold.const(limit, dtype)) for limit in (least, most))
            return unknown(self.call(f"saturate_to<{ctype}>", value, *limits), dtype)
        if least <= value.low and value.high <= most:
            return value.to(index_type(value.low, value.high) if dtype == INDEX else ctype)
        return value.to(ctype)._replace(low=least, high=most, wild=True)

    def _function(self, function: str, dtype: str, arguments: Sequence[Term]) -> Term:
        first = arguments[0]
        if function == "not" and dtype == BOOL:
            return Term(f"!{first.within(ATOM)}", "bool", PREFIX, 0, 1)
        if dtype not in FLOATS:
            if function == "abs":
                return unknown(self.call("magnitude", first.to(VALUE_TYPES[dtype])), dtype)
            if function == "popcount":
                bits = first.to(VALUE_TYPES["u" + dtype.removeprefix("u")])
                count = self.call("__popcll" if BITS[dtype] == 64 else "__popc", bits)
                return Term(count, INT, ATOM, 0, 64).to(INT if dtype == INDEX else VALUE_TYPES[dtype])
            start = literal(fold.const(0 if function == "negate" else -1, dtype))
            return self._integer("-" if function == "negate" else "^", dtype, start, first)
        if function == "negate":
            return Term(f"-{first.within(ATOM)}", first.ctype, PREFIX)
        if function == "round_to_storage":
            rounds = dtype in HALVES
            return (
                Term(self.call(f"from_{dtype}", self.call(f"to_{dtype}", first)), "float")
                if rounds
                else first
            )
        suffix = "" if dtype == "float64" or function in FUNCTIONS else "f"
        renamed = function in fold.FUNCTIONS and fold.FUNCTIONS[function].cuda
        return Term(self.call((renamed or function) + suffix, *arguments), first.ctype)

    def _defined_here(self, node: Call, operands: Sequence[Term]) -> Term:
        """Call a function that CUDA lacks, which is written out once from its expansion."""
        function, dtype = fold.FUNCTIONS[node.function], working_dtype(node.dtype)
        constants = tuple(map(int, node.arguments[: function.constants]))
        arguments, ctype = operands[function.constants :], VALUE_TYPES[dtype]
        name = "_".join(("tedsl", node.function, *map(str, constants), ctype))
        if name not in self.generated:
            assert function.expansion
            machine = Machine(dtype, has_fma=True, has_rounding=True, has_avx512=False)
            parameters, result = definition(function.expansion, machine, constants, len(arguments))
            terms: dict[Expr, Term] = {each: Term(each.name, ctype) for each in parameters}
            lines = [
                f"{INLINE} {ctype} {name}({', '.join(f'{ctype} {each.name}' for each in parameters)}) {{"
            ]
            steps = post_order([result], lambda step: step not in terms)
            uses = collections.Counter(operand for step in steps for operand in step.operands)
            for step in steps:
                known = [terms[operand] for operand in step.operands]
                term = literal(step) if isinstance(step, Const) else self.apply(step, known)
                if known and (uses[step] > 1 or len(term.text) > _LONGEST_TERM):
                    lines.append(f"  const {term.ctype} t{len(lines)} = {term.text};")
                    term = term._replace(text=f"t{len(lines) - 1}", level=ATOM)
                terms[step] = term
            self.generated[name] = "\n".join((*lines, f"  return {terms[result].text};", "}"))
        return Term(self.call(name, *arguments), ctype)


def _is_hash(node: Binary, a: Term, b: Term) -> bool:
    """Whether arithmetic on indices may overflow, and has factors too large for an offset: it must wrap."""
    if node.dtype != INDEX or node.operator not in ("+", "-", "*"):
        return False
    bounds = _bounds(node.operator, a, b)
    return bounds is not None and max(map(abs, bounds)) >= 2**63 and node in atoms(to_polynomial(node))


def _bounds(operator: str, a: Term, b: Term) -> tuple[int, int] | None:
    """Bound the result of C's own operator, or return None if that is not known to be the right one."""
    if operator in ("//", "%") and (a.low < 0 or b.low <= 0):
        return None
    span = binary_span(operator, (a.low, a.high), (b.low, b.high))
    return None if span is EVERYTHING else span


def _select(node: Select, condition: Term, a: Term, b: Term) -> Term:
    text = f"{condition.within(CHOICE + 1)} ? {a.within(CHOICE + 1)} : {b.within(CHOICE + 1)}"
    ctype = a.ctype if a.ctype == b.ctype else LONG
    term = Term(text, ctype, CHOICE, min(a.low, b.low), max(a.high, b.high), a.wild or b.wild)
    tests = fold.conjuncts(node.condition) if node.otherwise is ZERO else []
    if any(test is (node.then >= 0) for test in tests):
        for test in tests:
            match test:
                case Binary("<", checked, extent) if checked is node.then and not extent.has:
                    high = max(extent.value - 1, 0) if isinstance(extent, Const) else term.high
                    return term._replace(low=0, high=high, wild=False).to(index_type(0, high))
    return term
