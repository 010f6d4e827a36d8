"""Fuses the exact and the tanh form of GELU, so that calibration sees one activation and not its parts.

x/2 * (1 + erf(x / sqrt 2))        x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x^3)))
"""

from math import pi, sqrt

import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.opsets import raise_opset_to
from calibrant.graph.scopes import is_op, walk
from calibrant.passes.fusion.arithmetic import Polynomial, fuse, result_of, variable_of
from calibrant.store.objects import Store

GELU_OPSET = 20
ARGUMENTS: dict[str, Polynomial] = {
    "Erf": {(1, 0): 1 / sqrt(2)},
    "Tanh": {(1, 0): sqrt(2 / pi), (3, 0): sqrt(2 / pi) * 0.044715},
}
RESULT: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}


def fuse_gelu(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    fused = False
    for node in walk(model.graph):
        x = variable_of(node.inputs[0], ARGUMENTS[node.op_type]) if is_op(node, *ARGUMENTS) else None
        if x is not None and (result := result_of(node.outputs[0], RESULT, x)) is not None:
            fuse(editor, result, "Gelu", [x], approximate="none" if node.op_type == "Erf" else "tanh")
            fused = True
    # A model without GELU keeps its lower opset, and with it the older runtimes.
    if fused:
        raise_opset_to(model, GELU_OPSET)
