"""A dense or Conv layer as it is rewritten, and its float operator."""

from dataclasses import dataclass

import onnx_ir as ir

from calibrant.arrays import Floats
from calibrant.graph.edit import Cursor, Editor
from calibrant.graph.scopes import sole_reader
from calibrant.quant.spec.plan import Layer
from calibrant.quant.spec.tags import tag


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
