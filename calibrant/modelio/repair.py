"""Gives each value of a model file a name of its own, before anything is keyed by name.

A buffer-reuse pass writes several tensors to one name; exporters repeat names in sibling bodies. A read means the
latest earlier write that its scope can see.
"""

from collections import ChainMap, Counter

import onnx

from calibrant.errors import InputError
from calibrant.graph.names import NamePool
from calibrant.graph.protos import all_graphs, body_protos

Scope = ChainMap[str, str]


class Repair:
    """Renames in place. The model's inputs keep their names, and so do the last writes of its outputs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.renamed: dict[str, str] = {}
        """The name in the file, by new name."""
        self.is_sorted = True
        graphs = all_graphs(model)
        nodes = [node for graph in graphs for node in graph.node]
        self._pool = NamePool([*(name for graph in graphs for name in _written(graph)), *(n.name for n in nodes)])
        self._used = {""}
        self._repair_graph(model.graph, ChainMap(), ChainMap())
        self._used = set()
        for node in nodes:
            if node.name:
                node.name = self._claim(node.name)

    def _repair_graph(self, graph: onnx.GraphProto, earlier: Scope, anywhere: Scope) -> None:
        written = _written(graph)
        new_names = self._name_writes(graph, written, is_main=len(earlier.maps) == 1)
        # A file need not be sorted: a read with no earlier write means the first later one.
        anywhere = anywhere.new_child(dict(zip(reversed(written), reversed(new_names), strict=True)))
        own: dict[str, str] = {}
        earlier = earlier.new_child(own)
        upcoming = iter(new_names)

        def write(name: str) -> str:
            own[name] = next(upcoming)
            return own[name]

        def read(name: str) -> str:
            if name in earlier:
                return earlier[name]
            if name not in anywhere:
                raise InputError(f"The model reads the tensor {name!r}, which nothing in it writes. Export it again.")
            self.is_sorted = False
            return anywhere[name]

        for value in graph.input:
            value.name = write(value.name)
        for tensor in _initializers(graph):
            tensor.name = write(tensor.name)
        for node in graph.node:
            node.input[:] = [name and read(name) for name in node.input]
            for body in body_protos(node):
                self._repair_graph(body, earlier, anywhere)
            node.output[:] = [name and write(name) for name in node.output]
        for value in graph.output:
            is_outer, value.name = value.name not in own, read(value.name)
            if is_outer:
                outer_name, value.name = value.name, self._pool.fresh(value.name)
                graph.node.add(op_type="Identity", input=[outer_name], output=[value.name])
        _rename_declarations(graph, own, Counter(written))

    def _name_writes(self, graph: onnx.GraphProto, written: list[str], is_main: bool) -> list[str]:
        first_served: list[int] = []
        if is_main:
            last_write = {name: index for index, name in enumerate(written)}
            outputs = (last_write[value.name] for value in graph.output if value.name in last_write)
            first_served = [*range(len(graph.input)), *outputs]
        names = {index: self._claim(written[index]) for index in dict.fromkeys([*first_served, *range(len(written))])}
        return [names[index] for index in range(len(written))]

    def _claim(self, name: str) -> str:
        if name not in self._used:
            self._used.add(name)
            return name
        fresh = self._pool.fresh(name)
        self.renamed[fresh] = name
        return fresh


def _initializers(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """A sparse one has its name on its values."""
    return [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]


def _written(graph: onnx.GraphProto) -> list[str]:
    return [
        *(value.name for value in graph.input),
        *(tensor.name for tensor in _initializers(graph)),
        *(name for node in graph.node for name in node.output if name),
    ]


def _rename_declarations(graph: onnx.GraphProto, new_names: dict[str, str], writes: Counter[str]) -> None:
    """The declared type of a name that is written twice could be either's, so it is dropped."""
    declared = [value for value in graph.value_info if writes[value.name] == 1]
    for value in declared:
        value.name = new_names[value.name]
    graph.ClearField("value_info")
    graph.value_info.extend(declared)
