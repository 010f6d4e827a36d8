"""The nodes of each spelling. A target's table chooses one."""

from typing import Protocol

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import Cursor, Operand
from calibrant.quant.emit.activations import EightBit
from calibrant.quant.emit.layers import Site, bias_node, float_operator
from calibrant.quant.emit.weights import HeldWeight
from calibrant.quant.spec.encoding import Scales
from calibrant.quant.spec.matrices import along_outputs
from calibrant.quant.spec.tags import tag
from calibrant.targets import ort_quirks

INT32 = np.iinfo(np.int32)


class Emitter(Protocol):
    def quantize(self, write: Cursor, value: ir.Value, scale: np.float32, zero_point: Operand) -> ir.Value: ...

    def float_weight(self, write: Cursor, weight: HeldWeight) -> ir.Value:
        """The integers times their scales, for a layer that computes in float."""

    def integer_layer(self, site: Site, weight: HeldWeight, eight_bit: EightBit) -> None: ...


class Qdq:
    """Float operators that read DequantizeLinear, for the runtime to fuse."""

    def quantize(self, write: Cursor, value: ir.Value, scale: np.float32, zero_point: Operand) -> ir.Value:
        return write("QuantizeLinear", value, scale, zero_point)

    def float_weight(self, write: Cursor, weight: HeldWeight) -> ir.Value:
        return weight.dequantized(write, weight.rounded.scales)

    def integer_layer(self, site: Site, weight: HeldWeight, eight_bit: EightBit) -> None:
        site.node.replace_input_with(0, eight_bit.simulated(site.layer.source, site.node))
        float_operator(site, weight.dequantized(site.write, weight.rounded.scales * site.gain))
        if eight_bit.signed:
            ort_quirks.keep_from_gemm(site.node, site.editor.model.opset_imports[""])


class Operators:
    """MatMulInteger and QLinearConv."""

    quantize = staticmethod(ort_quirks.quantize_in_place)

    def float_weight(self, write: Cursor, weight: HeldWeight) -> ir.Value:
        return ort_quirks.foldable_weight(write, weight.integers, along_outputs(weight.owner, weight.rounded.scales))

    def integer_layer(self, site: Site, weight: HeldWeight, eight_bit: EightBit) -> None:
        integers = eight_bit.integers(site.layer.source, site.node.inputs[0])
        if site.layer.writes is None:
            _integer_matmul(site, weight, integers, eight_bit)
        else:
            _integer_conv(site, weight, integers, *map(eight_bit.scales, (site.layer.source, site.layer.writes)))


EMITTERS: dict[str, Emitter] = {"operators": Operators(), "qdq": Qdq()}


def _integer_matmul(site: Site, weight: HeldWeight, integers: ir.Value, eight_bit: EightBit) -> None:
    """MatMulInteger -> Cast -> Mul(1 x scales) -> Add, which ONNX Runtime runs as one kernel.

    A scale for each token is one more Mul, before the Add.
    """
    write, one, (scale, zero_point) = site.write, eight_bit.one, eight_bit.scales(site.layer.source)
    by_token = eight_bit.token_scales.get(site.layer.source)
    scales = weight.rounded.scales * site.gain * np.float32(site.node.attributes.get_float("alpha", 1.0))
    values = [write("MatMulInteger", integers, site.turned(weight.integers), zero_point, np.int8(0))]
    values.append(write("Cast", values[-1], to=int(ir.DataType.FLOAT)))
    values.append(write("Mul", values[-1], write("Mul", one, scales * scale if by_token is None else scales)))
    if by_token is not None:
        values.append(write("Mul", values[-1], by_token))
    if by_token is None or site.bias.any():
        values.append(write("Add", values[-1], site.bias))
    for value in values:
        tag(value.producer(), site.layer.name)
    site.editor.take_over(bias_node(site.layer, site.node).outputs[0], values[-1])


def _integer_conv(site: Site, weight: HeldWeight, integers: ir.Value, source: Scales, result: Scales) -> None:
    scales = weight.rounded.scales * site.gain
    bias = np.clip(np.rint(site.bias / (scales.astype(np.float64) * source.scale)), INT32.min, INT32.max)
    zeros = np.zeros(scales.shape, np.int8)
    operands: list[Operand] = [integers, *source, weight.integers, scales, zeros, *result, bias.astype(np.int32)]
    site.node.op_type = "QLinearConv"
    site.node.resize_inputs(len(operands))
    for index, operand in enumerate(operands):
        site.node.replace_input_with(index, site.write.constant(operand))
    tag(site.node, site.layer.name)
