"""Adds idle channels, so that ONNX Runtime takes its fast QLinearConv kernels. No result changes."""

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.graph.constants import constant_of, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import is_op, operand, walk

# The fast depthwise kernel takes channels in sixteens.
DEPTHWISE_WIDTH = 16
WEIGHT, WEIGHT_SCALES, WEIGHT_ZEROS, BIAS = 3, 4, 5, 8
# These treat each channel by itself.
CHANNELWISE = (
    *("QuantizeLinear", "DequantizeLinear", "Add", "Sub", "Mul", "Clip", "Relu", "LeakyRelu", "Sigmoid"),
    *("HardSigmoid", "HardSwish", "MaxPool", "AveragePool", "GlobalAveragePool"),
)


def widen_channels(model: ir.Model) -> None:
    editor = Editor(model)
    for conv in [node for node in walk(model.graph) if is_op(node, "QLinearConv")]:
        outputs, inputs, *kernel = _weight_shape(conv)
        if _is_depthwise(conv) and outputs % DEPTHWISE_WIDTH:
            _widen_around(editor, conv)
        elif inputs == 3 and _groups(conv) == 1 and max(kernel) > 1 and outputs >= 16 and outputs % 8 == 0:
            _add_fourth_input(editor, conv)


def _weight_shape(conv: ir.Node) -> tuple[int, ...]:
    weight = tensor_of(conv.inputs[WEIGHT])
    assert weight is not None
    return tuple(weight.shape.numpy())


def _groups(conv: ir.Node) -> int:
    return conv.attributes.get_int("group", 1)


def _is_depthwise(conv: ir.Node) -> bool:
    return _groups(conv) > 1 and _weight_shape(conv)[:2] == (_groups(conv), 1)


def _owns_weight(conv: ir.Node) -> bool:
    """A weight is stored once, so one that others read too keeps its shape."""
    return len(operand(conv, WEIGHT).uses()) == 1


def _add_fourth_input(editor: Editor, conv: ir.Node) -> None:
    """The fast kernel takes input channels in fours, and adds their products in pairs.

    The weights were bounded in the pairs (a, b) (c, a') (b', c') of two taps. With a copy of b as the fourth channel,
    these become (a, b) (c, 0) (a', 0) (c', b'), which cannot saturate either.
    """
    if not _owns_weight(conv):
        return
    write, weight = editor.before(conv), np.asarray(constant_of(conv.inputs[WEIGHT]))
    taps = np.pad(weight.reshape(len(weight), 3, -1), [(0, 0), (0, 1), (0, 0)])
    taps[:, [1, 3], 1::2] = taps[:, [3, 1], 1::2]
    second = write("Slice", conv.inputs[0], [1], [2], [1])
    conv.replace_input_with(0, write("Concat", conv.inputs[0], second, axis=1))
    _set_constant(editor, conv, WEIGHT, taps.reshape(len(weight), 4, *weight.shape[2:]))


def _widen_around(editor: Editor, depthwise: ir.Node) -> None:
    """Widens every value that shares the Conv's channels, if plain integer Convs make and read them all."""
    channels, _, *kernel = _weight_shape(depthwise)
    values, pending, changes = set[ir.Value](), [depthwise.outputs[0]], set[tuple[ir.Node, int, int]]()
    while pending:
        if (value := pending.pop()) in values:
            continue
        values.add(value)
        maker = value.producer()
        if maker is None or value.is_graph_output():
            return
        for node, makes in [(maker, True), *((reader, False) for reader, _ in value.uses())]:
            if is_op(node, "QLinearConv") and _owns_weight(node) and len(_weight_shape(node)) == 2 + len(kernel):
                # An odd number of channels would pair up differently, and could saturate.
                if not _is_depthwise(node) and (_groups(node) > 1 or (not makes and channels % 2)):
                    return
                if makes and _weight_shape(node)[0] != channels:
                    return
                if makes:
                    changes.update((node, slot, 0) for slot in (WEIGHT, WEIGHT_SCALES, WEIGHT_ZEROS, BIAS))
                if _is_depthwise(node):
                    pending += [operand(node), node.outputs[0]]
                elif not makes:
                    changes.add((node, WEIGHT, 1))
            elif is_op(node, *CHANNELWISE) and len(node.outputs) == 1:
                for slot, each in enumerate(node.inputs):
                    if each is None:
                        continue
                    if (constant := tensor_of(each)) is None:
                        pending.append(each)
                    elif constant.shape.numpy() == (channels, *[1] * len(kernel)):
                        changes.add((node, slot, 0))
                    elif constant.size > 1:
                        return
                pending.append(node.outputs[0])
            else:
                return
    extra = -channels % DEPTHWISE_WIDTH
    for value in values:
        value.shape = None
    for node in walk(editor.model.graph):
        if is_op(node, "QLinearConv") and node.outputs[0] in values and _is_depthwise(node):
            node.attributes.add(ir.AttrInt64("group", channels + extra))
    for node, slot, axis in sorted(changes, key=lambda change: (change[0].name, *change[1:])):
        array = np.asarray(constant_of(node.inputs[slot]))
        widths = [(0, extra * (each == axis)) for each in range(array.ndim)]
        _set_constant(editor, node, slot, np.pad(array, widths, constant_values=int(array.dtype.kind == "f")))


def _set_constant(editor: Editor, node: ir.Node, slot: int, array: Array) -> None:
    editor.rewire(node, slot, editor.constant(array, f"{operand(node, slot).name}_wide"))
