"""Write random programs.

Inputs are small whole numbers, and each value carries a bound on its size and whether it is exact.
Only exact values meet a comparison, so a correct kernel never takes another branch than the reference.
"""

import itertools
import math
from typing import NamedTuple

from tedsl.ir.dtypes import BITS, FLOATS, HALVES, INTEGERS, SIGNED
from tests.fuzz.script import LARGEST_INPUT

_EXTENTS = (1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 8, 9, 12, 13, 16, 17, 19, 33, 70, 131)
_DTYPES = (*["float32"] * 14, "float64", "float64", "int32", "int32", "int64", *BITS)
_SIDES = (8, 9, 16, 17, 24, 33, 40, 64, 70, 136)
_DEPTHS = (2, 7, 16, 20, 32, 33, 64, 72, 131, 300, 530)
_MOST_ELEMENTS = 6000
_LARGEST_EXACT = 2**22
_SMOOTH = ("te.tanh({} * 0.25)", "te.sigmoid({})", "te.exp(te.tanh({}))", "te.sqrt({0} * {0} + 1)")
_SMOOTH += ("ops.erfc({})", "ops.i0e({0} * {0})", "ops.digamma({0} * {0} + 2)", "ops.gelu({})")
_SPECIAL = (
    "ops.silu({})",
    "ops.ndtr({})",
    "ops.i1e({})",
    "ops.erfcx({0} * {0})",
    "ops.polygamma(1, {0} * {0} + 1)",
)
_SPECIAL += ("ops.lgamma(te.tanh({}) + 2)", "ops.erfinv(te.tanh({}) * 0.5)", "ops.log_ndtr(te.tanh({}))")
_SPECIAL += ("ops.logit(te.tanh({}) * 0.25 + 0.5)", 'ops.gelu({}, "tanh")')


class Value(NamedTuple):
    """A tensor, or with no shape a scalar expression."""

    text: str
    dtype: str
    bound: float
    exact: bool = True
    shape: tuple = ()


