"""Spells the operators that ONNX Runtime's optimizers write in standard ones, whose weights can be quantized.

Later passes, and the runtime as it loads the model, fuse again what gains from it.
"""

from collections.abc import Callable, Sequence
from math import pi, sqrt

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import MICROSOFT, Editor
from calibrant.graph.scopes import input_at, is_read, operand, walk
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.lowering.cursor import Lowering
from calibrant.passes.lowering.packed_attention import PackedAttention
from calibrant.store.objects import Store

# A value for each output that may be read. None, before anything is written, leaves the node as it is.
Results = Sequence[ir.Value | None] | None
Rule = Callable[[Lowering, ir.Node], Results]
# The activations that the runtime fuses, with the names of their parameters in order.
ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
EPSILON = 1e-12


def expand_fused(model: ir.Model, store: Store) -> None:
    if not any(node.domain == MICROSOFT for node in walk(model.graph)):
        return
    infer_shapes(model)
    editor, known = Editor(model), Symbolic(model)
    rules: dict[str, Rule] = {
        "Attention": PackedAttention(store).expand,
        "EmbedLayerNormalization": _embedding,
        "SkipLayerNormalization": _skip_norm,
        "FusedConv": _conv,
        "FusedGemm": _gemm,
        "QuickGelu": _quick_gelu,
        **dict.fromkeys(("FusedMatMul", "TransposeMatMul"), _matmul),
        **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    }
    for node in walk(model.graph):
        rule = rules.get(node.op_type) if node.domain == MICROSOFT else None
        if rule is None or any(value and value.dtype == ir.DataType.DOUBLE for value in node.inputs):
            # ONNX's inference stopped at the first fused node.
            known.visit(node)
        elif results := rule(write := Lowering(editor, node, known), node):
            write.finish(results)
    used = {"", *(node.domain for node in walk(model.graph))}
    # The runtime lists every domain that it has, at versions that an older one refuses.
    for domain in model.opset_imports.keys() - used:
        del model.opset_imports[domain]
    infer_shapes(model)


def _conv(write: Lowering, node: ir.Node) -> Results:
    attributes = dict(node.attributes)
    name, parameters = attributes.pop("activation", None), attributes.pop("activation_params", None)
    if name is not None and name.value not in ACTIVATIONS:
        return None
    result = write("Conv", *node.inputs[:3], **attributes)
    if (addend := input_at(node, 3)) is not None:
        result = write("Add", result, addend)
    if name is None:
        return [result]
    given = dict(zip(ACTIVATIONS[name.value], parameters.value if parameters else (), strict=False))
    return [_activation(write, result, name.value, given)]


def _gemm(write: Lowering, node: ir.Node) -> Results:
    if (name := node.attributes.get_string("activation")) not in ACTIVATIONS:
        return None
    own = {key: each for key, each in node.attributes.items() if not key.startswith("activation")}
    given = {key: each.value for key in ACTIVATIONS[name] if (each := node.attributes.get(f"activation_{key}"))}
    return [_activation(write, write("Gemm", *node.inputs, **own), name, given)]


def _activation(write: Lowering, value: ir.Value, name: str, parameters: dict[str, float]) -> ir.Value:
    if name == "Clip":
        return write(name, value, parameters.get("min"), parameters.get("max"))
    return write(name, value, **parameters)


def _matmul(write: Lowering, node: ir.Node) -> Results:
    sides = []
    for side, value in zip("AB", node.inputs, strict=True):
        is_turned, is_rolled = (node.attributes.get_int(f"{flag}{side}") for flag in ("trans", "transBatch"))
        dims = write.known.dims(value)
        if (is_turned or is_rolled) and (dims is None or len(dims) > 1):
            # An Einsum needs no rank. `lower-einsum` makes a Transpose of it.
            equation = f"{'i...j' if is_rolled else '...ij'}->...{'ji' if is_turned else 'ij'}"
            order = None if dims is None else list(range(len(dims)))
            if order and is_rolled:
                order.insert(-1, order.pop(0))
            if order and is_turned:
                order[-2:] = order[-1], order[-2]
            value = write("Transpose", value, perm=order) if order else write("Einsum", value, equation=equation)
        sides.append(value)
    product, alpha = write("MatMul", *sides), node.attributes.get_float("alpha", 1.0)
    return [product if alpha == 1 else write("Mul", product, alpha)]


def _gelu(write: Lowering, node: ir.Node) -> Results:
    """As exporters spell it, so that `fuse-gelu` decides on the opset."""
    x = operand(node) if input_at(node, 1) is None else write("Add", *node.inputs)
    if node.op_type == "FastGelu":
        cubic = write("Add", x, write("Mul", write("Pow", x, 3.0), 0.044715))
        step = write("Tanh", write("Mul", cubic, sqrt(2 / pi)))
    else:
        step = write("Erf", write("Div", x, sqrt(2)))
    return [write("Mul", write("Mul", x, write("Add", step, 1.0)), 0.5)]


def _quick_gelu(write: Lowering, node: ir.Node) -> Results:
    x, alpha = operand(node), node.attributes.get_float("alpha", 1.702)
    return [write("Mul", x, write("Sigmoid", x if alpha == 1 else write("Mul", x, alpha)))]


def _skip_norm(write: Lowering, node: ir.Node) -> Results:
    if any(map(is_read, node.outputs[1:3])):
        return None
    x, skip, gain, shift, bias = (input_at(node, index) for index in range(5))
    if bias is not None:
        # The optimizer puts a layer's product on either side, and the bias is to be that layer's again.
        if _is_product(skip) and not _is_product(x):
            x, skip = skip, x
        x = write("Add", x, bias)
    total = write("Add", x, skip)
    return [_norm(write, node, total, gain, shift), None, None, total]


def _is_product(value: ir.Value | None) -> bool:
    return value is not None and (maker := value.producer()) is not None and maker.op_type == "MatMul"


def _embedding(write: Lowering, node: ir.Node) -> Results:
    ids, segment_ids, words, places, segments, gain, shift, mask, place_ids = (input_at(node, at) for at in range(9))
    if place_ids is None:
        place_ids = write("Range", 0, write("Gather", write("Shape", ids), 1), 1)
    total = write("Add", write("Gather", words, ids), write("Gather", places, place_ids))
    if segment_ids is not None:
        total = write("Add", total, write("Gather", segments, segment_ids))
    # The kernel counts the ones, wherever they stand.
    marks = write("Mul", ids, np.int32(0)) if mask is None else mask
    ones = write("Cast", write("Equal", marks, np.int32(1)), to=int(ir.DataType.INT32))
    return [_norm(write, node, total, gain, shift), write.reduce("ReduceSum", ones, [1], keepdims=0), total]


def _norm(write: Lowering, node: ir.Node, *operands: ir.Value | None) -> ir.Value:
    epsilon = node.attributes.get_float("epsilon", EPSILON)
    return write("LayerNormalization", *filter(None, operands), epsilon=epsilon)
