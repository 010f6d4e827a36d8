"""Lays a graph out with one node a line, and edges in lanes beside them, as tools draw a history of commits.

Unlike a free layout, this takes linear time, and a label is as readable among 2,000 nodes as among 20. The lines
are cut into panels that the page sets side by side.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import onnx

from calibrant.graph.protos import body_protos
from calibrant.report.operators import nodes_of

MOST_NODES = 5000
LINES, LINE_HEIGHT = 40, 16
LANES, LANE_WIDTH = 7, 9
PANEL_WIDTH = 320
LABEL_LETTERS = 39


@dataclass(frozen=True)
class Dot:
    x: int
    y: int
    op: str
    name: str
    precision: str

    @property
    def label(self) -> str:
        """The end of a name tells more than its start. Exporters end it with the operator, which is shown anyway."""
        name, room = self.name.removesuffix(f"/{self.op}"), max(2, LABEL_LETTERS - len(self.op))
        return name if len(name) <= room else "…" + name[1 - room :]


@dataclass
class Panel:
    dots: list[Dot] = field(default_factory=list)
    edges: list[str] = field(default_factory=list)
    """Pieces of an SVG path."""


@dataclass(frozen=True)
class Drawing:
    panels: list[Panel]
    hidden: int
    """Nodes that only compute shapes and constants."""
    cut: int
    """Nodes beyond the most that are drawn."""


def draw(graph: onnx.GraphProto, precisions: Mapping[str, str]) -> Drawing:
    """`precisions` is by node name."""
    every = list(nodes_of(graph.node))
    carrying = _carrying_data(every, {value.name for value in graph.input}, precisions)
    nodes = carrying[:MOST_NODES]
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources = [sorted({makers[name] for name in _reads(node) if name in makers}) for node in nodes]
    last_reader = {source: index for index, each in enumerate(sources) for source in each}
    panels = [Panel() for _ in range(0, len(nodes), LINES)]
    lanes: dict[int, int] = {}
    free: list[int] = []
    fresh = count()
    for index, node in enumerate(nodes):
        panel, y = panels[index // LINES], index % LINES * LINE_HEIGHT + LINE_HEIGHT // 2
        read = {source: lanes[source] for source in sources[index] if source in lanes}
        for source in read:
            if last_reader[source] == index:
                heapq.heappush(free, lanes.pop(source))
        lane = heapq.heappop(free) if free else next(fresh)
        x, top = _x(lane), y - LINE_HEIGHT // 2
        panel.edges += [f"M{start} {top}L{x} {y}" for start in sorted(set(map(_x, read.values())))]
        panel.edges += [f"M{start} {top}v{LINE_HEIGHT}" for start in _passing(lanes)]
        if last_reader.get(index, index) > index:
            lanes[index] = lane
            panel.edges.append(f"M{x} {y}v{LINE_HEIGHT // 2}")
        else:
            heapq.heappush(free, lane)
        panel.dots.append(Dot(x, y, node.op_type, node.name, precisions.get(node.name, "other")))
    return Drawing(panels, hidden=len(every) - len(carrying), cut=len(carrying) - len(nodes))


def _passing(lanes: Mapping[int, int]) -> list[int]:
    return sorted(set(map(_x, range(LANES) if len(lanes) > 4 * LANES else lanes.values())))


def _x(lane: int) -> int:
    """Lanes beyond the last share it."""
    return (min(lane, LANES - 1) + 1) * LANE_WIDTH


def _reads(node: onnx.NodeProto) -> list[str]:
    return [*node.input, *(value.name for body in body_protos(node) for value in body.output)]


def _carrying_data(nodes: Sequence[onnx.NodeProto], fed: set[str], layers: Mapping[str, str]) -> list[onnx.NodeProto]:
    data = fed | {value.name for node in nodes for body in body_protos(node) for value in body.input}
    kept = []
    for node in nodes:
        if node.name in layers or (node.op_type not in ("Shape", "Size") and not data.isdisjoint(_reads(node))):
            data.update(filter(None, node.output))
            kept.append(node)
    return kept
