"""Walks that enter the bodies of If, Loop and Scan."""

from collections.abc import Iterator

import onnx_ir as ir

RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial", "Dropout")


def bodies(node: ir.Node) -> list[ir.Graph]:
    """The graphs that are attributes of the node."""
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.value is None:
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS:
            found.extend(attribute.value)
    return found


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in order, each before the nodes of its bodies. Nodes may be added and removed meanwhile."""
    for node in graph:
        yield node
        if node.graph is not None:
            for body in bodies(node):
                yield from walk(body)


def scopes(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and all bodies below it, outer ones first."""
    return [graph, *(body for node in walk(graph) for body in bodies(node))]


def defined_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values of this one scope, each once. Omitted optional outputs are not values."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    yield from (value for node in graph for value in node.outputs if value.name or is_read(value))


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    """Every value of every scope. Names are unique in a loaded model."""
    return {value.name: value for graph in scopes(model.graph) for value in defined_values(graph) if value.name}


def is_read(value: ir.Value) -> bool:
    """Whether a node of any scope uses the value, or its graph returns it."""
    return value.is_graph_output() or use_count(value) > 0


def use_count(value: ir.Value) -> int:
    """In constant time: `Value.uses` copies the uses, which is quadratic over the readers of a shared constant."""
    return len(value._uses)


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads the value, if there is just that one read and it is in the value's own scope."""
    if value.is_graph_output() or use_count(value) != 1:
        return None
    reader = next(iter(value.uses())).node
    return reader if reader.graph is value.graph else None


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these standard operators. Other domains reuse the names."""
    return node is not None and node.domain == "" and node.op_type in op_types


def is_pure(node: ir.Node) -> bool:
    """Whether the node's outputs follow from its inputs and attributes alone, as far as can be known."""
    return node.domain == "" and not node.op_type.startswith(RANDOM_OPERATORS) and not bodies(node)


def producer_of(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes the value, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input, whether it is omitted by an empty name or by a short list."""
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def values_read(node: ir.Node) -> list[ir.Value]:
    """What the node reads, with what its bodies read at any depth."""
    readers = [node, *(inner for body in bodies(node) for inner in walk(body))]
    return [value for reader in readers for value in reader.inputs if value is not None]
