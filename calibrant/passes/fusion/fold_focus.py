"""Folds the Focus stem of YOLOX and early YOLOv5 into its Conv.

It stacks the four pixels of each 2 x 2 cell as channels, by slices that take longer than the Conv. A Conv with twice
the kernel, stride and padding reads the same pixels from the image itself.
"""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of
from calibrant.graph.edit import Editor
from calibrant.graph.operators import slices_of
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import is_op, operand, producer_of, sole_reader, walk
from calibrant.store.objects import Store

CELL = [(0, 0), (0, 1), (1, 0), (1, 1)]
# An end from here on stands for the end of any axis.
ENDLESS = 2**31 - 1


def fold_focus(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    for node in walk(model.graph):
        if is_op(node, "Concat") and len(node.inputs) == len(CELL) and node.attributes.get_int("axis") in (1, -3):
            conv = sole_reader(node.outputs[0])
            if conv is not None and is_op(conv, "Conv") and _is_plain(conv):
                _fold(editor, node, conv)


def _is_plain(conv: ir.Node) -> bool:
    attributes = conv.attributes
    is_dense = attributes.get_int("group", 1) == 1 and set(attributes.get_ints("dilations", [1])) == {1}
    return is_dense and attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")


def _fold(editor: Editor, concat: ir.Node, conv: ir.Node) -> None:
    weight, phases = constant_of(conv.inputs[1]), [_phase(operand(concat, slot)) for slot in range(len(CELL))]
    images, corners = zip(*phases, strict=True)
    if weight is None or weight.ndim != 4 or len(set(images)) > 1 or set(corners) != set(CELL):
        return
    outputs, channels, height, width = weight.shape
    wide = np.empty((outputs, channels // len(CELL), 2 * height, 2 * width), weight.dtype)
    for (row, column), part in zip(corners, np.split(weight, len(CELL), 1), strict=True):
        wide[:, :, row::2, column::2] = part
    for name, default in (("kernel_shape", [height, width]), ("strides", [1, 1]), ("pads", [0] * 4)):
        conv.attributes.add(ir.AttrInt64s(name, [2 * each for each in conv.attributes.get_ints(name, default)]))
    conv.attributes.pop("auto_pad", None)
    inherit(conv, conv, concat)
    editor.rewire(conv, 1, editor.constant(wide, f"{operand(conv, 1).name}_unfocused"))
    editor.rewire(conv, 0, images[0])


def _phase(value: ir.Value) -> tuple[ir.Value, tuple[int | None, int | None]]:
    """The image that the value takes every second row and column of, and the first of each that it takes."""
    starts: dict[int, int] = {}
    while len(starts) < 2 and (node := producer_of(value, "Slice")) and (cuts := slices_of(node, 4)):
        value = operand(node)
        for axis, cut in cuts.items():
            size = value.shape[axis] if value.shape else None
            if axis < 2 or axis in starts or cut.step != 2 or cut.stop < (size if isinstance(size, int) else ENDLESS):
                return value, (None, None)
            starts[axis] = cut.start
    return value, (starts.get(2), starts.get(3))
