"""Chain ops that multiply a variable by a gate between 0 and 1: SiLU and HardSwish.

The product is linear in the variable, so its channel factors pass through. Only the gate must see it without them.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import Cursor
from calibrant.graph.scopes import producer_of
from calibrant.quant.spec.encoding import MIDDLE, TOP, Encoding, Scales
from calibrant.quant.spec.plan import Variable

GATE = Scales(np.float32(1 / TOP), np.uint8(0))
# Beyond this, a Sigmoid rounds to 0 or 1.
SIGMOID_REACH = 6.25
LARGEST_BIAS = 2**30


class Held(NamedTuple):
    """A chain op's input."""

    integers: ir.Value
    variable: Variable
    encoding: Encoding


def gated_slot(node: ir.Node) -> int:
    """Which input is multiplied by the gate."""
    return int(len(node.inputs) == 2 and producer_of(node.inputs[1], "Sigmoid") is None)


def is_silu(node: ir.Node) -> bool:
    slot = gated_slot(node)
    sigmoid = producer_of(node.inputs[1 - slot], "Sigmoid")
    return sigmoid is not None and sigmoid.inputs[0] is node.inputs[slot]


def write_silu(node: ir.Node, write: Cursor, inputs: list[Held]) -> None:
    [held] = inputs
    integers, scales = held.integers, held.encoding.scales()
    if held.encoding.has_factors:
        scales = Scales(np.float32(SIGMOID_REACH / (MIDDLE - 1)), np.uint8(MIDDLE))
        integers = _without_factors(write, held, scales)
    gate = write("Sigmoid", write("DequantizeLinear", integers, *scales))
    _multiply(node, write, held, write("QuantizeLinear", gate, *GATE))


def write_hardswish(node: ir.Node, write: Cursor, inputs: list[Held]) -> None:
    """x + 3, held between 0 and 6, has the integers of the gate."""
    [held] = inputs
    _multiply(node, write, held, _without_factors(write, held, Scales(6 * GATE.scale, GATE.zero_point), offset=3))


def _multiply(node: ir.Node, write: Cursor, held: Held, gate: ir.Value) -> None:
    node.op_type = "Mul"
    node.resize_inputs(2)
    node.replace_input_with(0, write("DequantizeLinear", held.integers, *held.encoding.scales()))
    node.replace_input_with(1, write("DequantizeLinear", gate, *GATE))


def _without_factors(write: Cursor, held: Held, result: Scales, offset: float = 0) -> ir.Value:
    """A depthwise Conv of one pixel is the runtime's fastest way to give each channel another scale."""
    variable, encoding, level = held.variable, held.encoding, MIDDLE - 1
    weight = np.full((variable.channels, 1, *[1] * variable.spatial_axes), level, np.int8)
    scales = encoding.factors / level
    bias = np.minimum(np.rint(offset / (scales.astype(np.float64) * encoding.scale)), LARGEST_BIAS).astype(np.int32)
    weights = weight, scales, np.zeros(len(scales), np.int8)
    return write("QLinearConv", held.integers, *encoding.scales(), *weights, *result, bias, group=variable.channels)
