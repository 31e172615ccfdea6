"""Avoid large temporaries: keep a value in an output's memory, or compute it again."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.lang.tensor import same_shape
from tedsl.schedules.fusion.costs import TRANSCENDENTAL, tensor_bytes, volume
from tedsl.schedules.fusion.flow import Node, can_hold
from tedsl.schedules.fusion.groups import Group
from tedsl.schedules.legality import is_inlinable, is_movable
from tedsl.schedules.templates.request import Request

CHEAPER_THAN_MEMORY = 3 * TRANSCENDENTAL
"""Instructions an element that take no longer than writing a value out to memory and reading it back."""
_LARGEST_OUTER_PRODUCT = 2**23


def is_donated(node: Node, request: Request) -> bool:
    """Whether ``node`` may be written over an input."""
    tensor = node.stage.output()
    return node.is_output and any(same_shape(tensor.shape, each.shape) for each in request.donated)


def can_lodge(guest: Node, host: Node, request: Request) -> bool:
    """Whether ``host`` is an output that reads ``guest`` element by element, and could hold it until then."""
    return is_inlinable(guest.stage) and can_hold(host, guest, request.donated)


def shrink_whole_tensors(groups: Sequence[Group], request: Request) -> bool:
    """Deal with the large values that pass between groups, and return whether any was inlined."""
    target, inlined = request.target, False
    hosts: set[Node] = set()
    for group in groups:
        for node in group.rows:
            size = tensor_bytes(node.stage.output())
            if group.is_internal(node) or not is_inlinable(node.stage) or size <= target.l2_bytes:
                continue
            host = next(
                (each for each in node.readers if each not in hosts and can_lodge(node, each, request)), None
            )
            cheap = _is_cheap_to_repeat(node, target.l2_bytes)
            if host and (not cheap or request.choices.flag(f"{node.key}.keep", 2 * size <= target.l3_bytes)):
                hosts.add(host)
                node.stage.store_in(host.stage.output())
            elif cheap:
                node.stage.compute_inline()
                inlined = True
    return inlined


def _is_cheap_to_repeat(node: Node, large: int) -> bool:
    sources = [each for each in node.reads if tensor_bytes(each.stage.output()) > large]
    return (
        node.cost <= CHEAPER_THAN_MEMORY
        and len(sources) <= 2
        # One that is far larger than its sources is the planner's, which computes it once for all readers.
        and (bool(sources) or tensor_bytes(node.stage.output()) <= _LARGEST_OUTER_PRODUCT)
        and all(each.is_input for each in sources)
        and all(is_movable(each.stage) and volume(each.axes) <= volume(node.axes) for each in node.readers)
    )
