"""Fuses layer normalization, whose scale and bias can then absorb the next layer's channel factors.

With d = x - mean(x) and s = sqrt(mean(d^2) + epsilon):

PyTorch:     d / s * scale + bias
TensorFlow:  x * k + (bias - mean(x) * k),  where k = 1/s * scale
"""

from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, scalar_of, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import input_at, is_op, producer_of, sole_reader, use_count, walk
from calibrant.graph.shapes.inference import dimensions_of
from calibrant.passes.fusion.arithmetic import equals, fuse
from calibrant.store.objects import Store


@dataclass(frozen=True)
class _Moments:
    x: ir.Value
    mean: ir.Value
    centred: ir.Value
    axes: int
    epsilon: float


# The pattern's last value, its scale and its bias.
Ending = tuple[ir.Value, ir.Value | None, ir.Value | None]


def fuse_layernorm(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    for node in walk(model.graph):
        moments = _moments(node) if is_op(node, "Sqrt") else None
        ending = None if moments is None else _ending(node.outputs[0], moments)
        if moments is not None and ending is not None:
            _fuse(editor, moments, *ending)


def _moments(root: ir.Node) -> _Moments | None:
    """Reads upwards from the square root."""
    add = producer_of(root.inputs[0], "Add")
    if add is None:
        return None
    variance, epsilon = add.inputs if tensor_of(add.inputs[1]) is not None else reversed(add.inputs)
    second = producer_of(variance, "ReduceMean")
    square = None if second is None else producer_of(second.inputs[0], "Pow", "Mul")
    subtract = None if square is None else producer_of(square.inputs[0], "Sub")
    first = None if subtract is None else producer_of(subtract.inputs[1], "ReduceMean")
    if second is None or subtract is None or first is None or (number := scalar_of(epsilon)) is None:
        return None
    x, centred, axes = first.inputs[0], subtract.outputs[0], _trailing_axes(first)
    if x is None or x is not subtract.inputs[0] or x.dtype != ir.DataType.FLOAT:
        return None
    if not axes or axes != _trailing_axes(second) or not equals(second.inputs[0], {(2, 0): 1}, centred):
        return None
    return _Moments(x, first.outputs[0], centred, axes, number) if _rank(epsilon) <= max(_rank(x), axes) else None


def _trailing_axes(mean: ir.Node) -> int:
    """How many last axes the mean is over, or 0 if it is over others."""
    given = constant_of(input_at(mean, 1))
    axes = mean.attributes.get_ints("axes", ()) if given is None else given.tolist()
    from_the_end = sorted(axis - _rank(mean.inputs[0]) if axis >= 0 else axis for axis in axes)
    return len(axes) if mean.attributes.get_int("keepdims", 1) and from_the_end == list(range(-len(axes), 0)) else 0


def _ending(deviation: ir.Value, moments: _Moments) -> Ending | None:
    """Reads downwards from the square root."""
    divide = sole_reader(deviation)
    if divide is None or not is_op(divide, "Div", "Reciprocal") or divide.inputs[-1] is not deviation:
        return None
    value = divide.outputs[0]
    if divide.inputs[0] is not moments.centred:
        if is_op(divide, "Div") and (scalar_of(divide.inputs[0]) != 1 or _rank(divide.inputs[0]) > _rank(moments.x)):
            return None
        normalized, operand = _next(value, "Mul")
        if operand is not moments.centred:
            return _distributed_ending(value, moments)
        value = normalized
    value, scale = _next_parameter(value, "Mul", moments)
    value, bias = _next_parameter(value, "Add", moments)
    return value, scale, bias


def _distributed_ending(inverse: ir.Value, moments: _Moments) -> Ending | None:
    factor, scale = _next_parameter(inverse, "Mul", moments)
    if use_count(factor) != 2:
        return None
    products = {node.inputs[1 - index]: node.outputs[0] for node, index in factor.uses() if is_op(node, "Mul")}
    if products.keys() != {moments.x, moments.mean}:
        return None
    result, offset = _next(products[moments.x], "Add")
    subtract = producer_of(offset, "Sub")
    if subtract is None or subtract.inputs[1] is not products[moments.mean] or not _fits(subtract.inputs[0], moments):
        return None
    return result, scale, subtract.inputs[0]


def _next(value: ir.Value, op: str) -> tuple[ir.Value, ir.Value | None]:
    """The result and the other operand of the value's one reader, if that is such a node."""
    reader = sole_reader(value)
    if reader is None or not is_op(reader, op):
        return value, None
    return reader.outputs[0], reader.inputs[reader.inputs[0] is value]


def _next_parameter(value: ir.Value, op: str, moments: _Moments) -> tuple[ir.Value, ir.Value | None]:
    result, operand = _next(value, op)
    return (result, operand) if _fits(operand, moments) else (value, None)


def _fits(parameter: ir.Value | None, moments: _Moments) -> bool:
    """Whether it is a constant with one number for each normalized position."""
    tensor = tensor_of(parameter)
    if tensor is None or not moments.axes <= len(tensor.shape) <= max(_rank(moments.x), moments.axes):
        return False
    sizes = tensor.shape.numpy()[-moments.axes :]
    pairs = zip(sizes, _normalized_shape(moments), strict=True)
    return prod(sizes) == tensor.size and all(size > 1 if known is None else size == known for size, known in pairs)


def _normalized_shape(moments: _Moments) -> list[int | None]:
    dimensions = dimensions_of(moments.x) or (None,) * moments.axes
    return [size if isinstance(size, int) else None for size in dimensions[-moments.axes :]]


def _fuse(editor: Editor, moments: _Moments, result: ir.Value, scale: ir.Value | None, bias: ir.Value | None) -> None:
    parameters = [_trimmed(editor, parameter, moments.axes) for parameter in (scale, bias) if parameter is not None]
    if scale is None:
        sizes = [size for size in _normalized_shape(moments) if size is not None]
        if len(sizes) != moments.axes:
            return
        parameters.insert(0, editor.constant(np.ones(sizes, np.float32), f"{result.name}_scale"))
    fuse(editor, result, "LayerNormalization", [moments.x, *parameters], axis=-moments.axes, epsilon=moments.epsilon)


def _trimmed(editor: Editor, parameter: ir.Value, axes: int) -> ir.Value:
    array = constant_of(parameter) if _rank(parameter) > axes else None
    return parameter if array is None else editor.constant(array.reshape(array.shape[-axes:]), parameter.name or "")


def _rank(value: ir.Value | None) -> int:
    return len(dimensions_of(value) or ())
