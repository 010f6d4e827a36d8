"""Cuts a model into consecutive models, each of which takes what it needs from those before it."""

from itertools import pairwise

import onnx_ir as ir

from calibrant.graph.scopes import values_read


def segments(model: ir.Model, count: int) -> list[ir.Model]:
    """About that many, with about as many nodes each. There is no cut through a value that is no NumPy array."""
    graph = model.graph
    place = {node: at for at, node in enumerate(graph)}
    last_read = {value: at for node, at in place.items() for value in values_read(node)}
    last_read |= dict.fromkeys(graph.outputs, len(place))
    if model.functions or not all(output.producer() for output in graph.outputs):
        return [model]
    spans = {
        value: (at, last_read[value]) for node, at in place.items() for value in node.outputs if value in last_read
    }

    def can_cut(at: int) -> bool:
        return all(_is_array(value) for value, (made, read) in spans.items() if made < at <= read)

    wished = sorted({len(place) * each // count for each in range(count)} | {len(place)})
    found = (next(filter(can_cut, range(start, stop)), 0) for start, stop in pairwise(wished))
    pieces = []
    for start, stop in pairwise(sorted({0, *found, len(place)})):
        read = dict.fromkeys(value for node, at in place.items() if start <= at < stop for value in values_read(node))
        inputs = [
            value
            for value in read
            if (value.is_graph_input() and value.graph is graph) or spans.get(value, (start,))[0] < start
        ]
        if outputs := [value for value, (made, last) in spans.items() if start <= made < stop <= last]:
            piece = ir.convenience.extract(graph, inputs, outputs)
            pieces.append(ir.Model(piece, ir_version=model.ir_version))
    return pieces


def _is_array(value: ir.Value) -> bool:
    """Of a type that NumPy has by itself: not bfloat16, say."""
    return isinstance(value.type, ir.TensorType) and value.type.dtype.numpy().isbuiltin == 1
