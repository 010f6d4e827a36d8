"""Reads and writes models that have values of a map type, such as the output of scikit-learn's ZipMap.

onnx-ir has no such type. So in a graph in memory it is an opaque one, whose name is the map type's bytes.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

DOMAIN = "calibrant.map"
# Only its operators make or take maps.
ML_DOMAIN = "ai.onnx.ml"


def load_graph(path: Path | str) -> ir.Model:
    """As `ir.load`."""
    model = from_proto(onnx.load(path, format="protobuf", load_external_data=False))
    ir.external_data.set_base_dir(model.graph, Path(path).parent)
    return model


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    hide_maps(proto)
    try:
        return ir.from_proto(proto)
    finally:
        _restore_maps(proto)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    _restore_maps(proto)
    return proto


def hide_maps(proto: onnx.ModelProto) -> None:
    for declared in _types(proto):
        if declared.HasField("map_type"):
            name = declared.map_type.SerializeToString(deterministic=True).hex()
            declared.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=DOMAIN, name=name))


def _restore_maps(proto: onnx.ModelProto) -> None:
    for declared in _types(proto):
        if declared.opaque_type.domain == DOMAIN:
            declared.map_type.ParseFromString(bytes.fromhex(declared.opaque_type.name))


def _types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    """Of each value, or of its elements if it is a sequence."""
    graphs = [proto.graph] if any(opset.domain == ML_DOMAIN for opset in proto.opset_import) else []
    for graph in graphs:
        graphs += (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
        for value in (*graph.input, *graph.output, *graph.value_info):
            yield value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
