"""Runs graphs and single nodes in ONNX Runtime exactly as they are written."""

import re
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from calibrant.arrays import Array
from calibrant.runtime.ort import open_session, session_options

# Types that NumPy lacks would come back as plain bytes.
PLAIN_TENSOR = re.compile(r"tensor\((bool|float|float16|double|u?int(8|16|32|64))\)")


def open_plainly(model: Path | bytes, threads: int = 0) -> ort.InferenceSession:
    """A session for one run or none. Optimizing and packing would cost more than they save, and copy each weight."""
    options = session_options(threads)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    return open_session(model, options)


class NodeEvaluator:
    """Computes nodes with the kernels that would run them later. Like nodes share a session."""

    def __init__(self, model: ir.Model) -> None:
        self._opset = onnx.helper.make_opsetid("", model.opset_imports[""])
        self._sessions: dict[bytes, ort.InferenceSession] = {}

    def output_sizes(self, node: ir.Node, inputs: list[ir.TensorProtocol | None]) -> list[tuple[int, ...]] | None:
        """The outputs' shapes, if they can be told without computing them. Only small inputs are read."""
        tensors = {_port("in", index): tensor for index, tensor in enumerate(inputs) if tensor is not None}
        types = {name: onnx.helper.make_tensor_type_proto(t.dtype, t.shape.numpy()) for name, t in tensors.items()}
        contents = {name: ir.serde.serialize_tensor(tensor) for name, tensor in tensors.items() if tensor.size <= 256}
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset.version)
            found = onnx.shape_inference.infer_node_outputs(
                schema, _alone(node), types, contents, opset_imports=[self._opset]
            )
        except onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError:
            return None
        shapes = [output.tensor_type.shape for output in found.values() if output.tensor_type.HasField("shape")]
        if len(shapes) != len(node.outputs) or not all(d.HasField("dim_value") for s in shapes for d in s.dim):
            return None
        return [tuple(size.dim_value for size in shape.dim) for shape in shapes]

    def run(self, node: ir.Node, inputs: list[Array | None]) -> list[Array] | None:
        """The node's outputs, or None if the runtime cannot compute them alone."""
        feeds = {_port("in", index): array for index, array in enumerate(inputs) if array is not None}
        proto = onnx.ModelProto(ir_version=10, opset_import=[self._opset])
        proto.graph.name = "node"
        proto.graph.node.append(_alone(node))
        for name, array in feeds.items():
            proto.graph.input.add(name=name).type.tensor_type.elem_type = ir.DataType.from_numpy(array.dtype)
        for name in proto.graph.node[0].output:
            proto.graph.output.add(name=name)
        key = proto.SerializeToString(deterministic=True)
        try:
            if key not in self._sessions:
                if len(self._sessions) >= 256:
                    self._sessions.clear()
                self._sessions[key] = open_plainly(key, threads=1)
            session = self._sessions[key]
            if not all(PLAIN_TENSOR.fullmatch(output.type) for output in session.get_outputs()):
                return None
            return list(session.run(None, feeds))
        except Exception:  # Such a node may sit in a branch that is never taken. It stays for the runtime to judge.
            return None


def _alone(node: ir.Node) -> onnx.NodeProto:
    proto = onnx.NodeProto(
        op_type=node.op_type,
        input=["" if value is None else _port("in", index) for index, value in enumerate(node.inputs)],
        output=[_port("out", index) for index in range(len(node.outputs))],
    )
    for attribute in node.attributes.values():
        ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
    return proto


def _port(side: str, index: int) -> str:
    return f"{side}{index}"
