"""The nodes that one dense or Conv layer becomes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Floats
from calibrant.graph.edit import Cursor, Editor, Operand
from calibrant.graph.scopes import sole_reader
from calibrant.quant.emit.weights import HeldWeight
from calibrant.quant.spec.plan import Layer
from calibrant.quant.spec.tags import tag

INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class Site:
    """A layer about to be rewritten."""

    editor: Editor
    layer: Layer
    node: ir.Node
    gain: Floats
    """What each output channel is multiplied by, on behalf of the variable that it becomes."""
    bias: Floats

    @property
    def write(self) -> Cursor:
        return self.editor.before(self.node)

    def turned(self, weight: ir.Value) -> ir.Value:
        """[inputs, outputs]. Runtimes transpose a constant at load."""
        return self.write("Transpose", weight, perm=[1, 0]) if self.layer.axis == 0 else weight


def bias_node(layer: Layer, node: ir.Node) -> ir.Node:
    """The node that adds the layer's bias, if any does."""
    last = sole_reader(node.outputs[0]) if layer.op == "MatMul" and layer.has_bias else node
    assert last is not None
    return last


def set_bias(editor: Editor, layer: Layer, node: ir.Node, bias: ir.Value | None) -> ir.Node:
    """Gives the node that adds it."""
    last, product = bias_node(layer, node), node.outputs[0]
    if layer.op != "MatMul":
        node.attributes.pop("beta", None)
        node.resize_inputs(3)
        node.replace_input_with(2, bias)
    elif layer.has_bias:
        last.replace_input_with(int(last.inputs[0] is product), bias)
    else:
        last = editor.after(product).node("Add", product, bias)
        editor.replace(product, last.outputs[0], rename=True)
    return last


def float_operator(site: Site, weight: ir.Value) -> None:
    """Keeps the source's operator, with another weight and bias."""
    layer, node = site.layer, site.node
    node.replace_input_with(1, site.turned(weight) if layer.op == "MatMul" else weight)
    tag(node, layer.name)
    if layer.has_bias or site.bias.any():
        tag(set_bias(site.editor, layer, node, site.write.constant(site.bias, "bias")), layer.name)


def integer_matmul(
    site: Site, weight: HeldWeight, integers: ir.Value, zero_point: Operand, scale: float | ir.Value, one: ir.Value
) -> None:
    """MatMulInteger -> Cast -> Mul(1 x scales) -> Add, which ONNX Runtime runs as one kernel.

    A scale for each token is one more Mul, before the Add.
    """
    write = site.write
    scales = weight.rounded.scales * site.gain * np.float32(site.node.attributes.get_float("alpha", 1.0))
    values = [write("MatMulInteger", integers, site.turned(weight.integers), zero_point, np.int8(0))]
    values.append(write("Cast", values[-1], to=int(ir.DataType.FLOAT)))
    by_token = isinstance(scale, ir.Value)
    values.append(write("Mul", values[-1], write("Mul", one, scales if by_token else scales * scale)))
    if by_token:
        values.append(write("Mul", values[-1], scale))
    if not by_token or site.bias.any():
        values.append(write("Add", values[-1], site.bias))
    for value in values:
        tag(value.producer(), site.layer.name)
    site.editor.take_over(bias_node(site.layer, site.node).outputs[0], values[-1])


def integer_conv(site: Site, weight: HeldWeight, source: tuple[Operand, ...], result: tuple[Operand, ...]) -> None:
    """Makes the Conv a QLinearConv. `source` is the input with its scale and zero point; `result` has the output's."""
    scales = weight.rounded.scales * site.gain
    bias = np.clip(np.rint(site.bias / (scales.astype(np.float64) * np.asarray(source[1]))), INT32.min, INT32.max)
    operands = [*source, weight.integers, scales, np.int8(0), *result, bias.astype(np.int32)]
    site.node.op_type = "QLinearConv"
    site.node.resize_inputs(len(operands))
    for index, operand in enumerate(operands):
        site.node.replace_input_with(index, site.write.constant(operand))
    tag(site.node, site.layer.name)
