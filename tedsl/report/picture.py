"""Draw the dataflow graph as SVG: columns from left to right, and a box around each fused group."""

from __future__ import annotations

import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import networkx

from tedsl.report.graph import Node
from tedsl.report.markup import Markup, tag
from tedsl.text import printable

_Item = TypeVar("_Item", bound=Hashable)

_HEIGHT, _GAP_ACROSS, _GAP_ALONG = 34.0, 10.0, 20.0
_PADDING, _CAPTION = 9.0, 15.0
_LONGEST_LABEL = 22
COLOURS = 6


class _Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float


def graph_picture(nodes: Sequence[Node], faulty: set[str]) -> Markup:
    """The graph runs from left to right. The stages named in ``faulty`` have findings."""
    members: dict[Hashable, list[Node]] = {}
    for node in nodes:
        members.setdefault(node.group or (node.number,), []).append(node)
    owner = {node.number: key for key, group in members.items() for node in group}
    edges = [(source, node.number) for node in nodes for source in node.inputs]
    inner: dict[Hashable, list[tuple[int, int]]] = {key: [] for key in members}
    for source, sink in edges:
        if owner[source] == owner[sink]:
            inner[owner[sink]].append((source, sink))

    boxes: dict[int, _Box] = {}
    sizes = {}
    for key, group in members.items():
        boxes |= _layered({node.number: (_width(node), _HEIGHT) for node in group}, inner[key])
        width, height = _extent([boxes[node.number] for node in group])
        sizes[key] = (
            (width + 2 * _PADDING, height + 2 * _PADDING + _CAPTION) if group[0].group else (width, height)
        )
    frames = _layered(sizes, [(owner[a], owner[b]) for a, b in edges if owner[a] != owner[b]])
    for node in nodes:
        frame, box, inset = frames[owner[node.number]], boxes[node.number], bool(node.group)
        boxes[node.number] = box._replace(
            x=frame.x + box.x + inset * _PADDING, y=frame.y + box.y + inset * (_PADDING + _CAPTION)
        )

    width, height = _extent(list(frames.values()))
    return tag(
        "svg.graph",
        [_frame(frames[key], group) for key, group in members.items() if group[0].group],
        [_edge(boxes[source], boxes[sink], source, sink) for source, sink in edges],
        [_node(node, boxes[node.number], bool({node.name, node.stage} & faulty)) for node in nodes],
        viewBox=f"-4 -4 {width + 8:.0f} {height + 8:.0f}",
        style=f"min-width:{0.72 * (width + 8):.0f}px;max-width:{1.1 * (width + 8):.0f}px",
        role="img",
        aria_label="The dataflow graph",
    )


def _extent(boxes: Sequence[_Box]) -> tuple[float, float]:
    return max(box.x + box.width for box in boxes), max(box.y + box.height for box in boxes)


def _layered(
    sizes: Mapping[_Item, tuple[float, float]], edges: Sequence[tuple[_Item, _Item]]
) -> dict[_Item, _Box]:
    """Put each item in a column after its sources, near their height; an input, just before its users."""
    graph = networkx.DiGraph()
    graph.add_nodes_from(sizes)
    graph.add_edges_from(edges)
    # The stages of a scan's step may lead back to the group that they came from.
    dag = networkx.condensation(graph)
    depth = {
        item: k
        for k, layer in enumerate(networkx.topological_generations(dag))
        for each in layer
        for item in dag.nodes[each]["members"]
    }
    for item in sizes:
        if not graph.in_degree(item) and graph.out_degree(item):
            depth[item] = min(depth[user] for user in graph.successors(item)) - 1
    layers: dict[int, list[_Item]] = {}
    for item in sizes:
        layers.setdefault(depth[item], []).append(item)
    boxes: dict[_Item, _Box] = {}

    def pull(item: _Item) -> float:
        placed = [boxes[each] for each in graph.predecessors(item) if each in boxes]
        return statistics.fmean(box.y + box.height / 2 for box in placed) if placed else 0.0

    x = 0.0
    for _, layer in sorted(layers.items()):
        width = max(sizes[item][0] for item in layer)
        y = -(sum(sizes[item][1] + _GAP_ACROSS for item in layer) - _GAP_ACROSS) / 2
        for item in sorted(layer, key=pull):
            boxes[item] = _Box(x + (width - sizes[item][0]) / 2, y, *sizes[item])
            y += sizes[item][1] + _GAP_ACROSS
        x += width + _GAP_ALONG
    top = min(box.y for box in boxes.values())
    return {item: box._replace(y=box.y - top) for item, box in boxes.items()}


def _labels(node: Node) -> tuple[str, str]:
    name, kind = (
        printable(node.name),
        printable(node.type).replace("float", "f").replace("int", "i").replace(" ", ""),
    )
    first, second = (
        text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…" for text in (name, kind)
    )
    return first, second


def _width(node: Node) -> float:
    name, kind = _labels(node)
    return max(len(name) * 6.9, len(kind) * 5.5, 36) + 14


def _frame(box: _Box, group: Sequence[Node]) -> Markup:
    number, stored = group[0].group or 0, sum(node.role != "inlined" for node in group)
    caption = f"{number}" + (f" · {len(group)} fused" if len(group) > 1 else "")
    return tag(
        f"g.group.c{number % COLOURS}",
        tag("title", f"Loop nest {number}: {stored} stored, {len(group) - stored} inlined"),
        tag("rect", rx=10, **box._asdict()),
        tag("text", caption, x=box.x + _PADDING, y=box.y + _CAPTION),
    )


def _edge(source: _Box, sink: _Box, first: int, second: int) -> Markup:
    x1, y1 = source.x + source.width, source.y + source.height / 2
    x2, y2 = sink.x, sink.y + sink.height / 2
    # An edge that skips columns bows out, so that it does not hide behind the nodes between.
    bow = min((x2 - x1) / 9, 46.0) * (1 if y1 + y2 >= 2 * min(y1, y2) + 1 else -1) if x2 - x1 > 90 else 0.0
    reach = min(max((x2 - x1) / 2, 10.0), 120.0)
    points = x1, y1, x1 + reach, y1 + bow, x2 - reach, y2 + bow, x2, y2
    path = "M{},{} C{},{} {},{} {},{}".format(*map(round, points))
    return tag("path.edge", d=path, data_stage=f"{first} {second}")


def _node(node: Node, box: _Box, faulty: bool) -> Markup:
    name, kind = _labels(node)
    middle = box.x + box.width / 2
    colour = f"c{node.group % COLOURS}" if node.group else ""
    return tag(
        f"g.node.{node.role}.{colour}.{'faulty' * faulty}",
        tag("title", f"{node.formula}\n{node.type}, {node.role}{node.tag and ', tagged '}{node.tag}"),
        tag("rect", rx=17 if node.role == "input" else 6, **box._asdict()),
        tag("text.name", name, x=middle, y=box.y + 15),
        tag("text.type", kind, x=middle, y=box.y + 27),
        data_stage=node.number,
        data_within=" ".join(map(str, node.within)) or None,
        tabindex=0,
    )
