"""When each activation holds memory, on one time line through all scopes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from calibrant.graph.constants import tensor_of
from calibrant.graph.operators import RESHAPING
from calibrant.graph.partition import partition
from calibrant.graph.scopes import bodies, is_op, producer_of, sole_reader, walk

# Between DequantizeLinear and QuantizeLinear, runtimes run these on the integers.
INTEGER_OPERATORS = (
    *("Conv", "MatMul", "Gemm", "Add", "Mul", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool", "LeakyRelu"),
    *("Sigmoid", "Softmax", "Resize", "Transpose", "Pad", "Slice", "Gather", "Relu", "Clip", *RESHAPING),
)


@dataclass(frozen=True)
class Lifetime:
    """Memory that is in use from one step to another, both included, and the values that are views of it."""

    values: tuple[ir.Value, ...]
    size: int
    first: int
    last: int


def lifetimes(model: ir.Model, sizes: Mapping[str, int]) -> list[Lifetime]:
    """In order of their first steps. Constants, and values with no size, are left out."""
    spans: dict[ir.Value, list[int]] = {}
    _record_spans(model.graph, 0, spans)
    constants = constant_values(model)
    found = []
    for group in partition((), [*_shared_storage(model, constants), *([value] for value in spans)]):
        values = [value for value in group if value in spans and value not in constants and value.name in sizes]
        if values:
            first, last = min(spans[value][0] for value in values), max(spans[value][1] for value in values)
            found.append(Lifetime(tuple(values), min(sizes[value.name or ""] for value in values), first, last))
    return sorted(found, key=lambda lifetime: lifetime.first)


def constant_values(model: ir.Model) -> set[ir.Value]:
    """Initializers, and what a runtime computes from them alone when it loads the model."""
    constants = {
        value for graph in model.graphs() for value in graph.initializers.values() if tensor_of(value) is not None
    }
    for node in walk(model.graph):
        if (
            not bodies(node)
            and not node.op_type.startswith("Random")
            and constants.issuperset(filter(None, node.inputs))
        ):
            constants.update(node.outputs)
    return constants


def _record_spans(graph: ir.Graph, step: int, spans: dict[ir.Value, list[int]]) -> tuple[int, set[ir.Value]]:
    """Returns the last step, and the outer values that the graph reads: they last as long as its node runs."""
    spans.update({value: [step, step] for value in graph.inputs})
    outer = set()
    for node in graph:
        step = first = step + 1
        read = {value for value in node.inputs if value is not None}
        for body in bodies(node):
            step, captured = _record_spans(body, step, spans)
            read |= captured
        spans.update({value: [first, step] for value in node.outputs})
        for value in read:
            if value.graph is not graph:
                outer.add(value)
            elif value in spans:
                spans[value][1] = step
    # The caller owns the inputs, so their memory is never free.
    for value in (*graph.inputs, *graph.outputs):
        if value in spans:
            spans[value][1] = step
    return step, outer


def _shared_storage(model: ir.Model, constants: set[ir.Value]) -> Iterator[Sequence[ir.Value]]:
    """Joins each view to its source, and each float that an integer kernel never makes to the integers."""
    for node in walk(model.graph):
        if not node.inputs or (source := node.inputs[0]) is None or source in constants:
            continue
        if is_op(node, "MatMulInteger"):
            yield _rescaled(node.outputs[0])
        elif is_op(node, *RESHAPING, "Identity") or (
            is_op(node, "DequantizeLinear")
            and not node.outputs[0].is_graph_output()
            and all(_integer_outputs(reader) is not None for reader in node.outputs[0].consumers())
        ):
            yield source, node.outputs[0]
        elif outputs := _integer_outputs(node):
            yield outputs


def _integer_outputs(node: ir.Node) -> list[ir.Value] | None:
    """If the node runs on integers: its output, and what follows up to the QuantizeLinear that is fused with it."""
    operands = node.inputs[: 2 if is_op(node, "Conv", "MatMul", "Gemm", "Add", "Mul") else 1]
    if not is_op(node, *INTEGER_OPERATORS) or not all(producer_of(value, "DequantizeLinear") for value in operands):
        return None
    chain = _followed_by(_followed_by([node.outputs[0]], "Relu", "Clip"), "QuantizeLinear")
    if producer_of(chain[-1], "QuantizeLinear"):
        return chain
    return chain[:1] if is_op(node, "MatMul", "Gemm") else None


def _rescaled(products: ir.Value) -> list[ir.Value]:
    """The kernel scales its sums, and adds the bias, in place."""
    return _followed_by(_followed_by(_followed_by([products], "Cast"), "Mul"), "Add")


def _followed_by(chain: list[ir.Value], *op_types: str) -> list[ir.Value]:
    reader = sole_reader(chain[-1])
    return [*chain, reader.outputs[0]] if reader is not None and is_op(reader, *op_types) else chain