class ProgramWriter:
    def __init__(self, script, random):
        self.script, self.random = script, random
        self.features, self.values, self.lengths = set(), [], {}
        self.serial = itertools.count()
        self.symbolic = random.choice((0, 0, 0, 0.5, 1))
        self.dtype = random.choice(_DTYPES)
        self.differentiable = self.dtype in FLOATS and self.chance(0.3)

    def chance(self, probability):
        return self.random.random() < probability

    def write(self):
        if self.script["target"].startswith("cuda") and self.chance(0.2):
            return self.half_products()
        if self.dtype in FLOATS and not self.differentiable and self.chance(0.05):
            self.script.run("special = True")
            self.features.add("nan or infinity")
        rank = self.random.choice((1, 1, 2, 2, 2, 2, 3))
        self.input(self.small([self.extent() for _ in range(rank)]), self.dtype)
        kinds = {self.formula: 12, self.reduction: 8, self.scan: 1.2, self.scatter: 0.6, self.softmax: 0.8}
        kinds |= {self.pieces: 1.5, self.loop: 1.2, self.table: 0.8}
        kinds |= {self.order: 0.7, self.segments: 0.7, self.window: 0.7, self.masked_rows: 1}
        kinds |= {self.running: 0.7, self.along_axis: 0.5, self.resized: 0.6, self.differences: 0.4}
        kinds |= {self.alignment: 0.15}
        for _ in range(self.random.choice((1, 2, 2, 2, 3, 3, 4)) - self.differentiable or 1):
            source = self.values[-1] if self.chance(0.7) else self.random.choice(self.values)
            self.random.choices(list(kinds), list(kinds.values()))[0](source)
        if self.chance(0.04):
            self.bad_gather(self.values[-1])
        computed = [value for value in self.values if not value.text.startswith("x")]
        outputs = [value.text for value in computed[:-1] if self.chance(0.2)] + [computed[-1].text]
        exact = all(value.exact for value in computed)
        if self.differentiable and computed[-1].dtype in FLOATS and "scatter" not in self.features:
            head = self.input(computed[-1].shape, computed[-1].dtype)
            self.script.run(f"(g,) = te.gradient({computed[-1].text}, [{self.values[0].text}], {head.text})")
            outputs, exact = [*(outputs if self.chance(0.6) else ()), "g"], False
            self.features.add("gradient")
        self.script.run(f"outputs = [{', '.join(outputs)}]")
        if exact:
            self.script.run("exact = True")
        self.features |= {value.dtype for value in self.values}

    def half_products(self):
        """One or two products that are large enough for tensor cores, with what may follow them."""
        dtype, sizes = self.random.choice(sorted(HALVES)), self.random.choice
        self.script.run(f"special = {self.chance(0.15)}")
        rows, columns, depth = (self.extent(sizes(each), symbolic=True) for each in (_SIDES, _SIDES, _DEPTHS))
        batch = [self.extent(sizes((1, 2, 3)), symbolic=True)] * self.chance(0.3)
        left = self.factor([*batch, *self.random.sample([rows, depth], 2)], dtype)
        if self.chance(0.15):
            result = self.product(left, left, batch, rows, rows, depth)
        else:
            right = self.factor([*batch[: self.chance(0.7)], *self.random.sample([columns, depth], 2)], dtype)
            result = self.product(left, right, batch, rows, columns, depth)
        outputs = [result.text] * self.chance(0.1)
        if self.chance(0.3):
            # Rounded, a product is a factor again, perhaps of a sum across the chunks of its rows.
            axes = self.axes_over(result.shape)
            clamped = f"te.minimum(te.maximum({result.text}[{', '.join(axes)}], -3), 3)"
            self.define(axes, Value(f'{clamped}.astype("float32").astype("{dtype}")', dtype, 3))
            rounded, (*kept, first, second) = self.values[-1], result.shape
            if first != second:
                summed, other = self.random.sample([first, second], 2)
                last = self.extent(sizes(_SIDES), symbolic=True)
                self.product(rounded, self.factor([summed, last], dtype), kept, other, last, summed)
        for _ in range(self.random.choice((0, 0, 1, 1, 2))):
            computed = [value for value in self.values if not value.text.startswith("x")]
            self.random.choice((self.formula, self.formula, self.reduction))(computed[-1])
        computed = [value for value in self.values if not value.text.startswith("x")]
        self.script.run(f"outputs = [{', '.join(dict.fromkeys([*outputs, computed[-1].text]))}]")
        self.script.run(f"exact = {all(value.exact for value in computed)}")
        self.features |= {"half product", dtype}

    def factor(self, shape, dtype):
        """An input, or a slice of a larger one, whose other elements must not reach the result."""
        if self.chance(0.8):
            return self.input(shape, dtype)
        margins = [self.random.choice((0, 1, 3, 8)) for _ in shape]
        whole = self.input(
            [self.extent(f"{n} + {2 * m}") for n, m in zip(shape, margins, strict=True)], dtype
        )
        axes = self.axes_over(shape)
        indices = ", ".join(f"{axis} + {margin}" for axis, margin in zip(axes, margins, strict=True))
        self.define(axes, whole._replace(text=f"{whole.text}[{indices}]"))
        return self.values[-1]

    def product(self, left, right, batch, rows, columns, depth):
        """The batch is kept, or else summed too."""
        sums = {extent: self.name("k") for extent in (*batch[: self.chance(0.3)], depth)}
        for extent, name in sums.items():
            self.script.run(f'{name} = te.reduce_axis((0, {extent}), "{name}")')
        axes = self.axes_over([*(each for each in batch if each not in sums), rows, columns])
        *outer, row, column = axes
        names = {axes[axis]: axis for axis in outer} | sums
        a, b = (
            f"{tensor.text}[{', '.join((names | own)[extent] for extent in tensor.shape)}]"
            for tensor, own in ((left, {rows: row}), (right, {columns: column}))
        )
        over = f"axis=[{', '.join(sums.values())}]" + f", where={sums[depth]} < 21" * self.chance(0.1)
        total = Value("", left.dtype, left.bound * right.bound * self.volume(sums))
        self.define(axes, total, body=f"te.sum({a} * {b}, {over})")
        return self.values[-1]

    def name(self, prefix):
        return f"{prefix}{next(self.serial)}"

    def extent(self, formula=None, symbolic=False):
        name = self.name("n")
        if formula is None:
            formula, symbolic = 0 if self.chance(0.02) else self.random.choice(_EXTENTS), True
        if symbolic and self.chance(self.symbolic):
            formula = f'size("{name}", {formula})'
            self.features.add("symbolic")
        self.script.run(f"{name} = {formula}")
        self.lengths[name] = self.script.number(self.script[name])
        if not self.lengths[name]:
            self.features.add("empty")
        return name

    def volume(self, shape):
        return math.prod(max(self.lengths[extent], 1) for extent in shape)

    def small(self, shape):
        while len(shape) > 1 and self.volume(shape) > _MOST_ELEMENTS:
            shape = shape[:-1]
        return shape

    def input(self, shape, dtype):
        name = self.name("x")
        self.script.run(f'{name} = array("{name}", {_tuple(shape)}, "{dtype}")')
        self.values.append(Value(name, dtype, LARGEST_INPUT, True, tuple(shape)))
        return self.values[-1]

    def define(self, axes, *results, body=None):
        """Add a compute. ``axes`` maps the names of its indices to their extents."""
        name, shape = self.name("t"), tuple(axes.values())
        names = [name] if len(results) == 1 else [f"{name}_{k}" for k in range(len(results))]
        body = body or (results[0].text if len(results) == 1 else _tuple(each.text for each in results))
        function = f"lambda {', '.join(axes)}: {body}"
        self.script.run(f'{", ".join(names)} = te.compute({_tuple(shape)}, {function}, name="{name}")')
        for own, result in zip(names, results, strict=True):
            self.keep(own, result, shape)

    def keep(self, name, like, shape):
        dtype = self.script[name].dtype
        exact = dtype not in FLOATS or (like.exact and like.bound < _LARGEST_EXACT)
        bound = like.bound if dtype in FLOATS or like.bound < 100 else 2.0 ** BITS[dtype]
        self.values.append(
            Value(name, dtype, bound if "uint" not in dtype else 2.0 ** BITS[dtype], exact, shape)
        )

    def axes_over(self, shape):
        return dict(zip("ijlpqr", shape, strict=False))

    def formula(self, source):
        """A stage with no reduction: a map, a broadcast, a transpose, a stencil, a gather or a reshape."""
        shape, roll = list(source.shape), self.random.random()
        if roll < 0.2 and shape:
            return self.resample(source)
        if roll < 0.35:
            self.random.shuffle(shape)
        elif roll < 0.55 and len(shape) < 3:
            shape.insert(self.random.randint(0, len(shape)), self.random.choice(list(self.lengths)))
            shape = self.small(shape)
        axes = self.axes_over(shape)
        results = [self.expression(source, axes) for _ in range(1 + self.chance(0.06))]
        self.define(axes, *results)

    def resample(self, source):
        """A stage of another shape, whose reads are proved to be inside."""
        shape, k = list(source.shape), self.random.randrange(len(source.shape))
        indices, old = list(self.axes_over(shape)), shape[k]
        i = indices[k]
        options = [
            (f"te.maximum({old} - 2, 0)", (i, f"{i} + 1", f"{i} + 2")),
            (f"{old} // 2", (f"2 * {i}", f"2 * {i} + 1")),
            (f"({old} + 2) // 3", (f"3 * {i}",)),
            (f"2 * {old}", (f"{i} // 2",)),
        ]
        if k + 1 < len(shape):
            inner = shape.pop(k + 1) if self.chance(0.5) else None
            if inner:
                options = [(f"{old} * {inner}", (f"{i} // {inner}, {i} % {inner}",))]
                indices.pop()
        formula, taps = self.random.choice(options)
        shape[k] = self.extent(formula)
        reads = [f"{source.text}[{', '.join([*indices[:k], tap, *indices[k + 1 :]])}]" for tap in taps]
        self.features.add("stencil or reshape")
        self.define(self.axes_over(shape), source._replace(text=" + ".join(reads), bound=source.bound * 3))

    def pieces(self, source):
        """A concatenation or a stack of slices, whose gradient is a sum of slices, or an extended tensor."""
        shape, name = list(source.shape), self.name("t")
        if not shape or not all(self.lengths[extent] for extent in shape) or source.dtype == "bool":
            return self.formula(source)
        k, roll = self.random.randrange(len(shape)), self.random.random()
        old, before = shape[k], ":, " * k
        count = self.random.choice((2, 3, 5, 12, 40))
        if roll < 0.3:
            widths = [(0, 0)] * len(shape)
            widths[k] = self.random.randint(0, 3), self.random.randint(0, 3)
            mode = self.random.choice(("constant", "edge", "reflect", "symmetric", "wrap"))
            text, shape[k] = (
                f'ops.pad({source.text}, {widths}, "{mode}")',
                self.extent(f"{old} + {sum(widths[k])}"),
            )
        elif roll < 0.5 and self.volume(shape) < _MOST_ELEMENTS and len(shape) < 3:
            parts = [f"{source.text} * {self.random.randint(1, 3)}" for _ in range(min(count, 12))]
            k = self.random.randint(0, len(shape))
            text = f"ops.stack([{', '.join(parts)}], {k})"
            shape.insert(k, self.extent(len(parts)))
        else:
            length = self.lengths[old]
            if not isinstance(self.script[old], int):
                cuts = [":", "1:"] if length > 1 else [":", ":"]
            else:
                starts = [self.random.randrange(length) for _ in range(count)]
                cuts = [f"{start}:{start + self.random.choice((1, 1, 2, 5, 16))}" for start in starts]
            parts = [f"{source.text}[{before}{cut}] * {self.random.randint(1, 3)}" for cut in cuts]
            text = f"ops.concatenate([{', '.join(parts)}], {k})"
        self.script.run(f"{name} = {text}")
        if "concatenate" in text:
            shape[k] = self.extent(f"{name}.shape[{k}]")
        self.keep(name, source._replace(bound=source.bound * 3), tuple(shape))
        self.features.add("pieces")

    def reduction(self, source):
        kept, reduced = [], {}
        for extent in source.shape:
            if self.chance(0.45) or (not reduced and len(kept) == len(source.shape) - 1):
                reduced[self.name("k")] = extent
            else:
                kept.append(extent)
        if not reduced or self.chance(0.08):
            reduced[self.name("k")] = self.extent(self.random.choice((2, 3, 4)))
        if self.chance(0.25):
            other = self.random.choice(list(self.lengths)) if self.chance(0.5) else self.extent()
            if len(kept) < 3 and self.volume([*kept, other, *reduced.values()]) < 8 * _MOST_ELEMENTS:
                kept.append(other)
        axes = self.axes_over(kept)
        for name, extent in reduced.items():
            self.script.run(f'{name} = te.reduce_axis(({int(self.chance(0.08))}, {extent}), "{name}")')
        scope, count = axes | reduced, self.volume(reduced.values())
        over = f"axis=[{', '.join(reduced)}]"
        if self.chance(0.2):
            over += f", where={self.condition(scope)}"
            self.features.add("where")
        if self.chance(0.25) and axes:
            other = self.input([*reduced.values(), kept[-1]], source.dtype)
            value = self.combine(self.read(source, scope), self.read(other, scope), "*")
        else:
            value = self.expression(source, scope)
        self.reduce(axes, value, over, next(iter(reduced)), count)

    def reduce(self, axes, value, over, first, count):
        roll, ordered = self.random.random(), value.exact and value.bound < _LARGEST_EXACT
        total = value._replace(bound=value.bound * count)
        plain = not self.differentiable and not self.script["special"]
        self.features.add("reduction")
        if roll < 0.12 and ordered and plain:
            self.features.add("tuple reduction")
            if self.chance(0.5):
                place = Value("", "int64", 2.0**63)
                return self.define(axes, place, value, body=f"argmax(({first}, {value.text}), {over})")
            if value.dtype != "bool":
                return self.define(axes, total, value, body=f"sum_and_min(({value.text},) * 2, {over})")
        if roll < 0.3 and ordered:
            body = f"te.{self.random.choice(('max', 'min'))}({value.text}, {over})"
            # An empty reduction gives an infinity, which would hide what follows it.
            clamped = f"te.minimum(te.maximum({body}, -9), 9)" if value.dtype in FLOATS else body
            return self.define(axes, value, body=clamped if self.differentiable or self.chance(0.3) else body)
        if roll < 0.4 and value.dtype in INTEGERS:
            reducer = self.random.choice(("parity", "te.prod"))
            return self.define(axes, value._replace(bound=math.inf), body=f"{reducer}({value.text}, {over})")
        over += ", init=1" * self.chance(0.1)
        self.define(axes, total, body=f"te.sum({value.text}, {over})" + " + 1" * self.chance(0.1))

    def expression(self, source, scope):
        value = self.read(source, scope)
        for _ in range(self.random.choice((0, 1, 1, 1, 2))):
            roll = self.random.random()
            if roll < 0.6:
                value = self.combine(value, self.read(self.partner(source, scope), scope))
            elif roll < 0.72 and scope:
                value = self.combine(value, self.read(self.partner(source, scope), scope), "choice", scope)
            else:
                value = self.unary(value, scope)
        return value

    def partner(self, source, scope):
        roll = self.random.random()
        if roll < 0.45:
            shape = self.small([extent for extent in scope.values() if self.chance(0.7)][:3])
            return self.input(shape, source.dtype if self.chance(0.8) else self.random.choice(SIGNED))
        return source if roll < 0.65 else self.random.choice(self.values)

    def combine(self, a, b, operator=None, scope=None):
        if a.dtype != b.dtype:
            a, b = (b, a) if b.dtype in FLOATS and a.dtype not in FLOATS else (a, b)
            b = self.converted(b, a.dtype)
        exact = a.exact and b.exact and max(a.bound, b.bound) < _LARGEST_EXACT
        options = ["+", "+", "*"] + ["-"] * (a.dtype != "bool") + ["maximum", "minimum"] * exact
        options += ["//", "%", "^", "&"] * (a.dtype in INTEGERS)
        operator = operator or self.random.choice(options)
        if operator == "choice":
            text = f"te.if_then_else({self.condition(scope)}, {a.text}, {b.text})"
        elif operator in ("maximum", "minimum"):
            text = f"te.{operator}({a.text}, {b.text})"
        else:
            text = f"({a.text} {operator} {b.text})"
        bound = a.bound * b.bound if operator == "*" else 2 * (a.bound + b.bound)
        return Value(text, a.dtype, bound, a.exact and b.exact)

    def converted(self, value, dtype):
        if value.dtype in FLOATS and not (value.exact and value.bound < _LARGEST_EXACT):
            # Rounding is a step function, so an inexact value may only be renamed.
            return value._replace(text=f'te.const({value.text}, "{dtype}")', dtype=dtype, exact=False)
        if dtype in FLOATS and value.bound > 256:
            return Value(f'te.const({value.text} % 7, "{dtype}")', dtype, 7)
        bound = value.bound if dtype in (*FLOATS, *SIGNED) else 2.0 ** BITS[dtype]
        rounds = not (self.differentiable and dtype in HALVES)
        text = f'{value.text}.astype("{dtype}")' if rounds else f'te.const({value.text}, "{dtype}")'
        return Value(text, dtype, bound)

    def unary(self, value, scope):
        roll = self.random.random()
        if roll < 0.35 and value.dtype in FLOATS and value.bound < 1000:
            form = self.random.choice(_SMOOTH if roll < 0.27 else _SPECIAL)
            return Value(form.format(value.text), value.dtype, value.bound + 3, False)
        if roll < 0.5 and value.exact and value.bound < _LARGEST_EXACT and not self.differentiable:
            return self.converted(value, self.random.choice(_DTYPES))
        if roll < 0.7 and scope:
            return self.combine(value, Value(self.random.choice(list(scope)), "int64", 256), "+")
        if roll < 0.8 and value.dtype in INTEGERS:
            return Value(f"te.popcount({value.text})", value.dtype, 64)
        if roll < 0.8 and value.dtype in FLOATS:
            return value._replace(text=f"({value.text} / 3)", exact=False)
        return self.combine(value, Value(f'te.const(2, "{value.dtype}")', value.dtype, 2))

    def condition(self, scope):
        a, b = self.random.choice(list(scope)), self.random.choice(list(scope))
        exact = [value for value in self.values if value.exact and value.bound < _LARGEST_EXACT]
        if self.chance(0.4):
            return f"{self.read(self.random.choice(exact), scope).text} > 0"
        return self.random.choice((f"{a} <= {b}", f"({a} + {b}) % 3 != 0", f"{a} > 1", f"{a} * 2 < {b} + 3"))

    def read(self, tensor, scope):
        """An element of ``tensor``: padded with a constant where the index could leave it."""
        indices, tests, unused = [], [], list(scope)
        for extent in tensor.shape:
            fitting = [axis for axis in unused if scope[axis] == extent]
            if fitting and self.chance(0.88):
                unused.remove(fitting[0])
                indices.append(fitting[0] if self.chance(0.94) else f"{extent} - 1 - {fitting[0]}")
                continue
            index, test = self.irregular_index(
                extent, scope, self.random.choice(fitting or list(scope) or ["0"])
            )
            indices.append(index)
            tests += [test] if test else []
        text = f"{tensor.text}[{', '.join(indices) or '()'}]"
        if tests:
            text = f'te.if_then_else(te.all({", ".join(tests)}), {text}, te.const(1, "{tensor.dtype}"))'
        return tensor._replace(text=text, shape=())

    def irregular_index(self, extent, scope, axis):
        roll, offset = self.random.random(), self.random.choice((-2, -1, 1, 3))
        if scope and self.lengths[extent] and roll < 0.55:
            if roll < 0.25:
                name, dtype = self.name("y"), self.random.choice(("int64", "int32", "int16"))
                self.script.run(f'{name} = labels("{name}", ({scope[axis]},), {extent}, "{dtype}")')
                self.features.add("gather")
                return f"{name}[{axis}]", None
            if roll < 0.4:
                return f"({axis} + {offset}) % {extent}", None
            return f"te.minimum(te.maximum({axis} + {offset}, 0), {extent} - 1)", None
        other = self.random.choice(list(scope) or ["0"])
        index = self.random.choice(
            (
                f"{axis} + {offset}",
                f"{axis} + {other} - 1",
                f"2 * {axis} - 1",
                f"{axis} // 2",
                f"{axis} - {other}",
            )
        )
        self.features.add("padding")
        return index, f"{index} >= 0, {index} < {extent}"

    def bad_gather(self, source):
        """Ends a program, since a bad index in an element that nothing needs may go unreported."""
        if source.shape and self.lengths[source.shape[-1]]:
            name, axes = self.name("y"), self.axes_over([*source.shape[:-1], self.extent()])
            *_, (last, count) = axes.items()
            bad = self.random.choice((-1, 0, 10**12))
            self.script.run(f'{name} = labels("{name}", ({count},), {source.shape[-1]}, bad={bad})')
            indices = ", ".join([*list(axes)[:-1], f"{name}[{last}]"])
            self.define(axes, source._replace(text=f"{source.text}[{indices}]"))
            if self.chance(0.5):
                self.define(axes, source._replace(text=f"{self.values[-1].text}[{', '.join(axes)}] + 1"))
            self.features.add("bad index")

    def scan(self, source):
        shape = source.shape
        along = self.random.randrange(len(shape)) if shape else None
        if along is None or not self.lengths[shape[along]] or source.dtype == "bool":
            return self.formula(source)
        name, axes = self.name("t"), self.axes_over(shape)
        indices, time = ", ".join(axes), list(axes)[along]
        earlier = [f"{axis} - 1" if axis == time else axis for axis in axes]
        if len(shape) > 1 and self.chance(0.25):
            earlier[along - 1] = f"{shape[along - 1]} - 1 - {earlier[along - 1]}"
        first = _tuple("1" if k == along else extent for k, extent in enumerate(shape))
        step = f"{name}_state[{', '.join(earlier)}]"

        def stage(role, extents, body):
            function = f"lambda {indices}: {body}"
            self.script.run(f'{name}_{role} = te.compute({extents}, {function}, name="{name}_{role}")')

        self.script.run(f'{name}_state = te.placeholder({_tuple(shape)}, "{source.dtype}", "{name}_state")')
        stage("init", first, f"{source.text}[{indices}]")
        if self.chance(0.4):
            stage("carry", _tuple(shape), f"1 - {step}")
            step = f"{name}_carry[{indices}]"
        if self.chance(0.2):
            self.script.run(f'{name}_k = te.reduce_axis((0, 2), "k")')
            stage(
                "update", _tuple(shape), f"te.sum({step} + {source.text}[{indices}], {name}_k, {name}_k > 0)"
            )
        else:
            stage("update", _tuple(shape), f"{step} + {source.text}[{indices}]")
        self.script.run(
            f'{name} = te.scan({name}_init, {name}_update, {name}_state, name="{name}", axis={along})'
        )
        self.keep(name, source._replace(bound=(source.bound + 1) * self.lengths[shape[along]]), shape)
        self.features.add("scan")

    def loop(self, source):
        """An ``ops.scan`` along the first axis, whose step may reduce, multiply, gather or hold a loop."""
        if not source.shape or source.dtype not in ("float32", "float64", "int64") or self.script["special"]:
            return self.formula(source)
        name, (steps, *rest) = self.name("t"), source.shape
        first = self.input(rest, source.dtype)
        bodies = ["c + x", "x - c", "ops.fori_loop(0, 2, lambda i, y: x - y, c)"]
        if rest and self.lengths[rest[-1]]:
            bodies += ["ops.sum(c, -1, keepdims=True) - x", "ops.cumsum(c + x, -1)", "c[..., ::-1] + x"]
            bodies += ["ops.where(ops.zeros_like(c) > 0, ops.sum(c, -1, keepdims=True), c + x)"]
            if self.lengths[rest[-1]] <= 70:
                weights, order = self.input([rest[-1]] * 2, source.dtype), self.name("y")
                self.script.run(f'{order} = labels("{order}", ({rest[-1]},), {rest[-1]})')
                bodies += [f"c @ {weights.text} + x", f"ops.take(c, {order}, -1) + x"] * 2
                bodies += [f"x.at[..., {order}].add(c)"]
        # The choice keeps every value small.
        body = f"ops.where(ops.abs(y := {self.random.choice(bodies)}) < 3.5, y, x)"
        exact = source.exact and source.bound < 1000
        body = body if exact else f"ops.tanh({bodies[0]}).astype(x.dtype)" if source.dtype in FLOATS else "x"
        output = self.random.choice(("n", "c", "n * 2 - x"))
        step = f"lambda c, x: (n := {body}, {output})"
        last = self.chance(0.5)
        self.script.run(
            f"{name} = ops.scan({step}, {first.text}, {source.text}, reverse={self.chance(0.3)})[{1 - last}]"
        )
        result = source._replace(bound=3 * source.bound + 9, exact=exact)
        self.keep(name, result, tuple(rest if last else (steps, *rest)))
        self.features.add("loop")

    def table(self, source):
        """A ``te.recurrence`` that looks in one or two directions, which share a side of some wavefront."""
        if not source.shape or source.dtype not in ("float32", "float64", "int64") or self.script["special"]:
            return self.formula(source)
        name, axes = self.name("t"), self.axes_over(source.shape)
        signs = [self.random.choice((-1, 1)) for _ in axes]
        reads = []
        for _ in range(self.random.choice((1, 2, 2, 3))):
            steps = [self.random.choice((0, 0, 1, 1, 2)) for _ in axes]
            steps[self.random.randrange(len(axes))] = 1
            moved = (f"{axis} + {sign * step}" for axis, sign, step in zip(axes, signs, steps, strict=True))
            reads.append(f"a[{', '.join(moved)}]")
        exact, own = source.exact and source.bound < 1000, f"{source.text}[{', '.join(axes)}]"
        total = f"({own} + {' - '.join(reads)})"
        smooth = f"te.tanh({total} * 0.25)" if source.dtype in FLOATS else total
        body = f"te.if_then_else(te.abs({total}) < 3.5, {total}, {own})" if exact else smooth
        function = f"lambda a, {', '.join(axes)}: {body}"
        arguments = f'{_tuple(source.shape)}, {function}, "{source.dtype}", "{name}", outside=1'
        self.script.run(f"{name} = te.recurrence({arguments})")
        self.keep(name, source._replace(bound=source.bound + 3, exact=exact), source.shape)
        self.features.add("table")

    def scatter(self, source):
        if not source.shape or source.dtype == "bool" or self.differentiable:
            return self.formula(source)
        name, labels, axes = self.name("t"), self.name("y"), self.axes_over(source.shape)
        k = self.random.randrange(len(axes))
        shape, places = list(source.shape), list(axes)
        shape[k], places[k] = self.extent(self.random.randint(1, 6)), f"{labels}[{places[k]}]"
        self.script.run(f'{labels} = labels("{labels}", ({source.shape[k]},), {shape[k]})')
        head = f"lambda {', '.join(axes)}:"
        where = f", {head} {self.condition(axes)}" if self.chance(0.3) else ""
        self.script.run(
            f'{name} = scatter("{name}", {_tuple(shape)}, {source.text}, {head} {_tuple(places)}{where})'
        )
        self.keep(name, source._replace(bound=source.bound * self.volume(source.shape)), tuple(shape))
        self.features.add("scatter")

    def along(self, source):
        """Return an axis that is not empty, if the values are exact enough to be compared."""
        axes = [k for k, extent in enumerate(source.shape) if self.lengths[extent]]
        return self.random.choice(axes) if axes and source.exact and source.bound < _LARGEST_EXACT else None

    def operator(self, feature, text, like, shape):
        name = self.name("t")
        self.script.run(f"{name} = {text}")
        self.keep(name, like, tuple(shape))
        self.features.add(feature)

    def order(self, source):
        if (k := self.along(source)) is None:
            return self.formula(source)
        shape, x, down, roll = list(source.shape), source.text, self.chance(0.5), self.random.random()
        positions = Value("", "int64", 2.0**63)
        if roll < 0.15 and not self.differentiable:
            text = f'ops.searchsorted(ops.sort({x}), {x}, "{"right" if down else "left"}")'
            return self.operator("sort", text, positions, shape)
        if roll > 0.85 and source.dtype in FLOATS:
            like = source._replace(exact=False)
            return self.operator("sort", f"ops.median({x}, {k})", like, shape[:k] + shape[k + 1 :])
        if roll < 0.6:
            shape[k] = self.extent(f"({shape[k]} + 2) // 3" if self.chance(0.7) else 1)
        part = 0 if self.differentiable else self.chance(0.4)
        self.operator(
            "sort", f"ops.top_k({x}, {shape[k]}, {k}, {down})[{part}]", [source, positions][part], shape
        )

    def segments(self, source):
        if self.along(source) is None or source.dtype == "bool":
            return self.formula(source)
        ids, x, (rows, *rest) = self.name("y"), source.text, source.shape
        updates = self.chance(0.4) and self.lengths[rows]
        count = rows if updates else self.extent(self.random.randint(1, 6))
        self.script.run(f'{ids} = labels("{ids}", ({rows},), {count})')
        how = self.random.choice(("set", "add") if updates else ("sum", "max", "min"))
        text = f"{x}.at[{ids}].{how}({x} * 2)" if updates else f"ops.segment_{how}({x}, {ids}, {count})"
        if how in ("max", "min") and source.dtype in FLOATS:
            text = f"ops.clip({text}, -9, 9)"
        bound = source.bound * 3 * (self.lengths[rows] + 1)
        self.operator("segments", text, source._replace(bound=bound), [count, *rest])

    def masked_rows(self, source):
        """A reduction, of which a mask in the data keeps some rows."""
        self.reduction(source)
        source = self.values[-1]
        if not source.shape or source.dtype not in FLOATS:
            return
        axes = self.axes_over(source.shape)
        row = self.random.choice(list(axes))
        mask = self.input([axes[row]], "int32")
        sides = [f"{source.text}[{', '.join(axes)}]", self.random.choice(("0.0", "1.0"))]
        text = f"te.if_then_else({mask.text}[{row}] > 0, {', '.join(self.random.sample(sides, 2))})"
        self.define(axes, source._replace(text=text, bound=source.bound + 1))
        self.features.add("masked rows")

    def window(self, source):
        shape, x = list(source.shape), source.text
        if len(shape) not in (2, 3) or source.dtype not in FLOATS or self.along(source) is None:
            return self.formula(source)
        if not self.lengths[shape[-1]]:
            return self.formula(source)
        stride, roll = self.random.randint(1, 3), self.random.random()
        shape[-1] = self.extent(f"({shape[-1]} - 1) // {stride} + 1")
        like = source._replace(bound=source.bound * 3 * LARGEST_INPUT * self.volume(shape[-2:-1]))
        if roll < 0.4:
            weight = self.input([self.extent(2), shape[-2], self.extent(3)], source.dtype)
            text, shape[-2] = f"te.nn.conv1d({x}, {weight.text}, None, {stride}, 1)", weight.shape[0]
        else:
            text, like = f"te.nn.{'max' if roll < 0.7 else 'avg'}_pool1d({x}, 3, {stride}, 1)", source
        self.operator("window", text, like._replace(exact=roll < 0.7), shape)

    def finite_floats(self, source):
        """Whether ``source`` has elements, all small whole numbers in float32 or float64."""
        is_full = source.shape and all(self.lengths[extent] for extent in source.shape)
        is_small = source.exact and source.bound <= 60 and not self.script["special"]
        return is_full and is_small and source.dtype in ("float32", "float64")

    def running(self, source):
        """Associative scans, and the running sums that the rewrites look for."""
        if not self.finite_floats(source):
            return self.formula(source)
        x, k = source.text, self.along(source)
        affine = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])"
        exact = (
            f"ops.cummax({x}, {k})",
            f"ops.cumsum({x}, {k})",
            f"ops.associative_scan({affine}, (ops.sign({x}), {x}), {self.chance(0.5)}, {k})[1]",
        )
        rounded = (
            f"ops.logcumsumexp({x}, {k})",
            f"ops.log(ops.cumsum(ops.exp({x}), {k}))",
            f"ops.cumsum({x} * ops.exp({x} / 4), {k}) / ops.cumsum(ops.exp({x} / 4), {k})",
        )
        text = self.random.choice(exact + rounded)
        like = source._replace(bound=source.bound * self.lengths[source.shape[k]] + 9, exact=text in exact)
        self.operator("running", text, like, source.shape)

    def along_axis(self, source):
        if (k := self.along(source)) is None or source.dtype == "bool":
            return self.formula(source)
        ids, x, counts = self.name("y"), source.text, self.chance(0.3)
        places = self.extent(self.random.randint(1, 6)) if counts else source.shape[k]
        self.script.run(f'{ids} = labels("{ids}", {_tuple(source.shape)}, {places})')
        like = source._replace(bound=source.bound * 3 * (self.volume(source.shape) + 1))
        if counts:
            return self.operator("segments", f"ops.bincount({ids}, {x}, {places})", like, [places])
        text = f"ops.{self.random.choice(('put', 'add'))}_along_axis({x}, {ids}, {x} * 2, {k})"
        self.operator("segments", text, like, source.shape)

    def resized(self, source):
        """Windows over the last one or two axes."""
        if not self.finite_floats(source):
            return self.formula(source)
        rank = self.random.randint(1, min(len(source.shape), 2))
        others, sides = source.shape[:-rank], source.shape[-rank:]
        channels = self.extent(" * ".join(others) or 1)
        x, roll = f"{source.text}.reshape({_tuple(('1', channels, *sides))})", self.random.random()
        sizes = [self.extent(self.random.randint(1, 9)) for _ in sides]
        if roll < 0.25:
            text = f"adaptive_{self.random.choice(('avg', 'max'))}_pool{rank}d({x}, {_tuple(sizes)})"
        elif roll < 0.65:
            smooth = ("linear",) if rank == 1 else ("bilinear", "bicubic")
            mode = self.random.choice(("nearest", "nearest-exact", "area", *smooth, *smooth))
            options = (
                ("", ", align_corners=True", ", antialias=True")[: rank + 1] if mode in smooth else ("",)
            )
            text = f'interpolate({x}, {_tuple(sizes)}, mode="{mode}"{self.random.choice(options)})'
        elif roll < 0.85:
            sizes = [self.extent(f"{side} // 2 + 1") for side in sides]
            text = f"{self.random.choice(('avg', 'max'))}_pool{rank}d({x}, 3, 2, 1, ceil_mode=True)"
        else:
            weight, sizes = (
                self.input([channels, self.extent(1), *[self.extent(2)] * rank], source.dtype),
                sides,
            )
            groups = self.lengths[channels]
            text = f'conv{rank}d({x}, {weight.text}, padding="same", dilation=2, groups={groups})'
            if not isinstance(self.script[channels], int):
                return self.formula(source)
        shape = (*others, *sizes)
        like = source._replace(bound=source.bound * 4 * LARGEST_INPUT, exact=False)
        self.operator("window", f"te.nn.{text}.reshape({_tuple(shape)})", like, shape)

    def differences(self, source):
        if not self.finite_floats(source):
            return self.formula(source)
        x, shape, roll = source.text, source.shape, self.random.random()
        like = source._replace(bound=source.bound * 2 * self.lengths[shape[-1]])
        if len(shape) < 2 or roll < 0.3:
            return self.operator("differences", f"ops.diff({x}, 1, {self.along(source)}, 0)", like, shape)
        if roll < 0.6 or self.volume((*shape, shape[-2])) > 8 * _MOST_ELEMENTS:
            length = self.extent(f"te.minimum({shape[0]}, {shape[1]})")
            return self.operator("differences", f"ops.diagonal({x})", like, (*shape[2:], length))
        text = f"ops.cdist({x}, {x} + 1, {self.random.choice((1, 2, 3))})"
        self.operator("differences", text, like._replace(exact=False), (*shape[:-1], shape[-2]))

    def alignment(self, source):
        """The sequence losses, with lengths that leave every alignment possible."""
        if not self.finite_floats(source) or len(source.shape) < 2 or self.volume(source.shape) > 600:
            return self.formula(source)
        *others, steps, classes = source.shape
        batch = self.extent(" * ".join(others) or 1)
        x = f"{source.text}.reshape({batch}, {steps}, {classes})"
        ids, lengths = self.name("y"), self.name("y")
        self.script.run(f'{ids} = labels("{ids}", ({batch}, {steps}), {classes})')
        self.script.run(f'{lengths} = labels("{lengths}", ({batch},), {steps}) + 1')
        logits = f"ops.pad({x}, ((0, 0), (0, 0), (1, 0)))"
        lattice = f"{logits}[:, :, None] + ops.arange({steps} + 1)[:, None]"
        text = self.random.choice(
            (
                f"ctc_loss({logits}.swapaxes(0, 1), {ids} + 1, {lengths}, {lengths} // 2",
                f"rnnt_loss({lattice}, {ids} + 1, {lengths}, {lengths} // 2, 0",
                f"crf_loss({x}, {ids}, ops.eye({classes}, dtype={x}.dtype), {lengths}",
                f"soft_dtw({x} / 8, {x}[:, ::-1] / 8, 1.0, {lengths}",
            )
        )
        like = source._replace(bound=source.bound**2 * self.volume(source.shape) + 9, exact=False)
        self.operator("alignment", f'te.nn.{text}, reduction="none")', like, [batch])

    def softmax(self, source):
        """The forms that the algebraic rewrites look for."""
        if not source.shape or source.dtype not in FLOATS or not source.exact or source.bound > 60:
            return self.formula(source)
        if self.script["special"] or not all(self.lengths[extent] for extent in source.shape):
            return self.formula(source)
        name, x, axis = self.name("t"), source.text, self.random.randrange(len(source.shape))
        forms = (
            f"ops.softmax({x}, {axis})",
            f"ops.log_softmax({x}, {axis})",
            f"{x} - ops.log(ops.sum(ops.exp({x}), {axis}, keepdims=True))",
        )
        self.script.run(f"{name} = {self.random.choice(forms)}")
        self.keep(name, source._replace(exact=False, bound=2 * source.bound + 9), source.shape)
        self.features.add("softmax")


def _tuple(items):
    items = list(items)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
