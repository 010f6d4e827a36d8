"""Folds BatchNormalization, and any other constant scale and shift per channel, into the layer before it.

Conv | ConvTranspose | Gemm -> (BatchNormalization | Mul | Div | Add | Sub)...  =>  the layer alone
"""

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.graph.constants import constant_of, stored_constant, tensor_of
from calibrant.graph.edit import Editor, drop_if_unread
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import input_at, is_op, sole_reader, use_count, walk
from calibrant.store.objects import Store

# Each channel becomes channel * scale + shift.
Affine = tuple[Array, Array]


def fold_batchnorm(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    for node in walk(model.graph):
        if is_op(node, "Conv", "ConvTranspose", "Gemm"):
            with np.errstate(all="ignore"):
                _fold_into(editor, store, node)


def _fold_into(editor: Editor, store: Store, layer: ir.Node) -> None:
    weight, bias, tensor = layer.inputs[1], input_at(layer, 2), tensor_of(layer.inputs[1])
    if weight is None or tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return
    if bias is not None and tensor_of(bias) is None:
        return
    channels = _channels(layer, tuple(tensor.shape.numpy()))
    scale, shift = np.ones(channels), np.zeros(channels)
    result, folded = layer.outputs[0], []
    while (node := sole_reader(result)) is not None and (step := _affine(node, result, channels, len(tensor.shape))):
        # Scaling a shared weight would store it twice.
        if not np.isfinite(step).all() or (use_count(weight) > 1 and (step[0] != 1).any()):
            break
        scale, shift = scale * step[0], shift * step[0] + step[1]
        result = node.outputs[0]
        folded.append(node)
    if not folded:
        return
    inherit(layer, layer, *folded)
    if (scale != 1).any():
        _set_input(editor, layer, 1, stored_constant(store, _scaled(layer, _read(weight), scale.astype(np.float32))))
    if bias is not None:
        shift = shift + _read(bias) * scale * layer.attributes.get_float("beta", 1.0)
    layer.attributes.pop("beta", None)
    _set_input(editor, layer, 2, ir.Tensor(shift.astype(np.float32)))
    editor.take_over(result, layer.outputs[0])


def _channels(layer: ir.Node, weight_shape: tuple[int, ...]) -> int:
    if layer.op_type == "ConvTranspose":
        return weight_shape[1] * layer.attributes.get_int("group", 1)
    return weight_shape[0 if _has_channels_first(layer) else 1]


def _has_channels_first(layer: ir.Node) -> bool:
    return layer.op_type == "Conv" or bool(layer.attributes.get_int("transB", 0))


def _scaled(layer: ir.Node, weight: Array, scale: Array) -> Array:
    if _has_channels_first(layer):
        return (weight.reshape(len(scale), -1) * scale[:, None]).reshape(weight.shape)
    # ConvTranspose has [groups * inputs, outputs, ...], and a plain Gemm is one group with no kernel.
    groups = layer.attributes.get_int("group", 1)
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)


def _affine(node: ir.Node, data: ir.Value, channels: int, rank: int) -> Affine | None:
    if is_op(node, "BatchNormalization"):
        return _batch_norm(node, channels)
    if not is_op(node, "Mul", "Div", "Add", "Sub"):
        return None
    data_first = node.inputs[0] is data
    operand = _per_channel(node.inputs[data_first], channels, rank)
    if operand is None:
        return None
    ones, zeros = np.ones(channels), np.zeros(channels)
    match node.op_type:
        case "Mul":
            return operand, zeros
        case "Div":
            return (1 / operand, zeros) if data_first else None
        case "Sub":
            return (ones, -operand) if data_first else (-ones, operand)
    return ones, operand


def _batch_norm(node: ir.Node, channels: int) -> Affine | None:
    is_training = node.attributes.get_int("training_mode", 0) or any(value.name for value in node.outputs[1:])
    if is_training or not all((t := tensor_of(value)) is not None and t.size == channels for value in node.inputs[1:]):
        return None
    gamma, beta, mean, variance = (_read(value).astype(np.float64).reshape(-1) for value in node.inputs[1:])
    scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return scale, beta - mean * scale


def _per_channel(value: ir.Value | None, channels: int, rank: int) -> Array | None:
    """The constant as one number for each channel, if it varies along no other axis of the layer's output."""
    tensor = tensor_of(value)
    if tensor is None or len(tensor.shape) > rank:
        return None
    shape = (1,) * (rank - len(tensor.shape)) + tuple(tensor.shape.numpy())
    if tensor.size != shape[1] or shape[1] not in (1, channels):
        return None
    return np.broadcast_to(_read(value).astype(np.float64).reshape(-1), channels)


def _read(value: ir.Value | None) -> Array:
    array = constant_of(value)
    assert array is not None
    return array


def _set_input(editor: Editor, layer: ir.Node, index: int, tensor: ir.TensorProtocol) -> None:
    layer.resize_inputs(3)
    old = layer.inputs[index]
    new = editor.constant(tensor, f"{layer.name}_bias" if old is None else old.name or "", layer.graph)
    layer.replace_input_with(index, new)
    drop_if_unread(old)
    if old is not None and not old.is_initializer():
        new.name = old.name
