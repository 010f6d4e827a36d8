"""The check of a graph's wiring that follows every pass. It reads no weights."""

import onnx_ir as ir

from calibrant.graph.scopes import bodies


class StructureError(ValueError):
    """A graph is wired in a way that no runtime accepts."""


def check_structure(model: ir.Model) -> None:
    """Each value is defined once, under a name of its own, in a scope that its readers see and before they run."""
    _check_scope(model.graph, set(), set())


def _check_scope(graph: ir.Graph, visible: set[ir.Value], names: set[str]) -> None:
    own: set[ir.Value] = set()

    def define(value: ir.Value) -> None:
        if not value.name or value.name in names:
            raise StructureError(f"the name {value.name!r} is not that of one value")
        names.add(value.name)
        own.add(value)
        visible.add(value)

    for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
        define(value)
    for node in graph:
        for read in node.inputs:
            if read is not None and read not in visible:
                raise StructureError(f"{node.op_type} {node.name!r} reads {read.name!r}, which is not defined there")
        for body in bodies(node):
            _check_scope(body, visible, names)
        for value in node.outputs:
            if value.name:
                define(value)
    for value in graph.outputs:
        if value not in own:
            raise StructureError(f"the output {value.name!r} is not defined in its graph")
    visible.difference_update(own)
