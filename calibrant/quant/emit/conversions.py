"""The nodes that take a variable to 8 bits and back."""

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.graph.edit import Cursor
from calibrant.quant.spec.encoding import TOP, Encoding
from calibrant.quant.spec.plan import Clamp, Variable
from calibrant.targets.ort_quirks import clip_bytes, dequantize_for_float


def by_channel(variable: Variable, figures: Array) -> Array:
    """Shaped to broadcast over the variable."""
    if (figures == figures[0]).all():
        return np.asarray(figures[0])
    return figures.reshape(-1, *[1] * variable.spatial_axes)


def normalize(write: Cursor, value: ir.Value, variable: Variable, encoding: Encoding) -> ir.Value:
    """Takes out the shifts and factors. QuantizeLinear has per-channel scales too, but is many times slower so."""
    if encoding.has_shifts:
        value = write("Sub", value, by_channel(variable, encoding.shifts))
    return write("Mul", value, by_channel(variable, 1 / encoding.factors)) if encoding.has_factors else value


def quantize_tokens(write: Cursor, value: ir.Value, encoding: Encoding) -> tuple[ir.Value, ir.Value]:
    """For a dynamic encoding: the integers, and the scale of each token."""
    least, zero_point = encoding.scales()
    scales = write("Max", write("Mul", write.reduce("ReduceMax", value, [-1]), 1 / (TOP - encoding.zero_point)), least)
    if encoding.sides == 2:
        scales = write("Max", scales, write("Mul", write.reduce("ReduceMin", value, [-1]), 1 / -encoding.zero_point))
    # With a scale for each row of a matrix, QuantizeLinear is as fast as with one, and saves a division.
    listed = write("Reshape", scales, [-1])
    zero_points = write("Expand", zero_point, write("Shape", listed))
    integers = write("QuantizeLinear", write("Flatten", value, axis=-1), listed, zero_points, axis=0)
    return write("Reshape", integers, write("Shape", value), allowzero=1), scales


def denormalize(write: Cursor, value: ir.Value, variable: Variable, encoding: Encoding) -> ir.Value:
    if encoding.has_factors:
        value = write("Mul", value, by_channel(variable, encoding.factors))
    return write("Add", value, by_channel(variable, encoding.shifts)) if encoding.has_shifts else value


def dequantize(write: Cursor, integers: ir.Value, variable: Variable, encoding: Encoding) -> ir.Value:
    value = dequantize_for_float(write, integers, *encoding.scales(), by_channel(variable, encoding.factors))
    return write("Add", value, by_channel(variable, encoding.shifts)) if encoding.has_shifts else value


def clamp_integers(
    write: Cursor, integers: ir.Value, variable: Variable, encoding: Encoding, clamp: Clamp | None
) -> ir.Value:
    """Applies what the range does not already imply of a Relu or Clip."""
    if clamp is not None:
        levels = (np.rint((bound - encoding.shifts) / encoding.channel_scales) for bound in (clamp.low, clamp.high))
        low, high = (np.clip(each + encoding.zero_point, 0, TOP).astype(np.uint8) for each in levels)
        integers = clip_bytes(write, integers, by_channel(variable, low), by_channel(variable, high))
    return integers
