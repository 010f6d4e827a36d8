"""What an INT8 graph must say in a roundabout way, for ONNX Runtime's sake. Each function tells what it would do."""

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array, Floats
from calibrant.graph.edit import Cursor, Editor, Operand
from calibrant.graph.scopes import input_at, is_op, producer_of, sole_reader, walk

TYPED_QUANTIZE_OPSET = 21


def quantize_in_place(write: Cursor, value: ir.Value, scale: np.float32, zero_point: Operand) -> ir.Value:
    """It moves a QuantizeLinear before a MaxPool, which is then thirty times slower. A Mul between them stops it."""
    source: ir.Value | None = value
    while (move := producer_of(source, "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")) is not None:
        source = move.inputs[0]
    if producer_of(source, "MaxPool") is not None:
        value, scale = write("Mul", value, 2.0), 2 * scale
    return write("QuantizeLinear", value, scale, zero_point)


def dequantize_for_float(
    write: Cursor, integers: ir.Value, scale: np.float32, zero_point: Operand, factors: Floats
) -> ir.Value:
    """It quantizes a float layer that reads a DequantizeLinear. Half the scale leaves a Mul between them."""
    return write("Mul", write("DequantizeLinear", integers, scale / 2, zero_point), factors * 2)


def clip_bytes(write: Cursor, integers: ir.Value, low: Array, high: Array) -> ir.Value:
    """Only its latest versions have Max and Min for uint8, and Clip takes no bound by channel.

    QLinearAdd saturates, so moving a channel's bound to the type's end and back clips it.
    """
    top, zero = np.uint8(255), np.uint8(0)
    if not (low.ndim or high.ndim):
        return write("Clip", integers, low, high) if low > zero or high < top else integers
    down_and_up = [(top - low, top), (low, zero)] if low.any() else []
    up_and_down = [(top - high, zero), (high, top)] if (high < top).any() else []
    for offset in down_and_up + up_and_down:
        terms = [write("DequantizeLinear", term, 1.0, origin) for term, origin in ((integers, zero), offset)]
        integers = write("QuantizeLinear", write("Add", *terms), 1.0, zero)
    return integers


def foldable_weight(write: Cursor, integers: ir.Value, scales: Floats) -> ir.Value:
    """It never folds a DequantizeLinear, and would repeat it on every run."""
    return write("Mul", write("Cast", integers, to=int(ir.DataType.FLOAT)), scales)


def unfolded_one(editor: Editor) -> ir.Value:
    """It fuses MatMulInteger only with a product of two scales, so one of them is a 1 that it cannot fold."""
    write = editor.before(editor.model.graph[0], "one")
    # Each reader of a DequantizeLinear would get a copy of its own.
    return write("Abs", write("DequantizeLinear", np.uint8(1), 1.0, np.uint8(0)))


def keep_from_gemm(node: ir.Node, opset: int) -> None:
    """From opset 21, it fails to load an int8 MatMul and Add that it has turned into Reshape and Gemm."""
    add = sole_reader(node.outputs[0]) if is_op(node, "MatMul") else None
    if add and is_op(add, "Add") and opset >= TYPED_QUANTIZE_OPSET:
        add.op_type = "Sum"


def drop_dilations(pool: ir.Node, *_: object) -> None:
    """It hands them to QLinearAveragePool, which refuses the attribute even when they are all 1."""
    pool.attributes.pop("dilations", None)


def spell_out_depth_to_space(node: ir.Node, write: Cursor, *_: object) -> None:
    """Its older versions have no DepthToSpace for uint8, so the node becomes the last step of its definition."""
    block, is_dcr = node.attributes["blocksize"].as_int(), node.attributes.get_string("mode", "DCR") == "DCR"
    sizes = write("Div", write("Shape", node.inputs[0]), [1, block * block, 1, 1])
    order, perm = ([0, 4, 4, 1, 2, 3], [0, 3, 4, 1, 5, 2]) if is_dcr else ([0, 1, 4, 4, 2, 3], [0, 1, 4, 2, 5, 3])
    blocks = write("Reshape", node.inputs[0], write("Gather", write("Concat", sizes, [block], axis=0), order))
    node.op_type = "Reshape"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(0, write("Transpose", blocks, perm=perm))
    node.replace_input_with(1, write("Mul", sizes, [1, 1, block, block]))


def spell_out_resizes(editor: Editor) -> None:
    """It overlooks a Resize's `axes` when it changes an integer Conv's layout, so each gets all its axes."""
    for node in walk(editor.model.graph):
        if is_op(node, "Resize") and "axes" in node.attributes and _treats_axes_apart(node):
            write, slot = editor.before(node), 2 if input_at(node, 3) is None else 3
            unchanged = write("Shape", node.inputs[0])
            if slot == 2:
                unchanged = write("Expand", 1.0, write("Shape", unchanged))
            axes = list(node.attributes.pop("axes").as_ints())
            node.replace_input_with(slot, write("ScatterElements", unchanged, axes, node.inputs[slot]))


def _treats_axes_apart(node: ir.Node) -> bool:
    cropping = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    return not cropping and node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
