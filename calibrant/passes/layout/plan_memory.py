"""Orders the nodes so that fewer bytes of activations are live at once. It renames and rewires nothing."""

import heapq
import math
from collections import defaultdict

import onnx_ir as ir

from calibrant.graph.memory.buffers import peak_bytes
from calibrant.graph.scopes import scopes, values_by_name, values_read
from calibrant.store.objects import Store

# What an axis of unknown length counts as. Only the order of sizes matters.
NOMINAL_LENGTH = 16


def plan_memory(model: ir.Model, store: Store) -> None:
    sizes = {name: _nominal_bytes(value) for name, value in values_by_name(model).items()}
    before = {graph: list(graph) for graph in scopes(model.graph)}
    after = {graph: _Scheduler(graph, sizes).order() for graph in before}
    if after == before:
        return
    peak = peak_bytes(model, sizes)
    _arrange(after)
    if peak_bytes(model, sizes) >= peak:
        _arrange(before)


def _nominal_bytes(value: ir.Value) -> int:
    lengths = (dim if isinstance(dim, int) and dim >= 0 else NOMINAL_LENGTH for dim in value.shape or ())
    is_sized = value.dtype not in (None, ir.DataType.STRING, ir.DataType.UNDEFINED)
    return math.ceil(math.prod(lengths) * (value.dtype.itemsize if value.dtype and is_sized else 1))


def _arrange(orders: dict[ir.Graph, list[ir.Node]]) -> None:
    for graph, nodes in orders.items():
        graph.remove(nodes)
        graph.extend(nodes)


class _Scheduler:
    """Finishes one branch before it starts the next, but first runs any node that frees as much as it takes."""

    def __init__(self, graph: ir.Graph, sizes: dict[str, int]) -> None:
        self.graph = graph
        self.size = {value: sizes.get(value.name or "", 0) for node in graph for value in node.outputs}
        self.reads = {node: [v for v in dict.fromkeys(values_read(node)) if v in self.size] for node in graph}
        self.sources = {node: list(dict.fromkeys(map(_maker, reads))) for node, reads in self.reads.items()}
        self.made = {node: sum(self.size[value] for value in node.outputs) for node in graph}
        self.readers: dict[ir.Value, set[ir.Node]] = defaultdict(set)
        self.followers: dict[ir.Node, list[ir.Node]] = defaultdict(list)
        for node in graph:
            for value in self.reads[node]:
                self.readers[value].add(node)
            for source in self.sources[node]:
                self.followers[source].append(node)

    def order(self) -> list[ir.Node]:
        nodes = self._depth_first()
        place = {node: index for index, node in enumerate(nodes)}
        waiting = {node: len(sources) for node, sources in self.sources.items()}
        freed = dict.fromkeys(nodes, 0)
        ready: list[tuple[bool, int]] = []

        def offer(node: ir.Node) -> None:
            if not waiting[node]:
                heapq.heappush(ready, (freed[node] < self.made[node], place[node]))

        def credit_last_reader(value: ir.Value) -> None:
            if len(self.readers[value]) == 1 and not value.is_graph_output():
                [reader] = self.readers[value]
                freed[reader] += self.size[value]
                offer(reader)

        for value in self.size:
            credit_last_reader(value)
        for node in nodes:
            offer(node)
        done: dict[ir.Node, None] = {}
        while ready:
            if (node := nodes[heapq.heappop(ready)[1]]) in done:
                continue
            done[node] = None
            for value in self.reads[node]:
                self.readers[value].remove(node)
                credit_last_reader(value)
            for follower in self.followers[node]:
                waiting[follower] -= 1
                offer(follower)
        return list(done)

    def _depth_first(self) -> list[ir.Node]:
        """From the outputs up. The branch that needs most beyond its result goes first, while least else is held."""
        surplus: dict[ir.Node, int] = {}
        for node, sources in self.sources.items():
            sources.sort(key=lambda source: -surplus[source])
            held = need = 0
            for source in sources:
                held += self.made[source]
                need = max(need, held + surplus[source])
            surplus[node] = max(need - self.made[node], held)
        ends = [*(_maker(value) for value in self.graph.outputs if value in self.size), *self.graph]
        pending = [(node, False) for node in reversed(ends)]
        order, seen = [], set()
        while pending:
            node, is_finished = pending.pop()
            if is_finished:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                pending += [(node, True), *((source, False) for source in reversed(self.sources[node]))]
        return order


def _maker(value: ir.Value) -> ir.Node:
    producer = value.producer()
    assert producer is not None
    return producer
