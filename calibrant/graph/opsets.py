"""Raises a model's opset by respelling each operator whose definition changed on the way.

Relabelling is not enough, and ONNX's converter is not sound: it leaves Resize at the new default coordinates.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from calibrant.errors import InputError
from calibrant.graph.constants import constant_of
from calibrant.graph.edit import Editor
from calibrant.graph.operators import REDUCING, SOFTMAXES
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import input_at, is_op, is_read, producer_of, walk
from calibrant.graph.shapes.inference import infer_shapes

LOWEST_OPSET, NEWEST_TARGET = 17, 20
Adapter = Callable[[Editor, ir.Node], None]


def raise_opset_to(model: ir.Model, target: int) -> None:
    """Does nothing to a model at `target` or later. The model has no local functions."""
    assert target <= NEWEST_TARGET, "the table of changes ends there"
    current = model.opset_imports.setdefault("", target)
    if current >= target:
        return
    nodes = [node for node in walk(model.graph) if node.domain == ""]
    if current < 11 and any(node.op_type in ("Clip", "Pad") for node in nodes):
        infer_shapes(model)
    editor = Editor(model)
    for node in nodes:
        for version, adapters in CHANGES.items():
            if current < version <= target and node.op_type in adapters:
                adapters[node.op_type](editor, node)
    model.opset_imports[""] = target
    model.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", target)])
    )
    # These come last: they need ranks, which the newer operators' inference finds more often.
    if current < 13 <= target and (softmaxes := [node for node in nodes if is_op(node, *SOFTMAXES, "Hardmax")]):
        infer_shapes(model)
        for node in softmaxes:
            _softmax_13(editor, node)


def _take(node: ir.Node, attribute: str, default: Any = None) -> Any:
    return node.attributes.pop(attribute).value if attribute in node.attributes else default


def _set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def _constant(editor: Editor, node: ir.Node, name: str, content: Any, dtype: Any) -> ir.Value:
    return editor.constant(np.array(content, dtype), f"{node.outputs[0].name}_{name}", node.graph)


def _to_inputs(*attributes: str, dtype: Any = np.int64) -> Adapter:
    """The attributes become the second input and those after it."""

    def adapt(editor: Editor, node: ir.Node) -> None:
        for index, name in enumerate(attributes, 1):
            if name in node.attributes:
                _set_input(node, index, _constant(editor, node, name, _take(node, name), dtype))

    return adapt


def _to_input_like_data(editor: Editor, node: ir.Node, attribute: str, index: int) -> None:
    data = node.inputs[0]
    assert data is not None
    if attribute in node.attributes:
        with np.errstate(over="ignore"):
            value = _constant(
                editor, node, attribute, _take(node, attribute), (data.dtype or ir.DataType.FLOAT).numpy()
            )
        _set_input(node, index, value if data.dtype else editor.before(node)("CastLike", value, data))


def _refuse(_: Editor, node: ir.Node) -> None:
    raise InputError(
        f"The model's {node.op_type} node {node.name!r} has a form that ONNX has since dropped. "
        "Export the model with opset 11 or later."
    )


def _batch_norm_9(editor: Editor, node: ir.Node) -> None:
    if not _take(node, "spatial", 1):
        _refuse(editor, node)


def _upsample_10(_: Editor, node: ir.Node) -> None:
    node.op_type = "Resize"


def _top_k_10(editor: Editor, node: ir.Node) -> None:
    _set_input(node, 1, _constant(editor, node, "k", [_take(node, "k")], np.int64))


def _dropout_10(editor: Editor, node: ir.Node) -> None:
    # The mask became boolean.
    if any(map(is_read, node.outputs[1:])):
        _refuse(editor, node)
    node.resize_outputs(1)


def _clip_11(editor: Editor, node: ir.Node) -> None:
    _to_input_like_data(editor, node, "min", 1)
    _to_input_like_data(editor, node, "max", 2)


def _pad_11(editor: Editor, node: ir.Node) -> None:
    _to_inputs("pads")(editor, node)
    _to_input_like_data(editor, node, "value", 2)


def _resize_11(editor: Editor, node: ir.Node) -> None:
    scales = node.inputs[1]
    _set_input(node, 1, None)
    _set_input(node, 2, scales)
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    if node.attributes.get_string("mode", "nearest") != "nearest":
        node.attributes.add(ir.AttrString("mode", "linear"))
        return
    # The old operator rounds down on axes that it enlarges, and up on those that it shrinks.
    literal = producer_of(scales, "Constant")
    factors = constant_of(scales) if literal is None else literal.attributes["value"].as_tensor().numpy()
    shrinks = factors is not None and bool((factors < 1).any())
    if factors is not None and shrinks and (factors > 1).any():
        _refuse(editor, node)
    node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))


def _scatter_11(_: Editor, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


def _softmax_13(editor: Editor, node: ir.Node) -> None:
    """The old operators flatten all axes from `axis` on into one."""
    data, result = node.inputs[0], node.outputs[0]
    assert data is not None
    axis = _take(node, "axis", 1)
    node.attributes.add(ir.AttrInt64("axis", -1))
    if axis == -1 or (data.shape is not None and axis == len(data.shape) - 1):
        return
    write = editor.before(node, f"{result.name}_rows")
    shape = write("Shape", data)
    node.replace_input_with(0, write("Flatten", data, axis=axis))
    restore = editor.after(result).node("Reshape", result, shape, allowzero=1)
    inherit(restore, node)
    editor.replace(result, restore.outputs[0])
    result.shape = None


def _resize_13(_: Editor, node: ir.Node) -> None:
    # Beside sizes, scales used to be an empty tensor and are now left out.
    if input_at(node, 3) is not None:
        node.replace_input_with(2, None)


def _roi_align_16(_: Editor, node: ir.Node) -> None:
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))


def _split_18(_: Editor, node: ir.Node) -> None:
    if input_at(node, 1) is None:
        node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))


def _dft_20(editor: Editor, node: ir.Node) -> None:
    _set_input(node, 2, _constant(editor, node, "axis", _take(node, "axis", 1), np.int64))


def _grid_sample_20(_: Editor, node: ir.Node) -> None:
    node.attributes.add(ir.AttrString("mode", _take(node, "mode", "bilinear").removeprefix("bi")))


EXPERIMENTS = ("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh")
# By the opset that made the change. Every other new version only accepts more than the one before it.
CHANGES: dict[int, dict[str, Adapter]] = {
    9: {"BatchNormalization": _batch_norm_9, "Scan": _refuse, "Upsample": _to_inputs("scales", dtype=np.float32)},
    10: {
        "Dropout": _dropout_10,
        "Slice": _to_inputs("starts", "ends", "axes"),
        "TopK": _top_k_10,
        "Upsample": _upsample_10,
        **dict.fromkeys(EXPERIMENTS, _refuse),
    },
    11: {"Clip": _clip_11, "Pad": _pad_11, "Resize": _resize_11, "Scatter": _scatter_11},
    12: {"Dropout": _to_inputs("ratio", dtype=np.float32)},
    13: {
        "Resize": _resize_13,
        "Split": _to_inputs("split"),
        **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), _to_inputs("axes")),
    },
    16: {"RoiAlign": _roi_align_16},
    18: {"Split": _split_18, **{op: _to_inputs("axes") for op in REDUCING if op != "ReduceSum"}},
    20: {"DFT": _dft_20, "GridSample": _grid_sample_20},
}
