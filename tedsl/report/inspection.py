"""``Inspection``: every step from a graph to machine code, each worked out when it is first asked for."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tedsl.codegen.pipeline import FIRST_PASS, emit_cuda, emit_llvm, lower
from tedsl.codegen.verify import Finding, refusal
from tedsl.driver.build import build, verify
from tedsl.driver.jit import Jitted, jit
from tedsl.driver.program import Program
from tedsl.driver.targets import resolve_target
from tedsl.errors import DTypeError, ShapeError, TargetError
from tedsl.files import save
from tedsl.ir.cached import cached_property
from tedsl.ir.expr import Expr
from tedsl.ir.stmt import Function
from tedsl.lang.tensor import PlaceholderOp, Tensor
from tedsl.report.graph import Node, graph_nodes, graph_text
from tedsl.report.plan import Plan, plan_of
from tedsl.report.roofline import Measurement, measure
from tedsl.report.work import Work, count_work
from tedsl.runtime.kernel import Kernel
from tedsl.schedules.schedule import Schedule
from tedsl.target import Target

_SOURCES = {"llvm": ("llvm", "asm"), "cuda": ("cuda", "ptx")}


def inspect(subject: Any, /, *args: Any, target: str | Target | None = None, **keywords: Any) -> Inspection:
    """Inspect a function for some arguments, ``inspect(fn, x, t)``, or a schedule, ``inspect(s, args)``.

    A function's arguments are arrays, with which it can be timed, or placeholders. For a schedule,
    pass the kernel's inputs after ``args`` to have it timed.
    """
    if isinstance(subject, Schedule):
        if not args or keywords or not isinstance(args[0], list | tuple):
            raise DTypeError("a schedule needs its list of arguments: inspect(s, [x, y], target=...)")
        given = (lambda: args[1:]) if args[1:] else None
        return Inspection(subject, args[0], resolve_target(target or "llvm"), inputs=given)
    jitted = subject if isinstance(subject, Jitted) else jit(subject)
    program, inputs = jitted.program(*args, **keywords), jitted.kernel_inputs(*args, **keywords)
    if target is not None:
        program = dataclasses.replace(program, target=resolve_target(target))
    if not program.outputs:
        raise DTypeError(f"{program.name} returns no tensor, so there is nothing to inspect")
    symbolic = any(isinstance(each, Tensor | Expr) for each in inputs)
    return Inspection.of(program, None if symbolic else lambda: inputs)


class Inspection:
    """What ``inspect`` returns. In a notebook it shows the whole page."""

    def __init__(
        self,
        schedule: Schedule,
        args: Sequence[Any],
        target: Target,
        name: str = "main",
        inputs: Callable[[], Sequence[Any]] | None = None,
    ) -> None:
        self.schedule, self.args, self.target, self.name = schedule, list(args), target, name
        self.program: Program | None = None
        self.foreign_files: Collection[str] = ()
        """Files that are on the stack, but are not the user's source."""
        self._inputs = inputs

    @classmethod
    def of(cls, program: Program, inputs: Callable[[], Sequence[Any]] | None = None) -> Inspection:
        inspection = cls(program.schedule(), program.args, program.target, program.name, inputs)
        inspection.program = program
        return inspection

    @cached_property
    def findings(self) -> list[Finding]:
        return self.program.verify() if self.program else verify(self.schedule, self.args, self.target)

    @cached_property
    def kernel(self) -> Kernel:
        if self.program:
            return self.program.build()
        return build(self.schedule, self.args, self.target, self.name)

    @property
    def passes(self) -> dict[str, Function]:
        """The loop IR after each pass, in order. A program that the verifier refuses has only the first."""
        return self._compiled[0]

    @property
    def emitted(self) -> str:
        """The emitter's own text: CUDA C, or LLVM IR that LLVM has not yet optimised."""
        if self.findings:
            raise refusal(self.findings)
        return self._compiled[1]

    @cached_property
    def _compiled(self) -> tuple[dict[str, Function], str]:
        passes: dict[str, Function] = {}

        def observe(name: str, function: Function) -> None:
            again = sum(each.partition(".")[0] == name for each in passes)
            passes[f"{name}.{again + 1}" if again else name] = function

        if self.program:
            function = self.program.lower(observe=observe)
        else:
            function = lower(self.schedule, self.args, self.target, name=self.name, observe=observe)
        if self.findings:
            return passes if self._refused_late else {FIRST_PASS: passes[FIRST_PASS]}, ""
        emit = emit_cuda if self.target.kind == "cuda" else emit_llvm
        return passes, emit(function, self.target, observe).source

    @property
    def _refused_late(self) -> bool:
        return any(finding.kind == "divergent-barrier" for finding in self.findings)

    @cached_property
    def nodes(self) -> list[Node]:
        return graph_nodes(self.schedule, self.args, self.passes[FIRST_PASS])

    def graph(self) -> str:
        """Return the dataflow graph as a table, with each stage's tag and the group that it is fused into."""
        return graph_text(self.nodes)

    def plan(self) -> Plan:
        """Return what is stored and why, what is computed again, and the peak workspace."""
        if self.findings:
            raise refusal(self.findings)
        return plan_of(self.schedule, self.passes, self.target, self.sizes)

    def ir(self, after: str = FIRST_PASS) -> str:
        """Return the loop IR after a pass."""
        return str(self.passes[self._pass(after)])

    def diff(self, name: str) -> str:
        """Return what a pass changed, as a unified diff. It is empty if the pass found nothing to do."""
        names, name = list(self.passes), self._pass(name)
        previous = names[names.index(name) - 1] if name != names[0] else None
        before = self.ir(previous).splitlines() if previous else []
        lines = difflib.unified_diff(
            before, self.ir(name).splitlines(), previous or "schedule", name, lineterm=""
        )
        return "\n".join(lines)

    def _pass(self, name: str) -> str:
        if name == "last":
            return list(self.passes)[-1]
        if name not in self.passes:
            if self.findings and not self._refused_late:
                raise refusal(self.findings)
            raise ShapeError(f"there is no pass {name!r}; use one of {', '.join(self.passes)} or last")
        return name

    @property
    def source_kinds(self) -> tuple[str, ...]:
        return _SOURCES[self.target.kind]

    def source(self, kind: str | None = None) -> str:
        """Return the generated code: "llvm" or "asm" for a CPU, "cuda" or "ptx" for a GPU."""
        return self.kernel.get_source(kind)

    def work(self) -> Work | None:
        """Count the bytes and the operations that the result needs. None means that a size is unknown."""
        return count_work(self.schedule, self.args, self.sizes)

    def measure(self, seconds: float = 1.0, with_peak: bool = True) -> Measurement:
        """Time the kernel, alternating with a kernel that only reads and writes as many bytes."""
        if self._inputs is None:
            raise TargetError("timing needs arrays, and this inspection was made with placeholders")
        kernel, work = self.kernel, self.work()
        assert work
        return measure(kernel, self._inputs, work, seconds, with_peak)

    @cached_property
    def sizes(self) -> dict[Expr, int]:
        """The value of each symbolic size in the arrays that were given."""
        sizes: dict[Expr, int] = {}
        if self._inputs is None or not self.schedule.sizes:
            return sizes
        given = (
            each for each in self.args if not isinstance(each, Tensor) or isinstance(each.op, PlaceholderOp)
        )
        for argument, value in zip(given, self._inputs(), strict=False):
            pairs = (
                zip(argument.shape, value.shape, strict=False)
                if isinstance(argument, Tensor)
                else [(argument, value)]
            )
            sizes |= {
                extent: int(length)
                for extent, length in pairs
                if isinstance(extent, Expr) and extent.dtype == "int64"
            }
        return sizes

    def html(self, timed: bool = True) -> str:
        """Return one page that needs no network. With ``timed``, the kernel is run, if it can be."""
        from tedsl.report.page import page

        return page(self, timed)

    def save(self, path: str | os.PathLike[str], timed: bool = True) -> None:
        save(path, self.html(timed).encode())

    def _repr_html_(self) -> str:
        import html

        # A frame keeps the page's styles and the notebook's apart.
        content = html.escape(self.html(timed=False))
        style = "width:100%;height:860px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{content}"></iframe>'

    def __repr__(self) -> str:
        return f"<Inspection of {self.name} for {str(self.target)!r}: {len(self.findings)} findings>"
