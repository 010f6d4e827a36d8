"""Finds the operators that use a weight. A new operator is one entry in `_READERS`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.graph.constants import constant_of, scalar_of, tensor_of
from calibrant.graph.operators import added_bias
from calibrant.graph.origins import origins_of
from calibrant.graph.scopes import input_at, is_op, producer_of, sole_reader, walk
from calibrant.quant.spec.plan import Clamp, Layer, Window

# A narrower table's row scales would take back most of what INT8 saves.
MIN_TABLE_WIDTH = 4
UNLIKE_GROUPS = 8
NO_KERNEL = "the runtime has no integer kernel for this operator"


def find_layers(graph: ir.Graph) -> list[Layer]:
    return [
        layer
        for node in walk(graph)
        if node.domain == "" and node.op_type in _READERS
        for layer in _READERS[node.op_type](node)
    ]


def name_of(value: ir.Value | None) -> str:
    assert value is not None and value.name
    return value.name


def weight_shape(value: ir.Value | None) -> tuple[int, ...]:
    """The shape of a float constant that has elements; else empty."""
    tensor = tensor_of(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.size == 0:
        return ()
    return tuple(tensor.shape.numpy())


def clamped(value: ir.Value) -> tuple[ir.Value, Clamp | None]:
    """The value after the Relu or Clip that is its only reader, with that node's bounds."""
    reader = sole_reader(value)
    if reader is not None and is_op(reader, "Relu"):
        return reader.outputs[0], Clamp(low=0, high=math.inf)
    if reader is not None and is_op(reader, "Clip"):
        low, high = scalar_of(input_at(reader, 1)), scalar_of(input_at(reader, 2))
        if low == 0 and high is not None and high > 0:
            return reader.outputs[0], Clamp(low=0, high=high)
    return value, None


def bias_of(node: ir.Node, channels: int) -> tuple[NDArray[np.float32], ir.Value]:
    """A dense or Conv layer's bias (zeros if it has none), and the value that includes it."""
    bias, result = constant_of(input_at(node, 2)), node.outputs[0]
    if bias is not None:
        bias = bias * node.attributes.get_float("beta", 1.0)
    elif node.op_type == "MatMul":
        bias, result = added_bias(result, channels)
    return np.broadcast_to(0 if bias is None else bias.reshape(-1), channels).astype(np.float32), result


def _layer(node: ir.Node, slot: int, kind: str, axis: int, **fields: Any) -> Layer:
    defaults = {
        "name": node.name,
        "node": node.name,
        "op": node.op_type,
        "origins": origins_of(node),
        "weight": name_of(node.inputs[slot]),
        "shape": weight_shape(node.inputs[slot]),
        "input": name_of(node.inputs[1 if slot == 0 else 0]),
        "output": next(value.name for value in node.outputs if value.name),
    }
    return Layer.model_validate(defaults | {"slot": slot, "kind": kind, "axis": axis} | fields)


def _has_plain_bias(node: ir.Node, channels: int) -> bool:
    if input_at(node, 2) is None:
        return True
    bias = constant_of(node.inputs[2])
    return bias is not None and (bias.size == 1 or bias.shape in ((channels,), (1, channels)))


def _matmul(node: ir.Node) -> Iterator[Layer]:
    left, right = (weight_shape(value) for value in node.inputs)
    weight, axis = node.inputs[1], 1
    # A language model's head reads its embedding table, transposed.
    if (turn := producer_of(weight, "Transpose")) and list(turn.attributes.get_ints("perm", [1, 0])) == [1, 0]:
        weight, axis = turn.inputs[0], 0
    if len(shape := weight_shape(weight)) == 2:
        output = bias_of(node, shape[axis])[1]
        fields = {"weight": name_of(weight), "shape": shape, "has_bias": output is not node.outputs[0]}
        yield _layer(node, 1, "dense", axis, output=name_of(output), **fields)
    elif len(right) > 2:
        yield _layer(node, 1, "stored", len(right) - 1, limit="the weight has a batch axis")
    elif len(left) >= 2:
        yield _layer(node, 0, "stored", len(left) - 2, limit="the weight is the left operand")


def _gemm(node: ir.Node) -> Iterator[Layer]:
    left_turned, right_turned = (node.attributes.get_int(name, 0) for name in ("transA", "transB"))
    if shape := weight_shape(node.inputs[1]):
        axis = 0 if right_turned else 1
        if left_turned or not _has_plain_bias(node, shape[axis]):
            yield _layer(node, 1, "stored", axis, limit="the input is transposed, or the bias is not a constant row")
        else:
            yield _layer(node, 1, "dense", axis)
    elif weight_shape(node.inputs[0]):
        yield _layer(node, 0, "stored", left_turned, limit="the weight is the left operand")


def _conv(node: ir.Node) -> Iterator[Layer]:
    if not (shape := weight_shape(node.inputs[1])):
        return
    if not _has_plain_bias(node, shape[0]):
        yield _layer(node, 1, "stored", 0, limit="the bias is not a constant")
        return
    ones = [1] * (len(shape) - 2)
    window = Window(
        kernel=shape[2:],
        strides=tuple(node.attributes.get_ints("strides", ones)),
        dilations=tuple(node.attributes.get_ints("dilations", ones)),
        pads=tuple(node.attributes.get_ints("pads", [0, 0] * len(ones))),
        auto_pad=node.attributes.get_string("auto_pad", "NOTSET"),
    )
    output, clamp = clamped(node.outputs[0])
    groups = node.attributes.get_int("group", 1)
    yield _layer(node, 1, "conv", 0, groups=groups, window=window, clamp=clamp, output=name_of(output))


def _conv_transpose(node: ir.Node) -> Iterator[Layer]:
    if shape := weight_shape(node.inputs[1]):
        # TensorRT wants scales along the output channels: axis 1, or in a depthwise weight axis 0.
        groups = node.attributes.get_int("group", 1)
        is_apart = shape[:2] == (groups, 1) or (groups > 1 and _are_unlike(constant_of(node.inputs[1]), groups))
        yield _layer(node, 1, "stored", 0 if is_apart else 1, limit=NO_KERNEL)


def _are_unlike(weight: Array | None, groups: int) -> bool:
    """Scales on axis 1 are shared by all groups, which would wipe out a group of much smaller weights."""
    assert weight is not None
    largest = np.abs(weight).reshape(groups, -1).max(1)
    return bool(largest.max() > UNLIKE_GROUPS * largest.min())


def _recurrent(node: ir.Node) -> Iterator[Layer]:
    for slot, part in ((1, "W"), (2, "R")):
        if weight_shape(node.inputs[slot]):
            yield _layer(node, slot, "stored", 1, name=f"{node.name}.{part}", limit=NO_KERNEL)


def _gather(node: ir.Node) -> Iterator[Layer]:
    shape = weight_shape(node.inputs[0])
    if len(shape) == 2 and shape[1] >= MIN_TABLE_WIDTH and node.attributes.get_int("axis", 0) in (0, -2):
        yield _layer(node, 0, "table", 0, limit="a table look-up multiplies nothing")


_READERS: dict[str, Callable[[ir.Node], Iterator[Layer]]] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "LSTM": _recurrent,
    "GRU": _recurrent,
    "RNN": _recurrent,
    "Gather": _gather,
}
