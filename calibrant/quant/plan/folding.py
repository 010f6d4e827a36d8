"""Finds where a variable's factors and shifts can be applied for free: in the constants of what makes it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Floats
from calibrant.graph.constants import tensor_of
from calibrant.graph.scopes import is_op, operand, producer_of
from calibrant.graph.shapes.fused import FUSED_ATTENTION
from calibrant.passes.attention.packing import HEADS
from calibrant.quant.plan.layers import weight_shape
from calibrant.quant.spec.plan import Layer, Variable

SWAP_HEADS = [0, 2, 1, 3]
LONGEST_PATH = 8

Change = tuple[Floats, Floats]
"""Factors and shifts, by channel: a layer's output becomes (output - shifts) / factors."""
UNCHANGED: Change = np.ones(1, np.float32), np.zeros(1, np.float32)


@dataclass(frozen=True)
class Sink:
    maker: ir.Node | Layer
    """A normalization or a Mul by a constant, whose constants change; or a layer, whose scales and bias do."""
    factors: bool = True
    shifts: bool = True
    skip: Layer | None = None
    """The layer whose result is added to the variable. Its bias gives the shifts back."""


def find_sink(
    value: ir.Value, variable: Variable, readers: Collection[str], layers: Mapping[str, Layer]
) -> Sink | None:
    """`readers` names the nodes that want the change; `layers` are those that can take it, by output."""
    kind = ("MatMul", "Gemm") if variable.axis == -1 else ("Conv",)
    others = [node for node in _readers(value) if node is None or node.name not in readers or not is_op(node, *kind)]
    if not others:
        return _trace(value, variable, layers, LONGEST_PATH)
    #  norm -+-> reader ... -> skip layer -> Sum
    #        '-------------------------------^
    if len(others) == 1 and (join := others[0]) is not None and is_op(join, "Add", "Sum") and len(join.inputs) == 2:
        addend = join.inputs[join.inputs[0] is value]
        sink = _trace(value, variable, layers, 0)
        if addend is not None and sink and sink.shifts and len(_readers(addend)) == 1:
            skip = _layer_making(addend, variable, layers)
            return replace(sink, factors=False, skip=skip) if skip and not skip.clamp else None
    return None


def _readers(value: ir.Value) -> list[ir.Node | None]:
    """What reads the value's elements, with None for its graph."""
    nodes: list[ir.Node | None] = [node for node, _ in value.uses() if not is_op(node, "Shape", "Size")]
    return nodes + [None] * value.is_graph_output()


def _layer_making(value: ir.Value, variable: Variable, layers: Mapping[str, Layer]) -> Layer | None:
    layer = layers.get(value.name or "")
    fits = layer and (layer.kind == "dense") == (variable.axis == -1) and layer.shape[layer.axis] == variable.channels
    return layer if fits else None


def _trace(value: ir.Value, variable: Variable, layers: Mapping[str, Layer], reach: int) -> Sink | None:
    if (layer := _layer_making(value, variable, layers)) is not None:
        if layer.clamp is None:
            return Sink(layer)
        return Sink(layer, shifts=False) if layer.clamp.high == float("inf") else None
    node = value.producer()
    if node is None:
        return None
    if variable.axis == -1 and value is node.outputs[0] and _scales_channels(node, variable.channels):
        return Sink(node, shifts=is_op(node, "LayerNormalization"))
    for source, keeps_shifts in _sources(node, variable) if reach else ():
        if source is not None and len(_readers(source)) == 1 and (sink := _trace(source, variable, layers, reach - 1)):
            return replace(sink, shifts=sink.shifts and keeps_shifts)
    return None


def _scales_channels(node: ir.Node, channels: int) -> bool:
    """Whether the node ends by multiplying each channel by a constant, and perhaps adding another."""
    if is_op(node, "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"):
        return all(each is None or weight_shape(each) == (channels,) for each in node.inputs[1:])
    return is_op(node, "Mul") and {weight_shape(each) for each in node.inputs if tensor_of(each) is not None} == {
        (channels,)
    }


def _sources(node: ir.Node, variable: Variable) -> list[tuple[ir.Value | None, bool]]:
    """Inputs whose channels, when scaled, scale the output's alike; and whether a shift passes too."""
    if is_op(node, "Relu", "LeakyRelu") or (is_op(node, "MaxPool") and variable.axis == 1):
        return [(node.inputs[0], False)]
    if is_op(node, "Mul") and variable.axis == -1:
        return [(each, False) for each in node.inputs]
    if FUSED_ATTENTION in node.metadata_props and len(node.outputs) == 1 and len(operand(node, 2).shape or ()) == 3:
        return [(node.inputs[2], True)] if variable.axis == -1 else []
    if is_op(node, "Reshape") and variable.axis == -1:
        return _attention_values(node, variable.channels)
    return []


def _attention_values(merge: ir.Node, channels: int) -> list[tuple[ir.Value | None, bool]]:
    """The values of an attention that ends in this Reshape, if it mixes tokens and never one channel with another."""
    if path := _path_back(merge, "Transpose", "MatMul", "Transpose", "Reshape"):
        back, mix, forth, split = path
        swapped = all(list(turn.attributes.get_ints("perm", [])) == SWAP_HEADS for turn in (back, forth))
        keeps_channels = swapped and _ends_in(split, 2, channels)
    elif path := _path_back(merge, "Gather", "Reshape", "MatMul", "Gather", "Reshape"):
        # As `skip-padding` writes it.
        back, _, mix, forth, split = path
        keeps_channels = HEADS in back.metadata_props and back.metadata_props[HEADS] == forth.metadata_props.get(HEADS)
    else:
        return []
    if not (keeps_channels and _ends_in(merge, 1, channels)):
        return []
    softmax = producer_of(mix.inputs[0], "Softmax")
    # Only weights that sum to 1 hand a shift on unchanged.
    return [(split.inputs[0], softmax is not None and softmax.attributes.get_int("axis", -1) in (-1, 3))]


def _path_back(node: ir.Node, *ops: str) -> list[ir.Node]:
    """The nodes of these types that lead to the node and nowhere else, through a MatMul's right operand; or none."""
    path = [node]
    for op in ops:
        value = operand(path[-1], int(is_op(path[-1], "MatMul")))
        if (producer := producer_of(value, op)) is None or len(_readers(value)) != 1:
            return []
        path.append(producer)
    return path[1:]


def _ends_in(node: ir.Node, axes: int, size: int) -> bool:
    """Whether the last axes of the node's result are known to hold that many elements together."""
    known = [each for each in (node.outputs[0].shape or ())[-axes:] if isinstance(each, int)]
    return len(known) == axes and math.prod(known) == size
