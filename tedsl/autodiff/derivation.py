"""What a gradient is the gradient of, so that a rewrite of the forward graph can derive it again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tedsl.autodiff.batching import batched
from tedsl.autodiff.copying import Copier, dependencies
from tedsl.autodiff.custom import Backward
from tedsl.autodiff.reverse import Sweep, Variable
from tedsl.autodiff.terms import Term
from tedsl.autodiff.trees import leaves
from tedsl.errors import Location
from tedsl.ir import fold
from tedsl.ir.expr import Expr, Read
from tedsl.lang.declare import placeholder
from tedsl.lang.tensor import ComputeOp, Operation, Tensor


@dataclass(frozen=True, eq=False)
class Derivation:
    """The gradients of ``sum(output * head)`` for ``variables``. Extra axes of ``head`` lead each."""

    output: Tensor
    variables: tuple[Variable, ...]
    head: Tensor | None
    location: Location | None
    backwards: dict[int, Backward] = field(default_factory=dict)
    copies: Mapping[Operation, Operation] = field(default_factory=dict)
    """What rewrites have made of the operations that ``backwards`` were traced with."""

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.output, *self.variables, self.head) if isinstance(each, Tensor)]

    def gradients(self) -> list[Tensor]:
        """Return a gradient for each variable, whose ``derivation`` says where it came from."""
        results = []
        for position, tensor in enumerate(self._derive()):
            summary = "gradient", (self.output, self.variables[position], self.head)
            op = tensor.op.revised(derivation=Origin(self, position), summary=summary)
            results.append(op.output(0))
        return results

    def again(self, copier: Copier) -> list[Tensor]:
        """Return the gradients of the copy that ``copier`` has made of ``tensors``."""
        variables = tuple(map(copier.current, self.variables))
        output, head = copier.current(self.output), copier.current(self.head)
        copies = {**copier.copies, **{old: copier.copies.get(new, new) for old, new in self.copies.items()}}
        return replace(self, output=output, variables=variables, head=head, copies=copies).gradients()

    def _derive(self) -> list[Tensor]:
        output, head = self.output, self.head
        if head is not None and head.ndim > output.ndim:
            single = placeholder(output.shape, head.dtype, head.name)
            return batched(replace(self, head=single)._derive(), single, head)
        sweep = Sweep(self.variables, self.location)
        sweep.backwards, sweep.copies = self.backwards, self.copies
        seed: Expr = fold.const(1, output.dtype)
        if head is not None:
            seed = fold.cast(Read(head, sweep.frame(output).axes), output.dtype)
        found = sweep.run({output: [Term(seed)]})
        conditions = tuple({each.condition: each._replace(read=None) for each in sweep.conditions}.values())
        stages = (
            sweep.frame(each).tensor(sweep.dense(each, found.get(each, ()))).op for each in self.variables
        )
        return [op.revised(conditions=op.conditions + conditions).output(0) for op in stages]


class Origin(NamedTuple):
    """The ``derivation`` of a stage that is the gradient for the variable at ``position``."""

    derivation: Derivation
    position: int


def origin(op: Operation) -> Origin | None:
    return op.derivation if isinstance(op, ComputeOp) else None


def sources(op: Operation) -> Sequence[Tensor]:
    """Return every tensor that computing ``op``, differentiating it or deriving it again may use."""
    if (found := origin(op)) is None:
        return dependencies(op)
    traced = [(each.adjoints, each.gradients) for each in found.derivation.backwards.values()]
    return (*dependencies(op), *found.derivation.tensors, *leaves(traced))
