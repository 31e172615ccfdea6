"""Write random schedules. The writer knows nothing of legality: it tries, and the primitives decide."""

import itertools

from tedsl.lang.tensor import LoopOp, same_shape

_FACTORS = (1, 2, 2, 3, 3, 4, 4, 4, 5, 8, 8, 16)
_THREADS = ("threadIdx.x", "threadIdx.x", "threadIdx.y", "blockIdx.x", "blockIdx.y", "clusterIdx.x")
_SCOPES = ("local", "local", "local", "shared", "shared", "global", "global", "warp", "wmma.matrix_a")
_WEIGHTS = {
    "split": 9, "fuse": 4, "reorder": 5, "tile": 2, "align": 1.5, "vectorize": 6, "unroll": 2, "parallel": 3,
    "bind": 0.4, "compute_at": 10, "compute_with": 6, "compute_inline": 2.5, "compute_root": 0.5,
    "cache_read": 2.5, "cache_write": 2.5, "rfactor": 4, "set_scope": 0.5, "reorder_storage": 1,
    "prefetch": 1, "stream": 0.7, "store_in": 2, "serial": 0.6, "set_store_predicate": 0.1,
    "storage_align": 0.8, "double_buffer": 0.8, "tensorize": 0.05, "pack": 3, "rematerialize": 1,
    "pragma": 1,
}  # fmt: skip
PRIMITIVES = (*_WEIGHTS, "rewrite")


