"""Makes an FP16 model compute in FP32, where ranges cannot overflow. Its inputs and outputs stay FP16."""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import stored_constant
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import defined_values, is_op, producer_of, scopes, use_count, walk
from calibrant.store.graphs import read_tensor
from calibrant.store.objects import Store

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


def widen_fp16(model: ir.Model, store: Store) -> None:
    ports = [value for value in dict.fromkeys((*model.graph.inputs, *model.graph.outputs)) if value.dtype == HALF]
    # No Cast converts a sequence, and BitCast depends on the width.
    if any(not isinstance(port.type, ir.TensorType) for port in ports) or any(
        is_op(node, "BitCast") for node in walk(model.graph)
    ):
        return
    editor = Editor(model)
    for port in ports:
        if port.is_graph_input():
            _widen_input(editor, port)
        elif producer_of(port, "Cast") is None or use_count(port):
            editor.replace(port, editor.at_end(model.graph, f"{port.name}_fp16")("Cast", port, to=int(HALF)), uses=())
    kept = {*model.graph.inputs, *model.graph.outputs}
    for graph in scopes(model.graph):
        for value in defined_values(graph):
            if value not in kept:
                _widen_value(store, value)
        for node in graph:
            if not (is_op(node, "Cast") and node.outputs[0] in kept):
                _widen_attributes(node)


def _widen_input(editor: Editor, port: ir.Value) -> None:
    reads = [use for use in port.uses() if not is_op(use.node, "Cast")]
    if reads:
        wide = editor.after(port, f"{port.name}_fp32")("Cast", port, to=int(FLOAT))
        for reader, index in reads:
            reader.replace_input_with(index, wide)


def _widen_value(store: Store, value: ir.Value) -> None:
    if value.const_value is not None and value.const_value.dtype == HALF:
        value.const_value = stored_constant(store, read_tensor(value.const_value).astype(np.float32))
    if value.type is not None and value.dtype == HALF:
        value.type = _widened(value.type)


def _widened(old: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(old, ir.SequenceType | ir.OptionalType):
        return type(old)(_widened(old.elem_type))
    return ir.TensorType(FLOAT)


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in TYPE_ATTRIBUTES and attribute.type == ir.AttributeType.INT and attribute.value == HALF:
            node.attributes[name] = ir.AttrInt64(name, int(FLOAT))
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == HALF:
            node.attributes[name] = ir.AttrTensor(name, ir.Tensor(attribute.value.numpy().astype(np.float32)))
