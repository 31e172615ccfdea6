"""Translate one arithmetic node to instructions that are defined for every input and call no library."""

from __future__ import annotations

from tedsl.codegen.llvm import avx512
from tedsl.codegen.llvm.builder import Builder, literal, overload, register_type
from tedsl.codegen.llvm.halves import round_to_storage
from tedsl.ir.dtypes import BITS, BOOL, FLOATS, SIGNED, integer_range, working_dtype
from tedsl.ir.expr import Binary, Bitcast, Call, Cast, Const, Expr, Select

_ON_FLOATS = {
    **{"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"},
    **{"<": "fcmp olt", "<=": "fcmp ole", "==": "fcmp oeq", "!=": "fcmp une"},
}
_ON_BITS = {
    **{"+": "add", "-": "sub", "*": "mul", "&": "and", "|": "or", "^": "xor", "<<": "shl"},
    **{"==": "icmp eq", "!=": "icmp ne"},
}
_ON_SIGNED = {**_ON_BITS, ">>": "ashr", "<": "icmp slt", "<=": "icmp sle"}
_ON_UNSIGNED = {**_ON_BITS, ">>": "lshr", "<": "icmp ult", "<=": "icmp ule"}
_FLOAT_INTRINSICS = {
    **{name: name for name in ("sqrt", "fma", "copysign", "floor", "ceil", "trunc")},
    **{"abs": "fabs", "round": "roundeven"},
}


def emit_operation(builder: Builder, node: Expr, operands: list[str]) -> str:
    """Emit ``node``, and return the name of its value.

    ``operands`` have ``node.lanes`` lanes each, but for the condition of a ``Select``, which may
    keep its one lane. A ``Call`` must be one that ``expand_call`` leaves alone.
    """
    match node:
        case Binary():
            return _binary(builder, node, *operands)
        case Call():
            return _call(builder, node, operands)
        case Cast():
            return _cast(builder, node, *operands)
        case Bitcast(dtype, value):
            source, result = register_type(value.dtype, node.lanes), register_type(dtype, node.lanes)
            return builder.convert("bitcast", source, operands[0], result)
        case Select(condition):
            kind = register_type(node.dtype, node.lanes)
            return builder.select(condition.lanes, operands[0], kind, *operands[1:])
    raise TypeError(f"{type(node).__name__} is not an arithmetic node")


def _intrinsic(builder: Builder, name: str, kind: str, *operands: str) -> str:
    return builder.call(kind, f"llvm.{name}.{overload(kind)}", *((kind, operand) for operand in operands))


def _binary(builder: Builder, node: Binary, left: str, right: str) -> str:
    operator, dtype = node.operator, node.left.dtype
    kind = register_type(dtype, node.lanes)
    if operator in ("min", "max"):
        if dtype in FLOATS:
            return _float_extreme(builder, node, left, right)
        return _intrinsic(builder, ("s" if dtype in SIGNED else "u") + operator, kind, left, right)
    if operator in ("//", "%"):
        if isinstance(node.right, Const) and node.right.value > 0:
            return _divide_by_constant(builder, node, left, node.right.value)
        return _divide(builder, node, left, right)
    table = _ON_FLOATS if dtype in FLOATS else _ON_SIGNED if dtype in SIGNED else _ON_UNSIGNED
    return builder.value(f"{table[operator]} {kind} {left}, {right}")


def _float_extreme(builder: Builder, node: Binary, left: str, right: str) -> str:
    """Emit a minimum or maximum that keeps NaN. Either zero may win against the other."""
    lanes, kind = node.lanes, register_type(node.dtype, node.lanes)
    if builder.target.machine == "aarch64":
        return _intrinsic(builder, node.operator + "imum", kind, left, right)
    if _is_number(node.left):
        left, right = right, left
    bounded = _is_number(node.left) or _is_number(node.right)
    # x86's instruction gives `left` if either side is NaN. Testing only `right` for NaN keeps the
    # test out of the dependency chain of an accumulator.
    bits = BITS[working_dtype(node.dtype)]
    if not bounded and lanes * bits >= 512 and "avx512f" in builder.target.features:
        # Through the intrinsic, or LLVM would merge the two selects into four instructions.
        best = avx512.emit_primitive(builder, node.operator, node.dtype, lanes, [right, left])
        return builder.select(lanes, builder.value(f"fcmp ord {kind} {right}, {right}"), kind, best, right)
    beats = builder.value(f"fcmp {'ogt' if node.operator == 'max' else 'olt'} {kind} {right}, {left}")
    best = builder.select(lanes, beats, kind, right, left)
    if bounded:
        return best
    # The comparison's all-ones is itself a NaN, and `or` is cheaper than a blend.
    words = register_type(f"int{bits}", lanes)
    is_nan = builder.value(f"fcmp uno {kind} {right}, {right}")
    ones = builder.convert("sext", register_type(BOOL, lanes), is_nan, words)
    merged = builder.value(f"or {words} {builder.convert('bitcast', kind, best, words)}, {ones}")
    return builder.convert("bitcast", words, merged, kind)


def _is_number(value: Expr) -> bool:
    return isinstance(value, Const) and value.value == value.value


