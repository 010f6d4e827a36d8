"""The shapes of what ONNX Runtime's block-wise operators return, which ONNX's inference does not know."""

import onnx
import onnx_ir as ir
from onnx.helper import make_node

from calibrant.graph.constants import tensor_of
from calibrant.graph.edit import MICROSOFT
from calibrant.graph.origins import METADATA_PREFIX
from calibrant.graph.scopes import operand


def is_block_product(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (MICROSOFT, "MatMulNBits")


def in_float(node: ir.Node) -> list[onnx.NodeProto]:
    """Standard nodes with the same result but for its values. Empty for any other operator."""
    kind, attributes = (node.domain, node.op_type), node.attributes
    result = next((value.name for value in node.outputs if value.name), "")
    shape, weight = (f"{METADATA_PREFIX}{result}.{role}" for role in ("shape", "weight"))
    if is_block_product(node):
        sizes = [attributes.get_int(axis, 0) for axis in "KN"]
        last = make_node("MatMul", [operand(node).name or "", weight], [result])
    elif kind == (MICROSOFT, "GatherBlockQuantized") and (scales := tensor_of(operand(node, 2))) is not None:
        *rows, blocks = scales.shape.numpy()
        sizes = [*rows, blocks * attributes.get_int("block_size", 128)]
        last = make_node("Gather", [weight, operand(node, 1).name or ""], [result])
    else:
        return []
    return [make_node("Constant", [], [shape], value_ints=sizes), make_node("ConstantOfShape", [shape], [weight]), last]
