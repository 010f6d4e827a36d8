"""Folds a constant factor, such as that of attention scores, into the layer that it comes from.

MatMul(W) -> Add(b) -> Reshape -> Transpose -> MatMul(keys) -> Mul(c)   =>   W * c and b * c, and no Mul
"""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, scalar_of, stored_constant, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.operators import RESHAPING
from calibrant.graph.scopes import is_op, operand, producer_of, sole_reader, use_count, walk
from calibrant.store.objects import Store

MOST_STEPS = 8
# Beyond these, scaled weights could leave the range of FP32 where the product did not.
FACTORS = 1e-6, 1e6
# A node, and the index of its constant input.
Parameter = tuple[ir.Node, int]


def fold_scales(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    for node in walk(model.graph):
        scaled = _scaling(node)
        parameters = None if scaled is None else _parameters(scaled[0], MOST_STEPS)
        if scaled is None or parameters is None:
            continue
        for reader, index in parameters:
            old = operand(reader, index)
            tensor = stored_constant(store, np.asarray(constant_of(old)) * np.float32(scaled[1]))
            editor.rewire(reader, index, editor.constant(tensor, f"{old.name}_scaled", old.graph))
        editor.take_over(node.outputs[0], scaled[0])


def _scaling(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The value that the node multiplies by a number, and the number."""
    for index in (1, 0) if is_op(node, "Mul") else (1,) if is_op(node, "Div") else ():
        number, data = scalar_of(node.inputs[index]), operand(node, 1 - index)
        adds_axes = len(operand(node, index).shape or ()) > len(data.shape or ())
        if number and FACTORS[0] < abs(number) < FACTORS[1] and not adds_axes:
            return data, number if node.op_type == "Mul" else 1 / number
    return None


def _parameters(value: ir.Value, steps: int) -> list[Parameter] | None:
    """The constants that scale the value when all are scaled, and that change nothing else."""
    node = producer_of(value, "MatMul", "Add", "Transpose", *RESHAPING)
    if node is None or sole_reader(value) is None or not steps:
        return None
    constants = [index for index, each in enumerate(node.inputs) if _is_float_constant(each)]
    if node.op_type == "Add":
        earlier = _parameters(operand(node, 1 - constants[0]), steps - 1) if constants else None
        return None if earlier is None else [*earlier, (node, constants[0])]
    if node.op_type != "MatMul":
        return _parameters(operand(node), steps - 1)
    if constants:
        # Scaling a shared weight would store it twice.
        return [(node, constants[0])] if use_count(operand(node, constants[0])) == 1 else None
    return _parameters(operand(node), steps - 1) or _parameters(operand(node, 1), steps - 1)


def _is_float_constant(value: ir.Value | None) -> bool:
    tensor = tensor_of(value)
    return tensor is not None and tensor.dtype == ir.DataType.FLOAT
