"""The largest models that are accepted. Below these limits time and memory grow linearly."""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from math import prod

import onnx

from calibrant.errors import InputError
from calibrant.graph.protos import body_protos

MOST_NODES = 250_000
MOST_NESTING = 16
MOST_ELEMENTS = 2**32
# Sparse weights are made dense in memory, whatever the size of the file.
MOST_SPARSE_ELEMENTS = 2**28
OLDEST_OPSET = 7

TOO_MANY_NODES = f"The model has more than {MOST_NODES:,} nodes, counting each call of a function. Split it in parts."
TOO_DEEP = f"The model nests If, Loop or Scan more than {MOST_NESTING} deep. Export it with flatter control flow."

FunctionId = tuple[str, str, str]


def check_tensor_size(name: str, dimensions: Iterable[int]) -> None:
    if (elements := prod(dimensions)) > MOST_ELEMENTS:
        raise InputError(
            f"The tensor {name!r} is declared with {elements:,} elements, and the limit is {MOST_ELEMENTS:,}. "
            "Export the model with smaller shapes."
        )


def check_sparse_size(sizes: Iterable[int]) -> None:
    if (elements := sum(map(abs, sizes))) > MOST_SPARSE_ELEMENTS:
        raise InputError(
            f"The model's sparse weights stand for {elements:,} elements, and the limit is {MOST_SPARSE_ELEMENTS:,}. "
            "Save them as dense weights."
        )


def check_graph_size(model: onnx.ModelProto) -> None:
    """Counts nodes and nesting as they will be once functions are inlined, without inlining them."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    calls = {key: set(_operators(function.node)) & functions.keys() for key, function in functions.items()}
    sizes: dict[FunctionId, tuple[int, int]] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            sizes[key] = _size(functions[key].node, sizes)
    except CycleError as error:
        raise InputError(f"The function {error.args[1][0][1]!r} calls itself, which ONNX does not allow.") from error
    _size(model.graph.node, sizes)


def _operators(nodes: Iterable[onnx.NodeProto]) -> Iterator[FunctionId]:
    for node in nodes:
        yield node.domain, node.op_type, node.overload
        for body in body_protos(node):
            yield from _operators(body.node)


def _size(nodes: Iterable[onnx.NodeProto], functions: dict[FunctionId, tuple[int, int]]) -> tuple[int, int]:
    count = nesting = 0
    for node in nodes:
        called_count, called_nesting = functions.get((node.domain, node.op_type, node.overload), (0, 0))
        count, nesting = count + 1 + called_count, max(nesting, called_nesting)
        for body in body_protos(node):
            body_count, body_nesting = _size(body.node, functions)
            count, nesting = count + body_count, max(nesting, body_nesting + 1)
        if count > MOST_NODES:
            raise InputError(TOO_MANY_NODES)
    if nesting > MOST_NESTING:
        raise InputError(TOO_DEEP)
    return count, nesting
