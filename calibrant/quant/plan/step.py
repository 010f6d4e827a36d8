"""The `plan` step."""

import difflib
import math
from collections.abc import Iterator

import onnx_ir as ir

from calibrant.config.quantization import LayerOptions
from calibrant.errors import InputError
from calibrant.graph.origins import matches, origins_of
from calibrant.graph.scopes import is_op, producer_of, values_by_name, walk
from calibrant.graph.shapes.fused import FUSED_ATTENTION
from calibrant.quant.plan.layers import find_layers, name_of, weight_shape
from calibrant.quant.plan.reach import check_reach
from calibrant.quant.plan.variables import assign_variables
from calibrant.quant.spec.plan import Layer, MultiplyCount, Plan
from calibrant.records import Ref
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def plan_layers(store: Store, *, graph: Ref, options: LayerOptions, least_share: float = 0) -> Ref:
    """`least_share` of the weights must be within reach, excluded or not."""
    model = get_graph(store, graph)
    values = values_by_name(model)
    layers = _exclude(find_layers(model.graph), options.exclude, model.graph, values)
    check_reach(model.graph, layers, least_share)
    if all(layer.excluded for layer in layers):
        raise InputError("The model has nothing to quantize: every layer is excluded.")
    allowed = [node for node in walk(model.graph) if not matches(origins_of(node), options.exclude)]
    layers, variables, chain_ops = assign_variables(allowed, values, _settle_shared_weights(layers))
    planned = {layer.weight for layer in layers}
    others = (weight_shape(value) for name, value in values.items() if name not in planned)
    return Plan(
        layers=tuple(layers),
        variables=tuple(variables),
        chain_ops=tuple(chain_ops),
        products=tuple(_products(model.graph, layers)),
        other_weights=sum(math.prod(shape) for shape in others if sum(size > 1 for size in shape) > 1),
    ).put(store)


def _exclude(
    layers: list[Layer], patterns: tuple[str, ...], graph: ir.Graph, values: dict[str, ir.Value]
) -> list[Layer]:
    for pattern in patterns:
        if not any(matches(origins_of(node), [pattern]) for node in walk(graph)):
            near = difflib.get_close_matches(pattern, [name for layer in layers for name in layer.origins], 1)
            hint = f"Did you mean {near[0]!r}?" if near else "`calibrant inspect MODEL` lists the layers."
            raise InputError(f"The excluded name {pattern!r} matches nothing in the model. {hint}")

    def names(layer: Layer) -> tuple[str, ...]:
        """A MatMul and the Add of its bias are one layer."""
        bias = producer_of(values[layer.output], "Add", "Sum")
        return layer.origins + (origins_of(bias) if bias else ())

    return [layer.model_copy(update={"excluded": matches(names(layer), patterns)}) for layer in layers]


def _settle_shared_weights(layers: list[Layer]) -> list[Layer]:
    """A weight is stored once, so only the layers that see it as its first kernel does can have a kernel too."""
    views: dict[str, tuple[int, int]] = {}
    settled = []
    for layer in layers:
        view = layer.axis, layer.groups
        clashes = not (layer.excluded or layer.limit) and views.setdefault(layer.weight, view) != view
        limit = "its weight is stored for another layer, which reads it along the other axis"
        settled.append(layer.model_copy(update={"limit": limit}) if clashes else layer)
    return settled


def _products(graph: ir.Graph, layers: list[Layer]) -> Iterator[MultiplyCount]:
    """Every node that multiplies matrices, weighted or not: attention counts towards the total too."""
    for layer in layers:
        size = math.prod(layer.shape)
        if layer.op == "MatMul" and layer.slot == 1 and layer.kind == "stored":
            yield MultiplyCount(name=layer.name, value=layer.output, factor=layer.shape[-2])
        elif layer.op == "MatMul" and layer.slot == 0:
            yield MultiplyCount(name=layer.name, value=layer.output, factor=layer.shape[-1])
        elif layer.op in ("Conv", "Gemm", "MatMul"):
            yield MultiplyCount(name=layer.name, value=layer.output, factor=size / layer.shape[layer.axis])
        elif layer.op == "ConvTranspose":
            yield MultiplyCount(name=layer.name, value=layer.input, factor=size / layer.shape[0])
        elif layer.op in GATES:
            state_width = layer.shape[1] // GATES[layer.op]
            yield MultiplyCount(name=layer.name, value=layer.output, factor=size / layer.shape[0] / state_width)
    weighted = {layer.node for layer in layers}
    for node in walk(graph):
        if is_op(node, "MatMul") and node.name not in weighted:
            yield MultiplyCount(name=node.name or "", value=name_of(node.outputs[0]), inner=name_of(node.inputs[0]))
        elif FUSED_ATTENTION in node.metadata_props:
            keys = name_of(node.outputs[1] if len(node.outputs) > 1 else node.inputs[1])
            yield MultiplyCount(name=node.name or "", value=name_of(node.outputs[0]), factor=2, inner=keys, axis=-2)
