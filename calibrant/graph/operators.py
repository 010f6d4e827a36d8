"""Families of standard operators, and readers of their axes and biases."""

import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.graph.constants import constant_of, tensor_of
from calibrant.graph.scopes import input_at, is_op, sole_reader

# Each output element comes from the same element of the first input. Other inputs are scalars.
UNARY = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cast", "Ceil", "Celu", "Clip", "Cos", "Cosh", "Elu"),
    *("Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Log"),
    *("Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh"),
    *("Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh", "ThresholdedRelu"),
)
BROADCASTING = (
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod"),
    *("Mul", "Or", "Pow", "PRelu", "Sub", "Sum", "Where", "Xor"),
)
REDUCING = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
# The same elements in the same order, under another shape.
RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# A weight that passes through these is still that weight.
WEIGHT_CARRIERS = ("Identity", "Cast", "Transpose", *RESHAPING)
SOFTMAXES = ("Softmax", "LogSoftmax")
MOST_INTEGERS = 64


def integers_of(value: ir.Value | None) -> list[int] | None:
    """The numbers in a small integer initializer."""
    tensor = tensor_of(value)
    if tensor is None or not tensor.dtype.is_integer() or tensor.size > MOST_INTEGERS:
        return None
    numbers = constant_of(value)
    assert numbers is not None
    return [int(number) for number in numbers.reshape(-1)]


def axes_of(node: ir.Node, rank: int) -> list[int] | None:
    """The axes that a reduction, Squeeze or Unsqueeze names, from 0 up. None if it names none, or not as constants."""
    axes = node.attributes.get_ints("axes") or integers_of(input_at(node, 1))
    return [axis % rank for axis in axes] if axes and rank else None


def sliced_axes(node: ir.Node, rank: int) -> list[int] | None:
    """The axes that a Slice cuts, from 0 up, in the order of its bounds."""
    if input_at(node, 3) is not None:
        axes = integers_of(node.inputs[3])
        return None if axes is None or not rank else [axis % rank for axis in axes]
    starts = input_at(node, 1)
    count = starts.shape[0] if starts is not None and starts.shape else None
    return list(range(count)) if isinstance(count, int) and count <= rank else None


def slices_of(node: ir.Node, rank: int) -> dict[int, slice] | None:
    """What a Slice with constant bounds takes of each axis that it cuts."""
    axes, starts, ends = sliced_axes(node, rank), integers_of(input_at(node, 1)), integers_of(input_at(node, 2))
    if axes is None or starts is None or ends is None:
        return None
    steps = [1] * len(axes) if input_at(node, 4) is None else integers_of(node.inputs[4])
    # Going backwards, ONNX and Python clamp the bounds differently.
    if steps is None or any(step < 1 for step in steps):
        return None
    return {axis: slice(*bounds) for axis, *bounds in zip(axes, starts, ends, steps, strict=False)}


def permutation_of(transpose: ir.Node, rank: int) -> tuple[int, ...]:
    return tuple(transpose.attributes.get_ints("perm") or reversed(range(rank)))


def measured_axes(shape: ir.Node) -> slice:
    """The axes whose lengths a Shape gives."""
    return slice(shape.attributes.get_int("start"), shape.attributes.get_int("end"))


def added_bias(product: ir.Value, channels: int) -> tuple[Array | None, ir.Value]:
    """The constant row that is added to a MatMul's product, and the sum. Without one: None, and the product."""
    if (reader := sole_reader(product)) is not None and is_op(reader, "Add", "Sum"):
        addends = [value for value in reader.inputs if value is not product]
        if len(addends) == 1 and (bias := tensor_of(addends[0])) is not None and bias.shape.numpy() == (channels,):
            return constant_of(addends[0]), reader.outputs[0]
    return None, product
