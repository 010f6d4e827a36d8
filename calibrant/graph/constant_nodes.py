"""Constant nodes."""

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.scopes import is_op, walk

LITERAL_TYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


def lift_literals(model: ir.Model) -> None:
    """Puts an initializer in the place of each."""
    editor = Editor(model)
    for node in walk(model.graph):
        if not is_op(node, "Constant"):
            continue
        [(kind, attribute)] = node.attributes.items()
        if kind == "value":
            # Copies of a function's node share one tensor, and a tensor carries its initializer's name.
            editor.replace_by_constants(node, [ir.serde.deserialize_tensor(ir.serde.serialize_tensor(attribute.value))])
        elif kind in LITERAL_TYPES:
            editor.replace_by_constants(node, [ir.Tensor(np.array(attribute.value, LITERAL_TYPES[kind]))])
