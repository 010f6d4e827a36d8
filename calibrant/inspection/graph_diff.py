"""How two graphs differ. Nodes are matched by the value that they make, and weights by name."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import onnx
from onnx import numpy_helper

from calibrant.data.prepare.input_roles import describe
from calibrant.graph.protos import all_graphs
from calibrant.inspection.models import ModelFacts, ModelOutline
from calibrant.modelio.external_data import mapped_content, weight_files
from calibrant.records import Record
from calibrant.report.operators import count_changes, nodes_of


class Changes(Record):
    removed: tuple[str, ...]
    added: tuple[str, ...]
    changed: tuple[str, ...]

    @classmethod
    def between(cls, first: Mapping[str, object], second: Mapping[str, object]) -> Self:
        return cls(
            removed=tuple(name for name in first if name not in second),
            added=tuple(name for name in second if name not in first),
            changed=tuple(name for name in first if name in second and first[name] != second[name]),
        )

    def __bool__(self) -> bool:
        return bool(self.removed or self.added or self.changed)


class GraphDiff(Record):
    same: bool
    """Whether both compute the same in the same way. Node names, notes and where the weights lie do not count."""
    first: ModelFacts
    second: ModelFacts
    operators: dict[str, int]
    """How many more of each the second graph has."""
    ports: Changes
    nodes: Changes
    weights: Changes


def diff_graphs(first: Path, second: Path) -> GraphDiff:
    files = ModelOutline(first), ModelOutline(second)
    before, after = (file.facts() for file in files)
    ports = Changes.between(_ports(before), _ports(after))
    nodes, weights = Changes.between(*map(_nodes, files)), Changes.between(*map(_weights, files))
    return GraphDiff(
        same=before.opset == after.opset and not (ports or nodes or weights),
        first=before,
        second=after,
        operators=count_changes(before.operators, after.operators),
        ports=ports,
        nodes=nodes,
        weights=weights,
    )


def _ports(facts: ModelFacts) -> dict[str, object]:
    sides = {"input": facts.inputs, "output": facts.outputs}
    return {f"{side} {describe(port)}": index for side, ports in sides.items() for index, port in enumerate(ports)}


def _nodes(file: ModelOutline) -> dict[str, list[object]]:
    """A list for each name, since a file may use one several times."""
    nodes: dict[str, list[object]] = {}
    files = weight_files(file.proto, file.path)
    scopes = {"": file.proto.graph.node} | {f"{each.name}: ": each.node for each in file.proto.functions}
    for scope, members in scopes.items():
        for node in nodes_of(members):
            attributes = {attribute.name: _attribute(attribute, files) for attribute in node.attribute}
            name = f"{scope}{node.op_type} {', '.join(filter(None, node.output))}"
            nodes.setdefault(name, []).append((node.domain, list(node.input), attributes))
    return nodes


def _attribute(attribute: onnx.AttributeProto, files: dict[str, Path]) -> object:
    if attribute.HasField("t"):
        return _content(attribute.t, files)
    if attribute.HasField("g"):
        return [[value.name for value in side] for side in (attribute.g.input, attribute.g.output)]
    return attribute.ref_attr_name or repr(onnx.helper.get_attribute_value(attribute))


def _weights(file: ModelOutline) -> dict[str, object]:
    files = weight_files(file.proto, file.path)
    return {tensor.name: _content(tensor, files) for graph in all_graphs(file.proto) for tensor in graph.initializer}


def _content(tensor: onnx.TensorProto, files: dict[str, Path]) -> object:
    if tensor.data_type == onnx.TensorProto.STRING:
        return list(tensor.string_data)
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
    content = mapped_content(tensor, files) if is_external else numpy_helper.to_array(tensor).tobytes()
    return tensor.data_type, list(tensor.dims), hashlib.sha256(content).digest()
