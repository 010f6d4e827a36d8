"""Stores a tied table once. Exporters write a language model's head as a transposed copy of its embedding table.

MatMul(x, copy)   =>   MatMul(x, Transpose(table))
"""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import is_op, operand, walk
from calibrant.store.objects import Store


def tie_tables(model: ir.Model, store: Store) -> None:
    editor, nodes = Editor(model), list(walk(model.graph))
    tables = dict.fromkeys(operand(node) for node in nodes if is_op(node, "Gather") and _shape(operand(node)))
    for weight in dict.fromkeys(operand(node, 1) for node in nodes if is_op(node, "MatMul")):
        table = next((each for each in tables if _is_transposed(each, weight)), None)
        if table is None or weight in tables or table.is_graph_output():
            continue
        if table.graph is not None and table.graph is not model.graph:
            model.graph.initializers.add(table.graph.initializers.pop(table.name or ""))
        for reader, slot in list(weight.uses()):
            editor.rewire(reader, slot, editor.before(reader)("Transpose", table, perm=[1, 0]))


def _shape(value: ir.Value) -> tuple[int, ...]:
    """That of a constant float matrix; else empty."""
    tensor = tensor_of(value)
    is_matrix = tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2
    return tuple(tensor.shape.numpy()) if tensor is not None and is_matrix else ()


def _is_transposed(table: ir.Value, weight: ir.Value) -> bool:
    if _shape(table) != _shape(weight)[::-1]:
        return False
    rows, columns = np.asarray(constant_of(table)), np.asarray(constant_of(weight)).T
    return np.array_equal(rows[:1], columns[:1]) and np.array_equal(rows, columns)
