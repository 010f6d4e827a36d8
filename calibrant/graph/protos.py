"""Walks over a serialized model, where loading it as a graph would be too slow or too early."""

from collections.abc import Iterable, Iterator

import onnx


def body_protos(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def graph_protos(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """The bodies of these nodes, at any depth."""
    for node in nodes:
        for body in body_protos(node):
            yield body
            yield from graph_protos(body.node)


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """The main graph and its bodies."""
    return [model.graph, *graph_protos(model.graph.node)]
