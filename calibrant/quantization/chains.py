"""Finds the operators through which a Conv's 8-bit result can reach another Conv without becoming float."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from calibrant.graph.constants import constant_of, scalar_of
from calibrant.graph.scopes import input_at, is_op, walk
from calibrant.quantization.layers import clamped, name_of
from calibrant.quantization.plan import Clamp

_SHUFFLES = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Gather", "DepthToSpace", "SpaceToDepth")


@dataclass(frozen=True)
class Passage:
    """A `Link` between values, before they are numbered."""

    kind: Any
    node: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    clamp: Clamp | None = None


def find_passages(graph: ir.Graph, conv_inputs: set[str], conv_outputs: set[str]) -> list[Passage]:
    """Passages whose inputs are all 8-bit anyway, and whose output some Conv reads in the end."""
    passages = [passage for node in walk(graph) if node.domain == "" for passage in _passages(node)]
    while True:
        made = conv_outputs.union(*(passage.outputs for passage in passages))
        wanted = conv_inputs.union(*(passage.inputs for passage in passages))
        kept = [
            passage
            for passage in passages
            if not wanted.isdisjoint(passage.outputs)
            and not made.isdisjoint(passage.inputs)
            and all(name in made or name in conv_inputs for name in required_inputs(passage.kind, passage.inputs))
        ]
        if len(kept) == len(passages):
            return kept
        passages = kept


def required_inputs(kind: str, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A loop's initial value, listed first, is quantized once on the way in. All else must arrive in 8 bits."""
    return inputs[1:] if kind == "carry" else inputs


def _passages(node: ir.Node) -> Iterator[Passage]:
    def passage(kind: str, inputs: Any = node.inputs[:1], outputs: Any = node.outputs, **more: Any) -> Passage:
        return Passage(kind, node.name or "", tuple(map(name_of, inputs)), tuple(map(name_of, outputs)), **more)

    if is_op(node, "Add", "Sum") and len(node.inputs) == 2:
        output, clamp = clamped(node.outputs[0])
        yield passage("add", node.inputs, [output], clamp=clamp)
    elif is_op(node, "AveragePool") and not node.attributes.get_int("ceil_mode", 0):
        if set(node.attributes.get_ints("dilations", [1])) == {1}:
            yield passage("pool")
    elif _keeps_channels(node):
        yield passage("move")
    elif is_op(node, "Concat"):
        yield passage("concat" if node.attributes.get_int("axis") == 1 else "shuffle", node.inputs)
    elif is_op(node, "Split"):
        yield passage("split" if node.attributes.get_int("axis", 0) == 1 else "shuffle")
    elif is_op(node, "Slice", *_SHUFFLES):
        yield passage("shuffle")
    elif is_op(node, "If"):
        branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        for result, *sources in zip(node.outputs, *(branch.outputs for branch in branches), strict=True):
            if result.name:
                yield passage("branch", sources, [result])
    elif is_op(node, "Loop", "Scan"):
        body = node.attributes["body"].as_graph()
        # A Loop's trip count and condition come before the values that it carries.
        first, scanned = (2, 0) if is_op(node, "Loop") else (0, node.attributes["num_scan_inputs"].as_int())
        carried = node.inputs[first : len(node.inputs) - scanned]
        for start, entry, end, result in zip(carried, body.inputs[first:], body.outputs[first // 2 :], node.outputs):  # noqa: B905
            if result.name:
                yield passage("carry", [start, end], [entry, result])


def _keeps_channels(node: ir.Node) -> bool:
    if is_op(node, "MaxPool"):
        return len(node.outputs) == 1
    if is_op(node, "Resize"):
        cropping = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        scales = constant_of(input_at(node, 2))
        spatial = scales is None or scales.size == 0 or scales[1] == 1
        return node.attributes.get_string("mode", "nearest") == "nearest" and spatial and not cropping
    if is_op(node, "Pad"):
        pads, fill = constant_of(node.inputs[1]), input_at(node, 2)
        spatial = pads is not None and len(pads) > 4 and not pads.reshape(2, -1)[:, 1].any()
        return spatial and input_at(node, 3) is None and (fill is None or scalar_of(fill) == 0)
    return is_op(node, "Identity")
