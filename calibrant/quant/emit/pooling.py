"""Gives global pools their window, where it is known: OpenVINO pools three times as fast as it reduces."""

import onnx_ir as ir

from calibrant.graph.scopes import is_op, operand, walk

# Pooling is spread over rows and channels alone, so a larger image is left to the reduction.
LARGEST_SIDE = 64


def size_global_pools(model: ir.Model) -> None:
    for node in walk(model.graph):
        if is_op(node, "GlobalAveragePool"):
            sides = list(operand(node).shape or ())[2:]
            window = [side for side in sides if isinstance(side, int) and side <= LARGEST_SIDE]
            if len(window) == len(sides) == 2:
                node.op_type = "AveragePool"
                node.attributes.add(ir.AttrInt64s("kernel_shape", window))