class ScheduleWriter:
    def __init__(self, script, random):
        self.script, self.random = script, random
        self.on_gpu = script["target"].startswith("cuda")
        self.counter = itertools.count()
        self.made = {}

    def chance(self, probability):
        return self.random.random() < probability

    def write(self, has_half_product=False):
        # Under a random schedule, a product of that size could keep the emulator busy for minutes.
        if has_half_product or self.chance(0.45 if self.on_gpu else 0.18):
            choices = self.random.choice((None, self.random.randrange(100)))
            options = f"choices={choices}, rewrites={self.chance(0.6)}, tiny_caches={self.chance(0.4)}"
            options += f", memory_budget={self.random.choice((None, None, 64, 256, 2048))}"
            self.script.run(f"s = automatic(outputs, {options})")
            if any(stage._tensorized for stage in self.stages()) and self.chance(0.35):
                self.disturb()
            return
        self.script.run("s = te.create_schedule(outputs)")
        if self.chance(0.1):
            self.rewrite()
        # Most bugs need a few primitives together, which is likelier when each case leaves some out.
        weights = [weight * self.random.choice((0.1, 1, 1, 2)) for weight in _WEIGHTS.values()]
        for primitive in self.random.choices(list(_WEIGHTS), weights, k=self.random.randint(3, 14)):
            if stages := self.stages(primitive == "compute_root"):
                getattr(self, primitive)(self.random.choice(stages))
        if self.on_gpu:
            self.bind_everything()

    def disturb(self):
        """Edit a schedule for tensor cores. Lowering must refuse the result, or compute it rightly."""
        self.script.run("by_hand()")
        edits = (self.reorder, self.serial, self.tensorize, self.storage_align, self.double_buffer)
        for _ in range(self.random.randint(1, 2)):
            stages = [each for each in self.stages() if each._tensorized or each._scope == "shared"]
            if stages:
                self.random.choice((*edits, self.reorder_storage, self.compute_at))(
                    self.random.choice(stages)
                )

    def stages(self, inlined_too=False):
        return [
            stage
            for stage in self.script["s"].stages
            if isinstance(stage.op, LoopOp) and (inlined_too or not stage._inlined)
        ]

    def text(self, stage, axis):
        for attribute in "axis", "reduce_axis":
            for position, own in enumerate(getattr(stage.op, attribute)):
                if own is axis:
                    return f"{_stage(stage)}.op.{attribute}[{position}]"
        if axis not in self.made:
            position = next(k for k, leaf in enumerate(stage.leaf_iter_vars) if leaf is axis)
            return f"{_stage(stage)}.leaf_iter_vars[{position}]"
        return self.made[axis]

    def loop(self, stage, kind=None):
        leaves = [leaf for leaf in stage.leaf_iter_vars if kind in (None, leaf.kind)]
        return self.random.choice(leaves) if leaves else self.loop(stage) if kind else None

    def call(self, stage, primitive, *arguments, results=0):
        """Apply a primitive, and return the axes that it made, or None if it was refused."""
        if any(argument is None for argument in arguments):
            return None
        texts = [each if isinstance(each, str) else self.text(stage, each) for each in arguments]
        names = [f"a{next(self.counter)}" for _ in range(results)]
        line = f"{_stage(stage)}.{primitive}({', '.join(texts)})"
        if not self.script.run(f"{', '.join(names)} = {line}" if names else line):
            return None
        self.made |= {self.script[name]: name for name in names}
        return [self.script[name] for name in names]

    def factor(self):
        if (sizes := self.script["s"].sizes) and self.chance(0.08):
            return f"s.sizes[{self.random.randrange(len(sizes))}] // 2"
        return str(self.random.choice(_FACTORS))

    def split(self, stage, axis=None):
        how = f"{'nparts' if self.chance(0.2) else 'factor'}={self.factor()}"
        return self.call(stage, "split", self.loop(stage) if axis is None else axis, how, results=2)

    def fuse(self, stage):
        leaves = stage.leaf_iter_vars
        start = self.random.randrange(max(len(leaves) - 1, 1))
        fused = self.call(
            stage, "fuse", *leaves[start : start + self.random.choice((0, 2, 2, 2, 2, 3))], results=1
        )
        if fused and self.chance(0.4):
            self.split(stage, fused[0])

    def reorder(self, stage):
        if len(leaves := stage.leaf_iter_vars) > 1:
            self.call(stage, "reorder", *self.random.sample(leaves, self.random.randint(2, len(leaves))))

    def tile(self, stage):
        if len(leaves := stage.leaf_iter_vars) > 1:
            self.call(stage, "tile", *self.random.sample(leaves, 2), self.factor(), self.factor(), results=4)

    def align(self, stage):
        multiple = str(self.random.choice((2, 3, 4, 8)))
        tensor = [self.input_of(stage)] if self.chance(0.4) else []
        aligned = self.call(stage, "align", self.loop(stage), multiple, *tensor, results=1)
        if aligned and self.chance(0.7):
            self.call(stage, "split", aligned[0], multiple, results=2)

    def vectorize(self, stage):
        last = stage.leaf_iter_vars and self.chance(0.6)
        self.call(stage, "vectorize", stage.leaf_iter_vars[-1] if last else self.loop(stage))

    def unroll(self, stage, primitive="unroll", *arguments):
        # Long unrolled loops cost compile time and find nothing that short ones do not.
        axis = self.loop(stage)
        if axis is not None and self.script.number(axis.extent) <= 5:
            self.call(stage, primitive, axis, *arguments)

    def parallel(self, stage):
        self.call(stage, "parallel", self.loop(stage))

    def serial(self, stage):
        self.call(stage, "serial", self.random.choice(list(stage._kinds) or [self.loop(stage)]))

    def bind(self, stage):
        if self.on_gpu and self.chance(0.5):
            self.bind_to(stage, self.loop(stage), self.random.choice(_THREADS))
        else:
            self.unroll(stage, "bind", 'te.thread_axis("vthread")')

    def bind_to(self, stage, axis, tag):
        return self.call(stage, "bind", axis, f'te.thread_axis("{tag}")')

    def bind_everything(self):
        """Give each launch some blocks and threads, without which the verifier would refuse nearly all."""
        for stage in reversed(self.stages()):
            if stage._attached and self.chance(0.3):
                self.unroll(stage, "bind", 'te.thread_axis("vthread")')
            if stage._at or stage._scan:
                if self.chance(0.3):
                    self.bind_to(stage, self.loop(stage), "threadIdx.x")
            elif not stage._with:
                free = [leaf for leaf in stage.leaf_iter_vars if leaf not in stage._kinds]
                if not any(leaf.kind == "spatial" for leaf in free):
                    free[:0] = self.call(stage, "fuse", results=1) or ()
                spatial = [leaf for leaf in free if leaf.kind == "spatial"]
                for leaf in spatial[:1]:
                    self.bind_to(stage, leaf, self.random.choice(("blockIdx.x", "blockIdx.x", "threadIdx.y")))
                rest = [leaf for leaf in free if not spatial or leaf is not spatial[0]]
                if rest and self.chance(0.8):
                    self.bind_to(stage, self.random.choice(rest), "threadIdx.x")
                    if self.chance(0.2):
                        self.set_store_predicate(stage)

    def set_store_predicate(self, stage):
        predicate = f'te.thread_axis("threadIdx.x").var.equal({self.random.choice((0, 0, 1))})'
        self.call(stage, "set_store_predicate", predicate)

    def compute_at(self, stage):
        schedule = self.script["s"]
        inner = [each for each in self.stages() if schedule._readers(each)]
        if inner and self.chance(0.9):
            stage = parent = self.random.choice(inner)
            while (readers := schedule._readers(parent)) and (
                parent is stage or parent._inlined or self.chance(0.2)
            ):
                parent = self.random.choice(readers)
        else:
            parent = self.random.choice(self.stages())
        if not parent._inlined and (axis := self.loop(parent)) is not None:
            self.call(stage, "compute_at", _stage(parent), self.text(parent, axis))

    def compute_with(self, stage):
        others = [each for each in self.stages() if each is not stage and each.leaf_iter_vars]
        if not others or not stage.leaf_iter_vars:
            return
        alike = [each for each in others if each.leaf_iter_vars[0].extent is stage.leaf_iter_vars[0].extent]
        leader = self.random.choice(alike or others)
        if alike and self.chance(0.4):
            factor = self.factor()
            for each in stage, leader:
                self.call(each, "split", each.leaf_iter_vars[0], factor, results=2)
        pairs = zip(stage.leaf_iter_vars, leader.leaf_iter_vars, strict=False)
        shared = [b for _, b in itertools.takewhile(lambda pair: pair[0].extent is pair[1].extent, pairs)]
        axis = self.random.choice(shared or leader.leaf_iter_vars)
        self.call(stage, "compute_with", _stage(leader), self.text(leader, axis))

    def compute_inline(self, stage):
        self.call(stage, "compute_inline")

    def compute_root(self, stage):
        self.call(stage, "compute_root")

    def input_of(self, stage):
        if not stage.op.input_tensors:
            return None
        tensor = self.random.choice(stage.op.input_tensors)
        if (producer := self.script["s"][tensor])._inlined and self.chance(0.7):
            return self.input_of(producer)
        return f"{_stage(self.script['s'][tensor])}.output({tensor.value_index or ''})"

    def cache_read(self, stage):
        if tensor := self.input_of(stage):
            only = f", read={self.random.randrange(2)}" * self.chance(0.15)
            self.add_stage(
                stage, f's.cache_read({tensor}, "{self.random.choice(_SCOPES)}", [{_stage(stage)}]{only})'
            )

    def pack(self, stage):
        roots = (*stage.op.axis, *stage.op.reduce_axis)
        free = self.random.choice(stage.op.reads).free if stage.op.reads else set(roots)
        axes = [axis for axis in roots if axis in free]
        if axes and self.chance(0.4) and axes[-1] in set(stage.leaf_iter_vars):
            axes[-1:] = self.split(stage, axes[-1]) or axes[-1:]
        self.random.shuffle(axes)
        listed = ", ".join(self.text(stage, axis) for axis in axes)
        only = f", read={self.random.randrange(2)}" * self.chance(0.15)
        self.add_stage(
            stage, f's.pack({_stage(stage)}.output(), [{listed}], "{self.random.choice(_SCOPES)}"{only})'
        )

    def cache_write(self, stage):
        self.add_stage(stage, f's.cache_write({_stage(stage)}.output(), "{self.random.choice(_SCOPES)}")')

    def rematerialize(self, stage):
        if tensor := self.input_of(stage):
            self.add_stage(stage, f"s.rematerialize({tensor}, [{_stage(stage)}])")

    def rfactor(self, stage):
        stage = self.random.choice([each for each in self.stages() if each.op.reduce_axis] or [stage])
        if (axis := self.loop(stage, "reduce")) is not None:
            if self.chance(0.6):
                axis = self.random.choice(self.split(stage, axis) or [axis])
            place = self.random.choice((0, 0, -1, 1))
            self.add_stage(stage, f"s.rfactor({_stage(stage)}.output(), {self.text(stage, axis)}, {place})")

    def add_stage(self, reader, line):
        if self.script.run(line) and self.chance(0.9 if self.on_gpu else 0.6):
            *_, added = self.script["s"]._stages.values()
            if (axis := self.loop(reader)) is not None:
                self.call(added, "compute_at", _stage(reader), self.text(reader, axis))
                if added._scope == "shared" and self.chance(0.5):
                    self.double_buffer(added)

    def set_scope(self, stage):
        self.call(stage, "set_scope", f'"{self.random.choice(_SCOPES)}"')

    def reorder_storage(self, stage):
        self.call(stage, "reorder_storage", *self.random.sample(stage.op.axis, len(stage.op.axis)))

    def storage_align(self, stage):
        factor = self.random.choice((2, 3, 8, 16, 16))
        axis = self.random.choice(stage.op.axis[:-1] or [None])
        self.call(stage, "storage_align", axis, str(factor), str(self.random.choice((0, 1, factor // 2))))

    def double_buffer(self, stage):
        tiles = [each for each in self.stages() if each._scope == "shared"]
        self.call(self.random.choice(tiles or [stage]), "double_buffer", str(self.random.randint(1, 4)))

    def tensorize(self, stage):
        stage = self.random.choice([each for each in self.stages() if each._tensorized] or [stage])
        if stage._tensorized:
            self.call(stage, "serial", stage._tensorized.axis)
        self.call(
            stage, "tensorize", self.random.choice(stage.leaf_iter_vars[-6:] or [None]), '"mma.m16n8k16"'
        )

    def prefetch(self, stage):
        offset = f"{self.random.randrange(4)}{', along=0' * self.chance(0.3)}"
        self.call(stage, "prefetch", self.input_of(stage), self.loop(stage), offset)

    def pragma(self, stage):
        name = self.random.choice(('"auto_unroll_max_step"', '"auto_unroll_max_extent"'))
        self.call(stage, "pragma", self.loop(stage), name, str(self.random.choice((0, 4, 16, 64))))

    def stream(self, stage):
        self.call(stage, "stream")

    def store_in(self, stage):
        outputs = self.script["outputs"]
        pairs = [
            (each, k)
            for each in self.stages()
            for k, output in enumerate(outputs)
            if each.origin_op is not output.op and same_shape(each.output().shape, output.shape)
        ]
        stage, k = self.random.choice(pairs or [(stage, 0)])
        self.call(stage, "store_in", f"outputs[{k}]")

    def rewrite(self):
        from tedsl.rewrite import REWRITES

        for name in self.random.sample(list(REWRITES), self.random.randint(1, len(REWRITES))):
            self.script.run(f's.rewrite("{name}")')


def _stage(stage):
    return f's["{stage.name}"]'