def _divide_by_constant(builder: Builder, node: Binary, dividend: str, divisor: int) -> str:
    kind, signed = register_type(node.dtype, node.lanes), node.dtype in SIGNED

    def apply(instruction: str, left: str, right: str | int) -> str:
        text = right if isinstance(right, str) else literal(right, node.dtype, node.lanes)
        return builder.value(f"{instruction} {kind} {left}, {text}")

    if divisor.bit_count() == 1:
        if node.operator == "%":
            return apply("and", dividend, divisor - 1)
        return apply("ashr" if signed else "lshr", dividend, divisor.bit_length() - 1)
    if signed:
        # For a negative a, floor(a / d) is ~(~a / d).
        sign = apply("ashr", dividend, BITS[node.dtype] - 1)
        quotient = apply("xor", apply("udiv", apply("xor", dividend, sign), divisor), sign)
    else:
        quotient = apply("udiv", dividend, divisor)
    return quotient if node.operator == "//" else apply("sub", dividend, apply("mul", quotient, divisor))


def _divide(builder: Builder, node: Binary, dividend: str, divisor: str) -> str:
    lanes, kind, flags = node.lanes, register_type(node.dtype, node.lanes), register_type(BOOL, node.lanes)
    zero, one = (literal(value, node.dtype, lanes) for value in (0, 1))

    def apply(instruction: str, left: str, right: str) -> str:
        return builder.value(f"{instruction} {kind} {left}, {right}")

    # An unused lane may be undefined, and must not make the division so.
    dividend, divisor = (builder.value(f"freeze {kind} {value}") for value in (dividend, divisor))
    if node.dtype not in SIGNED:
        by_zero = apply("icmp eq", divisor, zero)
        safe = builder.select(lanes, by_zero, kind, one, divisor)
        result = apply("udiv" if node.operator == "//" else "urem", dividend, safe)
        return builder.select(lanes, by_zero, kind, zero, result)
    # Dividing by 0 or -1 can trap. For both, the quotient is the product and nothing remains.
    traps = apply("icmp ule", apply("add", divisor, one), one)
    safe = builder.select(lanes, traps, kind, one, divisor)
    remainder = apply("srem", dividend, safe)
    opposite = apply("icmp slt", apply("xor", remainder, safe), zero)
    rounded_up = builder.value(f"and {flags} {apply('icmp ne', remainder, zero)}, {opposite}")
    if node.operator == "%":
        return builder.select(lanes, rounded_up, kind, apply("add", remainder, safe), remainder)
    quotient = apply("add", apply("sdiv", dividend, safe), builder.convert("sext", flags, rounded_up, kind))
    return builder.select(lanes, traps, kind, apply("mul", dividend, divisor), quotient)


def _call(builder: Builder, node: Call, operands: list[str]) -> str:
    function, dtype, first = node.function, node.dtype, operands[0]
    kind = register_type(dtype, node.lanes)
    if function == "not":
        return builder.value(f"xor {kind} {first}, {literal(-1, dtype, node.lanes)}")
    if dtype not in FLOATS:
        if function == "negate":
            return builder.value(f"sub {kind} zeroinitializer, {first}")
        if function == "popcount":
            return _intrinsic(builder, "ctpop", kind, first)
        if function == "abs" and dtype in SIGNED:
            return builder.call(kind, f"llvm.abs.{overload(kind)}", (kind, first), ("i1", "false"))
        return first
    if function == "negate":
        return builder.value(f"fneg {kind} {first}")
    if function == "round_to_storage":
        return round_to_storage(builder, dtype, node.lanes, first)
    if function in _FLOAT_INTRINSICS:
        return _intrinsic(builder, _FLOAT_INTRINSICS[function], kind, *operands)
    return avx512.emit_primitive(builder, function, dtype, node.lanes, operands)


def _cast(builder: Builder, node: Cast, value: str) -> str:
    old, new = working_dtype(node.value.dtype), working_dtype(node.dtype)
    source, result = register_type(old, node.lanes), register_type(new, node.lanes)
    if source == result:
        return value
    if new == BOOL:
        return builder.value(
            f"{'fcmp une' if old in FLOATS else 'icmp ne'} {source} {value}, zeroinitializer"
        )
    if old in FLOATS and new not in FLOATS:
        return _saturate(builder, old, new, node.lanes, value)
    if old in FLOATS:
        instruction = "fpext" if new == "float64" else "fptrunc"
    elif new in FLOATS:
        instruction = "sitofp" if old in SIGNED else "uitofp"
    elif BITS[new] < BITS[old]:
        instruction = "trunc"
    else:
        instruction = "sext" if old in SIGNED else "zext"
    return builder.convert(instruction, source, value, result)


def _saturate(builder: Builder, old: str, new: str, lanes: int, value: str) -> str:
    """Convert floats to integers. LLVM's saturating intrinsics would go lane by lane on x86."""
    source, result = register_type(old, lanes), register_type(new, lanes)
    low, high = integer_range(new)
    whole = builder.convert("fptosi" if new in SIGNED else "fptoui", source, value, result)
    for test, bound, outcome in ("ole", low, low), ("oge", high + 1, high), ("uno", 0, 0):
        beyond = builder.value(f"fcmp {test} {source} {value}, {literal(float(bound), old, lanes)}")
        whole = builder.select(lanes, beyond, result, literal(outcome, new, lanes), whole)
    return whole
