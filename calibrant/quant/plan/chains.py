"""Finds the operators through which a Conv's 8-bit result can reach another Conv without becoming float."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from calibrant.graph.agnostic import marked_ports
from calibrant.graph.constants import constant_of, scalar_of
from calibrant.graph.disjoint_sets import Groups
from calibrant.graph.scopes import input_at, is_op
from calibrant.quant.plan.layers import clamped, name_of
from calibrant.quant.spec.plan import Clamp, Link

_SHUFFLES = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Gather", "DepthToSpace")


@dataclass(frozen=True)
class Passage:
    """A `Link` between values, before they are numbered."""

    kind: Any
    node: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    clamp: Clamp | None = None
    port: int = 0


Way = TypeVar("Way", Passage, Link)


def find_passages(nodes: Iterable[ir.Node], conv_inputs: set[str], conv_outputs: set[str]) -> list[Passage]:
    passages = [passage for node in nodes if node.domain == "" for passage in _passages(node)]
    return integer_passages(passages, conv_inputs, conv_outputs)


def integer_passages(ways: list[Way], conv_inputs: set[Any], conv_outputs: set[Any]) -> list[Way]:
    """The ways whose inputs are all 8-bit anyway, and whose output some Conv reads in the end."""
    while True:
        made = conv_outputs.union(*(way.outputs for way in ways))
        wanted = conv_inputs.union(*(way.inputs for way in ways))
        kept = [
            way
            for way in ways
            if not wanted.isdisjoint(way.outputs)
            and not made.isdisjoint(way.inputs)
            # A loop's initial value, listed first, is quantized once on the way in.
            and all(each in made or each in conv_inputs for each in way.inputs[way.kind == "carry" :])
        ]
        if len(kept) == len(ways):
            break
        ways = kept
    # A value that a loop only hands on keeps itself wanted, with no Conv in its chain.
    chains = Groups[Any]()
    for way in ways:
        chains.join(*way.inputs, *way.outputs)
    fed = set(map(chains.leader, conv_outputs))
    return [way for way in ways if chains.leader(way.inputs[0]) in fed]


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
    elif is_op(node, "If", "Loop", "Scan"):
        for place, port in enumerate(marked_ports(node)):
            sides = port.values(node)
            if is_op(node, "If") and len(sides) == 3:
                yield passage("branch", sides[:2], sides[2:], port=place)
            elif len(sides) == 4:
                start, entry, end, result = sides
                yield passage("carry", [start, end], [entry, result], port=place)


def _keeps_channels(node: ir.Node) -> bool:
    if is_op(node, "MaxPool"):
        return len(node.outputs) == 1
    if is_op(node, "Resize"):
        cropping = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        scales = constant_of(input_at(node, 2))
        spatial = "axes" not in node.attributes and (scales is None or scales.size == 0 or scales[1] == 1)
        return node.attributes.get_string("mode", "nearest") == "nearest" and spatial and not cropping
    if is_op(node, "Pad"):
        pads, fill = constant_of(node.inputs[1]), input_at(node, 2)
        spatial = pads is not None and len(pads) > 4 and not pads.reshape(2, -1)[:, 1].any()
        return spatial and input_at(node, 3) is None and (fill is None or scalar_of(fill) == 0)
    return is_op(node, "Identity")
