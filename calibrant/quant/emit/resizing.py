"""Spells out each Resize for all axes: ONNX Runtime overlooks `axes` when it changes an integer Conv's layout."""

import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.scopes import input_at, is_op, walk


def spell_out_resizes(editor: Editor) -> None:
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
