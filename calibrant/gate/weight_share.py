"""How many of a file's weights are quantized, whoever wrote it."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from calibrant.graph.constants import tensor_of
from calibrant.graph.scopes import input_at, is_op, scopes

# By operator, the inputs that hold scales and zero points. With blocks, these are matrices too.
SCALE_INPUTS = {
    "QuantizeLinear": (1, 2),
    "DequantizeLinear": (1, 2),
    "GatherBlockQuantized": (2, 3),
    "MatMulNBits": (2, 3),
}
# These keep several weights in a byte.
PACKING = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")
WIDE_INTEGERS = (ir.DataType.INT16, ir.DataType.UINT16)


@dataclass
class Weights:
    """Counts of elements. Biases, norms and scales are no weights."""

    narrow: int = 0
    """Of 8 bits or fewer."""
    wide: int = 0
    rounded_on_load: int = 0
    """The narrow ones that are stored in float."""


def quantized_share(source: ir.Model, model: ir.Model) -> float:
    """Copies and padding do not add to it, nor do 8-bit constants that the source has too, such as masks."""
    before, after = count_weights(source), count_weights(model)
    total = min(before.wide, after.wide + max(0, after.narrow - before.narrow))
    return max(0, 1 - after.wide / total) if total else float(after.narrow > before.narrow)


def count_weights(model: ir.Model) -> Weights:
    counts = Weights()
    for value, tensor in _constants(model):
        uses = [use for use in value.uses() if use.idx not in SCALE_INPUTS.get(use.node.op_type, ())]
        if not uses or tensor.dtype in (ir.DataType.STRING, ir.DataType.BOOL):
            continue
        readers, shape = [use.node for use in uses], tensor.shape.numpy()
        is_matrix = sum(size > 1 for size in shape) > 1
        if tensor.dtype == ir.DataType.UINT8 and (packers := [node for node in readers if node.op_type in PACKING]):
            counts.narrow += tensor.size * 8 // packers[0].attributes.get_int("bits", 4)
        elif tensor.dtype.bitwidth <= 8:
            counts.narrow += tensor.size * (len(shape) > 1)
        elif not (tensor.dtype.is_floating_point() or tensor.dtype in WIDE_INTEGERS):
            continue
        elif len(shape) > 1 and all(map(_rounds_to_8_bits, readers)):
            counts.narrow += tensor.size
            counts.rounded_on_load += tensor.size
        elif is_matrix or any(use.idx == 1 and is_op(use.node, "MatMul", "Gemm", "Conv") for use in uses):
            counts.wide += tensor.size
    return counts


def _constants(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in scopes(top):
            yield from (
                (value, held) for value in graph.initializers.values() if (held := tensor_of(value)) is not None
            )
            for node in graph:
                if is_op(node, "Constant") and (tensor := node.attributes.get_tensor("value")) is not None:
                    yield node.outputs[0], tensor


def _rounds_to_8_bits(node: ir.Node) -> bool:
    if node.op_type != "QuantizeLinear":
        return False
    zero_point = input_at(node, 2)
    return (zero_point.dtype if zero_point else node.attributes.get_int("output_dtype")) not in WIDE_INTEGERS
