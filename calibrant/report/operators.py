"""Counts of a graph's operators, read from the bare file: many times quicker than loading it as a graph."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import onnx

from calibrant.graph.protos import body_protos


def nodes_of(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node after those of its bodies, as their results are its own."""
    for node in nodes:
        for body in body_protos(node):
            yield from nodes_of(body.node)
        yield node


def count_operators(model: onnx.ModelProto) -> dict[str, int]:
    """The commonest first."""
    return dict(Counter(node.op_type for node in nodes_of(model.graph.node)).most_common())


def count_changes(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    """The largest change first."""
    changes = {name: after.get(name, 0) - before.get(name, 0) for name in sorted({*before, *after})}
    return {name: changes[name] for name in sorted(changes, key=lambda name: -abs(changes[name])) if changes[name]}
