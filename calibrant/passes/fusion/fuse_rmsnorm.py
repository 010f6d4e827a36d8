"""Gives RMS normalization the one spelling that runtimes make a single kernel of as they load a model.

    x / Sqrt(ReduceMean(Pow(x, 2)) + epsilon) * scale

RMSNormalization itself needs opset 23, and ONNX Runtime's operator with the residual Add is no faster.
"""

import onnx_ir as ir

from calibrant.graph.constants import scalar_of
from calibrant.graph.edit import Editor
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import is_op, operand, producer_of, sole_reader, walk
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.passes.fusion.arithmetic import variable_of
from calibrant.store.objects import Store


def fuse_rmsnorm(model: ir.Model, store: Store) -> None:
    editor, changed = Editor(model), False
    for node in walk(model.graph):
        shifted, product = _under_inverse_root(node), sole_reader(node.outputs[0]) if node.outputs else None
        add = producer_of(shifted, "Add")
        if add is None or product is None or not is_op(product, "Mul"):
            continue
        mean = next(filter(None, (producer_of(each, "ReduceMean") for each in add.inputs)), None)
        x = None if mean is None else variable_of(mean.inputs[0], {(2, 0): 1})
        if mean is None or x is None or x not in product.inputs:
            continue
        square = producer_of(mean.inputs[0], "Mul")
        if square is not None and tuple(square.inputs) == (x, x):
            editor.rewire(mean, 0, editor.before(mean)("Pow", x, 2.0))
        write = editor.before(product)
        quotient = write.node("Div", x, write("Sqrt", shifted))
        inherit(quotient, product)
        editor.take_over(product.outputs[0], quotient.outputs[0])
        changed = True
    if changed:
        infer_shapes(model)


def _under_inverse_root(node: ir.Node) -> ir.Value | None:
    """The value of which the node gives one over the square root."""
    if is_op(node, "Pow") and _is_number(operand(node, 1), -0.5):
        return node.inputs[0]
    is_inverse = is_op(node, "Reciprocal") or (is_op(node, "Div") and _is_number(operand(node), 1))
    root = producer_of(node.inputs[-1], "Sqrt") if is_inverse else None
    return None if root is None else root.inputs[0]


def _is_number(value: ir.Value, number: float) -> bool:
    """With at most one axis, which adds none to a mean."""
    return scalar_of(value) == number and len(value.shape or ()) <= 1
